"""Recognising the work of formats 1 and 2. It states no inputs, only a key, which is a digest of them.

So the key of today's settings is worked out as those releases did. Where the two agree, the work stands, and
`Plan.adopt` notes its inputs. Stored keys depend on every line here.
"""

import ast
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from segbench_lib.files import digest, project_folder
from segbench_lib.params.schema import MeasuringSettings, Params, TrainingSettings
from segbench_lib.params.types import Stage, read_by
from segbench_lib.records.inputs import spell_code
from segbench_lib.records.model_code import Sources, Watched, file_digest, files_of
from segbench_lib.records.notebooks import OF_STAGE, Notebook
from segbench_lib.records.redact import map_texts
from segbench_lib.records.schema import Result, Stored
from segbench_lib.records.store import read_if_sound

_FIRST_METHOD = "method 1"
# What format 1 recorded as `environment.code` with nothing edited. Keys of format 2 hold these for method 1.
_FIRST_DIGESTS = {"train": "afd1ce9ccf097800", "sweep": "62e6f46bf15ddb27", "tune": "015b19917d8d6a1c"}
# These are in every key. Any other setting is in a key only when it is not at its default.
_ALWAYS_KEYED = frozenset({
    "model", "width", "epochs", "batch_size", "learning_rate", "optimizer", "momentum", "weight_decay", "warmup_epochs",
    "schedule", "workers", "compile", "autotune", "probe_steps", "latency_seconds", "trace",
    "parts", "batch_sizes", "max_batch_size", "compiled_batch_sizes", "resolutions", "models", "repeats",
    "point_seconds", "latency_limit_ms",
    "space", "objective", "recipe", "max_epochs", "evaluations_per_epoch", "trials", "grid_trials", "device_hours",
    "round_trials", "confirm_seeds", "judge_seeds", "rule", "seed", "low", "high", "log", "grid_points", "choices",
})  # fmt: skip
# With one of these about, every definition of a model's file counted. Otherwise only those that were named.
_REFLECTION = {
    "getattr", "globals", "vars", "eval", "exec", "getmembers", "load", "metaclass", "__dict__", "__subclasses__",
    "__init_subclass__", "__getattr__",
}  # fmt: skip


class KeyNotes(Stored):
    """What is still read of format 2's `keys.json`."""

    format: int = 1
    watched: dict[str, dict[str, Watched]] = {}  # by notebook, then by model
    adopted: dict[str, str] = {}  # its own keys, each with that of format 1 which stood for it
    machines: list[str] = []  # the names that commands in the folder gave their machine


def read_notes(folder: Path) -> KeyNotes:
    return read_if_sound(folder / "keys.json", KeyNotes) or KeyNotes()


def key_and_code(params: Params, stage: Stage, data: str | None) -> tuple[str, str]:
    """Return the key and the `environment.code` that format 2 gave to this work."""
    key, code = _own_key_and_code(params, stage, data)
    return read_notes(params.results_folder).adopted.get(key, key), code


def _own_key_and_code(params: Params, stage: Stage, data: str | None) -> tuple[str, str]:
    keyed_as = "train" if stage == "screen" else stage
    models = [params.model, *(params.sweep.models if stage == "sweep" else ())]
    code, *other_codes = (_code(params, keyed_as, model) for model in models)
    codes = [_FIRST_DIGESTS[keyed_as] if one == _FIRST_METHOD else one for one in (code, *other_codes)]
    training = TrainingSettings.model_fields.keys()
    crop = (params.crop_height, params.crop_width)
    if stage == "screen":
        names = (training & set(read_by(Params, "screen"))) - {"batch_size", "accumulate", "optimizer"}
        return digest(_keyed(params, [*names, "compile"]), *crop, code), code
    if stage == "train":
        return digest(_keyed(params, [*training, *MeasuringSettings.model_fields]), data, *codes), code
    if stage == "sweep":
        swept = ("model", "width", "batch_size", "optimizer", "workers", "compile")
        settings = _keyed(params, [*swept, *(training - _ALWAYS_KEYED)])
        if params.optimizer == "sgd" and params.momentum == 0:
            settings["momentum"] = 0
        return digest(settings, *crop, _keyed(params.sweep, type(params.sweep).model_fields), codes), code
    search = _keyed(params.tune, type(params.tune).model_fields.keys() - {"workers", "strategies"})
    search["space"] = {name: _keyed(span, type(span).model_fields) for name, span in params.tune.space.items()}
    return digest(search, _keyed(params, [*training, "compile"]) | {"target": params.target_miou}, data, *codes), code


def same_method(code: str) -> str:
    """Return `environment.code` as it is written today. Format 1 wrote a digest in the place of `method 1`."""
    return _FIRST_METHOD if code in _FIRST_DIGESTS.values() else code


def unfinished_id(key: str, cards: int, hardware: str | None, torch: str | None) -> str:
    """Return what ends the name of a run's checkpoints."""
    return digest(key, cards, hardware, torch)


def weights_of(result: Result) -> str:
    """Return the path of a run's best checkpoint. Records of format 1 do not give it, but it follows from them."""
    made_on = result.environment
    ending = unfinished_id(result.run.key, result.run.cards, made_on.hardware, made_on.versions.get("torch"))
    return result.weights or f"checkpoints/{result.run.name}-{ending}/best.pt"


def used_files(function: str, watched: Watched) -> dict[Path, str]:
    """Return the digests of a model's or a loss's files, without the functions and classes that nothing names."""
    names = {function.partition(":")[2]}

    def is_used(statement: ast.stmt) -> bool:
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef) or statement.decorator_list:
            return True
        return statement.name in names | _REFLECTION or bool(names & _REFLECTION)

    while True:
        sources = Sources(function, watched, is_used)
        fields = [
            getattr(node, key, None) for node in sources.nodes() for key in ("id", "attr", "name", "arg", "value")
        ]
        mentioned = {field for field in fields if isinstance(field, str)}
        if mentioned <= names:
            return files_of(sources, watched.files)
        names |= mentioned


def _code(params: Params, stage: Stage, model: str) -> str:
    notebook = Notebook(OF_STAGE[stage])
    watched = read_notes(params.results_folder).watched.get(notebook.name, {}).get(model, Watched())
    files = used_files(model, watched)
    for path, content in used_files(params.loss, Watched()).items():
        files[path] = digest(files[path], content) if path in files else content
    steps = notebook.digest if notebook.is_edited else None
    return spell_code(1, steps, {str(path): content for path, content in files.items()})


def _keyed(settings: BaseModel, names: Iterable[str]) -> dict[str, Any]:
    """Return those of the named settings that enter a key."""
    values = settings.model_dump(mode="json", include=set(names))
    changed = settings.model_dump(exclude_defaults=True)
    keyed = {name: value for name, value in values.items() if name in _ALWAYS_KEYED}
    later = {name: value for name, value in values.items() if name in changed.keys() - keyed.keys()}
    return keyed | map_texts(_by_content, later)


def _by_content(value: str) -> str:
    path = project_folder() / os.path.expanduser(value)  # noqa: PTH111 (os.path accepts any text)
    return f"a file with digest {file_digest(path)}" if os.path.isfile(path) else value  # noqa: PTH113
