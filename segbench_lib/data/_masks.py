"""One frame's labels as a map of values, which is what every label format is read into."""

from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageChops

from segbench_lib.data._palettes import Colour
from segbench_lib.data._pictures import BadFile, read_pixels

MAX_VALUES = 256
SMEARED = (
    "are JPEG masks or hold smeared labels, as left by compression or smooth resizing, in more than black and white. "
    "Export them again as PNG, resized with nearest neighbour. If they show one class, set mask_encoding=two-tone"
)
VOIDS = (-100, -1, 255, 65535)
_VOC_VOID = 0xC0E0E0  # 224,224,192
_SMALL_IDS = 32  # up to here values are classes, however thin their regions
_NOISE = 1 / 8
_GREY_MODES = ("1", "L", "LA")


class Value(NamedTuple):
    """A label as its file holds it: a grey level, a colour, a palette's index and colour, or a class's name."""

    index_: int | None
    colour: Colour | None
    name: str | None = None

    @property
    def level(self) -> int:
        return max(self.colour) if self.colour else self.index_ or 0

    @property
    def is_grey(self) -> bool:
        return len(set(self.colour or (0,))) == 1

    @property
    def tint(self) -> Colour | None:
        """Of a grey, or of a shade of a pure colour."""
        red, green, blue = (4 * bool(level) for level in self.colour or (1, 1, 1))
        return (red, green, blue) if len(set(self.colour or ()) - {0}) < 2 else None


_LEVELS = [Value(level, None) for level in range(256)]


@dataclass
class Texture:
    """How a mask's values lie, which tells a class from the blur along an edge."""

    runs: list[int] = field(default_factory=list)  # for each value, along the rows
    steps: list[int] = field(default_factory=list)  # those that are short, between a lower value and a higher
    is_two_tone: bool = False  # nothing but black and white fills an area
    is_smeared: bool = False
    tint: Colour | None = None  # of the bright tone, in quarters of full brightness


@dataclass
class Mask:
    values: list[Value]
    counts: list[int]
    positions: np.ndarray  # uint8, for each pixel the position of its value in `values`
    texture: Texture = field(default_factory=Texture)

    def foreground(self) -> np.ndarray | None:
        """Where it is not black. None where it shows more than one class."""
        levels = np.array([value.level for value in self.values])
        is_soft = self.texture.is_two_tone and len(levels) > 2
        return (levels > (127 if is_soft else 0))[self.positions] if is_soft or np.count_nonzero(levels) < 2 else None


def counted(values: list[Value], positions: np.ndarray, texture: Texture | None = None) -> Mask:
    counts = Image.fromarray(positions).histogram()[: len(values)]
    return Mask(values, counts, positions, texture or Texture())


def read_mask(path: Path, encoding: str = "auto", page: int | None = None) -> Mask:
    picture = read_pixels(path, page)
    if isinstance(picture, np.ndarray) and picture.ndim == 3:
        picture = _deep_colours(picture, path)
    is_jpeg = getattr(picture, "format", None) in ("JPEG", "MPO")
    mask = None if is_jpeg else _exact(picture, encoding, path)
    if mask and not _is_smeared(mask):
        shades = [value.level for value in mask.values]
        tints = {value.tint for value in mask.values if value.level}
        is_crisp = set(shades) <= {0, 255}
        if len(tints) < 2 and None not in tints and (is_crisp or (min(shades) >= 0 and _SMALL_IDS < max(shades) < 256)):
            noise = _NOISE if len(shades) > _SMALL_IDS else 0
            mask.texture.is_two_tone = is_crisp or not _has_third_tone(
                np.array(shades, np.uint8)[mask.positions], noise
            )
            mask.texture.tint = next(iter(tints), None)
        return mask
    if (
        isinstance(picture, Image.Image)
        and encoding in ("auto", "two-tone")
        and (blurred := _two_tones(picture, encoding, is_jpeg))
    ):
        return blurred
    if is_jpeg:
        raise BadFile(SMEARED, str(path))
    raise BadFile(
        f"{SMEARED}. If they number objects, set mask_encoding=nonzero, or red for CARLA's instance masks",
        f"{path} ({len(mask.values) if mask else f'over {MAX_VALUES}'} different values)",
    )


