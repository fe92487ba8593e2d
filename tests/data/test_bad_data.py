"""Whatever a class table, a label file or a list of splits holds, it is read or refused by name.

Sound files are damaged in their structure and in their bytes.
"""

import base64
import contextlib
import copy
import io
import json
import random
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from helpers import inspect, photo, save, settings_for, stripes
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco
from test_label_formats import HEIGHT, WIDTH, box, offered, ring, write

from segbench_lib import InputError, data

pytestmark = pytest.mark.filterwarnings("ignore")  # decoders warn about the damage
MOST_BYTES = 64 * 2**20  # for a few files of some kilobytes
COLOURS = ((0, 0, 0), (200, 40, 0), (0, 80, 200))
ODD_VALUES = [
    None, True, 0, 1, -1, 2, 0.5, 255, 7999, 10**5, -(10**5), 2**31, 2**64, 10**400, 1e300, float("nan"), float("inf"),
    "", " ", "1", "x", "o", ".", "..", "/", "\0", "\ud800", "é" * 300, "background", "__ignore__", "0.png", "circle",
    "line", "mask", "point", "rectangle", [], [[]], [0], [[0, 0]], [[0, 0], [1e9, 1e9]], [1, 2, 3, 4],
    ["x"], {}, {"a": 1},
]  # fmt: skip
ODD_WORDS = [
    *'\n\r\t\0\x1b\x0c\x85\xa0\u200b\ufeff ,;:|="\'#()[]{}-.*&!²٣é', "", "\n\n", "0", "1", "-1", "256", "1.5",
    "1e999", "nan",
    "9" * 5000, "x" * 140_000, "name", "id", "r", "g", "b", "colour", "#ff0000", "__ignore__", "void", "names:", "null",
]  # fmt: skip


