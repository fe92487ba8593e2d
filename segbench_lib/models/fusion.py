"""Turning a plain network into a faster one that computes the same function."""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segbench_lib.models.layers import ConvUnit, Head, Up, padded

ConvRelu = Callable[[Tensor, Tensor, Tensor], Tensor]
Network = TypeVar("Network", bound=nn.Module)


def can_rewrite(model: nn.Module) -> bool:
    """Tell whether a network is built of the layers that can be rewritten."""
    return any(isinstance(layer, ConvUnit) for layer in model.modules())


def rewrite(model: nn.Module, skip_bias: bool, pad_channels: bool, as_products: bool) -> None:
    """Switch the layers' faster forms on or off, in place. Their weights, and so checkpoints, stay as they are."""
    for layer in model.modules():
        if isinstance(layer, ConvUnit | Head):
            layer.pad_channels = pad_channels
        if isinstance(layer, Up | Head):
            layer.as_products = as_products
        if isinstance(layer, ConvUnit):
            layer.skip_bias = skip_bias
            assert layer.conv.bias is not None
            layer.conv.bias.requires_grad_(not skip_bias)  # its true gradient is zero


class _FoldedUnit(nn.Module):
    """A ConvUnit for inference, with batch norm multiplied into the convolution."""

    weight: Tensor
    bias: Tensor

    def __init__(self, unit: ConvUnit, dtype: torch.dtype, conv_relu: ConvRelu | None):
        super().__init__()
        self.conv_relu = conv_relu
        self.pad_channels = unit.pad_channels
        weight, bias = _fold(unit)
        self.register_buffer("weight", weight.to(dtype))
        self.register_buffer("bias", bias.to(dtype))

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.weight.dtype)
        images = padded(images, 1) if self.pad_channels else images
        if self.conv_relu:
            return self.conv_relu(images, self.weight, self.bias)
        return F.relu(F.conv2d(images, self.weight, self.bias, padding=1), inplace=True)


def fold_batch_norm(model: Network, dtype: torch.dtype, conv_relu: ConvRelu | None = None) -> Network:
    """Copy a network for inference, with each batch norm folded into its convolution."""
    units = {id(unit): _FoldedUnit(unit, dtype, conv_relu) for unit in model.modules() if isinstance(unit, ConvUnit)}
    # As deepcopy's memo, `units` puts each folded unit in the place of its original.
    inference_copy = copy.deepcopy(model, units).eval().requires_grad_(False)
    for layer in inference_copy.modules():
        if isinstance(layer, nn.ConvTranspose2d | Head):
            layer.to(dtype)  # cast once, not at every call
    return inference_copy


@torch.no_grad()
def refresh_folded(inference_copy: nn.Module, model: nn.Module) -> None:
    """Bring a folded copy up to date with the model's weights, in place, so that what was compiled stays valid."""
    state = model.state_dict()
    for name, unit in model.named_modules():
        if isinstance(unit, ConvUnit):
            state[f"{name}.weight"], state[f"{name}.bias"] = _fold(unit)
    for name, tensor in inference_copy.state_dict().items():
        tensor.copy_(state[name])


@torch.no_grad()
def _fold(unit: ConvUnit) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that does the work of a unit's convolution and batch norm."""
    conv = unit.conv
    norm = unit.norm
    assert conv.bias is not None and norm.running_mean is not None and norm.running_var is not None
    scale = norm.weight / (norm.running_var + norm.eps).sqrt()
    weight = conv.weight * scale.view(-1, 1, 1, 1)
    bias = (conv.bias - norm.running_mean) * scale + norm.bias
    return padded(weight, 1) if unit.pad_channels else weight, bias
