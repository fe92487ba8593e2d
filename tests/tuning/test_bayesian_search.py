"""The Bayesian search's parts against independent answers, and the whole on surfaces whose optimum is known."""

import functools
import math
import statistics
from collections import Counter

import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel
from surfaces import MemoryStore, Surface, Table

from segbench_lib.params.tune import Tune
from segbench_lib.records.tuning import Evaluation, Range, Trial
from segbench_lib.tuning import acquisition
from segbench_lib.tuning import space as spaces
from segbench_lib.tuning.evaluator import Evaluator
from segbench_lib.tuning.gaussian_process import GaussianProcess
from segbench_lib.tuning.surrogate import CurveExtrapolator, Surrogate
from segbench_lib.tuning.trials import TrialRunner

SQUARE = {"momentum": Range(low=0, high=1), "warmup_epochs": Range(low=0, high=1)}


def trial(curve, place=(0.5, 0.5)):
    cost, miou = curve[-1]
    return Trial(
        settings=dict(zip(SQUARE, place, strict=True)),
        seed=0,
        purpose="search",
        state="reached" if miou >= 1 else "pruned",
        cost=cost,
        epochs=cost,
        best_miou=miou,
        device_s=cost,
        curve=curve,
    )


def searched(problem, seed=0, **tune):
    runner = TrialRunner(problem, MemoryStore(), Tune(space=problem.space, seed=seed, **tune), problem.max_epochs)
    runner.target = problem.target_miou
    return Evaluator(runner, problem.default, math.inf).run()


def test_the_gaussian_process_agrees_with_scikit_learn():
    generator = np.random.default_rng(0)
    X, others = generator.random((12, 2)), generator.random((5, 2))
    values, errors = generator.normal(size=12), generator.random(12) / 3
    process = GaussianProcess(SQUARE, X, np.array([0.2, 0.7, 0.3, 0.6, 0, 0, 0, 0]))  # the remainder alone
    process.condition(values, errors)

    def theirs(kept):
        kernel = ConstantKernel(1) + ConstantKernel(0.49) * RBF([0.3, 0.6])
        regressor = GaussianProcessRegressor(kernel, alpha=0.04 + errors[kept] ** 2, optimizer=None)
        return regressor.fit(X[kept], values[kept])

    mean, covariance = theirs(slice(None)).predict(others, return_cov=True)
    assert process.mean(others) == pytest.approx(mean) and process.covariance(others) == pytest.approx(covariance)
    assert process.residuals()[0] == pytest.approx(values[0] - theirs(slice(1, None)).predict(X[:1])[0])


@pytest.mark.parametrize("noise", [0.1, 0.3])
def test_fitting_finds_the_noise_and_the_irrelevant_setting(noise):
    generator = np.random.default_rng(1)
    X = generator.random((80, 2))
    process = GaussianProcess(SQUARE, X)
    values = 4 * (X[:, 0] - 0.4) ** 2 + generator.normal(0, noise, 80)
    process.fit(values, np.zeros(80))
    process.condition(values, np.zeros(80))
    assert process.noise == pytest.approx(noise, rel=0.2)
    assert process.mean(np.array([[0.4, 0.2], [0.4, 0.8], [0.9, 0.5]])) == pytest.approx([0, 0, 1], abs=noise)


def test_a_stopped_trial_is_extrapolated_from_the_shape_of_finished_curves():
    """They are half-way after a quarter of their cost. A straight line would forecast 6."""
    hits = [trial([(cost / 4, 0.5), (cost, 1)]) for cost in range(4, 20)]
    log_cost, error = CurveExtrapolator(hits, target=1).log_cost(trial([(3, 0.5)]))
    assert math.exp(log_cost) == pytest.approx(12, rel=0.05) and 0 < error < 0.5
    hopeless_cost = functools.partial(acquisition.prune, Surrogate(SQUARE, hits, target=1))
    assert hopeless_cost(trial([(4, 0.1), (8, 0.5)])) and not hopeless_cost(trial([(1, 0.1), (3, 0.5)]))
    assert not hopeless_cost(trial([(8, 0.0)]))


