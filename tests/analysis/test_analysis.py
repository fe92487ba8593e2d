"""The checks, the audit of the published study, and loading."""

import importlib
import json
import pkgutil
import subprocess
import sys

import made_up
import numpy as np
import pytest
from bs4 import BeautifulSoup
from helpers import FORMATS, ROOT, read
from made_up import GIB, Card, change, records
from reading import load, said, tables, text

from segbench_lib import InputError, analysis, params
from segbench_lib.analysis.tables import GROUPS
from segbench_lib.analysis.validity import RULES
from segbench_lib.data.classes import TAG_SETS
from segbench_lib.data.detect.mask_pairs import BY_POSITION
from segbench_lib.records import import_files
from segbench_lib.report import figures, markup, plots
from segbench_lib.report.study import CLASSES, audit

WALL = {"throughput", "target"}
BUSY = {"signs": ["steal time"]}
ON_CPU = {"memory.kind": "process", "environment.kind": "cpu"}


@pytest.fixture
def undrawn(monkeypatch):
    """A figure is its caption and its panels' titles, since saving one is slow."""

    def figure(panels, name, caption=""):
        titles = [axis.get_title("left") for axis in np.ravel(panels) if hasattr(axis, "get_title")]
        return markup.Html(f"{caption} {titles}", name)

    monkeypatch.setattr(analysis, "figure", figure)
    monkeypatch.setattr(figures, "figure", figure)


def flagged(evidence, record=0):
    found = {}
    for finding in evidence.findings.query("tripped and record == @record").itertuples():
        found.setdefault(finding.check, set()).update(finding.affects)
    return found


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"inference.0.samples_per_s": 7000}, {"above the peak": {"inference"}}),
        ({"timing.step_ms.median": 30}, {"contradicted by wall time": {"step", "inference"}}),
        ({"timing.window_step_ms": 170, "timing.step_ms.median": 170}, {"contradicted by wall time": WALL | {"step"}}),
        ({"timing.train_samples_per_s": 440}, {"contradicted by wall time": WALL}),
        ({"timing.step_ms.median": 40, "timing.window_step_ms": 40}, {"host-bound": WALL | {"energy"}}),
        (
            {"timing.step_ms.median": 10, "timing.window_step_ms": 10},
            {"above the peak": {"step"}, "host-bound": WALL | {"energy"}},
        ),
        ({"test.mean_iou": 0.95}, {"scores restated": {"quality"}}),
        ({"history.3.load": BUSY}, {"disturbed": WALL | {"energy", "warm_up"}}),
        ({"history.3.load": {}, "timing.load": BUSY}, {"disturbed": {"step"}}),
        ({"inference.1.load": BUSY}, {"disturbed": {"inference"}}),
        ({"inference.2.samples_per_s": 600}, {"unsteady": {"inference"}}),
        ({"data.leakage.test_crops_sharing_frame": 1}, {"leakage": {"quality"}}),
        ({"data.leakage.test_frames_near_train": 0.5}, {"leakage": {"quality"}}),
        ({"memory.peak_allocated_bytes": 2 * GIB}, {"not a true peak": {"memory"}}),
        ({"parity.gradient_error": 0.9}, {"parity": set(GROUPS)}),
        ({"parity.output_error": None}, {"parity": set(GROUPS)}),
        ({"format": 1, "timing.resumed_at_epochs": [4]}, {"restarted": {"warm_up"}}),
        ({"timing.resumed_at_epochs": [4]}, {}),
        ({"timing.step_ms": None, "timing.window_step_ms": None, "timing.matrix_tflops": None, "parity": None}, {}),
    ],
)
def test_each_check_trips_and_flags_only_its_own_figures(tmp_path, changes, expected):
    made = records([Card("Ash", 400, seeds=4)])
    change(made[0], changes)
    evidence = load(tmp_path, made)
    assert flagged(evidence) == expected and evidence.results["flags"].tolist() == [list(expected), [], [], []]
    assert all(check in text(analysis.checks(evidence)).partition("checks passed")[0] for check in expected)


