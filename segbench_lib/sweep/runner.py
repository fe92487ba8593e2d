"""Timing single steps at many settings of one device, in turn and resumably."""

import copy
import gc
import itertools
import statistics
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, cached_property
from typing import get_args

import torch
from torch import nn

from segbench_lib.data import Dataset, PngCrops
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError, RunError, suggest
from segbench_lib.files import digest, write_json
from segbench_lib.interference import InterferenceWatch
from segbench_lib.interrupts import uninterrupted
from segbench_lib.models import describe, first_network, refresh_code
from segbench_lib.params import Params
from segbench_lib.records import (
    NEEDS_NEW_PROCESS,
    STUDY_CLASSES,
    SWEEP,
    Part,
    Point,
    SweepRecord,
    code_digest,
    device_slug,
    read_record,
    sweep_key,
    utc_now,
)
from segbench_lib.sweep.points import plan
from segbench_lib.training.console import progress_bar
from segbench_lib.training.engine import Engine, applicable
from segbench_lib.training.failures import MOST_DEATHS, compiler_fault, explain_interrupt, is_device_lost
from segbench_lib.training.loaders import Batch, WorkerLoader, generated_frames, open_loader
from segbench_lib.training.losses import check_loss
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.parity import ParityCheck
from segbench_lib.training.probes import repeat_for
from segbench_lib.training.provenance import environment, model_libraries
from segbench_lib.training.saving import file_record
from segbench_lib.training.timing import Clock

_WARM_STEPS = 2
_BARE_STEPS = 4
_SPOILT = ", which crashed the device"


