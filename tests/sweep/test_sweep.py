import numpy as np
import pytest
from bs4 import BeautifulSoup
from helpers import FORMATS, sets

from segbench_lib import InputError, analysis, params, training
from segbench_lib.cli import main
from segbench_lib.data.png_crops import PngCrops
from segbench_lib.pipeline import discovery, tasks
from segbench_lib.records.schema import Load
from segbench_lib.records.store import read_record
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.sweep.points import plan
from segbench_lib.sweep.timer import PointTimer
from segbench_lib.training.monitor import Monitor


def start(cpu, tmp_path, **overrides):
    return training.Sweep(cpu, params.load("smoke", {"sweep.models": "unet", **overrides}, tmp_path))


def said(record, part):
    return BeautifulSoup(analysis.show_sweep(record, part).markup, "html.parser").get_text(" ")


def test_out_of_memory_is_a_result_and_spares_the_next_point(cpu, tmp_path):
    record = start(cpu, tmp_path, model="own_models:greedy", **{"sweep.batch_sizes": [4, 8]}).measure("batch")
    assert [(p.status, len(p.step_ms), len(p.inference_ms)) for p in record.points] == [
        ("ok", 2, 2),
        ("out of memory", 0, 2),
    ] * 2
    assert "The largest training batch was 4; larger ran out of memory" in said(record, "batch")


def test_points_take_turns_and_a_stopped_sweep_resumes(cpu, tmp_path, monkeypatch):
    visits = []

    def timing(_, point):
        visits.append((point.series, point.batch_size))
        if len(visits) == 6:
            raise KeyboardInterrupt
        point.step_ms.append(1.0)

    monkeypatch.setattr(PointTimer, "_time_training", timing)
    with pytest.raises(KeyboardInterrupt):
        start(cpu, tmp_path).measure("batch")
    record = start(cpu, tmp_path).measure("batch")
    turn = [("reference", 1), ("reference", 4), ("tuned", 1), ("tuned", 4)]
    assert visits == turn + turn[:2] + turn[1:] and [len(point.step_ms) for point in record.points] == [2] * 4


def test_interrupts_are_not_taken_for_deaths_and_leave_no_half_visit(cpu, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(PointTimer, "_time_training", lambda _, point: point.step_ms.append(1.0))
    monkeypatch.setattr(PointTimer, "_time_inference", stop)
    for _ in range(2):
        sweep = start(cpu, tmp_path, **{"sweep.batch_sizes": [1]})
        with pytest.raises(KeyboardInterrupt):
            sweep.measure("batch")
    with pytest.raises(InputError, match="batch part was stopped"):
        sweep.save()
    monkeypatch.setattr(PointTimer, "_time_inference", lambda *_: None)
    points = start(cpu, tmp_path, **{"sweep.batch_sizes": [1]}).measure("batch").points
    assert [(point.status, point.step_ms) for point in points] == [("ok", [1.0, 1.0])] * 2


def test_a_point_that_kills_the_process_twice_is_passed_over(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(
        PointTimer, "_time_training", lambda _, point: 1 / (point.batch_size - 4 + (point.series == "tuned"))
    )
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            start(cpu, tmp_path).measure("batch")
    assert [point.status for point in start(cpu, tmp_path).measure("batch").points] == [
        "ok",
        "out of memory",
        "ok",
        "ok",
    ]


def test_the_pipeline_goes_on_in_a_new_kernel_after_a_crashed_device(cpu, tmp_path, monkeypatch):
    found = discovery.FoundDevice(torch="2", hardware=cpu.hardware)
    monkeypatch.setattr(discovery, "look_for", lambda *_: {"cpu": found})
    monkeypatch.setattr(tasks, "render", lambda *_: None)
    given = sets(model="own_models:crashing", **{"sweep.parts": "batch", "sweep.batch_sizes": "1,3,4"})
    assert main(["sweep", "--profile=smoke", f"--workdir={tmp_path}", *given]) == 0
    points = read_record(tmp_path / "executed" / "smoke" / "sweep_cpu.json", SweepRecord).points
    assert [(point.status, len(point.step_ms)) for point in points[:3]] == [("ok", 2), ("failed", 0), ("skipped", 0)]
    assert [point.status for point in points[3:]] == ["ok"] * 3


def test_the_steps_lead_from_reference_to_tuned_one_change_at_a_time(cpu):
    points = {point.label: point for point in plan("steps", cpu, params.load("quick"))}
    assert (points["TF32"].status, points["compiled"].status) == ("unsupported", "skipped")
    last, tuned = points[points["compiled"].against].recipe, cpu.candidates(None)[0]
    assert last.but(label=tuned.label, static_shapes=True, feed="resident") == tuned
    assert points["channels last"].recipe == points[points["channels last"].against].recipe.but(channels_last=True)


def test_only_two_batch_sizes_are_compiled_by_default(cpu, monkeypatch):
    real = cpu.candidates
    monkeypatch.setattr(cpu, "candidates", lambda compiled: real(compiled is not False))
    points = [point for part in ("batch", "resolution", "models") for point in plan(part, cpu, params.load("study"))]
    assert [point.batch_size for point in points if point.recipe.compiler] == [1, 32]


def test_the_answers_follow_from_the_points():
    record = read_record(FORMATS / "sweep_cpu.json", SweepRecord)
    for point in record.points:
        point.step_ms, point.inference_ms = [10.0, 10.0], [30.0 + 20 * point.batch_size] * 2
        if point.source and point.status == "ok":
            point.fed_step_ms = [
                {"png": 20.0, "store": 10.0 if point.recipe.workers else 15.0, "resident": 10.0}[point.source]
            ] * 2
    assert "Within 100 ms, batch 1 infers fastest, at 20.0 samples/s" in said(record, "batch")
    assert "PNG files.  The host is the limit" in said(
        record, "input"
    ) and "store.  The device is the limit, with 1 worker" in said(record, "input")


def test_a_disturbed_point_is_marked_and_its_answer_doubted(cpu, tmp_path, monkeypatch):
    loads = iter([Load()] * 4 + [Load(signs=["steal time"])])  # one point's three measurements, and the next's warm-up
    monkeypatch.setattr(Monitor, "load", lambda *_: next(loads, Load()))
    record = start(cpu, tmp_path).measure("batch")
    assert [point.signs for point in record.points] == [[], ["steal time"], [], []]
    words = " ".join(said(record, "batch").split())
    assert "disturbed 1 of these 4 points (steal time)" in words and words.count("so do not rely on this") == 1
    rows = BeautifulSoup(analysis.show_sweep(record, "batch").markup, "html.parser").select("tbody tr")
    assert ["†" in row.text for row in rows] == [False, True, False, False]


def test_png_files_and_the_store_give_the_same_crops(generated):
    for ours, theirs in zip(PngCrops(generated).batch("train", [0, 7]), generated.batch("train", [0, 7]), strict=True):
        assert np.array_equal(ours, theirs)


def test_a_wrong_output_shape_is_refused_before_any_timing(cpu, tmp_path):
    with pytest.raises(InputError, match="own_models:unpadded"):
        start(cpu, tmp_path, **{"sweep.models": "own_models:unpadded"})
