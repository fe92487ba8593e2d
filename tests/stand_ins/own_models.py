"""Networks as a user would bring them."""

import torch
from torch import nn


def with_dropout(num_classes):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Dropout(0.3), nn.Conv2d(8, num_classes, 1))


def half_size(classes):
    return nn.Conv2d(3, classes, 2, stride=2)


class _Diverging(nn.Conv2d):
    def forward(self, images):
        return super().forward(images) * float("nan")


def diverging(classes):
    return _Diverging(3, classes, 1)


class _Greedy(nn.Conv2d):
    def forward(self, images):
        if self.training and len(images) > 4:
            torch.empty(2**46, dtype=torch.uint8)
        return super().forward(images)


def greedy(classes):
    """Asks for 64 TiB when it trains on more than four crops."""
    return _Greedy(3, classes, 1)
