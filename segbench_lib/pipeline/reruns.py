"""Before any work starts: which finished runs, sweeps and tuning still stand. docs/reruns.md gives the rules."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from segbench_lib.data import Dataset
from segbench_lib.errors import some
from segbench_lib.files import read_json, write_json
from segbench_lib.params import Params
from segbench_lib.pipeline.changes import (
    Facts,
    describe_change,
    differences,
    facts_here,
    facts_of,
    host_of,
    is_complete,
    is_same_machine,
    key_of,
    note_key,
    watch_models,
)
from segbench_lib.pipeline.discovery import Devices, FoundDevice
from segbench_lib.pipeline.plan import PlannedRun, plan
from segbench_lib.pipeline.result_cache import CachedResult, ResultCache, name_in, retimings
from segbench_lib.records.cache import CacheKey, read_notes, run_cache_key, sweep_cache_key, tuning_cache_key
from segbench_lib.records.method import STUDY_CLASSES
from segbench_lib.records.notebooks import SWEEP, TRAIN, TUNE
from segbench_lib.records.schema import Failure, Launch, Result
from segbench_lib.records.store import (
    candidates_file,
    device_slug,
    new_superseded,
    read_if_sound,
    run_name,
    screen_name,
    set_aside,
)
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.records.tuning import TuningRecord
from segbench_lib.units import plural


def invalidate_runs(params: Params, dataset: Dataset, devices: Devices, redo: bool = False) -> None:
    """Set stale runs aside. Afterwards, a planned run is finished exactly if its record lies in the results folder."""
    folder = params.results_folder
    runs = plan(params, devices)
    watch_models(params, TRAIN, params.models, len(dataset.info.classes), runs[0].device)
    cache = ResultCache(folder)
    items, cache_keys = _read_runs(params, dataset, cache)
    here = _facts_here(params, items, devices)
    cache.arrange(items, here)
    _relabel_runs(params, dataset, [item for item in items if cache.is_reported(item)], here)
    _set_aside_failures(params, runs, {cache_key.key for cache_key in cache_keys.values()})
    for run in runs:
        _rename_checkpoints(params, run)
        if redo:
            unfinished = {path.parent for path in folder.glob(f"checkpoints/{run.name}-*/epoch_*.pt")}
            autotuned = folder.glob(candidates_file(run.device, "?" * 16))
            cache.redo(run.record(folder), *unfinished, *autotuned)
    _set_aside_stray_retimings(folder)
    cache.print_moves()
    planned = {run.record(folder) for run in runs}
    others = [name_in(path) for path in sorted(folder.glob("results_*.json")) if path not in planned]
    if others:
        print(
            f"The report also counts {plural(len(others), 'finished run')} that this command does not list: "
            f"{some(others, most=3)}. To leave one out, move its record out of {folder}.",
            flush=True,
        )


def keep_baselines(params: Params, dataset: Dataset, devices: Devices) -> None:
    """Keep redone runs as a baseline if the nodes have changed, which only the finished jobs' records can say."""
    cache = ResultCache(params.results_folder)
    items = [item for item in _read_runs(params, dataset, cache)[0] if not item.change]
    cache.arrange(items, _facts_here(params, items, devices))
    cache.print_moves()


def invalidate_sweeps(params: Params, devices: Devices, redo: bool = False) -> None:
    """Set aside each device's sweep if it no longer stands."""
    watch_models(params, SWEEP, [params.model, *params.sweep.models], STUDY_CLASSES, next(iter(devices)))
    for device, found in devices.items():
        invalidate_sweep(params, device, found, redo)


