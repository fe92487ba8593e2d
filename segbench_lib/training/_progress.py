"""How far training has come. A value that never changes: each finished epoch gives the next, and a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from segbench_lib.records import Epoch
from segbench_lib.training._clock import added
from segbench_lib.training._loop import Loop
from segbench_lib.training._monitor import Watched

_ENGINE_KEYS = ("model", "optimizer", "scaler")


@dataclass(frozen=True)
class Progress:
    history: tuple[Epoch, ...] = ()
    engine: dict[str, Any] = field(default_factory=dict)  # its state after the last epoch, on the host
    best: dict[str, Any] = field(default_factory=dict)  # the epoch and weights of the best validation mIoU
    parts_s: Mapping[str, float] = field(default_factory=dict)  # of these epochs, and all of earlier processes
    watched: Watched = field(default_factory=Watched)
    resumed_at: tuple[int, ...] = ()

    def after(self, epoch: Epoch, engine: dict[str, Any], watched: Watched) -> "Progress":
        is_best = all(epoch.val.mean_iou > earlier.val.mean_iou for earlier in self.history)
        return replace(
            self,
            history=(*self.history, epoch),
            engine=engine,
            best={"epoch": epoch.epoch, "model": engine["model"]} if is_best else self.best,
            watched=watched.model_copy(deep=True),
        )

    def charged(self, parts_s: Mapping[str, float]) -> "Progress":
        return replace(self, parts_s=added(self.parts_s, parts_s))

    def resumed(self) -> "Progress":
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
            "watched": self.watched.model_dump(),
            "resumed_at": list(self.resumed_at),
        }

    @classmethod
    def from_checkpoint(cls, state: dict[str, Any]) -> "Progress":
        return cls(
            history=tuple(Epoch.model_validate(epoch) for epoch in state["history"]),
            engine={key: state[key] for key in _ENGINE_KEYS},
            best=state["best"],
            parts_s=added(state["parts_s"], {"other": max(0.0, state["total_s"] - sum(state["parts_s"].values()))}),
            watched=Watched.model_validate(state["watched"]),
            resumed_at=tuple(state["resumed_at"]),
        )