def encoded(pixels, form, mode=None, **options):
    picture = Image.fromarray(pixels)
    (picture.convert(mode) if mode else picture).save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def written(writer, *arguments, **options):
    writer(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


RUNS = {"size": [HEIGHT, WIDTH], "counts": coco.encode(np.asfortranarray(box(5, 6, 20, 9)))["counts"].decode()}
COCO = {
    "images": [{"id": at, "file_name": f"{at}.png", "width": WIDTH, "height": HEIGHT} for at in range(2)],
    "categories": [{"id": 1, "name": "bolt"}, {"id": 2, "name": "plate"}],
    "annotations": [
        {"image_id": 0, "category_id": 1, "segmentation": [ring(2, 2, 30, 30)]},
        {"image_id": 0, "category_id": 2, "segmentation": RUNS},
        {"image_id": 1, "category_id": 2, "segmentation": RUNS | {"counts": [3, 7, HEIGHT * WIDTH - 10]}},
        {"image_id": 1, "category_id": 1, "bbox": [9, 9, 5, 5]},
    ],
}
PATCH = base64.b64encode(encoded(np.tri(4, dtype=np.uint8), "PNG")).decode()
LABELME = {"imagePath": "0.png", "imageWidth": WIDTH, "imageHeight": HEIGHT}
LABELME["shapes"] = [
    *({"label": kind, "shape_type": kind, "points": [[3, 2], [9, 8]]} for kind in ("rectangle", "circle", "line")),
    {"label": "pipe", "points": [[1, 1], [20, 1], [20, 9]]},
    {"label": "pipe", "shape_type": "mask", "points": [[3, 2], [6, 5]], "mask": PATCH},
]
STUDY = {"classes": [[0, 0, 0], [1, 1, 1], [2, 2, 2]]}
STUDY["splits"] = {
    name: {"images": [f"images/{at}.png"], "masks": [f"masks/{at}.png"]} for at, name in enumerate(("train", "val"))
}
YOLO = "1 0.25 0.25 0.5 0.25 0.5 0.5\n0 0 0 1 0 1 0.1 0 0.1\n"
IDS = {f"masks/{at}.png": encoded(stripes(at), "PNG") for at in range(2)}
PAINTED = {f"masks/{at}.png": encoded(stripes(at, COLOURS), "PNG") for at in range(2)}
PREVIEW = {"masks/0.png": encoded(photo(9), "PNG")}  # beside one, outlines are tried before any size is checked
# Each case is the file to damage, its sound content, and the files that lie beside it and two images.
CASES = {
    "table with headings": ("classes.csv", "id,name,r,g,b\n0,a,0,0,0\n1,b,200,40,0\n2,c,0,80,200\n", PAINTED),
    "table of ids": ("classes.csv", 'id;name\n0;a\n1;"b; c"\n2;d\n', IDS),
    "table of colours": ("label_colors.txt", "0 0 0 a\n200 40 0\tb\n0 80 200 c 2\n", PAINTED),
    "table of names": ("classes.txt", "__ignore__\na\nb 2\nc\n", IDS),
    "table of one folder": ("masks/classes.txt", "a\nb\nc\n", IDS | {"more/classes.txt": "a\nc\nb\n"}),
    "table for YOLO": ("classes.txt", "0 crack\n1 rust\n", {"labels/0.txt": YOLO}),
    "YOLO": ("labels/0.txt", YOLO, {"labels/1.txt": YOLO}),
    "YOLO settings": ("data.yaml", "nc: 2\nnames:\n  0: crack\n  1: [rust]\n", {"labels/0.txt": YOLO}),
    "COCO": ("all.json", COCO, {}),
    "COCO beside a preview": ("all.json", COCO, PREVIEW),
    "LabelMe": ("images/0.json", LABELME, {}),
    "LabelMe beside a preview": ("images/0.json", LABELME, PREVIEW),
    "the study's list": ("dataset_splits.json", STUDY, IDS),
    "VOC list": ("ImageSets/Segmentation/val.txt", "0\n1\n", IDS),
}
MASKS = {
    "ids.png": IDS["masks/0.png"],
    "palette.png": encoded(stripes(0, COLOURS), "PNG", "P"),
    "deep.png": imagecodecs.png_encode(stripes(0, COLOURS, dtype=np.uint16)),
    "two tones.jpg": encoded(box(8, 8, 32, 24) * 255, "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\0\0\0\0\0\0"),
    "ids.gif": encoded(stripes(0), "GIF"),
    "ids.bmp": encoded(stripes(0), "BMP"),
    "ids.pgm": encoded(stripes(0), "PPM"),
    "colours.webp": encoded(stripes(0, COLOURS), "WEBP", lossless=True),
    "ids.tif": written(tifffile.imwrite, stripes(0), compression="zlib"),
    "deep.tif": written(tifffile.imwrite, stripes(0, dtype=np.uint16), compression="lzw", tile=(32, 32)),
    "ids.npy": written(np.save, stripes(0, dtype=np.int16)),
}
CASES |= {name: (f"masks/0.{name.split('.')[1]}", content, {}) for name, content in MASKS.items()}
DEEP = photo(0)[..., 0] + np.float32(100) - 9999 * box(0, 0, 9, 30).astype(np.float32)
CASES["deep image"] = ("images/2.tif", written(tifffile.imwrite, DEEP), IDS | {"masks/2.png": IDS["masks/0.png"]})


def places(node):
    """Each container in a document, with each of its keys."""
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


def damaged(content, draw):
    if isinstance(content, dict):
        holder = [copy.deepcopy(content)]
        for _ in range(draw.randint(1, 2)):
            node, key = draw.choice(list(places(holder)))
            if node is not holder and draw.random() < 0.2:
                del node[key]
            elif isinstance(node[key], str) and draw.random() < 0.3:
                node[key] = damaged(node[key], draw).decode(errors="replace")
            else:
                node[key] = copy.deepcopy(draw.choice(ODD_VALUES))
        content = as_bytes(holder[0])
    elif isinstance(content, str):
        for _ in range(draw.randint(1, 4)):
            at = draw.randint(0, len(content))
            content = content[:at] + draw.choice(ODD_WORDS) + content[at + draw.choice([0, 0, 1, 1, 3, 20]) :]
        content = content.encode(draw.choice(["utf-8"] * 5 + ["utf-16", "cp1252"]), "replace")
    else:
        return scratched(content, draw)
    return scratched(content, draw) if draw.random() < 0.1 else content


def scratched(content, draw):
    changed = bytearray(content)
    for _ in range(draw.randint(1, 3)):
        at = draw.randint(0, min(len(changed), draw.choice([250, len(changed)])))  # headers come first
        new = draw.choice([b"\0", b"\1", b"\x7f", b"\xff", b"9", draw.randbytes(1), draw.randbytes(4)])
        changed[at : draw.choice([at + len(new)] * 10 + [at, len(changed)])] = new
    return bytes(changed)


def as_bytes(content):
    if isinstance(content, bytes):
        return content
    return (content if isinstance(content, str) else json.dumps(content)).encode(errors="replace")


def lay_out(root, case):
    """Write a case, and return the file to damage."""
    name, content, beside = CASES[case]
    for number in range(2):
        save(root / f"images/{number}.png", photo(number))
    for file, held in (beside | {name: content}).items():
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).write_bytes(as_bytes(held))
    return root / name


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("case", CASES)
def test_a_damaged_file_is_read_or_refused(root, case):
    file, params = lay_out(root, case), settings_for(root)
    assert len(data.inspect(params)["classes"]) > 1

    @settings(max_examples=12, phases=[Phase.generate])  # a smaller seed is no simpler
    @given(st.integers(0, 2**32))
    def check(seed):
        file.write_bytes(damaged(CASES[case][1], random.Random(seed)))
        with little_memory(), contextlib.suppress(InputError):
            json.dumps(data.inspect(params), ensure_ascii=False, allow_nan=False).encode()

    check()


