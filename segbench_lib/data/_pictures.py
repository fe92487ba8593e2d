"""Decoding one picture or array, whatever its file name claims."""

import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image

from segbench_lib.errors import InputError
from segbench_lib.host import core_count

SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".gif", ".webp", ".ppm", ".pgm"}
MAX_PIXELS = 64_000_000
_FORMATS = ["PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP", "PPM"]
_TOO_LARGE = f"are larger than the limit of {MAX_PIXELS // 10**6} megapixels. Scale them down"
_MOST_BANDS = 32
_MOST_BYTES = 2**32  # of all the bands of a TIFF
_ORIENTATION = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PARSING = threading.Lock()  # NumPy reads its headers with `ast`, which fails now and then in threads on Python 3.11
A = TypeVar("A")
B = TypeVar("B")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MAX_PIXELS is lower


class BadFile(Exception):
    """A file that cannot be used. `problem` completes the sentence 'These files ...'."""

    def __init__(self, problem: str, detail: str):
        super().__init__(problem, detail)
        self.problem, self.detail = problem, detail


def refusal(root: Path, errors: Iterable[BadFile]) -> InputError:
    """One message for all the bad files of a dataset."""
    problems = defaultdict(list)
    for error in errors:
        problems[error.problem].append(error.detail.removeprefix(f"{root}/"))
    lines = []
    for problem, files in problems.items():
        lines += [f"These files in {root} {problem}:", *(f"  {file}" for file in files[:5])]
        if len(files) > 5:
            lines.append("  and more")
    return InputError("\n".join(lines))


class Header(NamedTuple):
    size: tuple[int, int]  # width and height, as stored
    pages: tuple[int, ...] = (0,)  # those of a TIFF that hold frames, not previews
    is_deep: bool = False  # more than 8 bits a band
    orientation: int = 1


@contextmanager
def _decoding(path: Path) -> Iterator[None]:
    try:
        yield
    except Image.DecompressionBombError:
        raise BadFile(_TOO_LARGE, str(path)) from None
    except BadFile:
        raise
    except Exception as error:  # a decoder answers damage with any kind of error
        cause = "too little memory" if isinstance(error, MemoryError) else getattr(error, "strerror", None)
        problem = "cannot be opened" if cause else "are truncated or are not pictures. Copy them again"
        raise BadFile(problem, f"{path} ({cause})" if cause else str(path)) from None


def _kind(path: Path) -> str | None:
    """The containers that Pillow reads only in part."""
    with path.open("rb") as file:
        start = file.read(26)
    if start.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")):
        return "tiff"
    if start.startswith(b"\x93NUMPY"):
        return "array"
    return "deep png" if start.startswith(b"\x89PNG") and start[24:] in (b"\x10\2", b"\x10\4", b"\x10\6") else None


def require_small(path: Path, width: int, height: int) -> tuple[int, int]:
    if width * height > MAX_PIXELS:
        raise BadFile(_TOO_LARGE, str(path))
    return width, height


def read_header(path: Path, page: int | None = None) -> Header:
    """Without `page`, all pages are listed."""
    with _decoding(path):
        kind = _kind(path)
        if kind == "array":
            array = _array(path)
            return Header((array.shape[1], array.shape[0]), is_deep=array.dtype not in (np.uint8, bool))
        if kind == "tiff":
            import tifffile

            with tifffile.TiffFile(path) as tiff:
                first = tiff.pages[page or 0].aspage()
                size = require_small(path, first.imagewidth, first.imagelength)
                if first.imagedepth > 1 or (page is None and len(tiff.pages) == 1 and tiff.series[0].size > first.size):
                    raise BadFile("hold a volume in one page. Save them with a page for each slice", str(path))
                listed = [other.aspage() for other in tiff.pages] if page is None else [first]
                pages = [other.index for other in listed if other.shape == first.shape and not other.is_mask]
                tag = first.tags.valueof(_ORIENTATION, 1) if first.bitspersample <= 8 else 1
                # Pillow turns a TIFF as it loads it.
                return Header(size[::-1] if tag > 4 else size, tuple(pages), first.dtype not in (np.uint8, bool))
        with Image.open(path, formats=_FORMATS) as picture:
            size = require_small(path, *picture.size)
            if picture.format != "MPO" and getattr(picture, "is_animated", False):
                raise BadFile("are animations. Save each frame as a file, or as a page of a TIFF", str(path))
            orientation = picture.getexif().get(_ORIENTATION, 1) if "exif" in picture.info else 1
            return Header(
                size, (0,), bool(kind) or picture.mode[0] in "IF", orientation if orientation in _TURNS else 1
            )


