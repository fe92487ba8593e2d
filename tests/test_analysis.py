import math
import re

import numpy as np
import pytest
from bs4 import BeautifulSoup
from helpers import made_up_record, write_records
from scipy import stats

from segbench_lib import analysis
from segbench_lib.analysis._audit import audit
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._statistics import centre, ratio
from segbench_lib.analysis._study import CLASSES
from segbench_lib.data._palettes import TAG_SETS
from segbench_lib.pipeline._import import import_files

WALL = {Figure.THROUGHPUT, Figure.TARGET}
TIMERS = {Figure.STEP, Figure.INFERENCE}
WOBBLE = (1.0, 1.01, 0.99, 1.02, 0.98)


def seeds(device, rate, count=3, recipe="reference"):
    return [made_up_record(device, recipe, seed, rate * WOBBLE[seed]) for seed in range(count)]


def load(tmp_path, records, **named):
    return analysis.load("quick", write_records(tmp_path, records), **named)


def text(section):
    return BeautifulSoup(section.markup, "html.parser").get_text(" ")


def rows(section, name):
    table = BeautifulSoup(section.markup, "html.parser").select_one(f"#{name} tbody")
    return [[cell.get_text() for cell in row.find_all("td")] for row in table.find_all("tr")] if table else []


def put(record, path, value):
    *outer, last = path.split(".")
    for key in outer:
        record = record[int(key) if key.isdigit() else key]
    record[last] = value


def test_the_centre_is_trimmed_from_five_seeds():
    assert (centre([1, 2, 9]), centre([1, 2, 3, 4, 100]), centre([1, 2, 3, 4, math.inf])) == (4, 3, 3)
    assert centre([1, 2, 3, math.inf, math.inf]) == centre([1, 2, math.inf]) == math.inf


@pytest.mark.parametrize(
    ("a", "b", "trim"), [([10, 12, 11], [5, 7, 6.5, 5.5], 0), ([10, 12, 11, 30, 9], [5, 7, 6.5, 5.5, 1], 0.2)]
)
def test_intervals_match_scipy(a, b, trim):
    low, high = stats.ttest_ind(np.log(a), np.log(b), equal_var=False, trim=trim).confidence_interval()
    found = ratio(a, b)
    assert found.high / found.low == pytest.approx(math.exp(high - low)) and found.value == centre(a) / centre(b)
    assert ratio([2], [1, 1.1]).low is None


def test_a_sound_record_passes_every_check(tmp_path):
    assert [run.flags for run in load(tmp_path, seeds("cuda", 100)).runs] == [[]] * 3


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"inference.0.samples_per_s": 1200}, {"above the peak": {Figure.INFERENCE}}),
        ({"timing.step_ms.median": 100}, {"contradicted by wall time": TIMERS}),
        ({"timing.train_samples_per_s": 110}, {"contradicted by wall time": WALL}),
        ({"timing.step_ms.median": 160, "timing.window_step_ms": 160}, {"host-bound": WALL | {Figure.ENERGY}}),
        (
            {"timing.step_ms.median": 80, "timing.window_step_ms": 80},
            {"above the peak": {Figure.STEP}, "host-bound": WALL | {Figure.ENERGY}},
        ),
        ({"data.leakage.test_crops_sharing_frame": 1}, {"leakage": {Figure.QUALITY}}),
        ({"data.leakage.test_frames_near_train": 0.5}, {"leakage": {Figure.QUALITY}}),
        ({"memory.peak_allocated_bytes": int(1.57 * 2**30)}, {"not a true peak": {Figure.MEMORY}}),
        ({"parity.gradient_error": 0.9}, {"parity": set(Figure)}),
        ({"parity.output_error": None}, {"parity": set(Figure)}),
        ({"test.confusion": np.roll(np.eye(20, dtype=int), 1, 0).tolist()}, {"unlearned classes": set()}),
    ],
)
def test_each_check_trips_and_taints_only_its_own_figures(tmp_path, changes, expected):
    records = seeds("cuda", 100)
    for path, value in changes.items():
        put(records[0], path, value)
    first, *others = load(tmp_path, records).runs
    assert {flag.check: set(flag.taints) for flag in first.flags} == expected and not any(run.flags for run in others)


def test_the_verdict_names_a_clear_winner_with_its_interval(tmp_path):
    evidence = load(tmp_path, seeds("cuda", 100, 5) + seeds("hpu-lazy", 200, 5))
    assert re.search(
        r"hpu-lazy reaches the target 2.00× \(95% interval 1.9\d to 2.0\d\) as fast as cuda",
        text(analysis.summary(evidence)),
    )
    assert "peak memory is too close to call" in text(analysis.summary(evidence))
    assert text(analysis.discussion(evidence)).count("Choose hpu-lazy") == 4


