"""Does the device compute the same network? One fixed batch, against plain float64 on the CPU."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from segbench_lib.data.synthetic import draw_scene
from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError
from segbench_lib.models.randomness import FixedDraws, generator_states, seeded
from segbench_lib.models.segmenter import Segmenter, upsample_logits
from segbench_lib.params.schema import TrainingSettings
from segbench_lib.records.schema import Parity, Recipe
from segbench_lib.training.engine import GRAPH_CALLS, Engine
from segbench_lib.training.losses import Loss

# Relative L2 error allowed in outputs and in gradients. docs/method.md says how they were set.
TOLERANCES = {"fp32": (3e-4, 2e-2), "tf32": (2e-2, 0.1), "fp16": (2e-2, 0.1), "bf16": (0.1, 0.25)}
BATCH, SIDE = 4, 64
_CHECKED_SETTINGS = {"normalise", "loss", "class_weights", "aux_weight"}
_MOST_SCALES = 17  # torch's scaler starts at 2**16
_DEVICE_SEED = 2  # not that of the answers, so that a CPU is judged like a card


class DeterminismMode(NamedTuple):
    """A way to take randomness out of a network, since devices draw different random numbers."""

    is_in_eval_mode: Callable[[nn.Module], bool]  # whether a layer behaves as in inference
    fixes_draws: bool

    def start_training(self, network: Segmenter) -> None:
        """Put the network in training mode, but for the layers that this mode turns off."""
        for layer in network.train().network.modules():
            layer.training = layer.training and not self.is_in_eval_mode(layer)

    @contextmanager
    def applied(self, seed: int = _DEVICE_SEED) -> Iterator[None]:
        """Seed every generator for this block."""
        with seeded(0), FixedDraws() if self.fixes_draws else nullcontext():
            torch.default_generator.manual_seed(seed)  # Python's and numpy's numbers are the same for every device
            yield


def _is_bare(layer: nn.Module) -> bool:
    """Say whether a layer has no children and no state, like dropout and stochastic depth from any library."""
    return not any(True for _ in layer.children()) and not layer.state_dict()


# The mildest first. The last also turns off what is drawn out of Python's sight, as in recurrent or scripted layers.
_MODES = (
    DeterminismMode(_is_bare, fixes_draws=False),
    DeterminismMode(_is_bare, fixes_draws=True),
    DeterminismMode(lambda layer: not isinstance(layer, _BatchNorm), fixes_draws=True),
)


class _Answers(NamedTuple):
    """What the network gives in float64 on the CPU."""

    outputs: Tensor
    gradient: Tensor
    inferred: Tensor
    later_weights: dict[str, Tensor]


class ParityCheck:
    """Holds the float64 answers for one network, so that several recipes can be checked against them."""

    def __init__(self, network: nn.Module, classes: int, settings: TrainingSettings | None = None):
        self._network = _without_zero_layers(network)
        self._classes = classes
        self._settings = TrainingSettings(**settings.model_dump(include=_CHECKED_SETTINGS) if settings else {})
        self._class_weights = np.linspace(0.5, 2, classes) if self._settings.class_weights else None
        scenes = [draw_scene(SIDE, SIDE, seed=0, frame=frame) for frame in range(BATCH)]
        self._images = torch.from_numpy(np.stack([image for image, _ in scenes]))
        self._labels = torch.from_numpy(np.stack([labels % classes for _, labels in scenes]))
        self._mode, self._answers = self._repeatable_answers()

    def measure(self, device: Device, recipe: Recipe) -> Parity:
        """Run the batch on the device with this recipe, and return its errors."""
        engine = Engine(device, self._network, self._classes, self._settings, recipe)
        engine.set_class_weights(self._class_weights)
        images = self._images.to(device.torch_device)
        labels = self._labels.to(device.torch_device)
        output_error, gradient_error = self._training_errors(engine, images, labels)
        output_tolerance, gradient_tolerance = TOLERANCES[recipe.precision]
        return Parity(
            output_error=output_error,
            gradient_error=gradient_error,
            inference_error=self._inference_error(engine, images),
            output_tolerance=output_tolerance,
            gradient_tolerance=gradient_tolerance,
        )

    def _inference_error(self, engine: Engine, images: Tensor) -> float | None:
        """Return the worst error among the logits, the confusion matrix and the predicted labels."""
        exact = self._answers.inferred
        engine.load_weights(self._other_weights)
        engine.start_evaluating()
        with self._mode.applied():
            for _ in range(GRAPH_CALLS if engine.recipe.graphs else 1):
                other_images, other_labels = self._other_batch(engine.device)
                engine.score(other_images, other_labels)
                engine.predict(other_images)
        engine.load_weights(self._answers.later_weights)
        engine.start_evaluating()
        engine.read_metrics()  # drops what has been counted so far

        likeliest = exact.argmax(1).to(self._labels.dtype).to(engine.device.torch_device)
        with self._mode.applied():
            scored = _error(engine.score(images, likeliest), exact)
        _, confusion = engine.read_metrics()
        with self._mode.applied():
            predicted = _least_error(engine.predict(images), exact)
        return _worst(scored, _least_counted_error(confusion, exact), predicted)

    def _training_errors(self, engine: Engine, images: Tensor, labels: Tensor) -> tuple[float | None, float | None]:
        """Return the errors of the outputs and of the gradients, in one training step."""
        engine.start_training()
        self._mode.start_training(engine.model)
        if engine.recipe.training_graphs:
            engine.load_weights(self._other_weights)
            with self._mode.applied():
                engine.backward(*self._other_batch(engine.device))
            engine.device.mark_step()
            engine.load_weights(self._network.state_dict())
        for _ in range(_MOST_SCALES):
            with self._mode.applied():
                outputs = engine.backward(images, labels)
            engine.device.mark_step()
            output_error = _error(outputs, self._answers.outputs)
            gradient_error = _error(engine.gradient(), self._answers.gradient)
            if gradient_error is not None or engine.recipe.precision != "fp16":
                break
            with self._mode.applied():
                engine.step(images, labels)  # as in training, a step that overflows halves the loss's scale
            engine.load_weights(self._network.state_dict())
        return output_error, gradient_error

    @property
    def _other_weights(self) -> dict[str, Tensor]:
        """Graphs are recorded with other weights and crops, so that one which replays those shows up."""
        negated = {name: -weight.detach() for name, weight in self._network.named_parameters(remove_duplicate=False)}
        return self._network.state_dict() | negated

    def _other_batch(self, device: Device) -> tuple[Tensor, Tensor]:
        return (255 - self._images).to(device.torch_device), self._labels.flip(1).to(device.torch_device)

    def _repeatable_answers(self) -> tuple[DeterminismMode, _Answers]:
        """Find the mildest mode under which the network gives the same answers twice."""
        answers, is_deterministic = self._exact(_MODES[0], seed=0)
        if is_deterministic:
            return _MODES[0], answers
        for mode in _MODES[1:]:
            with suppress(RuntimeError):  # a checkpointed layer notices that it is recomputed without the mode
                answers, again = (self._exact(mode, seed)[0] for seed in (0, 1))
                if all(map(_is_same, answers[:3], again[:3])):
                    return mode, answers
        raise ValueError("The network gives other answers each time.")

    def _exact(self, mode: DeterminismMode, seed: int) -> tuple[_Answers, bool]:
        """Work out the answers in float64. Also returns whether they were free of randomness."""
        exact = Segmenter(copy.deepcopy(self._network), self._settings.normalise).double()
        loss = Loss(self._settings, self._classes).double()
        if self._class_weights is not None:
            loss.weights = torch.from_numpy(self._class_weights)
        images = self._images.permute(0, 3, 1, 2).double() / 255
        labels = self._labels.long()
        mode.start_training(exact)
        with mode.applied(seed):
            before = generator_states()
            heads = [upsample_logits(logits, images) for logits in exact.heads(images)]
            (loss.of_heads(heads, labels)[0] / loss.mass(labels).sum()).backward()
            parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in exact.parameters()]
            # Fresh running statistics would pass the signal on almost unchanged, and hide a faulty layer.
            for layer in exact.modules():
                if isinstance(layer, _BatchNorm):
                    layer.momentum = 1.0
            with torch.no_grad():
                is_deterministic = _is_same(exact(images), heads[0]) and generator_states() == before
        with mode.applied(seed), torch.no_grad():
            inferred = exact.eval()(images)
            is_deterministic = is_deterministic and generator_states() == before
        gradient = torch.cat([part.flatten() for part in parts])
        return _Answers(heads[0].detach(), gradient, inferred, exact.float().network.state_dict()), is_deterministic


class DeviceParity:
    """Checks any recipe of one network on one device. The float64 answers are worked out once, when first needed."""

    def __init__(self, device: Device, network: nn.Module, classes: int, settings: TrainingSettings | None = None):
        self._device = device
        self._make_check = partial(ParityCheck, network, classes, settings)

    def measure(self, recipe: Recipe) -> Parity | None:
        """Return a recipe's errors, or None if there are no answers to hold it against."""
        return None if isinstance(self._check, str) else self._check.measure(self._device, recipe)

    @property
    def obstacle(self) -> str | None:
        """Why parity cannot be checked, if it cannot."""
        return self._check if isinstance(self._check, str) else None

    @cached_property
    def _check(self) -> ParityCheck | str:
        try:
            return self._make_check()
        except InputError:
            raise
        except Exception as error:  # a network may refuse this size or type in any way, or stay random
            first_line = str(error).strip().partition("\n")[0][:200]
            return f"in float64 on {SIDE}x{SIDE} crops, the network raised {type(error).__name__}: {first_line}"


