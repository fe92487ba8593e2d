"""What the trials so far say of the cost of any settings, as a logarithm, since seed noise grows with the cost."""

import math
from collections.abc import Sequence

import numpy as np

from segbench_lib.records import Trial
from segbench_lib.tuning import _space
from segbench_lib.tuning._process import Process

LEVELS = 21  # of mIoU, at which curves are compared
REFERENCES = 16  # the latest hits, which resemble the trials still to come
MOST_REMAINING = math.log(12)
DOUBT = 0.15  # of the part that is forecast, beyond the spread of the references
BOWL = 2.0  # before any trial, a range's ends are taken to cost a quarter of this more than its middle
ROUGH = 0.3  # error added for each unit that a trial lies above the best: only the valley needs a close fit
UPWARD = 6.0  # a stopped trial may be far worse than its forecast, but not far better
UNKNOWN = 100.0  # the error of a failed trial, which has no cost
STEEPNESS = 12.0  # from a fitted share of failures to the chance of one


class Forecast:
    """What a trial would have cost in full, judged from its curve by the curves that reached the target."""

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


class Model:
    def __init__(
        self,
        space: _space.Space,
        trials: Sequence[Trial],
        target: float,
        like: "Model | None" = None,
        refit: bool = False,
    ):
        """Noise and smoothness are taken from `like`, unless they are fitted anew, which is slower."""
        self.forecast = Forecast(trials, target)
        self._ordered = np.array([not _space.is_unordered(span) for span in space.values()])
        places = np.array([_space.place_of(space, trial.settings) for trial in trials])
        failed = np.array([trial.state == "failed" for trial in trials])
        searched = np.array([trial.purpose == "search" for trial in trials])
        seen = [(0.0, UNKNOWN) if trial.state == "failed" else self.forecast.log_cost(trial) for trial in trials]
        costs, errors = np.array(seen).T
        sound = costs[~failed] if not failed.all() else costs
        self._level = float(sound.mean())
        self._costs: Process = Process(space, places, like._costs.sizes if like else None)
        prior = self._level + self._bowl(places)
        widened = np.hypot(errors, ROUGH * (costs - sound.min()))
        for last in (False, False, True):
            if refit and last:
                self._costs.fit(costs - prior, widened)
            fitted = prior + self._costs.observe(costs - prior, widened)
            above = np.maximum(0, np.minimum(fitted, costs) - fitted[~failed | failed.all()].min())
            widened = np.hypot(np.where(fitted > costs, UPWARD * errors, errors), ROUGH * above * searched)
        # Failures get a surface of their own. As high costs they would bend the valley, which often ends at a cliff.
        self._failures: Process | None = None
        if failed.any():
            self._failures = Process(space, places, like._failures.sizes if like and like._failures else None)
            if refit:
                self._failures.fit(failed.astype(float), np.zeros(len(trials)))
            self._failures.observe(failed.astype(float), np.zeros(len(trials)))
        self._seen = costs
        self._failed = failed
        self.noise = self._costs.noise
        self.places = places
        self.expected = self.mean(places)

    def mean(self, places: np.ndarray) -> np.ndarray:
        """The log cost, with that of the attempts that fail."""
        mean = self._level + self._bowl(places) + self._costs.mean(places)
        if self._failures:
            mean += np.logaddexp(0, STEEPNESS * (self._failures.mean(places) - 0.5))
        return mean

    def posterior(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the covariance of the log cost at these places, without seed noise."""
        return self.mean(places), self._costs.covariance(places)

    def lead(self, before: Sequence[float], after: Sequence[float]) -> tuple[float, float]:
        """By how much the log cost falls from one place to another, and the standard error of that."""
        mean, covariance = self.posterior(np.array([before, after]))
        contrast = np.array([1, -1])
        return float(contrast @ mean), math.sqrt(max(contrast @ covariance @ contrast, 1e-12))

    def skill(self) -> float:
        """How well each trial's cost follows from the others. It is near 0 where the model only fits noise.

        The correlation in standard errors, over the logarithm of the number of trials: a longer search has more
        chances to fool itself.
        """
        pairs = np.array([self._seen, self._seen - self._costs.surprises()])[:, ~self._failed]
        count = pairs.shape[1]
        if count < 4 or not np.ptp(pairs, axis=1).all():
            return 0.0
        correlation = np.clip(np.corrcoef(pairs)[0, 1], -0.999, 0.999)
        return math.atanh(correlation) * math.sqrt(count - 3) / math.log(count)

    def _bowl(self, places: np.ndarray) -> np.ndarray:
        offsets = np.where(self._ordered & (places != _space.OUTSIDE), places - 0.5, 0)
        return BOWL * (offsets**2).sum(1)
