"""A folder in which release f199d14 had moved records about.

Its commands trained the model of `nets.py` under a variable, redid the run, met another host, tried three epochs and
went back to two, swept, tuned, screened, and imported a machine called west.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import ROOT, read
from sites import Site

from segbench_lib import analysis, params
from segbench_lib.pipeline import planner
from segbench_lib.records.folder import read_folder
from segbench_lib.records.model_code import Watched

NAME = "cpu_tuned_seed1"


@pytest.fixture
def site(tmp_path, monkeypatch):
    shutil.unpack_archive(ROOT / "tests/formats/f199d14/moved.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planner.StagePlanner, "_watch", lambda *_: Watched())
    site = Site(tmp_path)
    site.params = params.load("mine")
    site.folder = site.params.results_folder
    record = read(site.folder / f"results_{NAME}.json")
    site.environment = record["environment"]
    site.dataset.info.fingerprint = record["data"]["fingerprint"]
    return site


def shown(site):
    return {(entry.id, entry.standing) for entry in read_folder(site.folder).entries}


def test_it_opens_with_the_releases_own_verdicts(site):
    page = analysis.summary(analysis.load("mine"), analysis.table([{"no": "chart"}], "decision"))
    now, then = json.loads(dict(page.files)["verdicts.json"]), read("report/mine/verdicts.json")
    for table in ("verdicts", "choices", "history"):
        for new, old in zip(now[table], then[table], strict=True):
            if new["cautious_ratio"] and table != "history":  # that release gave a winner's ratio over the best case
                new |= {"ratio": new["cautious_ratio"], "low": new["cautious_low"], "high": old["high"]}
            for key in old.keys() - {"next_step"}:  # which now holds a command
                assert new[key] == (pytest.approx(old[key]) if isinstance(old[key], float) else old[key]), key
    assert len(shown(site)) == 9  # a run, its baseline, a sweep, a search and a launch; and four of west


def test_its_machine_can_be_renamed_without_repeating_work(site):
    site.set(machine="renamed")
    assert site.command() == ([], "") and "renamed" in set(analysis.load("mine").results.machine)


def test_its_work_stands_what_was_set_aside_can_return_and_no_record_is_lost(site):
    files = {path: path.read_bytes() for path in site.folder.rglob("*.json")}
    before = shown(site)
    assert site.command() == ([], "") and site.other_stage("tune") == (False, "") and site.begin("screen") == ""
    site.set(sweep=site.params.sweep.model_dump() | {"latency_limit_ms": 5})
    assert site.other_stage("sweep") == (False, "") and shown(site) == before
    site.set(epochs=3)
    assert site.command()[0] == [] and read(site.folder / f"results_{NAME}.json")["params"]["epochs"] == 3
    site.set(epochs=2)
    assert site.command()[0] == [] and shown(site) == before
    assert all(path.read_bytes() == content for path, content in files.items())
    assert site.command(redo=True)[0] == [NAME]
    assert set(files.values()) <= {path.read_bytes() for path in site.folder.rglob("*.json")}


def test_a_new_seed_joins_the_runs_of_its_model(site):
    site.set(seeds=[1, 2])
    site.command()
    runs = [entry.record for entry in read_folder(site.folder).entries if entry.purpose == "Result"]
    assert len({run.environment.code for run in runs if run.model.name == "nets:build"}) == 1


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda site: site.set(environments={"cpu": {"variables": {"FOO": "new"}}}), "variable FOO changed"),
        (lambda site: site.set(learning_rate=0.5), "learning_rate changed from 0.01 to 0.5."),
        (lambda _: Path("blocks.py").write_text("def stem(): pass"), "and did not record which"),
    ],
)
def test_a_change_that_comes_with_the_upgrade_is_seen_and_no_reason_is_invented(site, change, named):
    change(site)
    trained, said = site.command()
    assert trained == [NAME] and named in said
