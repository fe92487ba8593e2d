"""Putting a record in its folder: nothing is lost, saving twice changes nothing, and the user is told where it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from segbench_lib.errors import InputError, NewerFormat
from segbench_lib.files import digest, from_project
from segbench_lib.records import Result, Stored, read_record, read_result, write_record

_WHEN: dict[str, Any] = {"finished_at": True, "run": {"finished_at"}}


def file_record(path: Path, record: Stored, say: Callable[[str], None]) -> None:
    if not _holds(path, record):
        if path.exists():
            say(f"moves the earlier {path.name} to {from_project(path.parent / 'superseded')}")
        write_record(path, record)
    say(f"saved {from_project(path)}")


def name_beside_others(folder: Path, result: Result, say: Callable[[str], None]) -> str:
    """The run's own name, unless another experiment's record has it: both are then kept, to be compared."""
    path = folder / f"results_{result.run.name}.json"
    try:
        earlier = read_result(path)
    except NewerFormat:
        raise
    except InputError:  # there is none, or it is damaged
        return result.run.name
    ours, theirs = _experiment(result), _experiment(earlier)
    if ours == theirs:
        return result.run.name
    changes = [f"{key} {value}, not {theirs[key]}" for key, value in ours.items() if theirs.get(key, value) != value]
    said = "; ".join(change for change in changes if not change.startswith("key ")) or "other code"
    say(f"keeps {path.name} beside this run, which has {said}. 05_report shows both.")
    return f"{result.run.name}_{digest(ours)[:6]}"


def _experiment(result: Result) -> dict[str, Any]:
    made_on = result.environment
    return result.params | {
        "data": result.data.fingerprint,
        "machine": made_on.machine,
        "hardware": made_on.hardware,
        "torch": made_on.versions.get("torch"),
        "key": result.run.key,
    }


def _holds(path: Path, record: Stored) -> bool:
    try:
        return read_record(path, type(record)).model_dump(exclude=_WHEN) == record.model_dump(exclude=_WHEN)
    except NewerFormat:
        raise
    except InputError:
        return False
