"""A view of a tuning study as Optuna studies, for optuna-dashboard.

Optuna's best trial is the cheapest feasible one. So what was not chosen is marked infeasible, and the best trial is
the report's choice and not the luckiest seed.
"""

import math
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages import BaseStorage, InMemoryStorage
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import FrozenTrial, TrialState

from segbench_lib.files import write_bytes
from segbench_lib.records.trials import can_win, disturbed, misses, typical_cost
from segbench_lib.records.tuning import Range, Setting, StudyHead, Trial, TuningRecord

# Optuna has no state for a trial that ran to its end and missed. The attribute `outcome` tells the two apart.
_STATES = {
    "reached": TrialState.COMPLETE,
    "missed": TrialState.PRUNED,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}

optuna.logging.set_verbosity(optuna.logging.WARNING)


class ChoiceFirstStorage(InMemoryStorage):
    """A storage whose best trial is the chosen one. Optuna's own ignore feasibility when the dashboard asks."""

    def get_best_trial(self, study_id: int) -> FrozenTrial:
        trials = self.get_all_trials(study_id)  # the default may be kept though its own trial missed
        return min(trials, key=lambda trial: (trial.constraints["not chosen"], trial.value or math.inf))


def write_journal(path: Path, record: TuningRecord) -> None:
    """Save a finished search in Optuna's journal format."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder) / path.name
        add_record(JournalStorage(JournalFileBackend(str(draft))), record.key[:8], record)
        write_bytes(path, draft.read_bytes())


def add_record(storage: BaseStorage, label: str, record: TuningRecord) -> None:
    """Add a study for each strategy, and one of their choices on fresh seeds, whose best trial is the winner."""
    head = StudyHead(objective=record.objective, space=record.space, default=record.default)
    for name, strategy in record.strategies.items():
        add_trials(storage, f"{name} {label}", head, strategy.trials, strategy.best)
    study = _study(storage, f"winners {label}", head)
    for name, trials in record.judged.items():
        attributes = {"strategy": name, "seeds": len(trials), "missed": misses(trials)}
        attributes["disturbed"] = disturbed(trials)
        cost = typical_cost(trials, record.objective)
        state = "failed" if cost is None else "reached" if can_win(trials) else "missed"
        study.add_trial(_frozen(head, trials, state, cost, attributes, name == record.winner))


def add_trials(
    storage: BaseStorage, name: str, head: StudyHead, trials: Sequence[Trial], chosen: Mapping[str, Setting] | None
) -> None:
    """Add trials to a study. Only those with the `chosen` settings, if there are any yet, can be its best."""
    study = _study(storage, name, head)
    for trial in trials:
        attributes = {"outcome": trial.state} | trial.model_dump(
            include={"purpose", "round", "seed", "epochs", "best_miou", "device", "detail", "signs"}, exclude_none=True
        )
        is_chosen = chosen is None or trial.settings == chosen
        study.add_trial(_frozen(head, [trial], trial.state, trial.cost, attributes, is_chosen))


def _study(storage: BaseStorage, name: str, head: StudyHead) -> optuna.Study:
    """Open a study, creating it if need be."""
    sampler = optuna.samplers.RandomSampler()  # never asked, and the quickest to build
    study = optuna.create_study(storage=storage, study_name=name, sampler=sampler, load_if_exists=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        study.set_metric_names([f"{head.objective.capitalize()} to target"])
    return study


def _frozen(
    head: StudyHead,
    trials: Sequence[Trial],
    state: str,
    cost: float | None,
    attributes: dict[str, Any],
    is_chosen: bool,
) -> FrozenTrial:
    """Return one trial of Optuna's for some of ours that share their settings."""
    settings = trials[0].settings
    frozen = optuna.trial.create_trial(
        params={name: settings[name] for name in head.space},
        distributions={
            name: _distribution(span, [head.default[name], settings[name]]) for name, span in head.space.items()
        },
        state=_STATES[state],
        value=cost if state == "reached" else None,
        user_attrs=attributes,
        constraints={"not chosen": float(not is_chosen)},
    )
    # Optuna keeps local times, with no zone.
    started = datetime.fromisoformat(trials[0].started_at) if trials[0].started_at else datetime.now()
    frozen.datetime_start = started.astimezone().replace(tzinfo=None)
    frozen.datetime_complete = frozen.datetime_start + timedelta(seconds=sum(trial.device_s for trial in trials))
    return frozen


def _distribution(span: Range, values: Sequence[Setting]) -> BaseDistribution:
    """Return the range, widened to hold these values, since the default may lie outside it."""
    known = [value for value in (span.low, span.high, *(span.choices or ()), *values) if value is not None]
    if isinstance(known[0], str):
        return CategoricalDistribution(list(dict.fromkeys(known)))
    numbers = [float(value) for value in known]
    return FloatDistribution(min(numbers), max(numbers), log=span.log and min(numbers) > 0)
