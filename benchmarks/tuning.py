"""The Bayesian loop against a 64-point grid, random search and plain TPE, on real frames.

The loop gets just under a quarter of the grid's device time, and its two rivals what it used. Every winner is judged
on the same five fresh seeds. Finished trials are kept in --workdir, each with its measured time, so a rerun goes on.
"""

import argparse
import json
import math
import statistics
from pathlib import Path

import optuna

from segbench_lib import data, params
from segbench_lib._files import digest
from segbench_lib.devices import open_device
from segbench_lib.records._tuning import Strategy, Trial, derived_target
from segbench_lib.tuning import _space, _strategies
from segbench_lib.tuning._ledger import Ledger
from segbench_lib.tuning._trials import Bench, Choice, hours

SETTINGS = {
    "frame_height": 48,
    "crop_height": 32,
    "crop_width": 48,
    "crops_per_frame": 2,
    "width": 4,
    "epochs": 6,
    "learning_rate": 3e-3,
    "schedule": "constant",
    "tune.evaluations_per_epoch": 4,
    "tune.trials": 1000,
    "tune.round_trials": 14,
    "tune.confirm_seeds": 4,
    "tune.space": {
        "learning_rate": {"low": 3e-4, "high": 1e-1, "log": True, "grid_points": 8},
        "batch_size": [4, 8, 16, 32],
        "momentum": {"low": 0.6, "high": 0.9, "grid_points": 2},
    },
}
SHARE = 0.23  # the last trials may overrun a budget, and a quarter is the most allowed
MAX_EPOCHS = 8


def plain_tpe(bench: Bench) -> Strategy:
    """Optuna's default sampler with its default settings: no early stopping, no evaluator."""
    space = _space.initial_space(bench.tune)

    def choose(number: int, done: list[Trial]) -> Choice:
        if hours(done) >= (bench.tune.device_hours or math.inf):
            return None
        return _space._ask(space, optuna.samplers.TPESampler(seed=bench.seed(f"tpe-{number}")), done), math.inf

    trials = bench.run("tpe", 100, "search", choose)
    return Strategy(trials=trials, device_hours=hours(trials), best=_space.best_trials(trials)[0].settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="real CARLA frames")
    parser.add_argument("--workdir", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--searches", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=7, help="1 to 6 served to develop the method")
    arguments = parser.parse_args()
    device = open_device(arguments.device)
    from segbench_lib.training import Objective

    settings = params.load("quick", SETTINGS | {"data": arguments.data}, arguments.workdir)
    objective = Objective(device, data.prepare(settings), settings)
    default: _space.Settings = {name: getattr(settings, name) for name in settings.tune.space}
    cache = arguments.workdir / digest(SETTINGS, objective.data.fingerprint, device.hardware)
    shared = Bench(objective, Ledger(cache / "shared"), settings.tune, MAX_EPOCHS)
    baseline = shared.repeat("baseline", default | {"epochs": settings.epochs}, [1, 2, 3], "baseline")
    shared.target = derived_target(trial.best_miou or 0 for trial in baseline)

    def judge(name: str, best: _space.Settings | None, spent_hours: float, trials: int) -> dict[str, float]:
        runs = shared.repeat(f"judge-{digest(best)}", best or default, [101, 102, 103, 104, 105], "judge")
        # A miss counts with its penalty, at more than the last epoch.
        found = {"epochs": statistics.fmean(run.cost or 4 * MAX_EPOCHS for run in runs), "device_s": 3600 * spent_hours}
        misses = sum(run.state != "reached" for run in runs)
        shown = {
            "strategy": name,
            **found,
            "trials": trials,
            "misses": misses,
            "seeds": [round(run.cost or 0, 2) for run in runs],
            "best": best,
        }
        print(json.dumps(shown), flush=True)
        return found

    print(json.dumps({"device": repr(device), "target_miou": shared.target}), flush=True)
    judge("default", default, 0, 0)
    grid = _strategies.grid_search(shared)
    yardstick = judge("grid", grid.best, grid.device_hours, len(grid.trials))
    results: dict[str, list[dict[str, float]]] = {"bayesian": [], "random": [], "tpe": []}
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.searches):
        tune = settings.tune.model_copy(update={"seed": seed, "device_hours": SHARE * grid.device_hours})
        bench = Bench(objective, Ledger(cache / f"search-{seed}"), tune, MAX_EPOCHS, shared.target)
        bayesian = _strategies.Evaluator(bench, default).run()
        bench.tune = tune.model_copy(update={"device_hours": bayesian.device_hours, "trials": 100})
        rivals = {"random": _strategies.random_search(bench, bayesian.device_hours), "tpe": plain_tpe(bench)}
        for name, found in {"bayesian": bayesian, **rivals}.items():
            results[name].append(judge(f"{name} {seed}", found.best, found.device_hours, len(found.trials)))
    for name, searches in results.items():
        medians = {
            f"{key}_over_grid": round(statistics.median(one[key] for one in searches) / yardstick[key], 3)
            for key in yardstick
        }
        print(json.dumps({"median of": name, **medians}))


if __name__ == "__main__":
    main()