@torch.no_grad()
def _without_zero_layers(network: nn.Module) -> nn.Module:
    """Return a copy with no layer of zeros. A head or a residual branch of zeros would hide all before it."""
    network = copy.deepcopy(network)
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        if weight.is_floating_point() and weight.ndim and not name.endswith("bias") and not weight.any():
            weight.copy_(torch.randn(weight.shape, generator=generator) * 0.3 / math.sqrt(weight[:1].numel() or 1))
    return network


def _is_same(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=1e-9, atol=1e-12, equal_nan=True)


def _error(found: Tensor, exact: Tensor) -> float | None:
    return _relative((found.cpu().double() - exact).norm(), exact)


def _relative(distance: Tensor | float, exact: Tensor) -> float | None:
    """Divide a distance by the exact answer's norm. None where that is not finite."""
    error = (distance / exact.norm()).item()
    return error if math.isfinite(error) else None


def _worst(*errors: float | None) -> float | None:
    return None if None in errors else max(error or 0.0 for error in errors)


def _least_counted_error(confusion: np.ndarray, exact: Tensor) -> float | None:
    """Return the smallest error in logits that could give this confusion matrix, whose truth is the exact labels."""
    gaps = (exact.amax(1, keepdim=True) - exact).movedim(1, -1)
    likeliest = exact.argmax(1)
    squares = 0.0
    for truth, counts in enumerate(torch.from_numpy(confusion)):
        nearest_first = gaps[likeliest == truth].sort(0).values
        if counts.sum() != len(nearest_first):
            return None
        is_counted = torch.arange(len(nearest_first))[:, None] < counts
        squares += nearest_first[is_counted].square().sum().item()
    return _relative(math.sqrt(squares / 2), exact)


def _least_error(predicted: Tensor, exact: Tensor) -> float | None:
    """Return the smallest error in logits that could give these labels. A near tie that flips costs little."""
    chosen = predicted.cpu().long()[:, None]
    if chosen.max() >= exact.shape[1]:
        return None
    gaps = exact.amax(1, keepdim=True) - exact.gather(1, chosen)  # two logits must each move by half of it
    return _relative(gaps.norm() / math.sqrt(2), exact)
