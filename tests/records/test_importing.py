"""Importing is a union. Machines here write their records as kernels do, with made-up figures."""

import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import made_up
import pytest
from helpers import FORMATS, read
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import Card, change, records
from reading import said, verdict
from sites import Site, stored_records

from segbench_lib import InputError, analysis, params
from segbench_lib.records.folder import read_folder
from segbench_lib.records.importing import import_files
from segbench_lib.records.schema import Failure


def take(workdir, *paths, machine=None):
    import_files(list(paths), params.load("quick", {}, workdir), machine)
    return analysis.load("quick", workdir)


def earlier(folder, card, day=1, machine=None, seed=0):
    """A results folder of format 2."""
    changes = {"environment.machine": machine, "run.finished_at": f"2026-02-{day:02}T00:00:00+00:00"}
    made = [change(record, changes) for record in records([card], 100 * day + seed)]
    return made_up.write(folder, made) / "executed" / "quick"


def report_of(workdir, path, table="cards: []", **rules):
    """Write the evidence that a folder's report would hold."""
    path.with_suffix(".yaml").write_text(table)
    evidence = analysis.load("quick", workdir, hardware_table=path.with_suffix(".yaml"), **rules)
    path.write_text(analysis.appendix(evidence).markup)
    return path


def answers(evidence):
    tables = [getattr(evidence, name).to_json(double_precision=15) for name in ("verdicts", "choices", "history")]
    return tables, evidence.rules.given_rules, [failure.name for failure in evidence.contents.of(Failure)]


def speeds(evidence):
    rates = evidence.results.groupby("machine").train_samples_per_s
    return {machine: (len(rows), round(rows.mean() / 0.98, -2)) for machine, rows in rates}


@pytest.fixture(scope="module")
def post(tmp_path_factory):
    """All that two machines sent. East was redone, with its clock set back, and each report has its own margins."""
    root = tmp_path_factory.mktemp("post")
    east, west = Site(root / "east", machine="east", seeds=[1, 2]), Site(root / "west", machine="west", seeds=[1, 2])
    east.samples_per_s, east.year = 300, 2099
    east.command()
    sent = [report_of(east.workdir, root / "east1.html", "machines: {east: {usd_per_hour: 9, price_date: 2026-01}}")]
    sent.append(Path(shutil.copy(east.folder / "results_cpu_reference_seed1.json", root / "loose.json")))
    east.samples_per_s, east.year = 600, 2001
    east.command(redo=True)
    prices = "machines: {east: {usd_per_hour: 2, price_date: 2026-02}}"
    sent.append(report_of(east.workdir, root / "east2.html", prices, quality_margin=0.3))
    west.fail("cpu_reference_seed2")
    sent.append(Path(shutil.copytree(west.folder, root / "west-early")))
    west.command()
    sent.append(report_of(west.workdir, root / "west.html", "machines: {west: {usd_per_hour: 3}}", speed_margin=0.1))
    sent += [earlier(root / f"north{day}", Card("Oak", 100 * day, seeds=2), day, "north") for day in (1, 2)]
    return sent, answers(take(root / "reader", *sent)), root / "reader"


def test_what_was_done_again_replaces_the_earlier_and_the_strictest_margins_hold(post):
    evidence = analysis.load("quick", post[2])
    assert speeds(evidence) == {"east": (2, 600), "west": (2, 400), "north": (2, 200)}
    assert (evidence.rules.speed_margin, evidence.rules.quality_margin) == (0.1, 0.03)
    assert evidence.results.groupby("machine").usd_per_hour.mean().dropna().to_dict() == {"east": 2, "west": 3}
    assert not evidence.contents.of(Failure) and "Not counted: 5 imported records" in said(evidence)
    assert analysis.load("quick", post[2], speed_margin=0.01).rules.speed_margin == 0.01


