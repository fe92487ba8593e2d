"""The first page as it is published: its size, and that every medium shows the same advice."""

import io
import json
import shutil

import made_up
import pytest
from bs4 import BeautifulSoup
from helpers import FORMATS
from made_up import change, records
from pypdf import PdfReader
from reading import load, on, published, said, screening, tables, text

from segbench_lib import analysis, params
from segbench_lib.records.importing import import_files
from segbench_lib.report.pdf import to_pdf
from segbench_lib.report.wording import beside_margin

LONG = "NVIDIA GeForce RTX 4090 Laptop GPU with a long name"
DOUBTFUL = {"data.leakage.test_frames_near_train": 0.5, "data.origin": "generated", "data.notes": ["Caution: odd."]}
BOTH = [on("east", 800), on("west", 400)]
REPORTS = {
    "one run": lambda: records([on(None, 400, LONG, seeds=1)]),
    "two cards": lambda: records([*BOTH, on("east", 300, recipe="reference")]),
    "a screening beside a run": lambda: records(BOTH[:1]) + screening(BOTH),
    "many, with all that can be wrong": lambda: records(
        [
            on(f"a rather long name of machine 道路 {at}", 400 + at, LONG, seeds=2, changes=DOUBTFUL | odd)
            for at, odd in enumerate([{"parity.output_error": 1}, {"params.epochs": 9}, *[{}] * 12])
        ]
    ),
}


def words_besides_tables(page):
    for table in page.select("table"):
        table.decompose()
    return len(page.get_text(" ").split())


@pytest.mark.parametrize("name", REPORTS)
def test_the_page_has_a_question_one_chart_150_words_and_one_sheet(tmp_path, name):
    prices = "machines: {east: {usd_per_hour: 3}, west: {usd_per_hour: 1}}"
    body, _ = published(load(tmp_path, REPORTS[name](), prices, workload={"images_per_year": 1e6}))
    first, second, *_ = (page.extract_text() for page in PdfReader(io.BytesIO(to_pdf(body)[0])).pages)
    assert "served a year" in first and "Cautions" not in first and "headline figures" in second
    assert ("Next:" in first) == ("Next:" in body.get_text())
    page = body.select_one("#first-page")
    assert (
        page.h1.get_text().endswith("?") and len(page.select("figure")) == 1 and len(page.select(".machines tr")) <= 7
    )
    assert words_besides_tables(page) <= 150


def test_a_first_report_has_room_for_its_cautions(tmp_path):
    changes = {"environment.kind": "cpu", "model.train_flops": 4e8, "data.leakage.test_frames_near_train": 0.5}
    cards = [
        on(
            None,
            90,
            "Intel(R) Xeon(R) Platinum 8481C CPU @ 2.70GHz",
            changes,
            recipe=recipe,
            slow_by=2,
            slow_epochs=(1, 2, 3, 4, 5),
        )
        for recipe in ("tuned", "reference")
    ]
    page = published(load(tmp_path, records(cards)))[0].select_one("#first-page").get_text()
    assert "toy size" in page and "overstated" in page


def test_the_page_the_pdf_the_terminal_and_the_file_show_one_advice(tmp_path):
    evidence = load(tmp_path, records(BOTH), "machines: {east: {usd_per_hour: 3}, west: {usd_per_hour: 1}}")
    body, part = published(evidence)
    printed = "".join(PdfReader(io.BytesIO(to_pdf(body)[0])).pages[0].extract_text().split())
    decisions = json.loads(dict(part.files)["verdicts.json"])["advice"][0]["decisions"][:6]
    assert [one["choose"] for one in decisions] == [["east"], ["east"], ["west"], ["east"], ["east"], ["west"]]
    for one in decisions:
        _, choose, by, _ = body.select(f"tr[data-question={one['question']}] td")
        shown = f"{one['ratio']:.2f}×{one['low']:.2f}to{one['high']:.2f}"
        assert (choose.get_text(), "".join(by.get_text().split())) == (one["choose"][0], shown)
        assert one["choose"][0] + shown in printed and f"{one['choose'][0]}. {one['ratio']:.2f}×" in said(evidence)
    chart = dict(part.files)["figures/decision.svg"]
    assert all(f">{score['value']:.0f}<" in chart for score in decisions[0]["scores"])


