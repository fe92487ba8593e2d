"""What a trial would have cost in full, judged from its curve so far by the curves that reached the target."""

import math
from collections.abc import Sequence

import numpy as np

from segbench_lib.records import Trial

LEVELS = 21
REFERENCES = 16  # the latest hits, which resemble the trials still to come
MOST_REMAINING = math.log(12)
DOUBT = 0.15  # of the part that is forecast, beyond the spread of the references


class Forecast:
    def __init__(self, history: Sequence[Trial], target: float):
        self._levels = np.linspace(0, target, LEVELS)
        hits = [trial for trial in history if trial.state == "reached" and trial.curve][-REFERENCES:]
        # A straight line counts as one reference, so that there is an answer before the first hit.
        straight = -np.log(np.maximum(self._levels / target, 1e-9))
        remaining = np.minimum([straight, *map(self._remaining, hits)], MOST_REMAINING)
        self._mean = remaining.mean(0)
        self._spread = np.hypot(remaining.std(0), DOUBT * self._mean)

    def log_cost(self, trial: Trial) -> tuple[float, float]:
        """The logarithm of the cost to the target, and its standard error."""
        if trial.state == "reached" or not trial.curve:  # format 1 kept no curves
            return math.log(trial.cost or 1e-9), 0.0
        level = trial.best_miou or 0.0
        remaining = float(np.interp(level, self._levels, self._mean))
        return math.log(trial.curve[-1][0]) + remaining, float(np.interp(level, self._levels, self._spread))

    def _remaining(self, hit: Trial) -> np.ndarray:
        """For each level of mIoU, the logarithm of the whole cost over the cost of getting past that level."""
        costs, mious = np.array([(0, 0), *hit.curve]).T
        passed_at = np.interp(self._levels, np.maximum.accumulate(mious), costs)
        return np.log(passed_at[-1] / np.maximum(passed_at, 1e-9))