@settings(max_examples=12)
@given(st.randoms(use_true_random=False))
def test_any_order_grouping_and_repetition_gives_the_same_verdicts_and_changes_no_record(post, draw):
    sent, expected, _ = post
    waiting = sent + draw.choices(sent, k=draw.randint(0, 3))
    draw.shuffle(waiting)
    with tempfile.TemporaryDirectory() as workdir:
        while waiting:
            count = draw.randint(1, 4)
            before = stored_records(Path(workdir))
            import_files(waiting[:count], params.load("quick", {}, workdir))
            assert before.items() <= stored_records(Path(workdir)).items()
            waiting = waiting[count:]
        assert answers(analysis.load("quick", workdir)) == expected


def test_a_report_that_is_passed_on_gives_the_same_verdicts_and_brings_nothing_back(post, tmp_path):
    sent, expected, reader = post
    passed_on = report_of(reader, tmp_path / "all.html")
    assert answers(take(tmp_path, passed_on)) == expected == answers(take(tmp_path, *sent))


def test_single_files_say_which_is_later_whatever_the_clock(tmp_path):
    site = Site(tmp_path / "site")
    files = []
    for site.samples_per_s, site.year in ((300, 2099), (600, 2001)):
        site.command(redo=True)
        files.append(
            Path(shutil.copy(site.folder / "results_cpu_reference_seed1.json", tmp_path / f"{site.year}.json"))
        )
    assert list(speeds(take(tmp_path, *files)).values()) == [(1, 600)]


def test_runs_under_an_earlier_variable_do_not_join_the_later_ones_until_the_sender_goes_back(tmp_path):
    site = Site(tmp_path / "site", machine="east")
    for number, (value, site.samples_per_s, seeds) in enumerate([("a", 300, [1, 2]), ("b", 600, [1]), ("a", 0, [1])]):
        site.set(environments={"cpu": {"variables": {"MODE": value}}}, seeds=seeds)
        site.command()
        evidence = take(tmp_path, report_of(site.workdir, tmp_path / f"{number}.html"))
        assert speeds(evidence) == {"east": (1, 600) if value == "b" else (2, 300)}


@pytest.mark.parametrize("changes", [{"environment.commit": "hidden"}, {"notes": ["a"], "run.finished_at": "2030"}])
def test_a_record_sent_twice_is_one_run(tmp_path, changes):
    for name, edits in (("a", {}), ("b", changes)):
        (tmp_path / f"{name}.json").write_text(json.dumps(change(records([Card("Ash", 400, seeds=1)])[0], edits)))
        evidence = take(tmp_path, tmp_path / f"{name}.json")
    assert len(evidence.results) == 1


def test_a_screening_of_format_2_that_was_done_again_replaces_all_earlier_launches(tmp_path):
    def launches(day, count):
        folder = earlier(tmp_path / str(day), Card("Ash", 100 * day, seeds=count, epochs=2), day, "east")
        for path in folder.iterdir():
            record = {key: value for key, value in read(path).items() if key != "test"}
            path.write_text(json.dumps(record | {"format": 1, "purpose": "screening"}))
        return folder

    assert speeds(take(tmp_path, launches(2, 2), launches(1, 5))) == {"east": (2, 200)}


def test_two_unnamed_machines_of_format_2_are_kept_apart_until_the_reader_names_them(tmp_path):
    slow, fast = (earlier(tmp_path / str(rate), Card("Ash", rate), seed=rate) for rate in (400, 800))
    evidence = take(tmp_path, slow, fast)
    assert sorted(speeds(evidence).values()) == [(5, 400), (5, 800)] and "--machine" in said(evidence)
    assert verdict(evidence, "training_speed", "choices").ratio == pytest.approx(2, rel=0.03)
    take(tmp_path, slow, machine="slow")
    assert speeds(take(tmp_path, fast, machine="fast")) == {"slow": (5, 400), "fast": (5, 800)}