def test_with_many_machines_the_chart_has_the_leaders_and_counts_the_rest(tmp_path):
    body, part = published(load(tmp_path, records([on(f"m{at:02}", 300 + 20 * at, seeds=1) for at in range(12)])))
    chart = dict(part.files)["figures/decision.svg"]
    assert ">m11<" in chart and ">m00<" not in chart and "7 machines are left out" in body.figcaption.get_text()


@pytest.mark.parametrize(("ratio", "shown"), [(1.0296, "1.0296"), (1.032, "1.032"), (1.026, "1.026"), (1.04, "1.04")])
def test_an_end_of_an_interval_has_the_digits_to_agree_with_the_rule(ratio, shown):
    assert beside_margin(ratio, 0.03) == shown


def test_times_to_different_targets_never_share_a_column(tmp_path):
    made = records([on("east", 400), on("east", 400, miou=0.3, changes={"params.learning_rate": 0.1})])
    evidence = load(tmp_path, made)
    table = BeautifulSoup(analysis.table(evidence.by_entrant(["to_target_s"]), "mine").markup, "html.parser")
    targets = [f"{target:.3f}" for target in evidence.results.target_miou.unique()]
    assert [title.get_text()[-5:] for title in table.select("th")[1:3]] == targets
    cells = [[cell.get_text() == "–" for cell in row.select("td")[1:3]] for row in table.select("tbody tr")]
    assert cells == [[False, True], [True, False]]


def test_a_search_gets_a_row(tmp_path):
    (folder := tmp_path / "executed" / "quick").mkdir(parents=True)
    shutil.copy(FORMATS / "tuning.json", folder)
    for made in ([], records(BOTH)):
        body, part = published(load(tmp_path, made))
        assert (
            body.select("#first-page tr[data-question=tuning]")
            and json.loads(dict(part.files)["verdicts.json"])["tuning"]
        )


def test_the_studys_own_files_open_with_the_finding(tmp_path, shared):
    import_files([shared / "study-results"], params.load("quick", {}, tmp_path))
    body, part = published(analysis.load("quick", tmp_path))
    page = body.select_one("#first-page")
    assert "32×" in page.h1.get_text() and "1,476" in page.select_one(".finding").get_text()
    assert len(page.select("tbody tr")) == 4 and all(
        text in dict(part.files)["figures/decision.svg"] for text in (">12.0†<", ">96.0<")
    )
    assert words_besides_tables(page) <= 150


def test_clocks_that_disagree_on_a_busy_machine_are_blamed_on_the_other_work(tmp_path):
    made = records([on("east", 400, seeds=1), on("west", 300, seeds=1)])
    change(made[0], {"timing.window_step_ms": 400, "timing.load": {"signs": ["steal time"]}})
    evidence = load(tmp_path, made)
    assert evidence.advice[0].decision("latency").doubt == "disturbed" and not evidence.advice[0].scores("latency")[1:]
    assert "clocks" not in said(evidence) and "steal time" in text(analysis.checks(evidence))
    change(made[0], {"timing.step_ms.median": 20, "run.seed": 2})
    assert "contradicted by wall time" in load(tmp_path, made[:1]).results["flags"].sum()


def test_sections_with_nothing_to_say_are_left_out(tmp_path):
    evidence = analysis.load("quick", made_up.write(tmp_path, records([on("east", 400, seeds=1)])))
    parts = [getattr(analysis, name)(evidence) for name in ("discussion", "energy_and_cost", "published", "sweep")]
    assert not any(map(text, parts)) and "published-audit" in tables(*parts)
