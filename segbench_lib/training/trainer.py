"""A network in training on a device, with its instruments. Every timed figure of a run or a launch is read here."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import nn

from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError, RunError
from segbench_lib.interference import InterferenceWatch
from segbench_lib.params import Params
from segbench_lib.records import Kernel, Latency, Load, Recipe, Scores, Spread, TestScores, TimedEpoch
from segbench_lib.training import probes
from segbench_lib.training.distributed import ProcessGroup
from segbench_lib.training.engine import GRAPH_CALLS, Engine
from segbench_lib.training.loaders import open_loader
from segbench_lib.training.loop import Loop
from segbench_lib.training.metrics import final_scores, scores
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.timing import Clock


@dataclass(frozen=True)
class RunConfig:
    """What is to be trained, and where. Nothing in it changes, so a trainer can be built from it any number of times."""

    device: Device
    group: ProcessGroup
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


class Trainer:
    """All that an interrupt can leave half changed. After any failure a trainer is thrown away, never repaired."""

    def __init__(self, config: RunConfig, monitor: Monitor, clock: Clock):
        """Build, then compile, fill caches and start workers. The weights are those of `config.network` again after."""
        self._config = config
        self._monitor = monitor
        device, dataset = config.device, config.dataset
        with clock.part("setup"):
            gc.collect()
            device.release_memory()
            monitor.start_afresh()
            classes = len(dataset.info.classes)
            self.engine = Engine(
                device, config.network, classes, config.params, config.recipe, config.group, config.has_idle_weights
            )
            self.loop = Loop(
                self.engine, open_loader(dataset, device, config.recipe), dataset, config.params, config.seed
            )
        with monitor.memory("warm_up"), clock.part("warm_up"):
            self.loop.warm_up()
            device.release_memory()  # what compiling left cached is no part of training's peak
            batch = self.loop.first_batch()
            self.engine.start_training()
            step_s = min(clock.time(lambda: self.engine.step(*batch)) for _ in range(2))
            self.engine.rewind()
        self.step_s = config.group.gather(step_s)[0]  # rough, for planning; the same on every card
        self._own_pids = config.group.processes_here()

    def train(
        self, clock: Clock, epoch: int, steps: int | None = None, on_step: Callable[[], object] | None = None
    ) -> tuple[TimedEpoch, Scores]:
        """An epoch, counted from 0, or its first `steps`."""
        batches = self.loop.epoch_batches(epoch)[:steps]
        self.loop.loader.waited_s = 0.0
        watch = InterferenceWatch(self._own_pids)
        with self._monitor.memory("train"):
            start = clock.now()
            loss, confusion = self.loop.train(epoch, range(len(batches)), on_step)
            train_s = clock.now() - start
        load = self._worst(self._monitor.load(watch))
        waited_s = self.loop.loader.waited_s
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
        dataset, info = self._config.dataset, self._config.dataset.info
        with self._monitor.memory("test"):
            start = clock.now()
            loss, confusion = self.loop.evaluate("test")
            seconds = clock.now() - start
        self._check(loss, confusion, "test")
        if not np.array_equal(confusion.sum(1), dataset.class_pixels("test")):
            raise RunError(f"{self._config.device.name} miscounted the test pixels, so its scores cannot be trusted.")
        pixels = info.samples["test"] * info.crop_height * info.crop_width
        return final_scores(loss, confusion, pixels, best_epoch), info.samples["test"] / seconds

    def time_steps(self, clock: Clock) -> StepTimes:
        batch = self.loop.first_batch()
        with self._undone():
            watch = InterferenceWatch(self._own_pids)
            alone_ms, window_ms = probes.time_steps(self.engine, clock, batch, self._config.params.probe_steps)
            return StepTimes(alone_ms, window_ms, self._worst(self._monitor.load(watch)))

    def trace_steps(self, path: Path) -> list[Kernel]:
        with self._undone():
            return probes.trace_steps(self.engine, self.loop.first_batch(), path)

    def time_inference(self, clock: Clock) -> list[Latency]:
        self._config.device.release_memory()  # what other probes left cached is no part of this peak
        images = self.loop.first_batch()[0]
        self.engine.start_evaluating()
        batches = [images[:size].clone() for size in sorted({1, len(images)})]
        for batch in batches * GRAPH_CALLS:
            self.engine.predict(batch)  # compiling takes memory of its own
        found, seconds = [], self._config.params.latency_seconds
        with self._monitor.memory("inference"):
            for batch in batches:
                for with_transfer in (False, True):
                    watch = InterferenceWatch(self._own_pids)
                    latency = probes.time_inference(self.engine, clock, batch, with_transfer, seconds)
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
        return max(self._config.group.gather(load), key=lambda found: len(found.signs))

    def _check(self, loss: float, confusion: np.ndarray, stage: str, epoch: int | None = None) -> None:
        if not confusion.any():
            raise InputError(f"The {stage} crops hold no labelled pixel. Enlarge the crop, or check `ignore`.")
        if not math.isfinite(loss):
            when = "" if epoch is None else f" in epoch {epoch + 1}"
            raise RunError(
                f"The {stage} loss is not finite{when}: training has diverged. "
                f"Lower learning_rate (now {self._config.params.learning_rate:g}), or add warmup_epochs."
            )
