"""Naming what has changed since a record was made: the parts of its key, or the machine's hardware and software."""

from typing import Any

from segbench_lib.errors import InputError, some
from segbench_lib.params import DataSettings, Params
from segbench_lib.pipeline.environments import ask
from segbench_lib.records import (
    CacheKey,
    Environment,
    OpenedFiles,
    Result,
    SweepRecord,
    TuningRecord,
    editing_notes,
    read_notes,
    same_method,
)

Record = Result | SweepRecord | TuningRecord
_CUTTING = DataSettings.model_fields.keys() - {"crop_height", "crop_width"}  # a sweep's key holds these two
Facts = dict[str, Any]  # by the names that messages use; None where it is not known
_HOST = ("the host's processor", "the host's core count", "the system")
_HARDWARE = ("the hardware", *_HOST)


def key_of(record: Record) -> str:
    return record.run.key if isinstance(record, Result) else record.key


def finished_at(record: Record) -> str:
    return (record.run.finished_at if isinstance(record, Result) else record.finished_at) or ""


def watch_models(params: Params, notebook: str, models: list[str], classes: int, device: str) -> None:
    """Build each of the user's models once, in a device's environment, and note the files that it opens."""
    for model in dict.fromkeys(models):
        if ":" in model:
            settings = params.changed(model=model).model_dump_json(exclude={"environments"})  # `ps` would show them
            watched = OpenedFiles(**ask(params, device, "model", settings, str(classes)))
            with editing_notes(params.results_folder) as notes:
                notes.watched.setdefault(notebook, {})[model] = watched


def note(cache_key: CacheKey) -> None:
    """Write down what a key is made of, so that a later change can be named."""
    with editing_notes(cache_key.params.results_folder) as notes:
        notes.parts[cache_key.key] = _parts(cache_key)
        if cache_key.params.machine and cache_key.params.machine not in notes.machines:
            notes.machines.append(cache_key.params.machine)


def since(record: Record, cache_key: CacheKey) -> str:
    """What differs between a stale record and the work that would be done now."""
    now = _parts(cache_key)
    before = read_notes(cache_key.params.results_folder).parts.get(key_of(record))
    if before is None:  # made by hand, or by the first release
        before = now | _own_parts(record)
    names = [name for name in now | before if before.get(name) != now.get(name) and name not in _CUTTING]
    if "model" in names:
        names = [name for name in names if not name.startswith("file ")]
    if names:
        return some((_worded(name, before, now) for name in names), most=8)
    if not isinstance(record, TuningRecord) and same_method(record.environment.code) != cache_key.code:
        return f"the method, a step of {cache_key.notebook_name} or the model's code changed"
    return "its settings or code changed, and it does not record which"


def _parts(cache_key: CacheKey) -> dict[str, Any]:
    """The data's settings are no part of a key. They only explain a changed fingerprint."""
    parts = cache_key.parts()
    return parts | cache_key.params.pick(DataSettings) if "fingerprint" in parts else parts


def _own_parts(record: Record) -> dict[str, Any]:
    if isinstance(record, Result):
        settings = {name: value for name, value in record.params.items() if name not in ("device", "recipe", "seed")}
        return settings | {"fingerprint": record.data.fingerprint}
    if isinstance(record, TuningRecord):
        return {"fingerprint": record.data_fingerprint, "model": record.model, "tune.objective": record.objective}
    return {}


def _worded(name: str, before: dict[str, Any], now: dict[str, Any]) -> str:
    kind, _, subject = name.partition(" ")
    if kind == "steps":
        return f"a step of {subject} changed"
    if kind == "file":
        if name in before and name in now:
            return f"the model's file {subject} changed"
        return f"the model {'now uses' if name in now else 'no longer uses'} {subject}"
    if name == "method":
        return f"segbench's method of measuring changed from {before[name]} to {now[name]} (see docs/reruns.md)"
    if name == "fingerprint":
        settings = sorted(other for other in _CUTTING & before.keys() if before[other] != now.get(other))
        return f"the data changed ({some(_worded(other, before, now) for other in settings) or 'its frames or crops'})"
    old, new = (parts.get(name, "its default") for parts in (before, now))
    return f"{name} changed from {old} to {new}"


def facts_of(environment: Environment) -> Facts:
    values = (environment.hardware, environment.host_cpu, environment.host_cores, environment.system)
    versions = {name: version for name, version in environment.versions.items() if name != "segbench"}
    return dict(zip(_HARDWARE, values, strict=True)) | {"the driver": environment.driver} | versions


def facts_here(params: Params, device: str, found: dict[str, Any]) -> Facts:
    """Opens the device once a command. A login node knows no more than the version of torch."""
    if "facts" not in found:
        found["facts"] = {"the hardware": found.get("hardware"), "torch": found.get("torch")}
        if not found.get("is_elsewhere"):
            try:
                found["facts"] = facts_of(Environment(**ask(params, device, "environment")))
            except InputError as error:
                print(f"Could not check whether the driver of {device} has changed: {error}", flush=True)
    return found["facts"]


def is_complete(facts: Facts) -> bool:
    return "the driver" in facts


def host_of(facts: Facts) -> Facts:
    return {name: facts.get(name) for name in _HOST}


def differences(before: Facts, now: Facts) -> list[str]:
    return [f"{name} changed from {before[name]} to {now[name]}" for name in _differing(before, now)]


def is_same_machine(before: Facts, now: Facts) -> bool:
    """Whatever its software."""
    return not set(_differing(before, now)) & set(_HARDWARE)


def _differing(before: Facts, now: Facts) -> list[str]:
    return [name for name in before if None not in (before[name], now.get(name)) and before[name] != now[name]]
