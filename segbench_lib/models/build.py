"""From the `model` setting to a network on the CPU, and the work that it does."""

import copy
import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from segbench_lib.errors import InputError
from segbench_lib.interrupts import uninterrupted
from segbench_lib.models.pretrained import load_first_weights
from segbench_lib.models.randomness import seeded
from segbench_lib.models.segformer import SegFormer
from segbench_lib.models.segmenter import Segmenter
from segbench_lib.models.unet import UNet, UNetPlusPlus
from segbench_lib.models.user_code import import_function
from segbench_lib.params import TrainingSettings
from segbench_lib.records import ModelInfo

_BUILT_IN: dict[str, Callable[..., nn.Module]] = {"unet": UNet, "unetpp": UNetPlusPlus, "segformer": SegFormer}


class Examined(NamedTuple):
    info: ModelInfo
    idle_parameters: int  # those that are meant to train, but that the loss does not depend on
    gives_shares: bool  # its outputs add up to 1, as after a softmax


def build_model(
    name: str, classes: int, width: int | None = None, seed: int = 0, arguments: Mapping[str, Any] | None = None
) -> nn.Module:
    """A built-in network (at its published size when `width` is None), or `package.module:function`.

    Weights are drawn on the CPU, so one seed gives every device the same start. `arguments` go to the function.
    """
    if name in _BUILT_IN:
        builder = partial(_BUILT_IN[name], classes, width) if width else partial(_BUILT_IN[name], classes)
    else:
        builder = _users_builder(name, classes, copy.deepcopy(dict(arguments or {})))
    with seeded(seed):
        model = builder()
    if not isinstance(model, nn.Module):
        raise InputError(f"model={name} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def first_network(settings: TrainingSettings, classes: int, seed: int = 0) -> tuple[nn.Module, str | None]:
    """The network that training starts from, and a note on its first weights."""
    network = build_model(settings.model, classes, settings.width, seed, settings.model_args)
    return network, load_first_weights(network, settings.first_weights, classes) if settings.first_weights else None


def describe(name: str, model: nn.Module, classes: int, height: int, width: int) -> ModelInfo:
    return examine(name, model, classes, height, width).info


@uninterrupted()  # counting switches torch into modes that it must leave again
def examine(name: str, model: nn.Module, classes: int, height: int, width: int) -> Examined:
    """Count parameters and FLOPs, and refuse a network whose output has the wrong shape."""
    # Shapes alone are enough for ours. A user's network may read values, so it really runs.
    where = "meta" if name in _BUILT_IN else "cpu"
    trial = Segmenter(_trainable_copy(name, model)).to(where).train()
    images = torch.zeros(2, 3, height, width, device=where)
    # The counter has no formula for the CPU's fused attention, and would count it as free.
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    with seeded(0), sdpa_kernel(SDPBackend.MATH), counter:
        try:
            heads = trial.heads(images)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            cause = str(error) or type(error).__name__
            raise InputError(f"model={name} fails on images of shape {list(images.shape)}: {cause}") from None
        for logits in heads:
            if logits.ndim != 4 or logits.shape[:2] != (2, classes) or not _is_strided(logits, height, width):
                raise InputError(
                    f"model={name} gives shape {list(logits.shape)} for images of shape {list(images.shape)}. It must "
                    f"give logits of shape {[2, classes, height, width]}: batch, classes, height, width. The last "
                    "two may be divided by one whole number."
                )
        if not heads[0].requires_grad:
            raise InputError(f"model={name} has no weights to train.")
        forward = counter.get_total_flops()
        torch.stack([logits.sum() for logits in heads]).sum().backward()
    stored = {id(value): value for value in model.state_dict(keep_vars=True).values()}  # tied weights count once
    info = ModelInfo(
        name=name,
        parameters=sum(weight.numel() for weight in model.parameters()),
        size_bytes=sum(value.nbytes for value in stored.values() if isinstance(value, Tensor)),
        forward_flops=forward / 2 or None,
        train_flops=counter.get_total_flops() / 2 or None,
    )
    idle = sum(weight.numel() for weight in trial.parameters() if weight.requires_grad and weight.grad is None)
    gives_shares = where == "cpu" and heads[0].min() >= 0 and (heads[0].sum(1) - 1).abs().max() < 1e-4
    return Examined(info, idle, bool(gives_shares))


def _trainable_copy(name: str, model: nn.Module) -> nn.Module:
    """Every run, trial and check trains a copy."""
    if any(map(nn.parameter.is_lazy, model.state_dict(keep_vars=True).values())):
        raise InputError(f"model={name} has lazy layers, which have no weights yet. Call it once in its builder.")
    try:
        copied = copy.deepcopy(model)
    except Exception as error:
        raise InputError(
            f"model={name} cannot be copied with copy.deepcopy: {str(error).partition('.')[0]}. It may hold a computed "
            "tensor, as the old weight_norm does; use that of torch.nn.utils.parametrizations."
        ) from None
    if not all(weight.is_leaf for weight in copied.parameters()):
        raise InputError(f"model={name} cannot be trained once copied. Return the network itself, not a scripted one.")
    return copied


def _is_strided(logits: Tensor, height: int, width: int) -> bool:
    """Unpadded convolutions also give smaller logits. Those cover the middle alone, and must not be stretched."""
    rows, columns = logits.shape[2:]
    return any(
        abs(height / stride - rows) < 1 and abs(width / stride - columns) < 1
        for stride in range(1, min(height, width) + 1)
    )


def _convolution_backward_flops(
    gradient: list[int], images: list[int], weight: list[int], *rest: object, **_: object
) -> int:
    """Each gradient costs one forward pass. torch's own formula overcounts grouped convolutions."""
    transposed, wanted = rest[4], rest[7]
    assert isinstance(wanted, list | tuple)
    grid = images if transposed else gradient
    return 2 * grid[0] * torch.Size(grid[2:]).numel() * torch.Size(weight).numel() * sum(wanted[:2])


_FORMULAS = {torch.ops.aten.convolution_backward: _convolution_backward_flops}


def _users_builder(name: str, classes: int, arguments: dict[str, Any]) -> partial[Any]:
    function = import_function("model", name)
    signature = inspect.signature(function)
    accepted = signature.parameters
    keyword = next((key for key in ("num_classes", "classes", "n_classes") if key in accepted), None)
    builder = partial(function, **{keyword: classes}) if keyword else partial(function, *[classes][: len(accepted)])
    try:
        signature.bind(*builder.args, **builder.keywords, **arguments)
    except TypeError as error:
        raise InputError(
            f"model={name} cannot be called with the number of classes and model_args: {str(error).split('() ')[-1]}. "
            f"It takes: {', '.join(accepted) or 'nothing'}."
        ) from None
    return partial(builder, **arguments)
