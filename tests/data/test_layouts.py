import json
import unicodedata
import zipfile

import numpy as np
import pytest
from helpers import inspect, photo, pixel_counts, read, save, settings_for, stripes, write_pairs
from PIL import Image

from segbench_lib import InputError, data

SOUND_SETS = [
    "carla13-ids-drive", "carla23-colour-town07", "carla13-colour", "carla29-ids", "carla29-colour", "camvid-index",
    "camvid-colour", "voc-palette", "voc-palette-video",
]  # fmt: skip


def layout_of(root, **overrides):
    settings = settings_for(root, **overrides)
    return data.find_pairs(data.locate(settings), settings)


def assert_paired(root, count, **overrides):
    """Each image says which mask is its own, so a wrong pair cannot pass."""
    layout = layout_of(root, **overrides)
    assert len(layout.pairs) == count
    for pair in layout.pairs:
        number = int(np.asarray(Image.open(layout.source.folder / pair.image))[0, 0, 0])
        assert np.array_equal(Image.open(layout.source.folder / pair.mask), stripes(number)), pair
    return layout


@pytest.mark.parametrize("name", SOUND_SETS)
def test_real_sets_give_their_exact_pixel_counts(shared, name, tmp_path):
    folder = shared / "data" / name
    expected, found = read(folder / "expected.json"), inspect(folder, workdir=tmp_path)
    counts = {str(value): count for value, count in pixel_counts(found).items()}
    assert found["pairs"] == expected["pairs"]
    assert found["ignored_pixels"] == expected["pixel_counts"].pop("255", 0)
    assert counts == expected["pixel_counts"]
    assert {(pair.image, pair.mask) for pair in layout_of(folder).pairs} == {
        (f["image"], f["mask"]) for f in expected["files"]
    }


def test_the_real_mismatched_set_is_refused(shared):
    with pytest.raises(InputError, match="17700_rgb.jpg is 512x512 but 17700_semseg.jpg is 800x600"):
        inspect(shared / "data" / "carla23-mismatched")


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("_out/{n:06d}.png", "_out_seg_city/{n:06d}.png"),
        ("a/{n}.png", "b/{n}.png"),
        ("zzz/{n}.png", "aaa/{n}.png"),
        ("{n}.png", "{n}_mask.png"),
        ("{n}_p.png", "{n}_q.png"),
        ("img{n}.png", "gt{n:03d}.png"),
        ("x/frame_{n}.jpg", "y/FRAME_{n}.PNG"),
        ("masks/image_{n}.png".replace("masks", "pictures"), "masks/image_{n}.png"),
        ("sample{n}/image.png", "sample{n}/mask.png"),
        ("seg_data/one/{n}.png", "seg_data/two/{n}.png"),
        ("images/{n}.png", "images/labels/{n}.png"),
        ("imagesTr/case_{n}_0000.png", "labelsTr/case_{n}.png"),
        ("fotos/straße é {n}.png", unicodedata.normalize("NFD", "vérité/straße é {n}.png")),
    ],
)
def test_layouts_are_found_without_hints(root, image, mask):
    write_pairs(root, image, mask)
    (root / ".DS_Store").write_bytes(b"\0")
    save(root / "__MACOSX" / "images" / "._0.png", photo(9))
    assert not assert_paired(root, 6).orphans


def test_episodes_with_the_same_file_names_stay_apart(root):
    for number in range(12):
        folder = root / f"Town0{number // 6}" / f"{number // 2 % 3}"
        save(folder / "rgb" / f"{number % 2}.png", photo(number))
        save(folder / "depth" / f"{number % 2}.png", photo(number + 50))
        save(folder / "semseg" / f"{number % 2}.png", stripes(number))
    assert_paired(root, 12)


def test_a_missing_file_shifts_nothing_and_is_reported(root):
    write_pairs(root)
    (root / "masks" / "1.png").unlink()
    (root / "images" / "4.png").unlink()
    assert assert_paired(root, 4).orphans == ["images/1.png", "masks/4.png"]