class Sweep:
    """A visit to a point works on a copy, so an interrupted one leaves no trace, and is made again."""

    def __init__(self, device: Device, params: Params):
        self._device = device
        self._params = params
        self._clock = Clock(device)
        self._monitor = Monitor(device)
        self._network = cache(self._build)
        self._is_spoilt = False
        name, key = device_slug(device.name), sweep_key(params)
        self._path = params.results_folder / f"sweep_{name}.json"
        self._draft = (
            params.results_folder
            / "checkpoints"
            / f"sweep_{name}-{digest(key, device.hardware, str(torch.__version__))}.json"
        )
        refresh_code(params.model, params.loss, *params.sweep.models)
        check_loss(params, STUDY_CLASSES)
        libraries = model_libraries(params, self._network(params.model))
        self._record = SweepRecord(
            device=device.name,
            key=key,
            environment=environment(
                device, code_digest(params.model, SWEEP, params=params), {}, params.machine, libraries
            ),
            memory_kind=device.memory_kind,
            classes=STUDY_CLASSES,
            latency_limit_ms=params.sweep.latency_limit_ms,
        )
        if self._draft.exists():
            self._record = read_record(self._draft, SweepRecord)
            self._record.environment.machine = params.machine
            print(f"Resuming the sweep of {device.name}.", flush=True)
        for model in (params.model, *params.sweep.models * ("models" in params.sweep.parts)):
            self._network(model)  # a network of the wrong shape is refused before any timing

    def measure(self, part: Part) -> SweepRecord:
        """Time one part: batch, resolution, steps, input or models. Returns all that is measured so far."""
        if part not in get_args(Part):
            raise InputError(f"A sweep has no part '{part}'. {suggest(part, get_args(Part))}")
        record, repeats = self._record, self._params.sweep.repeats
        if part not in self._params.sweep.parts:
            return record
        if not any(point.part == part for point in record.points):
            record.points += plan(part, self._device, self._params)
        places = [place for place, point in enumerate(record.points) if point.part == part]
        with progress_bar(f"{self._device.name} {part}", repeats * len(places), "point") as bar:
            for repeat, place in itertools.product(range(repeats), places):
                if _is_due(record.points[place], repeat + 1):
                    self._visit(place)
                bar.update()
        measured = sum(record.points[place].status == "ok" for place in places)
        disturbed = sum(bool(record.points[place].signs) for place in places)
        remark = f"; other work disturbed {disturbed}" if disturbed else ""
        self._say(f"sweep, {part}: {measured} of {len(places)} points measured{remark}")
        return record

    def save(self) -> None:
        """Write the record. One that stood under its name is set aside."""
        for point in self._record.points:
            if _is_due(point, self._params.sweep.repeats):
                raise InputError(f'The {point.part} part was stopped. Run sweep.measure("{point.part}") again first.')
        with uninterrupted():
            self._record.finished_at = utc_now()
            file_record(self._path, self._record, self._say)
            self._draft.unlink(missing_ok=True)

    def _visit(self, place: int) -> None:
        self._require_device()
        record, point = self._record, self._record.points[place].model_copy(deep=True)
        name = f"{point.part}/{point.series}/{point.label}"
        deaths = record.attempting.get(name, 0)
        earlier = [other for other in record.points[:place] if (other.part, other.series) == (point.part, point.series)]
        smaller = earlier if point.part in ("batch", "resolution") else []
        if any(other.status == "out of memory" and not other.inference_ms for other in smaller):
            point.status, point.detail = "skipped", "a smaller size ran out of memory"
        elif any(_SPOILT in (other.detail or "") for other in smaller):
            point.status, point.detail = "skipped", "a smaller size crashed the device"
        elif self._overflows(point):
            point.status, point.detail = "skipped", "a layer would have more elements than this torch can address"
        elif deaths >= MOST_DEATHS:
            point.status, point.detail = "out of memory", "presumably: the process was killed here twice"
            point.inference_ms.clear()
        else:
            try:
                self._write_draft(record.attempting | {name: deaths + 1})
                self._time(point)
            except KeyboardInterrupt as error:  # the process did not die of this point
                self._write_draft(record.attempting)
                explain_interrupt(error, "point")
                raise
        with uninterrupted():
            point.visits += 1
            record.points[place] = point
            record.attempting.pop(name, None)
            self._write_draft(record.attempting)
        self._require_device()

    def _require_device(self) -> None:
        if self._is_spoilt:
            raise RunError(f"A point left {self._device.name} unusable for this process. {NEEDS_NEW_PROCESS}")

    def _overflows(self, point: Point) -> bool:
        most = self._device.largest_tensor(point.recipe)
        return most is not None and point.batch_size * _largest_output(self._network(point.model), point) > most

    def _time(self, point: Point) -> None:
        if point.source:
            self._attempt(point, "training", self._time_feed)
            return
        if point.status == "ok":
            self._attempt(point, "training", self._time_training)
        if point.part != "input" and point.status != "failed":
            self._attempt(point, "inference", self._time_inference)

    def _write_draft(self, attempting: dict[str, int]) -> None:
        write_json(self._draft, self._record.model_dump(mode="json") | {"attempting": attempting})

    def _say(self, text: str) -> None:
        print(f"{self._device.name} {text}", flush=True)

    def _attempt(self, point: Point, what: str, timing: Callable[[Point], None]) -> None:
        try:
            with self._device.memory_guard():
                timing(point)
        except (RuntimeError, MemoryError, ValueError, RunError) as error:
            self._is_spoilt = is_device_lost(self._device)
            if self._device.is_out_of_memory(error) and not self._is_spoilt:
                point.status = "out of memory"
                point.detail = "in training" if what == "training" else "in inference too"
            else:
                point.status = "failed"
                point.detail = f"{type(error).__name__} in {what}{_SPOILT if self._is_spoilt else ''}"
                cause = compiler_fault(error) or str(error).strip().partition("\n")[0]
                print(f"{point.series}, {point.label} failed: {cause}", flush=True)
        if self._is_spoilt:
            return
        gc.collect()  # after the error has let go of its frames, so that the next point starts with nothing held
        self._device.release_memory()

    def _time_training(self, point: Point) -> None:
        if point.part == "steps" and not point.visits and self._parity:
            point.parity = self._parity.measure(self._device, point.recipe)
        if point.part == "models" and not point.visits:
            info = describe(point.model, self._network(point.model), STUDY_CLASSES, point.height, point.crop_width)
            point.parameters, point.train_flops = info.parameters, info.train_flops
        monitor = Monitor(self._device)
        monitor.start_afresh()
        engine, batch = self._engine(point), self._random_batch(point)
        engine.start_training()
        repeat_for(self._clock, lambda: engine.step(*batch), 0, _WARM_STEPS, _WARM_STEPS)
        with monitor.memory("train"), self._watching(point):
            point.step_ms.append(self._median_ms(lambda: engine.step(*batch)))
        point.peak_bytes = max(point.peak_bytes or 0, monitor.phases()["train"].peak_allocated_bytes or 0) or None

    def _time_inference(self, point: Point) -> None:
        engine, (images, _) = self._engine(point), self._random_batch(point)
        engine.start_evaluating()
        repeat_for(self._clock, lambda: engine.predict(images), 0, _WARM_STEPS, _WARM_STEPS)
        with self._watching(point):
            point.inference_ms.append(self._median_ms(lambda: engine.predict(images), share=0.5))

    def _time_feed(self, point: Point) -> None:
        engine, dataset, workers = self._engine(point), self._dataset, point.recipe.workers
        feed = (
            WorkerLoader(PngCrops(dataset), self._device, point.recipe)
            if point.source == "png"
            else open_loader(dataset, self._device, point.recipe)
        )
        # Workers prefetch two batches each and deliver in bursts: skip the former, and time whole bursts.
        skipped, timed = 2 * workers + 1, max(1, workers) * max(2, 6 // max(1, workers))
        numbers = itertools.cycle(range(dataset.size("train")))
        batches = [list(itertools.islice(numbers, point.batch_size)) for _ in range(2 * skipped + timed)]

        def batch_ms(use: Callable[..., object]) -> float:
            stream = feed.batches("train", batches)
            for _ in range(skipped):
                next(stream)
            with self._watching(point):  # only now are the workers there, and known as our own
                return 1e3 * self._clock.time(lambda: [use(*next(stream)) for _ in range(timed)]) / timed

        try:
            point.feed_ms.append(batch_ms(lambda *_: None))
            # After the workers have started: the first steps after a fork pay for copying every page they touch.
            engine.start_training()
            batch = self._random_batch(point)
            repeat_for(self._clock, lambda: engine.step(*batch), 0, _WARM_STEPS, _WARM_STEPS)
            with self._watching(point):
                bare_s = sum(repeat_for(self._clock, lambda: engine.step(*batch), 0, _BARE_STEPS, _BARE_STEPS))
            point.step_ms.append(1e3 * bare_s / _BARE_STEPS)  # beside the fed steps, so that drift falls on both
            point.fed_step_ms.append(batch_ms(engine.step))
        finally:
            feed.close()

    @contextmanager
    def _watching(self, point: Point) -> Iterator[None]:
        watch = InterferenceWatch()
        yield
        point.signs = sorted({*point.signs, *self._monitor.load(watch).signs})

    def _median_ms(self, work: Callable[[], object], share: float = 1.0) -> float:
        return 1e3 * statistics.median(
            repeat_for(self._clock, work, share * self._params.sweep.point_seconds, least=3, most=200)
        )

    def _engine(self, point: Point) -> Engine:
        point.recipe = applicable(point.recipe, self._network(point.model))
        return Engine(self._device, self._network(point.model), STUDY_CLASSES, self._params, point.recipe)

    def _build(self, model: str) -> nn.Module:
        network = first_network(self._params.changed(model=model), STUDY_CLASSES)[0]
        describe(model, network, STUDY_CLASSES, self._params.crop_height, self._params.crop_width)
        return network

    def _random_batch(self, point: Point) -> Batch:
        shape, target = (point.batch_size, point.height, point.crop_width), self._device.torch_device
        images = torch.randint(256, (*shape, 3), dtype=torch.uint8)
        labels = torch.randint(STUDY_CLASSES, shape, dtype=torch.uint8)
        return images.to(target), labels.to(target)

    @cached_property
    def _parity(self) -> ParityCheck | None:
        return ParityCheck.if_possible(self._network(self._params.model), STUDY_CLASSES, self._params)

    @cached_property
    def _dataset(self) -> Dataset:
        return generated_frames(self._params)


def _largest_output(network: nn.Module, point: Point) -> int:
    """The most elements that a layer gives for one sample, from a pass at a sixteenth of the area or more."""
    height, width = (max(32, side // 64 * 16) for side in (point.height, point.crop_width))
    trial, sizes = copy.deepcopy(network).eval(), [0]
    for layer in trial.modules():
        layer.register_forward_hook(lambda _, __, out: sizes.append(out.numel()) if torch.is_tensor(out) else None)
    with torch.no_grad(), suppress(RuntimeError, ValueError, AssertionError):  # a network may fix its input's size
        trial(torch.zeros(1, 3, height, width))
    return max(sizes) * point.height * point.crop_width // (height * width)


def _is_due(point: Point, visits: int) -> bool:
    still_infers = point.status == "out of memory" and bool(point.inference_ms)
    return point.visits < visits and (point.status == "ok" or still_infers)
