"""The layers of the UNets, each with a faster way to compute the same function. fusion.py switches those on."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ALIGNMENT = 8  # matrix units want channel counts that are a multiple of this


class ConvUnit(nn.Module):
    """3x3 convolution with bias, batch norm, ReLU."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm = nn.BatchNorm2d(outputs)
        self.skip_bias = self.pad_channels = False

    def forward(self, images: Tensor) -> Tensor:
        weight = self.conv.weight
        bias = self.conv.bias
        norm = self.norm
        if self.pad_channels:
            images = padded(images, 1)
            weight = padded(weight, 1)
        if self.skip_bias and norm.training:
            # The batch mean cancels the bias, which matters only to the running mean. Adding its share there
            # keeps the stored statistics those of the plain layer, so checkpoints suit either.
            assert bias is not None and norm.running_mean is not None and norm.momentum is not None
            norm.running_mean.add_(bias.detach() * (norm.momentum / (1 - norm.momentum)))
            bias = None
        return F.relu(norm(F.conv2d(images, weight, bias, padding=1)), inplace=True)


class Head(nn.Conv2d):
    """1x1 convolution to the classes."""

    def __init__(self, inputs: int, classes: int):
        super().__init__(inputs, classes, 1)
        self.pad_channels = self.as_products = False

    def forward(self, features: Tensor) -> Tensor:
        assert self.bias is not None
        if self.as_products:  # with a plane for each class, the loss and the argmax take many pixels at once
            weight = self.weight.flatten(1).expand(len(features), -1, -1)
            logits = torch.bmm(weight, features.flatten(2))
            return (logits + self.bias[:, None].to(logits.dtype)).unflatten(2, features.shape[2:])
        if not self.pad_channels:
            return super().forward(features)
        return F.conv2d(features, padded(self.weight, 0), padded(self.bias, 0))[:, : self.out_channels]


class Up(nn.ConvTranspose2d):
    """2x2 transposed convolution that doubles the size. Its patches do not overlap, so it is one matrix product."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__(inputs, outputs, 2, stride=2)
        self.as_products = False

    def forward(self, features: Tensor) -> Tensor:  # type: ignore[override]
        if not self.as_products:
            return super().forward(features)
        assert self.bias is not None
        count, _, height, width = features.shape
        rows = features.permute(0, 2, 3, 1).flatten(0, 2)  # [N * H * W, inputs]
        patches = rows @ self.weight.permute(0, 2, 3, 1).flatten(1)  # [N * H * W, 2 * 2 * outputs]
        pixels = patches.view(count, height, width, 2, 2, -1).transpose(2, 3).reshape(count, 2 * height, 2 * width, -1)
        return (pixels + self.bias.to(pixels.dtype)).permute(0, 3, 1, 2)


def block(inputs: int, outputs: int) -> nn.Sequential:
    """Make the UNet's double convolution."""
    return nn.Sequential(ConvUnit(inputs, outputs), ConvUnit(outputs, outputs))


def padded(tensor: Tensor, dimension: int) -> Tensor:
    """Add zeros along one dimension, up to a multiple of the alignment."""
    missing = -tensor.shape[dimension] % ALIGNMENT
    if not missing:
        return tensor
    result = F.pad(tensor, [0, 0] * (tensor.ndim - 1 - dimension) + [0, missing])
    is_channels_last = tensor.ndim == 4 and tensor.is_contiguous(memory_format=torch.channels_last)
    return result.contiguous(memory_format=torch.channels_last) if is_channels_last else result