def read_pixels(path: Path, page: int | None = None, bands: Sequence[int] | None = None) -> Image.Image | np.ndarray:
    """A picture with 8 bits a band, or else an array of grey levels or of red, green and blue."""
    with _decoding(path):
        kind, has_colours = _kind(path), True
        array = None
        if kind == "array":
            array = np.array(_array(path))
        elif kind == "deep png":
            import imagecodecs

            read_header(path)
            array = imagecodecs.png_decode(path.read_bytes())
            array = array[..., 0] if array.shape[2] == 2 else array
        elif kind == "tiff":
            array, has_colours = _tiff(path, page, bands is not None)
        if array is None:
            with Image.open(path, formats=_FORMATS) as picture:
                require_small(path, *picture.size)
                picture.seek(page or 0)
                picture.load()
            if picture.mode[0] not in "IF" and bands is None:
                return picture
            array = np.asarray(picture if picture.mode[0] in "IF" or picture.mode == "RGBA" else picture.convert("RGB"))
    count = array.shape[2] if array.ndim == 3 else 1
    if bands and max(bands) <= count:
        array = np.atleast_3d(array)[..., [band - 1 for band in bands]]
    elif bands or not (count in (1, 3) or (count == 4 and has_colours and kind != "array")):
        raise BadFile(
            "have bands that are not red, green and blue. For images, choose one or three of them, as "
            "--set image_bands=3,2,1 does. A mask needs a single band of class ids",
            f"{path} ({count} bands)",
        )
    array = array[..., :3] if array.ndim == 3 and array.shape[2] > 1 else array.reshape(array.shape[:2])
    array = array * np.uint8(255) if array.dtype == bool else array
    return Image.fromarray(np.ascontiguousarray(array)) if array.dtype == np.uint8 else array


def _array(path: Path) -> np.ndarray:
    try:
        with _PARSING:
            array = np.load(path, mmap_mode="r")  # which never unpickles
    except ValueError as error:
        raise BadFile("are not plain arrays of numbers", f"{path} ({error!s:.200})") from None
    if array.ndim == 3 and len(array) < min(*array.shape[1:], _MOST_BANDS + 1):
        array = np.moveaxis(array, 0, -1)  # bands first, as PyTorch and rasterio keep them
    return _plane(array, path)


def _plane(array: np.ndarray, path: Path) -> np.ndarray:
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf" or not array.size:
        raise BadFile("are not arrays of rows and columns", f"{path} ({array.dtype}, shape {array.shape})")
    require_small(path, *array.shape[:2])
    return array


def _tiff(path: Path, page: int | None, wants_bands: bool) -> tuple[np.ndarray | None, bool]:
    """Its pixels, or None where Pillow reads them all; and whether its first bands are red, green and blue."""
    import tifffile

    pages = read_header(path).pages if wants_bands and page is None else [page or 0]
    with tifffile.TiffFile(path) as tiff:
        first = tiff.pages[pages[0]].aspage()
        require_small(path, first.imagewidth, first.imagelength)
        require_small(path, first.tilewidth, first.tilelength)
        if first.nbytes * len(pages) > _MOST_BYTES:
            raise BadFile(f"unpack to more than the limit of {_MOST_BYTES // 2**30} GiB. Save fewer bands", str(path))
        has_colours = first.photometric > tifffile.PHOTOMETRIC.MINISBLACK
        has_alpha = tuple(first.extrasamples) == (tifffile.EXTRASAMPLE.UNASSALPHA,)
        plain = first.samplesperpixel - has_alpha == 1 or (has_colours and first.samplesperpixel <= 4)
        if first.bitspersample <= 8 and plain and not wants_bands:
            return None, True
        planes = [tiff.pages[at].asarray() for at in pages]
        planes = [np.moveaxis(plane, 0, -1) if first.axes[0] == "S" else plane for plane in planes]
        return _plane(np.dstack(planes), path), first.photometric == tifffile.PHOTOMETRIC.RGB


def read_image(
    path: Path,
    orientation: int = 1,
    page: int | None = None,
    bands: Sequence[int] | None = None,
    to_8_bits: Callable[[np.ndarray, Path], np.ndarray] | None = None,
) -> Image.Image:
    image = read_pixels(path, page, bands)
    if isinstance(image, np.ndarray):
        assert to_8_bits, "the header said that it is deep"
        image = Image.fromarray(to_8_bits(image, path))
    if orientation in _TURNS:
        image = image.transpose(_TURNS[orientation])
    return image if image.mode == "RGB" else image.convert("RGB")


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