def test_two_unnamed_machines_are_kept_apart_even_with_other_seeds_and_joined_on_the_readers_word(tmp_path):
    sites = [Site(tmp_path / str(seed), seeds=[seed]) for seed in (1, 2)]
    for site in sites:
        site.command()
    assert len(speeds(take(tmp_path, *(site.folder for site in sites)))) == 2
    assert speeds(take(tmp_path, *(site.folder for site in sites), machine="both")) == {"both": (2, 400)}


@pytest.mark.parametrize("seeds", [([2], [2]), ([2], [3])])
def test_copies_of_one_folder_that_went_on_on_two_hosts_are_two_machines(tmp_path, monkeypatch, seeds):
    Site(tmp_path / "first").command()
    for host, own_seeds in zip("ab", seeds, strict=True):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        site = Site(shutil.copytree(tmp_path / "first", tmp_path / host), seeds=own_seeds, epochs=4)
        site.samples_per_s = 400 if host == "a" else 800
        site.command()
        evidence = take(tmp_path, site.folder)
    assert sorted(speeds(evidence).values()) == [(1, 400), (1, 800)]


def test_work_that_a_sender_has_begun_to_redo_no_longer_counts(tmp_path):
    site = Site(tmp_path / "site", machine="east", seeds=[1, 2])
    site.command()
    take(tmp_path, site.folder)
    site.begin(redo=True)
    site.set(seeds=[1])
    site.command()
    assert speeds(take(tmp_path, site.folder)) == {"east": (1, 400)}


def test_the_readers_name_for_a_sender_holds_for_what_it_sends_later(tmp_path):
    site = Site(tmp_path / "site")
    site.command()
    take(tmp_path, site.folder, machine="lab")
    site.set(environments={"cpu": {"variables": {"MODE": "b"}}})
    site.samples_per_s = 600
    site.command()
    assert speeds(take(tmp_path, site.folder)) == {"lab": (1, 600)}


@pytest.mark.parametrize("order", [1, -1])
def test_work_done_again_with_an_edited_model_replaces_the_earlier(tmp_path, monkeypatch, order):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("segbench_lib.pipeline.planner.ask", lambda *_, **__: {})
    site = Site(tmp_path / "site", machine="east", model="net:build")
    sent = []
    for site.samples_per_s in (300, 600):
        Path("net.py").write_text(f"def build(): return {site.samples_per_s}")
        site.command()
        sent.append(report_of(site.workdir, tmp_path / f"{site.samples_per_s}.html"))
        if len(sent) == 1:
            site.other_stage("sweep")
    assert speeds(take(tmp_path, *sent[::order])) == {"east": (1, 600)}
    assert "net.py was not the same for the" in said(analysis.load("quick", site.workdir))


def test_a_machines_own_price_beats_a_later_guess_by_one_who_passed_its_records_on(tmp_path):
    for name in ("east", "west"):
        Site(tmp_path / name, machine=name).command()
    east = report_of(
        tmp_path / "east", tmp_path / "east.html", "machines: {east: {usd_per_hour: 2, price_date: 2026-01}}"
    )
    take(tmp_path / "west", east)
    west = report_of(
        tmp_path / "west", tmp_path / "west.html", "machines: {east: {usd_per_hour: 9, price_date: 2026-02}}"
    )
    assert [take(tmp_path, sent).results.usd_per_hour.max() for sent in (west, east)] == [9, 2]


def test_the_later_price_is_by_its_date_and_not_by_its_spelling(tmp_path):
    entries = ["usd_per_hour: 1, price_date: 2026-9-15", "usd_per_hour: 2, price_date: 2026-11-01"]
    sent = [priced(tmp_path, str(at), f"machines: {{east: {{{entry}}}}}", "east") for at, entry in enumerate(entries)]
    assert take(tmp_path, *sent).results.usd_per_hour[0] == 2


