"""The trials of a study, shared between workers: one file a trial, claimed by a lock that dies with its worker.

Every worker walks the same plan and takes whichever trial is free. So there is no coordinator to lose, and
a rerun, after an interrupt or not, is just one more worker.
"""

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from segbench_lib.errors import InputError
from segbench_lib.files import locked, read_json, write_json
from segbench_lib.records import Trial, TrialFile, read_record

# Told the time that a trial has spent so far, it answers with that of each other trial under way in its phase.
Meter = Callable[[float], list[float]]
# Runs the slot of that number. None means that there is nothing left to try, or no budget to try it with.
Work = Callable[[int, Meter], Trial | None]
METER_EVERY_S = 0.2  # a write waits for the disk, which a tiny network's validations should not


class Ledger:
    def __init__(self, folder: Path | None, on_trial: Callable[[str, Trial], None] = lambda slot, trial: None):
        """With no folder, trials live in memory, for one worker."""
        self._folder = folder
        self._on_trial = on_trial
        self._known: dict[str, Trial | None] = {}

    def has_begun(self, strategy: str) -> bool:
        return self._folder is not None and any(self._folder.glob(f"locks/{strategy}-*"))

    def matching(self, pattern: str) -> list[Trial]:
        paths = self._folder.glob(f"trials/{pattern}.json") if self._folder else ()
        return self.finished(sorted(path.stem for path in paths))

    def finished(self, slots: Sequence[str]) -> list[Trial]:
        if self._folder:  # one listing, since a grid may have many thousands of slots
            with suppress(FileNotFoundError):
                listed = set(os.listdir(self._folder / "trials"))  # noqa: PTH208
                slots = [slot for slot in slots if f"{slot}.json" in listed and self._is_done(slot)]
        return [trial for slot in slots if (trial := self._known.get(slot))]

    def complete(self, slots: Sequence[str], work: Work) -> list[Trial]:
        """Return once every slot is done, by this worker or another."""
        while waiting := [number for number, slot in enumerate(slots) if not self._is_done(slot)]:
            if not sum(self._try(slots[number], number, work) for number in waiting):
                time.sleep(0.2)
        return self.finished(slots)

    def _try(self, slot: str, number: int, work: Work) -> bool:
        if self._folder is None:
            self._known[slot] = work(number, lambda _: [])
            return True
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self._folder / "locks" / slot, 0, "taken"))
            except InputError:
                return False
            if self._is_done(slot):
                return True
            # What an interrupted attempt had spent is charged to the one that finishes.
            progress = self._folder / "running" / f"{slot}.json"
            lost_s = sum(read_json(progress).values()) if progress.exists() else 0.0
            if trial := work(number, self._meter(progress, lost_s)):
                trial.lost_s += lost_s
                trial.device_s += lost_s
            write_json(self._folder / "trials" / f"{slot}.json", TrialFile(trial=trial).model_dump(mode="json"))
            progress.unlink(missing_ok=True)
        self._known[slot] = trial
        if trial:
            self._on_trial(slot, trial)
        return True

    def _meter(self, progress: Path, lost_s: float) -> Meter:
        phase = progress.stem.rpartition("-")[0]
        others_s: list[float] = []
        written_at = -math.inf

        def meter(spent_s: float) -> list[float]:
            nonlocal written_at
            if time.monotonic() - written_at >= METER_EVERY_S:
                if spent_s:
                    write_json(progress, {"lost_s": lost_s, "spent_s": spent_s})
                    written_at = time.monotonic()
                others_s.clear()
                for path in progress.parent.glob(f"{phase}-*.json"):
                    if path != progress and not self._is_done(path.stem):
                        with suppress(InputError):  # it ended just now
                            others_s.append(read_json(path)["spent_s"])
            return others_s

        return meter

    def _is_done(self, slot: str) -> bool:
        if slot not in self._known and self._folder and (path := self._folder / "trials" / f"{slot}.json").exists():
            self._known[slot] = read_record(path, TrialFile).trial
        return slot in self._known
