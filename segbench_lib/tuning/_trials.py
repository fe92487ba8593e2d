"""Running trials: to the target, to the last epoch, until they are hopeless, or until the budget ends."""

import math
import statistics
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import NamedTuple

from segbench_lib.params import Tune
from segbench_lib.records import Evaluation, Purpose, Setting, Trial, TrialFailed
from segbench_lib.tuning._ledger import Ledger, Meter

Train = Callable[[Mapping[str, Setting], int], Iterable[Evaluation]]
Affords = Callable[[float, float], bool]  # told the time spent and that of the last stretch
MOST_PENALTY = 4.0
OUT_OF_TIME = "the budget ran out"
STEP_MARGIN = 1.5  # the stretch to the next validation may take this much longer than the last


class Plan(NamedTuple):
    """What to run in a slot."""

    settings: dict[str, Setting]
    purpose: Purpose = "search"
    hopeless_cost: Callable[[Trial], float | None] = lambda trial: None  # what it would cost, once that is too much
    seed: int | None = None


@dataclass
class Bench:
    """What every strategy runs its trials on."""

    train: Train
    ledger: Ledger
    tune: Tune
    max_epochs: int
    target: float = math.inf
    device: str = ""
    environment: str | None = None
    retimes: int = 0

    def run(
        self,
        phase: str,
        count: int,
        choose: Callable[[int, list[Trial]], Plan | None],
        budget_s: float = math.inf,
        earlier: Sequence[Trial] = (),
        round_number: int = 0,
    ) -> list[Trial]:
        """Up to `count` trials, which share `budget_s` with the `earlier` ones.

        `choose` sees a slot's number and the phase's finished trials.
        """
        slots = [f"{phase}-{number}" for number in range(count)]

        def work(number: int, meter: Meter) -> Trial | None:
            done = self.ledger.finished(slots)
            left_s = budget_s - budgeted_s([*earlier, *done]) if math.isfinite(budget_s) else math.inf
            is_alone = True

            def affords(spent_s: float, step_s: float) -> bool:
                nonlocal left_s, is_alone
                others_s = meter(spent_s)
                is_alone = is_alone and not others_s
                if not is_alone and math.isfinite(budget_s):  # another worker's trial may have ended
                    left_s = budget_s - budgeted_s([*earlier, *self.ledger.finished(slots)])
                return spent_s + sum(others_s) + (1 + len(others_s)) * STEP_MARGIN * step_s <= left_s

            if not affords(0, typical_step_s([*earlier, *done][-9:])) or (plan := choose(number, done)) is None:
                return None
            trial = self._quiet_trial(plan, plan.seed or self.seed(slots[number]), affords)
            trial.round = round_number
            return trial

        return self.ledger.complete(slots, work)

    def repeat(self, phase: str, settings: dict[str, Setting], seeds: Sequence[int], purpose: Purpose) -> list[Trial]:
        return self.run(phase, len(seeds), lambda number, _: Plan(settings, purpose, seed=seeds[number]))

    def seed(self, name: str) -> int:
        """A seed of its own for each name, so that no two phases share one, nor any with a profile's `seeds`."""
        return 10**6 + zlib.crc32(f"{self.tune.seed}:{name}".encode()) // 4

    def _quiet_trial(self, plan: Plan, seed: int, affords: Affords) -> Trial:
        """The verdict rests on the times of the fresh seeds, so those are trained again if other work slowed them."""
        lost_s = 0.0
        for _ in range(1 + self.retimes if plan.purpose == "judge" else 1):
            trial = self._trial(plan, seed, affords, lost_s)
            trial.signs = getattr(self.train, "signs", None)
            trial.lost_s = lost_s
            trial.device_s += lost_s
            if not trial.signs:
                return trial
            lost_s = trial.device_s
        if plan.purpose == "judge":
            self.retimes = 0  # the machine stays busy, so more tries would only multiply the cost
        return trial

    def _trial(self, plan: Plan, seed: int, affords: Affords, lost_s: float) -> Trial:
        trial = Trial(
            settings=plan.settings,
            seed=seed,
            purpose=plan.purpose,
            state="missed",
            cost=None,
            epochs=0,
            best_miou=0,
            device_s=0,
            device=self.device,
            environment=self.environment,
            started_at=datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
        )
        epochs = float(plan.settings.get("epochs", self.max_epochs))
        best = 0.0
        cost = 0.0
        try:
            for evaluation in self.train({"epochs": self.max_epochs, **plan.settings}, seed):
                before = cost
                cost = getattr(evaluation, self.tune.objective)
                step_s = evaluation.device_s - trial.device_s
                trial.curve.append((cost, round(evaluation.miou, 5)))
                trial.epochs = evaluation.epochs
                trial.device_s = evaluation.device_s
                trial.best_miou = max(best, evaluation.miou)
                if evaluation.miou >= self.target:
                    # Between two validations the crossing is interpolated, so that trials do not tie.
                    trial.state = "reached"
                    trial.cost = before + (cost - before) * (self.target - best) / (evaluation.miou - best)
                    return trial
                best = trial.best_miou
                if trial.epochs >= epochs:
                    break
                if not affords(lost_s + trial.device_s, step_s):
                    trial.state = "pruned"
                    trial.detail = OUT_OF_TIME
                    return trial
                if hopeless_cost := plan.hopeless_cost(trial):
                    trial.state = "pruned"
                    trial.cost = hopeless_cost
                    return trial
        except TrialFailed as error:
            trial.state = "failed"
            trial.detail = error.detail
            trial.device_s = error.device_s
            return trial
        if math.isfinite(self.target):
            # The further it stayed from the target, the more it costs, so that misses can be ranked.
            trial.cost = cost * min(MOST_PENALTY, (self.target / max(best, 1e-9)) ** 2)
        return trial


def hours(trials: Iterable[Trial]) -> float:
    return sum(trial.device_s for trial in trials) / 3600


def budgeted_s(trials: Iterable[Trial]) -> float:
    """Interrupted attempts are charged, but not to a budget, so that an interrupt cannot change a search."""
    return sum(trial.device_s - trial.lost_s for trial in trials)


def typical_step_s(trials: Sequence[Trial]) -> float:
    """From one validation to the next. The median, since a first trial also compiles."""
    return statistics.median_low([budgeted_s([trial]) / max(1, len(trial.curve)) for trial in trials] or [0.0])


def luckiest(trials: Sequence[Trial]) -> Trial | None:
    """The cheapest hit, or else the nearest miss."""
    ranked = [trial for trial in trials if trial.cost]
    return min(ranked, key=lambda trial: (trial.state != "reached", trial.cost), default=None)
