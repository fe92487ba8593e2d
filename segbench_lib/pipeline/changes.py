"""Naming what has changed since a record was made: the parts of its key, or the machine's hardware and software."""

from typing import Any

from segbench_lib.errors import SegbenchError, some
from segbench_lib.params.schema import DataSettings, Params
from segbench_lib.pipeline.discovery import FoundDevice
from segbench_lib.pipeline.environments import ask
from segbench_lib.records.cache import CacheKey, editing_notes, read_notes, same_method
from segbench_lib.records.model_code import OpenedFiles
from segbench_lib.records.schema import Environment, Result
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.records.tuning import TuningRecord

Record = Result | SweepRecord | TuningRecord
_DATA_SETTINGS = DataSettings.model_fields.keys() - {"crop_height", "crop_width"}  # a sweep's key holds these two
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
            arguments = params.changed(model=model).model_args
            answer = ask(params, device, "model", model=model, classes=classes, width=params.width, arguments=arguments)
            watched = OpenedFiles(**answer)
            with editing_notes(params.results_folder) as notes:
                notes.watched.setdefault(notebook, {})[model] = watched


def note_key(cache_key: CacheKey) -> None:
    """Write down what a key is made of, so that a later change can be named."""
    with editing_notes(cache_key.params.results_folder) as notes:
        notes.parts[cache_key.key] = _parts(cache_key)
        if cache_key.params.machine and cache_key.params.machine not in notes.machines:
            notes.machines.append(cache_key.params.machine)


def describe_change(record: Record, cache_key: CacheKey) -> str:
    """Say what differs between a stale record and the work that would be done now."""
    now = _parts(cache_key)
    before = read_notes(cache_key.params.results_folder).parts.get(key_of(record))
    if before is None:  # made by hand, or by the first release
        before = now | _parts_in_record(record)
    names = [name for name in now | before if before.get(name) != now.get(name) and name not in _DATA_SETTINGS]
    if "model" in names:
        names = [name for name in names if not name.startswith("file ")]
    if names:
        return some((_describe_part(name, before, now) for name in names), most=8)
    if not isinstance(record, TuningRecord) and same_method(record.environment.code) != cache_key.code:
        return f"the method, a step of {cache_key.notebook_name} or the model's code changed"
    return "its settings or code changed, and it does not record which"


def _parts(cache_key: CacheKey) -> dict[str, Any]:
    """Return a key's parts, with the data's settings. Those are in no key, but explain a changed fingerprint."""
    parts = cache_key.parts()
    return parts | cache_key.params.pick(DataSettings) if "fingerprint" in parts else parts


def _parts_in_record(record: Record) -> dict[str, Any]:
    """Return those parts of a key that its record holds too."""
    if isinstance(record, Result):
        settings = {name: value for name, value in record.params.items() if name not in ("device", "recipe", "seed")}
        return settings | {"fingerprint": record.data.fingerprint}
    if isinstance(record, TuningRecord):
        return {"fingerprint": record.data_fingerprint, "model": record.model, "tune.objective": record.objective}
    return {}


def _describe_part(name: str, before: dict[str, Any], now: dict[str, Any]) -> str:
    """Put the change of one part into words."""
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
        settings = sorted(other for other in _DATA_SETTINGS & before.keys() if before[other] != now.get(other))
        causes = some(_describe_part(other, before, now) for other in settings)
        return f"the data changed ({causes or 'its frames or crops'})"
    old = before.get(name, "its default")
    new = now.get(name, "its default")
    return f"{name} changed from {old} to {new}"


def facts_of(environment: Environment) -> Facts:
    """Return the hardware and software of a record. segbench's own version is no change of machine."""
    values = (environment.hardware, environment.host_cpu, environment.host_cores, environment.system)
    versions = {name: version for name, version in environment.versions.items() if name != "segbench"}
    return dict(zip(_HARDWARE, values, strict=True)) | {"the driver": environment.driver} | versions


def facts_here(params: Params, device: str, found: FoundDevice) -> Facts:
    """Return what a device runs on now. It is opened once a command. A login node knows only torch's version."""
    if found.facts is None:
        found.facts = {"the hardware": found.hardware, "torch": found.torch}
        if not found.is_elsewhere:
            try:
                found.facts = facts_of(Environment(**ask(params, device, "environment")))
            except SegbenchError as error:
                print(f"Could not check whether the driver of {device} has changed: {error}", flush=True)
    return found.facts


def is_complete(facts: Facts) -> bool:
    """Say whether the device itself was asked."""
    return "the driver" in facts


def host_of(facts: Facts) -> Facts:
    return {name: facts.get(name) for name in _HOST}


def differences(before: Facts, now: Facts) -> list[str]:
    """Put each fact that has changed into words."""
    return [f"{name} changed from {before[name]} to {now[name]}" for name in _differing(before, now)]


def is_same_machine(before: Facts, now: Facts) -> bool:
    """Say whether the hardware is the same, whatever its software."""
    return not set(_differing(before, now)) & set(_HARDWARE)


def _differing(before: Facts, now: Facts) -> list[str]:
    return [name for name in before if None not in (before[name], now.get(name)) and before[name] != now[name]]
