"""Where a winner is decided. docs/method.md gives the rules.

`Judge.verdict` leaves out whoever may not win or has no usable figure, and ranks the rest. `Judge._beats` is the
test for one pair, and from those `Judge._outcome` names a winner, a tie or neither.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from segbench_lib.analysis.accuracy import Gaps, is_worse
from segbench_lib.analysis.pooling import RunFlags
from segbench_lib.analysis.stats import Interval, difference, paired_difference, runs_to_decide
from segbench_lib.analysis.tables import Row
from segbench_lib.analysis.validity import LEAST_SEEDS

SMALL_STEP_FLOPS = 1e12  # a few milliseconds on a current card, where launching kernels costs as much
Comparison = dict[str, list[Row]]  # the runs of each configuration, by its name
Outcome = Literal["winner", "tie", "undecided"]


class Question(NamedTuple):
    """Something that configurations are ranked by. Quality is a question too, but has rules of its own."""

    column: str
    sign: int  # -1 where less is better
    slack: str | None  # the column that says how many times better a slowed run might be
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
SPEEDS = ["training_speed", "time_to_target", "inference_speed", "latency"]


@dataclass
class Verdict:
    """The answer to one question in one comparison. Its fields are columns of `evidence.verdicts`."""

    question: str
    outcome: Outcome = "undecided"
    leaders: list[str] = field(default_factory=list)
    ratio: float = math.nan
    low: float = math.nan
    high: float = math.nan
    first: str | None = None  # the two configurations of the ratio
    against: str | None = None
    contenders: list[str] = field(default_factory=list)  # where undecided: those that nobody has beaten
    limits: dict[str, list[str]] = field(default_factory=dict)  # each reason, with the configurations that it concerns
    blocked_by: str | None = None  # the first reason why it is undecided
    runs: dict[str, int] = field(default_factory=dict)
    set_aside: dict[str, int] = field(default_factory=dict)
    runs_needed: int | None = None

    def limit(self, reason: str, names: Iterable[str], blocks: bool = False) -> None:
        """Note a reason for doubt, if it concerns anyone. One that `blocks` leaves the verdict undecided."""
        if names := list(names):
            self.limits[reason] = list(dict.fromkeys([*self.limits.get(reason, []), *names]))
            if blocks and not self.blocked_by:
                self.blocked_by = reason


class Side:
    """One configuration's figures for one question, as logarithms in which more is better."""

    def __init__(self, name: str, runs: Sequence[Row], question: str, flags: RunFlags):
        asked = QUESTIONS[question]
        self.name = name
        self.info = runs[0]  # for what all its runs have in common
        self.setup = self.info["setup"]
        self.recipe = self.info["recipe"]
        self.tuning = _tuning_allowed(self.info)
        self.lone_sd = asked.lone_sd * (2 if self.info["is_cpu"] else 1)
        runs = [run for run in runs if run[asked.column] > 0]
        self.used, self.set_aside, self.checks = flags.pool(runs, asked.column)

        slack = np.log([run[asked.slack] if asked.slack else 1 for run in self.used])
        self.measured = np.array([asked.sign * math.log(run[asked.column]) for run in self.used])
        self.best_case = self.measured + slack

        # The reasons why it has no figure, and why its figure may be too slow.
        self.unusable = [check for check, effect in self.checks.items() if effect == "void"]
        self.slowed_by = [check for check, effect in self.checks.items() if effect in ("retime", "slow")]
        if not self.used:
            lacks_price = "cost" in question and math.isnan(self.info["usd_per_hour"])
            self.unusable = ["no price" if lacks_price else "not measured"]
        elif not self.slowed_by and slack.mean() > 0.01:
            self.slowed_by = [_mild_slowdown(asked, self.used)]

        self.is_paired = question == "time_to_target"
        misses = sum(math.isinf(run["to_target_s"]) for run in self.used) if self.is_paired else 0
        self.misses = misses
        self.always_misses = misses >= max(LEAST_SEEDS, 0.8 * len(self.used))
        self.mostly_misses = 2 * misses > len(self.used)
        self.often_misses = self.mostly_misses or misses > max(1, len(self.used) / 5)

        # How far its best launch is ahead of its usual one: slow launches may have a cause that no check could see.
        self.best_launch_lead = 0.0
        if asked.slack and self.used and self.has_best_case:
            rates = np.log([run["train_samples_per_s"] for run in self.used])
            launches = rates + slack if self.is_paired else self.best_case
            self.best_launch_lead = launches.max() - launches.mean()

    @property
    def has_best_case(self) -> bool:
        """Whether anything bounds how fast it might be."""
        return bool(np.isfinite(self.best_case).all())

    def lead(self, other: "Side", over_best_case: bool = False) -> Interval:
        """Return the lead of this side as measured, over the other as measured or at its best case."""
        theirs = other.best_case if over_best_case else other.measured
        lone_sd = max(self.lone_sd, other.lone_sd)
        if self.is_paired:
            return paired_difference(self._by_seed(self.measured), other._by_seed(theirs), lone_sd)
        return difference(self.measured, theirs, lone_sd)

    def _by_seed(self, values: np.ndarray) -> dict[int, float]:
        """Average the values of the runs that share a seed."""
        seeds = np.array([run["seed"] for run in self.used])
        return {seed: values[seeds == seed].mean() for seed in dict.fromkeys(seeds)}


