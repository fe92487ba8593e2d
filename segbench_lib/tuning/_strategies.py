"""Grid search and random search: every trial trained in full, and the best one taken."""

from collections.abc import Callable

from segbench_lib.records import Strategy
from segbench_lib.tuning import _space
from segbench_lib.tuning._trials import Bench, Plan, hours, luckiest


def grid_search(bench: Bench, budget_s: float) -> Strategy:
    points = _space.grid(bench.tune)[: bench.tune.grid_trials]
    return _search(bench, "grid", len(points), points.__getitem__, budget_s)


def random_search(bench: Bench, budget_s: float) -> Strategy:
    space = _space.initial_space(bench.tune)
    return _search(
        bench, "random", bench.tune.trials, lambda number: _space.draw(space, bench.seed(f"draw-{number}")), budget_s
    )


def _search(bench: Bench, name: str, count: int, point: Callable[[int], _space.Settings], budget_s: float) -> Strategy:
    trials = bench.run(name, count, lambda number, _: Plan(point(number)), budget_s)
    best = luckiest(trials)
    return Strategy(trials=trials, device_hours=hours(trials), best=best.settings if best else None)
