"""YOLO: a text file for each image. Each line is a class id and a polygon, in shares of the width and height."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from segbench_lib.data.classes import by_id
from segbench_lib.data.detect.class_tables import ClassTable, find_tables, given_table, peek, read_table
from segbench_lib.data.detect.names import printable, with_suffix, without
from segbench_lib.data.formats.polygons import ONLY_BOXES, fill, paint_by_area, parsing, rectangle
from segbench_lib.data.formats.search import FoundLabels, LabelSearch
from segbench_lib.data.masks import Mask, Size
from segbench_lib.data.pictures import BadFile
from segbench_lib.data.spec import Labels, Pair
from segbench_lib.errors import InputError, some
from segbench_lib.params.yaml_text import read_yaml
from segbench_lib.text import read_users_text

_FIRST_LINE = re.compile(rb"\W*\d+(\.0*)?(\s+-?[\d.e-]+){4}")
_BOX_FIELDS = 5  # the class, the centre's x and y, the width and the height


@dataclass(frozen=True)
class Yolo(Labels):
    """One image's text file."""

    names: tuple[tuple[int, str], ...]  # each class's id and name
    has_outlines: bool  # whether any line in the dataset is more than a box

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        """Draw the polygons."""
        names = dict(self.names)
        shapes = []
        boxes = []
        for number, fields in _lines(root / self.file):
            where = f"{self.file}, line {number}"
            if not self.has_outlines:
                raise BadFile(ONLY_BOXES, where)
            with parsing(where, "YOLO polygons"):
                class_id, *shares = map(float, fields)
                if len(shares) < 4 or len(shares) % 2 or not all(-0.5 < share < 1.5 for share in shares):
                    raise ValueError("x and y must come in pairs, from 0 to 1")
                is_known = class_id in names if names else class_id == abs(int(class_id))
                if not is_known:
                    raise ValueError(f"class {class_id:g} has no name")
                points = np.reshape(shares, (-1, 2)) * size
                if len(fields) == _BOX_FIELDS:
                    x, y, width, height = points.ravel()
                    boxes.append(rectangle(x - width / 2, y - height / 2, x + width / 2, y + height / 2, size))
                else:
                    name = names.get(int(class_id), f"class {int(class_id)}")
                    shapes.append((name, fill([points], size)))
        return paint_by_area(shapes, boxes, size, self.file)


def find(search: LabelSearch) -> FoundLabels:
    """Pair text files with the images of the same name, if any of them holds YOLO's lines."""
    root = search.root
    texts = with_suffix(search.files, ".txt")
    candidates = {file: search.image_for(file, file.name) for file in texts}
    images = {file: str(image) for file, image in candidates.items() if image}
    if not any(_FIRST_LINE.match(peek(root / file, 400)) for file in images):
        return FoundLabels()

    field_counts = {file: {len(fields) for _, fields in _lines(root / file)} for file in images}
    most_fields = max(set().union(*field_counts.values()), default=0)
    has_outlines = most_fields > _BOX_FIELDS + 1  # a box may end in a confidence
    names = tuple(sorted(_class_names(search).items()))

    label_folders = {file.parent for file in texts if file in images or "labels" in file.parent.parts}
    unpaired = [file for file in without(texts, images) if file.parent in label_folders]
    return FoundLabels(
        pairs=[Pair(image, Yolo(str(file), names, has_outlines)) for file, image in images.items()],
        class_names=[name for _, name in names],
        orphans=[str(file) for file in without(unpaired, find_tables(root, unpaired))],
        with_boxes=[image for file, image in images.items() if _BOX_FIELDS in field_counts[file]],
    )


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the fields of each line that is not blank."""
    text, _ = read_users_text(path)
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield number, line.split()


def _class_names(search: LabelSearch) -> dict[int, str]:
    """Return each id's name: from the setting `classes`, from data.yaml, or from a list such as classes.txt."""
    root = search.root
    table = given_table(root, search.params.classes)
    if table:
        return _names_in(table)

    names_by_file: dict[PurePath, dict[int, str]] = {}
    for file in with_suffix(search.all_files, ".yaml", ".yml"):
        text, _ = read_users_text(root / file)
        if not re.search(r"(?m)^names\s*:", text):
            continue
        content = read_yaml(root / file)
        if "kpt_shape" in content:
            raise BadFile(ONLY_BOXES, file)
        with parsing(file, "YOLO settings"):
            listed = content["names"]
            numbered = enumerate(listed) if isinstance(listed, list) else listed.items()
            names_by_file[file] = {int(number): printable(name or "none") for number, name in numbered}
    if not names_by_file:
        for file in find_tables(root, search.all_files) + with_suffix(search.all_files, ".names"):
            names_by_file[file] = _names_in(read_table(root / file))

    first = next(iter(names_by_file.values()), {})
    if any(names != first for names in names_by_file.values()):
        raise InputError(
            f"{some(names_by_file)} name the classes differently. Say which holds with --set classes=FILE."
        )
    return first


def _names_in(table: ClassTable) -> dict[int, str]:
    """Return a table's names by id."""
    return {number: tag.name for number, tag in by_id(table.tags).items()}
