"""How far training has come, and its checkpoints, which load on any device and survive a kill while being written."""

import pickle
import zipfile
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from segbench_lib.errors import DamagedCheckpoint
from segbench_lib.files import check_format, replacing
from segbench_lib.records.schema import Epoch
from segbench_lib.training.loop import Loop
from segbench_lib.training.monitor import MonitorState
from segbench_lib.training.timing import add_parts

CHECKPOINT_FORMAT = 1
_ENGINE_KEYS = ("model", "optimizer", "scaler")


@dataclass(frozen=True)
class Progress:
    """How far training has come. It never changes: each finished epoch gives the next one, and a checkpoint."""

    history: tuple[Epoch, ...] = ()
    engine: dict[str, Any] = field(default_factory=dict)  # its state after the last epoch, on the host
    best: dict[str, Any] = field(default_factory=dict)  # the epoch and weights of the best validation mIoU
    parts_s: Mapping[str, float] = field(default_factory=dict)  # of these epochs, and all of earlier processes
    monitor_state: MonitorState = field(default_factory=MonitorState)
    resumed_at: tuple[int, ...] = ()

    def after(self, epoch: Epoch, engine: dict[str, Any], monitor_state: MonitorState) -> "Progress":
        """Return the progress with one more epoch."""
        is_best = all(epoch.val.mean_iou > earlier.val.mean_iou for earlier in self.history)
        return replace(
            self,
            history=(*self.history, epoch),
            engine=engine,
            best={"epoch": epoch.epoch, "model": engine["model"]} if is_best else self.best,
            monitor_state=monitor_state.model_copy(deep=True),
        )

    def with_time(self, parts_s: Mapping[str, float]) -> "Progress":
        """Return the progress with more seconds spent."""
        return replace(self, parts_s=add_parts(self.parts_s, parts_s))

    def resumed(self) -> "Progress":
        """Return the progress with a note that training was restarted here."""
        return replace(self, resumed_at=tuple(sorted({*self.resumed_at, len(self.history)})))

    def restore(self, loop: Loop) -> None:
        """Bring a fresh loop to this point."""
        loop.engine.load_state(self.engine)
        for epoch in self.history:  # the schedule is a function of the losses so far
            loop.schedule.end_epoch(epoch.val.loss)

    def to_checkpoint(self) -> dict[str, Any]:
        return self.engine | {
            "best": self.best,
            "history": [epoch.model_dump() for epoch in self.history],
            "parts_s": dict(self.parts_s),
            "total_s": sum(self.parts_s.values()),
            "watched": self.monitor_state.model_dump(),
            "resumed_at": list(self.resumed_at),
        }

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any]) -> "Progress":
        uncovered_s = max(0.0, state["total_s"] - sum(state["parts_s"].values()))
        return cls(
            history=tuple(Epoch.model_validate(epoch) for epoch in state["history"]),
            engine={key: state[key] for key in _ENGINE_KEYS},
            best=state["best"],
            parts_s=add_parts(state["parts_s"], {"other": uncovered_s}),
            monitor_state=MonitorState.model_validate(state["watched"]),
            resumed_at=tuple(state["resumed_at"]),
        )


class Checkpoints:
    """`epoch_<n>.pt` for the last two finished epochs, and at the end `best.pt`."""

    def __init__(self, folder: Path, in_background: bool):
        self.folder = folder
        self.best_path = folder / "best.pt"
        self._in_background = in_background
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self.damaged: list[str] = []

    def save(self, epoch: int, state: dict[str, Any]) -> None:
        """Write an epoch's checkpoint. `state` must be a copy on the host, since training goes on meanwhile."""

        def write() -> None:
            _write(self.folder / f"epoch_{epoch}.pt", state)
            for number, path in self._epochs():
                if number not in (epoch, epoch - 1):
                    path.unlink()

        self.wait()
        self._pending = self._writer.submit(write)
        if not self._in_background:
            self.wait()

    def wait(self) -> None:
        """Wait until the last checkpoint is on disk. A full disk surfaces here."""
        pending = self._pending
        if pending:
            pending.exception()  # an interrupt during this wait leaves the write pending
            self._pending = None
            pending.result()

    def latest(self) -> dict[str, Any] | None:
        """Read the newest checkpoint that is whole. The names of the others are added to `damaged`."""
        for _, path in sorted(self._epochs(), reverse=True):
            try:
                return read_checkpoint(path)
            except DamagedCheckpoint:
                self.damaged.append(path.name)
        return None

    def save_best(self, state: dict[str, Any]) -> Path:
        _write(self.best_path, state)
        return self.best_path

    def drop_epochs(self) -> None:
        """Delete all but `best.pt`."""
        for path in [path for _, path in self._epochs()] + list(self.folder.glob(".*.partial")):
            path.unlink()

    def _epochs(self) -> list[tuple[int, Path]]:
        """Return the number and the file of each epoch's checkpoint."""
        numbers = {path: path.stem.removeprefix("epoch_") for path in self.folder.glob("epoch_*.pt")}
        return [(int(number), path) for path, number in numbers.items() if number.isdecimal()]


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint onto the CPU. A damaged one, or one from a later release, is refused."""
    try:
        with zipfile.ZipFile(path) as zipped:  # torch.load does not look at the checksums
            if zipped.testzip():
                raise zipfile.BadZipFile
        state = torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError, OSError):
        raise DamagedCheckpoint(f"{path} is damaged. Copy it again, or train the run again.") from None
    check_format(path, state, CHECKPOINT_FORMAT)
    return state


def _write(path: Path, state: dict[str, Any]) -> None:
    try:
        with replacing(path) as file:
            # Gaudi's lazy mode would switch to protocol 4, which weights_only refuses elsewhere.
            torch.save({"format": CHECKPOINT_FORMAT, **state}, file, pickle_protocol=2)
    except RuntimeError as error:  # torch hides a failed write behind an assertion of its own
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
