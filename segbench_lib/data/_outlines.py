"""What labelling tools export: COCO, LabelMe and YOLO. Each finder gives its pairs, and the names of its classes."""

import base64
import hashlib
import io
import json
import re
import warnings
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from segbench_lib.data._labels import UNLABELLED, Labels, Pair, Region, Size, painted
from segbench_lib.data._masks import Mask
from segbench_lib.data._names import ASIDE, IMAGE, MASK, camel_words, fold, says, split_of, words
from segbench_lib.data._palettes import by_id
from segbench_lib.data._pictures import BadFile, require_small
from segbench_lib.data._tables import Table, find_tables, given_table, peek, printable, read_table
from segbench_lib.errors import InputError, some
from segbench_lib.files import read_json
from segbench_lib.params import read_yaml
from segbench_lib.text import read_users_text

MAX_JSON_BYTES = 2**30
_BOXES = "hold boxes or key points, not outlines. Export the labels for segmentation"
_LONGEST_OUTLINE = 1000  # times the image's width and height together
_PACKED_RUNS = re.compile(r"(?:[P-o]{0,6}[0-O])+")  # P to o say that more digits of a length follow
_YOLO_START = re.compile(rb"\W*\d+(\.0*)?(\s+-?[\d.e-]+){4}")
_BOX_FIELDS = 5  # of a YOLO line: the class, the centre, the width and the height
_LINE_PIXELS = 10  # LabelMe's own export draws lines and points this wide

warnings.filterwarnings("ignore", "__array__ implementation", module="pycocotools")  # its use of NumPy 2


@dataclass
class Found:
    pairs: list[Pair] = field(default_factory=list)
    names: list[str] = field(default_factory=list)  # in the order that the format gives, if it gives one
    orphans: list[str] = field(default_factory=list)  # labels with no image
    boxed: list[str] = field(default_factory=list)  # images with an object that has a box and no outline


class Images:
    """Finds the picture that a label file means, wherever the folders have been moved since."""

    def __init__(self, files: list[PurePath]):
        self._by_stem = defaultdict(list)
        for file in files:
            self._by_stem[fold(file.stem)].append(file)
        self._namesakes: dict[PurePath, set[PurePath]] = defaultdict(set)  # folders that use one of its names too
        for folders in {frozenset(file.parent for file in found) for found in self._by_stem.values()}:
            for folder in folders:
                self._namesakes[folder] |= folders
        self._is_outranked = cache(self._has_likelier_namesake)

    def find(self, written: str, labels: PurePath, place: PurePath) -> PurePath | None:
        """`place` is the part of the labels' path that may tell their images' folder."""
        wanted = PureWindowsPath(fold(written))  # which takes both kinds of slash

        def likeness(file: PurePath) -> tuple[int, ...]:
            return (*_likeness(file.parent, wanted.parent, place), fold(file.suffix) == wanted.suffix)

        options = sorted(self._by_stem.get(wanted.stem, []), key=likeness, reverse=True)
        options = [file for file in options if not _is_elsewhere(file.parent, wanted.parent, labels)]
        if not options or self._is_outranked(options[0].parent, wanted.parent, place):
            return None
        if len(options) > 1 and likeness(options[0]) == likeness(options[1]):
            raise InputError(
                f"{labels} could label {options[0]} or {options[1]}. Say which with --set images=FOLDER, or a pattern."
            )
        return options[0]

    def _has_likelier_namesake(self, folder: PurePath, written: PurePath, place: PurePath) -> bool:
        """Where folders repeat each other's names, an image that its own folder lacks is missing."""
        best = max(_likeness(other, written, place) for other in self._namesakes[folder])
        return best > _likeness(folder, written, place)


