"""Entrants, prices, history and imports."""

import json
import shutil
import zipfile

import made_up
import pytest
from helpers import FORMATS
from made_up import Card, change, records
from reading import PRICES, load, said, verdict

from segbench_lib import InputError, analysis, params
from segbench_lib.params.hardware import read_hardware
from segbench_lib.params.saved import load_saved
from segbench_lib.records.importing import import_files
from segbench_lib.records.schema import Failure
from segbench_lib.records.store import read_folder


@pytest.mark.parametrize(
    ("changes", "entrant"),
    [
        ({"environment.driver": "2"}, "Ash (driver 2), tuned"),
        ({"environment.host_cpu": "Xeon"}, "Ash (host Xeon), tuned"),
        ({"environment.threads": 2}, "Ash (threads 2), tuned"),
        ({"environment.versions.triton": "3.1"}, "Ash (triton 3.1), tuned"),
        ({"environment.code": "method 1, steps a1"}, "Ash (code method 1, steps a1), tuned"),
        ({"params.compile": "off"}, "Ash (compile off), tuned"),
        ({"recipe.compiler": "inductor"}, "Ash, tuned (compiler inductor)"),
        ({"environment.switches": {"tf32": True}}, "Ash, tuned (tf32 on)"),
        ({"environment.machine": "lab"}, "lab: Ash, tuned"),
    ],
)
def test_whatever_differs_makes_another_configuration(tmp_path, changes, entrant):
    evidence = load(tmp_path, records([Card("Ash", 140, changes=changes), Card("Ash", 100)]))
    found = verdict(evidence, "training_speed")
    assert (found.leaders, found.ratio) == ([entrant], pytest.approx(1.4, 0.02))


def test_a_release_that_measures_alike_is_the_same_configuration(tmp_path):
    changes = {"environment.versions.segbench": "9", "environment.commit": "f00", "recipe.label": "renamed"}
    assert load(tmp_path, records([Card("Ash", 100, changes=changes), Card("Ash", 100)])).results.entrant.nunique() == 1


def test_other_hosts_and_precisions_get_a_caution(tmp_path):
    other = Card("Elm", 100, changes={"environment.host_cores": 64, "recipe.precision": "fp16"})
    page = said(load(tmp_path, records([Card("Ash", 100), other])))
    assert "made up with 64 cores" in page and "Ash, tuned used bf16 and Elm, tuned used fp16" in page


def test_a_baseline_leaves_the_comparison_and_shows_what_changed(tmp_path):
    made_up.write(tmp_path, records([Card("Ash", 1000)]), "quick/baseline/old")
    evidence = load(tmp_path, records([Card("Ash", 500, changes={"environment.driver": "2"}), Card("Elm", 700)]))
    assert verdict(evidence, "training_speed").leaders == ["Elm, tuned"]
    change = verdict(evidence, "training_speed", "history")
    assert (change.before, change.after, change.change) == ("Ash (driver 1), tuned", "Ash (driver 2), tuned", "worse")
    assert change.low < 0.5 < change.high < 0.52 and verdict(evidence, "memory", "history").change == "tie"
    assert "training speed is worse (0." in said(evidence)


def test_a_faster_driver_that_loses_quality_is_no_gain(tmp_path):
    made_up.write(tmp_path, records([Card("Ash", 400)]), "quick/baseline/old")
    evidence = load(tmp_path, records([Card("Ash", 800, miou=0.5, changes={"environment.driver": "2"})]))
    assert verdict(evidence, "quality", "history").change == "worse"
    assert verdict(evidence, "training_speed", "history").change != "better"


OWNED = "purchase_usd: 17532, life_years: 2, utilisation: 0.5, usd_per_kwh: 0.2, host_watts: 100"


@pytest.mark.parametrize(
    ("price", "cards", "usd_per_hour", "for_one_card"),
    [
        ("usd_per_hour: 3", 2, 6, 3),
        ("node_usd_per_hour: 24, cards: 8", 2, 6, 3),
        ("node_usd_per_hour: 24", 2, 24, 24),
        (OWNED, 1, 2 + 0.2 * 0.5, 2.1),  # 17,532 USD over 8,766 hours of use, and 500 W
        (OWNED + ", cards: 4", 2, 1 + 0.2 * 0.45, 0.5 + 0.2 * 0.225),
    ],
)
def test_a_machines_price(tmp_path, price, cards, usd_per_hour, for_one_card):
    (record,) = records([Card("Ash", 400, seeds=1, changes={"environment.machine": "lab", "run.cards": cards})])
    record["energy"] = {"source": "made up", "train_j": 400 * record["history"][-1]["elapsed_s"], "readings": []}
    run = load(tmp_path, [record], f"{PRICES}machines: {{lab: {{{price}}}}}").results.iloc[0]
    assert run.training_usd_per_million == pytest.approx(usd_per_hour / (3600 * run.train_samples_per_s) * 1e6)
    assert run.inference_usd_per_million == pytest.approx(for_one_card / (3600 * run.inference_samples_per_s) * 1e6)


