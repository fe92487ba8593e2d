"""Gaussian process regression over a search space, with an error of its own for each observation.

Optuna's Gaussian process takes no such errors and does not give out its posterior, on which the choice, the 1% rule
and the confirmation all rest.
"""

import itertools

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from segbench_lib.tuning.space import OUTSIDE, Space, is_categorical

# The kernel is a constant, a linear kernel on each setting's main effect and each pair's interaction, an RBF kernel for
# what remains, and noise. Each hyperparameter has a log-normal prior: its median, and the deviation of its logarithm.
NOISE = (0.2, 0.5)
RBF_SCALE = (0.15, 0.8)
LENGTH_SCALE = (0.5, 0.7)  # of the RBF kernel, as a share of a setting's range
MAIN_EFFECT = (0.4, 0.8)
INTERACTION = (0.25, 1.0)
OUTSIDE_EFFECT = (1.0, 0.1)  # how a default outside the ranges differs from all inside
DEGREES = np.array([1, 1, 0.3, 0.15])  # how much each Legendre polynomial adds to a main effect


class GaussianProcess:
    """A regression on fixed points `X`. Call `fit` if wanted, then `condition`, and then ask for the posterior."""

    def __init__(self, space: Space, X: np.ndarray, hyperparameters: np.ndarray | None = None):
        self._categories = [len(span.choices or ()) * is_categorical(span) for span in space.values()]
        count = len(space)
        self._pairs = np.array(list(itertools.combinations(range(count), 2)), int).reshape(-1, 2)
        priors = [NOISE, RBF_SCALE] + [LENGTH_SCALE] * count
        priors += [MAIN_EFFECT] * count + [INTERACTION] * len(self._pairs) + [OUTSIDE_EFFECT]
        self._medians, self._deviations = np.array(priors).T
        self._lengths_at = slice(2, 2 + count)
        # For each column of the features, the hyperparameter that scales it.
        columns_each = [0] * (2 + count) + [len(DEGREES)] * count + [1] * (len(self._pairs) + 1)
        self._scale_at = np.repeat(range(len(priors)), columns_each)
        self._X = X
        self._features = self._features_of(X)
        self._use(self._medians if hyperparameters is None else hyperparameters)

    def condition(self, y: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Take in a value for each point, and return the posterior mean there."""
        variances = self.noise**2 + errors**2
        self._cholesky = cho_factor(self._prior + np.diag(variances), check_finite=False)
        self._weights = self._solve(y)
        return y - variances * self._weights

    def mean(self, X: np.ndarray) -> np.ndarray:
        """Return the posterior mean."""
        return self._kernel(X, self._features_of(X), self._X, self._features) @ self._weights

    def covariance(self, X: np.ndarray) -> np.ndarray:
        """Return the posterior covariance of the surface itself, without noise."""
        features = self._features_of(X)
        cross = self._kernel(X, features, self._X, self._features)
        explained = solve_triangular(self._cholesky[0], cross.T, trans="T", check_finite=False)
        return self._kernel(X, features, X, features) - explained.T @ explained

    def residuals(self) -> np.ndarray:
        """Return the leave-one-out residuals: how far each value lies above what the others predict."""
        return self._weights / np.diag(self._solve(np.eye(len(self._X))))

    def fit(self, y: np.ndarray, errors: np.ndarray) -> None:
        """Set the hyperparameters to their most probable values. `z` counts deviations from each prior's median."""
        squared_gaps = (self._X.T[:, :, None] - self._X.T[:, None, :]) ** 2

        def loss_and_gradient(z: np.ndarray) -> tuple[float, np.ndarray]:
            self._use(self._medians * np.exp(self._deviations * z))
            self.condition(y, errors)
            by_kernel = self._solve(np.eye(len(y))) - np.outer(self._weights, self._weights)
            by_feature = ((by_kernel @ self._features) * self._features).sum(0)
            by_rbf = by_kernel * self._rbf(self._X, self._X)
            gradient = np.bincount(self._scale_at, by_feature) * self.hyperparameters**2
            gradient[0] = self.noise**2 * np.trace(by_kernel)
            gradient[1] = by_rbf.sum()
            gradient[self._lengths_at] = np.tensordot(squared_gaps, by_rbf) / (2 * self._lengths**2)
            loss = self._weights @ y / 2 + np.log(np.diag(self._cholesky[0])).sum() + z @ z / 2
            return loss, self._deviations * gradient + z

        start = np.log(self.hyperparameters / self._medians) / self._deviations
        best = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=[(-4, 4)] * len(start), tol=1e-3)
        self._use(self._medians * np.exp(self._deviations * best.x))

    def _use(self, hyperparameters: np.ndarray) -> None:
        self.hyperparameters = hyperparameters
        self.noise = float(hyperparameters[0])
        self._lengths = hyperparameters[self._lengths_at]
        self._prior = self._kernel(self._X, self._features, self._X, self._features)

    def _solve(self, values: np.ndarray) -> np.ndarray:
        return cho_solve(self._cholesky, values, check_finite=False)

    def _features_of(self, X: np.ndarray) -> np.ndarray:
        """Return the linear kernel's features. Each category has its own, and so has a default outside the ranges."""
        centred = 2 * X - 1
        main_effects = np.polynomial.legendre.legvander(centred, len(DEGREES))[:, :, 1:] * DEGREES
        for at, count in enumerate(self._categories):
            if count:
                main_effects[:, at] = np.rint(X[:, at, None] * (count - 1)) == np.arange(len(DEGREES))
        interactions = centred[:, self._pairs].prod(2)
        features = np.hstack([main_effects.reshape(len(X), -1), interactions])
        is_outside = (X == OUTSIDE).any(1, keepdims=True)
        return np.hstack([np.where(is_outside, 0, features), is_outside])

    def _kernel(self, A: np.ndarray, a_features: np.ndarray, B: np.ndarray, b_features: np.ndarray) -> np.ndarray:
        return 1 + (a_features * self.hyperparameters[self._scale_at] ** 2) @ b_features.T + self._rbf(A, B)

    def _rbf(self, A: np.ndarray, B: np.ndarray) -> np.ndarray:
        distances = cdist(A / self._lengths, B / self._lengths, "sqeuclidean")
        return self.hyperparameters[1] ** 2 * np.exp(-distances / 2)
