"""Decoding one image or one mask, whatever its file name claims."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

from segbench_lib._host import core_count
from segbench_lib.data._palettes import Colour

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".ppm", ".pgm"}
MAX_PIXELS = 64_000_000
MAX_VALUES = 256
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM"]
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16L", "I;16B", "F")
_ORIENTATION = 0x0112
A = TypeVar("A")
B = TypeVar("B")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower


class BadPicture(Exception):
    """A file that cannot be used. `problem` completes the sentence 'These files ...'."""

    def __init__(self, problem: str, detail: str):
        super().__init__(problem, detail)
        self.problem, self.detail = problem, detail


class Value(NamedTuple):
    """A mask value as its file holds it: a grey level, a colour, or a palette's index and colour."""

    index_: int | None
    colour: Colour | None


@dataclass
class Mask:
    values: list[Value]
    counts: list[int]
    positions: np.ndarray  # uint8, for each pixel the position of its value in `values`


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"are larger than the limit of {MAX_PIXELS // 10**6} megapixels. Scale them down"
    try:
        with Image.open(path, formats=_FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise BadPicture(too_large, str(path))
            yield picture
    except Image.DecompressionBombError:
        raise BadPicture(too_large, str(path)) from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None)
        problem = "cannot be opened" if cause else "are truncated or are not pictures. Copy them again"
        raise BadPicture(problem, f"{path} ({cause})" if cause else str(path)) from None


def pair_size(image: Path, mask: Path) -> tuple[int, int, bool]:
    """Height and width from the headers, and whether the image must be turned as its camera noted."""
    with opened(mask) as picture:
        size = picture.size
    with opened(image) as picture:
        stored = picture.size
        orientation = picture.getexif().get(_ORIENTATION, 1) if "exif" in picture.info else 1
    # Labelling tools show the turned picture, so that reading comes first.
    if orientation in range(2, 9) and (stored[::-1] if orientation > 4 else stored) == size:
        return size[1], size[0], True
    if stored != size:
        raise BadPicture(
            "differ in size from their masks, so the labels would not line up. Export both at one size",
            f"{image} is {stored[0]}x{stored[1]} but {mask.name} is {size[0]}x{size[1]}",
        )
    return size[1], size[0], False


def read_image(path: Path, turn: bool = False) -> Image.Image:
    with opened(path) as picture:
        picture.load()
        image = ImageOps.exif_transpose(picture) if turn else picture
        if image.mode.startswith("I"):  # convert() would clip 16 bits to white
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        if image.mode == "F":
            raise BadPicture("hold floating-point pixels of unknown range. Save them with 8 or 16 bits", str(path))
        return image if image.mode == "RGB" else image.convert("RGB")


def read_mask(path: Path, red_only: bool = False) -> Mask:
    with opened(path) as picture:
        if picture.format in ("JPEG", "MPO"):
            raise BadPicture("are JPEG masks, whose compression smears labels. Export them again as PNG", str(path))
        mode, (width, height) = picture.mode, picture.size
        palette = picture.getpalette() if mode == "P" else None
        pixels = _packed(picture)
    is_colour = mode != "P" and mode not in _GREY_MODES
    if is_colour and red_only:
        pixels = pixels & 0xFF
    run_values, run_lengths = _runs(pixels)
    if is_colour:
        run_values = _without_alpha(run_values, path)
    distinct, run_positions = np.unique(run_values, return_inverse=True)
    counts = np.bincount(run_positions, weights=run_lengths).astype(np.int64)
    if len(distinct) > MAX_VALUES or _is_smeared(counts, np.bincount(run_positions)):
        raise BadPicture(
            "hold smeared labels, as left by JPEG or by smooth resizing. Export them again as PNG, resized "
            "with nearest neighbour (for CARLA instance masks, set mask_encoding=red)",
            f"{path} ({len(distinct):,} different values)",
        )
    if mode == "F" and (distinct != np.round(distinct)).any():
        raise BadPicture("hold fractions, not class ids", str(path))
    values = [_value(int(number), is_colour, palette) for number in distinct]
    positions = np.repeat(run_positions.astype(np.uint8), run_lengths).reshape(height, width)
    return Mask(values, counts.tolist(), positions)


def flat_values(path: Path) -> list[Value] | None:
    """The values of a picture that looks like a mask (few, in long runs). None for a photograph."""
    with opened(path) as picture:
        is_colour = picture.mode != "P" and picture.mode not in _GREY_MODES
        pixels = _packed(picture)
    run_values, _ = _runs(pixels & 0xFFFFFF if is_colour else pixels)
    long_runs = len(run_values) * 4 <= pixels.size
    distinct = np.unique(run_values if long_runs else run_values[:20_000])
    if len(distinct) > (MAX_VALUES if long_runs else 32):
        return None
    return [_value(int(number), is_colour, None) for number in distinct]


def in_threads(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """`map` on every core, in order, with few items in flight. Pillow and numpy release the GIL."""
    workers = 2 * core_count()  # the spare ones fill in while others wait for the GIL or the disk
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[B]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _packed(picture: Image.Image) -> np.ndarray:
    """One number a pixel."""
    if picture.mode in ("1", "LA"):
        return np.asarray(picture.convert("L")).ravel()
    if picture.mode == "P" or picture.mode in _GREY_MODES:
        return np.asarray(picture).ravel()
    # One copy, straight into the array. tobytes() makes two, and holds the GIL meanwhile.
    pixels = np.empty(picture.width * picture.height, "<u4")
    target = Image.frombuffer("RGBA", picture.size, pixels, "raw", "RGBA", 0, 1)
    source = picture if picture.mode in ("RGB", "RGBA") else picture.convert("RGBA")
    source.load()
    target.im.paste(source.im, (0, 0, *picture.size))
    return pixels


def _runs(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Masks are mostly long runs, so sorting the runs costs a hundredth of sorting the pixels."""
    starts = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1])
    return pixels[starts], np.diff(starts, append=pixels.size)


def _without_alpha(packed: np.ndarray, path: Path) -> np.ndarray:
    colours, clear = packed & 0xFFFFFF, packed >> 24 == 0
    if clear.any() and np.intersect1d(colours[clear], colours[~clear]).size:
        raise BadPicture("tell labels apart by transparency alone. Give each class its own colour", str(path))
    return colours


def _is_smeared(pixel_counts: np.ndarray, run_counts: np.ndarray) -> bool:
    """Many values that occur only as specks, along the edges of a few solid regions."""
    specks = pixel_counts < 1.5 * run_counts
    return bool(specks.sum() >= max(12, len(specks) / 2) and pixel_counts[specks].sum() < pixel_counts.sum() / 2)


def _value(number: int, is_colour: bool, palette: list[int] | None) -> Value:
    if is_colour:
        return Value(None, (number & 0xFF, number >> 8 & 0xFF, number >> 16 & 0xFF))
    if palette is None:
        return Value(number, None)
    red, green, blue = palette[3 * number : 3 * number + 3] or (0, 0, 0)
    return Value(number, (red, green, blue))
