"""Settings as a record holds them: scalars that name no folder, and are equal wherever the experiment is."""

import json
import os
from typing import Any

from segbench_lib._files import project_folder
from segbench_lib.params import MeasuringSettings, Params, TrainingSettings
from segbench_lib.records._own_model import file_digest
from segbench_lib.records._privacy import map_texts


def recorded(params: Params) -> dict[str, Any]:
    values = params.pick(TrainingSettings, MeasuringSettings)
    for name in ("model_args", "first_weights"):
        values[name] = map_texts(_without_path, values[name])
    return {name: _scalar(value) for name, value in values.items()}


def _without_path(value: str) -> str:
    path = project_folder() / os.path.expanduser(value)  # noqa: PTH111 (os.path accepts any text)
    if os.path.isfile(path):  # noqa: PTH113
        return f"file {file_digest(path)}"
    is_path = value.startswith(("/", "~", "../")) or "/" in value and os.path.isdir(path)  # noqa: PTH112
    return f"path ending in {path.name}" if is_path else value


def _scalar(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    return ",".join(map(str, value)) if isinstance(value, list) else value
