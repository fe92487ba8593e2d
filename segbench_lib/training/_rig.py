"""A network in training on a device, with its instruments. Every timed figure of a run or a launch is read here."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from segbench_lib._load import LoadWatch
from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError, RunError
from segbench_lib.params import Params
from segbench_lib.records import Kernel, Latency, Load, Recipe, Scores, Spread, TestScores, TimedEpoch
from segbench_lib.training import _probes
from segbench_lib.training._clock import Clock
from segbench_lib.training._engine import GRAPH_CALLS, Engine
from segbench_lib.training._feeds import open_feed
from segbench_lib.training._loop import Loop
from segbench_lib.training._monitor import Monitor
from segbench_lib.training._scores import final_scores, scores
from segbench_lib.training._team import Team


@dataclass(frozen=True)
class Job:
    """What is to be trained, and where. Nothing in it changes, so a rig can be built from it any number of times."""

    device: Device
    team: Team
    dataset: Dataset
    params: Params
    network: nn.Module  # with its first weights, on the CPU
    recipe: Recipe
    seed: int
    has_idle_weights: bool = False

    @property
    def batch_size(self) -> int:
        return min(self.params.batch_size, self.dataset.size("train"))


@dataclass(frozen=True)
class StepTimes:
    alone_ms: Spread
    window_ms: float
    load: Load


class Rig:
    """All that an interrupt can leave half changed. After any failure a rig is thrown away, never repaired."""

    def __init__(self, job: Job, monitor: Monitor, clock: Clock):
        """Build, then compile, fill caches and start workers. The weights are those of `job.network` again after."""
        self._job = job
        self._monitor = monitor
        device, dataset = job.device, job.dataset
        with clock.part("setup"):
            gc.collect()
            device.release_memory()
            monitor.start_afresh()
            classes = len(dataset.info.classes)
            self.engine = Engine(device, job.network, classes, job.params, job.recipe, job.team, job.has_idle_weights)
            self.loop = Loop(self.engine, open_feed(dataset, device, job.recipe), dataset, job.params, job.seed)
        with monitor.memory("warm_up"), clock.part("warm_up"):
            self.loop.warm_up()
            device.release_memory()  # what compiling left cached is no part of training's peak
            batch = self.loop.first_batch()
            self.engine.start_training()
            step_s = min(clock.time(lambda: self.engine.step(*batch)) for _ in range(2))
            self.engine.rewind()
        self.step_s = job.team.gather(step_s)[0]  # rough, for planning; the same on every card
        self._family = job.team.processes_here()

    def train(
        self, clock: Clock, epoch: int, steps: int | None = None, on_step: Callable[[], object] | None = None
    ) -> tuple[TimedEpoch, Scores]:
        """An epoch, counted from 0, or its first `steps`."""
        batches = self.loop.epoch_batches(epoch)[:steps]
        self.loop.feed.waited_s = 0.0
        watch = LoadWatch(self._family)
        with self._monitor.memory("train"):
            start = clock.now()
            loss, confusion = self.loop.train(epoch, range(len(batches)), on_step)
            train_s = clock.now() - start
        load = self._worst(self._monitor.load(watch))
        waited_s = self.loop.feed.waited_s
        clock.parts_s["steps"] += train_s - waited_s
        clock.parts_s["data_wait"] += waited_s
        self._check(loss, confusion, "training", epoch)
        samples = sum(map(len, batches))
        timed = TimedEpoch(epoch=epoch + 1, samples=samples, train_s=train_s, data_wait_s=waited_s, load=load)
        return timed, scores(loss, confusion)

    def validate(self, clock: Clock, epoch: int) -> Scores:
        with self._monitor.memory("validation"), clock.part("validation"):
            loss, confusion = self.loop.evaluate("val")
        self._check(loss, confusion, "validation", epoch)
        return scores(loss, confusion)

    def test(self, clock: Clock, best_epoch: int) -> tuple[TestScores, float]:
        """The scores of the weights now loaded, and the samples a second."""
        dataset, info = self._job.dataset, self._job.dataset.info
        with self._monitor.memory("test"):
            start = clock.now()
            loss, confusion = self.loop.evaluate("test")
            seconds = clock.now() - start
        self._check(loss, confusion, "test")
        if not np.array_equal(confusion.sum(1), dataset.class_pixels("test")):
            raise RunError(f"{self._job.device.name} miscounted the test pixels, so its scores cannot be trusted.")
        pixels = info.samples["test"] * info.crop_height * info.crop_width
        return final_scores(loss, confusion, pixels, best_epoch), info.samples["test"] / seconds

    def time_steps(self, clock: Clock) -> StepTimes:
        batch = self.loop.first_batch()
        with self._undone():
            watch = LoadWatch(self._family)
            alone_ms, window_ms = _probes.time_steps(self.engine, clock, batch, self._job.params.probe_steps)
            return StepTimes(alone_ms, window_ms, self._worst(self._monitor.load(watch)))

    def trace_steps(self, path: Path) -> list[Kernel]:
        with self._undone():
            return _probes.trace_steps(self.engine, self.loop.first_batch(), path)

    def time_inference(self, clock: Clock) -> list[Latency]:
        self._job.device.release_memory()  # what other probes left cached is no part of this peak
        images = self.loop.first_batch()[0]
        self.engine.start_evaluating()
        batches = [images[:size].clone() for size in sorted({1, len(images)})]
        for batch in batches * GRAPH_CALLS:
            self.engine.predict(batch)  # compiling takes memory of its own
        found, seconds = [], self._job.params.latency_seconds
        with self._monitor.memory("inference"):
            for batch in batches:
                for with_transfer in (False, True):
                    watch = LoadWatch(self._family)
                    latency = _probes.time_inference(self.engine, clock, batch, with_transfer, seconds)
                    found.append(latency.model_copy(update={"load": self._monitor.load(watch)}))
        return found

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """A probe's steps are no part of training."""
        state = self.engine.state()
        yield
        self.engine.load_state(state)

    def _worst(self, load: Load) -> Load:
        """Cards train in step, so one that is disturbed holds back all."""
        return max(self._job.team.gather(load), key=lambda found: len(found.signs))

    def _check(self, loss: float, confusion: np.ndarray, stage: str, epoch: int | None = None) -> None:
        if not confusion.any():
            raise InputError(f"The {stage} crops hold no labelled pixel. Enlarge the crop, or check `ignore`.")
        if not math.isfinite(loss):
            when = "" if epoch is None else f" in epoch {epoch + 1}"
            raise RunError(
                f"The {stage} loss is not finite{when}: training has diverged. "
                f"Lower learning_rate (now {self._job.params.learning_rate:g}), or add warmup_epochs."
            )
