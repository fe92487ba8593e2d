"""Who is compared with whom: the evidence's three tables of verdicts, and its plain speed ratios."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from operator import itemgetter
from typing import Any

import pandas as pd

from segbench_lib.analysis.configurations import SAME_MACHINE, grouped
from segbench_lib.analysis.next_steps import next_step
from segbench_lib.analysis.sides import QUESTIONS, SPEEDS, Side
from segbench_lib.analysis.stats import Interval
from segbench_lib.analysis.tables import MEASURING_DEFAULTS, Row, frame
from segbench_lib.analysis.verdicts import Comparison, Judge, Verdict

FIRST_COLUMNS = ["question", "recipe", "cards", "outcome", "leaders", "ratio", "low", "high", "reasons", "next_step"]
TRAITS = ("recipe", "setup", "cards")


@dataclass
class Judged:
    """A verdict, with the runs that it is about."""

    verdict: Verdict
    comparison: Comparison

    @property
    def first(self) -> Row:
        """A run, for what all have in common."""
        return next(iter(self.comparison.values()))[0]

    @property
    def is_screening(self) -> bool:
        return bool(self.first["is_screening"])

    @property
    def setups(self) -> set[str]:
        return set(_values(self.comparison, "setup"))

    @property
    def labels(self) -> dict[str, str]:
        return _labels(self.comparison)


def comparisons(runs: Iterable[Row], key: Callable[[Row], Hashable]) -> list[Comparison]:
    """Put the runs that share a key into one comparison."""
    return [grouped(alike, itemgetter("entrant")) for alike in grouped(runs, key).values()]


def like_for_like(runs: list[Row], judge: Judge) -> pd.DataFrame:
    """Compare devices under one recipe, and the recipes of one device."""
    rows = []
    for question in ["quality", *SPEEDS, "memory", "training_cost", "inference_cost"]:
        # One query takes as long whatever batch trained the network, so latency is compared across batch sizes.
        scope = "workload" if question == "latency" else "experiment"
        for shared in ("recipe", "setup"):
            for comparison in comparisons(runs, itemgetter(scope, "cards", shared)):
                if question == "latency":
                    comparison = _one_batch_size_each(comparison)
                if len(comparison) > 1 and (shared == "recipe" or len(_values(comparison, "recipe")) > 1):
                    rows.append(_row(judge.verdict(question, comparison), comparison, shared))
    return _table(rows)


def best_against_best(runs: list[Row], judge: Judge) -> list[Judged]:
    """Compare each setup at its best, on the fewest cards at which two met. With one setup, compare its recipes."""

    def preference(comparison: Comparison) -> tuple[Any, ...]:
        return len(_values(comparison, "setup")) < 2, len(comparison) < 2, _values(comparison, "cards")

    judged = []
    for experiment in grouped(runs, itemgetter("experiment")).values():
        by_cards = sorted(comparisons(experiment, itemgetter("cards")), key=lambda one: _values(one, "cards"))
        comparison = min(by_cards, key=preference)
        for other in by_cards:  # no machine is left out for its number of cards
            setups = _values(comparison, "setup")
            comparison = comparison | {name: own for name, own in other.items() if own[0]["setup"] not in setups}
        ranks_hardware = len(_values(comparison, "setup")) > 1
        if len(comparison) > 1:
            for question in ["quality", *QUESTIONS]:
                judged.append(Judged(judge.verdict(question, comparison, best_of_each=ranks_hardware), comparison))
    return judged


def choices_table(judged: list[Judged]) -> pd.DataFrame:
    return _table([_row(one.verdict, one.comparison, None if len(one.setups) > 1 else "setup") for one in judged])


def before_and_after(runs: list[Row], judge: Judge) -> pd.DataFrame:
    """Compare each change of driver or libraries on one machine. `ratio` is after over before."""
    rows: list[Row] = []
    all_but_software = [*SAME_MACHINE, "threads", *MEASURING_DEFAULTS]
    for own_runs in grouped(runs, lambda run: repr([run[key] for key in all_but_software])).values():
        # New software may make autotuning choose anew. Only where one software ran several ways are those kept apart.
        is_mixed = len(set(map(_software, own_runs))) < len({run["entrant"] for run in own_runs})
        for series in comparisons(own_runs, _switches if is_mixed else lambda run: None):
            for pair in itertools.pairwise(sorted(series.items(), key=lambda item: _age(item[1]))):
                rows += _changes(dict(pair), judge)
    return _table(rows, "before", "after", "change")


def speed_ratios(runs: list[Row], judge: Judge) -> pd.DataFrame:
    """Return the measured ratios of pairs that differ in recipe, setup or cards alone. Above 1, `entrant` leads."""
    rows = []
    for comparison in comparisons(runs, itemgetter("experiment")):
        sides = {}
        for name, own_runs in comparison.items():
            sides[name] = [Side(name, own_runs, question, judge.flags) for question in SPEEDS]
        for one, other in itertools.permutations(comparison, 2):
            same = {f"same_{key}": comparison[one][0][key] == comparison[other][0][key] for key in TRAITS}
            if sum(same.values()) >= 2:
                row = {"entrant": one, "against": other} | same
                for question, a, b in zip(SPEEDS, sides[one], sides[other], strict=True):
                    is_timed = all(side.used and not side.mostly_misses for side in (a, b))
                    row |= (a.lead(b).exp() if is_timed else Interval()).columns(question)
                    row[f"{question}_flags"] = tuple(a.checks | b.checks)
                rows.append(row)
    types = {"entrant": str, "against": str} | {f"same_{key}": bool for key in TRAITS}
    return frame(rows, *types).astype(types)


def _changes(pair: Comparison, judge: Judge) -> Iterator[Row]:
    """Yield a verdict on each question for the same machine before and after a change."""
    before, after = pair
    quality = judge.verdict("quality", pair)
    failings = [reason for reason in ("parity", "lower quality", "diverged") if after in quality.limits.get(reason, ())]
    # A win for lack of an eligible rival is no change of speed. So both are ranked, and a loss of quality then voids a
    # gain. And the same hardware on both sides is no ranking of accelerators, so a small profile may say it.
    ranked = {
        name: [run | {"setup": "", "barred": "", "diverged_share": 0} for run in runs] for name, runs in pair.items()
    }
    speed_judge = replace(judge, gaps={})
    for verdict in [quality, *(speed_judge.verdict(question, ranked) for question in [*SPEEDS, "memory"])]:
        if quality.outcome == "tie" or failings:
            verdict.limits.pop("quality not shown equal", None)
        if failings and verdict.leaders == [after]:
            verdict.outcome = "undecided"
            verdict.leaders = []
            verdict.limit(failings[0], [after], blocks=True)
        if verdict.first == before:
            ratio, high, low = (1 / end if end > 0 else math.nan for end in (verdict.ratio, verdict.low, verdict.high))
            verdict = replace(verdict, first=after, against=before, ratio=ratio, low=low, high=high)
        change = "better" if verdict.leaders == [after] else "worse" if verdict.leaders == [before] else verdict.outcome
        yield _row(verdict, pair, "recipe") | {"before": before, "after": after, "change": change}


def _software(run: Row) -> str:
    return repr((run["driver"], sorted(run["versions"].items())))


def _switches(run: Row) -> str:
    return repr((run["in_effect"], run["switches"]))


def _age(runs: list[Row]) -> tuple[bool, str]:
    """Return a key that sorts replaced baselines first, and the rest by date."""
    return not runs[0]["is_replaced"], max(run["finished_at"] for run in runs)


def _one_batch_size_each(comparison: Comparison) -> Comparison:
    """Where one setup ran at several batch sizes, keep its runs in the experiment that has the most rivals."""
    firsts = [runs[0] for runs in comparison.values()]
    experiments = [run["experiment"] for run in firsts]
    kept: dict[str, str] = {}
    for run in sorted(firsts, key=lambda run: -experiments.count(run["experiment"])):
        kept.setdefault(run["contender"], run["entrant"])
    return {name: runs for name, runs in comparison.items() if name in kept.values()}


def _values(comparison: Comparison, column: str) -> list[Any]:
    """List the different values that the configurations have in a column."""
    return list(dict.fromkeys(runs[0][column] for runs in comparison.values()))


def _row(verdict: Verdict, comparison: Comparison, shared: str | None) -> Row:
    """Return a verdict as a table's row. `shared` says whether all sides have one "recipe" or one "setup"."""
    first = next(iter(comparison.values()))[0]
    step = next_step(verdict, comparison)
    return asdict(verdict) | {
        "experiment": first["experiment"],
        "cards": first["cards"],
        "entrants": list(comparison),
        **{key: first[key] if key == shared else None for key in ("recipe", "setup")},
        "labels": _labels(comparison),
        "setups": {name: runs[0]["setup"] for name, runs in comparison.items()},
        "reasons": list(verdict.limits),
        "next_step": step and str(step),
    }


def _labels(comparison: Comparison) -> dict[str, str]:
    """Shorten each name by what all in the comparison have in common."""
    same_cards = len(_values(comparison, "cards")) == 1
    for column in ["setup", "recipe", "contender"] if same_cards else ["contender"]:
        labels = _values(comparison, column)
        if len(labels) == len(comparison):
            return dict(zip(comparison, labels, strict=True))
    return {name: name for name in comparison}


def _table(rows: list[Row], *more: str) -> pd.DataFrame:
    """Build a table of verdicts. It has its main columns even when it is empty."""
    columns = list(dict.fromkeys([*FIRST_COLUMNS, "experiment", "setup", *more, *(rows[0] if rows else ())]))
    figures = [name for name in ("ratio", "low", "high", "cautious_ratio", "cautious_low") if name in columns]
    return pd.DataFrame(rows, columns=columns, dtype=object).astype(dict.fromkeys(figures, float))
