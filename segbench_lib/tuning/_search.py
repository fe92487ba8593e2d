"""One tuning study, in the steps that the tuning notebook shows, ending in tuning.json and tuned.yaml."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol

import yaml

from segbench_lib.errors import InputError, RunError, suggest
from segbench_lib.files import digest, locked, read_json, write_bytes, write_json
from segbench_lib.params import Params, check_tuning, trial_epochs, withhold_environments
from segbench_lib.records import (
    STRATEGIES,
    TARGET_RULE,
    DataInfo,
    Environment,
    Evaluation,
    Setting,
    Strategy,
    StudyHead,
    Trial,
    TuningRecord,
    derived_target,
    pick_winner,
    read_if_sound,
    set_aside,
    tuning_key,
    utc_now,
    validate_record,
    write_record,
)
from segbench_lib.tuning import _sensitivity, _space
from segbench_lib.tuning._evaluator import Evaluator
from segbench_lib.tuning._ledger import Ledger
from segbench_lib.tuning._space import Settings
from segbench_lib.tuning._trials import Bench, Plan, budgeted_s, hours, luckiest
from segbench_lib.tuning.journal import write_journal
from segbench_lib.units import number


class Trainer(Protocol):
    """It may also have an `environment`, by which the report prices its time, and its last trial's `signs`."""

    device: str
    data: DataInfo

    def __call__(self, settings: Mapping[str, Setting], seed: int) -> Iterable[Evaluation]: ...


