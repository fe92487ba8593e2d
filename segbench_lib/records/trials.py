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
    return sum(trial.state != "reached" for trial in trials)


def disturbed(trials: Sequence[Trial]) -> int:
    return sum(bool(trial.signs) for trial in trials)


def typical_cost(trials: Sequence[Trial], objective: str) -> float | None:
    """The geometric mean over seeds, with a miss at what it spent. None if a seed failed, which has no cost."""
    if not trials or any(trial.state == "failed" for trial in trials):
        return None
    return statistics.geometric_mean(trial.measured(objective) for trial in trials)


def can_win(trials: Sequence[Trial]) -> bool:
    """No seed failed, and most reached the target."""
    return 2 * misses(trials) < len(trials) and all(trial.state != "failed" for trial in trials)


def pick_winner(judged: Mapping[str, Sequence[Trial]], objective: str) -> str:
    """The cheapest of those that can win. Of equals the first, which is the default."""
    costs = {name: typical_cost(trials, objective) or math.inf for name, trials in judged.items() if can_win(trials)}
    return min(costs, key=costs.__getitem__, default="default")


def gain(before: Sequence[float], after: Sequence[float]) -> Gain:
    """One less the ratio of geometric means, with Student's interval on the logarithms."""
    from scipy.special import stdtrit

    sides = [[math.log(value) for value in side] for side in (before, after)]
    freedom = len(before) + len(after) - 2
    variance = sum(statistics.variance(side) * (len(side) - 1) for side in sides) / freedom
    margin = stdtrit(freedom, 0.975) * math.sqrt(variance * (1 / len(before) + 1 / len(after)))
    change = statistics.fmean(sides[1]) - statistics.fmean(sides[0])
    return Gain(*(1 - math.exp(change + shift) for shift in (0, margin, -margin)))


def gain_over_default(default: Sequence[Trial], chosen: Sequence[Trial], objective: str) -> Gain | None:
    """None where they are the same settings, or where misses and failures would flatter the choice."""
    if typical_cost(default, objective) is None or not can_win(chosen) or misses(chosen) > misses(default):
        return None
    if chosen[0].settings == default[0].settings:
        return None
    return gain(*([trial.measured(objective) for trial in side] for side in (default, chosen)))


def is_shown(found: Gain | None) -> bool:
    return found is not None and found.low > LEAST_GAIN
