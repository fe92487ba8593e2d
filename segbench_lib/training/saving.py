"""Where a run's files go: its checkpoints, and its record beside those of other experiments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from segbench_lib.files import digest
from segbench_lib.records import legacy
from segbench_lib.records.schema import Environment, Result
from segbench_lib.records.stamp import checkpoint_folders
from segbench_lib.records.store import read_if_sound
from segbench_lib.training.recorder import RunLabel


def checkpoints_folder(folder: Path, label: RunLabel, plain_name: str, cards: int, made_on: Environment) -> Path:
    """Return the folder in which a run was begun, or else a new one. `plain_name` is the run's without its model."""
    ending = label.stamp.unfinished_id(label.lasting_name, made_on)
    begun = checkpoint_folders(folder, plain_name, ending)
    if not label.stamp.attempt(label.lasting_name):
        earlier = legacy.unfinished_id(label.stamp.key, cards, made_on.hardware, made_on.versions["torch"])
        begun += checkpoint_folders(folder, plain_name, earlier)
    return begun[0] if begun else folder / "checkpoints" / f"{label.name}-{ending}"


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