def test_two_orphaned_folders_do_not_become_a_pair(root):
    write_pairs(root, "noon/rgb/{n}.png", "noon/seg/{n}.png")
    write_pairs(root, "sunny/rgb/{n}.png", "rainy/seg/{n}.png")
    assert len(assert_paired(root, 6).orphans) == 12


def test_a_frame_without_its_mask_does_not_take_an_instance_mask(root):
    write_pairs(root, "JPEGImages/{n}.png", "SegmentationClass/{n}.png")
    write_pairs(root, "JPEGImages/{n}.png", "SegmentationObject/{n}.png", make_mask=lambda n: stripes(n, (0, 7, 8)))
    (root / "SegmentationClass" / "2.png").unlink()
    assert "JPEGImages/2.png" in assert_paired(root, 5).orphans


def test_two_equal_candidates_are_refused_until_one_is_named(root):
    write_pairs(root, mask="first/{n}.png")
    write_pairs(root, mask="second/{n}.png", make_mask=lambda n: stripes(n, (0, 5, 6)))
    with pytest.raises(InputError, match="--set masks="):
        layout_of(root)
    assert_paired(root, 6, masks="first")


def test_cityscapes(root):
    for number, split in enumerate(["train"] * 6 + ["val"] * 2 + ["test"] * 2):
        stem = f"{split}/city{split}/city{split}_0000{number:02d}_000019"
        ids = stripes(number, (1, 3, 3) if split == "test" else (7, 23, 1))  # its test masks hold no real labels
        save(root / "leftImg8bit" / f"{stem}_leftImg8bit.png", photo(number))
        save(root / "gtFine" / f"{stem}_gtFine_labelIds.png", ids)
        save(root / "gtFine" / f"{stem}_gtFine_instanceIds.png", ids.astype(np.uint16) * 1000)
        save(root / "gtFine" / f"{stem}_gtFine_color.png", stripes(number, ((128, 64, 128), (70, 130, 180), (0, 0, 0))))
    info = data.prepare(settings_for(root)).info
    assert {found.name: found.value for found in info.classes if found.pixels} == {"road": 7, "sky": 23}
    assert info.samples == {"train": 15, "val": 6, "test": 3}
    assert any("test was missing" in note for note in info.notes)


@pytest.mark.parametrize(
    ("image", "mask"), [("{s}/{{n}}.png", "{s}annot/{{n}}.png"), ("images/{s}/{{n}}.png", "{s}/labels/{{n}}.png")]
)
def test_given_splits_are_kept(root, image, mask):
    for split, numbers in {"train": range(4), "validation": [4, 5], "test": [6]}.items():
        write_pairs(root, image.format(s=split), mask.format(s=split), numbers)
    assert [pair.given_split for pair in assert_paired(root, 7).pairs] == ["test"] + ["train"] * 4 + ["val"] * 2
    assert data.prepare(settings_for(root, crops_per_frame=1)).info.samples == {"train": 4, "val": 2, "test": 1}