def test_epochs_that_vary_on_a_quiet_host_are_not_disturbed(tmp_path):
    made = records([Card("Ash", 400, seeds=3, epochs=5)])
    for record in made:
        for epoch, by in zip(record["history"], (1, 1.15, 0.87, 1.1, 0.95), strict=True):
            epoch |= {"train_s": by * epoch["train_s"], "load": {}}
        record["timing"]["train_samples_per_s"] = 5 * 9600 / sum(epoch["train_s"] for epoch in record["history"])
    assert not load(tmp_path, made).results["flags"].sum()


def test_a_check_that_could_not_run_has_not_passed(tmp_path):
    unknown = {"model.train_flops": None, "model.forward_flops": None, "parity": None}
    evidence = load(tmp_path, records([Card("Ash", 400, changes=unknown)]))
    outcomes = {row[0]: row[2] for row in tables(analysis.checks(evidence))["checks"]}
    assert [outcomes[name] for name in ("above the peak", "parity", "leakage")] == ["not checked"] * 2 + ["passed"]


def test_seeds_are_counted_after_some_are_set_aside(tmp_path):
    made = records([Card("Ash", 400, seeds=3)])
    change(made[0], {"timing.train_samples_per_s": 999})
    assert flagged(load(tmp_path, made), 1) == {"too few seeds": {"target"}}


def test_scores_come_from_the_confusion_matrix(tmp_path):
    changes = {"test.mean_iou": 0.95, "test.confusion": np.roll(np.eye(3, dtype=int), 1, 0).tolist()}
    run = load(tmp_path, records([Card("Ash", 400, seeds=1, changes=changes)])).results.iloc[0]
    assert (run.mean_iou, run.unlearned) == (0, made_up.CLASSES)


def test_the_warm_ups_of_restarts_are_not_added_up(tmp_path):
    restarted = {"format": 1, "timing.resumed_at_epochs": [3, 9], "timing.parts_s.warm_up": 90}
    assert load(tmp_path, records([Card("Ash", 400, changes=restarted)])).results.warm_up_s.tolist() == [30] * 5


@pytest.mark.parametrize(
    "cards",
    [
        [Card("Ash", 40, changes=ON_CPU | {"format": 1, "recipe.feed": "resident", "data.ignored_pixels": GIB})],
        [Card("Ash", 40, changes=ON_CPU | {"format": 1}), Card("Elm", 40, changes=ON_CPU)],
    ],
)
def test_a_cpus_peak_that_counts_mapped_files_is_not_compared(tmp_path, cards):
    assert flagged(load(tmp_path, records(cards))) == {"not a true peak": {"memory"}}


def test_a_folder_that_does_not_exist_is_refused(tmp_path):
    assert analysis.load(None, tmp_path).results.empty
    made_up.write(tmp_path, records([Card("Ash", 400, seeds=1)]))
    with pytest.raises(InputError, match="Did you mean 'quick'"):
        analysis.load("quikc", tmp_path)


def test_every_table_has_the_identifying_columns_and_a_copy_counts_once(tmp_path):
    evidence = load(tmp_path, records([Card("Ash", 400, seeds=2)]) * 2)
    for name, rows in {"results": 2, "epochs": 40, "classes": 6, "latencies": 8}.items():
        assert getattr(evidence, name)[["machine", "hardware", "device", "recipe", "seed", "cards"]].shape == (rows, 6)
    assert "latencies" in evidence._repr_html_() and "Only one device ran" in said(evidence)


