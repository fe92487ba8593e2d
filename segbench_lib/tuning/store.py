"""The trials of a study, shared between workers: one file a trial, claimed by a lock that dies with its worker.

Every worker walks the same list of slots, such as `grid-0` to `grid-8`, and takes whichever is free. So there is no
coordinator to lose, and a rerun, after an interrupt or not, is just one more worker. Optuna's storages give a trial's
number only when it starts, so a rerun could not retrace a search.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from segbench_lib.errors import InputError
from segbench_lib.files import locked, read_json, write_json
from segbench_lib.records.store import read_record
from segbench_lib.records.tuning import Trial, TrialFile
from segbench_lib.units import number

# Told the seconds that a trial has spent so far, it returns those of each other trial under way in its phase.
Heartbeat = Callable[[float], list[float]]
# Runs the slot of that index. None means that there is nothing left to try, or no budget to try it with.
RunSlot = Callable[[int, Heartbeat], Trial | None]
HEARTBEAT_S = 0.2  # a write waits for the disk, which a tiny network's validations should not


class TrialStore:
    """A study's folder: `trials/` holds the finished slots, `running/` the time spent so far, `locks/` the claims."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._done: dict[str, Trial | None] = {}

    def has_begun(self, strategy: str) -> bool:
        """Say whether any worker has ever claimed a slot of this strategy."""
        return any(self._folder.glob(f"locks/{strategy}-*"))

    def slots(self, pattern: str = "*") -> list[str]:
        """List the finished slots whose names match."""
        return sorted(path.stem for path in self._folder.glob(f"trials/{pattern}.json"))

    def finished(self, slots: Sequence[str]) -> list[Trial]:
        """Return the trials of those slots that are done."""
        listed = set(self.slots())  # one listing, since a grid may have many thousands of slots
        return list(filter(None, (self._done[slot] for slot in slots if slot in listed and self._is_done(slot))))

    def complete(self, slots: Sequence[str], run: RunSlot) -> list[Trial]:
        """Run the free slots, and return all their trials once every slot is done, by this worker or another."""
        while waiting := [index for index, slot in enumerate(slots) if not self._is_done(slot)]:
            if not sum(self._claim_and_run(slots[index], index, run) for index in waiting):
                time.sleep(0.2)
        return self.finished(slots)

    def _claim_and_run(self, slot: str, index: int, run: RunSlot) -> bool:
        """Run a slot and save its trial. Return False if another worker holds it."""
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
            trial = run(index, self._heartbeat(progress, lost_s))
            if trial:
                trial.lost_s += lost_s
                trial.device_s += lost_s
            write_json(self._folder / "trials" / progress.name, TrialFile(trial=trial).model_dump(mode="json"))
            progress.unlink(missing_ok=True)
        self._done[slot] = trial
        if trial:
            print(f"{slot}: {_describe(trial)}", flush=True)
        return True

    def _heartbeat(self, progress: Path, lost_s: float) -> Heartbeat:
        """Return the function through which a running trial keeps its progress file, and reads the others'."""
        phase = progress.stem.rpartition("-")[0]
        others_s: list[float] = []
        written_at = -math.inf

        def beat(spent_s: float) -> list[float]:
            nonlocal written_at
            if time.monotonic() - written_at >= HEARTBEAT_S:
                if spent_s:
                    write_json(progress, {"lost_s": lost_s, "spent_s": spent_s})
                    written_at = time.monotonic()
                others_s.clear()
                for path in progress.parent.glob(f"{phase}-*.json"):
                    if path != progress and not self._is_done(path.stem):
                        with suppress(InputError):  # it ended just now
                            others_s.append(read_json(path)["spent_s"])
            return others_s

        return beat

    def _is_done(self, slot: str) -> bool:
        """Say whether a slot is finished, reading its file if another worker has written one."""
        if slot not in self._done and (path := self._folder / "trials" / f"{slot}.json").exists():
            self._done[slot] = read_record(path, TrialFile).trial
        return slot in self._done


def _describe(trial: Trial) -> str:
    """Return the line that is printed when a trial ends."""
    settings = ", ".join(f"{name} {value}" for name, value in trial.settings.items())
    outcome = "trained" if trial.purpose == "baseline" else f"{trial.state} after {number(trial.epochs)} epochs"
    detail = trial.detail or f"mIoU {trial.best_miou:.3f}"
    lost = f", {number(trial.lost_s, 2)} of them on earlier attempts" if trial.lost_s else ""
    disturbed = f", disturbed ({', '.join(trial.signs)})" if trial.signs else ""
    return f"{settings}: {outcome}, {detail}, {number(trial.device_s, 2)} s{lost}{disturbed}"
