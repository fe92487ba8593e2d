"""How often a search claims a gain where there is none: on flat surfaces whose seeds differ by 10 to 30%.

The evaluator claims one by choosing anything but the default. The report claims one where the winner's interval, on
the seeds that judge it, lies above 1%.
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path
from unittest.mock import patch

from scipy import stats
from surfaces import Surface
from tuning import FIRST_FRESH, new_search, search

from segbench_lib.records import trials as judging
from segbench_lib.tuning import importance


def evaluator_claims(number: int, trials: int, rule: str = "confirmed", family: str = "flat-4") -> bool:
    """Say whether a search leaves the default."""
    surface = Surface(family, number)
    return search(surface, number, "bayesian", trials=trials, rule=rule).best != surface.default


def report_claims(number: int) -> bool:
    """Say whether the report of a whole study claims a gain."""
    with (
        tempfile.TemporaryDirectory() as workdir,
        contextlib.redirect_stdout(io.StringIO()),
        patch.object(importance, "importances", return_value=[]),  # slow, and no part of the claim
    ):
        study = new_search(Surface("flat-4", number), number, Path(workdir), trials=26, grid_trials=10)
        for strategy in ("grid", "bayesian", "random"):
            study.run(strategy)
        record = study.finish()
    return judging.is_shown(judging.gain_over_default(record.default_judged, record.judged[record.winner], "epochs"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=200)
    parser.add_argument("--first", type=int, default=FIRST_FRESH)
    arguments = parser.parse_args()
    cases = {
        "evaluator, 10 trials": lambda number: evaluator_claims(number, 10),
        "evaluator, 26 trials": lambda number: evaluator_claims(number, 26),
        "the published rule, 26 trials": lambda number: evaluator_claims(number, 26, "plain"),
        "report, three strategies": report_claims,
        "evaluator, 26 trials, where the default is the optimum": lambda number: evaluator_claims(
            number, 26, family="best-default-4"
        ),
    }
    for name, claims in cases.items():
        count = sum(map(claims, range(arguments.first, arguments.first + arguments.searches)))
        low, high = stats.binomtest(count, arguments.searches).proportion_ci(method="wilson")
        print(f"{name}: {count / arguments.searches:.1%} ({low:.1%} to {high:.1%})", flush=True)


if __name__ == "__main__":
    main()