@dataclass
class Judge:
    """Gives verdicts, under the user's margins."""

    flags: RunFlags
    gaps: Gaps
    speed_margin: float
    quality_margin: float

    @property
    def _log_margin(self) -> float:
        return math.log1p(self.speed_margin)

    def verdict(self, question: str, comparison: Comparison, best_of_each: bool = False) -> Verdict:
        """Answer one question. With `best_of_each`, a setup is ranked by its best recipe, against other setups only."""
        verdict = Verdict(question)
        infos = {name: runs[0] for name, runs in comparison.items()}
        eligible = self._eligible(verdict, infos)
        if question == "quality":
            self._compare_quality(verdict, comparison, eligible)
            return verdict

        sides = [Side(name, comparison[name], question, self.flags) for name in eligible]
        verdict.runs = {side.name: len(side.used) for side in sides}
        verdict.set_aside = {side.name: side.set_aside for side in sides if side.set_aside}
        processes = [side for side in sides if side.info["memory_kind"] == "process"]
        if question == "memory" and processes != sides:  # a CPU process's memory is not ranked with a card's
            sides = [side for side in sides if side not in processes]
            rivals = {side.setup if best_of_each else side.name for side in sides}
            verdict.limit("another kind of memory", _names(processes), blocks=len(rivals) < 2)
        if len({info["setup"] for info in infos.values()}) > 1:
            idle_cards = [name for name, info in infos.items() if not info["is_cpu"] and is_small(info)]
            verdict.limit("small profile", idle_cards, blocks=True)
        usable = [side for side in sides if not side.unusable]
        for side in sides:
            for reason in side.unusable:
                verdict.limit(reason, [side.name], blocks=not (best_of_each and _can_be_spared(side, usable)))
        if verdict.blocked_by:
            return verdict

        top, *rest = sorted(usable, key=lambda side: (side.mostly_misses, -side.measured.mean()))
        if best_of_each:
            tuned_setups = {info["setup"] for info in infos.values() if info["recipe"] == "tuned"}
            rest = self._other_setups(top, rest, tuned_setups)
        self._spare_the_less_tuned(top, rest, usable)
        if top.mostly_misses:
            verdict.limit("missed target", _names(usable), blocks=True)
        self._rank(verdict, top, rest)
        return verdict

    def _eligible(self, verdict: Verdict, infos: dict[str, Row]) -> list[str]:
        """Return those that may win: they pass parity, and their mIoU is not clearly worse than a rival's."""
        barred = {name: info["barred"] for name, info in infos.items()}
        for one, other in itertools.permutations(infos, 2):  # a baseline is a rival only to its successor
            gap = self.gaps.get((one, other))
            if gap and not barred[one] and barred[other] != "parity" and is_worse(gap, self.quality_margin):
                barred[one] = "lower quality"
        for name, reason in barred.items():
            if reason:
                verdict.limit(reason, [name], blocks=all(barred.values()))
        return [name for name in infos if not barred[name]]

    def _other_setups(self, top: Side, rest: list[Side], tuned_setups: set[str]) -> list[Side]:
        """Return the sides of other setups. Tuning might speed an untuned one up, so it loses only like for like."""
        references = [side for side in rest if side.setup == top.setup and side.recipe == "reference"]
        others = [side for side in rest if side.setup != top.setup]
        for side in others:
            is_untuned = top.recipe == "tuned" and side.setup not in tuned_setups
            if is_untuned and not any(self._beats(reference, side) for reference in references):
                side.best_case = np.full_like(side.measured, np.inf)
                side.slowed_by = ["not tuned"]
        return others

    def _spare_the_less_tuned(self, top: Side, rest: list[Side], sides: list[Side]) -> None:
        """A machine that was allowed less tuning might be faster with more. So it loses only on equal terms."""
        leaders = [side for side in sides if _is_same_machine(side, top)]
        for side in rest:
            own = [one for one in sides if _is_same_machine(one, side)]
            has_had_its_chance = any(one.tuning >= top.tuning for one in own)
            if side.recipe != "tuned" or has_had_its_chance:
                continue
            if not any(leader.tuning <= side.tuning and self._beats(leader, side) for leader in leaders):
                side.best_case = np.full_like(side.measured, np.inf)
                side.slowed_by = ["less tuning"]

    def _rank(self, verdict: Verdict, top: Side, rest: list[Side]) -> None:
        """Fill in the outcome, the ratio and the reasons for doubt. `top` is the best as measured."""
        beaten = [side for side in rest if self._beats(top, side)]
        unbeaten = [side for side in rest if side not in beaten]
        outcome, leaders = self._outcome(top, beaten, unbeaten)
        self._note_quality_doubts(verdict, leaders or [top], [top, *rest])
        if leaders and not verdict.blocked_by:
            verdict.outcome = outcome
            verdict.leaders = _names(leaders)
        is_open = not verdict.leaders

        # A winner's ratio is over its best rival's best case, so it is never overstated.
        has_won = bool(beaten) and not is_open
        rivals = [side for side in (beaten if has_won else unbeaten or rest) if not side.always_misses]
        involved = [top, *unbeaten]
        if rivals and not top.mostly_misses:
            rival = max(rivals, key=lambda side: (side.best_case if has_won else side.measured).mean())
            involved.append(rival)
            verdict.first = top.name
            verdict.against = rival.name
            verdict.ratio, verdict.low, verdict.high = top.lead(rival, has_won).exp()

        # The first reason decides the advice, so the side whose slowdown may hide the most comes first.
        for side in sorted(involved, key=lambda side: (side.measured - side.best_case).mean()):
            for reason in side.slowed_by:
                verdict.limit(reason, [side.name], blocks=is_open)
        verdict.limit("missed target", [side.name for side in [top, *rest] if side.often_misses], blocks=is_open)
        if is_open:
            verdict.contenders = _names([top, *unbeaten])
            if not verdict.blocked_by:
                self._blame_noise(verdict, top, unbeaten)

    def _outcome(self, top: Side, beaten: list[Side], unbeaten: list[Side]) -> tuple[Outcome, list[Side]]:
        """Return whether there is a winner or a tie, and who shares it."""
        if top.mostly_misses:
            return "undecided", []
        # Cards of one model share a win over other hardware, without having to beat each other.
        only_twins_left = all(_is_twin(side, top) for side in unbeaten)
        if not unbeaten or (only_twins_left and not all(_is_twin(side, top) for side in beaten)):
            as_good = [twin for twin in unbeaten if top.lead(twin).low <= self._log_margin]
            return "winner", [top, *(twin for twin in as_good if all(self._beats(twin, side) for side in beaten))]
        if all(self._keeps_up(one, other) for one, other in itertools.permutations([top, *unbeaten], 2)):
            return "tie", [top, *unbeaten]
        return "undecided", []

    def _beats(self, one: Side, other: Side) -> bool:
        """Say whether `one` leads the other's best case by more than the margin, at the low end of the interval."""
        if other.always_misses and not one.often_misses:
            return True
        if not other.has_best_case or one.mostly_misses or (one.often_misses and one.misses > other.misses):
            return False
        lead = one.lead(other, over_best_case=True)
        return lead.low > self._log_margin and lead.value - other.best_launch_lead > self._log_margin

    def _keeps_up(self, one: Side, other: Side) -> bool:
        """Say whether `one` is surely within the margin of the other's best case. A tie needs this both ways."""
        if not other.has_best_case or other.often_misses:
            return False
        return one.lead(other, over_best_case=True).low >= -self._log_margin

    def _note_quality_doubts(self, verdict: Verdict, leaders: list[Side], sides: list[Side]) -> None:
        """Note where the leaders' quality is not shown to be as good as their rivals'."""
        for one, other in itertools.product(leaders, sides):
            gap = self.gaps.get((one.name, other.name))
            if one.info["kind"] == "screening":
                verdict.limit("quality not measured", [one.name])
            elif gap and gap.value < -self.quality_margin:
                verdict.limit("quality may be lower", [one.name], blocks=True)
            elif one is not other and not (gap and gap.low > -self.quality_margin):
                verdict.limit("quality not shown equal", [one.name])
        verdict.limit("parity not checked", [one.name for one in leaders if math.isnan(one.info["output_error"])])

    def _blame_noise(self, verdict: Verdict, top: Side, unbeaten: list[Side]) -> None:
        """Note that only noise leaves it undecided, and how many runs would decide it."""
        runs = min(len(side.used) for side in (top, *unbeaten))
        verdict.limit("one run" if runs == 1 else "noise", verdict.contenders, blocks=True)
        needs = [runs_to_decide(top.lead(side), runs, self._log_margin) for side in unbeaten]
        verdict.runs_needed = None if None in needs else max(filter(None, needs))

    def _compare_quality(self, verdict: Verdict, comparison: Comparison, eligible: list[str]) -> None:
        """Fill in whether the test mIoUs of the eligible are shown to lie within the quality margin of each other."""
        scored = {name: [run for run in runs if run["mean_iou"] >= 0] for name, runs in comparison.items()}
        verdict.runs = {name: len(runs) for name, runs in scored.items()}
        verdict.limit("not measured", [name for name in eligible if not scored[name]], blocks=True)
        if verdict.blocked_by:
            return
        means = {}
        for name, runs in scored.items():
            for check in self.flags.pool(runs, "mean_iou").checks:
                verdict.limit(check, [name])
            if runs:
                means[name] = float(np.mean([run["mean_iou"] for run in runs]))

        # The ratio states the widest doubt among the eligible or, if only one is, its lead over the best of the rest.
        top = max(eligible, key=means.__getitem__)
        others = [name for name in (eligible if len(eligible) > 1 else means) if name != top]
        if others:
            other = max(others, key=lambda name: self.gaps[top, name].high if name in eligible else means[name])
            gap = self.gaps[top, other]
            verdict.first = top
            verdict.against = other
            if means[other] > 0:
                verdict.ratio, verdict.low, verdict.high = (1 + end / means[other] for end in gap)

        if all(self.gaps[pair].low > -self.quality_margin for pair in itertools.permutations(eligible, 2)):
            verdict.outcome = "winner" if len(eligible) == 1 else "tie"
            verdict.leaders = eligible
        else:
            seeds = min(len({run["seed"] for run in scored[name]}) for name in eligible)
            verdict.contenders = eligible
            verdict.runs_needed = runs_to_decide(gap, seeds, self.quality_margin)
            verdict.limit("too few seeds" if seeds < LEAST_SEEDS else "noise", eligible, blocks=True)


