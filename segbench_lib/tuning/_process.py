"""Gaussian process regression over a search space, with an error of its own for each observation.

Optuna's Gaussian process takes no such errors and does not give out its posterior, on which the choice, the 1% rule
and the confirmation all rest.
"""

import itertools

import numpy as np
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

from segbench_lib.tuning import _space

# A surface is a level, a curve for each setting, a twist for each pair, a smooth remainder, and noise.
# Each size is fitted under a log-normal prior, given here as its median and the deviation of its logarithm.
NOISE = (0.2, 0.5)
REMAINDER = (0.15, 0.8)
LENGTH = (0.5, 0.7)  # of the remainder, as a share of a setting's range
CURVE = (0.4, 0.8)
TWIST = (0.25, 1.0)
STRANGER = (1.0, 0.1)  # how a default outside the ranges differs from all inside
DEGREES = np.array([1, 1, 0.3, 0.15])  # how much each Legendre polynomial adds to a curve


class Process:
    def __init__(self, space: _space.Space, places: np.ndarray, sizes: np.ndarray | None = None):
        self._choices = [len(span.choices or ()) * _space.is_unordered(span) for span in space.values()]
        count = len(space)
        self._pairs = np.array(list(itertools.combinations(range(count), 2)), int).reshape(-1, 2)
        priors = [NOISE, REMAINDER, *[LENGTH] * count, *[CURVE] * count, *[TWIST] * len(self._pairs), STRANGER]
        self._medians, self._deviations = np.array(priors).T
        # Which size scales each column of the terms.
        columns = [0] * (2 + count) + [len(DEGREES)] * count + [1] * (len(self._pairs) + 1)
        self._owners = np.repeat(range(len(priors)), columns)
        self._places = places
        self._terms = self._terms_at(places)
        self._resize(self._medians if sizes is None else sizes)

    @property
    def noise(self) -> float:
        return float(self.sizes[0])

    def observe(self, values: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Take in a value for each place, and return what is then expected there."""
        variances = self.noise**2 + errors**2
        self._factor = cho_factor(self._prior + np.diag(variances), check_finite=False)
        self._weights = cho_solve(self._factor, values, check_finite=False)
        return values - variances * self._weights

    def mean(self, places: np.ndarray) -> np.ndarray:
        return self._kernel(places, self._terms_at(places)) @ self._weights

    def covariance(self, places: np.ndarray) -> np.ndarray:
        """Of the surface itself, without noise."""
        terms = self._terms_at(places)
        cross = self._kernel(places, terms)
        prior = self._linear(terms, terms) + self._remainder(places, places)
        explained = solve_triangular(self._factor[0], cross.T, trans="T", check_finite=False)
        return prior - explained.T @ explained

    def surprises(self) -> np.ndarray:
        """How far each value lies above what the others alone predict."""
        return self._weights / np.diag(cho_solve(self._factor, np.eye(len(self._weights)), check_finite=False))

    def fit(self, values: np.ndarray, errors: np.ndarray) -> None:
        """Take the most probable sizes."""
        gaps = (self._places.T[:, :, None] - self._places.T[:, None, :]) ** 2

        def loss(steps: np.ndarray) -> tuple[float, np.ndarray]:
            self._resize(self._medians * np.exp(self._deviations * steps))
            self.observe(values, errors)
            slope = cho_solve(self._factor, np.eye(len(values))) - np.outer(self._weights, self._weights)
            by_term = ((slope @ self._terms) * self._terms).sum(0)
            gradient = np.bincount(self._owners, by_term) * self.sizes**2
            remainder = slope * self._remainder(self._places, self._places)
            gradient[0] = self.noise**2 * np.trace(slope)
            gradient[1] = remainder.sum()
            gradient[2 : 2 + len(gaps)] = np.tensordot(gaps, remainder) / (2 * self._lengths**2)
            value = self._weights @ values / 2 + np.log(np.diag(self._factor[0])).sum() + steps @ steps / 2
            return value, self._deviations * gradient + steps

        start = np.log(self.sizes / self._medians) / self._deviations
        found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(-4, 4)] * len(start), tol=1e-3)
        self._resize(self._medians * np.exp(self._deviations * found.x))

    def _resize(self, sizes: np.ndarray) -> None:
        self.sizes = sizes
        self._prior = self._kernel(self._places, self._terms)

    @property
    def _lengths(self) -> np.ndarray:
        return self.sizes[2 : 2 + len(self._choices)]

    def _terms_at(self, places: np.ndarray) -> np.ndarray:
        """Named choices get a term each. A default outside the ranges gets one too, and shares none."""
        centred = 2 * places - 1
        curves = np.polynomial.legendre.legvander(centred, len(DEGREES))[:, :, 1:] * DEGREES
        for at, count in enumerate(self._choices):
            if count:
                curves[:, at] = np.rint(places[:, at, None] * (count - 1)) == np.arange(len(DEGREES))
        twists = centred[:, self._pairs].prod(2)
        outside = (places == _space.OUTSIDE).any(1, keepdims=True)
        return np.hstack([np.where(outside, 0, np.hstack([curves.reshape(len(places), -1), twists])), outside])

    def _kernel(self, places: np.ndarray, terms: np.ndarray) -> np.ndarray:
        return self._linear(terms, self._terms) + self._remainder(places, self._places)

    def _linear(self, terms: np.ndarray, others: np.ndarray) -> np.ndarray:
        return 1 + (terms * self.sizes[self._owners] ** 2) @ others.T

    def _remainder(self, places: np.ndarray, others: np.ndarray) -> np.ndarray:
        distances = cdist(places / self._lengths, others / self._lengths, "sqeuclidean")
        return self.sizes[1] ** 2 * np.exp(-distances / 2)
