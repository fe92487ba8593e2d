"""Quality: who is as good as whom, who is barred from winning, and the time to targets that the others set."""

import itertools

import numpy as np
import pandas as pd

from segbench_lib.analysis._statistics import Interval, paired_difference
from segbench_lib.records import derived_target

LONE_MIOU_SD = 0.03  # assumed of one seed's mIoU, where there is no second to measure it by
TARGET_SHARES = (0.8, 0.85, 0.9, 0.95, 1.0)  # one threshold on the plateau of a curve is mostly noise
Gaps = dict[tuple[str, str], Interval]


def quality_gaps(results: pd.DataFrame) -> Gaps:
    """Each entrant's test mIoU less each other's of its experiment."""
    gaps = {}
    for _, rows in results.dropna(subset="mean_iou").groupby("experiment"):
        by_seed = rows.groupby(["entrant", "seed"]).mean_iou.mean()
        scores = {entrant: by_seed[entrant].to_dict() for entrant in rows.entrant.unique()}
        for one, other in itertools.permutations(scores, 2):
            gaps[one, other] = paired_difference(scores[one], scores[other], LONE_MIOU_SD)
    return gaps


def is_worse(gap: Interval, margin: float) -> bool:
    """Behind by more than the margin, and by more than the seeds' noise."""
    return gap.value < -margin and gap.high < 0


def add_gate(results: pd.DataFrame, gaps: Gaps, margin: float) -> pd.DataFrame:
    """Adds `barred`: "parity", "lower quality" or "". A rival that computes another network sets no standard."""
    wrong = set(results.entrant[results.parity_failed])
    no_rivals = wrong | set(results.entrant[results.is_replaced])
    trails = {one: 0.0 for one, _ in gaps}
    for (one, other), gap in gaps.items():
        if other not in no_rivals and is_worse(gap, margin):
            trails[one] = max(trails[one], -gap.value)
    trails_by = results.entrant.map(trails).astype(float)
    barred = np.select([results.entrant.isin(wrong), trails_by > 0], ["parity", "lower quality"], "")
    return results.assign(trails_by=trails_by, barred=barred)


def add_targets(results: pd.DataFrame, epochs: pd.DataFrame, given: float | None) -> pd.DataFrame:
    """Adds each experiment's target, each run's way to it, and `to_targets_s`, which the verdict compares."""
    curves = dict(tuple(epochs.dropna(subset="val_mean_iou").groupby("record")))
    best = results.record.map({record: curve.val_mean_iou.max() for record, curve in curves.items()}).astype(float)
    # From every recipe: one that set the target alone could never miss it, while its equals could.
    setters = best[(results.barred == "") & ~results.is_replaced].dropna()
    derived = results.experiment.map(setters.groupby(results.experiment).agg(derived_target)).astype(float)
    results = results.assign(target_miou=pd.Series(given or derived, results.index).where(best.notna()))
    ways = [
        _way(curves[record], target) if record in curves and target > 0 else (np.nan,) * 3
        for record, target in zip(results.record, results.target_miou, strict=True)
    ]
    to_target_s, samples, to_targets_s = np.array(ways).T
    return results.assign(
        is_target_given=bool(given),
        to_target_s=to_target_s,
        to_target_samples=samples,
        to_targets_s=to_targets_s,
        cold_to_target_s=to_target_s + results.warm_up_s,
        to_target_usd=to_target_s * results.usd_per_hour / 3600,
        card_hours=results.training_s * results.cards / 3600,
    )


def _way(curve: pd.DataFrame, target: float) -> tuple[float, float, float]:
    """Seconds and samples to the target, and the geometric mean of the seconds to all five."""
    mious, seconds = np.r_[0, curve.val_mean_iou], np.r_[0, curve.elapsed_s]

    def crossing(level: float, spent: np.ndarray) -> float:
        if not (at := int(np.argmax(mious >= level))):
            return np.inf
        return float(np.interp(level, mious[at - 1 : at + 1], spent[at - 1 : at + 1]))

    # A missed target is charged the whole run, which is the least that it can have cost.
    ladder = [min(crossing(share * target, seconds), seconds[-1]) for share in TARGET_SHARES]
    return crossing(target, seconds), crossing(target, np.r_[0, curve.samples.cumsum()]), np.exp(np.log(ladder).mean())
