"""The model of what any settings would cost, from the trials so far.

It works in logarithms, since seed noise grows with the cost.
"""

import math
from collections.abc import Sequence

import numpy as np

from segbench_lib.records.tuning import Trial
from segbench_lib.tuning.gaussian_process import GaussianProcess
from segbench_lib.tuning.space import OUTSIDE, Settings, Space, encode, is_categorical

LEVELS = 21  # of mIoU, at which curves are compared
REFERENCES = 16  # the latest trials to reach the target, which resemble those still to come
MOST_REMAINING = math.log(12)
DOUBT = 0.15  # of the part that is extrapolated, beyond the spread of the references
BOWL = 2.0  # before any trial, a range's ends are taken to cost a quarter of this more than its middle
ROUGH = 0.3  # error added for each unit that a trial lies above the best: only the valley needs a close fit
UPWARD = 6.0  # a pruned trial may be far worse than its extrapolation, but not far better
UNKNOWN = 100.0  # the error of a failed trial, which has no cost
STEEPNESS = 12.0  # from a fitted share of failures to the chance of one


class CurveExtrapolator:
    """What a trial would have cost in full, judged from its learning curve by those that reached the target."""

    def __init__(self, trials: Sequence[Trial], target: float):
        self._levels = np.linspace(0, target, LEVELS)
        references = [trial for trial in trials if trial.state == "reached" and trial.curve][-REFERENCES:]
        # A straight line counts as one reference, so that there is an answer before any trial has reached the target.
        straight = -np.log(np.maximum(self._levels / target, 1e-9))
        remaining = np.minimum([straight, *map(self._remaining, references)], MOST_REMAINING)
        self._mean = remaining.mean(0)
        self._spread = np.hypot(remaining.std(0), DOUBT * self._mean)

    def log_cost(self, trial: Trial) -> tuple[float, float]:
        """Return the logarithm of the cost to the target, and its standard error."""
        if trial.state == "failed":
            return 0.0, UNKNOWN
        if trial.state == "reached" or not trial.curve:  # format 1 kept no curves
            return math.log(trial.cost or 1e-9), 0.0
        miou = trial.best_miou or 0.0
        remaining = np.interp(miou, self._levels, self._mean)
        return math.log(trial.curve[-1][0]) + remaining, np.interp(miou, self._levels, self._spread)

    def _remaining(self, trial: Trial) -> np.ndarray:
        """For each level of mIoU, return the logarithm of the whole cost over the cost of getting past that level."""
        costs, mious = np.array([(0, 0), *trial.curve]).T
        passed_at = np.interp(self._levels, np.maximum.accumulate(mious), costs)
        return np.log(passed_at[-1] / np.maximum(passed_at, 1e-9))


class Surrogate:
    """A Gaussian process on the log cost, and another on failures where there are any."""

    def __init__(
        self, space: Space, trials: Sequence[Trial], target: float, like: "Surrogate | None" = None, refit: bool = False
    ):
        """The hyperparameters are taken from `like`. `refit` then fits them anew, which is slower."""
        self._space = space
        self.extrapolator = CurveExtrapolator(trials, target)
        self.X = X = np.array([encode(space, trial.settings) for trial in trials])
        self._y, errors = np.array(list(map(self.extrapolator.log_cost, trials))).T
        self._failed = np.array([trial.state == "failed" for trial in trials])
        has_cost = ~self._failed | self._failed.all()
        is_search = np.array([trial.purpose == "search" for trial in trials])

        # A trial's error depends on where it lies against the fit, so the two are refined in turn.
        self._level = self._y[has_cost].mean()
        self._costs: GaussianProcess = GaussianProcess(space, X, like._costs.hyperparameters if like else None)
        prior = self._prior_mean(X)
        widened = np.hypot(errors, ROUGH * (self._y - self._y[has_cost].min()))
        for fits in (False, False, refit):
            if fits:
                self._costs.fit(self._y - prior, widened)
            fitted = prior + self._costs.condition(self._y - prior, widened)
            above_best = np.maximum(0, np.minimum(fitted, self._y) - fitted[has_cost].min())
            widened = np.hypot(np.where(fitted > self._y, UPWARD * errors, errors), ROUGH * above_best * is_search)

        # As high costs, failures would bend the valley, which often ends at a cliff.
        self._failures: GaussianProcess | None = None
        if self._failed.any():
            earlier = like._failures.hyperparameters if like and like._failures else None
            self._failures = GaussianProcess(space, X, earlier)
            observed = self._failed.astype(float), np.zeros(len(X))
            if refit:
                self._failures.fit(*observed)
            self._failures.condition(*observed)
        self.noise = self._costs.noise
        self.expected = self.mean(X)  # for each trial

    def mean(self, X: np.ndarray) -> np.ndarray:
        """Return the expected log cost, with that of the attempts that fail."""
        mean = self._prior_mean(X) + self._costs.mean(X)
        if self._failures:
            mean += np.logaddexp(0, STEEPNESS * (self._failures.mean(X) - 0.5))
        return mean

    def posterior(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the covariance of the log cost, without seed noise."""
        return self.mean(X), self._costs.covariance(X)

    def points(self, *settings: Settings) -> np.ndarray:
        """Return the `X` of these settings."""
        return np.array([encode(self._space, one) for one in settings])

    def lead(self, before: Settings, after: Settings) -> tuple[float, float]:
        """Return by how much the log cost falls from some settings to others, and the standard error of that."""
        mean, covariance = self.posterior(self.points(before, after))
        contrast = np.array([1, -1])
        return float(contrast @ mean), math.sqrt(max(contrast @ covariance @ contrast, 1e-12))

    def skill(self) -> float:
        """Say how well each trial's cost follows from the others. It is near 0 where the model only fits noise.

        It is their correlation in standard errors, over the logarithm of the number of trials: a longer search has
        more chances to fool itself.
        """
        seen_and_predicted = np.array([self._y, self._y - self._costs.residuals()])[:, ~self._failed]
        count = seen_and_predicted.shape[1]
        if count < 4 or not np.ptp(seen_and_predicted, axis=1).all():
            return 0.0
        correlation = np.corrcoef(seen_and_predicted)[0, 1].clip(-0.999, 0.999)
        return math.atanh(correlation) * math.sqrt(count - 3) / math.log(count)

    def _prior_mean(self, X: np.ndarray) -> np.ndarray:
        """Return a shallow bowl around the middle of the ranges."""
        is_ordered = [not is_categorical(span) for span in self._space.values()]
        offsets = np.where(is_ordered & (X != OUTSIDE), X - 0.5, 0)
        return self._level + BOWL * (offsets**2).sum(1)
