"""Grid search, random search, and the Bayesian loop with its evaluator."""

import math
import statistics
from collections.abc import Callable, Sequence

from scipy.special import stdtrit

from segbench_lib.records._tuning import Round, Strategy, Trial
from segbench_lib.tuning import _space
from segbench_lib.tuning._space import Settings, Space
from segbench_lib.tuning._trials import Bench, Choice, hours

LEAST_GAIN = 0.01
HOPELESS = 1.5  # times the cost of the best few trials so far
CONFIRM_LIMIT = 3.0  # times that cost; a rerun is cut off there, on both sides alike
# One-sided. A challenger is tested at most twice, so a round claims a gain that is not there in under 8%.
SIGNIFICANCE = 0.04
POWER = 0.8
OVERRUN = 1.25  # of a budget in hours: a search that is paid for is confirmed, unless that would pass this


def grid_search(bench: Bench) -> Strategy:
    points = _space.grid(bench.tune)[: bench.tune.grid_trials]
    return _plain_search(bench, "grid", len(points), points.__getitem__, bench.tune.device_hours)


def random_search(bench: Bench, most_hours: float | None) -> Strategy:
    space = _space.initial_space(bench.tune)
    return _plain_search(
        bench, "random", bench.tune.trials, lambda number: _space.draw(space, bench.seed(f"draw-{number}")), most_hours
    )


def _plain_search(
    bench: Bench, name: str, count: int, point: Callable[[int], Settings], most_hours: float | None
) -> Strategy:
    def choose(number: int, done: list[Trial]) -> Choice:
        return None if hours(done) >= (most_hours or math.inf) else (point(number), math.inf)

    trials = bench.run(name, count, "search", choose)
    best = _space.best_trials(trials)
    return Strategy(trials=trials, device_hours=hours(trials), best=best[0].settings if best else None)


def compare(incumbent: Sequence[Trial], challenger: Sequence[Trial]) -> tuple[float, float, bool]:
    """The gain, the smallest that these seeds would show four times in five, and whether it is surely over 1%."""
    costs = _space.log_costs([*incumbent, *challenger])
    sides = costs[: len(incumbent)], costs[len(incumbent) :]
    freedom = len(costs) - 2
    pooled = sum(statistics.variance(side) * (len(side) - 1) for side in sides) / freedom
    error = math.sqrt(pooled * sum(1 / len(side) for side in sides))
    lead, needed = statistics.fmean(sides[0]) - statistics.fmean(sides[1]), -math.log(1 - LEAST_GAIN)
    bar = needed + stdtrit(freedom, 1 - SIGNIFICANCE) * error
    return 1 - math.exp(-lead), 1 - math.exp(-bar - stdtrit(freedom, POWER) * error), bool(lead > bar)


def _good_cost(trials: Sequence[Trial]) -> float:
    """The mean of the best three, since the best alone is the luckiest."""
    costs = [trial.cost for trial in _space.best_trials(trials)[:3] if trial.state == "reached" and trial.cost]
    return statistics.fmean(costs) if costs else math.inf