def _likeness(folder: PurePath, written: PurePath, place: PurePath) -> tuple[int, ...]:
    own = [word for word in camel_words(str(folder)) if word not in camel_words(str(place))]
    return (
        sum(a == b for a, b in zip(written.parts[::-1], map(fold, folder.parts[::-1]), strict=False)),
        not says(own, ASIDE, MASK),
        split_of(folder) == split_of(place),
        sum(a == b for a, b in zip(folder.parts, place.parts, strict=False)),
        -len(own),
    )


def _is_elsewhere(folder: PurePath, written: PurePath, labels: PurePath) -> bool:
    """Whether the labels lie in another split, or name another folder of the dataset."""
    told, found, around = (
        [word for word in words(str(path)) if not IMAGE.fullmatch(word)] for path in (written, folder, labels)
    )
    is_inside = not written.anchor and ".." not in written.parts  # other paths are those of the labeller's machine
    if is_inside and told and told[-1] not in found:
        return bool(set(found) - set(around))
    return not told and len({split_of(folder), split_of(labels.parent)} - {None}) > 1


@contextmanager
def _malformed(where: str, form: str) -> Iterator[None]:
    try:
        yield
    except (BadFile, InputError, MemoryError):
        raise
    except Exception as error:  # any value may stand anywhere in a document
        cause = printable(f"no {error}" if isinstance(error, KeyError) else error)
        raise BadFile(f"are not sound {form}. Export them again", f"{where} ({cause:.200})") from None


def _class_name(name: Any) -> str:
    if not isinstance(name, str | int | float):
        raise ValueError(f"a class named {json.dumps(name)}")
    return printable(name)


def _stated_size(path: Path, width: Any, height: Any) -> Size | None:
    if not width:
        return None
    if min(int(width), int(height)) < 1:
        raise ValueError(f"an image of {width}x{height} pixels")
    return require_small(path, int(width), int(height))


class _Shape(NamedTuple):
    """A region as run lengths, so that thousands take little memory."""

    runs: dict[str, Any] | None  # None where it lies outside the image
    left: int = 0
    top: int = 0

    def area(self) -> int:
        return int(_coco().area(self.runs)) if self.runs else 0

    def region(self) -> Region:
        inside = _coco().decode(self.runs).view(bool) if self.runs else np.zeros((0, 0), bool)
        return Region(inside, self.left, self.top)


def _coco() -> Any:
    from pycocotools import mask  # a kernel that only trains may lack it

    return mask


def _stacked(shapes: list[tuple[str, _Shape]], boxes: list[_Shape], size: Size, where: str) -> Mask:
    """For formats with no order of depth: smaller shapes lie on top, and a box with no outline is void beneath them."""
    ordered = [(UNLABELLED, box) for box in boxes] + sorted(shapes, key=lambda named: -named[1].area())
    return painted(((name, shape.region()) for name, shape in ordered), size, where)


def _corners(points: Any, size: Size) -> np.ndarray:
    """Drawing takes time and memory by the length of an outline, whatever part of it shows."""
    corners = np.array(points, float).reshape(-1, 2)
    if not abs(corners).max(initial=0) <= 4 * max(size):
        raise ValueError("a point lies far outside the image")
    if abs(corners[1:] - corners[:-1]).sum() > _LONGEST_OUTLINE * sum(size):
        raise ValueError("an outline crosses the image a thousand times")
    return corners


def _inside(outlines: Sequence[Any], size: Size) -> _Shape:
    """The pixels whose centres lie in any of some polygons, drawn within their bounding box alone."""
    polygons = [corners for points in outlines if len(corners := _corners(points, size)) > 2]
    if not polygons:
        return _Shape(None)
    corners = np.concatenate(polygons)
    start = np.maximum(corners.min(axis=0), 0).astype(int)
    width, height = (np.minimum(corners.max(axis=0) + 1, size).astype(int) - start).tolist()
    if min(width, height) < 1:
        return _Shape(None)
    runs = _coco().frPyObjects([(polygon - start).ravel().tolist() for polygon in polygons], height, width)
    return _Shape(_coco().merge(runs), *start.tolist())