def test_electricity_that_was_not_measured_is_not_free(tmp_path):
    made = records([Card("Ash", 400, changes={"environment.machine": "lab"}), Card("Elm", 200)])
    evidence = load(tmp_path, made, f"{PRICES}machines: {{lab: {{{OWNED}}}}}")
    assert verdict(evidence, "training_cost").outcome == "undecided"
    assert "lab: Ash is worth up to 4.0" in said(evidence)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("machines: {a: {usd_per_hour: 1, purchase_usd: 5}}", "give one of"),
        ("machines: {a: {purchase_usd: 5}}", "needs purchase_usd, life_years"),
        ("machines: {a: {usd_per_hour: -1}}", "machines.a.usd_per_hour"),
        ("cards: [{name: a, match: '-'}]", "match"),
    ],
)
def test_a_bad_price_is_refused_by_name(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, records([Card("Ash", 400, seeds=1)]), table)


@pytest.mark.parametrize(
    ("reported", "bf16_tflops"),
    {
        "NVIDIA L4": 121,
        "NVIDIA L40S": 362,
        "NVIDIA A10G": 70,
        "NVIDIA H100 PCIe": 756,
        "NVIDIA GeForce RTX 4090": 165.2,
        "NVIDIA B200": 2250,
        "AMD Instinct MI300X": 1300,
        "NVIDIA A100-SXM4-80GB MIG 1g.10gb": None,
        "GRID A100-20C": None,
        "NVIDIA L40S-12Q": None,
        "NVIDIA GeForce RTX 4090 Laptop GPU": None,
    }.items(),
)
def test_peaks_belong_to_whole_cards(reported, bf16_tflops):
    card = read_hardware().find(reported)
    assert (card and card.peak_tflops.get("bf16")) == bf16_tflops


def test_a_name_with_a_comma_is_one_name_and_a_slice_can_have_its_own_entry(tmp_path):
    (tmp_path / "h.yaml").write_text("cards:\n- name: a\n  match: A100, 80GB\n- {name: b, match: A100 MIG 1g.10gb}")
    names = ["NVIDIA H100 80GB HBM3", "NVIDIA A100 80GB", "NVIDIA A100 80GB MIG 1g.10gb"]
    assert [getattr(read_hardware(tmp_path / "h.yaml").find(name), "name", None) for name in names] == [None, "a", "b"]


def test_importing_a_folder_takes_everything_and_names_its_machine(tmp_path):
    there = made_up.write(tmp_path / "there", records([Card("Ash", 400, seeds=2)])) / "executed" / "quick"
    made_up.write(tmp_path / "there", records([Card("Elm", 400, seeds=1)]), "quick/imported")
    for name in ("sweep_cpu.json", "tuning.json", "results_cpu_reference_seed1.json"):
        shutil.copy(FORMATS / name, there)
    settings = params.load("quick", {}, tmp_path)
    for machine in (None, "first name", "lab", None):
        import_files([there], settings, machine)
    evidence = analysis.load("quick", tmp_path)
    assert sorted(evidence.results.machine) == ["Elm", "lab", "lab", "lab"]
    assert set(evidence.sweep_points.machine) == {"lab"} and len(evidence.trials)
    with pytest.raises(InputError, match="Did you mean .*executed/quick"):
        import_files([tmp_path / "there"], settings)


def test_two_drivers_imports_give_a_verdict_even_on_one_run_each(tmp_path):
    for driver, rate in (("550", 100), ("570", 140)):
        (record,) = records([Card("Ash", rate, seeds=1, launch_noise=0)])
        (tmp_path / "r.json").write_text(json.dumps(change(record, {"environment.driver": driver, "format": 1})))
        import_files([tmp_path / "r.json"], params.load("quick", {}, tmp_path))
    found = verdict(analysis.load("quick", tmp_path), "training_speed")
    assert (found.leaders, found.ratio) == (["Ash (driver 570), tuned"], pytest.approx(1.4))


