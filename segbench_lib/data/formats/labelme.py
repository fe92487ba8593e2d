"""LabelMe: a JSON file of shapes for each image."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from segbench_lib.data.formats.polygons import as_points, class_name, fill, parsing, rectangle, stated_size
from segbench_lib.data.formats.search import FoundLabels, LabelSearch
from segbench_lib.data.masks import Mask, Region, Size, paint
from segbench_lib.data.spec import Labels, Pair
from segbench_lib.files import read_json

_LINE_PIXELS = 10  # LabelMe's own export draws lines and points this wide


@dataclass(frozen=True)
class LabelMe(Labels):
    """One image's JSON file."""

    image_size: Size | None

    def size(self, root: Path) -> Size | None:
        """Return the size that the file states."""
        return self.image_size

    def read(self, root: Path, size: Size, encoding: str) -> Mask:
        """Draw the shapes. Later ones lie on top, as in LabelMe."""
        with parsing(self.file, "LabelMe JSON"):
            shapes = read_json(root / self.file)["shapes"]
            regions = ((class_name(shape["label"]), _draw(shape, size)) for shape in shapes)
            return paint(regions, size, self.file)


def find(search: LabelSearch) -> FoundLabels:
    """Pair each LabelMe file with its image."""
    found = FoundLabels()
    for file in search.json_files(b"shapes|imagePath"):
        content = read_json(search.root / file)
        if not isinstance(content, dict) or "shapes" not in content:
            continue
        with parsing(file, "LabelMe JSON"):
            # The file's own name comes first: people rename both files, and the path inside stays as it was.
            image = search.image_for(file, file.name) or search.image_for(file, content.get("imagePath") or "")
            size = stated_size(search.root / file, content.get("imageWidth"), content.get("imageHeight"))
        if image:
            found.pairs.append(Pair(str(image), LabelMe(str(file), size)))
        else:
            found.orphans.append(str(file))
    return found


def _draw(shape: dict[str, Any], size: Size) -> Region:
    """Return the pixels that a shape of any type covers."""
    kind = shape.get("shape_type") or "polygon"
    points = as_points(shape["points"], size)
    if kind == "mask":
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"])
        if max(patch.size) > 2 * max(size):
            raise ValueError("a mask far larger than its image")
        return Region(np.asarray(patch.convert("L")) > 0, *map(int, points[0]))
    if kind in ("line", "linestrip"):
        canvas = Image.new("L", size)
        ImageDraw.Draw(canvas).line(points.ravel().tolist(), fill=1, width=_LINE_PIXELS)
        return Region(np.asarray(canvas) > 0)
    if kind == "rectangle" and len(points) == 2:
        left, top, right, bottom = points.ravel()
        return rectangle(left, top, right, bottom, size).region()
    if kind in ("circle", "point"):
        radius = np.linalg.norm(points[1] - points[0]) if kind == "circle" else _LINE_PIXELS / 2
        angles = np.linspace(0, 2 * np.pi, 90, endpoint=False)
        points = points[0] + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    elif kind not in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        raise ValueError(f"a shape of the unknown type '{kind}'")
    return fill([points], size).region()
