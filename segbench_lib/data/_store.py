"""The frame store: each frame decoded once, into two flat files that are memory-mapped for training."""

import hashlib
import os
import shutil
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from segbench_lib.data._classes import IGNORE, Classes, class_tables, decide
from segbench_lib.data._folders import built_once, data_folder, require_space
from segbench_lib.data._frames import FrameReader, each_pair
from segbench_lib.data._labels import Pair
from segbench_lib.data._layout import Layout
from segbench_lib.data._masks import Mask
from segbench_lib.data._pictures import in_threads
from segbench_lib.data._survey import Survey
from segbench_lib.data._tables import Table
from segbench_lib.errors import InputError, NewerFormat
from segbench_lib.files import digest, write_json
from segbench_lib.params import DataSettings, Params
from segbench_lib.records import ClassInfo, Stored, read_record

STORE_FORMAT = 1
READER_VERSION = 4  # raise it when the same files would now be read differently
PAGE = ", page "  # in the name of a frame from a stack
THUMBNAIL = (32, 24)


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


def read_classes(layout: Layout, params: DataSettings) -> Classes:
    """What `build_store` would make of the masks, with every file decoded and nothing written."""
    tables, reader, survey = class_tables(layout, params), FrameReader(layout, params), Survey()
    for pair, mask in each_pair(layout, lambda number, pair: reader.read(number, pair)[1], "Reading"):
        survey.add(pair, mask)
    classes = decide(survey, tables, layout, params)
    classes.notes += reader.notes
    return classes


def _is_sound(folder: Path) -> bool:
    try:
        return Store(folder).is_whole()
    except NewerFormat:
        raise
    except InputError:
        return False


def _write_store(folder: Path, layout: Layout, tables: list[Table], params: DataSettings) -> None:
    reader = FrameReader(layout, params)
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
        def decode(number: int, pair: Pair) -> tuple[Mask, bytes]:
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
            return (mask, hashlib.sha256(pixels).digest())

        survey, content = Survey(), hashlib.sha256()
        for pair, (mask, image_hash) in each_pair(layout, decode, "Decoding"):
            survey.add(pair, mask)
            content.update(image_hash)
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