def flat_values(path: Path) -> list[Value] | None:
    """The values of a picture that looks like a mask (few, in long runs). None for a photograph."""
    picture = read_pixels(path)
    pixels, is_colour = _packed(np.atleast_3d(picture)[..., 0] if isinstance(picture, np.ndarray) else picture)
    run_values, _ = _runs(pixels & 0xFFFFFF if is_colour else pixels)
    long_runs = len(run_values) * 4 <= pixels.size
    distinct = np.unique(run_values if long_runs else run_values[:20_000])
    if len(distinct) > (MAX_VALUES if long_runs else 32) or not np.isfinite(distinct).all():
        return None
    return [_value(int(number), is_colour, None) for number in distinct]


def _deep_colours(pixels: np.ndarray, path: Path) -> Image.Image | np.ndarray:
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    for scale in (1, 257, 256):
        if np.array_equal((levels := np.clip(pixels // np.int32(scale), 0, 255)) * scale, pixels):
            return Image.fromarray(levels.astype(np.uint8))
    raise BadFile("hold three bands that are no 8-bit colours. Save one band of class ids", str(path))


def _exact(picture: Image.Image | np.ndarray, encoding: str, path: Path) -> Mask | None:
    """Each value as it is stored. None where there are too many."""
    pixels, is_colour = _packed(picture)
    palette = picture.getpalette() if isinstance(picture, Image.Image) and picture.mode == "P" else None
    run_values, run_lengths = _runs(pixels & 0xFF if is_colour and encoding == "red" else pixels)
    if encoding == "nonzero":
        run_values = _objects_and_voids(run_values, is_colour)
        is_colour, palette = False, None
    if is_colour:
        run_values = _without_alpha(run_values, path)
    distinct, run_positions = np.unique(run_values, return_inverse=True)
    if pixels.dtype.kind == "f" and not (np.isfinite(distinct) & (distinct == np.round(distinct))).all():
        raise BadFile("hold fractions, not class ids", str(path))
    if len(distinct) > MAX_VALUES:
        return None
    rises = np.diff(run_positions) > 0
    is_step = (rises[:-1] == rises[1:]) & (run_lengths[1:-1] <= 2)
    return Mask(
        values=[_value(int(number), is_colour, palette) for number in distinct],
        counts=np.bincount(run_positions, weights=run_lengths).astype(np.int64).tolist(),
        positions=np.repeat(run_positions.astype(np.uint8), run_lengths).reshape(pixels.shape),
        texture=Texture(
            runs=np.bincount(run_positions).tolist(),
            steps=np.bincount(run_positions[1:-1][is_step], minlength=len(distinct)).tolist(),
        ),
    )


def _objects_and_voids(ids: np.ndarray, is_colour: bool) -> np.ndarray:
    """Small ids as 1 and large ones as 128. What may be void stays, since only the whole dataset can tell."""
    if is_colour:
        ids = ids & 0xFFFFFF
        if (ids % 0x010101).any():
            return np.where(ids == _VOC_VOID, 255, ids != 0)
        ids = ids & 0xFF
    return np.where(np.isin(ids, (0, *VOIDS)), ids, np.where(ids < 128, 1, 128))


def _two_tones(picture: Image.Image, encoding: str, is_jpeg: bool) -> Mask | None:
    """A smeared mask as its levels of brightness, if it was black and one bright colour before."""
    colours = picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
    levels = np.asarray(reduce(ImageChops.lighter, colours.split()))
    tint = None
    if levels.any() and encoding != "two-tone":
        bright = np.asarray(colours).reshape(levels.size, -1)[_spread(levels > max(127, 0.8 * levels.max()))]
        if not len(bright) or _has_third_tone(levels, _NOISE) or (is_jpeg and _has_thin_tone(levels)):
            return None
        usual = np.median(bright, axis=0) * np.ones(3)
        if np.mean(abs(bright - usual).max(axis=1) > 80) > 0.005:
            return None
        red, green, blue = (round(4 * level / usual.max()) for level in usual)
        tint = (red, green, blue)
    return counted(_LEVELS, levels, Texture(is_two_tone=True, is_smeared=True, tint=tint))


def _has_third_tone(levels: np.ndarray, noise: float) -> bool:
    """Whether a grey fills an area. `noise` is the share of its distance from black or white by which it may vary."""
    margin = 3 if noise else 1
    at = _spread((levels >= margin) & (levels <= 255 - margin))
    flat = levels.ravel()
    centre = flat[at].astype(np.int16)
    allowed = (np.minimum(centre, 255 - centre) * noise).astype(np.int16)
    is_level = np.ones(len(at), bool)
    for step in (1, 2, levels.shape[1], 2 * levels.shape[1]):
        for other in (at - step, at + step):
            is_level &= abs(flat.take(other, mode="wrap") - centre) <= allowed
    return bool(is_level.sum() > (max(4, len(at) / 500) if noise else 0))


def _has_thin_tone(levels: np.ndarray) -> bool:
    """Whether the middle greys gather around one level. Noise and soft edges spread over all of them."""
    greys = levels.ravel()[_spread((levels > 63) & (levels < 192))].astype(np.int16)
    if len(greys) < 30:
        return False
    centre = np.clip(np.median(greys), 96, 160)  # noise alone gathers at the two ends
    return bool(np.mean(abs(greys - centre) <= 20) > 0.65)


def _spread(chosen: np.ndarray) -> np.ndarray:
    """Where some thousands of the chosen pixels lie."""
    at = np.flatnonzero(chosen)
    return at[:: len(at) // 10_000 + 1]


def _packed(picture: Image.Image | np.ndarray) -> tuple[np.ndarray, bool]:
    """One number a pixel, and whether it is a colour."""
    if isinstance(picture, np.ndarray):
        return picture, False
    if picture.mode == "P" or picture.mode in _GREY_MODES:
        return np.asarray(picture if picture.mode in ("P", "L") else picture.convert("L")), False
    # One copy, straight into the array. tobytes() makes two, and holds the GIL meanwhile.
    pixels = np.empty((picture.height, picture.width), "<u4")
    target = Image.frombuffer("RGBA", picture.size, pixels, "raw", "RGBA", 0, 1)
    source = picture if picture.mode in ("RGB", "RGBA") else picture.convert("RGBA")
    source.load()
    target.im.paste(source.im, (0, 0, *picture.size))
    return pixels, True


def _runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks are mostly long runs, so sorting the runs costs a hundredth of sorting the pixels."""
    pixels = pixels.ravel()
    starts = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1])
    return pixels[starts], np.diff(starts, append=pixels.size)


def _without_alpha(packed: np.ndarray, path: Path) -> np.ndarray:
    colours, clear = packed & 0xFFFFFF, packed >> 24 == 0
    if clear.any() and np.intersect1d(colours[clear], colours[~clear]).size:
        raise BadFile("tell labels apart by transparency alone. Give each class its own colour", str(path))
    return colours


def _is_smeared(mask: Mask) -> bool:
    """Many values that occur only as specks, along the edges of a few solid regions."""
    specks = [count for count, runs in zip(mask.counts, mask.texture.runs, strict=False) if count < 1.5 * runs]
    return len(specks) >= max(12, len(mask.values) / 2) and sum(specks) < sum(mask.counts) / 2


def _value(number: int, is_colour: bool, palette: list[int] | None) -> Value:
    if is_colour:
        return Value(None, (number & 0xFF, number >> 8 & 0xFF, number >> 16 & 0xFF))
    if palette is None:
        return Value(number, None)
    red, green, blue = palette[3 * number : 3 * number + 3] or (0, 0, 0)
    return Value(number, (red, green, blue))
