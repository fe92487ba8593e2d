"""The training loop, which benchmark runs and tuning trials share."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from segbench_lib.data import Dataset
from segbench_lib.errors import InputError
from segbench_lib.models.randomness import seed_all
from segbench_lib.params.schema import TrainingSettings
from segbench_lib.training.augment import Augmenter
from segbench_lib.training.engine import Engine
from segbench_lib.training.loaders import Batch, Loader, evaluation_batches, training_batches

WARM_UP_STEPS = 3


def epoch_in_steps(dataset: Dataset, batch_size: int) -> float:
    """Estimate an epoch's cost in training steps. A validation batch costs about a third of one."""
    return (dataset.size("train") + dataset.size("val") / 3) / batch_size


class Schedule:
    """The learning rate at any point of training."""

    def __init__(self, settings: TrainingSettings):
        self._settings = settings
        # torch's own rule runs on a stand-in, so that it combines with a warm-up.
        self._stand_in = torch.optim.SGD([torch.zeros(1)], lr=settings.learning_rate)
        self._plateau = ReduceLROnPlateau(self._stand_in, patience=3, factor=0.5)

    def rate(self, epoch: int, step: int, steps: int) -> float:
        """Return the rate for a step of an epoch that has `steps`."""
        settings = self._settings
        rate = self._stand_in.param_groups[0]["lr"]
        if settings.warmup_epochs:
            rate *= min(1.0, (epoch + (step + 1) / steps) / settings.warmup_epochs)
        if settings.schedule == "cosine":
            rate *= (1 + math.cos(math.pi * (epoch + step / steps) / settings.epochs)) / 2
        return rate

    def end_epoch(self, validation_loss: float) -> None:
        """Tell the plateau rule how an epoch ended."""
        if self._settings.schedule == "plateau":
            self._plateau.step(validation_loss)


class Loop:
    """Feeds an engine with the batches of a dataset."""

    def __init__(
        self,
        engine: Engine,
        loader: Loader,
        dataset: Dataset,
        settings: TrainingSettings,
        seed: int,
        class_weights: np.ndarray | None,
    ):
        self.engine = engine
        self.loader = loader
        self.schedule = Schedule(settings)
        self.batch_size = min(settings.batch_size, dataset.size("train"))
        self._dataset = dataset
        self._seed = seed
        self._augment = settings.augment
        # A device that needs micro-batches to train may not hold a whole batch to validate either.
        self._evaluation_size = math.ceil(self.batch_size / settings.accumulate)
        engine.set_class_weights(class_weights)

    def epoch_batches(self, epoch: int) -> list[list[int]]:
        """Return the crop numbers of each batch of an epoch."""
        static = self.engine.recipe.static_shapes
        return training_batches(self._dataset.size("train"), self.batch_size, self._seed, epoch, static)

    def first_batch(self) -> Batch:
        """Load the first training batch, for a probe to work on."""
        return list(self._load("train", self.epoch_batches(0)[:1]))[0]

    def warm_up(self, splits: tuple[str, ...] = ("val", "test")) -> None:
        """Compile every shape that the run will meet and start the workers, then undo the training."""
        engine = self.engine
        batches = self.epoch_batches(0)
        engine.start_training()
        try:
            for batch in self._training_batches(0, [batches[-1]] + [batches[0]] * WARM_UP_STEPS):
                engine.step(*batch)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "The network has batch norm after pooling to one pixel, so it cannot train on one crop alone. An "
                f"epoch's last batch holds {len(batches[-1])}, before cards and `accumulate` cut it. Change batch_size."
            ) from None
        engine.start_evaluating()
        for split in splits:
            batches = self._evaluation_batches(split)
            for batch in self._load(split, [batches[-1]] + [batches[0]] * (WARM_UP_STEPS - 1)):
                engine.score(*batch)
        engine.rewind()
        self.loader.waited_s = 0.0

    def train(
        self, epoch: int, steps: range | None = None, on_step: Callable[[], Any] | None = None
    ) -> tuple[float, np.ndarray]:
        """Train on an epoch, or some of its steps, without waiting for the device. Returns loss and confusion."""
        engine = self.engine
        batches = self.epoch_batches(epoch)
        steps = steps or range(len(batches))
        if steps.start == 0:
            # Reseeding each epoch makes a restart draw the same numbers, for networks with dropout.
            sequence = np.random.SeedSequence([self._seed, epoch, engine.group.rank])
            seed_all(int(sequence.generate_state(1)[0]))
        engine.start_training()
        for step, batch in enumerate(self._training_batches(epoch, batches[steps.start : steps.stop]), steps.start):
            engine.set_learning_rate(self.schedule.rate(epoch, step, len(batches)))
            engine.step(*batch)
            if on_step:
                on_step()
        return engine.read_metrics()

    def evaluate(self, split: str) -> tuple[float, np.ndarray]:
        """Score a split. Returns its mean loss and its confusion matrix."""
        self.engine.start_evaluating()
        for batch in self._load(split, self._evaluation_batches(split)):
            self.engine.score(*batch)
        return self.engine.read_metrics()

    def predictions(self, split: str) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield each crop's number, labels and predicted labels, on the host, for this card's share."""
        batches = self._evaluation_batches(split)
        for batch, numbers in zip(self._load(split, batches), batches, strict=True):
            predicted = self.engine.score(*batch).argmax(1).cpu()
            yield from zip(self.engine.group.share(numbers), batch[1].cpu(), predicted, strict=True)
        self.engine.read_metrics()

    def _training_batches(self, epoch: int, batches: list[list[int]]) -> Iterator[Batch]:
        """Load training batches, and augment them."""
        loaded = self._load("train", batches)
        if not self._augment:
            return loaded
        augment = Augmenter(self._augment, self._seed, epoch, self._dataset.size("train"))
        shares = map(self.engine.group.share, batches)
        return (augment(*batch, numbers) for batch, numbers in zip(loaded, shares, strict=True))

    def _evaluation_batches(self, split: str) -> list[list[int]]:
        return evaluation_batches(self._dataset.size(split), self._evaluation_size, self.engine.recipe.static_shapes)

    def _load(self, split: str, batches: list[list[int]]) -> Iterator[Batch]:
        """Load this card's share of each batch."""
        return self.loader.batches(split, [self.engine.group.share(batch) for batch in batches])
