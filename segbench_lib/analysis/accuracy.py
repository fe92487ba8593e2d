"""Whose mIoU is as good as whose, who may therefore not win, and how long each run took to reach a target mIoU."""

import itertools

import numpy as np
import pandas as pd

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
    barred = np.select([fails_parity, trails_by > 0], ["parity", "lower quality"], "")
    return results.assign(trails_by=trails_by, barred=barred)


def add_targets(results: pd.DataFrame, epochs: pd.DataFrame, given: float | None) -> pd.DataFrame:
    """Add each experiment's target mIoU, and each run's time to it. The verdict compares `to_targets_s`."""
    curves = epochs.dropna(subset="val_mean_iou").groupby("record")
    best = results.record.map(curves.val_mean_iou.max()).astype(float)
    # From every recipe: one that set the target alone could never miss it, while its equals could.
    eligible = best[(results.barred == "") & ~results.is_replaced].dropna()
    derived = results.experiment.map(eligible.groupby(results.experiment).agg(derived_target)).astype(float)
    targets = pd.Series(given or derived, results.index).where(best.notna())
    times = [
        _to_target(curves.get_group(record), target) if target > 0 else [np.nan] * 3
        for record, target in zip(results.record, targets, strict=True)
    ]
    to_target_s, samples, to_targets_s = np.array(times).T
    return results.assign(
        target_miou=targets,
        is_target_given=bool(given),
        to_target_s=to_target_s,
        to_target_samples=samples,
        to_targets_s=to_targets_s,
        cold_to_target_s=to_target_s + results.warm_up_s,
        to_target_usd=to_target_s * results.usd_per_hour / 3600,
        card_hours=results.training_s * results.cards / 3600,
    )


def _to_target(curve: pd.DataFrame, target: float) -> list[float]:
    """Return the seconds and the samples to the target, and the geometric mean of the seconds to each share of it."""
    mious = np.r_[0, curve.val_mean_iou]
    seconds = np.r_[0, curve.elapsed_s]
    samples = np.r_[0, curve.samples.cumsum()]

    def spent_at(level: float, spent: np.ndarray) -> float:
        """Interpolate between the epochs around the first crossing. Infinite if there is none."""
        after = np.argmax(mious >= level)
        around = [after - 1, after]
        return np.interp(level, mious[around], spent[around]) if after else np.inf

    # A missed target is charged the whole run, which is the least that it can have cost.
    to_shares = [min(spent_at(share * target, seconds), seconds[-1]) for share in TARGET_SHARES]
    return [spent_at(target, seconds), spent_at(target, samples), np.exp(np.log(to_shares).mean())]
