"""Verdicts, as data. docs/method.md gives the rules."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from segbench_lib.analysis._checks import LEAST_SEEDS
from segbench_lib.analysis._gate import Gaps, is_worse
from segbench_lib.analysis._pooling import Taints
from segbench_lib.analysis._statistics import Interval, difference, paired_difference, runs_to_decide

SMALL_STEP_FLOPS = 1e12  # a few milliseconds on a current card, where launching kernels costs as much
Run = dict[str, Any]


class Question(NamedTuple):
    column: str
    sign: int  # -1 where less is better
    slack: str | None  # the column that says how many times better a troubled run might be
    lone_sd: float = 0.1  # assumed of one launch's logarithm, where there is no second; twice this on a CPU


QUESTIONS = {
    "training_speed": Question("train_samples_per_s", 1, "training_slack"),
    "time_to_target": Question("to_targets_s", -1, "training_slack", 0.25),
    "inference_speed": Question("inference_samples_per_s", 1, "inference_slack"),
    "latency": Question("latency_ms", -1, "inference_slack"),
    "memory": Question("working_memory_gib", -1, None, 0.01),
    "training_cost": Question("training_usd_per_million", -1, "training_slack"),
    "inference_cost": Question("inference_usd_per_million", -1, "inference_slack"),
    "first_epoch": Question("first_epoch_s", -1, "training_slack", 0.25),
}


@dataclass
class Verdict:
    question: str
    outcome: Literal["winner", "tie", "undecided"] = "undecided"
    leaders: list[str] = field(default_factory=list)
    ratio: float = math.nan
    low: float = math.nan
    high: float = math.nan
    first: str | None = None  # the two entrants of the ratio
    against: str | None = None
    contenders: list[str] = field(default_factory=list)  # where undecided: those that nobody has beaten
    limits: dict[str, list[str]] = field(default_factory=dict)  # each reason, with the entrants that it concerns
    blocked_by: str | None = None  # the reason that `next_step` answers
    runs: dict[str, int] = field(default_factory=dict)
    set_aside: dict[str, int] = field(default_factory=dict)
    runs_needed: int | None = None

    def limit(self, reason: str, names: Iterable[str], blocks: bool = False) -> None:
        if names := list(names):
            self.limits[reason] = list(dict.fromkeys([*self.limits.get(reason, []), *names]))
            self.blocked_by = self.blocked_by or (reason if blocks else None)


class Side:
    """One entrant's evidence on one question, as logarithms in which more is better."""

    def __init__(self, name: str, runs: Sequence[Run], question: str, taints: Taints):
        self.name, self.info, asked = name, runs[0], QUESTIONS[question]
        pool = taints.pool([run for run in runs if run[asked.column] > 0], asked.column)
        self.used, self.set_aside = pool.used, pool.set_aside
        self.unusable = [check for check, effect in pool.checks.items() if effect == "void"]
        if not pool.used:
            self.unusable = [
                "no price" if "cost" in question and math.isnan(self.info["usd_per_hour"]) else "not measured"
            ]
        self.seen = np.array([asked.sign * math.log(run[asked.column]) for run in pool.used])
        slack = np.log([run[asked.slack] if asked.slack else 1 for run in pool.used])
        self.ceiling = self.seen + slack
        self.trouble = [check for check, effect in pool.checks.items() if effect in ("retime", "slow")]
        if not self.trouble and len(slack) and slack.mean() > 0.01:
            self.trouble = [_mild_trouble(asked, pool.used)]
        self.lone_sd = asked.lone_sd * (2 if self.info["is_cpu"] else 1)
        self.is_paired = question == "time_to_target"
        self.misses = sum(math.isinf(run["to_target_s"]) for run in pool.used) if self.is_paired else 0
        # How far its best launch is ahead of its usual one: slow launches may be trouble that no check could see.
        launches = np.log([run["train_samples_per_s"] for run in pool.used]) + slack if self.is_paired else self.ceiling
        self.spare = launches.max() - launches.mean() if asked.slack and self.is_bounded and len(slack) else 0.0

    @property
    def is_bounded(self) -> bool:
        return bool(np.isfinite(self.ceiling).all())

    @property
    def always_misses(self) -> bool:
        """In at least three seeds, and four in five."""
        return self.misses >= max(LEAST_SEEDS, 0.8 * len(self.used))

    @property
    def mostly_misses(self) -> bool:
        return 2 * self.misses > len(self.used)

    @property
    def often_misses(self) -> bool:
        return self.mostly_misses or self.misses > max(1, len(self.used) / 5)

    def lead(self, other: "Side", over_ceiling: bool = False) -> Interval:
        """This one as it ran, over the other as it ran or at its ceiling."""
        theirs, lone_sd = other.ceiling if over_ceiling else other.seen, max(self.lone_sd, other.lone_sd)
        if self.is_paired:
            return paired_difference(self._by_seed(self.seen), other._by_seed(theirs), lone_sd)
        return difference(self.seen, theirs, lone_sd)

    def _by_seed(self, values: np.ndarray) -> dict[int, float]:
        found = defaultdict(list)
        for run, value in zip(self.used, values, strict=True):
            found[run["seed"]].append(value)
        return {seed: float(np.mean(repeats)) for seed, repeats in found.items()}