def _rectangle(left: float, top: float, right: float, bottom: float, size: Size) -> _Shape:
    return _inside([[left, top, right, top, right, bottom, left, bottom]], size)


@dataclass(frozen=True)
class Coco(Labels):
    image_size: Size | None
    # Compressed JSON of each class's name with a segmentation or a box, so that memory holds little of a large file.
    shapes: tuple[bytes, ...] = field(repr=False)
    content: str
    image: str
    has_outlines: bool  # anywhere in the file

    def size(self, root: Path) -> Size | None:
        return self.image_size

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        shapes, boxes, where = [], [], f"{self.file}, for {self.image}"
        with _malformed(where, "COCO"):
            for name, shape, box in (json.loads(zlib.decompress(packed)) for packed in self.shapes):
                if not self.has_outlines or not (shape or box):
                    raise BadFile(_BOXES, where)
                if not shape:
                    left, top, width, height = map(float, box)
                    boxes.append(_rectangle(left, top, left + width, top + height, size))
                elif isinstance(shape, list):
                    shapes.append((name, _inside(shape if isinstance(shape[0], list) else [shape], size)))
                else:
                    shapes.append((name, _run_lengths(shape, size)))
        return _stacked(shapes, boxes, size, where)


def _run_lengths(shape: dict[str, Any], size: Size) -> _Shape:
    # The library reads past the end of a text that is cut short, and leaves pixels undefined where the runs end early.
    coco, counts, (width, height) = _coco(), shape["counts"], size
    if is_listed := isinstance(counts, list):
        is_whole = sum(map(int, counts)) == width * height and min(counts) >= 0
    else:
        is_whole = bool(_PACKED_RUNS.fullmatch(counts))
    if is_whole and shape["size"] == [height, width]:
        runs = coco.frPyObjects(shape, height, width) if is_listed else shape
        inside = coco.decode(runs)
        if is_listed or coco.encode(inside)["counts"] == counts.encode():
            left, top, wide, high = map(int, coco.toBbox(runs))
            part = np.asfortranarray(inside[top : top + high, left : left + wide])
            return _Shape(coco.encode(part) if part.size else None, left, top)
    raise ValueError("run lengths that do not fit their image")


def find_coco(root: Path, files: list[PurePath], images: Images) -> Found:
    found = Found()

    def shrink(entry: dict[str, Any]) -> dict[str, Any]:
        if "category_id" not in entry or "image_id" not in entry:
            return entry
        shape = entry.get("segmentation")
        is_box = not shape or shape == [[]]
        text = f"null,{json.dumps(entry.get('bbox'))}" if is_box else f"{json.dumps(shape)},null"
        return {"of": (entry["image_id"], entry["category_id"]), "shape": text, "is_box": is_box}

    for file in _json_files(root, files, rb'"(categories|annotations|category_id|file_name)"\s*:'):
        content = read_json(root / file, MAX_JSON_BYTES, object_hook=shrink)
        if not isinstance(content, dict) or not all(
            content.get(key) for key in ("images", "annotations", "categories")
        ):
            continue
        with _malformed(str(file), "COCO"):
            names = {kind["id"]: _class_name(kind["name"]) for kind in content["categories"]}
            if any(names[kind["id"]] != _class_name(kind["name"]) for kind in content["categories"]):
                raise ValueError("two categories have one id")
            found.names += [names[number] for number in sorted(names)]
            shapes = defaultdict(list)
            for entry in content["annotations"]:
                if "of" not in entry or entry["of"][1] not in names:
                    raise ValueError("an annotation has no category_id from the list of categories")
                image_id, kind = entry["of"]
                shapes[image_id].append(zlib.compress(f"[{json.dumps(names[kind])},{entry.pop('shape')}]".encode(), 1))
            boxes = Counter(entry["of"][0] for entry in content["annotations"] if entry["is_box"])
            has_outlines = boxes.total() < len(content["annotations"])
            listed = {entry["id"]: entry for entry in content["images"]}
            if len(listed) < len(content["images"]) or shapes.keys() - listed.keys():
                raise ValueError("an image's id is given twice, or is not in the list of images")
            for image_id, entry in listed.items():
                if (image := images.find(entry["file_name"], file, file.with_suffix(""))) is None:
                    found.orphans.append(f"{printable(entry['file_name']):.500} in {file}")
                    continue
                size = _stated_size(root / file, entry.get("width"), entry.get("height"))
                own = tuple(shapes[image_id])
                content_hash = hashlib.sha256(b"".join(own)).hexdigest()[:16]
                labels = Coco(str(file), size, own, content_hash, str(image), has_outlines)
                found.pairs.append(Pair(str(image), labels, split_of(PurePath(file.stem))))
                if image_id in boxes:
                    found.boxed.append(str(image))
    # A split may borrow from another's folder, but not the images which that one lists itself.
    owners = {
        pair.image: pair.given_split
        for pair in found.pairs
        if pair.given_split == split_of(PurePath(pair.image).parent)
    }
    pairs, found.pairs = found.pairs, []
    for pair in pairs:
        if len({pair.given_split, owners.get(pair.image)} - {None}) > 1:
            found.orphans.append(f"{PurePath(pair.image).name} in {pair.mask}")
        else:
            found.pairs.append(pair)
    return found


