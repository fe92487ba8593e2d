"""The runs that a profile asks for, and which of their records already stand."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from segbench_lib._errors import InputError, NewerFormat
from segbench_lib._files import write_bytes
from segbench_lib._units import plural
from segbench_lib.data import Dataset
from segbench_lib.params import Params
from segbench_lib.pipeline._devices import Findings
from segbench_lib.records import _folder
from segbench_lib.records._keys import run_key
from segbench_lib.records._result import Failure, Result


@dataclass(frozen=True)
class Planned:
    device: str
    recipe: str
    seed: int
    cards: int
    model: str | None  # where the profile compares several

    @property
    def name(self) -> str:
        return _folder.run_name(self.device, self.recipe, self.seed, self.cards, self.model)


def plan(params: Params, devices: Findings) -> list[Planned]:
    """Seed by seed, so that a machine's drift falls on all devices alike."""
    return [
        Planned(device, recipe, seed, cards, model if params.compare_models else None)
        for seed in params.seeds
        for model in params.models
        for device in devices
        for cards in params.cards
        for recipe in params.recipes
    ]


def describe(params: Params, devices: Findings) -> str:
    named = [f"{name} ({found['hardware']})" if found.get("hardware") else name for name, found in devices.items()]
    size = f"width {params.width}" if params.width else "published size"
    lines = [
        f"Plan for profile '{params.name}': {plural(len(plan(params, devices)), 'run')}",
        f"  devices  {', '.join(named)}"
        + (f"; cards {', '.join(map(str, params.cards))}" if params.cards != [1] else ""),
        f"  recipes  {', '.join(params.recipes)}; seeds {', '.join(map(str, params.seeds))}",
        f"  data     {params.data or 'generated street scenes'}",
        (
            f"  model    {', '.join(params.models)}{f', {size}' * (':' not in params.model)};"
            f" {plural(params.epochs, 'epoch')} at batch {params.batch_size}"
        ),
    ]
    return "\n".join(lines)


def save_settings(params: Params, command: str) -> Path:
    """The settings in full, as the profile that this command's notebooks load."""
    path = params.results_folder / f"params_{command}.yaml"
    write_bytes(path, yaml.safe_dump(params.model_dump(mode="json"), allow_unicode=True, sort_keys=False).encode())
    return path


def current_keys(params: Params, dataset: Dataset) -> dict[str | None, str]:
    """The key that a record must have, for each `Planned.model`."""
    return {
        model if params.compare_models else None: run_key(params.changed(model=model), dataset.info.fingerprint)
        for model in params.models
    }


def is_current(path: Path, keys: dict[str | None, str], devices: Findings) -> bool:
    """Whether a record is of these settings, data and code, and of the card and torch that are here now."""
    try:
        result = _folder.read(path, Result)
    except NewerFormat:
        raise
    except InputError:
        return False
    found, made_on = devices.get(result.run.device, {}), result.environment
    same_card = found.get("hardware") in (None, made_on.hardware)
    run = result.run
    named = None if run.name == _folder.run_name(run.device, run.recipe, run.seed, run.cards) else result.model.name
    return (
        result.run.key == keys.get(named) and same_card and found.get("torch") in (None, made_on.versions.get("torch"))
    )


def tidy(folder: Path, keys: dict[str | None, str], runs: list[Planned], devices: Findings) -> None:
    """Set stale records aside, and bring back any that the settings of an earlier command made stale."""
    stale = [path for path in sorted(folder.glob("results_*.json")) if not is_current(path, keys, devices)]
    for path in stale:
        _folder.set_aside(*_with_companions(path))
    if stale:
        print(f"Moved {plural(len(stale), 'record')} of other settings, data or code to {folder / 'superseded'}.")
    planned = {run.name for run in runs}
    for path in folder.glob("failed_*.json"):
        name = path.stem.removeprefix("failed_")
        if (
            name in planned
            or not name.startswith(("sweep_", "tuning"))
            and _folder.read(path, Failure).key not in keys.values()
        ):
            _folder.set_aside(path)
    for path in sorted(folder.glob("superseded/*/results_*.json"), reverse=True):
        if (
            path.stem.removeprefix("results_") in planned
            and not (folder / path.name).exists()
            and is_current(path, keys, devices)
        ):
            for file in reversed(_with_companions(path)):
                if file.exists():
                    file.replace(folder / file.name)


def _with_companions(record: Path) -> list[Path]:
    name = record.stem.removeprefix("results_")
    return [
        record,
        *(record.with_name(file) for file in (f"02_train_{name}.ipynb", f"{name}.log", f"trace_{name}.json")),
    ]