class Evaluator:
    """The outer loop: search a round, confirm its winner, refine the space, and go on while that pays."""

    def __init__(
        self,
        bench: Bench,
        default: Settings,
        propose: Callable[[Space, Sequence[Trial], int], Settings] = _space.propose,
    ):
        self._bench, self._tune, self._propose = bench, bench.tune, propose
        self._incumbent, self._incumbent_runs = default, list[Trial]()
        self._trials: list[Trial] = []
        self._rounds: list[Round] = []

    def run(self) -> Strategy:
        space = _space.initial_space(self._tune)
        while found := self._search(space):
            self._rounds.append(self._judge(space, found))
            if not self._rounds[-1].accepted:
                break
            space = _space.refine(space, self._searched)
        else:
            if self._rounds:
                self._rounds[-1].outcome += " Stopped: the budget leaves no room for another round."
            else:
                outcome = "Stopped: the budget leaves no room for a round and its confirmation."
                self._rounds.append(
                    Round(
                        space=space,
                        trials=0,
                        challenger=None,
                        gain=None,
                        detectable_gain=None,
                        accepted=False,
                        outcome=outcome,
                    )
                )
        return Strategy(
            trials=self._trials, device_hours=hours(self._trials), best=self._incumbent, rounds=self._rounds
        )

    @property
    def _searched(self) -> list[Trial]:
        return [trial for trial in self._trials if trial.purpose == "search"]

    @property
    def _reruns_needed(self) -> int:
        """To judge a round: the challenger's, and the first time also the incumbent's."""
        each = 1 if self._tune.rule == "plain" else self._tune.confirm_seeds
        return (self._tune.rule == "confirmed") * each + (not self._incumbent_runs) * each

    def _affords(self, more: int, also: Sequence[Trial] = (), slack: float = 1.0) -> bool:
        spent = [*self._trials, *also]
        typical = hours(spent) / len(spent) if spent else 0.0
        within_hours = hours(spent) + more * typical <= slack * (self._tune.device_hours or math.inf)
        return within_hours and len(spent) + more <= self._tune.trials

    def _search(self, space: Space) -> list[Trial]:
        number, earlier = len(self._rounds) + 1, self._searched
        reserved = self._reruns_needed

        def choose(slot: int, done: list[Trial]) -> Choice:
            # The first trials are the slowest and say little about the rest, so they never end a search.
            is_early = hours([*self._trials, *done]) < (self._tune.device_hours or 0) / 2
            if not (is_early or self._affords(1 + reserved, done)):
                return None
            history = [*earlier, *done]
            return self._propose(space, history, self._bench.seed(f"propose-{number}-{slot}")), HOPELESS * _good_cost(
                history
            )

        count = min(self._tune.round_trials, self._tune.trials - len(self._trials) - reserved)
        found = self._bench.run(f"bayesian-round{number}", count, "search", choose, round_number=number)
        self._trials += found
        return found

    def _judge(self, space: Space, found: list[Trial]) -> Round:
        result = Round(
            space=space, trials=len(found), challenger=None, gain=None, detectable_gain=None, accepted=False, outcome=""
        )
        reached = [trial for trial in _space.best_trials(found) if trial.state == "reached"]
        if not reached:
            result.outcome = "Stopped: no trial of this round reached the target in time."
            return result
        if not self._affords(self._reruns_needed, slack=OVERRUN):
            result.outcome = "Stopped: the budget leaves no room to confirm this round."
            return result
        result.challenger = reached[0].settings
        if self._tune.rule == "plain":
            self._incumbent_runs = self._incumbent_runs or self._rerun("incumbent", self._incumbent, 1)
            runs = reached[:1]
            before, after = _space.log_costs([*self._incumbent_runs, *runs])
            result.gain = 1 - math.exp(after - before)
            result.accepted = result.gain > LEAST_GAIN
            result.outcome = (
                "Accepted on one seed, unconfirmed." if result.accepted else "Stopped: the gain is not over 1%."
            )
        else:
            result.challenger = _space.most_promising(space, reached, self._searched)
            runs = self._confirm(result, result.challenger)
        if result.accepted:
            self._incumbent, self._incumbent_runs = result.challenger, runs
        return result

    def _confirm(self, result: Round, challenger: Settings) -> list[Trial]:
        """The trial that won the round won partly by luck, so it is left out, and fresh seeds decide."""
        each, runs = self._tune.confirm_seeds, list[Trial]()
        for look in (1, 2):
            runs += self._rerun(f"challenger{look}", challenger, each)
            if len(self._incumbent_runs) < len(runs):
                self._incumbent_runs += self._rerun(f"incumbent{look}", self._incumbent, each)
            result.gain, result.detectable_gain, result.accepted = compare(self._incumbent_runs, runs)
            # A second set of seeds is worth its cost only for a gain that it might confirm.
            if (
                result.accepted
                or result.gain < max(LEAST_GAIN, result.detectable_gain / 4)
                or not self._affords(2 * each)
            ):
                break
        verdict = "Confirmed" if result.accepted else "Stopped: no gain over 1% was confirmed"
        result.outcome = f"{verdict} on {len(runs)} fresh seeds."
        return runs

    def _rerun(self, role: str, settings: Settings, count: int) -> list[Trial]:
        number = len(self._rounds) + 1
        phase = f"bayesian-round{number}-{role}"
        seeds = [self._bench.seed(f"{phase}-{at}") for at in range(count)]
        runs = self._bench.repeat(phase, settings, seeds, "confirm", number, CONFIRM_LIMIT * _good_cost(self._searched))
        self._trials += runs
        return runs