@dataclass(frozen=True)
class LabelMe(Labels):
    image_size: Size | None

    def size(self, root: Path) -> Size | None:
        return self.image_size

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        with _malformed(self.file, "LabelMe JSON"):
            shapes = read_json(root / self.file)["shapes"]  # later ones lie on top, as in LabelMe
            return painted(((_class_name(shape["label"]), _drawn(shape, size)) for shape in shapes), size, self.file)


def _drawn(shape: dict[str, Any], size: Size) -> Region:
    kind, points = shape.get("shape_type") or "polygon", _corners(shape["points"], size)
    if kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        if max(patch.size) > 2 * max(size):
            raise ValueError("a mask far larger than its image")
        return Region(np.asarray(patch.convert("L")) > 0, int(points[0, 0]), int(points[0, 1]))
    if kind in ("line", "linestrip"):
        line = Image.new("L", size)
        ImageDraw.Draw(line).line(points.ravel().tolist(), fill=1, width=_LINE_PIXELS)
        return Region(np.asarray(line) > 0)
    if kind == "rectangle" and len(points) == 2:
        (left, top), (right, bottom) = points
        return _rectangle(left, top, right, bottom, size).region()
    if kind in ("circle", "point"):
        radius = np.linalg.norm(points[1] - points[0]) if kind == "circle" else _LINE_PIXELS / 2
        angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
        points = points[0] + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    elif kind not in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        raise ValueError(f"a shape of the unknown type '{kind}'")
    return _inside([points], size).region()


def find_labelme(root: Path, files: list[PurePath], images: Images) -> Found:
    found = Found()
    for file in _json_files(root, files, rb'"(shapes|imagePath)"\s*:'):
        content = read_json(root / file)
        if not isinstance(content, dict) or "shapes" not in content:
            continue
        with _malformed(str(file), "LabelMe JSON"):
            # People rename both files, and the path inside stays as it was.
            written = content.get("imagePath") or ""
            image = images.find(file.name, file, file.parent) or images.find(written, file, file.parent)
            size = _stated_size(root / file, content.get("imageWidth"), content.get("imageHeight"))
        if image:
            found.pairs.append(Pair(str(image), LabelMe(str(file), size)))
        else:
            found.orphans.append(str(file))
    return found


def _json_files(root: Path, files: list[PurePath], sign: bytes) -> Iterator[PurePath]:
    """Those that show a format's keys near one of their ends. Others are not parsed."""
    for file in files:
        is_json = file.suffix.lower() == ".json"
        if is_json and any(re.search(sign, peek(root / file, 2**16, at_end)) for at_end in (False, True)):
            yield file


