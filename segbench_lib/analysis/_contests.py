"""Who meets whom: devices within a recipe, one device's recipes, each machine at its best, and before with after."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from typing import Any

import pandas as pd

from segbench_lib.analysis._entrants import HOST
from segbench_lib.analysis._judge import QUESTIONS, Judge, Run, Verdict
from segbench_lib.analysis._read import MEASURING

ASKED = ["quality", *(question for question in QUESTIONS if question != "first_epoch")]
COLUMNS = ["question", "recipe", "cards", "outcome", "leaders", "ratio", "low", "high", "reasons", "next_step"]
_MACHINE = ["experiment", "machine_name", "hardware", *HOST, "cards", "recipe"]
Contest = dict[str, list[Run]]


def mark_replaced(results: pd.DataFrame) -> pd.DataFrame:
    """A baseline leaves the contests once its machine has run the same again."""
    newer = results[~results.is_baseline]
    successors = set(newer[_MACHINE].itertuples(index=False))
    has_successor = pd.Series([key in successors for key in results[_MACHINE].itertuples(index=False)])
    return results.assign(is_replaced=results.is_baseline & ~results.entrant.isin(newer.entrant) & has_successor)


def verdicts(runs: list[Run], judge: Judge) -> pd.DataFrame:
    """A row for each question and contest."""
    rows = []
    for question in ASKED:
        # One query takes as long whatever batch trained the network, so latency is compared across batch sizes.
        scope = "workload" if question == "latency" else "experiment"
        for key in ("recipe", "setup"):
            for contest in contests(current(runs), lambda run: (run[scope], run["cards"], run[key])):  # noqa: B023
                contest = _one_each(contest) if question == "latency" else contest
                if len(contest) > 1 and (key == "recipe" or len(_values(contest, "recipe")) > 1):
                    rows.append(_row(judge.verdict(question, contest), contest, key))
    return _table(rows)


def choices(runs: list[Run], judge: Judge) -> pd.DataFrame:
    """What to choose: each setup at its best, on the fewest cards at which two met. With one setup, its recipes."""
    rows = []
    for experiment in contests(current(runs), lambda run: run["experiment"]):
        sizes = contests([run for found in experiment.values() for run in found], lambda run: run["cards"])
        contest = min(sizes, key=lambda one: (len(_values(one, "setup")) < 2, len(one) < 2, _values(one, "cards")))
        for other in sorted(sizes, key=lambda one: _values(one, "cards")):  # no machine is left out for its size
            met = _values(contest, "setup")
            contest = contest | {name: found for name, found in other.items() if found[0]["setup"] not in met}
        is_hardware = len(_values(contest, "setup")) > 1
        if len(contest) > 1:
            for question in ("quality", *QUESTIONS):
                verdict = judge.verdict(question, contest, best_of_each=is_hardware)
                rows.append(_row(verdict, contest, None if is_hardware else "setup"))
    return _table(rows)


def history(runs: list[Run], judge: Judge) -> pd.DataFrame:
    """Each change of driver or libraries on one machine. `ratio` is after over before, so above 1 is better."""
    rows: list[dict[str, Any]] = []
    alike = (*_MACHINE, "threads", "method", *MEASURING)
    for machine in contests(runs, lambda run: repr([run[key] for key in alike])):
        # New software may make autotuning choose anew. Only where one software ran several ways are those kept apart.
        is_mixed = len({_software(found[0]) for found in machine.values()}) < len(machine)
        own = [run for found in machine.values() for run in found]
        for contest in contests(own, lambda run: repr((run["in_effect"], run["switches"]))) if is_mixed else [machine]:
            for before, after in itertools.pairwise(sorted(contest, key=lambda name: _age(contest[name]))):
                rows += _changes({before: contest[before], after: contest[after]}, judge)
    return _table(rows, "before", "after", "change")


def _changes(pair: Contest, judge: Judge) -> Iterator[dict[str, Any]]:
    before, after = pair
    quality = judge.verdict("quality", pair)
    failings = [reason for reason in ("parity", "lower quality") if after in quality.limits.get(reason, ())]
    # A win for lack of a rival is no change of speed, so speed is judged without the gate, which then voids a gain.
    # And the same hardware on both sides is no ranking of accelerators, so a small profile may say it.
    ungated = {name: [run | {"setup": "", "barred": ""} for run in found] for name, found in pair.items()}
    for question in ("quality", "training_speed", "time_to_target", "inference_speed", "latency", "memory"):
        verdict = quality if question == "quality" else replace(judge, gaps={}).verdict(question, ungated)
        if quality.outcome == "tie" or failings:
            verdict.limits.pop("quality not shown equal", None)
        if failings and verdict.leaders == [after]:
            verdict.outcome, verdict.leaders = "undecided", []
            verdict.limit(failings[0], [after], blocks=True)
        if verdict.first == before:
            verdict.first, verdict.against = after, before
            ends = (verdict.ratio, verdict.high, verdict.low)
            verdict.ratio, verdict.low, verdict.high = (1 / end if end > 0 else math.nan for end in ends)
        change = "better" if verdict.leaders == [after] else "worse" if verdict.leaders == [before] else verdict.outcome
        yield _row(verdict, pair, "recipe") | {"before": before, "after": after, "change": change}


def _software(run: Run) -> str:
    return repr((run["driver"], sorted(run["versions"].items())))


def _age(runs: list[Run]) -> tuple[bool, str]:
    return not runs[0]["is_replaced"], max(run["finished_at"] for run in runs)


def current(runs: list[Run]) -> list[Run]:
    return [run for run in runs if not run["is_replaced"]]


def contests(runs: list[Run], key: Callable[[Run], Any]) -> list[Contest]:
    contests: dict[Any, Contest] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        contests[key(run)][run["entrant"]].append(run)
    return list(contests.values())


def _one_each(contest: Contest) -> Contest:
    """Where one setup ran at several batch sizes, its runs in the experiment that has most rivals stand for it."""
    experiments = [runs[0]["experiment"] for runs in contest.values()]
    kept: dict[str, str] = {}
    for name in sorted(contest, key=lambda name: -experiments.count(contest[name][0]["experiment"])):
        kept.setdefault(contest[name][0]["contender"], name)
    return {name: runs for name, runs in contest.items() if name in kept.values()}


def _values(contest: Contest, column: str) -> list[Any]:
    return list(dict.fromkeys(runs[0][column] for runs in contest.values()))


def _row(verdict: Verdict, contest: Contest, shared: str | None) -> dict[str, Any]:
    first = next(iter(contest.values()))[0]
    where = {"experiment": first["experiment"], "cards": first["cards"], "entrants": list(contest)}
    where |= {key: first[key] if key == shared else None for key in ("recipe", "setup")}
    setups = {name: runs[0]["setup"] for name, runs in contest.items()}
    return (
        asdict(verdict)
        | where
        | {"labels": _labels(contest), "setups": setups}
        | {"reasons": list(verdict.limits), "next_step": None}
    )


def _labels(contest: Contest) -> dict[str, str]:
    """Names without what all in the contest have in common."""
    for column in ("setup", "recipe", "contender") if len(_values(contest, "cards")) == 1 else ("contender",):
        if len(labels := _values(contest, column)) == len(contest):
            return dict(zip(contest, labels, strict=True))
    return {name: name for name in contest}


def _table(rows: list[dict[str, Any]], *more: str) -> pd.DataFrame:
    columns = list(dict.fromkeys([*COLUMNS, "experiment", "setup", *more, *(rows[0] if rows else ())]))
    return pd.DataFrame(rows, columns=columns, dtype=object).astype({"ratio": float, "low": float, "high": float})
