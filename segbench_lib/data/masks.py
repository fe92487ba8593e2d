"""A mask in memory, which is what every label format is read into. Its values are not yet class ids."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

from segbench_lib.data.classes import BACKGROUND, Colour
from segbench_lib.data.pictures import BadFile

MAX_VALUES = 256  # in one mask
Size = tuple[int, int]  # width and height


class MaskValue(NamedTuple):
    """A label as its file holds it: a number, a colour, a palette's number with its colour, or a class name."""

    number: int | None = None
    colour: Colour | None = None
    name: str = ""

    @property
    def level(self) -> int:
        """The brightness of a colour, or else the number."""
        return max(self.colour) if self.colour else self.number or 0

    @property
    def is_grey(self) -> bool:
        return not self.colour or len(set(self.colour)) == 1


@dataclass
class Texture:
    """How a mask's values are arranged, by which detection tells a class from the blur along an edge."""

    runs: list[int] = field(default_factory=list)  # for each value, its number of runs along the rows
    edge_runs: list[int] = field(default_factory=list)  # those that are short, between a lower value and a higher
    is_two_tone: bool = False  # only black and one bright tone fill an area
    is_smeared: bool = False  # by JPEG or by smooth resizing
    tint: Colour | None = None  # of the bright tone, in quarters of full brightness


@dataclass
class Mask:
    """A palette picture: `values[indices[row, column]]` is the label of a pixel."""

    values: list[MaskValue]
    indices: np.ndarray  # uint8
    counts: list[int] = field(default_factory=list)  # pixels of each value; counted here unless given
    texture: Texture = field(default_factory=Texture)

    def __post_init__(self) -> None:
        self.counts = self.counts or Image.fromarray(self.indices).histogram()[: len(self.values)]

    def where(self, test: Callable[[int], bool]) -> np.ndarray:
        """Return which pixels have a level that passes `test`."""
        return np.array([test(value.level) for value in self.values])[self.indices]

    def foreground(self) -> np.ndarray | None:
        """Return where the mask is not black, or None if it shows more than one class."""
        if self.texture.is_two_tone and len(self.values) > 2:  # soft edges
            return self.where(lambda level: level > 127)
        if sum(value.level != 0 for value in self.values) < 2:
            return self.where(lambda level: level > 0)
        return None


class Region(NamedTuple):
    """The pixels of one object: a boolean patch, and where its corner lies in the frame."""

    inside: np.ndarray
    left: int = 0
    top: int = 0


def paint(regions: Iterable[tuple[str, Region]], size: Size, file: str) -> Mask:
    """Paint regions on a background, each over the last. Each comes with the name of its class."""
    index_of = {BACKGROUND: 0}
    indices = np.zeros(size[::-1], np.uint8)
    for name, (inside, left, top) in regions:
        index = index_of.setdefault(name, len(index_of))
        if index == MAX_VALUES:
            raise BadFile(f"give one image more than {MAX_VALUES - 1} classes", file)
        # Cut off what lies outside the frame.
        inside = inside[max(-top, 0) :, max(-left, 0) :]
        target = indices[max(top, 0) :, max(left, 0) :][: inside.shape[0], : inside.shape[1]]
        np.copyto(target, np.uint8(index), where=inside[: target.shape[0], : target.shape[1]])
    return Mask([MaskValue(name=name) for name in index_of], indices)
