"""One benchmark run, in the steps that the training notebook shows, ending in a record."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from segbench_lib._errors import InputError, RunError
from segbench_lib._files import digest, locked
from segbench_lib._units import duration, plural
from segbench_lib.data import Dataset
from segbench_lib.devices._device import Device
from segbench_lib.models._build import build_model, describe
from segbench_lib.params._schema import MeasuringSettings, Params, TrainingSettings
from segbench_lib.records import _folder
from segbench_lib.records._keys import code_digest, run_key
from segbench_lib.records._result import (
    Candidate,
    Epoch,
    Identity,
    Kernel,
    Latency,
    Parity,
    Prediction,
    Recipe,
    Result,
    Spread,
    TestScores,
    Timing,
)
from segbench_lib.training import _probes, _recipes
from segbench_lib.training._checkpoints import Checkpoints
from segbench_lib.training._clock import Clock
from segbench_lib.training._engine import Engine
from segbench_lib.training._failures import explained
from segbench_lib.training._feeds import open_feed, settle_feed
from segbench_lib.training._gallery import gallery
from segbench_lib.training._loop import Loop
from segbench_lib.training._monitor import Monitor
from segbench_lib.training._parity import ParityCheck
from segbench_lib.training._progress import Progress
from segbench_lib.training._provenance import environment
from segbench_lib.training._scores import final_scores, scores
from segbench_lib.training._team import Team

_TRAINING_PARTS = ("data_wait", "steps", "validation", "checkpoints")


class Run:
    """Call `fit`, `test`, `time_steps` and `save` in that order; the other steps are optional."""

    def __init__(self, device: Device, dataset: Dataset, params: Params, recipe: str, seed: int):
        self._device, self._dataset, self._params, self._seed, self._recipe_name = (
            device,
            dataset,
            params,
            seed,
            recipe,
        )
        self._clock, self._team, self._monitor = Clock(device), Team(device), Monitor(device)
        self.name = _folder.run_name(
            device.name, recipe, seed, self._team.size, params.model if params.compare_models else None
        )
        self._key, self._code = run_key(params, dataset.info.fingerprint), code_digest(params.model)
        self._notes: list[str] = []
        self._candidates: list[Candidate] = []
        self._parity: Parity | None = None
        self._test: tuple[TestScores, float, list[Prediction]] | None = None
        self._steps: tuple[Spread, float, float] | None = None
        self._inference: list[Latency] = []
        self._kernels: list[Kernel] = []
        self._is_warm = False
        # Another card or another torch must not finish a run that this one began.
        self._setting = digest(self._key, self._team.size, device.hardware, str(torch.__version__))
        folder = params.results_folder / "checkpoints" / f"{self.name}-{self._setting}"
        self._checkpoints = Checkpoints(folder, in_background=device.kind != "cpu")
        self._held = ExitStack()
        if self._team.leads:  # the wait is for a kernel that outlives its killed parent by a few seconds
            self._held.enter_context(locked(folder / ".lock", 30, f"Another process is already running {self.name}."))

        info, classes = dataset.info, len(dataset.info.classes)
        with self._part("setup"):
            self._network = build_model(params.model, classes, params.width, seed)
            self.model = describe(params.model, self._network, classes, info.crop_height, info.crop_width)
        chosen = settle_feed(self._choose_recipe(), device, dataset, params.workers)
        with self._part("setup"):
            self._engine = Engine(device, self._network, classes, params, chosen, self._team)
            self._loop = Loop(self._engine, open_feed(dataset, device, chosen), dataset, params, seed)
        self.recipe = self._engine.recipe
        self._progress = Progress(self._loop, self._clock, self._monitor, self._checkpoints)
        if self._loop.batch_size < params.batch_size:
            self._notes.append(f"The batch holds {self._loop.batch_size} crops, since training has no more.")

    @property
    def history(self) -> list[Epoch]:
        return self._progress.history

    def check_parity(self) -> Parity | None:
        """One fixed batch's outputs and gradients against float64 on the CPU."""
        with self._part("probes"):
            self._parity = self._measure_parity(self.recipe)
        return self._parity

    def warm_up(self) -> None:
        """Compile, fill caches and start workers, on a clock of their own. The weights stay as they were."""
        if self._is_warm:
            return
        with self._part("warm_up", memory="warm_up"):
            self._loop.warm_up()
            self._device.release_memory()  # what parity and compiling left cached is no part of training's peak
            batch = self._loop.first_batch()
            self._engine.start_training()
            step_s = min(self._clock.time(lambda: self._engine.step(*batch)) for _ in range(2))
            self._engine.rewind()
        self._is_warm = True
        if self._progress.resume():
            self._say(f"resuming after epoch {len(self.history)}")
        self._notes += [f"Passed over the damaged checkpoint {name}." for name in self._checkpoints.damaged]
        # A validation batch costs about a third of a step.
        steps = (self._dataset.size("train") + self._dataset.size("val") / 3) / self._loop.batch_size
        left = self._params.epochs - len(self.history)
        self._say(f"estimate: about {duration(step_s * steps * left)} for {plural(left, 'epoch')}")

    def fit(self) -> list[Epoch]:
        """Train to the last epoch, from the last finished one. Every epoch ends in a checkpoint."""
        self.warm_up()
        for epoch in range(len(self.history), self._params.epochs):
            with self._monitor.power():
                found = self._train_epoch(epoch)
            with self._part("checkpoints"):
                self._progress.add(found)
            self._say(
                f"epoch {found.epoch}/{self._params.epochs}: loss {found.train.loss:.3f}, validation loss "
                f"{found.val.loss:.3f}, mIoU {found.val.mean_iou:.3f}, {found.samples / found.train_s:,.1f} samples/s"
            )
        with self._part("checkpoints"):
            self._checkpoints.wait()
        return self.history

    def test(self) -> TestScores:
        """Score the weights of the best validation mIoU on the test split."""
        self._require(len(self.history) == self._params.epochs, "fit")
        with self._part("test", memory="test"):
            self._engine.load_weights(self._progress.best["model"])
            start = self._clock.now()
            loss, confusion = self._loop.evaluate("test")
            seconds = self._clock.now() - start
        with self._part("test"):
            self._check(loss, confusion, "test")
            if not np.array_equal(confusion.sum(1), self._dataset.class_pixels("test")):
                raise RunError(f"{self._device.name} miscounted the test pixels, so its scores cannot be trusted.")
            info = self._dataset.info
            pixels = info.samples["test"] * info.crop_height * info.crop_width
            found = final_scores(loss, confusion, pixels, self._progress.best["epoch"])
            self._test = found, info.samples["test"] / seconds, gallery(self._loop, self._dataset)
        return found

    def time_steps(self) -> Spread:
        """Batch times from a synchronised probe, and the matrix rate that the device reaches."""
        self.warm_up()
        with self._part("probes"):
            batch, state = self._loop.first_batch(), self._engine.state()
            steps = _probes.time_steps(self._engine, self._clock, batch, self._params.probe_steps)
            if self._params.trace:
                path = (
                    self._params.results_folder
                    / f"trace_{self.name}{f'_rank{self._team.rank}' * bool(self._team.rank)}.json"
                )
                self._kernels = _probes.trace_steps(self._engine, batch, path)
            self._engine.load_state(state)  # the probe's steps are no part of training
            self._steps = *steps, _probes.matrix_tflops(self._device, self._clock, self.recipe)
        return steps[0]

    def time_inference(self) -> list[Latency]:
        """Latency at batch 1 and at the training batch, with and without the host transfer."""
        with self._part("probes"):
            images = self._loop.first_batch()[0]
            self._engine.start_evaluating()
            batches = [images[:size].clone() for size in sorted({1, len(images)})]
            for batch in batches:
                self._engine.predict(batch)  # compiling takes memory of its own
        with self._part("probes", memory="inference"):
            self._inference = [
                _probes.time_inference(self._engine, self._clock, batch, with_transfer, self._params.latency_seconds)
                for batch in batches
                for with_transfer in (False, True)
            ]
        return self._inference

    def save(self) -> Result:
        """Write the record, last and atomically. One that stood under its name is set aside."""
        result = self._result()
        if self._team.leads:
            with explained(self._device, self._loop.batch_size):
                self._checkpoints.save_best({**self._progress.best, "params": result.params})
                _folder.write(self._params.results_folder / f"results_{self.name}.json", result)
            self._checkpoints.drop_epochs()
        self._loop.feed.close()
        self._held.close()
        return result

    def _choose_recipe(self) -> Recipe:
        device, params = self._device, self._params
        recipe = _recipes.default_recipe(device, self._recipe_name, params)
        if self._recipe_name == "reference" or not _recipes.wants_autotune(device, params):
            return recipe
        path = (
            params.results_folder
            / "checkpoints"
            / f"candidates-{_folder.device_slug(device.name)}-{self._setting}.json"
        )
        batch_size = math.ceil(min(params.batch_size, self._dataset.size("train")) / self._team.size)

        def measure() -> list[Candidate]:
            return _recipes.time_candidates(
                device, self._network, self._dataset, params, batch_size, self._measure_parity
            )

        with self._part("autotune"):
            self._candidates = self._team.gather(_recipes.remembered(path, measure) if self._team.leads else [])[0]
        return _recipes.fastest(self._candidates)

    @cached_property
    def _parity_check(self) -> ParityCheck | None:
        if not (check := ParityCheck.if_possible(self._network, len(self._dataset.info.classes))):
            self._notes.append("Parity was not measured: the network does not run in float64 on 64x64 crops.")
        return check

    def _measure_parity(self, recipe: Recipe) -> Parity | None:
        return self._parity_check.measure(self._device, recipe) if self._parity_check else None

    def _train_epoch(self, epoch: int) -> Epoch:
        loop, parts_s, batches = self._loop, self._clock.parts_s, self._loop.epoch_batches(epoch)
        before = {name: parts_s[name] for name in _TRAINING_PARTS}
        title = f"{self.name} epoch {epoch + 1}/{self._params.epochs}"
        # On standard output, the epoch's line replaces its bar. JupyterLab would keep a red band for standard error.
        where: dict[str, Any] = {"file": sys.stdout} if self._team.leads else {"disable": True}
        loop.feed.waited_s = 0.0
        with (
            tqdm(total=len(batches), desc=title, unit="step", leave=False, mininterval=0.5, **where) as bar,
            self._part("steps", memory="train"),
        ):
            trained = loop.train(epoch, on_step=bar.update)
        train_s, waited_s = parts_s["steps"] - before["steps"], loop.feed.waited_s
        parts_s["steps"] -= waited_s
        parts_s["data_wait"] += waited_s
        self._check(*trained, "training", epoch + 1)
        with self._part("validation", memory="validation"):
            validated = loop.evaluate("val")
        self._check(*validated, "validation", epoch + 1)
        return Epoch(
            epoch=epoch + 1,
            train=scores(*trained),
            val=scores(*validated),
            learning_rate=loop.schedule.rate(epoch, len(batches) - 1, len(batches)),
            samples=sum(map(len, batches)),
            train_s=train_s,
            data_wait_s=waited_s,
            val_s=parts_s["validation"] - before["validation"],
            elapsed_s=sum(parts_s[name] for name in _TRAINING_PARTS),
        )

    def _result(self) -> Result:
        self._require(self._test is not None, "test")
        self._require(self._steps is not None, "time_steps")
        assert self._test and self._steps
        device, params = self._device, self._params
        energy, notes = self._monitor.energy(), self._notes + device.notes()
        joules = self._team.gather(energy.train_j if energy else None)
        if energy:
            energy.train_j = None if None in joules else sum(filter(None, joules))
        elif device.kind != "cpu":
            notes.append(f"Energy was not measured: {self._monitor.meter_problem}.")
        parts_s, total_s = dict(self._clock.parts_s), self._clock.total_s()
        return Result(
            run=Identity(
                name=self.name,
                device=device.name,
                recipe=self._recipe_name,
                seed=self._seed,
                cards=self._team.size,
                key=self._key,
                finished_at=_folder.now(),
            ),
            params=params.pick(TrainingSettings, MeasuringSettings)
            | {"device": device.name, "recipe": self._recipe_name, "seed": self._seed},
            recipe=self.recipe,
            candidates=self._candidates,
            environment=environment(device, self._code, self._engine.switches),
            data=self._dataset.info,
            model=self.model,
            history=self.history,
            timing=Timing(
                total_s=total_s,
                parts_s=parts_s | {"other": max(0.0, total_s - sum(parts_s.values()))},
                batch_size=self._loop.batch_size,
                train_samples_per_s=sum(e.samples for e in self.history) / sum(e.train_s for e in self.history),
                test_samples_per_s=self._test[1],
                step_ms=self._steps[0],
                window_step_ms=self._steps[1],
                matrix_tflops=self._steps[2],
                resumed_at_epochs=self._progress.resumed_at,
            ),
            memory=self._monitor.summary(self._loop.feed.resident_bytes),
            test=self._test[0],
            inference=self._inference,
            parity=self._parity,
            energy=energy,
            predictions=self._test[2],
            kernels=self._kernels,
            notes=notes,
        )

    @contextmanager
    def _part(self, name: str, memory: str | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(explained(self._device, self._params.batch_size))
            if memory:
                stack.enter_context(self._monitor.memory(memory))
            stack.enter_context(self._clock.part(name))
            yield

    def _check(self, loss: float, confusion: np.ndarray, stage: str, epoch: int | None = None) -> None:
        if not confusion.any():
            raise InputError(f"The {stage} crops hold no labelled pixel. Enlarge the crop, or check `ignore`.")
        if not math.isfinite(loss):
            raise RunError(
                f"The {stage} loss is not finite{f' in epoch {epoch}' * bool(epoch)}: training has diverged. "
                f"Lower learning_rate (now {self._params.learning_rate:g}), or add warmup_epochs."
            )

    def _require(self, done: bool, step: str) -> None:
        if not done:
            raise InputError(f"Call run.{step}() first.")

    def _say(self, text: str) -> None:
        if self._team.leads:
            print(f"{self.name} {text}", flush=True)
            with (
                explained(self._device, self._params.batch_size),
                (self._params.results_folder / f"{self.name}.log").open("a") as log,
            ):
                log.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}\n")
