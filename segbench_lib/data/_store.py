"""The frame store: each frame decoded once, into two flat files that are memory-mapped for training."""

import hashlib
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from segbench_lib._errors import InputError, NewerFormat
from segbench_lib._files import digest, write_json
from segbench_lib.data._classes import IGNORE, Classes, Table, class_tables, decide
from segbench_lib.data._folders import built_once, data_folder, require_space
from segbench_lib.data._layout import Layout, Pair
from segbench_lib.data._pictures import BadPicture, Mask, Value, in_threads, pair_size, read_image, read_mask
from segbench_lib.params import Params
from segbench_lib.records._folder import read
from segbench_lib.records._result import ClassInfo, Stored

STORE_FORMAT = 1
READER_VERSION = 1  # raise it when the same files would now be read differently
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
        self.index = read(folder / "store.json", Index)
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
    try:
        stats = [os.stat(f"{root}/{name}") for pair in layout.pairs for name in (pair.image, pair.mask)]  # noqa: PTH116
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
    key = digest(
        [READER_VERSION, root, repr(layout.pairs), repr(tables)],
        [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in stats],
        [params.mask_encoding, params.classes, params.ignore, params.frame_height],
    )
    folder = data_folder(params.workdir) / f"frames-{key}"
    if folder.is_dir() and not _is_sound(folder):
        shutil.rmtree(folder)  # it is only a decoded copy of the user's files
    return Store(built_once(folder, lambda partial: _write_store(partial, layout, tables, params)))


def read_classes(layout: Layout, params: Params) -> Classes:
    """What `build_store` would make of the masks, with every file decoded and nothing written."""
    tables, sizes = class_tables(layout, params), pair_sizes(layout)
    survey = _Survey()

    def decode(number: int, pair: Pair) -> Mask:
        read_image(layout.source.folder / pair.image, sizes[number][2])
        return read_mask(layout.source.folder / pair.mask, params.mask_encoding == "red")

    for pair, mask in _each_pair(layout, decode, "Reading"):
        survey.add(pair, mask.values, mask.counts)
    return decide(survey.found, survey.first_seen, tables, layout, params)


def pair_sizes(layout: Layout) -> list[tuple[int, int, bool]]:
    root = layout.source.folder
    return [size for _, size in _each_pair(layout, lambda _, pair: pair_size(root / pair.image, root / pair.mask))]


def _is_sound(folder: Path) -> bool:
    try:
        return Store(folder).is_whole()
    except NewerFormat:
        raise
    except InputError:
        return False


class _Survey:
    """The values of all masks so far."""

    def __init__(self) -> None:
        self.found: Counter[Value] = Counter()
        self.first_seen: dict[Value, str] = {}
        self._shared: dict[Value, Value] = {}

    def add(self, pair: Pair, values: list[Value], counts: list[int]) -> list[Value]:
        for value, count in zip(values, counts, strict=True):
            self.found[value] += count
            self.first_seen.setdefault(value, pair.mask)
        return [self._shared.setdefault(value, value) for value in values]  # one object a value keeps memory flat


@dataclass
class _Decoded:
    values: list[Value]
    counts: list[int]
    image_hash: bytes


def _write_store(folder: Path, layout: Layout, tables: list[Table], params: Params) -> None:
    root, sizes = layout.source.folder, pair_sizes(layout)
    frames, start = [], 0
    for pair, (height, width, _) in zip(layout.pairs, sizes, strict=True):
        if params.frame_height and height > params.frame_height:
            height, width = params.frame_height, max(1, round(width * params.frame_height / height))
        frames.append(
            Frame(
                name=pair.image, height=height, width=width, start=start, labelled=False, given_split=pair.given_split
            )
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
            image = read_image(root / pair.image, sizes[number][2])
            mask = read_mask(root / pair.mask, params.mask_encoding == "red")
            positions, size = mask.positions, (frame.width, frame.height)
            if image.size != size:
                image = image.resize(size, Image.Resampling.BOX)
                positions = np.asarray(Image.fromarray(positions).resize(size, Image.Resampling.NEAREST))
            pixels = image.tobytes()
            _write_at(images.fileno(), pixels, 3 * frame.start)
            _write_at(labels.fileno(), positions.tobytes(), frame.start)
            small = image.resize((THUMBNAIL[0] * 4, THUMBNAIL[1] * 4), Image.Resampling.NEAREST).reduce(4).convert("L")
            _write_at(thumbnails.fileno(), small.tobytes(), number * small.width * small.height)
            return _Decoded(mask.values, mask.counts, hashlib.sha256(pixels).digest())

        survey, content = _Survey(), hashlib.sha256()
        frame_values = []
        for pair, decoded in _each_pair(layout, decode, "Decoding"):
            frame_values.append(survey.add(pair, decoded.values, decoded.counts))
            content.update(decoded.image_hash)
        classes = decide(survey.found, survey.first_seen, tables, layout, params)

        def renumber(number: int) -> bytes:
            frame = frames[number]
            table = bytes(classes.labels[value] for value in frame_values[number]).ljust(256, bytes([IGNORE]))
            final = os.pread(labels.fileno(), frame.height * frame.width, frame.start).translate(table)
            _write_at(labels.fileno(), final, frame.start)
            frame.labelled = bool(np.frombuffer(final, np.uint8).min() < IGNORE)
            return hashlib.sha256(final).digest()

        for labels_hash in in_threads(renumber, range(len(frames))):
            content.update(labels_hash)

    notes = list(classes.notes)
    if scaled := sum(size[0] != frame.height for size, frame in zip(sizes, frames, strict=True)):
        notes.append(f"Scaled {scaled:,} frames down to {params.frame_height} rows (setting: frame_height).")
    if turned := sum(size[2] for size in sizes):
        notes.append(f"Turned {turned:,} images upright, as their EXIF tags ask.")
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
