"""The outer loop: search a round, take its best settings, refine the space, and go on while that gains over 1%."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from segbench_lib.records import LEAST_GAIN, Round, Strategy, Trial
from segbench_lib.tuning import _proposals, _space
from segbench_lib.tuning._model import Model
from segbench_lib.tuning._space import Settings, Space
from segbench_lib.tuning._trials import Bench, Plan, budgeted_s, hours, luckiest

LEAST_LEAD = -math.log(1 - LEAST_GAIN)
SURE = 1.7  # the fewest standard errors by which a gain over the default must pass 1%
# More are asked where the surface may be mere noise: the less skill the model has, the less its costs spread, and the
# smaller the lead. Set on simulated flat surfaces, so that under 5% of searches claim a gain there.
SURE_OF_NOTHING = 6.7
PER_SKILL = 1.5
PER_SPREAD = 2.0
PER_LEAD = 1.5
LEAST_NOISE = 0.2  # stopping slow trials hides seed noise, so a lower estimate is not believed
CLEAR = 1.6  # times the errors asked. A lead that only just passes may be luck, and is worth reruns
POWER = 0.84  # standard errors more, to show it four times in five
RANDOM_TRIALS = 2  # before the model has anything to go on
RERUN_LIMIT = 2.5  # times the cost of the best settings
MOST_RESERVED = 0.25  # of the budget, kept for confirmation while the gain is in doubt


def _errors_asked(model: Model, lead: float) -> float:
    """By how many standard errors a lead over the default must pass 1%."""
    spread = float(np.ptp(model.expected))
    asked = SURE_OF_NOTHING - PER_SKILL * model.skill() - PER_SPREAD * spread - PER_LEAD * lead
    return max(SURE, asked) * max(1, LEAST_NOISE / model.noise)


class Evaluator:
    """One Bayesian search. Every decision follows from finished trials alone, so a rerun retraces it."""

    def __init__(self, bench: Bench, default: Settings, budget_s: float):
        self._bench = bench
        self._tune = bench.tune
        self._default = default
        self._budget_s = budget_s
        self._space = _space.initial_space(bench.tune)
        self._incumbent = default
        self._trials = bench.ledger.matching("bayesian-round*")  # of a search begun in format 1
        self._rounds: list[Round] = []
        self._fitted: Model | None = None

    def run(self) -> Strategy:
        within = self._space
        adopted = len(self._trials)
        stop = ""
        while not stop:
            number = len(self._rounds) + 1
            found = self._search(number, within)
            model = self._refit()
            refined, likely_gain = _proposals.outlook(self._space, model, self._bench.seed(f"outlook-{number}"))
            result = self._judge(model, within)
            stop = self._reason_to_stop(result, len(found), likely_gain)
            if stop and self._tune.rule == "confirmed" and self._confirm(number):
                result = self._judge(self._refit(), within)
            if result.accepted and result.challenger:
                self._incumbent = result.challenger
            elif self._tune.rule == "confirmed" and not self._is_sure(self._model(), self._incumbent):
                self._incumbent = self._default
            result.trials = sum(trial.round == number for trial in self._trials[adopted:])
            result.likely_gain = likely_gain
            result.outcome += f" Stopped: {stop}." if stop else ""
            self._rounds.append(result)
            within = refined
        return Strategy(
            trials=self._trials, device_hours=hours(self._trials), best=self._incumbent, rounds=self._rounds
        )

    def _search(self, number: int, within: Space) -> list[Trial]:
        def choose(slot: int, done: list[Trial]) -> Plan | None:
            history = [*self._trials, *done]
            seed = self._bench.seed(f"propose-{number}-{slot}")
            if number == 1 and slot == 0:
                return Plan(self._default, "confirm")
            if not history:  # other workers are still at the first trials
                return Plan(_space.draw(within, seed))
            model = self._model(done)
            if self._needs_reserve(model, history, len(self._trials) + slot):
                return None
            if len(history) <= RANDOM_TRIALS:
                settings = _space.draw(within, seed)
            else:
                places = _proposals.candidates(self._space, within, model, seed)
                settings = _space.settings_at(self._space, _proposals.most_informative(model, places))
            return Plan(settings, "search", _proposals.stopping_rule(model))

        count = min(self._tune.round_trials, self._tune.trials - len(self._trials))
        found = self._bench.run(f"bayesian-{number}", count, choose, self._budget_s, self._trials, number)
        self._trials += found
        return found

    def _needs_reserve(self, model: Model, history: Sequence[Trial], started: int) -> bool:
        """Whether what is left of the budget must be kept for confirmation."""
        challenger = self._challenger(model, history)
        if self._tune.rule == "plain" or challenger is None:
            return False
        typical_s = statistics.median_low(budgeted_s([trial]) for trial in history if trial.state == "reached")

        def has_room_beside(reruns: int) -> bool:
            reserved_s = min((reruns + 1) * typical_s, MOST_RESERVED * self._budget_s)
            reserved_trials = min(reruns, int(MOST_RESERVED * self._tune.trials))
            return started + reserved_trials < self._tune.trials and budgeted_s(history) + reserved_s < self._budget_s

        if has_room_beside(2 * self._tune.confirm_seeds):
            return False
        return not (has_room_beside(1) and self._is_sure(model, challenger, CLEAR))

    def _reason_to_stop(self, result: Round, trials: int, likely_gain: float) -> str:
        if trials < self._tune.round_trials or len(self._trials) >= self._tune.trials:
            return "the budget leaves no room for another round"
        if result.challenger is None or (result.gain or 0) > LEAST_GAIN and result.accepted:
            return ""
        if self._tune.rule == "plain":
            return "the gain is not over 1%"
        return "no gain over 1% is likely any more" if likely_gain <= LEAST_GAIN else ""

    def _confirm(self, number: int) -> list[Trial]:
        """Rerun the challenger or the default on fresh seeds, for as long as that could change the decision."""

        def choose(slot: int, done: list[Trial]) -> Plan | None:
            history = [*self._trials, *done]
            model = self._model(done, refit=True)
            if (challenger := self._challenger(model, history)) is None:
                return None
            limit = RERUN_LIMIT * math.exp(model.expected.min())

            def hopeless_cost(trial: Trial) -> float | None:
                """Judged by what is seen, since a forecast confirms nothing."""
                return math.exp(model.forecast.log_cost(trial)[0]) if trial.curve[-1][0] >= limit else None

            if slot == 0:  # the model's own favourite gets a trial, since nothing is chosen that was never trained
                favourite = _proposals.candidates(self._space, self._space, model, self._bench.seed("favourite"))[0]
                if model.lead(self._place(challenger), list(favourite))[0] > 0:
                    return Plan(_space.settings_at(self._space, favourite), "search", hopeless_cost)
            lead, error = model.lead(self._place(self._default), self._place(challenger))
            if self._is_sure(model, challenger, CLEAR) or lead - LEAST_LEAD < error / 2:
                return None
            pair = [self._default, challenger]
            _, covariance = model.posterior(np.array([self._place(settings) for settings in pair]))
            return Plan(pair[np.argmax(np.diag(covariance))], "confirm", hopeless_cost)

        count = min(1 + 2 * self._tune.confirm_seeds, self._tune.trials - len(self._trials))
        found = self._bench.run("bayesian-confirm", count, choose, self._budget_s, self._trials, number)
        self._trials += found
        return found

    def _judge(self, model: Model, within: Space) -> Round:
        result = Round(
            space=within, trials=0, challenger=None, gain=None, detectable_gain=None, accepted=False, outcome=""
        )
        result.challenger = self._challenger(model, self._trials)
        if result.challenger is None:
            result.outcome = "No trial has reached the target."
        elif self._tune.rule == "plain":
            before = luckiest([trial for trial in self._trials if trial.settings == self._incumbent])
            after = luckiest(self._trials)
            assert after and after.cost
            result.challenger = after.settings
            result.gain = 1 - after.cost / before.cost if before and before.cost else 1.0
            result.accepted = result.gain > LEAST_GAIN
            result.outcome = "Accepted on one seed, unconfirmed." if result.accepted else "No gain over 1%."
        else:
            lead, _ = model.lead(self._place(self._incumbent), self._place(result.challenger))
            over_default, error = model.lead(self._place(self._default), self._place(result.challenger))
            result.gain = 1 - math.exp(-lead)
            if result.challenger != self._default:
                errors = _errors_asked(model, over_default) + POWER
                result.detectable_gain = 1 - math.exp(-LEAST_LEAD - errors * error)
            result.accepted = result.gain > LEAST_GAIN and self._is_sure(model, result.challenger)
            if result.accepted:
                result.outcome = "Accepted: it gains over 1%, and surely beats the default."
            elif result.gain > LEAST_GAIN:
                result.outcome = "Not accepted: its lead over the default could be luck."
            else:
                result.outcome = "No gain over 1%."
        return result

    def _challenger(self, model: Model, history: Sequence[Trial]) -> Settings | None:
        """Of the settings that have reached the target, those of which the model expects most."""
        expected = model.expected
        hits = [at for at, trial in enumerate(history) if trial.state == "reached"]
        return history[min(hits, key=expected.__getitem__)].settings if hits else None

    def _is_sure(self, model: Model, settings: Settings, margin: float = 1.0) -> bool:
        lead, error = model.lead(self._place(self._default), self._place(settings))
        return lead - LEAST_LEAD > margin * _errors_asked(model, lead) * error

    def _place(self, settings: Settings) -> list[float]:
        return _space.place_of(self._space, settings)

    def _model(self, also: Sequence[Trial] = (), refit: bool = False) -> Model:
        return Model(self._space, [*self._trials, *also], self._bench.target, self._fitted, refit)

    def _refit(self) -> Model:
        """Noise and smoothness are fitted anew once a round."""
        self._fitted = self._model(refit=True)
        return self._fitted