def test_a_folder_brings_its_margins_and_workload_as_its_report_does_and_all_its_json_files_can_be_named(tmp_path):
    site = Site(tmp_path / "site", speed_margin=0.5, workload={"images_per_year": 7})
    site.command()
    rules = take(tmp_path, site.folder).rules
    assert (rules.speed_margin, rules.workload.images_per_year) == (0.5, 7)
    assert len(take(tmp_path / "loose", *site.folder.glob("*.json")).results) == 1


def test_one_machines_files_sent_one_at_a_time_are_one_machine(tmp_path):
    for path in earlier(tmp_path / "there", Card("Ash", 400)).iterdir():
        evidence = take(tmp_path, path)
    assert speeds(evidence) == {"Ash": (5, 400)}


@pytest.mark.parametrize("in_one_folder", [False, True])
def test_one_name_for_two_machines_is_refused(tmp_path, in_one_folder):
    folders = [earlier(tmp_path / ("x" if in_one_folder else name), Card(name, 400), machine=name) for name in "ab"]
    with pytest.raises(InputError, match=r"several machines \(a, b\)"):
        take(tmp_path, *folders, machine="c")
    assert not (tmp_path / "executed").exists()


def test_importing_a_folder_takes_everything_and_the_readers_latest_name_holds(tmp_path, capsys):
    there = made_up.write(tmp_path / "there", records([Card("Ash", 400, seeds=2)])) / "executed" / "quick"
    made_up.write(tmp_path / "there", records([Card("Elm", 400, seeds=1)]), "quick/imported")
    for name in ("sweep_cpu.json", "tuning.json", "results_cpu_reference_seed1.json"):
        shutil.copy(FORMATS / name, there)
    for machine in (None, "lab", "second name", "lab", "lab", None):
        evidence = take(tmp_path, there, machine=machine)
    assert sorted(evidence.results.machine) == ["Elm", "lab", "lab", "lab"]
    assert set(evidence.sweep_points.machine) == {"lab"} and len(evidence.trials)
    assert capsys.readouterr().out.count("Already imported") == 2
    with pytest.raises(InputError, match="Did you mean .*executed/quick"):
        take(tmp_path, tmp_path / "there")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("failure", "machines", "stays"),
    [
        ({}, (None, None), False),
        ({}, ("lab", "lab"), False),
        ({"failed_at": "2020-01-01T00:00:00+00:00"}, ("lab", "lab"), False),
        ({"failed_at": "2099-01-01T00:00:00+00:00"}, ("lab", "lab"), True),
        ({}, ("lab", "another"), True),
        ({"name": "cpu_reference_seed2"}, (None, None), True),
    ],
)
def test_an_imported_failure_gives_way_to_its_machines_later_success(tmp_path, failure, machines, stays, order):
    failed = read(FORMATS / "failed_run.json") | {"name": "cpu_reference_seed1"} | failure
    (tmp_path / "failed.json").write_text(json.dumps(failed))
    paths = (tmp_path / "failed.json", FORMATS / "results_cpu_reference_seed1.json")
    for path, machine in list(zip(paths, machines, strict=True))[::order]:
        evidence = take(tmp_path, path, machine=machine)
    assert bool(evidence.contents.of(Failure)) == stays


def priced(tmp_path, name, table, machine=None, hardware="Ash"):
    """A report of format 1, whose table is whole."""
    (record,) = records([Card(hardware, 100, seeds=1, changes={"environment.machine": machine})], len(machine or ""))
    with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as bundle:
        bundle.writestr("evidence.json", '{"format": 1}')
        bundle.writestr("settings.yaml", "epochs: 1")
        bundle.writestr("records/results_a.json", json.dumps(record))
        bundle.writestr("hardware.yaml", table)
    return tmp_path / f"{name}.zip"


ASH = "cards: [{name: Ash, match: Ash, usd_per_hour: %s, price_date: 2026, peak_tflops: {bf16: %s}}]"