def invalidate_sweep(params: Params, device: str, found: FoundDevice, redo: bool = False) -> None:
    """Set aside one device's sweep, and its draft, if they no longer stand."""
    folder = params.results_folder
    name = f"sweep_{device_slug(device)}"
    cache = ResultCache(folder)
    cache_key = sweep_cache_key(params)
    items = cache.read(f"{name}.json", SweepRecord)
    note_key(cache_key)
    set_aside(folder / f"failed_{name}.json")
    for item in items:
        _mark_if_stale(item, cache_key)
    here = _facts_here(params, items, {device: found})
    cache.arrange(items, here)
    for item in filter(cache.is_reported, items):
        _relabel(params, item.path, _new_environment(params, item, here))
    drafts = list(folder.glob(f"checkpoints/{name}-{'?' * 16}.json"))
    if redo:
        cache.redo(folder / f"{name}.json", *drafts)
    for path in drafts:
        draft = read_if_sound(path, SweepRecord)
        if draft is None or differences(facts_of(draft.environment), facts_here(params, device, found)):
            set_aside(path)
    cache.print_moves()


def invalidate_tuning(params: Params, dataset: Dataset) -> None:
    """Set a stale tuning record aside. Its trials stay in `tuning/<key>/`, so going back repeats none of them."""
    folder = params.results_folder
    record = folder / "tuning.json"
    device = params.devices[0] if params.devices else "cpu"
    watch_models(params, TUNE, [params.model], len(dataset.info.classes), device)
    cache_key = tuning_cache_key(params, dataset.info.fingerprint)
    earlier = read_if_sound(record, TuningRecord)
    note_key(cache_key)
    for path in folder.glob("failed_tuning*.json"):
        set_aside(path)
    if record.exists() and not (earlier and earlier.key == cache_key.key):
        reason = describe_change(earlier, cache_key) if earlier else "the record is damaged"
        set_aside(record, folder / "tuned.yaml", folder / "04_tune.ipynb")
        print(f"Moved tuning.json to superseded/: {reason}.", flush=True)


def redo_tuning(folder: Path) -> None:
    """Set aside every study of a results folder."""
    paths = [folder / name for name in ("tuning.json", "tuned.yaml", "04_tune.ipynb", "tuning")]
    if any(path.exists() for path in paths):
        set_aside(*paths)
        print("Moved the tuning studies to superseded/: --redo was given.", flush=True)


def _read_runs(params: Params, dataset: Dataset, cache: ResultCache) -> tuple[list[CachedResult], dict[str, CacheKey]]:
    """Read all runs, and mark the stale ones. Also returns each model's cache key."""
    items = cache.read("results_*.json", Result)
    cache_keys = {
        model: run_cache_key(params.changed(model=model), dataset.info.fingerprint) for model in params.models
    }
    for cache_key in cache_keys.values():
        note_key(cache_key)
    for item in items:
        assert isinstance(item.record, Result)
        run = item.record.run
        model = item.record.model.name
        own_names = [run_name(run.device, run.recipe, run.seed, run.cards, part) for part in (None, model)]
        if item.name in own_names:  # any other file name is the user's own
            item.name = _name_now(params, item.record)
        _mark_if_stale(item, cache_keys.get(model, cache_keys[params.model]))
        if params.compare_models and model not in cache_keys:
            item.change = f"the profile no longer lists the model {model}"
    return items, cache_keys


def _relabel_runs(params: Params, dataset: Dataset, items: list[CachedResult], here: dict[str, Facts]) -> None:
    """Give finished runs the names that their machine, their classes and they themselves have now."""
    names = [info.name for info in dataset.info.classes]
    renamed = False
    for item in items:
        assert isinstance(item.record, Result)
        renamed |= names != [info.name for info in item.record.data.classes]
        environment = _new_environment(params, item, here)
        for path in (*retimings(item.path), item.path):
            _relabel(params, path, environment, _name_now(params, item.record), names)
    if renamed:
        print("The names of the classes have changed. Finished runs now have the new ones.", flush=True)


def _name_now(params: Params, result: Result) -> str:
    run = result.run
    model = result.model.name if params.compare_models else None
    return run_name(run.device, run.recipe, run.seed, run.cards, model)


def _mark_if_stale(item: CachedResult, cache_key: CacheKey) -> None:
    """Note on a record what has changed since, or that another machine made it."""
    if key_of(item.record) != cache_key.key:
        item.change = describe_change(item.record, cache_key)
    elif item.record.environment.machine not in read_notes(cache_key.params.results_folder).machines:
        item.other_machine = item.record.environment.machine


