"""The inner loop: which settings to try next, and when to give a trial up."""

import math
from collections.abc import Callable

import numpy as np

from segbench_lib.records import Trial
from segbench_lib.tuning import _space
from segbench_lib.tuning._model import Model
from segbench_lib.tuning._space import Space

SAMPLES = 80
PARENTS = 5
STEPS = (0.25, 0.1)  # as shares of each range
SHORTLIST = 40
HOPELESS = 1.3  # times the cost that the model expects of the best settings
PATIENCE = 0.5  # standard errors by which a forecast must be hopeless
PLAUSIBLE = 2.5  # standard errors by which a place must trail the best before a round leaves it out
_OUTCOMES, _CHANCES = np.polynomial.hermite_e.hermegauss(8)


def candidates(space: Space, within: Space, model: Model, seed: int) -> np.ndarray:
    """Places all over `within`, and more close to the best of them. The model's favourite comes first."""
    generator = np.random.default_rng(seed)
    tried = model.places[np.argsort(model.expected)[:PARENTS]]
    places = np.vstack([_space.sample(space, within, SAMPLES, generator), _space.snapped(space, within, tried)])
    means = model.mean(places)
    for step in STEPS:
        parents = places[generator.choice(np.argsort(means)[:PARENTS], SAMPLES // 2)]
        near = _space.snapped(space, within, generator.normal(parents, step))
        places = np.vstack([places, near])
        means = np.r_[means, model.mean(near)]
    _, distinct = np.unique(places, axis=0, return_index=True)
    return places[distinct[np.argsort(means[distinct])]]


def most_informative(model: Model, places: np.ndarray) -> np.ndarray:
    """The knowledge gradient: the trial that should most improve the final choice, for the time that it takes."""
    mean, covariance = model.posterior(places)
    variances = np.diag(covariance)
    behind = np.maximum(variances + variances[0] - 2 * covariance[0], 1e-12) ** 0.5
    hopeful = np.argsort(mean - 2 * behind)[:SHORTLIST]
    hopeful = np.union1d(hopeful, [0])
    blur = mean[hopeful] - mean[0]  # a poor trial is stopped early, and so says less
    shifts = covariance[np.ix_(hopeful, hopeful)] / np.sqrt(variances[hopeful] + model.noise**2 + blur**2)
    best_after = (mean[hopeful, None, None] + shifts[:, :, None] * _OUTCOMES).min(0)
    worth = mean[0] - best_after @ _CHANCES / _CHANCES.sum()
    return places[hopeful[np.argmax(worth / np.minimum(np.exp(mean[hopeful] - mean[0]), HOPELESS))]]


def outlook(space: Space, model: Model, seed: int) -> tuple[Space, float]:
    """The part of the space where the best may still lie, and the gain that finding it is expected to bring."""
    places = candidates(space, space, model, seed)
    mean, covariance = model.posterior(places)
    generator = np.random.default_rng(seed)
    draws = generator.multivariate_normal(mean, covariance + 1e-8 * np.eye(len(mean)), 200, method="cholesky")
    behind = draws - draws[:, :1]
    plausible = behind.mean(0) <= PLAUSIBLE * behind.std(0)
    return _space.around(space, places[plausible]), 1 - math.exp(behind.min(1).mean())


def stopping_rule(model: Model) -> Callable[[Trial], float | None]:
    """A trial's forecast cost, if that is clearly far more than that of the best settings so far."""
    limit = model.expected.min() + math.log(HOPELESS)

    def hopeless_cost(trial: Trial) -> float | None:
        log_cost, error = model.forecast.log_cost(trial)
        # Never at the first validation, when batch norm's statistics still lag behind the weights.
        if len(trial.curve) > 1 and max(log_cost - PATIENCE * error, math.log(trial.curve[-1][0])) > limit:
            return math.exp(log_cost)
        return None

    return hopeless_cost