def test_the_model_sees_through_a_lucky_trial():
    generator = np.random.default_rng(2)
    X = generator.random((40, 2))
    costs = 10 * np.exp(3 * ((X - 0.3) ** 2).sum(1) + generator.normal(0, 0.2, 40))
    trials = [trial([(cost, 1)], place) for cost, place in zip(costs, X, strict=True)]
    model = Surrogate(SQUARE, [*trials, trial([(0.9 * costs.min(), 1)], (0.7, 0.5))], target=1, refit=True)
    assert np.abs(model.X[model.expected.argmin()] - 0.3).max() < 0.2 and model.skill() > 1
    refined, _ = acquisition.refine(SQUARE, model, seed=0)
    assert all(span.low < 0.3 < span.high < 0.8 for span in refined.values())


def test_settings_and_points_map_onto_each_other():
    space = {
        "learning_rate": Range(low=1e-4, high=1, log=True),
        "batch_size": Range(choices=[16, 4, 8]),
        "optimizer": Range(choices=["sgd", "adam"]),
    }
    settings = {"learning_rate": 0.1, "batch_size": 8, "optimizer": "adam"}
    assert spaces.encode(space, settings) == pytest.approx([0.75, 0.5, 1])
    assert spaces.decode(space, np.array([0.75, 0.5, 1])) == settings
    assert spaces.encode(space, {"learning_rate": 0, "batch_size": 2, "optimizer": "adamw"}) == [spaces.OUTSIDE] * 3


def test_the_search_comes_near_the_optimum_and_stops_hopeless_trials():
    problems = [Surface("smooth-3", number) for number in range(8)]
    found = [searched(problem, trials=40) for problem in problems]
    excess = [problem.true_cost(one.best) / problem.best_cost - 1 for problem, one in zip(problems, found, strict=True)]
    assert statistics.fmean(excess) < 0.1
    states = Counter((one.purpose, one.state) for strategy in found for one in strategy.trials)
    assert states["search", "pruned"] > 50 and states["confirm", "reached"] < 0.1 * states.total()


def test_a_trial_that_was_stopped_early_does_not_look_cheap():
    """Importances and the report's plots rank trials by their costs."""
    table = Table(0)
    trials = searched(table, trials=20).trials
    stopped = [one.cost for one in trials if one.state == "pruned" and one.settings["batch_size"] >= 16]
    assert stopped and min(stopped) > 2 * table.best_cost


def test_a_flat_surface_fools_the_published_rule_alone():
    problems = [Surface("flat-4", number) for number in range(20)]
    claims = {
        rule: sum(searched(flat, seed, trials=14, rule=rule).best != flat.default for seed, flat in enumerate(problems))
        for rule in ("confirmed", "plain")
    }
    assert claims["confirmed"] <= 2 and claims["plain"] >= 12


def test_a_search_ends_once_no_gain_is_likely():
    def train(settings, seed):
        cost = 2 if settings["batch_size"] == 4 else 6
        return [Evaluation(cost, cost, 1, cost)]

    runner = TrialRunner(train, MemoryStore(), Tune(space={"batch_size": [4, 8]}, trials=100), max_epochs=9, target=1)
    found = Evaluator(runner, {"batch_size": 8}, math.inf).run()
    assert found.best == {"batch_size": 4} and len(found.trials) < 30
    assert found.rounds[0].gain == pytest.approx(2 / 3, abs=0.05) and "likely any more" in found.rounds[-1].outcome


def test_replayed_curves_cost_what_the_table_says():
    table = Table(0)
    runner = TrialRunner(table, MemoryStore(), Tune(), table.max_epochs, table.target_miou)
    for settings in (table.default, {"learning_rate": 0.1, "batch_size": 4, "momentum": 0.9}):
        costs = {found.cost for found in runner.repeat(str(settings), settings, range(1, 100), "judge")}
        assert statistics.geometric_mean(costs) == pytest.approx(table.true_cost(settings))
