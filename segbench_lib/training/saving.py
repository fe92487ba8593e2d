"""Putting a record in its folder: nothing is lost, saving twice changes nothing, and the user is told where it is."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from segbench_lib.files import digest, from_project
from segbench_lib.records.schema import Result, Stored
from segbench_lib.records.store import read_if_sound, write_record

_WHEN: dict[str, Any] = {"finished_at": True, "run": {"finished_at"}}


def save_record(path: Path, record: Stored, say: Callable[[str], None]) -> None:
    """Write a record unless the file holds it already. An earlier one is moved to superseded/."""
    if not _holds(path, record):
        if path.exists():
            say(f"moves the earlier {path.name} to {from_project(path.parent / 'superseded')}")
        write_record(path, record)
    say(f"saved {from_project(path)}")


def name_beside_others(folder: Path, result: Result, say: Callable[[str], None]) -> str:
    """Return the run's name, with a suffix if another experiment's record has it. Both are then kept."""
    path = folder / f"results_{result.run.name}.json"
    earlier = read_if_sound(path, Result)
    if earlier is None:
        return result.run.name
    ours = _experiment(result)
    theirs = _experiment(earlier)
    if ours == theirs:
        return result.run.name
    changes = [f"{key} {value}, not {theirs[key]}" for key, value in ours.items() if theirs.get(key, value) != value]
    said = "; ".join(change for change in changes if not change.startswith("key ")) or "other code"
    say(f"keeps {path.name} beside this run, which has {said}. 05_report shows both.")
    return f"{result.run.name}_{digest(ours)[:6]}"


def _experiment(result: Result) -> dict[str, Any]:
    """Return all that makes a record another experiment, and not a repeat."""
    made_on = result.environment
    return result.params | {
        "data": result.data.fingerprint,
        "machine": made_on.machine,
        "hardware": made_on.hardware,
        "torch": made_on.versions.get("torch"),
        "key": result.run.key,
    }


def _holds(path: Path, record: Stored) -> bool:
    """Say whether a file holds this record, whenever it was finished."""
    stored = read_if_sound(path, type(record))
    return stored is not None and stored.model_dump(exclude=_WHEN) == record.model_dump(exclude=_WHEN)
