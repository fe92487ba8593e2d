"""The Bayesian search's inner loop: which settings to try next, and when to prune a trial."""

import math

import numpy as np

from segbench_lib.records.tuning import Trial
from segbench_lib.tuning.space import Space, bounding_space, sample, snap
from segbench_lib.tuning.surrogate import Surrogate

SAMPLES = 80
PARENTS = 5
STEPS = (0.25, 0.1)  # as shares of each range
SHORTLIST = 40
HOPELESS = 1.3  # times the cost that the model expects of the best settings
PATIENCE = 0.5  # standard errors by which an extrapolated cost must be hopeless
PLAUSIBLE = 2.5  # standard errors by which a point must trail the best before a round leaves it out
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(8)  # for the expectation over a trial's outcome


def candidates(space: Space, within: Space, model: Surrogate, seed: int) -> np.ndarray:
    """Draw points all over `within`, and more close to the best of them. The model's favourite comes first."""
    generator = np.random.default_rng(seed)
    best_tried = model.X[np.argsort(model.expected)[:PARENTS]]
    X = np.vstack([sample(space, within, SAMPLES, generator), snap(space, within, best_tried)])
    means = model.mean(X)
    for step in STEPS:
        parents = X[generator.choice(np.argsort(means)[:PARENTS], SAMPLES // 2)]
        near = snap(space, within, generator.normal(parents, step))
        X = np.vstack([X, near])
        means = np.r_[means, model.mean(near)]
    _, distinct = np.unique(X, axis=0, return_index=True)
    return X[distinct[np.argsort(means[distinct])]]


def knowledge_gradient_choice(model: Surrogate, X: np.ndarray) -> np.ndarray:
    """Choose the candidate whose trial should most improve the final choice, for the time that it takes."""
    mean, covariance = model.posterior(X)
    variances = np.diag(covariance)
    error_to_best = np.maximum(variances + variances[0] - 2 * covariance[0], 1e-12) ** 0.5
    hopeful = np.union1d(np.argsort(mean - 2 * error_to_best)[:SHORTLIST], [0])
    behind = mean[hopeful] - mean[0]  # it counts as noise too: a poor trial is pruned early, and so says less
    shifts = covariance[np.ix_(hopeful, hopeful)] / np.sqrt(variances[hopeful] + model.noise**2 + behind**2)
    best_after = (mean[hopeful, None, None] + shifts[:, :, None] * _NODES).min(0)
    improvement = mean[0] - best_after @ _WEIGHTS / _WEIGHTS.sum()
    duration = np.minimum(np.exp(behind), HOPELESS)
    return X[hopeful[np.argmax(improvement / duration)]]


def refine(space: Space, model: Surrogate, seed: int) -> tuple[Space, float]:
    """Return the part of the space where the best may still lie, and the gain that finding it is expected to bring."""
    X = candidates(space, space, model, seed)
    mean, covariance = model.posterior(X)
    generator = np.random.default_rng(seed)
    draws = generator.multivariate_normal(mean, covariance + 1e-8 * np.eye(len(X)), 200, method="cholesky")
    behind = draws - draws[:, :1]
    is_plausible = behind.mean(0) <= PLAUSIBLE * behind.std(0)
    return bounding_space(space, X[is_plausible]), 1 - math.exp(behind.min(1).mean())


def prune(model: Surrogate, trial: Trial) -> float | None:
    """Return a running trial's extrapolated cost, if that is clearly far more than that of the best settings so far."""
    log_cost, error = model.extrapolator.log_cost(trial)
    at_least = max(log_cost - PATIENCE * error, math.log(trial.curve[-1][0]))
    # Never at the first validation, when batch norm's statistics still lag behind the weights.
    is_hopeless = len(trial.curve) > 1 and at_least > model.expected.min() + math.log(HOPELESS)
    return math.exp(log_cost) if is_hopeless else None