class Search:
    """The study lives in files, not in this object. So any step may be interrupted, run again, or run by several
    processes at once, which then share the trials."""

    def __init__(self, objective: Trainer, params: Params):
        check_tuning(params)
        self._params = params
        self._data = objective.data
        self._key = tuning_key(params, objective.data.fingerprint)
        self._folder = params.results_folder / "tuning" / self._key
        self._record_path = params.results_folder / "tuning.json"
        self._space = _space.initial_space(params.tune)
        self._default = {name: getattr(params, name) for name in self._space}
        ledger = Ledger(self._folder, _announce)
        self._bench = Bench(
            objective, ledger, params.tune, trial_epochs(params), device=objective.device, retimes=params.retimes
        )
        head = StudyHead(objective=params.tune.objective, space=self._space, default=self._default)
        write_json(self._folder / "study.json", head.model_dump(mode="json"))
        if environment := getattr(objective, "environment", None):
            content = environment.model_dump(mode="json") | {"machine": params.machine}
            self._bench.environment = digest(content)
            write_json(self._folder / "environments" / f"{self._bench.environment}.json", content)

    def set_target(self) -> float:
        """The profile's target_miou, or else one that follows from training the default settings in full."""
        if math.isinf(self._bench.target):
            self._bench.target = self._params.target_miou or self._derived_target()
        return self._bench.target

    def run(self, strategy: str) -> Strategy | None:
        """Run `grid`, `bayesian` or `random`. None if the profile leaves it out."""
        if strategy not in STRATEGIES:
            raise InputError(f"There is no strategy '{strategy}'. {suggest(strategy, STRATEGIES)}")
        if strategy not in self._params.tune.strategies:
            return None
        if (finished := self._finished()) and strategy in finished.strategies:
            return finished.strategies[strategy].model_copy(update={"judged": []})
        self.set_target()
        tune = self._params.tune
        budget_s = 3600 * (tune.device_hours or math.inf)
        if strategy == "grid":
            points = _space.grid(tune)[: tune.grid_trials]
            return self._train_in_full("grid", len(points), points.__getitem__, budget_s)
        if strategy == "bayesian":
            return Evaluator(self._bench, self._default, budget_s).run()
        # The control gets no more device time than the search that it controls.
        if rival := self.run("bayesian"):
            budget_s = budgeted_s(rival.trials)
        return self._train_in_full("random", tune.trials, self._random_point, budget_s)

    def finish(self) -> TuningRecord:
        """Complete each strategy that was begun, judge their choices on the same fresh seeds, and write the files."""
        record = self._finished()
        begun = [name for name in STRATEGIES if name in self._params.tune.strategies and self._has_begun(name, record)]
        if record is None or list(record.strategies) != begun:
            record = self._conclude({name: found for name in begun if (found := self.run(name))})
        if left_out := [name for name in self._params.tune.strategies if name not in begun]:
            print(f"Not run, and so not in the record: {', '.join(left_out)}.")
        return self._write(record)

    def _train_in_full(self, name: str, count: int, point: Callable[[int], Settings], budget_s: float) -> Strategy:
        trials = self._bench.run(name, count, lambda number, _: Plan(point(number)), budget_s)
        best = luckiest(trials)
        return Strategy(trials=trials, device_hours=hours(trials), best=best.settings if best else None)

    def _random_point(self, number: int) -> Settings:
        return _space.draw(self._space, self._bench.seed(f"draw-{number}"))

    def _has_begun(self, strategy: str, record: TuningRecord | None) -> bool:
        return self._bench.ledger.has_begun(strategy) or record is not None and strategy in record.strategies

    def _finished(self) -> TuningRecord | None:
        """This study's record, if it has one. What that holds stands, even if an earlier release searched."""
        record = read_if_sound(self._record_path, TuningRecord)
        return record if record and record.key == self._key else None

    def _baseline(self) -> list[Trial]:
        if self._params.target_miou:
            return []
        bench = dataclasses.replace(self._bench, target=math.inf)
        seeds = [bench.seed(f"baseline-{at}") for at in range(self._params.tune.confirm_seeds)]
        return bench.repeat("baseline", self._default | {"epochs": self._params.epochs}, seeds, "baseline")

    def _derived_target(self) -> float:
        if finished := self._finished():
            return finished.target_miou
        baseline = self._baseline()
        if mious := [trial.best_miou for trial in baseline if trial.best_miou and trial.state != "failed"]:
            return derived_target(mious)
        raise RunError(f"The default settings fail ({baseline[0].detail}), so they give no target. Set target_miou.")

    def _judge(self, settings: Settings) -> list[Trial]:
        seeds = [self._bench.seed(f"judge-{at}") for at in range(self._params.tune.judge_seeds)]
        return self._bench.repeat(f"judge-{digest(settings)}", settings, seeds, "judge")

    def _conclude(self, strategies: dict[str, Strategy]) -> TuningRecord:
        params = self._params
        target = self.set_target()
        default_judged = self._judge(self._default)
        for strategy in strategies.values():
            strategy.judged = self._judge(strategy.best) if strategy.best else []
        trials = [trial for strategy in strategies.values() for trial in strategy.trials]
        searched = _sensitivity.searched(self._space, trials)
        record = TuningRecord(
            key=self._key,
            finished_at=utc_now(),
            data_name=self._data.name,
            data_origin=self._data.origin,
            data_fingerprint=self._data.fingerprint,
            model=params.model,
            recipe=params.tune.recipe,
            objective=params.tune.objective,
            rule=params.tune.rule,
            target_miou=target,
            target_rule="as the profile sets it" if params.target_miou else f"{TARGET_RULE} of the default settings",
            max_epochs=self._bench.max_epochs,
            space=self._space,
            default=self._default,
            baseline=self._baseline(),
            default_judged=default_judged,
            strategies=strategies,
            winner="default",
            importances=_sensitivity.importances(self._space, searched),
            interactions=_sensitivity.interactions(self._space, searched),
        )
        record.winner = pick_winner(record.judged, record.objective)
        for key in sorted({trial.environment for trial in record.trials if trial.environment}):
            path = self._folder / "environments" / f"{key}.json"
            record.environments[key] = validate_record(path, read_json(path), Environment)
        return record

    def _write(self, record: TuningRecord) -> TuningRecord:
        """The record goes last, so that whatever an interrupt leaves undone is done by the next call."""
        profile_path = self._record_path.with_name("tuned.yaml")
        profile, note = self._tuned_profile(record)
        with locked(self._folder / "locks" / "record", 60, f"Another worker is still writing {self._record_path}."):
            earlier = self._finished()
            if earlier and list(earlier.strategies) == list(record.strategies):
                record = earlier
            else:
                if self._record_path.exists() or profile_path.exists():
                    set_aside(self._record_path, profile_path)
                write_journal(self._folder.parent / "journal.log", record)
            if not profile_path.exists():
                write_bytes(profile_path, (f"# {note}\n{profile}" if note else profile).encode())
                if note:
                    print(f"In tuned.yaml: {note}")
            if record is not earlier:
                write_record(self._record_path, record)
        print(f"The study is in {self._record_path}, and the winning settings in {profile_path}.")
        return record

    def _tuned_profile(self, record: TuningRecord) -> tuple[str, str]:
        """The text of tuned.yaml, and a note of what else had to change for the winner."""
        params = self._params
        best = record.judged[record.winner][0].settings
        batch_size = int(best.get("batch_size", params.batch_size))
        most_cards = batch_size // params.accumulate
        cards = [count for count in params.cards if batch_size % count == 0 and count <= most_cards] or [1]
        note = ""
        if left_out := [str(count) for count in params.cards if count not in cards]:
            batch = f"{batch_size}, in {params.accumulate} parts," if params.accumulate > 1 else batch_size
            note = f"A batch of {batch} cannot be shared by {' or '.join(left_out)} cards, so cards is {cards}."
        tuned = params.changed(
            **best,
            name=f"{params.name[:94]}-tuned",
            epochs=record.max_epochs,
            target_miou=record.target_miou,
            cards=cards,
        )
        tuned = withhold_environments(tuned, "profile")
        text = yaml.safe_dump(tuned.model_dump(mode="json", exclude={"workdir"}), allow_unicode=True, sort_keys=False)
        return text, note


def _announce(slot: str, trial: Trial) -> None:
    shown = ", ".join(f"{name} {value}" for name, value in trial.settings.items())
    outcome = "trained" if trial.purpose == "baseline" else f"{trial.state} after {number(trial.epochs)} epochs"
    detail = trial.detail or f"mIoU {trial.best_miou:.3f}"
    lost = f", {number(trial.lost_s, 2)} of them on earlier attempts" if trial.lost_s else ""
    disturbed = f", disturbed ({', '.join(trial.signs)})" if trial.signs else ""
    print(f"{slot}: {shown}: {outcome}, {detail}, {number(trial.device_s, 2)} s{lost}{disturbed}", flush=True)
