import io
import re

import numpy as np
import pytest
from helpers import inspect, photo, pixel_counts, save, settings_for, stripes, write_pairs
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from segbench_lib import InputError, data
from segbench_lib.data.classes import Tag
from segbench_lib.data.detect.class_tables import read_table

ROAD, SKY, CAR, FENCE_23 = (128, 64, 128), (70, 130, 180), (0, 0, 142), (100, 40, 40)


def with_values(root, values, dtype=np.uint8):
    return write_pairs(root, make_mask=lambda number: stripes(number, values, dtype=dtype))


def names(found):
    return {info["value"]: info["name"] for info in found["classes"] if info["pixels"]}


def encode(labels, ids, encoding):
    values = np.array(ids)[labels]
    if encoding == "palette":
        picture = Image.fromarray(values.astype(np.uint8))
        picture.putpalette([level for index in range(256) for level in (index, 255 - index, 7)])
        return picture
    zeros = np.zeros_like(values)
    channels = {"grey as RGB": [values] * 3, "red": [values, zeros, zeros], "RGB": [values, zeros + 9, 255 - values]}
    channels["RGBA"] = [*channels["RGB"], zeros + 255]
    if encoding in channels:
        return np.dstack(channels[encoding]).astype(np.uint8)
    return (values * 300).astype(np.uint16) if encoding == "16-bit" else values.astype(np.uint8)


@given(
    ids=st.lists(st.integers(0, 200), min_size=3, max_size=9, unique=True).map(sorted),
    encoding=st.sampled_from(["grey", "16-bit", "palette", "grey as RGB", "red", "RGB", "RGBA"]),
    seed=st.integers(0, 99),
)
def test_every_encoding_round_trips(tmp_path_factory, ids, encoding, seed):
    root, random = tmp_path_factory.mktemp("masks") / "set", np.random.default_rng(seed)
    truth = [
        np.kron(random.permutation(np.resize(np.arange(len(ids)), 35)).reshape(5, 7), np.ones((8, 8), int))
        for _ in range(3)
    ]
    settings = settings_for(
        write_pairs(root, numbers=range(3), make_mask=lambda n: encode(truth[n], ids, encoding)), classes="data"
    )
    store = data.build_store(data.find_pairs(data.locate(settings), settings), settings)
    for number, labels in enumerate(truth):
        assert np.array_equal(store.frame(number)[1], labels) and np.array_equal(store.frame(number)[0], photo(number))


@pytest.mark.parametrize(
    ("values", "classes", "ignores"),
    [((0, 255), [0, 255], False), ((0, 128, 255), [0, 128, 255], False), ((0, 1, 255), [0, 1], True)],
)
def test_255_is_void_only_beside_small_ids(root, values, classes, ignores):
    found = inspect(with_values(root, values))
    assert (list(pixel_counts(found)), found["ignored_pixels"] > 0) == (classes, ignores)
    assert list(pixel_counts(inspect(root, ignore=[]))) == list(values)


def test_two_valued_masks_take_their_names_from_a_table(root):
    (with_values(root, (0, 255)) / "class_names.txt").write_text("background\nroad\n")
    assert names(inspect(root)) == {0: "background", 255: "road"}


@pytest.mark.parametrize(
    ("ids", "expected", "assumed"),
    [((0, 7, 10), ["unlabeled", "road", "vehicle"], "carla13"), ((7, 13, 22), ["road", "sky", "terrain"], "carla23"),
     ((1, 11, 14), ["road", "sky", "car"], "carla29"), ((1, 7, 24), ["road", "traffic light", "road line"], "carla29")],
)  # fmt: skip
def test_carla_ids_are_named_and_the_guess_is_said(root, ids, expected, assumed):
    found = inspect(with_values(root, [(number, 0, 0) for number in ids]))
    assert list(names(found).values()) == expected and any(f"classes={assumed}" in note for note in found["notes"])


def test_a_guess_can_be_overridden(root):
    with_values(root, [(0, 0, 0), (7, 0, 0), (10, 0, 0)])
    assert names(inspect(root, classes="carla29", ignore="unlabeled")) == {7: "traffic light", 10: "terrain"}


def test_an_unknown_colour_is_ignored_counted_and_never_class_0(root):
    with_values(root, [ROAD, SKY, FENCE_23])
    mask = stripes(2, [ROAD, SKY, FENCE_23])
    mask[:2, :5] = (1, 2, 3)
    save(root / "masks" / "2.png", mask)
    found = inspect(root)
    assert found["ignored_pixels"] == 10 and found["classes"][0] == {"name": "vehicle", "value": "0,0,142", "pixels": 0}
    assert any("(1,2,3)" in note and "masks/2.png" in note for note in found["notes"])


def test_masks_that_an_optimiser_gave_palettes_of_their_own_keep_their_meaning(root, tmp_path):
    colours = [(10, 200, 30), (200, 10, 30), (5, 5, 250)]
    expected = pixel_counts(inspect(with_values(tmp_path / "plain", colours)))

    def renumbered(number):
        picture = Image.fromarray((stripes(number) + number) % 3)
        picture.putpalette(np.roll(colours, number, axis=0).astype(np.uint8).tobytes())
        return picture

    assert pixel_counts(inspect(write_pairs(root, make_mask=renumbered))) == expected


