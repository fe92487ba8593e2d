"""Several black-and-white masks of one image, read as one (setting: `merge_masks`)."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segbench_lib.data.formats.mask_files import MaskFile, read_mask
from segbench_lib.data.masks import Mask, Region, Size, paint
from segbench_lib.data.pictures import BadFile
from segbench_lib.data.spec import Labels


@dataclass(frozen=True)
class Merged(Labels):
    """The masks of one image, each of one class or one object."""

    parts: tuple[tuple[str, str], ...]  # each file, and the class that it shows
    is_black_on_white: bool = False

    @property
    def files(self) -> list[str]:
        return [file for file, _ in self.parts]

    def size(self, root: Path) -> Size:
        """Return the size, which all parts must share."""
        sizes = {MaskFile(file).size(root) for file in self.files}
        if len(sizes) > 1:
            raise BadFile("differ in size from other masks of their image", self.file)
        return sizes.pop()

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        """Paint the largest class first, so that none hides a smaller one."""
        layers: dict[str, np.ndarray] = {}
        for (_, name), is_white in zip(self.parts, self.white_areas(root, encoding), strict=True):
            layers[name] = layers.get(name, False) | (is_white ^ self.is_black_on_white)
        names = sorted(layers, key=lambda name: -np.count_nonzero(layers[name]))
        return paint(((name, Region(layers[name])) for name in names), size, self.file)

    def white_areas(self, root: Path, encoding: str) -> Iterator[np.ndarray]:
        """Yield where each part is white."""
        for file in self.files:
            mask = read_mask(root / file, encoding)
            is_white = mask.where(lambda level: level != 0) if encoding == "nonzero" else mask.foreground()
            if is_white is None:
                raise BadFile("hold several classes, so they cannot be merged. Choose others (setting: masks)", file)
            yield is_white
