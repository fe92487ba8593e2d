"""Where each finished run or sweep belongs: in the results folder, in `baseline/` or in `superseded/`."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from segbench_lib.errors import some
from segbench_lib.files import digest
from segbench_lib.pipeline.changes import Facts, differences, facts_of, finished_at, is_complete
from segbench_lib.records.schema import Result
from segbench_lib.records.store import (
    candidates_file,
    checkpoints_id_of,
    device_slug,
    new_superseded,
    read_if_sound,
    set_aside,
)
from segbench_lib.records.sweep import SweepRecord

_REDONE = "-redone"
_NAMING_FACTS = ("the hardware", "torch")


@dataclass
class CachedResult:
    """A record and the files that go with it."""

    path: Path
    record: Result | SweepRecord
    name: str = ""  # what the profile calls it now
    change: str | None = None  # that made it stale
    other_machine: str | None = None  # a machine's name that no command in this folder has given

    @property
    def device(self) -> str:
        return self.record.run.device if isinstance(self.record, Result) else self.record.device

    @property
    def facts(self) -> Facts:
        return facts_of(self.record.environment)

    def path_in(self, folder: Path) -> Path:
        return folder / (f"results_{self.name}.json" if isinstance(self.record, Result) else f"{self.name}.json")


class ResultCache:
    """Moves the records of a results folder between its three places, and says what it has moved."""

    def __init__(self, folder: Path):
        self.folder = folder
        self._moves: dict[tuple[str, str], list[str]] = defaultdict(list)

    def read(self, pattern: str, kind: type[Result] | type[SweepRecord]) -> list[CachedResult]:
        """Read the records in all three places. A damaged one in the folder itself is set aside."""
        items = []
        for place in ("", "baseline/*/", "superseded/*/"):
            for path in sorted(self.folder.glob(place + pattern)):
                record = read_if_sound(path, kind)
                if record:
                    items.append(CachedResult(path, record, name_in(path)))
                elif not place:
                    self.set_aside(path, "the record is damaged")
        return items

    def arrange(self, items: list[CachedResult], here: dict[str, Facts]) -> None:
        """Move each record to where it belongs, and drop the stale from `items`. `here` describes each device now."""
        for item in items:
            if item.change and not self._lies_in(item, "superseded"):
                self.set_aside(item.path, item.change)
            elif item.path.parent == self.folder:
                changes = self._differences(item, here.get(item.device, {}))
                if changes:
                    self._set_aside_unfinished(item, here[item.device])
                    self._keep_as_baseline(item, changes)
        items[:] = [item for item in items if not item.change]
        current = {name_in(item.path): item for item in items if item.path.parent == self.folder}
        for name, item in list(current.items()):
            if not item.path_in(self.folder).exists():
                self._move(item, self.folder)
                current[item.name] = current.pop(name)
        self._bring_back(items, current, here)

    def set_aside(self, record: Path, reason: str) -> None:
        _move(record, new_superseded(self.folder) / record.name)
        self._moves["to superseded/", reason].append(name_in(record))

    def redo(self, record: Path, *unfinished: Path) -> None:
        """Set work aside for good. Its weights go with it, since the new run writes where they lie."""
        target = new_superseded(self.folder, _REDONE)
        if record.exists():
            _move(record, target / record.name, with_weights=True)
            self._moves["to superseded/", "--redo was given"].append(name_in(record))
        for path in unfinished:
            _rename(path, target / path.relative_to(self.folder))

    def print_moves(self) -> None:
        for (where, reason), names in self._moves.items():
            print(f"Moved {some(dict.fromkeys(names), most=3)} {where}: {reason}.", flush=True)
        self._moves.clear()

    def is_reported(self, item: CachedResult) -> bool:
        return not self._lies_in(item, "superseded")

    def _bring_back(self, items: list[CachedResult], current: dict[str, CachedResult], here: dict[str, Facts]) -> None:
        """Move back the newest record of each run that fits the settings and the machine again."""
        redone = set()
        for item in sorted(items, key=lambda item: (finished_at(item.record), item.path), reverse=True):
            if item.path.parent == self.folder:
                continue
            facts = here.get(item.device, {})
            is_known = is_complete(facts)
            is_baseline = self._lies_in(item, "baseline")
            if not is_known and item.name in current:  # on a cluster, the newest run says what the nodes have
                facts = current[item.name].facts
            changes = self._differences(item, facts)
            if changes:
                if not is_baseline and not item.path_in(self._baseline_of(item)).exists():
                    self._keep_as_baseline(item, changes)
            elif item.path.parent.name.endswith(_REDONE):
                redone.add(item.name)
            elif item.name not in current and item.name not in redone and (is_known or not is_baseline):
                self._move(item, self.folder)
                current[item.name] = item
                self._moves["back", "settings, data, code and machine are again the same"].append(item.name)

    def _differences(self, item: CachedResult, facts: Facts) -> list[str]:
        named = [f"made on the machine '{item.other_machine}'"] if item.other_machine and facts else []
        return named + differences(item.facts, facts)

    def _keep_as_baseline(self, item: CachedResult, changes: list[str]) -> None:
        target = self._baseline_of(item)
        if item.path_in(target).exists():
            self.set_aside(item.path_in(target), "a later run on the same machine takes its place as a baseline")
        self._move(item, target)
        self._moves[f"to baseline/{target.name}/, which the report still shows", some(changes)].append(item.name)

    def _set_aside_unfinished(self, item: CachedResult, facts: Facts) -> None:
        """Set aside what the old machine began. It is named by card and torch alone, so a new driver would take it."""
        if isinstance(item.record, Result) and all(facts.get(name) == item.facts.get(name) for name in _NAMING_FACTS):
            device = device_slug(item.device)
            ending = checkpoints_id_of(item.record)
            begun = {path.parent for path in self.folder.glob(f"checkpoints/*{device}_*-{ending}/epoch_*.pt")}
            set_aside(self.folder / candidates_file(item.device, ending), *begun)

    def _baseline_of(self, item: CachedResult) -> Path:
        return self.folder / "baseline" / digest(item.facts, item.other_machine)[:8]

    def _lies_in(self, item: CachedResult, place: str) -> bool:
        return item.path.parent.parent == self.folder / place

    def _move(self, item: CachedResult, folder: Path) -> None:
        _move(item.path, item.path_in(folder), with_weights=True)
        item.path = item.path_in(folder)


def name_in(record: Path) -> str:
    return record.stem.removeprefix("results_")


def retimings(record: Path) -> list[Path]:
    """Return the launches that timed a run again, in their order."""
    prefix = f"retimed_{name_in(record)}_"
    paths = [path for path in record.parent.glob("retimed_*.json") if path.stem.removeprefix(prefix).isdecimal()]
    return sorted(paths, key=lambda path: int(path.stem.removeprefix(prefix)))


def _move(record: Path, target: Path, with_weights: bool = False) -> None:
    """Move a record with its files. The record goes last, so the next command finishes a move that is cut short."""
    old = name_in(record)
    new = name_in(target)
    names = [f"02_train_{old}.ipynb", f"03_{old}.ipynb", f"{old}.log", f"trace_{old}.json"]
    files = [record.with_name(name) for name in names] + retimings(record)
    for path in record.parent.glob("02_train_*.ipynb"):
        if path.name.startswith((f"02_train_{old}_retimed", f"02_train_{old}_rank")):
            files.append(path)
    result = read_if_sound(record, Result) if with_weights and record.name.startswith("results_") else None
    if result:
        files.append(record.parent / "checkpoints" / f"{old}-{checkpoints_id_of(result)}")
    for path in files:
        _rename(path, target.parent / path.relative_to(record.parent).with_name(path.name.replace(old, new, 1)))
    _rename(record, target)
    _remove_if_empty(record.parent / "checkpoints", record.parent)


def _rename(path: Path, target: Path) -> None:
    """Rename a file, if it exists. One in its way is set aside."""
    if path.exists():
        if target.exists():
            set_aside(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