def test_resizing_invents_no_class_and_small_frames_are_padded(root):
    for number, size in enumerate([(150, 211), (32, 48), (20, 30), (97, 64)]):
        save(root / "images" / f"{number}.png", photo(number, size))
        save(root / "masks" / f"{number}.png", stripes(number, (0, 5, 9), size))
    (root / "classes.txt").write_text("\n".join("abcdefghij"))
    dataset = data.prepare(settings_for(root))
    labels = np.concatenate(
        [dataset.batch(split, list(range(count)))[1] for split, count in dataset.info.samples.items()]
    )
    assert set(np.unique(labels)) == {0, 5, 9, 255} and len(labels) == 3 + 1 + 1 + 3
    assert sorted((crop == 255).sum() for crop in labels)[-1] == 32 * 48 - 20 * 30


def test_a_photograph_is_turned_as_its_camera_noted(root):
    write_pairs(root)
    exif = Image.Exif()
    exif[0x0112] = 6
    save(root / "images" / "0.png", np.rot90(photo(0)), exif=exif)
    assert np.array_equal(data.prepare(settings_for(root))._store.frame(0)[0], photo(0))


def through_jpeg(mask):
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "JPEG", quality=70)
    return Image.open(file)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda root: save(root / "masks/3.png", stripes(3, size=(40, 57))), "3.png is 56x40 but 3.png is 57x40"),
        (
            lambda root: (root / "images/3.png").write_bytes((root / "images/3.png").read_bytes()[:900]),
            "truncated.*images/3.png",
        ),
        (lambda root: (root / "masks/0.png").write_bytes(b""), "truncated.*masks/0.png"),
        (lambda root: save(root / "masks/3.png", stripes(3), format="JPEG"), "JPEG masks.*masks/3.png"),
        (
            lambda root: save(root / "masks/3.png", through_jpeg(np.tri(40, 56, dtype=np.uint8) * 255)),
            "smeared.*masks/3.png",
        ),
        (
            lambda root: save(
                root / "masks/3.png", through_jpeg(np.tri(40, 56, dtype=np.uint8)[..., None] * np.uint8(ROAD))
            ),
            "smeared.*masks/3.png",
        ),
        (lambda root: save(root / "masks/3.png", Image.new("1", (8001, 8000))), "64 megapixels.*masks/3.png"),
        (lambda root: [(root / f"images/{n}.png").unlink() for n in range(4)], "Too few frames.*images/4.png"),
        (
            lambda root: (
                (root / "label_colors.txt").write_text("1 2 3 a\n4 5 6 b\n") and with_values(root, [ROAD, SKY, CAR])
            ),
            "explains only 0%",
        ),
    ],
)
def test_bad_files_are_refused_by_name(root, spoil, message):
    spoil(write_pairs(root))
    with pytest.raises(InputError, match=re.compile(message, re.DOTALL)):
        data.prepare(settings_for(root))
    assert not list((root.parent / "work").rglob("dataset_splits.json"))


@pytest.mark.parametrize(
    "text",
    [
        "name,r,g,b\nRoad,128,64,128\nCafé wall,1,2,3\n",
        (
            "sep=;\r\nMy classes;;;\r\n;;;\r\nName;R;G;B\r\nRoad;128;64;128\r\n;;;\r\nCafé wall;1,0;2,0;3,0\r\nTotal:"
            " 2;;;\r\n"
        ),
        '"b"\t"g"\t"r"\t"class name"\n"128"\t"64"\t"128"\t"Road"\n"3"\t"2"\t"1"\t"Café wall"',
        "name, r, g, b\nRoad, 128.0, 64.0, 128.0\n\nCafé wall, 1, 2, 3\n",
        "128 64 128\tRoad\r1 2 3\t\tCafé wall\r",
        "128 64 128 Road\n1 2 3 Café wall\n",
        "Road,128,64,128\nCafé wall,1,2,3",
        "1.280e+02 6.400e+01 1.280e+02 Road\n1.000e+00 2.000e+00 3.000e+00 Café wall\n",
        "label,colour\nRoad,#804080\nCafé wall,#010203",
        "# label:color_rgb:parts:actions\nRoad:128,64,128::\nCafé wall:1,2,3::",
        '"name,r,g,b"\n"Road,128,64,128"\n"Café wall,1,2,3"\n',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_colour_tables_however_they_were_saved(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_table(tmp_path / "t.csv").tags == [Tag("Road", None, ROAD), Tag("Café wall", None, (1, 2, 3))]


@pytest.mark.parametrize(
    "text",
    [
        "sky\ncar 2\n",
        "__ignore__\r\nsky\r\ncar 2\r\n\r\n",
        "name\nsky\ncar 2",
        "0 sky\n1 car 2",
        "id;name\n0;sky\n1;car 2",
        "0: sky\n1: car 2",
    ],
)
def test_name_tables(tmp_path, text):
    (tmp_path / "t.txt").write_text(text)
    assert read_table(tmp_path / "t.txt").tags == [Tag("sky", 0, None), Tag("car 2", 1, None)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,1,2,3\nb,4,5\nc,7,8,9", "line 2"),
        ("a,1,2,3\nc,7,8,9\nb,4,5,300", "line 3"),
        ("a,1,2,3\nb,1,2,3", "two classes"),
        ("Title\n\na\nb\nc", "gap"),
    ],
)
def test_doubtful_tables_are_refused(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "t.csv")


def test_a_name_may_span_lines_and_loses_its_control_characters(tmp_path):
    (tmp_path / "t.csv").write_text('name,r,g,b\n"road\nline",1,2,3\n\x1b[32msky\x1b[0m\0,4,5,6\n')
    assert [(tag.name, tag.colour) for tag in read_table(tmp_path / "t.csv").tags] == [
        ("road line", (1, 2, 3)),
        ("sky", (4, 5, 6)),
    ]
