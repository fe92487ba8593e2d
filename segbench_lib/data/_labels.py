"""The seam between label formats and the store. A format is a subclass of `Labels`; those here read mask files."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from segbench_lib.data._masks import MAX_VALUES, Mask, Value, counted, read_mask
from segbench_lib.data._palettes import Tag, by_id, keyed
from segbench_lib.data._pictures import BadFile, read_header

Size = tuple[int, int]  # width and height
BACKGROUND = "background"
UNLABELLED = "__ignore__"  # LabelMe's name for it


@dataclass(frozen=True)
class Labels(ABC):
    """One frame's labels, not yet read. Its repr and its files' dates decide whether a store is built again."""

    file: str

    @property
    def files(self) -> list[str]:
        return [self.file]

    @abstractmethod
    def size(self, root: Path) -> Size | None:
        """Of the picture that was labelled. None where the labels fit any size."""

    @abstractmethod
    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        """Either all of its values have a name, or none has and the class table gives them one."""


@dataclass(frozen=True)
class Pair:
    image: str
    labels: Labels
    given_split: str | None = None
    page: int | None = None  # where the image is a stack

    @property
    def mask(self) -> str:
        return self.labels.file


@dataclass(frozen=True)
class MaskFile(Labels):
    """A picture, a page of a TIFF or a NumPy array."""

    page: int | None = None

    def size(self, root: Path) -> Size:
        header = read_header(root / self.file, self.page)
        if len(header.pages) > 1:
            raise BadFile("are stacks of masks, which need the name .tif and cannot be merged", self.file)
        return header.size

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        return read_mask(root / self.file, encoding, self.page)


@dataclass(frozen=True)
class OwnNumbering(MaskFile):
    """A mask whose folder has a class table that disagrees with those of other folders."""

    tags: tuple[Tag, ...] = ()

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        mask = super().read(root, size, encoding)
        if mask.texture.is_smeared:
            return mask
        colours, ids = keyed(self.tags, "colour"), by_id(self.tags)
        names = []
        for value in mask.values:
            is_id = value.index_ is not None or value.is_grey or not any((value.colour or ())[1:])
            number = value.level if value.index_ is None else value.index_
            tag = colours.get(value.colour) if colours and value.colour else ids.get(number) if is_id else None
            if tag is None and not (is_id and number in (255, -1)):
                raise BadFile(
                    "hold values that the class table of their folder lacks. Add them to it",
                    f"{self.file} ({value.colour if value.index_ is None else value.index_})",
                )
            names.append(Value(None, None, tag.name if tag and tag.name else UNLABELLED))
        return Mask(names, mask.counts, mask.positions)


@dataclass(frozen=True)
class Merged(Labels):
    """Several black-and-white masks of one image."""

    parts: tuple[tuple[str, str], ...]  # each file, and the class that it shows
    is_black_on_white: bool = False

    @property
    def files(self) -> list[str]:
        return [file for file, _ in self.parts]

    def size(self, root: Path) -> Size:
        sizes = {MaskFile(file).size(root) for file in self.files}
        if len(sizes) > 1:
            raise BadFile("differ in size from other masks of their image", self.file)
        return sizes.pop()

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        layers: dict[str, np.ndarray] = {}
        for (_, name), white in zip(self.parts, self.whites(root, encoding), strict=True):
            layers[name] = layers.get(name, False) | (white ^ self.is_black_on_white)
        names = sorted(layers, key=lambda name: -np.count_nonzero(layers[name]))  # so that none hides a smaller one
        return painted(((name, Region(layers[name])) for name in names), size, self.file)

    def whites(self, root: Path, encoding: str) -> Iterator[np.ndarray]:
        for file in self.files:
            mask = read_mask(root / file, encoding)
            is_set = np.array([value.level != 0 for value in mask.values])
            if (white := is_set[mask.positions] if encoding == "nonzero" else mask.foreground()) is None:
                raise BadFile("hold several classes, so they cannot be merged. Choose others (setting: masks)", file)
            yield white


class Region(NamedTuple):
    inside: np.ndarray  # bool
    left: int = 0
    top: int = 0


def painted(regions: Iterable[tuple[str, Region]], size: Size, file: str) -> Mask:
    """Named regions, each over the last, on a background. Only one at a time need be in memory."""
    numbers = {BACKGROUND: 0}
    positions = np.zeros(size[::-1], np.uint8)
    for name, (inside, left, top) in regions:
        if numbers.setdefault(name, len(numbers)) == MAX_VALUES:
            raise BadFile(f"give one image more than {MAX_VALUES - 1} classes", file)
        inside = inside[max(-top, 0) :, max(-left, 0) :]
        target = positions[max(top, 0) :, max(left, 0) :][: inside.shape[0], : inside.shape[1]]
        np.copyto(target, np.uint8(numbers[name]), where=inside[: target.shape[0], : target.shape[1]])
    return counted([Value(None, None, name) for name in numbers], positions)