def test_a_training_kernel_needs_neither_pandas_nor_matplotlib():
    script = f"""
import sys
sys.modules.update(pandas=None, scipy=None, seaborn=None, matplotlib=None)
from segbench_lib import analysis, records
result = records.read_result({str(FORMATS / "results_cpu_reference_seed1.json")!r})
assert "passed" in analysis.show(result.parity).markup and "<img" in analysis.show_predictions(result).markup
assert "<img" in analysis.show_curves(result.history[:1]).markup
assert "install pandas and scipy" in analysis.show_sweep(None, "batch").markup
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def check_audit(evidence):
    runs, findings = audit(evidence)
    lazy = runs.iloc[1]
    assert (round(lazy.step_tflops), round(lazy.top_inference_tflops), lazy.peak_tflops) == (1476, 1208, 432)
    assert runs.train_samples_per_s.round(1).tolist() == [12.0, 11.2, 10.8]
    common = {"host-bound", "leakage", "not a true peak", "too few seeds"}
    assert all(common <= set(flags) for flags in runs["flags"])
    found = [set(flags) - common - {"unlearned classes"} for flags in runs["flags"]]
    assert found == [set(), {"above the peak", "contradicted by wall time"}, {"contradicted by wall time"}]


def test_the_published_study_takes_a_paragraph_unless_it_is_the_subject(tmp_path):
    evidence = analysis.load(None, tmp_path)
    check_audit(evidence)
    brief = analysis.published(evidence)
    assert "1,476 TFLOP/s" in text(brief) and "<table" not in brief.markup and "published-audit" in tables(brief)
    made_up.write(tmp_path, records([Card("Ash", 400, seeds=1)]), "study")
    assert 'id="published-audit"' in analysis.published(analysis.load("study", tmp_path)).markup
    assert [tag.name for tag in TAG_SETS["study"]] == CLASSES


def test_the_studys_own_files_are_audited_and_drawn(tmp_path, shared):
    import_files([shared / "study-results"] * 2, params.load("quick", {}, tmp_path))
    evidence = analysis.load("quick", tmp_path)
    check_audit(evidence)
    section = analysis.published(evidence)
    assert "0.866, 0.870 and 0.858" in text(section) and 'id="published-curves"' in section.markup
    ious = np.array([row[1:4] for row in tables(section)["published-class-iou-table"][1:]])
    assert ious.mean(0) == pytest.approx([0.781, 0.791, 0.730], abs=1e-3) and evidence.results.empty


def test_a_caution_on_the_data_reaches_the_first_page(tmp_path):
    made = records([Card("Ash", 400, seeds=1, changes={"data.notes": ["Read 5 masks.", BY_POSITION]})])
    assert "Doubtful data. No name confirms" in said(load(tmp_path, made))


def test_micro_batches_explain_a_small_peak(tmp_path):
    changes = {"memory.peak_allocated_bytes": 2 * GIB, "params.accumulate": 4}
    assert flagged(load(tmp_path, records([Card("Ash", 400, changes=changes)]))) == {}


def test_failures_come_before_the_chart_and_each_reason_once(tmp_path):
    folder = made_up.write(tmp_path, records([Card("Ash", 400, seeds=1)])) / "executed" / "quick"
    for name, reason in (("a", "No memory."), ("b", "No driver."), ("c", "No memory.")):
        failure = {"format": 1, "name": name, "key": "k", "reason": reason, "notebook": f"{name}.ipynb"}
        (folder / f"failed_{name}.json").write_text(json.dumps(failure))
    page = text(analysis.summary(load(tmp_path, []), analysis.table([{"the": "chart"}], "decision")))
    assert page.index("b failed. No driver.") < page.index("a and c failed. No memory.") < page.index("the chart")


def test_a_recipe_that_is_none_of_its_candidates_claims_no_gain(tmp_path, undrawn):
    timed = [{"recipe": {"label": "stock"}, "step_ms": 2, "inference_ms": 1}]
    made = records([Card("Ash", 400, seeds=1, changes={"candidates": timed})])
    assert tables(analysis.setup(load(tmp_path, made)))["recipes"][1][-3:] == [1, "", ""]


@pytest.mark.parametrize(
    ("stock_signs", "chosen_signs", "outcome", "marks"),
    [
        ([], [], "passed", 0),
        (None, None, "not checked", 0),
        ([], BUSY["signs"], "passed", 6),
        (BUSY["signs"], [], "", 8),
    ],
)
def test_a_choice_made_on_a_busy_machine_is_flagged(tmp_path, undrawn, stock_signs, chosen_signs, outcome, marks):
    """Only a loser can have been wronged, but either side of a gain puts it in doubt."""
    timed = [
        {"recipe": {"label": "stock"}, "step_ms": 3, "inference_ms": 2, "signs": stock_signs},
        {"recipe": {"label": "ours"}, "step_ms": 2, "inference_ms": 1, "signs": chosen_signs},
    ]
    evidence = load(tmp_path, records([Card("Ash", 400, changes={"candidates": timed, "recipe.label": "ours"})]))
    if outcome:
        assert [row[2] for row in tables(analysis.checks(evidence))["checks"] if "autotuning" in row[0]] == [outcome]
    else:
        assert flagged(evidence) == {"disturbed autotuning": WALL | {"step", "inference"}}
        assert "the timing of 1 candidate that lost" in text(analysis.checks(evidence))
    cells = BeautifulSoup(analysis.setup(evidence).markup, "html.parser").select("td")
    assert sum("†" in cell.text for cell in cells) == marks


@pytest.mark.parametrize(("signs", "outcome"), [(None, "not checked"), (BUSY["signs"], "flagged in 2 of 2")])
def test_a_retiming_inherits_what_is_known_of_its_runs_choice(tmp_path, signs, outcome):
    timed = [{"recipe": {"label": "loser"}, "step_ms": 3, "inference_ms": 2, "signs": signs}]
    (run,) = records([Card("Ash", 400, seeds=1, changes={"candidates": timed})])
    again = {key: run[key] for key in run if key != "test"} | {"format": 1, "purpose": "retiming", "candidates": []}
    rows = tables(analysis.checks(load(tmp_path, [run, again])))["checks"]
    assert [row[2] for row in rows if "autotuning" in row[0]] == [outcome]


def test_the_notebook_builds_the_same_parts_as_the_sections_do_alone(tmp_path, monkeypatch, undrawn):
    monkeypatch.setattr(plots, "curves", lambda *_: [])
    names = {"analysis": analysis, "evidence": (evidence := load(tmp_path, records([Card("Ash", 400, seeds=2)])))}
    cells = ["".join(cell["source"]) for cell in read(ROOT / "notebooks" / "05_report.ipynb")["cells"]]
    for section in ("summary", "quality"):
        *steps, last = next(cell for cell in cells if f"analysis.{section}(" in cell).splitlines()
        exec("\n".join(steps), names)
        assert eval(last, names) == getattr(analysis, section)(evidence)


def test_every_check_and_group_of_columns_has_its_words():
    assert list(markup.PHRASES["CHECKS"]) == list(dict.fromkeys(rule.check for rule in RULES.values()))
    assert list(markup.PHRASES["GROUPS"]) == list(GROUPS)


def test_every_documented_name_is_its_function_even_once_all_modules_are_loaded():
    for module in pkgutil.iter_modules(analysis.__path__):
        importlib.import_module(f"segbench_lib.analysis.{module.name}")
    assert [getattr(analysis, name).__qualname__ for name in analysis.__all__] == analysis.__all__


def test_an_experiment_without_a_setting_is_named_for_having_none(tmp_path):
    cards = [Card("Ash", 400, seeds=2), Card("Ash", 400, seeds=1, changes={"params.augment": "flip"})]
    assert load(tmp_path, records(cards)).results.experiment.unique().tolist() == ["augment none", "augment flip"]


def test_a_readers_logarithmic_axis_has_plain_numbers():
    axes = analysis.panel(xscale="log")
    axes.plot([1, 1000], [0, 1])
    svg = analysis.figure(axes, "mine").files[0][1]
    assert ">1,000<" in svg and "mathdefault" not in svg