@dataclass(frozen=True)
class Yolo(Labels):
    names: tuple[tuple[int, str], ...]
    has_outlines: bool  # anywhere in the dataset

    def size(self, root: Path) -> None:
        return None

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        names, shapes, boxes = dict(self.names), [], []
        for number, fields in _yolo_lines(root / self.file):
            with _malformed(where := f"{self.file}, line {number}", "YOLO polygons"):
                if not self.has_outlines:
                    raise BadFile(_BOXES, where)
                kind, *shares = map(float, fields)
                if len(shares) < 4 or len(shares) % 2 or not all(-0.5 < share < 1.5 for share in shares):
                    raise ValueError("x and y must come in pairs, from 0 to 1")
                if kind not in names and (names or kind != abs(int(kind))):
                    raise ValueError(f"class {kind:g} has no name")
                points = np.reshape(shares, (-1, 2)) * size
                if len(fields) == _BOX_FIELDS:
                    (x, y), (width, height) = points
                    boxes.append(_rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2, size))
                else:
                    shapes.append((names.get(int(kind), f"class {int(kind)}"), _inside([points], size)))
        return _stacked(shapes, boxes, size, self.file)


def _yolo_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    for number, line in enumerate(read_users_text(path)[0].split("\n"), 1):
        if fields := line.split():
            yield number, fields


def find_yolo(root: Path, files: list[PurePath], images: Images, names: Callable[[], dict[int, str]]) -> Found:
    texts = {file: images.find(file.name, file, file.parent) for file in files if file.suffix.lower() == ".txt"}
    paired = {file: image for file, image in texts.items() if image}
    if not any(_YOLO_START.match(peek(root / file, 400)) for file in paired):
        return Found()
    lengths = {file: {len(fields) for _, fields in _yolo_lines(root / file)} for file in paired}
    has_outlines = max(set().union(*lengths.values()), default=0) > _BOX_FIELDS + 1  # a box may end in a confidence
    known = tuple(sorted(names().items()))
    pairs = [Pair(str(image), Yolo(str(file), known, has_outlines)) for file, image in paired.items()]
    folders = {file.parent for file in paired}
    folders |= {file.parent for file in texts if "labels" in file.parent.parts}
    orphans = [file for file, image in texts.items() if not image and file.parent in folders]
    tables = find_tables(root, orphans)
    boxed = [str(image) for file, image in paired.items() if _BOX_FIELDS in lengths[file]]
    return Found(pairs, [name for _, name in known], [str(file) for file in orphans if file not in tables], boxed)


def yolo_names(root: Path, files: list[PurePath], classes: str) -> dict[int, str]:
    """From the table that the setting `classes` names, from data.yaml, or from a list such as classes.txt."""

    def names_in(table: Table) -> dict[int, str]:
        return {number: tag.name for number, tag in by_id(table.tags).items()}

    if table := given_table(root, classes):
        return names_in(table)
    lists: dict[PurePath, dict[int, str]] = {}
    for file in files:
        if file.suffix.lower() in (".yaml", ".yml") and re.search(r"(?m)^names\s*:", read_users_text(root / file)[0]):
            content = read_yaml(root / file)
            if "kpt_shape" in content:
                raise BadFile(_BOXES, str(file))
            with _malformed(str(file), "YOLO settings"):
                names = content["names"]
                numbered = enumerate(names) if isinstance(names, list) else names.items()
                lists[file] = {int(number): printable(name or "none") for number, name in numbered}
    if not lists:
        for file in find_tables(root, files) + [file for file in files if file.suffix.lower() == ".names"]:
            lists[file] = names_in(read_table(root / file))
    first = next(iter(lists.values()), {})
    if any(names != first for names in lists.values()):
        raise InputError(f"{some(lists)} name the classes differently. Say which holds with --set classes=FILE.")
    return first
