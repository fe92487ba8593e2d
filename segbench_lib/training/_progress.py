"""How far a run has come: what a checkpoint holds besides the weights, and how a restart takes it up."""

from typing import Any

from segbench_lib.records._result import Epoch
from segbench_lib.training._checkpoints import Checkpoints
from segbench_lib.training._clock import Clock
from segbench_lib.training._loop import Loop
from segbench_lib.training._monitor import Monitor, Watched


class Progress:
    def __init__(self, loop: Loop, clock: Clock, monitor: Monitor, checkpoints: Checkpoints):
        self._loop, self._clock, self._monitor, self._checkpoints = loop, clock, monitor, checkpoints
        self.history: list[Epoch] = []
        self.best: dict[str, Any] = {}
        self.resumed_at: list[int] = []

    def add(self, epoch: Epoch) -> None:
        """Take in a finished epoch, and save a checkpoint."""
        self._loop.schedule.end_epoch(epoch.val.loss)
        state = self._loop.engine.state()
        if all(epoch.val.mean_iou > earlier.val.mean_iou for earlier in self.history):
            self.best = {"epoch": epoch.epoch, "model": state["model"]}
        self.history.append(epoch)
        if self._loop.engine.team.leads:
            state |= {
                "best": self.best,
                "history": [finished.model_dump() for finished in self.history],
                "parts_s": dict(self._clock.parts_s),
                "total_s": self._clock.total_s(),
                "watched": self._monitor.seen.model_dump(),
                "resumed_at": list(self.resumed_at),
            }
            self._checkpoints.save(epoch.epoch, state)

    def resume(self) -> bool:
        """Go on from the latest sound checkpoint, if there is one."""
        team = self._loop.engine.team
        if not (state := team.gather(self._checkpoints.latest() if team.leads else None)[0]):
            return False
        self._loop.engine.load_state(state)
        self.history, self.best = [Epoch.model_validate(epoch) for epoch in state["history"]], state["best"]
        for epoch in self.history:  # the schedule is a function of the losses so far
            self._loop.schedule.end_epoch(epoch.val.loss)
        self._clock.carry_over(state["parts_s"], state["total_s"])
        # Only the first card's readings are saved, so the others take its earlier energy as their own.
        self._monitor.seen = Watched.model_validate(state["watched"])
        self.resumed_at = [*state["resumed_at"], len(self.history)]
        return True
