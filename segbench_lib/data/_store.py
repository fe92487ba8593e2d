"""The frame store: each frame decoded once, into two flat files that are memory-mapped for training."""

import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from segbench_lib._errors import InputError, NewerFormat, some
from segbench_lib._files import digest, write_json
from segbench_lib.data._classes import IGNORE, Classes, class_tables, decide
from segbench_lib.data._depth import SAMPLED_FRAMES, Window, fit_window
from segbench_lib.data._folders import built_once, data_folder, require_space
from segbench_lib.data._formats import Layout
from segbench_lib.data._labels import Pair, Size
from segbench_lib.data._masks import Mask, Texture, Value, counted
from segbench_lib.data._pictures import BadPicture, in_threads, read_header, read_image, read_pixels, require_small
from segbench_lib.data._survey import Survey
from segbench_lib.data._tables import Table
from segbench_lib.params import Params
from segbench_lib.records import ClassInfo, Stored, read_record

STORE_FORMAT = 1
READER_VERSION = 3  # raise it when the same files would now be read differently
PAGE = ", page "  # in the name of a frame from a stack
THUMBNAIL = (32, 24)
_MOST_REPORTED = 20
T = TypeVar("T")


class Frame(Stored):
    name: str
    height: int
    width: int
    start: int  # pixels before it in the flat files
    labelled: bool
    given_split: str | None


class Index(Stored):
    """`store.json`"""

    format: int = STORE_FORMAT
    name: str
    origin: Literal["generated", "files", "kaggle"]
    fingerprint: str
    encoding: str
    classes: list[ClassInfo]
    ignored_pixels: int
    unknown_pixels: int
    notes: list[str]
    frames: list[Frame]


class Store:
    def __init__(self, folder: Path):
        self.folder = folder
        self.index = read_record(folder / "store.json", Index)
        last = self.index.frames[-1]
        self.pixel_count = last.start + last.height * last.width

    @cached_property
    def images(self) -> np.ndarray:
        return self._map("images.bin").reshape(-1, 3)

    @cached_property
    def labels(self) -> np.ndarray:
        return self._map("labels.bin")

    def is_whole(self) -> bool:
        sizes = {"images.bin": 3 * self.pixel_count, "labels.bin": self.pixel_count}
        return all(
            (self.folder / name).is_file() and (self.folder / name).stat().st_size == size
            for name, size in sizes.items()
        )

    def extent(self, number: int) -> tuple[slice, tuple[int, int]]:
        frame = self.index.frames[number]
        return slice(frame.start, frame.start + frame.height * frame.width), (frame.height, frame.width)

    def frame(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span, shape = self.extent(number)
        return self.images[span].reshape(*shape, 3), self.labels[span].reshape(shape)

    def _map(self, name: str) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / name, np.uint8, "r"))

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.folder,)  # a spawned loader worker maps the files itself

    def __repr__(self) -> str:
        size = (
            f"{len(self.index.frames):,} frames in {len(self.index.classes)} classes,"
            f" {self.pixel_count * 4 / 2**20:,.0f} MiB."
        )
        return "\n".join([*self.index.notes, size])


def build_store(layout: Layout, params: Params) -> Store:
    """The store of these pairs. It is built once, and again only when a file or a setting changes."""
    tables = class_tables(layout, params)
    root = str(layout.source.folder)
    files = dict.fromkeys(name for pair in layout.pairs for name in (pair.image, *pair.labels.files))
    try:
        stats = [os.stat(f"{root}/{name}") for name in files]  # noqa: PTH116
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    key = digest(
        [READER_VERSION, root, [digest(repr(pair)) for pair in layout.pairs], repr(tables), layout.names],
        [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in stats],
        [params.mask_encoding, params.classes, params.ignore, params.frame_height],
        [params.resize_masks, params.image_bands, params.image_range],
    )
    folder = data_folder(params.workdir) / f"frames-{key}"
    if folder.is_dir() and not _is_sound(folder):
        shutil.rmtree(folder)  # it is only a decoded copy of the user's files
    return Store(built_once(folder, lambda partial: _write_store(partial, layout, tables, params)))


def read_classes(layout: Layout, params: Params) -> Classes:
    """What `build_store` would make of the masks, with every file decoded and nothing written."""
    tables, reader, survey = class_tables(layout, params), _Reader(layout, params), Survey()
    for pair, mask in _each_pair(layout, lambda number, pair: reader.read(number, pair)[1], "Reading"):
        survey.add(pair, mask.values, mask.counts, mask.texture)
    classes = decide(survey, tables, layout, params)
    classes.notes += reader.notes
    return classes


class _Geometry(NamedTuple):
    size: Size  # of the image, once it is turned
    labels_size: Size
    orientation: int
    is_deep: bool