def with_shape(document, key, **changes):
    return document | {key: [document[key][0] | changes]}


@pytest.mark.parametrize(
    ("case", "content", "message"),
    [
        ("table of names", "a\n" * 50_000, "line 20001"),
        ("table of ids", f"0;a\n{'9' * 5000};b", "line 2"),
        ("table of names", "__ignore__", "lists no classes"),
        ("table with headings", "id,name,g\n0,a,7", "line 2"),
        ("COCO", with_shape(COCO, "annotations", segmentation=RUNS | {"counts": "55o"}), "run lengths"),
        ("COCO", with_shape(COCO, "annotations", segmentation=[[0, 0, 200, 200] * 2000]), "a thousand times"),
        ("COCO", COCO | {"categories": [*COCO["categories"], {"id": 1, "name": "nut"}]}, "two categories"),
        ("LabelMe", with_shape(LABELME, "shapes", shape_type="line", points=[[0, 0], [1e9, 1e9]]), "far outside"),
        ("LabelMe", LABELME | {"imageWidth": 10**5, "imageHeight": 10**5}, "64 megapixels"),
        ("LabelMe", with_shape(LABELME, "shapes", label=None), "a class named null"),
        ("YOLO", "O 0 0 1 0 1 1", "0.txt, line 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_refusal_names_the_cause(root, case, content, message):
    lay_out(root, case).write_bytes(as_bytes(content))
    assert message in offered(root)[0]


def test_a_table_that_cannot_be_opened_is_named(root):
    (file := lay_out(root, "table of names")).unlink()
    file.symlink_to("absent.txt")
    assert "classes.txt: No such file" in offered(root)[0]


def test_shapes_are_drawn_one_at_a_time(root):
    save(root / "0.png", Image.new("L", (1000, 1000)))
    write(root / "0.txt", "0 0 0 1 0 1 1\n" * 100)  # a megabyte each
    with little_memory():
        assert inspect(root)["pairs"] == 1
