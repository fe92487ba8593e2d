"""The trials of a study, shared between workers: one file a trial, claimed by a lock that dies with its worker.

Every worker walks the same plan and takes whichever trial is free. So there is no coordinator to lose, and
a rerun is just one more worker.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from segbench_lib._errors import InputError
from segbench_lib._files import locked, read_json, write_json
from segbench_lib.records import _folder
from segbench_lib.records._result import Stored
from segbench_lib.records._tuning import TUNING_FORMAT, Trial

# Given a slot's number and a way to note the time spent so far, runs it. None means that the budget is spent.
Work = Callable[[int, Callable[[float], None]], Trial | None]


class _Entry(Stored):
    format: int = TUNING_FORMAT
    trial: Trial | None


class Ledger:
    def __init__(self, folder: Path | None):
        """With no folder, trials live in memory, for one worker."""
        self._folder = folder
        self._known: dict[str, Trial | None] = {}

    def finished(self, slots: Sequence[str]) -> list[Trial]:
        return [trial for slot in slots if self._is_done(slot) and (trial := self._known[slot])]

    def complete(self, slots: Sequence[str], work: Work) -> list[Trial]:
        """Return once every slot is done, by this worker or another."""
        while waiting := [number for number, slot in enumerate(slots) if not self._is_done(slot)]:
            if not sum(self._try(slots[number], number, work) for number in waiting):
                time.sleep(0.2)
        return self.finished(slots)

    def _try(self, slot: str, number: int, work: Work) -> bool:
        if self._folder is None:
            self._known[slot] = work(number, lambda _: None)
            return True
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self._folder / "locks" / slot, 0, "taken"))
            except InputError:
                return False
            if self._is_done(slot):
                return True
            # What a killed attempt had spent is charged to the one that finishes.
            progress = self._folder / "locks" / f"{slot}.spent"
            lost_s = read_json(progress) if progress.exists() else 0.0
            if trial := work(number, lambda spent_s: write_json(progress, lost_s + spent_s)):
                trial.device_s += lost_s
            write_json(self._folder / "trials" / f"{slot}.json", _Entry(trial=trial).model_dump(mode="json"))
            progress.unlink(missing_ok=True)
            return True

    def _is_done(self, slot: str) -> bool:
        if slot not in self._known and self._folder and (path := self._folder / "trials" / f"{slot}.json").exists():
            self._known[slot] = _folder.read(path, _Entry).trial
        return slot in self._known
