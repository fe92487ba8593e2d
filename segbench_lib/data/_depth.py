"""Bringing images of more than 8 bits down to 8, by one scale for the whole dataset."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from segbench_lib.data._pictures import BadFile
from segbench_lib.errors import some

_LEAST_LEVELS = 64  # with fewer left in the upper byte, the data does not use its 16 bits
_SAMPLED_PIXELS = 50_000
_MOST_MARKS = 3  # of no-data, at each end of the levels
_BLEND_PIXELS = 8  # how far resampling may spread a mark


@dataclass(frozen=True)
class Window:
    """The levels that become black and white."""

    low: float
    high: float
    is_guess: bool
    no_data: tuple[float, ...] = ()
    is_flat: bool = False  # it leaves most of an image in a grey level or two

    def notes(self, images: int) -> list[str]:
        notes = [
            f"Brought {images:,} images to 8 bits, with {self.low:g} as black and {self.high:g} as white "
            "(setting: image_range)."
        ]
        if self.no_data:
            notes.append(f"Left {some(f'{mark:g}' for mark in self.no_data)} out of that scale, as no-data.")
        if self.is_flat:
            notes.append("That scale leaves most pixels almost alike. If no-data or glare widened it, set image_range.")
        return notes

    def __call__(self, pixels: np.ndarray, path: Path) -> np.ndarray:
        levels = (pixels.astype(np.float32) - self.low) * np.float32(256 / (self.high - self.low))
        sample, span = _some_of(pixels), self.high - self.low
        sample = sample[~_is_among(sample, self.no_data)]
        is_outside = (sample < self.low - span / 8) | (sample > self.high + span / 8)
        if self.is_guess and 2 * is_outside.sum() > sample.size:
            raise BadFile(
                f"lie outside the levels of the other images, {self.low:g} to {self.high:g}. With "
                "--set image_range=LOW,HIGH you give the levels of black and white for all",
                str(path),
            )
        return np.nan_to_num(levels, copy=False).clip(0, 255, out=levels).astype(np.uint8)


def fit_window(samples: Iterable[np.ndarray]) -> Window:
    """All 16 bits where they are used, and else the range of the levels, less no-data and a few dead or hot pixels."""
    frames, blends, is_16_bits = [], [], True
    for pixels in samples:
        is_16_bits &= pixels.dtype.kind in "iu"
        frames.append(_some_of(pixels))
        blends.append(_blended_mark(pixels))
    no_data = _far_from_the_rest(np.unique(np.concatenate(frames)))
    ends = [_ends(levels[~np.isin(levels, no_data)]) for levels in frames]
    if blended := [blend for blend in blends if blend and blend.mark not in no_data]:
        marks = {blend.mark for blend in blended}
        clean = [
            blend.ends if blend else _unless_towards(own, blended) for own, blend in zip(ends, blends, strict=True)
        ]
        # Where more frames reach towards the mark than show it, the levels between are data, and it is only glare.
        reaching = [levels for levels, own in zip(frames, clean, strict=True) if levels.size and not own]
        if sum(np.mean(_is_among(levels, marks)) < 0.5 for levels in reaching) <= len(blended):
            ends, no_data = clean, tuple(sorted({*no_data, *marks}))
    low, high = min(chain(*ends), default=0), max(chain(*ends), default=0)
    if is_16_bits and low >= 0 and high < 2**16 and high - low >= _LEAST_LEVELS * 256:
        low, high = 0, 2**16
    measured = (levels[~_is_among(levels, no_data)] for levels in frames)
    spreads = [np.ptp(np.quantile(levels, [0.25, 0.75])) for levels in measured if levels.size]
    is_flat = bool(spreads) and 0 < median(spreads) < (high - low) / 128
    return Window(low, high if high > low else low + 1, True, no_data, is_flat)


def _is_among(levels: np.ndarray, marks: Iterable[float]) -> np.ndarray:
    """To within the rounding errors of resampling."""
    return np.isclose(levels[:, None], list(marks), rtol=1e-6, atol=0).sum(axis=1) > 0


def _ends(levels: np.ndarray) -> list[float]:
    return np.quantile(levels, [0.001, 0.999]).tolist() if levels.size else []


class _Blend(NamedTuple):
    mark: float
    ends: list[float]  # of the levels away from it


def _blended_mark(pixels: np.ndarray) -> _Blend | None:
    """No-data that resampling has mixed with its neighbours: a flat area, far from all levels but those around it."""
    from scipy.ndimage import maximum_filter

    if not (levels := _some_of(pixels)).size:
        return None
    reach = np.ptp(levels) / 4
    for end in (levels.min(), levels.max()):
        near = levels[abs(levels - end) <= reach]
        mark = float(f"{np.median(near):.7g}")
        if _is_among(near, [mark]).sum() < max(9, len(near) / 3):
            continue
        is_near = np.atleast_3d(abs(pixels - np.full(1, end)) <= reach).any(axis=2)
        ends = _ends(_some_of(pixels[~maximum_filter(is_near, 2 * _BLEND_PIXELS + 1)]))
        if ends and 0 < 8 * (ends[1] - ends[0]) < abs(mark - ends[0]):
            return _Blend(mark, ends)
    return None


def _unless_towards(ends: list[float], blends: list[_Blend]) -> list[float]:
    """A frame with only specks of no-data, or with little else, shows no mark of its own but reaches towards one."""
    shares = [(end - blend.ends[0]) / (blend.mark - blend.ends[0]) for blend in blends for end in ends]
    return ends if max(shares, default=0) < 1 / 8 else []


def _far_from_the_rest(distinct: np.ndarray) -> tuple[float, ...]:
    """Marks for padding, saturation or missing data, such as -9999, however many pixels bear them."""
    if len(distinct) < 4 * _MOST_MARKS:
        return ()
    low, high = distinct[_MOST_MARKS], distinct[-1 - _MOST_MARKS]
    return tuple(distinct[(distinct < low - (high - low)) | (distinct > high + (high - low))].tolist())


def _some_of(pixels: np.ndarray) -> np.ndarray:
    levels = pixels.ravel()[:: pixels.size // _SAMPLED_PIXELS | 1].astype(np.float64)
    return levels[abs(levels) < 1e30]  # maps mark missing data with NaN, or with the lowest float
