"""One tuning study, in the steps that the tuning notebook shows, ending in tuning.json and tuned.yaml."""

import math
import statistics
from collections.abc import Iterable, Mapping
from typing import Protocol

import yaml

from segbench_lib._errors import InputError, RunError, suggest
from segbench_lib._files import digest, locked, write_bytes
from segbench_lib._units import number
from segbench_lib.params import Params
from segbench_lib.records import _folder
from segbench_lib.records._keys import tuning_key
from segbench_lib.records._result import DataInfo
from segbench_lib.records._tuning import TARGET_RULE, Evaluation, Setting, Strategy, Trial, TuningRecord, derived_target
from segbench_lib.tuning import _sensitivity, _space, _strategies
from segbench_lib.tuning._journal import add_to_journal
from segbench_lib.tuning._ledger import Ledger
from segbench_lib.tuning._trials import Bench

STRATEGIES = ("grid", "bayesian", "random")


class Trainer(Protocol):
    device: str
    data: DataInfo

    def __call__(self, settings: Mapping[str, Setting], seed: int) -> Iterable[Evaluation]: ...


class Search:
    """Several processes may run the same steps at once; they then share the trials."""

    def __init__(self, objective: Trainer, params: Params):
        self._params, self._data, tune = params, objective.data, params.tune
        self._key = tuning_key(params, objective.data.fingerprint)
        self._folder = params.results_folder / "tuning" / self._key
        self._space = _space.initial_space(tune)
        self._default = {name: getattr(params, name) for name in self._space}
        # The default settings reach the target near their last epoch, so trials get a third more.
        max_epochs = tune.max_epochs or math.ceil(params.epochs * 4 / 3)
        self._bench = Bench(
            objective, Ledger(self._folder), tune, max_epochs, device=objective.device, on_trial=self._note
        )
        self._baseline: list[Trial] = []
        self._strategies: dict[str, Strategy] = {}

    def set_target(self) -> float:
        """The profile's target_miou, or else one that follows from training the default settings in full."""
        bench, params = self._bench, self._params
        if params.target_miou:
            bench.target = params.target_miou
        elif math.isinf(bench.target):
            seeds = [bench.seed(f"baseline-{at}") for at in range(params.tune.confirm_seeds)]
            self._baseline = bench.repeat("baseline", self._default | {"epochs": params.epochs}, seeds, "baseline")
            if not (
                mious := [trial.best_miou for trial in self._baseline if trial.best_miou and trial.state != "failed"]
            ):
                raise RunError(
                    f"The default settings fail ({self._baseline[0].detail}), so they give no target. Set target_miou."
                )
            bench.target = derived_target(mious)
        return bench.target

    def run(self, strategy: str) -> Strategy | None:
        """Run `grid`, `bayesian` or `random`. None if the profile leaves it out."""
        if strategy not in STRATEGIES:
            raise InputError(f"There is no strategy '{strategy}'. {suggest(strategy, STRATEGIES)}")
        if strategy not in self._params.tune.strategies:
            return None
        self.set_target()
        if strategy == "grid":
            found = _strategies.grid_search(self._bench)
        elif strategy == "bayesian":
            found = _strategies.Evaluator(self._bench, self._default).run()
        else:  # the control gets no more device time than the search that it controls
            rival = self.run("bayesian")
            found = _strategies.random_search(
                self._bench, (rival and rival.device_hours) or self._params.tune.device_hours
            )
        self._strategies[strategy] = found
        return found

    def finish(self) -> TuningRecord:
        """Judge every winner on the same fresh seeds, then write the record and the winning parameter file."""
        params, target = self._params, self.set_target()
        judged = {"default": self._judge(self._default)}
        for name, strategy in self._strategies.items():
            if strategy.best:
                judged[name] = strategy.judged = self._judge(strategy.best)
        winner = min(judged, key=lambda name: statistics.fmean(trial.cost or math.inf for trial in judged[name]))
        searched = [trial for found in self._strategies.values() for trial in found.trials if trial.purpose == "search"]
        record = TuningRecord(
            key=self._key,
            finished_at=_folder.now(),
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
            baseline=self._baseline,
            default_judged=judged["default"],
            strategies={
                name: self._strategies[name] for name in ("grid", "random", "bayesian") if name in self._strategies
            },
            winner=winner,
            importances=_sensitivity.importances(self._space, searched),
            interactions=_sensitivity.interactions(self._space, searched),
        )
        self._write(record, judged[winner][0].settings)
        return record

    def _judge(self, settings: dict[str, Setting]) -> list[Trial]:
        seeds = [self._bench.seed(f"judge-{at}") for at in range(self._params.tune.judge_seeds)]
        return self._bench.repeat(f"judge-{digest(settings)}", settings, seeds, "judge")

    def _write(self, record: TuningRecord, best: dict[str, Setting]) -> None:
        params = self._params
        path, profile = params.results_folder / "tuning.json", params.results_folder / "tuned.yaml"
        with locked(self._folder / "locks" / "record", 60, f"Another worker is still writing {path}."):
            if path.exists():
                earlier = _folder.read(path, TuningRecord)
                if earlier.model_copy(update={"finished_at": record.finished_at}) == record:
                    return
                _folder.set_aside(path, profile)
            tuned = params.changed(
                **best, name=f"{params.name}-tuned", epochs=record.max_epochs, target_miou=record.target_miou
            )
            values = tuned.model_dump(mode="json", exclude={"workdir"})
            write_bytes(profile, yaml.safe_dump(values, allow_unicode=True, sort_keys=False).encode())
            _folder.write(path, record)

    def _note(self, slot: str, trial: Trial) -> None:
        shown = ", ".join(f"{name} {value}" for name, value in trial.settings.items())
        outcome = f"{trial.state} after {number(trial.epochs)} epochs" if trial.purpose != "baseline" else "trained"
        detail = trial.detail or f"mIoU {trial.best_miou:.3f}"
        print(f"{slot}: {shown}: {outcome}, {detail}, {number(trial.device_s, 2)} s", flush=True)
        if trial.purpose == "search":
            study_name = f"{slot.partition('-')[0]} {self._key[:8]}"
            add_to_journal(self._params.results_folder / "tuning" / "journal.log", study_name, self._space, trial)
