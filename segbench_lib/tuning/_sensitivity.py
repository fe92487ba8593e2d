"""Which settings drive the cost, and which pairs act together."""

import itertools
import math
import warnings
from collections.abc import Sequence

import numpy as np
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution

from segbench_lib.records import Importance, Interaction, Trial
from segbench_lib.tuning import _space
from segbench_lib.tuning._trials import OUT_OF_TIME

LEAST_TRIALS = 10
RESAMPLES = 100
_RIDGE = 0.1

optuna.logging.set_verbosity(optuna.logging.WARNING)


def searched(space: _space.Space, trials: Sequence[Trial]) -> list[Trial]:
    """The trials that say something about the space."""
    return [
        trial
        for trial in trials
        if trial.purpose == "search"
        and trial.detail != OUT_OF_TIME
        and _space.OUTSIDE not in _space.place_of(space, trial.settings)
    ]


def importances(space: _space.Space, trials: Sequence[Trial]) -> list[Importance]:
    """Optuna's PED-ANOVA shares, with 95% bootstrap intervals over the trials."""
    if not _is_informative(trials):
        return []
    random = np.random.default_rng(0)
    frozen = _for_optuna(space, trials)

    def shares(sample: Sequence[optuna.trial.FrozenTrial]) -> list[float]:
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler())
        study.add_trials(sample)
        with warnings.catch_warnings():  # about being experimental
            warnings.simplefilter("ignore")
            evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25)
            found = optuna.importance.get_param_importances(study, evaluator=evaluator)
        return [min(1.0, found.get(name, 0.0)) for name in space]

    resampled = [
        shares([frozen[at] for at in random.integers(len(trials), size=len(trials))]) for _ in range(RESAMPLES)
    ]
    lows, highs = np.percentile(resampled, [2.5, 97.5], axis=0)
    found = [
        Importance(setting=name, share=share, low=min(low, share), high=max(high, share))
        for name, share, low, high in zip(space, shares(frozen), lows, highs, strict=True)
    ]
    return sorted(found, key=lambda importance: -importance.share)


def interactions(space: _space.Space, trials: Sequence[Trial]) -> list[Interaction]:
    """The share of the variance in log cost that a pair's product explains, on trials left out of the fit."""
    if not _is_informative(trials):
        return []
    costs = np.array(_log_costs(trials))
    terms = {}
    for name, span in space.items():
        values = [trial.settings[name] for trial in trials]
        if _space.is_unordered(span):
            columns = np.array([[value == choice for choice in span.choices or ()] for value in values], float)
        else:
            columns = np.array([[2 * _space.share_of(span, value)] for value in values])
        terms[name] = columns - columns.mean(0)
    alone = np.hstack([np.ones((len(trials), 1)), *terms.values(), *(term**2 for term in terms.values())])

    def unexplained(design: np.ndarray) -> float:
        hat = design @ np.linalg.solve(design.T @ design + _RIDGE * np.eye(design.shape[1]), design.T)
        centred = costs - costs.mean()
        return float(np.mean(((centred - hat @ centred) / (1 - np.diag(hat))) ** 2) / costs.var())

    found = []
    for one, other in itertools.combinations(space, 2):
        product = (terms[one][:, :, None] * terms[other][:, None, :]).reshape(len(trials), -1)
        share = min(1.0, unexplained(alone)) - unexplained(np.hstack([alone, product]))
        found.append(Interaction(settings=(one, other), share=max(0.0, share)))
    return sorted(found, key=lambda interaction: -interaction.share)


def _is_informative(trials: Sequence[Trial]) -> bool:
    """Given nothing to go on, Optuna would report equal shares."""
    return len(trials) >= LEAST_TRIALS and len(set(_log_costs(trials))) > 2


def _log_costs(trials: Sequence[Trial]) -> list[float]:
    """Noise grows with the cost, so costs are compared as logarithms. A failure is worse than any other."""
    worst = max((trial.cost for trial in trials if trial.cost), default=1.0)
    return [math.log(trial.cost or 2 * worst) for trial in trials]


def _for_optuna(space: _space.Space, trials: Sequence[Trial]) -> list[optuna.trial.FrozenTrial]:
    shapes: dict[str, BaseDistribution] = {}
    for name, span in space.items():
        if span.choices:
            shapes[name] = CategoricalDistribution([_space.share_of(span, choice) for choice in span.choices])
        else:
            shapes[name] = FloatDistribution(0, 1)
    return [
        optuna.trial.create_trial(
            params=dict(zip(space, _space.place_of(space, trial.settings), strict=True)),
            distributions=shapes,
            value=value,
        )
        for trial, value in zip(trials, _log_costs(trials), strict=True)
    ]
