"""What makes two runs the same experiment: equal settings, data, method, steps and model. See docs/reruns.md."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from segbench_lib.files import digest, from_project, locked, project_folder, write_json
from segbench_lib.params.schema import MeasuringSettings, Params, TrainingSettings
from segbench_lib.records.model_code import OpenedFiles, file_digest, model_files, with_loss
from segbench_lib.records.notebooks import SWEEP, TRAIN, TUNE, Notebook
from segbench_lib.records.redact import map_texts
from segbench_lib.records.schema import Stored
from segbench_lib.records.store import read_if_sound

# Raise one when a release changes what that notebook measures, and say how in docs/reruns.md. Nothing else in the
# library makes finished work stale.
METHODS = {TRAIN: 1, SWEEP: 1, TUNE: 1}
# These change what a step learns, and not how long it takes.
PACE_FREE_SETTINGS = (
    "epochs",
    "learning_rate",
    "momentum",
    "weight_decay",
    "warmup_epochs",
    "schedule",
    "first_weights",
)
_FIRST_METHOD = "method 1"
# What release 7283155 recorded as `environment.code` with nothing edited. Keys still hold these for method 1.
_FIRST_DIGESTS = {TRAIN: "afd1ce9ccf097800", SWEEP: "62e6f46bf15ddb27", TUNE: "015b19917d8d6a1c"}
# These are in every key. Any other setting enters a key only when it is not at its default.
_ALWAYS_KEYED = frozenset({
    "model", "width", "epochs", "batch_size", "learning_rate", "optimizer", "momentum", "weight_decay", "warmup_epochs",
    "schedule", "workers", "compile", "autotune", "probe_steps", "latency_seconds", "trace",
    "parts", "batch_sizes", "max_batch_size", "compiled_batch_sizes", "resolutions", "models", "repeats",
    "point_seconds", "latency_limit_ms",
    "space", "objective", "recipe", "max_epochs", "evaluations_per_epoch", "trials", "grid_trials", "device_hours",
    "round_trials", "confirm_seeds", "judge_seeds", "rule", "seed", "low", "high", "log", "grid_points", "choices",
})  # fmt: skip
_SWEPT_SETTINGS = ("model", "width", "batch_size", "optimizer", "workers", "compile")
KEY_NOTES_FORMAT = 1
_NOTES_FILE = "keys.json"


class KeyNotes(Stored):
    """`keys.json`: what each key of a results folder rests on, so that a change can be named."""

    format: int = KEY_NOTES_FORMAT
    parts: dict[str, dict[str, Any]] = {}  # by key
    watched: dict[str, dict[str, OpenedFiles]] = {}  # by notebook, then by model
    machines: list[str] = []  # the names that commands in this folder have given their machine


def read_notes(folder: Path) -> KeyNotes:
    return read_if_sound(folder / _NOTES_FILE, KeyNotes) or KeyNotes()


@contextmanager
def editing_notes(folder: Path) -> Iterator[KeyNotes]:
    """Lock and read `keys.json`, and write it again when the block ends."""
    path = folder / _NOTES_FILE
    with locked(folder / ".keys.lock", 120, f"Another process is still writing {path}."):
        notes = read_notes(folder)
        yield notes
        write_json(path, notes.model_dump(mode="json"))


def run_key(params: Params, data_fingerprint: str, notebook: str = TRAIN) -> str:
    return run_cache_key(params, data_fingerprint, notebook).key


def sweep_key(params: Params) -> str:
    return sweep_cache_key(params).key


def tuning_key(params: Params, data_fingerprint: str) -> str:
    return tuning_cache_key(params, data_fingerprint).key


def screen_key(params: Params) -> str:
    """Return a key that is equal where a screening can foretell a run: the same work a sample, in any batch size."""
    names = TrainingSettings.model_fields.keys() - {*PACE_FREE_SETTINGS, "batch_size", "accumulate", "optimizer"}
    settings = _keyed(params, [*names, "compile"])
    return digest(settings, params.crop_height, params.crop_width, code_digest(params.model, params=params))


def code_digest(model: str, notebook: str = TRAIN, *, params: Params | None = None) -> str:
    """Return a record's `environment.code`, such as `method 1` or `method 1, steps <id>, model <id>`.

    With `params`, it covers the files that the pipeline saw the model open.
    """
    notes = read_notes(params.results_folder) if params else KeyNotes()
    return _code(Notebook(notebook), with_loss(_model_files(model, notebook, notes), params.loss if params else ""))


def same_method(code: str) -> str:
    """Return `environment.code` as it is written today. Format 1 wrote a digest in the place of `method 1`."""
    return _FIRST_METHOD if code in _FIRST_DIGESTS.values() else code


@dataclass(repr=False)
class CacheKey:
    """The key of a run, a sweep or a search as it would be now, with all that it rests on."""

    params: Params
    notebook_name: str
    models: list[str]
    settings: dict[str, Any]  # by the names that a profile gives them
    combine: Callable[[list[str]], str]  # the key, given each model's code. Stored keys depend on it

    def __post_init__(self) -> None:
        self.notebook = Notebook(self.notebook_name)
        notes = read_notes(self.params.results_folder)
        files = [with_loss(_model_files(model, self.notebook_name, notes), self.params.loss) for model in self.models]
        self.files = {path: content for found in files for path, content in found.items()}
        codes = [_code(self.notebook, found) for found in files]
        self.code = codes[0]
        unedited = _FIRST_DIGESTS[self.notebook_name]
        self.key = self.combine([unedited if code == _FIRST_METHOD else code for code in codes])

    def parts(self) -> dict[str, Any]:
        """Return what the key rests on, by the names that a message about a change uses."""
        steps = self.notebook.digest if self.notebook.is_edited else None
        files = {f"file {from_project(path)}": content for path, content in self.files.items()}
        return self.settings | {"method": METHODS[self.notebook_name], f"steps {self.notebook_name}": steps} | files


def run_cache_key(params: Params, data_fingerprint: str, notebook: str = TRAIN) -> CacheKey:
    settings = _keyed(params, [*TrainingSettings.model_fields, *MeasuringSettings.model_fields])
    named = settings | {"fingerprint": data_fingerprint}
    return CacheKey(params, notebook, [params.model], named, lambda codes: digest(settings, data_fingerprint, *codes))


def sweep_cache_key(params: Params) -> CacheKey:
    later = TrainingSettings.model_fields.keys() - _ALWAYS_KEYED
    settings = _keyed(params, [*_SWEPT_SETTINGS, *later])
    if params.optimizer == "sgd" and params.momentum == 0:  # torch then keeps and updates no buffers
        settings["momentum"] = 0
    section = _keyed(params.sweep, type(params.sweep).model_fields)
    crop = {"crop_height": params.crop_height, "crop_width": params.crop_width}
    named = settings | crop | {f"sweep.{name}": value for name, value in section.items()}
    models = [params.model, *params.sweep.models]
    return CacheKey(params, SWEEP, models, named, lambda codes: digest(settings, *crop.values(), section, codes))


def tuning_cache_key(params: Params, data_fingerprint: str) -> CacheKey:
    """Return a study's key. More workers or another strategy may join a study; any other change starts a new one."""
    search = _keyed(params.tune, type(params.tune).model_fields.keys() - {"workers", "strategies"})
    search["space"] = {name: _keyed(span, type(span).model_fields) for name, span in params.tune.space.items()}
    settings = _keyed(params, [*TrainingSettings.model_fields, "compile"])
    named = settings | {"target_miou": params.target_miou, "fingerprint": data_fingerprint}
    named |= {f"tune.{name}": value for name, value in search.items() if name != "space"}
    for name, span in search["space"].items():
        named |= {f"tune.space.{name}.{part}": value for part, value in span.items()}
    settings["target"] = params.target_miou
    return CacheKey(
        params, TUNE, [params.model], named, lambda codes: digest(search, settings, data_fingerprint, *codes)
    )