@pytest.mark.parametrize(
    ("rate", "count", "flops", "phrase"),
    [
        (101, 3, None, "too close to call"),
        (200, 1, None, "one seed cannot tell"),
        (200, 3, 1e9, "profile is too small to rank accelerators"),
    ],
)
def test_the_verdict_can_decline(tmp_path, rate, count, flops, phrase):
    records = seeds("cuda", 100, count) + seeds("hpu-lazy", rate, count)
    for record in records if flops else ():
        record["model"]["train_flops"] = flops
    evidence = load(tmp_path, records)
    assert phrase in text(analysis.summary(evidence)) and "as fast as" not in text(analysis.summary(evidence))
    assert "Choose" not in text(analysis.discussion(evidence))


def test_a_tainted_figure_stays_visible_marked_and_out_of_the_verdict(tmp_path):
    summary = analysis.summary(load(tmp_path, seeds("cuda", 100) + seeds("hpu-lazy", 1700)))
    assert rows(summary, "headline")[1][3] == "1,700†" and "without hpu-lazy (above the peak)" in text(summary)
    assert "hpu-lazy has" not in text(summary)


def test_leakage_does_not_block_a_speed_ranking(tmp_path):
    records = seeds("cuda", 100) + seeds("hpu-lazy", 200)
    for record in records:
        record["data"]["leakage"]["test_crops_sharing_frame"] = 1
    summary = analysis.summary(load(tmp_path, records))
    assert "hpu-lazy has 2.00×" in text(summary) and rows(summary, "headline")[0][1].endswith("†")


@pytest.mark.parametrize(
    ("path", "value"), [("data.fingerprint", "other"), ("params.epochs", 9), ("params.model", "unetpp")]
)
def test_different_experiments_are_never_ranked_together(tmp_path, path, value):
    others = seeds("hpu-lazy", 200)
    for record in others:
        put(record, path, value)
    said = text(analysis.summary(load(tmp_path, seeds("cuda", 100) + others)))
    assert "Not comparable" in said and "×" not in said


def test_the_target_follows_the_reference_runs_and_a_miss_is_a_miss(tmp_path):
    tuned = seeds("cuda", 300, recipe="tuned")
    tuned[0]["history"][-1]["val"]["mean_iou"] = 0.5
    evidence = load(tmp_path, seeds("cuda", 100) + tuned)
    reference, missed = rows(analysis.training_speed(evidence), "time-to-target")
    assert (reference[1:4], reference[-1], missed[2:4]) == (
        ["0.594", "3 of 3", "120"],
        "9,600",
        ["2 of 3", "1 of 3 missed"],
    )
    assert (
        rows(analysis.training_speed(analysis.load("quick", tmp_path, target_miou=0.3)), "time-to-target")[1][2]
        == "3 of 3"
    )


def test_cost_and_break_even_by_hand(tmp_path):
    section = analysis.energy_and_cost(load(tmp_path, seeds("cuda", 100) + seeds("hpu-lazy", 200)))
    # 120 s at 2.50 an hour; a million samples at 300 a second.
    assert [row[:4] for row in rows(section, "cost")] == [["cuda, reference", "2.50", "0.0833", "2.31"]]
    assert rows(section, "break-even")[0][:4] == ["hpu-lazy, reference", "cuda", "USD, against 2.50", "5.00"]
    assert "no price for GAUDI2" in text(section)


def check_audit(evidence):
    a100, lazy, eager = audit(evidence)
    assert (round(lazy.tflops(True)), round(lazy.tflops(False)), lazy.facts.peak) == (1476, 1208, (432, "bf16"))
    assert [round(one.facts.wall_rate, 1) for one in (a100, lazy, eager)] == [12.0, 11.2, 10.8]
    shared = {"host-bound", "leakage", "not a true peak", "too few seeds"}
    found = [{flag.check for flag in one.flags if flag.taints} - shared for one in (a100, lazy, eager)]
    assert found == [set(), {"above the peak", "contradicted by wall time"}, {"contradicted by wall time"}]


def test_the_published_figures_are_always_audited(tmp_path):
    check_audit(analysis.load("quick", tmp_path))
    assert [tag.name for tag in TAG_SETS["study"]] == CLASSES


def test_the_studys_own_files_are_audited_and_drawn(tmp_path, shared):
    from segbench_lib import params

    import_files(sorted((shared / "study-results").glob("*.json")) * 2, params.load("quick", {}, tmp_path))
    evidence = analysis.load("quick", tmp_path)
    check_audit(evidence)
    section = analysis.published(evidence)
    assert "0.866, 0.870 and 0.858" in text(section) and 'id="published-curves"' in section.markup
    assert len(rows(section, "published-class-iou-table")) == 20 and not evidence.experiments
