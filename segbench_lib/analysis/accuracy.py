"""Whose mIoU is as good as whose, who may therefore not win, and how long each run took to reach a target mIoU."""

import itertools
import statistics

import numpy as np
import pandas as pd

from segbench_lib.analysis.configurations import SAME_RECIPE
from segbench_lib.analysis.stats import Interval, paired_difference
from segbench_lib.records.tuning import derived_target

LONE_MIOU_SD = 0.03  # assumed of one seed's mIoU, where there is no second to measure it by
TARGET_SHARES = (0.8, 0.85, 0.9, 0.95, 1.0)  # one threshold on the plateau of a curve is mostly noise
Gaps = dict[tuple[str, str], Interval]


def quality_gaps(results: pd.DataFrame) -> Gaps:
    """Return each configuration's test mIoU less that of each other in its experiment."""
    gaps = {}
    for _, rows in results.dropna(subset="mean_iou").groupby("experiment"):
        by_seed = rows.groupby(["entrant", "seed"]).mean_iou.mean()
        scores = {name: by_seed[name].to_dict() for name in rows.entrant.unique()}
        for one, other in itertools.permutations(scores, 2):
            gaps[one, other] = paired_difference(scores[one], scores[other], LONE_MIOU_SD)
    return gaps


def is_worse(gap: Interval, margin: float) -> bool:
    """Say whether an mIoU is behind by more than the margin, and by more than the seeds' noise."""
    return gap.value < -margin and gap.high < 0


def add_disqualifications(results: pd.DataFrame, gaps: Gaps, margin: float) -> pd.DataFrame:
    """Add `barred`, the reason why a configuration may win nothing: "parity", "lower quality" or ""."""
    fails_parity = results.entrant.isin(results.entrant[results.parity_failed])
    # A rival that computes another network sets no standard, and neither does a replaced baseline.
    no_rivals = set(results.entrant[fails_parity | results.is_replaced])
    deficits = {one: 0.0 for one, _ in gaps}
    for (one, other), gap in gaps.items():
        if other not in no_rivals and is_worse(gap, margin):
            deficits[one] = max(deficits[one], -gap.value)
    trails_by = results.entrant.map(deficits).astype(float)
    # A screening knows nothing of quality, so it takes over what the full runs of the same recipe have shown.
    by_recipe = [results[key] for key in SAME_RECIPE]
    fails_parity |= results.is_screening & fails_parity.groupby(by_recipe).transform("any")
    is_lower = (trails_by > 0) | (results.is_screening & (trails_by.groupby(by_recipe).transform("min") > 0))
    barred = np.select([fails_parity, is_lower], ["parity", "lower quality"], "")
    return results.assign(trails_by=trails_by, barred=barred)


def add_targets(results: pd.DataFrame, epochs: pd.DataFrame, given: float | None) -> pd.DataFrame:
    """Add each experiment's target mIoU, and each run's time to it.

    A miss is infinite. Beside each column stands `_at_least`, which charges a miss the whole run, and is pooled.
    """
    curves = epochs.dropna(subset="val_mean_iou").groupby("record")
    best = results.record.map(curves.val_mean_iou.max()).astype(float)
    # From every recipe: one that set the target alone could never miss it, while its equals could.
    eligible = best[(results.barred == "") & ~results.is_replaced].dropna()
    derived = results.experiment.map(eligible.groupby(results.experiment).agg(derived_target)).astype(float)
    targets = pd.Series(given or derived, results.index).where(best.notna())
    times = [
        _to_target(curves.get_group(record), target) if target > 0 else [np.nan] * 2
        for record, target in zip(results.record, targets, strict=True)
    ]
    seconds, samples = np.array(times).T
    results = results.assign(
        target_miou=targets,
        best_val_miou=best,
        is_target_given=bool(given),
        card_hours=results.training_s * results.cards / 3600,
    )
    spent = {
        "to_target_s": seconds,
        "to_target_samples": samples,
        "cold_to_target_s": seconds + results.warm_up_s,
        "to_target_usd": seconds * results.usd_per_hour / 3600,
    }
    for column, at_least in spent.items():
        results[f"{column}_at_least"] = at_least
        results[column] = at_least * np.where(best < targets, np.inf, 1)
    return results


def _to_target(curve: pd.DataFrame, target: float) -> list[float]:
    """Return the seconds and the samples to the target, each as the geometric mean over TARGET_SHARES of it."""
    mious = np.r_[0, curve.val_mean_iou]

    def spent_at(level: float, spent: np.ndarray) -> float:
        """Interpolate between the epochs around the first crossing. With none, it is the whole run."""
        after = np.argmax(mious >= level)
        around = [after - 1, after]
        return np.interp(level, mious[around], spent[around]) if after else spent[-1]

    return [
        statistics.geometric_mean(spent_at(share * target, spent) for share in TARGET_SHARES)
        for spent in (np.r_[0, curve.elapsed_s], np.r_[0, curve.samples.cumsum()])
    ]
