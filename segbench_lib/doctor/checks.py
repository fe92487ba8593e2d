"""The checks of `segbench doctor`, on the device. Each is announced and reported at once, as a line of JSON.

pipeline/_doctor.py reads those lines, so it knows which check a crash or a hang belongs to.
"""

import gc
import json
import time
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from segbench_lib.data import Dataset, prepare
from segbench_lib.devices.base import Device, NoMeter
from segbench_lib.errors import RunError
from segbench_lib.models import build_model
from segbench_lib.params import Params
from segbench_lib.records import STUDY_CLASSES, TIMER_SLACK, Recipe
from segbench_lib.training import probes
from segbench_lib.training.autotune import candidates
from segbench_lib.training.distributed import ProcessGroup
from segbench_lib.training.engine import Engine
from segbench_lib.training.failures import explained, is_device_lost
from segbench_lib.training.loaders import Batch, Loader, open_loader, with_usable_loader
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.parity import ParityCheck
from segbench_lib.training.provenance import environment
from segbench_lib.training.run import Run
from segbench_lib.training.timing import Clock

WIDTH = 8
SMALL = (4, 64, 64)  # parity's shape, so that what it compiled serves again
# On a card a step must far outlast its queueing, or a clock that does not wait would pass.
LARGE_WIDTH, LARGE = 64, (4, 384, 512)
KNOWN_BYTES = 2**28
METERED_S = 3.0
_MOST_CHARACTERS = 600
Finding = tuple[bool, str]
Check = Callable[[], Finding]


class NotApplicable(Exception):
    """The device, or the profile, has no such path."""


