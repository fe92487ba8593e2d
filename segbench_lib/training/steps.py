"""The steps that whole runs and short launches share, each safe to interrupt and to call again.

A step works on the trainer, and keeps what it found only once it has ended. If it does not end, the trainer is dropped,
and the next step builds another. So an interrupt is a restart, and has no code of its own.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError, RunError
from segbench_lib.files import from_project
from segbench_lib.models import examine, first_network, refresh_code, source_digest
from segbench_lib.params import Params
from segbench_lib.records import (
    Identity,
    Kernel,
    Latency,
    Parity,
    Recipe,
    Spread,
    TimedEpoch,
    Timing,
    checkpoints_id,
    code_digest,
    run_key,
    run_name,
    utc_now,
)
from segbench_lib.training import autotune, probes
from segbench_lib.training.console import Console
from segbench_lib.training.distributed import ProcessGroup, world_size
from segbench_lib.training.engine import applicable
from segbench_lib.training.failures import explain_interrupt, explained
from segbench_lib.training.loaders import resident_bytes, with_usable_loader
from segbench_lib.training.losses import check_loss, class_weights
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.parity import parity_of
from segbench_lib.training.provenance import environment, model_libraries, recorded_settings
from segbench_lib.training.timing import Clock, added
from segbench_lib.training.trainer import RunConfig, StepTimes, Trainer

T = TypeVar("T")
_SOFTMAX = "The network ends in a softmax and the loss applies another, which slows learning. Return the logits."


@dataclass
class Findings:
    """What the steps have found. A step that is called again replaces its own entries."""

    parts_s: dict[str, dict[str, float]] = field(default_factory=dict)  # of each step that has ended
    notes: dict[str, str] = field(default_factory=dict)
    parity: Parity | None = None
    step_times: StepTimes | None = None
    matrix_tflops: float | None = None
    kernels: list[Kernel] = field(default_factory=list)
    inference: list[Latency] = field(default_factory=list)


class Steps:
    _rigs_begun = 0  # in this process

    def __init__(
        self, device: Device, dataset: Dataset, params: Params, recipe: str, seed: int, chosen: Recipe | None = None
    ):
        """`chosen` gives the settings that `recipe` stands for, where they are known already."""
        group, clock, info = ProcessGroup(device), Clock(device), dataset.info
        self.name = name_of(device, params, recipe, seed)
        self._recipe_name = recipe
        self._key = run_key(params, info.fingerprint)
        self._code = code_digest(params.model, params=params)
        refresh_code(params.model, params.loss)
        self._model_source = source_digest(params.model)
        self._setting = checkpoints_id(self._key, group.size, device.hardware, str(torch.__version__))
        self._console = Console(self.name, params.results_folder, group.is_rank_zero)
        self._monitor = Monitor(device)
        self._found = Findings()
        self._trainer: Trainer | None = None
        self._warm_ups: list[dict[str, float]] = []
        self._candidates = []
        classes = len(info.classes)
        with explained(device, params.batch_size):
            with clock.part("setup"):
                check_loss(params, classes)
                class_weights(params, dataset)  # a wrong number of them is refused before any autotuning
                network, weights_note = first_network(params, classes, seed)
                examined = examine(params.model, network, classes, info.crop_height, info.crop_width)
                self._settings = recorded_settings(params)
                self._libraries = model_libraries(params, network)
            if weights_note:
                self._found.notes["weights"] = weights_note
                self._console.say(weights_note)
            self.model, idle = examined.info, examined.idle_parameters
            if examined.gives_shares and ":" not in params.loss:
                self._found.notes["softmax"] = _SOFTMAX
                self._console.say(_SOFTMAX)
            if idle:
                self._found.notes["idle"] = f"{idle:,} parameters get no gradient: the loss does not depend on them."
            self._parity = parity_of(device, network, classes, params)
            if chosen is None and recipe == "tuned" and params.autotune != "off":
                with clock.part("autotune"):
                    self._candidates = autotune.autotune(
                        device, group, network, dataset, params, self._setting, self._parity
                    )
                chosen = autotune.fastest(self._candidates)
        chosen = chosen or autotune.default_recipe(device, recipe, params)
        self.recipe = applicable(with_usable_loader(chosen, device, dataset, params.workers), network)
        self._config = RunConfig(device, group, dataset, params, network, self.recipe, seed, has_idle_weights=idle > 0)
        if self._config.batch_size < params.batch_size:
            self._found.notes["batch"] = f"The batch holds {self._config.batch_size} crops, since training has no more."
        self._found.parts_s["setup"] = clock.spent()

    def check_parity(self) -> Parity | None:
        """One fixed batch's outputs and gradients against float64 on the CPU."""
        with self._step("check_parity", "probes"), self._monitor.aside():
            self._found.parity = self._parity(self.recipe)
        if not self._found.parity:
            self._found.notes["parity"] = (
                "Parity was not measured: the network does not run in float64 on 64x64 crops, or not twice alike."
            )
        return self._found.parity

    def warm_up(self) -> None:
        """Compile, fill caches and start workers, on a clock of their own. The weights stay as they were."""
        with self._working():
            self._ready()

    def time_steps(self) -> Spread | None:
        """Batch times from a synchronised probe, and the matrix rate that the device reaches."""
        config, found = self._config, self._found
        found.step_times = self._probe("step", lambda trainer, clock: trainer.time_steps(clock), together=True)
        if config.params.trace:
            rank = f"_rank{config.group.rank}" if config.group.rank else ""
            path = config.params.results_folder / f"trace_{self.name}{rank}.json"
            found.kernels = self._probe("trace", lambda trainer, _: trainer.trace_steps(path), together=True) or []
            if found.kernels:
                self._console.say(f"saved {from_project(path)}")
        found.matrix_tflops = self._probe(
            "matrix", lambda _, clock: probes.matrix_tflops(config.device, clock, self.recipe)
        )
        return found.step_times.alone_ms if found.step_times else None

    def time_inference(self) -> list[Latency]:
        """Latency at batch 1 and at the training batch, with and without the host transfer."""
        self._found.inference = self._probe("inference", lambda trainer, clock: trainer.time_inference(clock)) or []
        return self._found.inference

    def _ready(self) -> Trainer:
        if self._trainer is None:
            if Steps._rigs_begun and not self._warm_ups and "warm_up" not in self._training_parts_s():
                self._found.notes["reused"] = (
                    "This process had warmed up before, so the warm-up may be shorter than in a fresh one."
                )
            Steps._rigs_begun += 1
            clock = Clock(self._config.device)
            trainer = Trainer(self._config, self._monitor, clock)
            self._warm_ups.append(clock.spent())
            self._take_up(trainer)
            self._trainer = trainer
        return self._trainer

    def _take_up(self, trainer: Trainer) -> None:
        """Bring a new trainer to where the last one stood."""

    def _training_parts_s(self) -> Mapping[str, float]:
        """Time that is kept outside the findings."""
        return {}

    def _close(self) -> None:
        trainer, self._trainer = self._trainer, None
        if trainer:
            trainer.loop.loader.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with explained(self._config.device, self._config.params.batch_size), self._monitor.working():
                yield
        except BaseException as error:
            self._close()
            if isinstance(error, KeyboardInterrupt):
                explain_interrupt(error, "epoch")
            elif isinstance(error, Exception) and not isinstance(error, InputError | RunError):
                self._console.say(
                    "failed. Run the cell again, or restart the kernel and run all: every finished epoch is kept."
                )
            raise

    @contextmanager
    def _step(self, name: str, part: str) -> Iterator[Clock]:
        """Each step has a clock of its own, so the time between steps is nobody's."""
        with self._working():
            clock = Clock(self._config.device)
            with clock.part(part):
                yield clock
            self._found.parts_s[name] = clock.spent()

    def _probe(self, name: str, measure: Callable[[Trainer, Clock], T], together: bool = False) -> T | None:
        """A probe that fails costs its own figures and nothing else."""
        self._found.notes.pop(name, None)
        self._found.parts_s.pop(name, None)
        device = self._config.device
        with self._working():
            try:
                trainer, clock = self._ready(), Clock(device)
                with clock.part("probes"):
                    found = measure(trainer, clock)
                self._found.parts_s[name] = clock.spent()
                return found
            except Exception as error:
                if together and self._config.group.size > 1:  # the other cards would wait for this one for ever
                    raise
                cause = "ran out of memory" if device.is_out_of_memory(error) else f"raised {type(error).__name__}"
                self._found.notes[name] = f"The {name} probe {cause}, so its figures are missing."
                self._console.say(f"goes on without the {name} probe, which {cause}: {error}")  # it may hold a path
                self._close()
                return None

    def _require_probe(self) -> None:
        if not self._found.step_times and "step" not in self._found.notes:
            raise InputError("Call run.time_steps() first.")

    def _parts_s(self) -> dict[str, float]:
        """All time so far. The first warm-up is the run's, and any later one is the price of a restart."""
        parts_s = added(self._training_parts_s(), *self._found.parts_s.values())
        for warm_up in self._warm_ups:
            parts_s = added(parts_s, {"restarts": sum(warm_up.values())} if "warm_up" in parts_s else warm_up)
        return parts_s

    def _measured(
        self, history: Sequence[TimedEpoch], test_samples_per_s: float | None = None, resumed_at: Sequence[int] = ()
    ) -> dict[str, Any]:
        """The fields of a `Measured` record. It asks nothing of a device that a failed probe may have upset."""
        config, found, device = self._config, self._found, self._config.device
        energy, notes = self._monitor.energy(), device.notes()
        joules = config.group.gather(energy.train_j if energy else None)
        if energy:
            energy.train_j = None if None in joules else sum(filter(None, joules))
        elif device.kind != "cpu":
            notes.append(f"Energy was not measured: {self._monitor.meter_problem}.")
        parts_s, times = self._parts_s(), found.step_times
        identity = {"device": device.name, "recipe": self._recipe_name, "seed": config.seed}
        return {
            "run": Identity(name=self.name, cards=config.group.size, key=self._key, finished_at=utc_now(), **identity),
            "params": self._settings | identity,
            "recipe": self.recipe,
            "candidates": self._candidates,
            "environment": environment(
                device, self._code, device.apply(self.recipe), config.params.machine, self._libraries
            ),
            "data": config.dataset.info,
            "model": self.model,
            "history": list(history),
            "timing": Timing(
                total_s=sum(parts_s.values()),
                parts_s=parts_s,
                batch_size=config.batch_size,
                train_samples_per_s=sum(epoch.samples for epoch in history) / sum(epoch.train_s for epoch in history),
                test_samples_per_s=test_samples_per_s,
                step_ms=times.alone_ms if times else None,
                window_step_ms=times.window_ms if times else None,
                load=times.load if times else None,
                matrix_tflops=found.matrix_tflops,
                resumed_at_epochs=list(resumed_at),
            ),
            "memory": self._monitor.summary(resident_bytes(config.dataset, device, self.recipe)),
            "inference": found.inference,
            "parity": found.parity,
            "energy": energy,
            "notes": notes + list(found.notes.values()),
        }


def name_of(device: Device, params: Params, recipe: str, seed: int) -> str:
    return run_name(device.name, recipe, seed, world_size(), params.model if params.compare_models else None)


def speed_line(epoch: TimedEpoch) -> str:
    signs = f"; disturbed: {', '.join(epoch.load.signs)}" if epoch.load and epoch.load.disturbed else ""
    return f"{epoch.samples / epoch.train_s:,.1f} samples/s{signs}"
