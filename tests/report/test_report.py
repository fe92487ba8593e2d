"""The rendered files, from made-up records."""

import base64
import csv
import io
import json
import re
import shutil
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import made_up
import nbformat
import pytest
from bs4 import BeautifulSoup
from helpers import FORMATS, ROOT, read, segbench
from made_up import Card, change
from matplotlib.ft2font import FT2Font
from pypdf import PdfReader

from segbench_lib import InputError, analysis, params
from segbench_lib.cli import main
from segbench_lib.records.importing import import_files
from segbench_lib.report.fonts import BEYOND_LATIN, fonts_for
from segbench_lib.report.pdf import to_pdf

NASTY = '=1+1 <script>alert(1)</script> #panic("x") $a^{$ \\ ]'
CARDS = {"NVIDIA A100 80GB": 100, "$x^{$ <b>": 120, "GAUDI2": 150}
SECRETS = ["hunter2", "someone", "another-price"]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Thirty runs, a sweep, a tuning study and a damaged file, rendered where torch cannot be imported."""
    workdir = tmp_path_factory.mktemp("thirty")
    recipes = (("reference", 1), ("tuned", 1.7))
    records = made_up.records(
        [Card(name, rate * by, recipe=one) for name, rate in CARDS.items() for one, by in recipes]
    )
    readings = [{"at_s": at, "power_w": 400 + at, "clock_mhz": 1900 - at, "throttled": at > 40} for at in range(60)]
    for record in records:
        change(record, {"data.name": NASTY, "data.classes.0.name": NASTY, "data.classes.1.name": "W" * 200})
        record["energy"] = {"source": "NVML", "train_j": 36_000, "readings": readings}
        record["predictions"] = read(FORMATS / "results_cpu_reference_seed1.json")["predictions"]
        record["environment"]["machine"] = "lab" if record["environment"]["hardware"] != "NVIDIA A100 80GB" else None
    folder = made_up.write(workdir, records) / "executed" / "quick"
    made_up.write(
        workdir, [change(json.loads(json.dumps(records[0])), {"environment.driver": "0"})], "quick/baseline/a"
    )
    for name in ("sweep_cpu.json", "tuning.json"):
        shutil.copy(FORMATS / name, folder)
    (folder / "results_cut.json").write_text('{"format": 1, "run"')
    (workdir / "prices.yaml").write_text(
        "machines: {lab: {usd_per_hour: 1}, another-price: {usd_per_hour: 2}}\n"
        "cards: [{name: A100, match: A100, usd_per_hour: 2.5, price_date: 2026, price_source: 'by hunter2'}]"
    )
    settings = {"data": "/home/someone/carla", "speed_margin": 0.3, "hardware_table": str(workdir / "prices.yaml")}
    settings["environments"] = {"cuda": {"variables": {"TOKEN": "hunter2"}}}
    (folder / "params_report.yaml").write_text(json.dumps(settings))
    (workdir / "torch.py").write_text("raise SystemExit('torch was imported')")
    said = segbench("render", "--workdir", workdir, PYTHONPATH=f"{workdir}:{ROOT}").stdout
    assert "Train cheapest: lab: GAUDI2" in said and "Test mIoU" in said
    return workdir / "report"


def test_the_page_is_small_whole_and_numbered(report):
    assert (report / "report.html").stat().st_size < 5e6
    page = BeautifulSoup((report / "report.html").read_text(), "html.parser")
    assert len(page.select("script, iframe")) == 1 and all(
        tag["src"].startswith("data:") for tag in page.select("[src]")
    )
    captions = [tag.get_text() for tag in page.select("figcaption > b")]
    for kind in ("Table", "Figure"):
        found = [caption for caption in captions if caption.startswith(kind)]
        assert found == [f"{kind} {number}. " for number in range(1, len(found) + 1)] and len(found) > 10
    assert (
        all(page.select_one(link["href"]) for link in page.select("nav a")) and len(page.select("#runs tbody tr")) == 31
    )
    assert NASTY in page.get_text() and "results_cut.json is damaged" in page.select_one(".caution").get_text()
    assert page.select("#energy tbody td")[1].get_text() == "10.0"


def test_no_pdf_table_loses_a_column_and_names_stay_text(report):
    def squeezed(text):
        return "".join(text.replace("\u200b", "").split())

    printed = squeezed("".join(page.extract_text() for page in PdfReader(report / "report.pdf").pages))
    page = BeautifulSoup((report / "report.html").read_text(), "html.parser")
    for table in page.select("table:not(.folded-in-print *)"):
        for row in (table.select("tr")[0], table.select("tr")[-1]):
            assert squeezed(row.select(":is(th, td):not([hidden])")[-1].get_text()) in printed
    assert squeezed(NASTY) in printed


def test_tables_and_figures_are_saved_and_formulas_are_disarmed(report):
    with (report / "quick" / "tables" / "class-iou-table.csv").open(encoding="utf-8-sig") as file:
        assert f"'{NASTY}" in [row[0] for row in csv.reader(file)]
    with (report / "quick" / "tables" / "runs.csv").open(encoding="utf-8-sig") as file:
        assert float(next(csv.DictReader(file))["Training (samples/s)"]) == pytest.approx(98, 0.03)
    released = "workflow curves curves-2 class-iou confusion predictions training-seeds quality-against-time power"
    released += " time-breakdown inference-seeds latency sweep-batch-curves tuning-loops tuning-progress"
    for name in released.split():
        assert ElementTree.parse(report / "quick" / "figures" / f"{name}.svg").findall(".//{*}text")
    link = BeautifulSoup((report / "report.html").read_text(), "html.parser").select_one("#runs a[download]")["href"]
    assert base64.b64decode(link.partition(",")[2]) == (report / "quick" / "tables" / "runs.csv").read_bytes()
    assert (report / "quick.pdf").read_bytes() == (report / "report.pdf").read_bytes()


def test_a_browser_finds_no_request_error_or_overflow(report):
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    with sync_playwright() as playwright:
        page, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("request", lambda request: request.url.startswith(("data:", "file:")) or problems.append(request.url))
        for event in ("pageerror", "dialog"):
            page.on(event, lambda found: problems.append(found))
        page.goto((report / "report.html").as_uri())
        for width, media in ((360, "screen"), (1280, "screen"), (700, "print")):
            page.set_viewport_size({"width": width, "height": 800})
            page.emulate_media(media=media)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, media
        page.set_viewport_size({"width": 390, "height": 800})
        page.emulate_media(media="screen")
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        assert page.evaluate(
            "[...document.querySelectorAll('.scroll')].every(box => box.scrollWidth <= box.clientWidth)"
        )
        for source, scale in page.evaluate("[...document.images].map(one => [one.src, one.width / one.naturalWidth])"):
            sizes_pt = re.findall(rb"font(?:-size)?: (?:\d+ )?([\d.]+)px", base64.b64decode(source.partition(",")[2]))
            assert min(map(float, sizes_pt)) * 4 / 3 * scale >= 10
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)") and not problems


def test_a_reviewer_who_imports_the_report_gets_its_verdicts_and_none_of_its_secrets(report, tmp_path):
    import_files([report / "report.html"] * 2, params.load("quick", {}, tmp_path))
    evidence = analysis.load("quick", tmp_path)
    theirs = read(report / "quick" / "verdicts.json")
    page = analysis.summary(evidence, analysis.table([{"no": "chart"}], "decision"))
    assert json.loads(dict(page.files)["verdicts.json"]) == theirs
    assert theirs["format"] == 1 and theirs["history"] and "tie" in {row["outcome"] for row in theirs["verdicts"]}
    assert len(evidence.sweep_points) and len(evidence.trials)
    everything = (report / "report.html").read_text() + "".join(map(Path.read_text, tmp_path.rglob("*.yaml")))
    assert not [secret for secret in SECRETS if secret in everything]


def test_a_reviewers_folder_can_be_moved(report, tmp_path):
    import_files([report / "report.html"], params.load("quick", {}, tmp_path / "here"))
    evidence = analysis.load("quick", (tmp_path / "here").rename(tmp_path / "there"))
    assert set(evidence.results.usd_per_hour) == {1, 2.5} and evidence.rules.speed_margin == 0.3


@pytest.mark.parametrize(("name", "message"), [("report.pdf", "Import the report's HTML"), (".", "mean.*report.html")])
def test_importing_the_wrong_part_of_a_report_names_the_right_one(report, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        import_files([report / name], params.load("quick", {}, tmp_path))


def test_a_strangers_report_brings_no_commands_and_no_paths(tmp_path):
    with zipfile.ZipFile(tmp_path / "evidence.zip", "w") as bundle:
        bundle.writestr("evidence.json", '{"format": 1}')
        bundle.writestr("settings.yaml", "environments: {cpu: {setup: [touch owned]}}")
        bundle.writestr("hardware.yaml", "cards: []")
        bundle.writestr("records/../../../out.json", json.dumps(one_record()))
    import_files([tmp_path / "evidence.zip"], params.load("quick", {}, tmp_path / "work"))
    assert "touch" not in "".join(path.read_text() for path in tmp_path.rglob("*.yaml"))
    assert all(path.is_relative_to(tmp_path / "work/executed/quick/imported") for path in tmp_path.rglob("*.json"))


@pytest.mark.parametrize(
    ("page", "message"), [("<html>", "holds no records"), ('<a href="data:application/zip;base64,AAAA">', "is damaged")]
)
def test_a_page_without_sound_records_is_refused(tmp_path, page, message):
    (tmp_path / "report.html").write_text(page)
    with pytest.raises(InputError, match=message):
        import_files([tmp_path / "report.html"], params.load("quick", {}, tmp_path))


def test_only_tagged_cells_run_and_a_last_lines_object_is_not_published(tmp_path, monkeypatch):
    notebook = nbformat.read(ROOT / "notebooks" / "05_report.ipynb", 4)
    tagged = {"metadata": {"tags": ["report"]}}
    notebook.cells = [
        *(cell for cell in notebook.cells[:3] if cell.cell_type == "code"),
        nbformat.v4.new_code_cell("1 / 0"),
        nbformat.v4.new_markdown_cell("a private note"),
        nbformat.v4.new_markdown_cell("A *public* note", **tagged),
        nbformat.v4.new_code_cell("import seaborn\nseaborn.stripplot(evidence.results, x='mean_iou')", **tagged),
        nbformat.v4.new_code_cell("analysis.table(evidence.results[['seed']], 'mine', 'Seeds.')", **tagged),
    ]
    (tmp_path / "notebooks").mkdir()
    nbformat.write(notebook, tmp_path / "notebooks" / "05_report.ipynb")
    monkeypatch.chdir(made_up.write(tmp_path, [one_record()]))
    assert main(["render"]) == 0
    page = BeautifulSoup((tmp_path / "report" / "report.html").read_text(), "html.parser")
    assert page.em.get_text() == "public" and len(page.select("img")) == 1
    assert "private" not in page.get_text() and "Axes" not in page.get_text()
    assert (tmp_path / "report" / "quick" / "tables" / "mine.csv").read_text("utf-8-sig").split() == ["Seed", "1"]


def printed(markup):
    pdf, warnings = to_pdf(BeautifulSoup(markup, "html.parser"))
    return PdfReader(io.BytesIO(pdf)).pages[0], warnings


def test_a_table_of_few_but_tall_rows_goes_on_over_the_page():
    rows = "".join(f"<tr><td>row{number}</td><td>{'word ' * 300}</td></tr>" for number in range(12))
    pdf, _ = to_pdf(BeautifulSoup(f"<figure><table>{rows}</table></figure>", "html.parser"))
    first, *_, last = (page.extract_text() for page in PdfReader(io.BytesIO(pdf)).pages)
    assert "row1" in first and "row11" not in first and "row11" in last


def test_the_pdf_keeps_cells_under_a_rowspan_in_their_columns():
    rows = "<tr><th>a</th><th>b</th></tr><tr><td rowspan=2>left</td><td>one</td></tr><tr><td>two</td></tr>"
    lines = printed(f"<table>{rows}</table>")[0].extract_text(extraction_mode="layout").splitlines()
    one, two = (next(line.index(word) for line in lines if word in line) for word in ("one", "two"))
    assert one == two > 10


def test_the_pdf_names_a_font_that_it_lacks(monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    page, warnings = printed("<p>道路 도로 ถนน дорога</p>")
    assert [re.search(r"Noto Sans \w+", text)[0] for text in warnings] == ["Noto Sans Thai", "Noto Sans CJK"]
    assert "Install Noto Sans Thai" in " ".join(page.extract_text().split())


def test_the_characters_that_are_not_looked_up_are_in_the_font():
    face = FT2Font(str(fonts_for("")[0][0]))
    unasked = BEYOND_LATIN.sub("", "".join(map(chr, range(0x3000))))
    assert all(face.get_char_index(ord(char)) for char in unasked if char.isprintable())


def test_the_pdf_takes_a_font_that_is_installed():
    if fonts_for("ถนน")[1]:
        pytest.skip("no Thai font is installed")
    page, warnings = printed("<p>ถนน</p>")
    assert not warnings and len({font.get_object()["/BaseFont"] for font in page["/Resources"]["/Font"].values()}) == 2


def one_record():
    return made_up.records([Card("Ash", 100, seeds=1, launch_noise=0)])[0]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda record: json.dumps(record)[:500], "not valid JSON"),
        (lambda record: json.dumps(record | {"format": 99}), "newer than this segbench"),
        (lambda record: json.dumps(record | {"history": []}), "damaged: history"),
        (
            lambda record: json.dumps(record).replace('"window_step_ms": 320.0', '"window_step_ms": NaN'),
            "window_step_ms",
        ),
        (lambda record: '{"device": "x", "test_metrics": {}}', "is damaged"),
        (lambda record: "[]", "not a segbench file"),
    ],
)
def test_import_refuses_bad_files_by_name_and_takes_none(tmp_path, capsys, spoil, message):
    (tmp_path / "good.json").write_text(json.dumps(one_record()))
    (tmp_path / "bad.json").write_text(spoil(one_record()))
    assert main(["import", str(tmp_path / "good.json"), str(tmp_path / "bad.json"), "--workdir", str(tmp_path)]) == 2
    said = capsys.readouterr().err
    assert "bad.json" in said and message in said and not (tmp_path / "executed").exists()
