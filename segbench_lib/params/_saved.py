"""The settings that a command keeps beside its results. People share that folder, so `environments` lie elsewhere."""

from pathlib import Path

import yaml

from segbench_lib._files import write_bytes, write_json
from segbench_lib.params._load import ENVIRONMENTS_FORMAT
from segbench_lib.params._schema import Params

_STAGES = ("report", "screen", "tune", "sweep")


def settings_file(folder: Path, stage: str) -> Path:
    return folder / f"params_{stage}.yaml"


def saved_settings(folder: Path) -> list[Path]:
    """Those of a results folder, first the one that a report follows."""
    return [path for stage in _STAGES if (path := settings_file(folder, stage)).exists()]


def save_settings(params: Params, stage: str) -> None:
    """As the profile that this stage's notebooks load."""
    values = withhold_environments(params, stage).model_dump(mode="json")
    text = yaml.safe_dump(values, allow_unicode=True, sort_keys=False)
    write_bytes(settings_file(params.results_folder, stage), text.encode())


def withhold_environments(params: Params, purpose: str) -> Params:
    """A copy that is fit to be written down. It names a file, which only this user can read, in their place."""
    if not params.environments:
        return params
    folder = params.results_folder.parent / ".private"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{params.name}.{purpose}.json"
    write_json(path, {"format": ENVIRONMENTS_FORMAT} | params.model_dump(include={"environments"}), mode=0o600)
    return params.model_copy(update={"environments": {}, "environments_file": str(path)})