def test_voc_lists_give_the_splits(root):
    write_pairs(root, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png")
    (root / "ImageSets" / "Segmentation").mkdir(parents=True)
    for name, text in {"train": "0\r\n1\r\n2\r\n3\r\n", "val": "4\n5\n", "trainval": "0\n4\n"}.items():
        (root / "ImageSets" / "Segmentation" / f"{name}.txt").write_text(text)
    assert [pair.given_split for pair in layout_of(root).pairs] == ["train"] * 4 + ["val"] * 2


@pytest.mark.parametrize(
    "line", ["{}.jpg", '"{}",', "JPEGImages\\{}.jpg", "/JPEGImages/{0}.jpg /SegmentationClass/{0}.png"]
)
def test_voc_lists_may_hold_paths_and_what_they_leave_in_doubt_is_noted(root, line):
    write_pairs(root, "JPEGImages/{n}.jpg", "SegmentationClass/{n}.png", range(3))
    (root / "ImageSets" / "Segmentation").mkdir(parents=True)
    for name, numbers in {"train": (0, 1, 7), "val": (1, 2)}.items():
        (root / "ImageSets" / "Segmentation" / f"{name}.txt").write_text("\n".join(map(line.format, numbers)))
    layout = layout_of(root)
    assert [pair.given_split for pair in layout.pairs] == ["train", "val", "val"]
    assert f"no paired image: {line.format(7)}." in repr(layout) and "kept in one: 1 in val" in repr(layout)


def test_a_list_that_is_not_the_studys_is_passed_over_with_a_note(root):
    (write_pairs(root) / "dataset_splits.json").write_text(json.dumps({"splits": {"val": {"images": 3}}}))
    assert "differs from the study's lists at splits.val.images" in repr(assert_paired(root, 6))


def test_exported_crops_read_back_with_their_splits_and_their_leak(tmp_path):
    from segbench_lib import params

    first = data.prepare(params.load("smoke", {"split": "crop", "export_crops": True}, tmp_path))
    folder = first.folder / "cropped_32x48"
    assert (folder / "images" / "img_19_2.png").exists() and read(folder / "dataset_splits.json")["total_samples"] == 60
    again = data.prepare(params.load("smoke", {"data": str(folder)}, tmp_path))
    assert again.info.samples == first.info.samples
    assert np.array_equal(again.class_pixels("test"), first.class_pixels("test"))
    assert again.info.leakage.test_crops_sharing_frame == first.info.leakage.test_crops_sharing_frame > 0.5
    listing = read(folder / "dataset_splits.json")
    listing["splits"]["test"]["masks"][0] = "masks/absent.png"
    (folder / "dataset_splits.json").write_text(json.dumps(listing))
    with pytest.raises(InputError, match="absent.png"):
        data.prepare(params.load("smoke", {"data": str(folder)}, tmp_path))


def zip_of(root, path, **more):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as zipped:
        for file in root.rglob("*.png"):
            zipped.write(file, f"outer/{file.relative_to(root)}")
        for name, content in more.items():
            zipped.writestr(name, content)
    return path


def test_a_zip_reads_like_its_folder(root, tmp_path):
    assert_paired(zip_of(write_pairs(root), tmp_path / "set.zip"), 6)


@pytest.mark.parametrize("member", ["../escaped.txt", "a/../../escaped.txt", "..\\escaped.txt"])
def test_a_zip_cannot_write_outside_its_folder(root, tmp_path, member):
    with pytest.raises(InputError, match="leads out of its folder"):
        layout_of(zip_of(write_pairs(root), tmp_path / "set.zip", **{member: "x"}))
    assert not list(tmp_path.rglob("escaped.txt"))


def test_zips_that_are_cut_short_or_too_large_are_refused(root, tmp_path, monkeypatch):
    path = zip_of(write_pairs(root), tmp_path / "set.zip")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="The limits are"):
        patch.setattr("segbench_lib.data.folders.MAX_UNPACKED_BYTES", 1000)
        layout_of(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="set.zip is truncated"):
        layout_of(path)


def test_folders_without_pairs_say_what_to_set(root):
    root.mkdir()
    with pytest.raises(InputError, match="holds no pictures"):
        layout_of(root)
    save(root / "images" / "1.png", photo(1))
    with pytest.raises(InputError, match="--set images=FOLDER"):
        layout_of(root)


def write_renumbered(root):
    for number in range(6):
        save(root / "rgb" / f"{8 + number}.png", photo(number))
        save(root / "seg" / f"{197 + 2 * number}.png", stripes(number))
    return root


def test_frames_numbered_differently_pair_by_position_only_on_request(root):
    with pytest.raises(InputError, match="pair_by=position"):
        inspect(write_renumbered(root))
    settings = settings_for(root, pair_by="position")
    layout = data.find_pairs(data.locate(settings), settings)
    assert {pair.image: pair.mask for pair in layout.pairs} == {
        f"rgb/{8 + number}.png": f"seg/{197 + 2 * number}.png" for number in range(6)
    }
    assert any(note.startswith("Caution") for note in data.build_store(layout, settings).index.notes)


def test_a_missing_file_is_not_allowed_to_shift_pairs_by_position(root):
    (write_renumbered(root) / "seg" / "199.png").unlink()
    with pytest.raises(InputError, match="6 in rgb\n.*5 in seg"):
        inspect(root, pair_by="position")