@pytest.mark.parametrize(
    ("own", "prices", "peak"),
    [
        ("cards: []", {"east": 2, "north": 4}, 500),
        ("cards: []\nmachines: {east: {usd_per_hour: 5}}", {"east": 5, "north": 4}, 500),
        (ASH % (1, 2000), {"east": 1, "north": 1}, 2000),
        (ASH % ("4.22, price_source: spheron.network", 2000), {"east": 2, "north": 4}, 2000),  # an old shipped one
    ],
)
def test_the_readers_prices_and_peaks_beat_those_of_reports_and_nobody_prices_a_rival(tmp_path, own, prices, peak):
    both = "\nmachines: {east: {usd_per_hour: 2}, north: {usd_per_hour: 99}}"
    take(tmp_path, priced(tmp_path, "a", ASH % (3, 900) + both, "east"), priced(tmp_path, "b", ASH % (4, 500), "north"))
    (tmp_path / "own.yaml").write_text(own)
    results = analysis.load("quick", tmp_path, hardware_table=tmp_path / "own.yaml").results.set_index("machine")
    assert results.usd_per_hour.to_dict() == prices and set(results.peak_tflops) == {peak}


@pytest.mark.parametrize(
    ("entries", "message"),
    [(["usd_per_hour: 1", "usd_per_hour: 2"], "different prices"), (["usd_per_hour: 12, cards: 8"], "node_usd")],
)
def test_an_imported_price_that_is_ambiguous_is_named_and_not_used(tmp_path, entries, message):
    sent = [priced(tmp_path, str(at), f"machines: {{east: {{{entry}}}}}", "east") for at, entry in enumerate(entries)]
    evidence = take(tmp_path, *sent)
    assert evidence.results.usd_per_hour.isna().all() and message in said(evidence)


def test_a_renamed_machine_keeps_the_price_that_its_report_gave(tmp_path):
    evidence = take(tmp_path, priced(tmp_path, "a", "machines: {east: {usd_per_hour: 2}}", "east"), machine="rack")
    assert evidence.results[["machine", "usd_per_hour"]].values.tolist() == [["rack", 2]]


def test_a_report_holds_no_other_quote_and_no_secret_of_a_price(tmp_path):
    token = "hf_" + "".join(random.Random(0).choices("abcdefXYZ123", k=30))
    table = "cards: [{name: Oak, match: Oak, usd_per_hour: 7.31, price_date: 2026, price_source: quote 4711},"
    table += " {name: Ash, match: Ash, usd_per_hour: 7.32, price_date: 2026, price_source: quote 4712}]\n"
    table += f"machines: {{east: {{usd_per_hour: 2, price_source: 'portal, {token}, in /home/mallory/quotes'}}}}"
    earlier(tmp_path / "east", Card("Ash", 400, seeds=1), machine="east")
    evidence = take(tmp_path, report_of(tmp_path / "east", tmp_path / "east.html", table))
    (sent,) = (path.read_text() for path in tmp_path.glob("executed/quick/imported/*/hardware.yaml"))
    assert not [text for text in ("471", "7.3", "Oak", token, "mallory") if text in sent]
    assert evidence.results.price_source[0] == "portal, <secret>, in <path>"


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT])
def test_a_killed_import_adds_nothing_and_the_next_command_finds_nothing_left(tmp_path, blow):
    source = earlier(tmp_path / "there", Card("Ash", 400))
    code = f"""
import itertools, os, signal
from segbench_lib.cli import main
calls, fsync = itertools.count(), os.fsync
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda file: os.kill(os.getpid(), {int(blow)}) if next(calls) == 3 else fsync(file)
raise SystemExit(main(["import", {str(source)!r}, "--workdir", {str(tmp_path)!r}]))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode in (-9, 130)
    folder = tmp_path / "executed" / "quick"
    assert not read_folder(folder).entries and (blow == signal.SIGKILL or not any(folder.glob("imported/*")))
    assert len(take(tmp_path, source).results) == 5
    assert not [path for path in folder.glob("imported/**/*") if path.name.startswith(".")]
