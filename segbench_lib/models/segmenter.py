"""One way in and one way out for every network, whatever it expects and returns."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from segbench_lib.errors import InputError

IMAGENET = (0.485, 0.456, 0.406, 0.229, 0.224, 0.225)  # the means, then the standard deviations
_MAIN = ("out", "logits")
_AUXILIARY = ("aux", "aux_logits", "auxiliary_logits")


class Segmenter(nn.Module):
    """Maps float images [N, 3, H, W] in 0..1 to logits [N, classes, H, W].

    Checkpoints hold the weights of `network`, under the names that it gives them.
    """

    mean: Tensor | None
    deviation: Tensor | None

    def __init__(self, network: nn.Module, normalise: str | Sequence[float] | None = None):
        super().__init__()
        self.network = network
        numbers = IMAGENET if isinstance(normalise, str) else normalise
        for name, start in (("mean", 0), ("deviation", 3)):
            levels = torch.tensor(numbers[start : start + 3]).view(1, 3, 1, 1) if numbers else None
            self.register_buffer(name, levels, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Return the main logits, at the images' size."""
        return upsample_logits(self.heads(images)[0], images)

    def heads(self, images: Tensor) -> list[Tensor]:
        """Return the main logits and then those of any auxiliary heads, at the sizes that the network gives them."""
        if self.mean is not None and self.deviation is not None:
            images = (images - self.mean) / self.deviation
        return _heads(self.network(images))


def upsample_logits(logits: Tensor, images: Tensor) -> Tensor:
    """Upsample logits to the images' size, if they are smaller."""
    if logits.shape[2:] == images.shape[2:]:
        return logits
    return F.interpolate(logits, images.shape[2:], mode="bilinear")


def _heads(output: Any) -> list[Tensor]:
    """Find the logits in what a network returns: a tensor, a tuple, a mapping or an object with fields."""
    if isinstance(output, Tensor):
        return [output]
    main = _first_field(output, _MAIN)
    if main is None and isinstance(output, tuple | list) and output:
        main = output[0]
    heads = [main]
    auxiliary = _first_field(output, _AUXILIARY)
    if auxiliary is not None:
        heads += auxiliary if isinstance(auxiliary, tuple | list) else [auxiliary]
    if not all(isinstance(head, Tensor) for head in heads):
        names = f" with {', '.join(map(str, output))}" if isinstance(output, Mapping) else ""
        raise InputError(
            f"The network returns a {type(output).__name__}{names}, in which no logits are found. Return them as a "
            "tensor, first in a tuple, or under the name `out` or `logits`."
        )
    return heads


def _first_field(output: Any, names: tuple[str, ...]) -> Any:
    """Return the first of some keys or attributes that an output has, or None."""
    for name in names:
        value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
        if value is not None:
            return value
    return None