def _keyed(settings: BaseModel, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named settings that enter a key."""
    values = settings.model_dump(mode="json", include=set(names))
    changed = settings.model_dump(exclude_defaults=True)
    keyed = {name: value for name, value in values.items() if name in _ALWAYS_KEYED}
    later = {name: value for name, value in values.items() if name in changed.keys() - keyed.keys()}
    return keyed | map_texts(_by_content, later)


def _by_content(value: str) -> str:
    """Replace a value that names a file, such as first weights, with a digest of what the file holds."""
    path = project_folder() / os.path.expanduser(value)  # noqa: PTH111 (os.path accepts any text)
    if os.path.isfile(path):  # noqa: PTH113
        return f"a file with digest {file_digest(path)}"
    return value


def _model_files(model: str, notebook: str, notes: KeyNotes) -> dict[Path, str]:
    return model_files(model, notes.watched.get(notebook, {}).get(model))


def _code(notebook: Notebook, files: dict[Path, str]) -> str:
    """Spell out the method, and digests of edited steps and of the user's model."""
    parts = [f"method {METHODS[notebook.name]}"]
    if notebook.is_edited:
        parts.append(f"steps {notebook.digest}")
    if files:  # by name and not by path, so that two machines agree
        parts.append(f"model {digest(sorted((path.name, content) for path, content in files.items()))}")
    return ", ".join(parts)


def scalar_settings(params: Params) -> dict[str, Any]:
    """Return the settings as a record holds them: scalars that name no folder, and so are equal on every machine."""
    values = params.pick(TrainingSettings, MeasuringSettings)
    for name in ("model_args", "first_weights"):
        values[name] = map_texts(_without_path, values[name])
    return {name: _scalar(value) for name, value in values.items()}


def _without_path(value: str) -> str:
    """Replace a path with a file's digest, or with a folder's last name."""
    path = project_folder() / os.path.expanduser(value)  # noqa: PTH111 (os.path accepts any text)
    if os.path.isfile(path):  # noqa: PTH113
        return f"file {file_digest(path)}"
    is_path = value.startswith(("/", "~", "../")) or ("/" in value and os.path.isdir(path))  # noqa: PTH112
    return f"path ending in {path.name}" if is_path else value


def _scalar(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True, ensure_ascii=False)
    return ",".join(map(str, value)) if isinstance(value, list) else value