class Acceptance:
    """Each check returns whether it passed, and its figures. None needs 6 GiB."""

    def __init__(self, device: Device, folder: Path, compile: str):
        self.device = device
        self._clock = Clock(device)
        self._network = build_model("unet", STUDY_CLASSES, WIDTH)
        frames = {"generated_frames": 12, "generated_height": 48, "generated_width": 64, "crops_per_frame": 2}
        training = {"crop_height": 32, "crop_width": 32, "width": 4, "batch_size": 4, "epochs": 2, "workers": 0}
        self._params = Params.model_validate({"workdir": folder, "compile": compile, **frames, **training})
        self._uncompiled = device.candidates(False)[0]

    def candidates(self) -> list[Recipe]:
        recipes = candidates(self.device, self._params)
        if self.device.kind == "cpu" and self._params.compile == "auto":  # as a long run would
            recipes.append(self.device.candidates(True)[0].but(label="compiled"))
        return recipes

    def parity(self, recipe: Recipe) -> Finding:
        parity = self._exact.measure(self.device, recipe)
        outputs, gradients, inference = ("not finite" if e is None else f"{e:.1e}" for e in parity.errors[:3])
        limits = f"limits {parity.output_tolerance:g} and {parity.gradient_tolerance:g}"
        return parity.passed, f"outputs {outputs}, gradients {gradients}, inference {inference}; {limits}"

    def timer(self) -> Finding:
        engine, batch = self._busy_engine()
        single, window_ms = probes.time_steps(engine, self._clock, batch, steps=8)
        detail = f"a step takes {single.median:.1f} ms alone and {window_ms:.1f} ms in a window"
        return single.median * TIMER_SLACK >= window_ms, detail

    def optimizer(self) -> Finding:
        """Parity ends at the gradients, so the fused optimiser is held against torch's plain one on the host."""
        start, gradients = torch.randn(256), 1e-3 * torch.randn(5, 256)
        target, settings = self.device.torch_device, self._params
        ours, plain = torch.nn.Parameter(start.clone().to(target)), torch.nn.Parameter(start.clone())
        optimizers = self.device.optimizer([ours], settings, True), torch.optim.Adam([plain], settings.learning_rate)
        for gradient in gradients:
            ours.grad, plain.grad = gradient.clone().to(target), gradient
            for optimizer in optimizers:
                optimizer.step()
            self.device.mark_step()
        error = _relative(ours.detach().cpu() - start, plain.detach() - start)
        return error < 0.01, f"five fused steps differ from plain Adam's by {error:.1e}; limit 0.01"

    def hidden_waits(self) -> Finding:
        if self.device.kind == "cpu":
            raise NotApplicable("a CPU queues no work")
        waits: list[str] = []
        for wanted in (self.device.reference(), *self.device.candidates(False)):
            recipe = with_usable_loader(wanted, self.device, self._dataset, workers=0)
            engine, feed = self._engine(recipe), open_loader(self._dataset, self.device, recipe)
            self._steps(engine, feed)  # the first allocate and search, and may wait
            with self.device.refusing_waits(), WaitWatch(self.device.torch_device.type) as watch:
                self._steps(engine, feed)
            waits += [f"{name} in '{recipe.label}'" for name in dict.fromkeys(watch.waits)]
        return not waits, ", ".join(waits) or "none in feeding and training, uncompiled"

    def peak_memory(self) -> Finding:
        def peak_bytes(size: int) -> int:
            monitor = Monitor(self.device)
            with monitor.memory("train"):
                self._allocate(size)
            self.device.release_memory()
            return monitor.seen.phases["train"].peak_bytes

        seen = peak_bytes(KNOWN_BYTES) - peak_bytes(4)
        detail = f"{KNOWN_BYTES / 2**20:.0f} MiB, taken and freed, raise the peak by {seen / 2**20:.0f}"
        return abs(seen / KNOWN_BYTES - 1) < 0.1, detail

    def meter(self) -> Finding:
        try:
            meter = self.device.meter()
        except NoMeter as reason:
            raise NotApplicable(str(reason)) from None
        (engine, batch), monitor = self._busy_engine(), Monitor(self.device)
        probes.repeat_for(self._clock, lambda: engine.step(*batch), METERED_S / 2, 1, 10_000)  # to steady power
        with monitor.power():
            probes.repeat_for(self._clock, lambda: engine.step(*batch), METERED_S, 1, 10_000)
        counted_w = (monitor.seen.energy_j or 0) / monitor.seen.metered_s
        read_w = max(reading.power_w or 0 for reading in monitor.seen.readings)
        detail = f"{meter.source} counts {counted_w:.0f} W under load, and reads at most {read_w:.0f} W"
        return 5 < counted_w < 2500 and (not read_w or 0.5 < counted_w / read_w < 2), detail

    def loader(self) -> Finding:
        numbers = [0, 1, 2, 3]
        feed = open_loader(self._dataset, self.device, self._uncompiled.but(feed="loader", workers=2))
        try:
            [batch] = feed.batches("train", [numbers])
        finally:
            feed.close()
        expected = self._dataset.batch("train", numbers)
        is_same = all((ours.cpu().numpy() == theirs).all() for ours, theirs in zip(batch, expected, strict=True))
        return is_same, f"two workers deliver {'the right' if is_same else 'wrong'} crops"

    def resuming(self) -> Finding:
        def start(name: str) -> Run:
            params = self._params.changed(name=name, compile="off", autotune="off")
            return Run(self.device, self._dataset, params, "tuned", seed=1)

        def tensors(run: Run) -> list[Tensor]:
            return [leaf for leaf in tree_leaves(run._ready().engine.state()) if isinstance(leaf, Tensor)]

        whole, stopped = start("whole").fit(), start("stopped")
        with stopped._working():
            stopped._train_epoch(stopped._ready())
            stopped._checkpoints.wait()
        resumed = start("stopped")
        # So short a run learns too little for its loss to show lost weights, and a card's kernels may vary.
        left, taken_up = tensors(stopped), tensors(resumed)
        if len(left) != len(taken_up) or not all(map(torch.equal, left, taken_up)):
            return False, "the weights or the optimiser's moments are not those that were saved"
        error = abs(resumed.fit()[-1].train.loss / whole[-1].train.loss - 1)
        return error < 0.03, f"all is restored exactly, and the last loss differs by {error:.1e}; limit 0.03"

    def trace(self) -> Finding:
        path = self._params.workdir / "trace.json"
        kernels = probes.trace_steps(self._engine(self._uncompiled), self._batch(SMALL), path)
        return path.stat().st_size > 0, f"written, with {len(kernels)} of the costliest kernels named"

    def out_of_memory(self) -> Finding:
        engine, batch = self._engine(self.device.reference()), self._batch(SMALL)
        try:
            with self.device.memory_guard():
                self._allocate(2 * self.device.capacity_bytes)
        except (RuntimeError, MemoryError) as error:
            if not self.device.is_out_of_memory(error):
                return False, f"not recognised as out of memory: {error}"
        else:
            return False, "twice the device's memory was granted, so it spills instead of running out"
        gc.collect()
        self.device.release_memory()
        engine.step(*batch)
        loss, _ = engine.metrics.total(engine.group)
        return 0 < loss < 100, f"recognised, and the next step has a loss of {loss:.2f}"

    def compilation(self) -> Finding:
        recipe = self.device.candidates(self._params.compile != "off")[0]
        if not recipe.compiler:
            raise NotApplicable("nothing is compiled here")
        counters = torch._dynamo.utils.counters
        self.device.forget_compiled()
        counters.clear()
        engine, batch, graphs = self._engine(recipe), self._batch(SMALL), []
        for _ in range(4):
            engine.step(*batch)
            graphs.append(counters["stats"]["unique_graphs"])
        loss, _ = engine.metrics.total(engine.group)
        breaks = sum(counters["graph_break"].values())
        detail = f"{recipe.compiler}: {graphs[0]} graph(s) at first, {graphs[-1]} after four steps, {breaks} break(s)"
        return graphs[0] == graphs[-1] > 0 and not breaks and 0 < loss < 100, detail

    def graphs(self) -> Finding:
        """Parity records them with other crops and weights. Where it cannot record, torch only logs that."""
        recipes = [recipe for recipe in self.candidates() if recipe.graphs]
        if not recipes:
            raise NotApplicable("no candidate records graphs here")
        passed, errors = self.parity(recipes[-1])
        skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
        return passed and not skips, f"{skips} left unrecorded; replayed, {errors}"

    def two_cards(self) -> Finding:
        """Each card gets half of a batch. Their shared gradient must be the mean of the two that they get alone."""
        group, recipe = ProcessGroup(self.device), self.device.reference().but(bucket_views=True)
        torch.manual_seed(group.rank)
        batch, gradients = self._batch(SMALL), []
        for engine in (self._engine(recipe), self._engine(recipe, group)):
            engine.backward(*batch)
            self.device.mark_step()
            gradients.append(engine.gradient())
        alone, shared = zip(*group.gather(gradients), strict=True)
        error = max(_relative(found, torch.stack(alone).mean(0)) for found in shared)
        detail = f"over {self.device.collectives}, {group.size} gradients differ from their mean by {error:.1e}"
        return group.size == 2 and error < 0.02, f"{detail}; limit 0.02"

    def _engine(self, recipe: Recipe, group: ProcessGroup | None = None) -> Engine:
        engine = Engine(self.device, self._network, STUDY_CLASSES, self._params, recipe, group)
        engine.start_training()
        return engine

    def _busy_engine(self) -> tuple[Engine, Batch]:
        width, shape = (WIDTH, SMALL) if self.device.kind == "cpu" else (LARGE_WIDTH, LARGE)
        network = build_model("unet", STUDY_CLASSES, width)
        engine = Engine(self.device, network, STUDY_CLASSES, self._params, self.device.reference())
        batch = self._batch(shape)
        engine.start_training()
        engine.step(*batch)
        return engine, batch

    def _batch(self, shape: tuple[int, int, int]) -> Batch:
        images, labels = torch.randint(256, (*shape, 3)).byte(), torch.randint(STUDY_CLASSES, shape).byte()
        return images.to(self.device.torch_device), labels.to(self.device.torch_device)

    def _steps(self, engine: Engine, feed: Loader) -> None:
        for batch in feed.batches("train", [[0, 1, 2, 3]] * 2):
            engine.step(*batch)

    def _allocate(self, size_bytes: int) -> None:
        block = torch.empty(size_bytes // 4, device=self.device.torch_device)
        if size_bytes <= KNOWN_BYTES or self.device.kind != "cpu":  # a host that overcommits would be brought down
            block.fill_(1)
        self.device.mark_step()
        self.device.synchronize()

    @cached_property
    def _exact(self) -> ParityCheck:
        return ParityCheck(self._network, STUDY_CLASSES)

    @cached_property
    def _dataset(self) -> Dataset:
        return prepare(self._params)


def run_checks(device: Device, folder: str, scope: str, compile: str, done: list[str]) -> dict[str, Any]:
    """`scope` is `short`, `full`, or `group` under torchrun. The checks that are `done` are left out."""
    tests = Acceptance(device, Path(folder), compile)
    checks = _checks(tests, scope)
    _tell(planned=list(checks), environment=environment(device, "", {}).model_dump(mode="json", exclude={"code"}))
    for name, check in checks.items():
        if name in done:
            continue
        _tell(begun=name)
        start = time.perf_counter()
        outcome, detail = _outcome(device, check)
        seconds = round(time.perf_counter() - start, 1)
        _tell(check={"name": name, "outcome": outcome, "detail": detail[:_MOST_CHARACTERS], "seconds": seconds})
        if outcome == "failed" and is_device_lost(device):
            break  # a new process takes the rest
        gc.collect()
        device.release_memory()
    return {}


def _checks(tests: Acceptance, scope: str) -> dict[str, Check]:
    """The cheap ones first, so that a slow compiler cannot keep them from running."""
    if scope == "team":
        return {"two cards": tests.two_cards}
    device, recipes = tests.device, tests.candidates()
    reference = device.reference()
    checks: dict[str, Check] = {f"parity, reference ({reference.precision})": partial(tests.parity, reference)}
    if scope == "short":
        checks[f"parity, tuned ({recipes[0].precision})"] = partial(tests.parity, recipes[0])
        return checks | {"timer": tests.timer}
    for precision in device.precisions:
        if precision != reference.precision:
            checks[f"parity, {precision}"] = partial(tests.parity, reference.but(precision=precision))
    checks |= {
        "timer": tests.timer,
        "optimiser": tests.optimizer,
        "hidden waits": tests.hidden_waits,
        "peak memory": tests.peak_memory,
        "meter": tests.meter,
        "loader workers": tests.loader,
        "resuming": tests.resuming,
        "trace": tests.trace,
        "out of memory": tests.out_of_memory,
        "compilation": tests.compilation,
    }
    checks |= {f"parity, candidate '{recipe.label}'": partial(tests.parity, recipe) for recipe in recipes}
    return checks | {"graphs": tests.graphs}


def _outcome(device: Device, check: Check) -> tuple[str, str]:
    try:
        with explained(device, 4):
            passed, detail = check()
    except NotApplicable as reason:
        return "skipped", str(reason)
    except RunError as error:
        return "failed", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "passed" if passed else "failed", detail


def _tell(**event: object) -> None:
    print(f"\n{json.dumps(event)}\n", end="", flush=True)  # on a line of its own, whatever a library has printed


class WaitWatch(TorchDispatchMode):
    """Lists the operations that bring a value from the device to the host."""

    _READING = ("_local_scalar_dense", "nonzero", "masked_select", "bincount", "_unique2", "equal")

    def __init__(self, device_type: str):
        super().__init__()
        self._type = device_type
        self.waits: list[str] = []

    def __torch_dispatch__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        reads = any(isinstance(given, Tensor) and given.device.type == self._type for given in tree_leaves(args))
        lands = name in ("_to_copy", "copy_") and result.device.type == "cpu"
        if reads and (lands or name in self._READING):
            self.waits.append(name)
        return result


def _relative(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).norm() / expected.norm()).nan_to_num(torch.inf).item()