def is_small(run: Row) -> bool:
    """Say whether a training step is too little work to keep an accelerator busy."""
    return run["train_flops"] * run["step_batch"] < SMALL_STEP_FLOPS


def _tuning_allowed(run: Row) -> set[str]:
    """Return the ways in which a run was free to speed itself up."""
    if run["recipe"] != "tuned":
        return set()
    # By default, a card's screening runs the stock settings.
    only_stock = run["autotune"] == "auto" and run["is_screening"] and not run["is_cpu"]
    allowed = {
        "recipe": True,
        "compile": run["compile"] != "off",
        "autotune": run["autotune"] != "off" and not only_stock,
    }
    return {way for way, is_allowed in allowed.items() if is_allowed}


def _is_same_machine(one: Side, other: Side) -> bool:
    return all(one.info[key] == other.info[key] for key in ("machine_name", "hardware", "device"))


def _names(sides: Iterable[Side]) -> list[str]:
    return [side.name for side in sides]


def _mild_slowdown(asked: Question, runs: Sequence[Row]) -> str:
    """Name the cause of a slowdown that is too mild for a flag, but can decide a close comparison."""
    if asked.slack == "training_slack":
        if any(run["lacks_bare_step"] for run in runs):
            return "no step probe"
        if any(run["is_starved"] for run in runs):
            return "host-bound"
    return "unsteady"


def _can_be_spared(side: Side, usable: list[Side]) -> bool:
    """Say whether a choice can be made without it: a CPU with no price, or a recipe whose tuned one has a figure."""
    if side.unusable == ["no price"]:
        return side.info["is_cpu"] and len({one.setup for one in usable}) > 1
    return any(one.setup == side.setup and one.recipe == "tuned" for one in usable)


def _is_twin(one: Side, other: Side) -> bool:
    """Say whether two are one choice to a buyer: the same model of card, not given as different machines."""
    return all(one.info[key] == other.info[key] for key in ("machine_name", "hardware", "recipe"))
