"""SegFormer (Xie et al., 2021): width 32 is its B0 and width 64 its B1.

It is trained from scratch, and without dropout, so that every device does the same arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_HEADS = (1, 2, 5, 8)
_REDUCTIONS = (8, 4, 2, 1)
_BLOCKS_PER_STAGE = 2


def _on_grid(layer: nn.Module, tokens: Tensor) -> Tensor:
    """Apply a convolution to tokens laid out as [N, H, W, C]."""
    return layer(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Block(nn.Module):
    """Self-attention on a reduced grid of keys, then the Mix-FFN."""

    def __init__(self, channels: int, heads: int, reduction: int):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(channels)
        self.mix_norm = nn.LayerNorm(channels)
        self.query = nn.Linear(channels, channels)
        self.key_value = nn.Linear(channels, 2 * channels)
        self.out = nn.Linear(channels, channels)
        self.reduce = nn.Conv2d(channels, channels, reduction, stride=reduction) if reduction > 1 else None
        self.reduce_norm = nn.LayerNorm(channels) if reduction > 1 else nn.Identity()
        self.widen = nn.Linear(channels, 4 * channels)
        self.narrow = nn.Linear(4 * channels, channels)
        self.mix = nn.Conv2d(4 * channels, 4 * channels, 3, padding=1, groups=4 * channels)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.attention_norm(tokens)
        context = self.reduce_norm(_on_grid(self.reduce, normed)) if self.reduce else normed
        query, key, value = (
            part.flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed), *self.key_value(context).chunk(2, -1))
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(attended.transpose(1, 2).reshape(tokens.shape))
        hidden = _on_grid(self.mix, self.widen(self.mix_norm(tokens)))
        return tokens + self.narrow(F.gelu(hidden))


class SegFormer(nn.Module):
    """Four stages of transformer blocks, and a decoder that fuses their outputs."""

    def __init__(self, classes: int, width: int = 32):
        super().__init__()
        widths = [width * heads for heads in _HEADS]
        decoder = min(256, 8 * width)
        self.patches = nn.ModuleList(
            nn.Conv2d(inputs, channels, 3, stride=2, padding=1)
            if stage
            else nn.Conv2d(3, channels, 7, stride=4, padding=3)
            for stage, (inputs, channels) in enumerate(zip([3, *widths], widths, strict=False))
        )
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(channels),
                *(_Block(channels, heads, reduction) for _ in range(_BLOCKS_PER_STAGE)),
                nn.LayerNorm(channels),
            )
            for channels, heads, reduction in zip(widths, _HEADS, _REDUCTIONS, strict=True)
        )
        self.project = nn.ModuleList(nn.Linear(channels, decoder) for channels in widths)
        self.fuse = nn.Sequential(nn.Conv2d(4 * decoder, decoder, 1, bias=False), nn.BatchNorm2d(decoder), nn.ReLU())
        self.head = nn.Conv2d(decoder, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        tokens = images.permute(0, 2, 3, 1)
        maps = []
        for patch, stage, project in zip(self.patches, self.stages, self.project, strict=True):
            tokens = stage(_on_grid(patch, tokens))
            maps.append(project(tokens).permute(0, 3, 1, 2))
        enlarged = [F.interpolate(coarse, maps[0].shape[2:], mode="bilinear") for coarse in maps[:0:-1]]
        logits = self.head(self.fuse(torch.cat([*enlarged, maps[0]], 1)))
        return F.interpolate(logits, images.shape[2:], mode="bilinear")
