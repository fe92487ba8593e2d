"""95% intervals on a mean, and on the difference of two. Speeds come here as logarithms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit  # Student's t; scipy.stats takes a second longer to import

CONFIDENCE = 0.95
MOST_RUNS_ADVISED = 30


class Interval(NamedTuple):
    """An estimate with its confidence interval. What is unknown is NaN."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def exp(self) -> "Interval":
        """Go back from logarithms, without overflowing."""
        return Interval(*(math.exp(min(end, 700)) for end in self))

    def widened_to(self, value: float) -> "Interval":
        """Move the estimate, and let the interval cover both where it was and where that move would take it."""
        shift = value - self.value
        return Interval(value, self.low + min(0, shift), self.high + max(0, shift))

    def columns(self, name: str) -> dict[str, float]:
        """Return it as the three columns of a table's row."""
        return {name: self.value, f"{name}_low": self.low, f"{name}_high": self.high}


def mean(values: Sequence[float] | np.ndarray) -> Interval:
    """Return the mean with Student's interval. One value gives no interval."""
    if len(values) < 2:
        return Interval(*map(float, values))
    return _around(np.mean(values), np.var(values, ddof=1) / len(values), len(values) - 1)


def difference(a: np.ndarray, b: np.ndarray, lone_sd: float = math.nan) -> Interval:
    """Return Welch's interval on `a` less `b`. A side with one value is taken to have the deviation `lone_sd`."""
    variance = 0.0
    denominator = 0.0  # of the Welch-Satterthwaite degrees of freedom
    for side in (a, b):
        if len(side) > 1:
            of_mean = np.var(side, ddof=1) / len(side)
            variance += of_mean
            denominator += of_mean**2 / (len(side) - 1)
        else:
            variance += lone_sd**2
    return _around(np.mean(a) - np.mean(b), variance, variance**2 / denominator if denominator else math.inf)


def paired_difference(a: dict[int, float], b: dict[int, float], lone_sd: float) -> Interval:
    """Compare seed with seed. A seed fixes first weights and batches on every device, so pairing takes its luck out."""
    unpaired = difference(np.array([*a.values()]), np.array([*b.values()]), lone_sd)
    shared_seeds = sorted(a.keys() & b.keys())
    if len(shared_seeds) < 2:
        return unpaired
    paired = mean([a[seed] - b[seed] for seed in shared_seeds])
    # Seeds that only one side ran must count where they tell another story.
    return paired if abs(paired.value - unpaired.value) <= lone_sd else unpaired


def runs_to_decide(found: Interval, runs: int, margin: float) -> int | None:
    """Find the runs a side at which an interval of this spread would clear the margin. None where that is too many."""
    if runs == 1:  # its spread was assumed, and three runs measure it
        return 3
    deviation = (found.high - found.value) * math.sqrt(runs) / _t_quantile(runs - 1)
    for count in range(runs + 1, MOST_RUNS_ADVISED + 1):
        if _t_quantile(count - 1) * deviation / math.sqrt(count) < abs(abs(found.value) - margin):
            return count
    return None


def _t_quantile(freedom: float) -> float:
    return stdtrit(min(freedom, 1e6), (1 + CONFIDENCE) / 2)


def _around(value: Any, variance: Any, freedom: float) -> Interval:
    """Return Student's interval around an estimate that has this variance."""
    reach = _t_quantile(freedom) * math.sqrt(variance)
    return Interval(*map(float, (value, value - reach, value + reach)))
