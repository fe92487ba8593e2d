"""Settings as a record holds them: scalars that name no folder, and are equal wherever the experiment is."""

import json
import os
from typing import Any

from segbench_lib._files import project_folder
from segbench_lib.params import MeasuringSettings, Params, TrainingSettings
from segbench_lib.records._own_model import file_digest


def recorded(params: Params) -> dict[str, Any]:
    values = params.pick(TrainingSettings, MeasuringSettings)
    for name in ("model_args", "first_weights"):
        values[name] = _without_paths(values[name])
    return {name: _scalar(value) for name, value in values.items()}


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_paths(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    if not isinstance(value, str) or not value:
        return value
    path = project_folder() / os.path.expanduser(value)  # noqa: PTH111 (os.path accepts any text)
    if os.path.isfile(path):  # noqa: PTH113
        return f"file {file_digest(path)}"
    is_path = value.startswith(("/", "~")) or "/" in value and os.path.isdir(path)  # noqa: PTH112
    return f"path ending in {path.name}" if is_path else value


def _scalar(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    return ",".join(map(str, value)) if isinstance(value, list) else value