NEW = {"environment.driver": "2", "run.finished_at": "2026-02-01T00:00:00Z"}


def test_an_old_driver_that_failed_parity_does_not_make_the_new_one_faster(tmp_path):
    made_up.write(tmp_path, records([Card("Ash", 800, changes={"parity.output_error": 1})]), "quick/baseline/old")
    history = load(tmp_path, records([Card("Ash", 400, changes=NEW)])).history
    assert history.change.tolist() == ["better", "worse", "worse", "worse", "worse", "tie"]


def test_history_compares_like_with_like(tmp_path):
    ways = ((100, {}), (140, {"recipe.compiler": "inductor"}))
    cards = [Card("Ash", rate, launch_noise=0.002, changes=way | age) for rate, way in ways for age in ({}, NEW)]
    assert load(tmp_path, records(cards)).history.query("question == 'training_speed'").change.tolist() == ["tie"] * 2


def test_a_baseline_from_before_the_machine_had_a_name_is_still_its_baseline(tmp_path):
    made_up.write(tmp_path, records([Card("Ash", 800)]), "quick/baseline/old")
    evidence = load(
        tmp_path, records([Card("Ash", 500, changes=NEW | {"environment.machine": "box"}), Card("Elm", 600)])
    )
    assert verdict(evidence, "training_speed").leaders == ["Elm, tuned"] and len(evidence.history)


@pytest.mark.parametrize(("machine", "runs"), [("lab", 5), (None, 10)])
def test_runs_that_a_named_machine_did_again_replace_its_earlier_import(tmp_path, capsys, machine, runs):
    for day in (1, 2):
        made = records([Card("Ash", 400, changes={"run.finished_at": f"2026-02-0{day}T00:00:00Z"})], day)
        import_files(
            [made_up.write(tmp_path, made, f"day{day}") / "executed" / f"day{day}"],
            params.load("quick", {}, tmp_path),
            machine,
        )
    assert len(analysis.load("quick", tmp_path).results) == runs and "arlier r" in capsys.readouterr().out
    assert len(list(tmp_path.glob("executed/quick/imported/**/results_*"))) == 10


def test_one_name_for_two_machines_is_refused(tmp_path):
    made_up.write(tmp_path, records([Card("Ash", 400, changes={"environment.machine": name}) for name in "ab"]), "both")
    with pytest.raises(InputError, match=r"several machines \(a, b\)"):
        import_files([tmp_path / "executed" / "both"], params.load("quick", {}, tmp_path), "c")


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
def test_an_imported_failure_gives_way_to_its_machines_later_success(tmp_path, failure, machines, stays):
    failed = json.loads((FORMATS / "failed_run.json").read_text()) | {"name": "cpu_reference_seed1"} | failure
    (tmp_path / "failed.json").write_text(json.dumps(failed))
    for path, machine in zip(
        (tmp_path / "failed.json", FORMATS / "results_cpu_reference_seed1.json"), machines, strict=True
    ):
        import_files([path], params.load("quick", {}, tmp_path), machine)
    assert bool(read_folder(tmp_path / "executed" / "quick").of(Failure)) == stays
    assert len(list(tmp_path.glob("executed/quick/imported/**/failed_*"))) == 1


def test_each_report_brings_its_machines_prices_and_ones_own_beat_them(tmp_path, monkeypatch):
    for name in ("east", "west"):
        with zipfile.ZipFile(tmp_path / f"{name}.zip", "w") as bundle:
            bundle.writestr("evidence.json", '{"format": 1}')
            bundle.writestr("settings.yaml", "epochs: 1")
            bundle.writestr("records/results_a.json", json.dumps(records([Card(name, 100, seeds=1)])[0]))
            bundle.writestr("hardware.yaml", json.dumps({"machines": {name: {"usd_per_hour": 2}}}))
    import_files([tmp_path / "east.zip", tmp_path / "west.zip"], params.load("quick", {}, tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "params").mkdir()
    (tmp_path / "params" / "hardware.yaml").write_text("machines: {east: {usd_per_hour: 5}}")
    table = read_hardware(load_saved(None, {}, None).hardware_table)
    assert [table.price(name, "", 1, None).usd_per_hour for name in ("east", "west")] == [5, 2]