@dataclass
class Judge:
    taints: Taints
    gaps: Gaps
    speed_margin: float
    quality_margin: float

    def verdict(self, question: str, contest: dict[str, list[Run]], best_of_each: bool = False) -> Verdict:
        """With `best_of_each`, a setup's recipes are a team, and only another setup is a rival."""
        verdict = Verdict(question)
        infos = {name: runs[0] for name, runs in contest.items()}
        passed = self._passed(verdict, infos)
        if question == "quality":
            return self._quality(verdict, contest, passed)
        sides = [Side(name, contest[name], question, self.taints) for name in passed]
        verdict.runs = {side.name: len(side.used) for side in sides}
        verdict.set_aside = {side.name: side.set_aside for side in sides if side.set_aside}
        if question == "memory" and len({side.info["memory_kind"] == "process" for side in sides}) > 1:
            processes = [side for side in sides if side.info["memory_kind"] == "process"]
            sides = [side for side in sides if side not in processes]
            rivals = {side.info["setup"] if best_of_each else side.name for side in sides}
            verdict.limit("another kind of memory", (side.name for side in processes), blocks=len(rivals) < 2)
        if len({info["setup"] for info in infos.values()}) > 1:
            small = (name for name, info in infos.items() if not info["is_cpu"] and is_small(info))
            verdict.limit("small profile", small, blocks=True)
        usable = [side for side in sides if not side.unusable]
        for side in sides:
            for reason in side.unusable:
                verdict.limit(reason, [side.name], blocks=not (best_of_each and _can_be_spared(side, usable)))
        if not verdict.blocked_by:
            self._rank(verdict, usable, infos.values() if best_of_each else None)
        return verdict

    def _passed(self, verdict: Verdict, infos: dict[str, Run]) -> list[str]:
        """Those that pass the quality gate. The others win nothing."""
        barred = {name: info["barred"] for name, info in infos.items()}
        for one, other in itertools.permutations(infos, 2):  # a baseline is a rival only to its successor
            gap = self.gaps.get((infos[one]["entrant"], infos[other]["entrant"]))
            if gap and not barred[one] and barred[other] != "parity" and is_worse(gap, self.quality_margin):
                barred[one] = "lower quality"
        for name, reason in barred.items():
            if reason:
                verdict.limit(reason, [name], blocks=all(barred.values()))
        return [name for name in infos if not barred[name]]

    def _rank(self, verdict: Verdict, sides: list[Side], teams: Iterable[Run] | None) -> None:
        top, *rest = sorted(sides, key=lambda side: (side.mostly_misses, -side.seen.mean()))
        if teams:
            plain = [
                side for side in sides if (side.info["setup"], side.info["recipe"]) == (top.info["setup"], "reference")
            ]
            rest = [side for side in rest if side.info["setup"] != top.info["setup"]]
            tuned = {info["setup"] for info in teams if info["recipe"] == "tuned"}
            for side in rest:  # tuning only ever speeds a device up, so an untuned one loses only like for like
                is_untuned = top.info["recipe"] == "tuned" and side.info["setup"] not in tuned
                if is_untuned and not any(self._beats(one, side) for one in plain):
                    side.ceiling, side.trouble = np.full_like(side.seen, np.inf), ["not tuned"]
        beaten = [side for side in rest if self._beats(top, side)]
        level = [side for side in rest if side not in beaten]
        twins = [side for side in level if _model(side) == _model(top)]
        leaders: list[Side] = []
        if top.mostly_misses:
            verdict.limit("missed target", (side.name for side in sides), blocks=True)
        elif level == twins and (not level or any(_model(side) != _model(top) for side in beaten)):
            verdict.outcome = "winner"
            as_good = [twin for twin in twins if top.lead(twin).low <= math.log1p(self.speed_margin)]
            leaders = [top, *(twin for twin in as_good if all(self._beats(twin, side) for side in beaten))]
        elif all(self._ties(one, other) for one, other in itertools.combinations([top, *level], 2)):
            verdict.outcome, leaders = "tie", [top, *level]
        self._caution(verdict, leaders or [top], [top, *rest])
        if verdict.blocked_by:
            verdict.outcome, leaders = "undecided", []
        verdict.leaders = [side.name for side in leaders]
        rivals = (beaten if leaders and beaten else level) or rest
        self._state_ratio(verdict, top, rivals, over_ceiling=bool(leaders and beaten))
        involved = [top, *level, *(side for side in rivals if side.name == verdict.against)]
        # The step that is advised goes to the one whose trouble may hide the most.
        for side in sorted(involved, key=lambda side: (side.seen - side.ceiling).mean()):
            for reason in side.trouble:
                verdict.limit(reason, [side.name], blocks=not leaders)
        verdict.limit("missed target", (s.name for s in [top, *rest] if s.often_misses), blocks=not leaders)
        if not leaders:
            verdict.contenders = [side.name for side in (top, *level)]
            if not verdict.blocked_by:
                self._blame_noise(verdict, top, level)

    def _beats(self, one: Side, other: Side) -> bool:
        if other.always_misses and not one.often_misses:
            return True
        if not other.is_bounded or one.mostly_misses or (one.often_misses and one.misses > other.misses):
            return False
        lead, margin = one.lead(other, over_ceiling=True), math.log1p(self.speed_margin)
        return lead.low > margin and lead.value - other.spare > margin

    def _ties(self, one: Side, other: Side) -> bool:
        if not all(side.is_bounded and not side.often_misses for side in (one, other)):
            return False
        margin = math.log1p(self.speed_margin)
        return all(a.lead(b, over_ceiling=True).low >= -margin for a, b in ((one, other), (other, one)))

    def _caution(self, verdict: Verdict, leaders: list[Side], sides: list[Side]) -> None:
        """Whether the leaders' quality is shown to be as good as their rivals'."""
        for one, other in itertools.product(leaders, sides):
            gap = self.gaps.get((one.info["entrant"], other.info["entrant"]))
            if one.info["kind"] == "screening":
                verdict.limit("quality not measured", [one.name])
            elif gap and gap.value < -self.quality_margin:
                verdict.limit("quality may be lower", [one.name], blocks=True)
            elif one is not other and not (gap and gap.low > -self.quality_margin):
                verdict.limit("quality not shown equal", [one.name])
        verdict.limit("parity not measured", (one.name for one in leaders if math.isnan(one.info["output_error"])))

    def _state_ratio(self, verdict: Verdict, top: Side, rivals: list[Side], over_ceiling: bool) -> None:
        """Over the best of the rivals. A winner's ratio is over that rival's ceiling, so it is never overstated."""
        if timed := [side for side in rivals if not side.always_misses and not top.mostly_misses]:
            rival = max(timed, key=lambda side: (side.ceiling if over_ceiling else side.seen).mean())
            verdict.first, verdict.against = top.name, rival.name
            verdict.ratio, verdict.low, verdict.high = top.lead(rival, over_ceiling).exp()

    def _blame_noise(self, verdict: Verdict, top: Side, level: list[Side]) -> None:
        runs = min(len(side.used) for side in (top, *level))
        verdict.limit("one run" if runs == 1 else "noise", verdict.contenders, blocks=True)
        margin = math.log1p(self.speed_margin)
        needs = [runs_to_decide(top.lead(side), runs, margin) for side in level]
        verdict.runs_needed = None if None in needs else max(filter(None, needs))

    def _quality(self, verdict: Verdict, contest: dict[str, list[Run]], passed: list[str]) -> Verdict:
        scores = {name: [run["mean_iou"] for run in runs if run["mean_iou"] >= 0] for name, runs in contest.items()}
        verdict.runs = {name: len(values) for name, values in scores.items()}
        verdict.limit("not measured", (name for name in passed if not scores[name]), blocks=True)
        if verdict.blocked_by:
            return verdict
        for name, runs in contest.items():
            for check in self.taints.pool(runs, "mean_iou").checks:
                verdict.limit(check, [name])
        means = {name: float(np.mean(values)) for name, values in scores.items() if values}
        top = max(passed, key=means.__getitem__)
        # The widest doubt among those that passed is the one to state; where only one passed, the best that did not.
        others = [name for name in passed if name != top] or [name for name in means if name != top]
        if others:
            widest = max(others, key=lambda name: self.gaps[top, name].high if name in passed else means[name])
            gap = self.gaps[top, widest]
            verdict.first, verdict.against = top, widest
            if means[widest] > 0:
                verdict.ratio, verdict.low, verdict.high = (1 + end / means[widest] for end in gap)
        if all(self.gaps[pair].low > -self.quality_margin for pair in itertools.permutations(passed, 2)):
            verdict.outcome, verdict.leaders = "winner" if len(passed) == 1 else "tie", passed
            return verdict
        seeds = min(len({run["seed"] for run in contest[name] if run["mean_iou"] >= 0}) for name in passed)
        verdict.contenders, verdict.runs_needed = passed, runs_to_decide(gap, seeds, self.quality_margin)
        verdict.limit("too few seeds" if seeds < LEAST_SEEDS else "noise", passed, blocks=True)
        return verdict


def is_small(run: Run) -> bool:
    return bool(run["train_flops"] * run["step_batch"] < SMALL_STEP_FLOPS)


def _mild_trouble(asked: Question, runs: Sequence[Run]) -> str:
    """It is too mild for a flag, but can decide a close race."""
    causes = {"lacks_bare_step": "no step probe", "is_starved": "host-bound"} if asked.slack == "training_slack" else {}
    return next((cause for key, cause in causes.items() if any(run[key] for run in runs)), "unsteady")


def _can_be_spared(side: Side, usable: list[Side]) -> bool:
    """In the advice: a plain recipe whose tuned one has a figure, or a CPU without a price beside priced cards."""
    if side.unusable == ["no price"]:
        return bool(side.info["is_cpu"]) and len({one.info["setup"] for one in usable}) > 1
    return any((one.info["setup"], one.info["recipe"]) == (side.info["setup"], "tuned") for one in usable)


def _model(side: Side) -> tuple[Any, ...]:
    """Cards of one model are one choice to a buyer, unless they were given as different machines."""
    return tuple(side.info[key] for key in ("machine_name", "hardware", "recipe"))
