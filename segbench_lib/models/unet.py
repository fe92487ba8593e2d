"""The study's UNet, and UNet++ (Zhou et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segbench_lib.models.layers import Head, Up, block

LEVELS = 5


class UNet(nn.Module):
    """The study's UNet: five levels, with batch norm and transposed convolutions."""

    def __init__(self, classes: int, width: int = 64):
        super().__init__()
        widths = [width * 2**level for level in range(LEVELS)]
        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.up = nn.ModuleList(Up(2 * channels, channels) for channels in widths[-2::-1])
        self.merge = nn.ModuleList(block(2 * channels, channels) for channels in widths[-2::-1])
        self.head = Head(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        features = self.down[0](_halvable(images))
        skips = []
        for down in self.down[1:]:
            skips.append(features)
            features = down(F.max_pool2d(features, 2))
        for up, merge in zip(self.up, self.merge, strict=True):
            features = merge(torch.cat([up(features), skips.pop()], 1))
        return _cropped(self.head(features), images)


class UNetPlusPlus(nn.Module):
    """A UNet with nested skip paths, without deep supervision."""

    def __init__(self, classes: int, width: int = 32):
        super().__init__()
        widths = [width * 2**level for level in range(LEVELS)]
        self.down = nn.ModuleList(map(block, [3, *widths], widths))
        self.up = nn.ModuleDict()
        self.merge = nn.ModuleDict()
        for level, channels in enumerate(widths):
            for column in range(1, LEVELS - level):
                self.up[f"{level}_{column}"] = Up(2 * channels, channels)
                self.merge[f"{level}_{column}"] = block((column + 1) * channels, channels)
        self.head = Head(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        rows: list[list[Tensor]] = []  # the outputs at each level so far, from the encoder's rightwards
        for depth, down in enumerate(self.down):
            features = F.max_pool2d(rows[-1][0], 2) if rows else _halvable(images)
            rows.append([down(features)])
            for level in reversed(range(depth)):
                node = f"{level}_{depth - level}"
                from_below = self.up[node](rows[level + 1][-1])
                rows[level].append(self.merge[node](torch.cat([from_below, *rows[level]], 1)))
        return _cropped(self.head(rows[0][-1]), images)


def _halvable(images: Tensor) -> Tensor:
    """Pad images until every level can halve them. Training crops pass through untouched."""
    rows, columns = (-side % 2 ** (LEVELS - 1) for side in images.shape[2:])
    return F.pad(images, (0, columns, 0, rows), "replicate") if rows or columns else images


def _cropped(logits: Tensor, images: Tensor) -> Tensor:
    """Cut the padding of `_halvable` off the logits."""
    height, width = images.shape[2:]
    return logits if logits.shape[2:] == (height, width) else logits[:, :, :height, :width]
