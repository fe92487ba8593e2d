"""The validity checks, as rules over a table of runs. Measured and published runs meet the same ones."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from segbench_lib.analysis._read import GIB
from segbench_lib.analysis._steadiness import HOST_BOUND_BELOW
from segbench_lib.records import TIMER_SLACK

UNWITNESSED_BELOW = 0.1
UNSTEADY_FROM = 1.1
LEAST_SEEDS = 3
LEAKED_PIXELS = 0.01
NEAR_DUPLICATES = 0.1
MAPPED_SHARE = 0.03
WINOGRAD_GAIN = 2.25  # fp32 convolutions may do this many times fewer products than are counted
MATRIX_SLACK = 4.0  # with no vendor peak, the bound is this many times the measured matrix rate

FIGURES = ("quality", "throughput", "target", "step", "inference", "memory", "energy", "warm_up")
WALL = ("throughput", "target")


class Rule(NamedTuple):
    """Trips where `measure` is above `limit`, and was not checked where it is NaN.

    What it does to the figures that it taints:
    void    they are wrong, and no verdict uses them
    retime  they are too slow, and give way to undisturbed runs where there are any
    slow    they are too slow, and count as a lower bound
    mark    they count, with a warning
    """

    check: str
    effect: Literal["void", "retime", "slow", "mark"]
    taints: tuple[str, ...]
    measure: Callable[[Any], pd.Series]
    limit: float = 0


def _signs(column: str) -> Callable[[Any], pd.Series]:
    return lambda r: r[column].map(len).where(r.watched_load)


_PEAK, _CLOCK, _MEMORY = "above the peak", "contradicted by wall time", "not a true peak"
RULES = {
    "wall_peak": Rule(_PEAK, "void", WALL, lambda r: r.train_tflops / r.limit_tflops, 1),
    "step_peak": Rule(_PEAK, "void", ("step",), lambda r: r.step_tflops / r.limit_tflops, 1),
    "inference_peak": Rule(_PEAK, "void", ("inference",), lambda r: r.top_inference_tflops / r.limit_tflops, 1),
    # One clock times both steps and queries.
    "window": Rule(_CLOCK, "void", ("step", "inference"), lambda r: r.step_over_window, TIMER_SLACK),
    "no_window": Rule(_CLOCK, "void", ("step", "inference"), lambda r: r.step_over_wall, 1 / UNWITNESSED_BELOW),
    "fast_epochs": Rule(_CLOCK, "void", ("step", *WALL), lambda r: r.wall_over_window, TIMER_SLACK),
    "stated_rate": Rule(_CLOCK, "void", WALL, lambda r: abs(r.stated_samples_per_s / r.train_samples_per_s - 1), 0.01),
    "stated_score": Rule("scores restated", "mark", ("quality",), lambda r: abs(r.stated_mean_iou - r.mean_iou), 1e-3),
    "busy_epochs": Rule("disturbed", "retime", ("throughput", "energy", "warm_up"), _signs("training_signs")),
    # Seeds are compared in pairs, so none can give way to another.
    "busy_run": Rule("disturbed", "slow", ("target",), _signs("training_signs")),
    "busy_steps": Rule("disturbed", "retime", ("step",), _signs("step_signs")),
    "busy_queries": Rule("disturbed", "retime", ("inference",), _signs("inference_signs")),
    "busy_search": Rule("disturbed autotuning", "mark", (*WALL, "step", "inference"), lambda r: r.doubted_losers),
    "slow_epochs": Rule("unsteady", "slow", (*WALL, "energy"), lambda r: r.unexplained_training, UNSTEADY_FROM),
    "slow_queries": Rule("unsteady", "slow", ("inference",), lambda r: r.unexplained_inference, UNSTEADY_FROM),
    "starved": Rule("host-bound", "slow", (*WALL, "energy"), lambda r: 1 / r.fed_share, 1 / HOST_BOUND_BELOW),
    "shared_frames": Rule("leakage", "mark", ("quality",), lambda r: r.shared_test_crops),
    "near_frames": Rule("leakage", "mark", ("quality",), lambda r: r.near_test_frames, NEAR_DUPLICATES),
    "small_peak": Rule(_MEMORY, "void", ("memory",), lambda r: r.least_gib / r.peak_allocated_gib, 1),
    "sampled_peak": Rule(_MEMORY, "void", ("memory",), lambda r: r.peak_is_sampled),
    "mapped_frames": Rule(_MEMORY, "void", ("memory",), lambda r: r.mapped_gib / r.peak_allocated_gib, MAPPED_SHARE),
    "mapped_files": Rule(_MEMORY, "void", ("memory",), lambda r: r.counts_more_files),
    "parity": Rule("parity", "mark", FIGURES, lambda r: r.parity_failed.astype(float).where(r.output_error.notna())),
    "lower_quality": Rule("lower quality", "mark", ("quality", *WALL, "inference"), lambda r: r.trails_by),
    "few_seeds": Rule("too few seeds", "mark", ("quality",), lambda r: LEAST_SEEDS - r.seeds),
    "few_targets": Rule("too few seeds", "mark", ("target",), lambda r: LEAST_SEEDS - r.timed_seeds),
    "warm_ups": Rule("restarted", "void", ("warm_up",), lambda r: r.warm_ups, 1),
    "unlearned": Rule("unlearned classes", "mark", (), lambda r: r.unlearned.map(len).where(r.mean_iou.notna())),
}


def add_facts(runs: pd.DataFrame) -> pd.DataFrame:
    """The derived columns that the rules read."""
    peak = runs.peak_tflops * np.where(runs.peak_precision == "fp32", WINOGRAD_GAIN, 1)
    # A UNet keeps four batch-norm inputs on each of its four upper levels, each level holding half as much.
    kept = (7.5 * runs.width.fillna(runs.model.map({"unet": 64, "unetpp": 32}))).where(
        runs.model.isin(["unet", "unetpp"]), 0
    )
    pixels = runs.step_batch / runs.cards / runs.accumulate * runs.crop_height * runs.crop_width
    value_bytes = np.where(runs.precision_used.isin(["bf16", "fp16"]), 2, 4)
    is_trained, has_window = runs.mean_iou.notna(), runs.window_samples_per_s.notna()
    leaked = np.fmax(runs.test_crops_sharing_frame, runs.test_pixels_in_train.where(lambda s: s > LEAKED_PIXELS))
    leaves_files_out = (runs.is_cpu & ~runs.counts_files).groupby(runs.experiment).transform("any")
    facts = {
        "counts_more_files": (runs.counts_files & leaves_files_out).where(runs.peak_allocated_gib.notna()),
        "limit_tflops": peak.fillna(MATRIX_SLACK * runs.matrix_tflops.where(runs.step_signs.map(len) == 0)),
        "step_tflops": runs.step_samples_per_s / runs.cards * runs.train_flops / 1e12,
        "top_inference_tflops": runs.top_inference_samples_per_s * runs.forward_flops / 1e12,
        "step_over_window": runs.step_samples_per_s / runs.window_samples_per_s,
        # Load on the probe explains epochs that outran it. It never excuses the step timer, which may be the liar.
        "wall_over_window": (runs.train_samples_per_s / runs.window_samples_per_s).where(runs.step_signs.map(len) == 0),
        "step_over_wall": (runs.step_samples_per_s / runs.train_samples_per_s).mask(has_window),
        "unexplained_training": runs.slowed_by.where(runs.training_signs.map(len) == 0),
        "unexplained_inference": runs.inference_slack.where(runs.inference_signs.map(len) == 0),
        # A retiming runs the same choice, without having made it.
        "doubted_losers": runs.disturbed_losers.groupby([runs.entrant, runs.seed]).transform("max"),
        "shared_test_crops": leaked.where(is_trained),
        "near_test_frames": runs.test_frames_near_train.where(is_trained & ~(leaked > 0)),
        # What any training step must hold at once: the weights, the logits, and each batch norm's input.
        "least_gib": (4 * runs.parameters + pixels * (runs.classes + kept) * value_bytes) / GIB,
        "seeds": runs.seed.where(is_trained).groupby(runs.entrant).transform("nunique").where(is_trained),
    }
    return pd.concat([runs, pd.DataFrame(facts)], axis=1)


def check(runs: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The runs with their `flags`, and a row for each run and rule that could be checked, with whether it tripped."""
    findings = _apply(runs, [name for name in RULES if name != "few_targets"])
    # Seeds are counted once those that cannot be used are set aside.
    void = {found[0] for found in findings if found[3] == "void" and "target" in found[4] and found[5]}
    is_timed = runs.to_targets_s.notna()
    timed_seeds = runs.seed.where(is_timed & ~runs.record.isin(void)).groupby(runs.entrant).transform("nunique")
    runs = runs.assign(timed_seeds=timed_seeds.where(is_timed & (timed_seeds > 0)))
    findings += _apply(runs, ["few_targets"])
    table = pd.DataFrame(findings, columns=["record", "rule", "check", "effect", "taints", "tripped"])
    flags = table[table.tripped].groupby("record").check.unique()
    return runs.assign(flags=[list(flags.get(record, [])) for record in runs.record]), table


def _apply(runs: pd.DataFrame, names: list[str]) -> list[tuple[int, str, str, str, tuple[str, ...], bool]]:
    return [
        (record, name, rule.check, rule.effect, rule.taints, bool(value > rule.limit))
        for name in names
        for rule in [RULES[name]]
        for record, value in zip(runs.record, rule.measure(runs).astype(float), strict=True)
        if not np.isnan(value)
    ]
