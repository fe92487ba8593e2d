"""A tuning trial: the real training loop, validated several times an epoch. It never reads the test split."""

import gc
import math
from collections.abc import Iterator, Mapping

from segbench_lib.data import Dataset
from segbench_lib.devices.base import Device
from segbench_lib.interference import InterferenceWatch
from segbench_lib.models import describe, first_network, refresh_code
from segbench_lib.params import Params
from segbench_lib.records import TUNE, Evaluation, Setting, TrialFailed, code_digest
from segbench_lib.training.autotune import default_recipe
from segbench_lib.training.engine import Engine
from segbench_lib.training.failures import explained
from segbench_lib.training.loaders import open_loader, with_usable_loader
from segbench_lib.training.loop import Loop
from segbench_lib.training.losses import check_loss
from segbench_lib.training.metrics import scores
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.provenance import environment, model_libraries
from segbench_lib.training.timing import Clock


class Objective:
    """Call it with settings and a seed. It trains for as long as its evaluations are consumed."""

    def __init__(self, device: Device, dataset: Dataset, params: Params):
        self._device = device
        self._dataset = dataset
        self._params = params
        self.device = device.name
        self.data = dataset.info
        self._monitor = Monitor(device)
        self.signs: list[str] = []  # of other work, in the latest trial up to its latest evaluation
        classes = len(self.data.classes)
        refresh_code(params.model, params.loss)
        check_loss(params, classes)
        network = first_network(params, classes)[0]
        describe(params.model, network, classes, self.data.crop_height, self.data.crop_width)
        self._recipe = with_usable_loader(
            default_recipe(device, params.tune.recipe, params), device, dataset, params.workers
        )
        self._feed = open_loader(dataset, device, self._recipe)
        code = code_digest(params.model, TUNE, params=params)
        self.environment = environment(device, code, {}, params.machine, model_libraries(params, network))

    def __call__(self, settings: Mapping[str, Setting], seed: int) -> Iterator[Evaluation]:
        clock = Clock(self._device)
        params = self._params.changed(**settings, cards=[1])
        out_of_memory = False
        self.signs = []
        with explained(self._device, params.batch_size):
            try:
                with self._device.memory_guard():
                    yield from self._train(params, seed, clock)
            except (RuntimeError, MemoryError) as error:
                if not (out_of_memory := self._device.is_out_of_memory(error)):
                    raise
        if out_of_memory:  # only here has the error let go of the frames that hold the tensors
            gc.collect()
            self._device.release_memory()
            raise TrialFailed("out of memory", clock.total_s())

    def _train(self, params: Params, seed: int, clock: Clock) -> Iterator[Evaluation]:
        classes = len(self.data.classes)
        engine = Engine(self._device, first_network(params, classes, seed)[0], classes, params, self._recipe)
        loop = Loop(engine, self._feed, self._dataset, params, seed)
        if params.tune.objective == "seconds":  # compiling is charged, but is no part of the time to target
            loop.warm_up(("val",))
        steps = len(loop.epoch_batches(0))
        times = params.tune.evaluations_per_epoch
        ends = sorted({math.ceil(steps * part / times) for part in range(1, times + 1)})
        for epoch in range(params.epochs):
            watch, earlier_signs = InterferenceWatch(), self.signs  # an epoch is judged whole, as in a run
            for start, end in zip([0, *ends], ends, strict=False):
                with clock.part("training"):
                    train_loss, _ = loop.train(epoch, range(start, end))
                    loss, confusion = loop.evaluate("val")
                self.signs = sorted({*earlier_signs, *self._monitor.load(watch).signs})
                if not math.isfinite(train_loss + loss):
                    raise TrialFailed("diverged", clock.total_s())
                yield Evaluation(
                    epoch + end / steps, clock.parts_s["training"], scores(loss, confusion).mean_iou, clock.total_s()
                )
            loop.schedule.end_epoch(loss)
