"""The one figure by which a search picks its winner, and which the report and the dashboard show."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from segbench_lib.records.tuning import LEAST_GAIN, Trial


class Gain(NamedTuple):
    """The share of the default's cost that is saved, with its 95% interval."""

    value: float
    low: float
    high: float


def misses(trials: Sequence[Trial]) -> int:
    """Count the trials that did not reach the target."""
    return sum(trial.state != "reached" for trial in trials)


def disturbed(trials: Sequence[Trial]) -> int:
    """Count the trials that other work disturbed."""
    return sum(bool(trial.signs) for trial in trials)


def typical_cost(trials: Sequence[Trial], objective: str) -> float | None:
    """Return the geometric mean over seeds, with a miss at what it spent. None if a seed failed, which has no cost."""
    if not trials or any(trial.state == "failed" for trial in trials):
        return None
    return statistics.geometric_mean(trial.measured(objective) for trial in trials)


def can_win(trials: Sequence[Trial]) -> bool:
    """Say whether no seed failed, and most reached the target."""
    return 2 * misses(trials) < len(trials) and all(trial.state != "failed" for trial in trials)


def pick_winner(judged: Mapping[str, Sequence[Trial]], objective: str) -> str:
    """Name the cheapest of those that can win. Of equals it is the first, which is the default."""
    costs = {name: typical_cost(trials, objective) or math.inf for name, trials in judged.items() if can_win(trials)}
    return min(costs, key=costs.__getitem__, default="default")


def gain(before: Sequence[float], after: Sequence[float]) -> Gain:
    """Return one less the ratio of geometric means, with Student's interval on the logarithms."""
    from scipy.special import stdtrit

    sides = [list(map(math.log, side)) for side in (before, after)]
    freedom = len(before) + len(after) - 2
    variance = sum(statistics.variance(side) * (len(side) - 1) for side in sides) / freedom
    margin = stdtrit(freedom, 0.975) * math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    change = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    return Gain(*(1 - math.exp(change + shift) for shift in (0, margin, -margin)))


def gain_over_default(default: Sequence[Trial], chosen: Sequence[Trial], objective: str) -> Gain | None:
    """Return what a choice saves. None where it is the default, or where misses and failures would flatter it."""
    if typical_cost(default, objective) is None or not can_win(chosen) or misses(chosen) > misses(default):
        return None
    if chosen[0].settings == default[0].settings:
        return None
    before = [trial.measured(objective) for trial in default]
    after = [trial.measured(objective) for trial in chosen]
    return gain(before, after)


def is_shown(found: Gain | None) -> bool:
    """Say whether a gain is surely large enough to claim."""
    return found is not None and found.low > LEAST_GAIN
