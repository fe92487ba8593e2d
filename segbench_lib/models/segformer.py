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
    """A convolution over tokens laid out as [N, H, W, C]."""
    return layer(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class _Block(nn.Module):
    def __init__(self, wide: int, heads: int, reduction: int):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mix_norm = nn.LayerNorm(wide), nn.LayerNorm(wide)
        self.query, self.key_value, self.out = (nn.Linear(wide, wide), nn.Linear(wide, 2 * wide), nn.Linear(wide, wide))
        self.reduce = nn.Conv2d(wide, wide, reduction, stride=reduction) if reduction > 1 else None
        self.reduce_norm = nn.LayerNorm(wide) if reduction > 1 else nn.Identity()
        self.widen, self.narrow = nn.Linear(wide, 4 * wide), nn.Linear(4 * wide, wide)
        self.mix = nn.Conv2d(4 * wide, 4 * wide, 3, padding=1, groups=4 * wide)

    def forward(self, tokens: Tensor) -> Tensor:
        normed = self.attention_norm(tokens)
        context = self.reduce_norm(_on_grid(self.reduce, normed)) if self.reduce else normed
        query, key, value = (
            part.flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for part in (self.query(normed), *self.key_value(context).chunk(2, -1))
        )
        attended = F.scaled_dot_product_attention(query, key, value)
        tokens = tokens + self.out(attended.transpose(1, 2).reshape(tokens.shape))
        return tokens + self.narrow(F.gelu(_on_grid(self.mix, self.widen(self.mix_norm(tokens)))))


class SegFormer(nn.Module):
    def __init__(self, classes: int, width: int = 32):
        super().__init__()
        widths, decoder = [width * heads for heads in _HEADS], min(256, 8 * width)
        self.patches = nn.ModuleList(
            nn.Conv2d(inputs, wide, 3, stride=2, padding=1) if stage else nn.Conv2d(3, wide, 7, stride=4, padding=3)
            for stage, (inputs, wide) in enumerate(zip([3, *widths], widths, strict=False))
        )
        self.stages = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(wide),
                *(_Block(wide, heads, reduction) for _ in range(_BLOCKS_PER_STAGE)),
                nn.LayerNorm(wide),
            )
            for wide, heads, reduction in zip(widths, _HEADS, _REDUCTIONS, strict=True)
        )
        self.project = nn.ModuleList(nn.Linear(wide, decoder) for wide in widths)
        self.fuse = nn.Sequential(nn.Conv2d(4 * decoder, decoder, 1, bias=False), nn.BatchNorm2d(decoder), nn.ReLU())
        self.head = nn.Conv2d(decoder, classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        tokens, maps = images.permute(0, 2, 3, 1), []
        for patch, stage, project in zip(self.patches, self.stages, self.project, strict=True):
            tokens = stage(_on_grid(patch, tokens))
            maps.append(project(tokens).permute(0, 3, 1, 2))
        enlarged = [F.interpolate(found, maps[0].shape[2:], mode="bilinear") for found in maps[:0:-1]]
        logits = self.head(self.fuse(torch.cat([*enlarged, maps[0]], 1)))
        return F.interpolate(logits, images.shape[2:], mode="bilinear")