def _facts_here(params: Params, items: list[CachedResult], devices: Devices) -> dict[str, Facts]:
    """Ask each device what it runs on, if it has work that may stand."""
    names = {item.device for item in items if not item.change} & devices.keys()
    return {name: facts_here(params, name, devices[name]) for name in sorted(names)}


def _new_environment(params: Params, item: CachedResult, here: dict[str, Facts]) -> dict[str, Any]:
    """Return the machine's present name if it made this record, so that the record is pooled with later runs."""
    changes: dict[str, Any] = {}
    facts = here.get(item.device) or host_of(next(iter(here.values()), {}))
    if item.path.parent != params.results_folder and not is_complete(facts):
        standing = read_if_sound(item.path_in(params.results_folder), type(item.record))
        if standing is None:
            return changes
        facts = facts_of(standing.environment)
    if not item.other_machine and is_same_machine(item.facts, facts):
        changes["machine"] = params.machine
    return changes


def _relabel(
    params: Params, path: Path, environment: dict[str, Any], name: str = "", classes: list[str] | None = None
) -> None:
    """Change a record's labels, never its figures. The file as it was is kept."""
    if path.name.startswith("retimed_") and not read_if_sound(path, Launch):
        return
    content = read_json(path)
    edits = [(content["environment"], field, value) for field, value in environment.items()]
    if classes:
        edits.append((content["run"], "name", name))
        weights = content.get("weights")
        if weights:
            edits.append((content, "weights", weights.replace(f"/{content['run']['name']}-", f"/{name}-", 1)))
        edits += [(info, "name", new) for info, new in zip(content["data"]["classes"], classes, strict=False)]
    if any(part.get(field) != value for part, field, value in edits):
        kept = new_superseded(params.results_folder)
        kept.mkdir(parents=True)
        shutil.copyfile(path, kept / f"before_relabelling_{path.name}")
        for part, field, value in edits:
            part[field] = value
        write_json(path, content)


def _other_name(params: Params, run: PlannedRun) -> str:
    """Return a run's name with or without its model, which is part of it only while the profile compares several."""
    if run.model not in (None, params.model):
        return run.name
    return replace(run, model=None if run.model else params.model).name


def _rename_checkpoints(params: Params, run: PlannedRun) -> None:
    old = _other_name(params, run)
    for folder in {path.parent for path in params.results_folder.glob(f"checkpoints/{old}-*/epoch_*.pt")}:
        target = folder.with_name(folder.name.replace(old, run.name, 1))
        if not target.exists():
            folder.rename(target)


def _set_aside_failures(params: Params, runs: list[PlannedRun], keys: set[str]) -> None:
    """Set aside the failures that are damaged, stale, or about to be tried again."""
    tried_again = {name for run in runs for name in (run.name, _other_name(params, run))}
    tried_again |= {screen_name(run.device, run.recipe, run.model) for run in runs}
    for path in sorted(params.results_folder.glob("failed_*.json")):
        name = path.stem.removeprefix("failed_")
        failure = read_if_sound(path, Failure)
        if failure is None:
            print(f"Moved {path.name} to superseded/: the record is damaged.", flush=True)
        is_run = not name.startswith(("screen_", "sweep_", "tuning"))
        if failure is None or name in tried_again or (is_run and failure.key not in keys):
            set_aside(path)


def _set_aside_stray_retimings(folder: Path) -> None:
    """Set aside retimings that are damaged, or whose run was removed or replaced by hand."""
    for path in sorted(folder.glob("retimed_*.json")):
        launch = read_if_sound(path, Launch)
        name = path.stem.removeprefix("retimed_").rpartition("_")[0]
        result = read_if_sound(folder / f"results_{name}.json", Result)
        if not (launch and result and launch.run.key == result.run.key):
            set_aside(path)
            print(f"Moved {path.name} to superseded/: {'its run is gone' if launch else 'the record is damaged'}.")
