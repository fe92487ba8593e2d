"""What a command would find already done, and how much data it would train on. No record is moved to learn it."""

import contextlib
import io
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from segbench_lib._errors import InputError
from segbench_lib._files import digest
from segbench_lib.data import HELD_OUT, Dataset, find_pairs, locate, prepare, registered
from segbench_lib.params import Params
from segbench_lib.pipeline import _changes, _reruns
from segbench_lib.pipeline._devices import Findings
from segbench_lib.pipeline._pace import Size
from segbench_lib.pipeline._plan import plan
from segbench_lib.records import CLASSES, TRAIN, device_slug, run_key, screen_key

PUBLISHED_FRAMES = {"kaggle:maelstro/carla-vd-dataset": 1454}  # as the study reports it
_TRAINED = ("results_*.json", "tuning.json")


@dataclass
class Standing:
    size: Size | None = None
    done: set[str] = field(default_factory=set)  # runs by their names, `sweep_<device>` and `tuning`
    epochs_done: dict[str, int] = field(default_factory=dict)  # of runs that would go on from a checkpoint
    screen_keys: dict[str, str] = field(default_factory=dict)  # by model


def rehearse(params: Params, stages: list[str], devices: Findings, redo: bool) -> Standing:
    """The real rules on reruns are applied to a copy of the records."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        dataset = None if stages == ["sweep"] else _prepared(params)
        found = Standing(None if stages == ["sweep"] else _size(params, dataset))
        copy = params.changed(workdir=Path(scratch))
        _copy_records(params.results_folder, copy.results_folder)
        _changes.watch_models(copy, TRAIN, params.models, CLASSES, next(iter(devices)))
        found.screen_keys = {model: screen_key(copy.changed(model=model)) for model in params.models}
        if redo:
            return found
        if dataset and "report" in stages:
            _reruns.settle_runs(copy, dataset, devices)
            found.done |= {path.stem.removeprefix("results_") for path in copy.results_folder.glob("results_*.json")}
            found.epochs_done = _epochs_done(copy, params.results_folder, dataset, devices)
        if "sweep" in stages:
            _reruns.watch_sweep_models(copy, next(iter(devices)))
            for device, facts in devices.items():
                _reruns.settle_sweep(copy, device, facts)
                found.done |= {path.stem for path in copy.results_folder.glob(f"sweep_{device_slug(device)}.json")}
        if dataset and "tune" in stages:
            _reruns.settle_tuning(copy, dataset)
            found.done |= {path.stem for path in copy.results_folder.glob("tuning.json")}
    return found


def _prepared(params: Params) -> Dataset | None:
    """Data is decoded only to learn whether finished work still stands, and never downloaded."""
    known = registered(params)
    has_work = any(_records(params.results_folder, _TRAINED))
    if (params.data or "").startswith("kaggle:") or not has_work:
        return known
    try:
        fresh = prepare(params)
    except InputError:  # the user's own first notebook may know how to read it
        return known
    return known if known and known.info.store_fingerprint == fresh.info.store_fingerprint else fresh


def _size(params: Params, dataset: Dataset | None) -> Size | None:
    if dataset:
        return Size(dataset.size("train"), dataset.size("val"), dataset.size("test"), dataset.stored_bytes)
    if params.data is None:
        frames = params.generated_frames
    elif params.data.startswith("kaggle:"):
        frames = PUBLISHED_FRAMES.get(params.data, 0)
    else:
        try:
            frames = len(find_pairs(locate(params), params).pairs)
        except InputError:
            return None
    held = max(1, round(HELD_OUT * frames))
    return Size(*(params.crops_per_frame * count for count in (frames - 2 * held, held, held))) if frames > 2 else None


def _records(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    places = ("", "baseline/*/", "superseded/*/")
    return [path for place in places for pattern in patterns for path in folder.glob(place + pattern)]


def _copy_records(folder: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for path in _records(folder, (*_TRAINED, "sweep_*.json", "keys.json", "params_*.yaml")):
        (target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(folder))


def _epochs_done(params: Params, folder: Path, dataset: Dataset, devices: Findings) -> dict[str, int]:
    done = {}
    for run in plan(params, devices):
        key, found = (
            run_key(params.changed(model=run.model or params.model), dataset.info.fingerprint),
            devices[run.device],
        )
        setting = digest(key, run.cards, found.get("hardware"), found.get("torch"))
        numbers = [path.stem.removeprefix("epoch_") for path in folder.glob(f"checkpoints/{run.name}-{setting}/*.pt")]
        done[run.name] = max((int(number) for number in numbers if number.isdecimal()), default=0)
    return done
