"""Each pair as an 8-bit image and a mask of its size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from segbench_lib.data._depth import Window, fit_window
from segbench_lib.data._labels import Pair, Size
from segbench_lib.data._layout import Layout
from segbench_lib.data._masks import Mask, counted
from segbench_lib.data._pictures import (
    BadFile,
    in_threads,
    read_header,
    read_image,
    read_pixels,
    refusal,
    require_small,
)
from segbench_lib.params import DataSettings

_SAMPLED_FRAMES = 32
_MOST_REPORTED = 20
T = TypeVar("T")


class _Geometry(NamedTuple):
    size: Size  # of the image, once it is turned
    labels_size: Size
    orientation: int
    is_deep: bool


class FrameReader:
    """Checks the sizes of all pairs, and then reads any of them, whatever its format."""

    def __init__(self, layout: Layout, params: DataSettings):
        self._root = layout.source.folder
        self._params = params
        self.geometry = [found for _, found in each_pair(layout, self._measure)]
        self.notes: list[str] = []
        self._window = None
        if deep := [pair for pair, found in zip(layout.pairs, self.geometry, strict=True) if found.is_deep]:
            self._window = self._choose_window(replace(layout, pairs=deep[:: len(deep) // _SAMPLED_FRAMES + 1]))
            self.notes += self._window.notes(len(deep))
        if turned := sum(found.orientation > 1 for found in self.geometry):
            self.notes.append(f"Turned {turned:,} images upright, as their EXIF tags ask.")
        if resized := sum(found.size != found.labels_size for found in self.geometry):
            self.notes.append(f"Resized {resized:,} masks to their images (setting: resize_masks).")

    def read(self, number: int, pair: Pair) -> tuple[Image.Image, Mask]:
        found, params = self.geometry[number], self._params
        image = read_image(self._root / pair.image, found.orientation, pair.page, params.image_bands, self._window)
        mask = pair.labels.read(self._root, found.labels_size, params.mask_encoding)
        if found.labels_size != found.size:
            positions = Image.fromarray(mask.positions).resize(found.size, Image.Resampling.NEAREST)
            mask = counted(mask.values, np.asarray(positions), mask.texture)
        return image, mask

    def _measure(self, _: int, pair: Pair) -> _Geometry:
        wanted, header = pair.labels.size(self._root), read_header(self._root / pair.image, pair.page)
        if len(header.pages) > 1 and not self._params.image_bands:
            raise BadFile(
                "have several pages, but one mask. If the pages are bands, choose one or three, as "
                "--set image_bands=1,2,3 does. If they are slices, give each its page in the mask",
                f"{pair.image} ({len(header.pages)} pages)",
            )
        # Labelling tools show the turned picture, so that reading comes first.
        upright = header.size[::-1] if header.orientation > 4 else header.size
        readings = [(upright, header.orientation), (header.size, 1)]
        wanted = require_small(self._root / pair.mask, *(wanted or upright))
        scaled = [(size, turn) for size, turn in readings if _same_proportions(size, wanted)]
        for size, orientation in [found for found in readings if found[0] == wanted] + scaled:
            if size == wanted or self._params.resize_masks:
                return _Geometry(size, wanted, orientation, header.is_deep)
        raise BadFile(
            "differ in size from their masks, so the labels would not line up. Export both at one size"
            + (". Their proportions agree: use --set resize_masks=true if they show the same view" if scaled else ""),
            f"{pair.image} is {header.size[0]}x{header.size[1]} but {Path(pair.mask).name} is {wanted[0]}x{wanted[1]}",
        )

    def _choose_window(self, sample: Layout) -> Window:
        if self._params.image_range:
            low, high = self._params.image_range
            return Window(low, high, False)

        def levels(_: int, pair: Pair) -> np.ndarray:
            return np.asarray(read_pixels(self._root / pair.image, pair.page, self._params.image_bands))

        return fit_window(pixels for _, pixels in each_pair(sample, levels, "Sampling"))


def _same_proportions(first: Size, second: Size) -> bool:
    """To within a pixel of the smaller."""
    return min(*first, *second) > 0 and abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def each_pair(layout: Layout, work: Callable[[int, Pair], T], title: str = "") -> Iterator[tuple[Pair, T]]:
    """`work` on every pair. Bad files are gathered, so that one refusal names them all."""

    def attempt(number: int) -> T | BadFile:
        try:
            return work(number, layout.pairs[number])
        except BadFile as error:
            return error.with_traceback(None)

    errors = []
    numbers = range(len(layout.pairs))
    # Reading a header is all Python, which threads only slow down.
    results = in_threads(attempt, numbers) if title else map(attempt, numbers)
    shown = tqdm(results, title or "Checking", len(numbers), leave=False, unit="frame", delay=1)
    for pair, result in zip(layout.pairs, shown, strict=False):
        if not isinstance(result, BadFile):
            yield pair, result
            continue
        errors.append(result)
        if len(errors) >= _MOST_REPORTED:
            break
    shown.close()
    if errors:
        raise refusal(layout.source.folder, errors)
