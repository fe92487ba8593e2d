"""The centre of a few seeds, and an interval on the ratio of two centres."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from segbench_lib._units import number

TRIM_FROM = 5  # seeds
CONFIDENCE = 0.95


@dataclass(frozen=True)
class Ratio:
    value: float
    low: float | None
    high: float | None

    def __str__(self) -> str:
        return f"{number(self.value)}× ({'no interval' if self.low is None else f'95% interval {self.interval}'})"

    @property
    def interval(self) -> str:
        return "none" if self.low is None or self.high is None else f"{number(self.low)} to {number(self.high)}"


def centre(values: Sequence[float]) -> float:
    """The mean; from five seeds, without the highest and the lowest. A miss is infinite, so one may be trimmed."""
    ordered = sorted(values)
    return float(np.mean(ordered[1:-1] if len(ordered) >= TRIM_FROM else ordered))


def ratio(top: Sequence[float], bottom: Sequence[float]) -> Ratio | None:
    """The ratio of centres, with Welch's interval on the logarithms (Yuen's where trimmed)."""
    if not all(0 < centre(side) < math.inf for side in (top, bottom)):
        return None
    value = centre(top) / centre(bottom)
    if min(len(top), len(bottom)) < 2 or min(*top, *bottom) <= 0:
        return Ratio(value, None, None)
    (a, a_kept), (b, b_kept) = _squared_error(top), _squared_error(bottom)
    if a + b == 0:
        return Ratio(value, value, value)
    from scipy.special import stdtrit

    freedom = (a + b) ** 2 / (a**2 / (a_kept - 1) + b**2 / (b_kept - 1))
    factor = math.exp(min(50, stdtrit(freedom, (1 + CONFIDENCE) / 2) * math.sqrt(a + b)))
    return Ratio(value, value / factor, value * factor)


def _squared_error(values: Sequence[float]) -> tuple[float, int]:
    logs, kept = np.log(sorted(values)), len(values)
    if kept >= TRIM_FROM:
        logs[0], logs[-1], kept = logs[1], logs[-2], kept - 2
    return float(np.var(logs) * len(logs) / (kept * (kept - 1))), kept