class _Reader:
    """Each pair as an 8-bit image and a mask of the same size, whatever their formats."""

    def __init__(self, layout: Layout, params: Params):
        self._root = layout.source.folder
        self._params = params
        self.geometry = [found for _, found in _each_pair(layout, self._measure)]
        self.notes: list[str] = []
        self._window = None
        if deep := [pair for pair, found in zip(layout.pairs, self.geometry, strict=True) if found.is_deep]:
            self._window = self._choose_window(replace(layout, pairs=deep[:: len(deep) // SAMPLED_FRAMES + 1]))
            self.notes.append(
                f"Brought {len(deep):,} images to 8 bits, with {self._window.low:g} as black and "
                f"{self._window.high:g} as white (setting: image_range)."
            )
            if self._window.no_data:
                self.notes.append(
                    f"Left {some(f'{mark:g}' for mark in self._window.no_data)} out of that scale, as no-data."
                )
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
            raise BadPicture(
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
        raise BadPicture(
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

        return fit_window(pixels for _, pixels in _each_pair(sample, levels, "Sampling"))


def _same_proportions(first: Size, second: Size) -> bool:
    """To within a pixel of the smaller."""
    return min(*first, *second) > 0 and abs(first[0] * second[1] - first[1] * second[0]) <= max(*first, *second)


def _is_sound(folder: Path) -> bool:
    try:
        return Store(folder).is_whole()
    except NewerFormat:
        raise
    except InputError:
        return False


@dataclass
class _Decoded:
    values: list[Value]
    counts: list[int]
    texture: Texture
    image_hash: bytes


def _write_store(folder: Path, layout: Layout, tables: list[Table], params: Params) -> None:
    reader = _Reader(layout, params)
    frames, start = [], 0
    for pair, found in zip(layout.pairs, reader.geometry, strict=True):
        width, height = found.size
        name = pair.image if pair.page is None else f"{pair.image}{PAGE}{pair.page + 1}"
        if params.frame_height and height > params.frame_height:
            height, width = params.frame_height, max(1, round(width * params.frame_height / height))
        frames.append(
            Frame(name=name, height=height, width=width, start=start, labelled=False, given_split=pair.given_split)
        )
        start += height * width
    require_space(folder, 4 * start, "The frame store")

    with (
        (folder / "images.bin").open("wb") as images,
        (folder / "labels.bin").open("w+b") as labels,
        (folder / "thumbnails.bin").open("wb") as thumbnails,
    ):
        # The classes are known only once every mask is seen, so each is first stored in its own numbering.
        def decode(number: int, pair: Pair) -> _Decoded:
            frame = frames[number]
            image, mask = reader.read(number, pair)
            positions, size = mask.positions, (frame.width, frame.height)
            if image.size != size:
                image = image.resize(size, Image.Resampling.BOX)
                positions = np.asarray(Image.fromarray(positions).resize(size, Image.Resampling.NEAREST))
            pixels = image.tobytes()
            _write_at(images.fileno(), pixels, 3 * frame.start)
            _write_at(labels.fileno(), positions.tobytes(), frame.start)
            small = image.resize((THUMBNAIL[0] * 4, THUMBNAIL[1] * 4), Image.Resampling.NEAREST).reduce(4).convert("L")
            _write_at(thumbnails.fileno(), small.tobytes(), number * small.width * small.height)
            return _Decoded(mask.values, mask.counts, mask.texture, hashlib.sha256(pixels).digest())

        survey, content = Survey(), hashlib.sha256()
        for pair, decoded in _each_pair(layout, decode, "Decoding"):
            survey.add(pair, decoded.values, decoded.counts, decoded.texture)
            content.update(decoded.image_hash)
        classes = decide(survey, tables, layout, params)

        def renumber(number: int) -> bytes:
            frame = frames[number]
            table = bytes(classes.labels.get(value, IGNORE) for value in survey.frames[number]).ljust(256, b"\0")
            final = os.pread(labels.fileno(), frame.height * frame.width, frame.start).translate(table)
            _write_at(labels.fileno(), final, frame.start)
            frame.labelled = bool(np.frombuffer(final, np.uint8).min() < IGNORE)
            return hashlib.sha256(final).digest()

        for labels_hash in in_threads(renumber, range(len(frames))):
            content.update(labels_hash)

    notes = classes.notes + reader.notes
    if scaled := sum(found.size[1] != frame.height for found, frame in zip(reader.geometry, frames, strict=True)):
        notes.append(f"Scaled {scaled:,} frames down to {params.frame_height} rows (setting: frame_height).")
    index = Index(
        name=layout.source.name,
        origin=layout.source.origin,
        fingerprint=digest(
            content.hexdigest(), [(frame.height, frame.width) for frame in frames], len(classes.classes)
        ),
        encoding=classes.encoding,
        classes=classes.classes,
        ignored_pixels=classes.ignored_pixels,
        unknown_pixels=classes.unknown_pixels,
        notes=layout.notes + notes,
        frames=frames,
    )
    write_json(folder / "store.json", index.model_dump(mode="json"))


def _write_at(descriptor: int, content: bytes, offset: int) -> None:
    done = 0
    while done < len(content):  # a filling disk takes part of a write before it reports the error
        done += os.pwrite(descriptor, memoryview(content)[done:], offset + done)


def _each_pair(layout: Layout, work: Callable[[int, Pair], T], title: str = "") -> Iterator[tuple[Pair, T]]:
    """`work` on every pair. Bad files are gathered, so that one refusal names them all."""

    def attempt(number: int) -> T | BadPicture:
        try:
            return work(number, layout.pairs[number])
        except BadPicture as error:
            return error.with_traceback(None)

    problems = defaultdict(list)
    numbers = range(len(layout.pairs))
    # Reading a header is all Python, which threads only slow down.
    results = in_threads(attempt, numbers) if title else map(attempt, numbers)
    shown = tqdm(results, title or "Checking", len(numbers), leave=False, unit="frame", delay=1)
    for pair, result in zip(layout.pairs, shown, strict=False):
        if not isinstance(result, BadPicture):
            yield pair, result
            continue
        problems[result.problem].append(result.detail.removeprefix(f"{layout.source.folder}/"))
        if sum(map(len, problems.values())) >= _MOST_REPORTED:
            break
    shown.close()
    if problems:
        lines = []
        for problem, files in problems.items():
            lines += [f"These files in {layout.source.folder} {problem}:", *(f"  {file}" for file in files[:5])]
            lines += ["  and more"] * (len(files) > 5)
        raise InputError("\n".join(lines))
