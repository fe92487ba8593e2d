"""A copy of the trials in Optuna's journal format, for optuna-dashboard. The ledger stays the truth."""

from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage

from segbench_lib.records._tuning import Trial
from segbench_lib.tuning._space import Space


def add_to_journal(path: Path, study_name: str, space: Space, trial: Trial) -> None:
    shapes: dict[str, BaseDistribution] = {}
    for name, span in space.items():
        value = trial.settings[name]
        if isinstance(value, str):
            shapes[name] = CategoricalDistribution(span.choices or [value])
        else:  # a round may have widened the range
            numbers = [
                float(number) for number in (value, span.low, span.high, *(span.choices or ())) if number is not None
            ]
            shapes[name] = FloatDistribution(min(numbers), max(numbers), log=span.log)
    states = optuna.trial.TrialState
    frozen = optuna.trial.create_trial(
        params=dict(trial.settings),
        distributions=shapes,
        value=trial.cost,
        state={"failed": states.FAIL, "pruned": states.PRUNED}.get(trial.state, states.COMPLETE),
        user_attrs=trial.model_dump(exclude={"settings", "cost"}),
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    storage = JournalStorage(JournalFileBackend(str(path)))
    optuna.create_study(storage=storage, study_name=study_name, load_if_exists=True).add_trial(frozen)
