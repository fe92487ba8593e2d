"""Fixing the crops, dealing them into training, validation and test, and measuring what leaks between those."""

import math
import random
import re
from collections import defaultdict
from itertools import chain
from pathlib import Path, PurePath

import numpy as np

from segbench_lib.data._dataset import FILE_NAME, Crop, Dataset, Split, SplitsFile
from segbench_lib.data._folders import built_once
from segbench_lib.data._names import natural_order
from segbench_lib.data._split_lists import SPLITS
from segbench_lib.data._store import PAGE, THUMBNAIL, Frame, Store
from segbench_lib.errors import InputError, some
from segbench_lib.files import digest, write_json
from segbench_lib.params import DataSettings, Params
from segbench_lib.records import DataInfo, Leakage

HELD_OUT = 0.15  # of the frames, for validation and again for test
NEAR_DUPLICATE_LIMIT = 0.1  # split=auto turns to sequences when more test frames than this have a twin
_VERSION = 1
# Root-mean-square difference of two 32x24 thumbnails, out of 255. In CARLA drives, consecutive frames
# differ by 1 to 15 and frames five apart by about 25.
NEAR_GREY_LEVELS = 12.0
_STUDY_CROP = re.compile(r"img_(\d+)_\d+")


def split(store: Store, params: Params) -> Dataset:
    """Write dataset_splits.json for these frames, once, and open it."""
    settings = [params.crop_height, params.crop_width, params.crops_per_frame, params.data_seed]
    key = digest(_VERSION, store.folder.name, settings, params.split, params.keep_given_splits)

    def build(folder: Path) -> None:
        write_json(folder / FILE_NAME, _splits_file(store, params).model_dump(mode="json"))

    return Dataset(built_once(store.folder.parent / key, build))


def fix_crops(sizes: list[tuple[int, int]], height: int, width: int, per_frame: int, seed: int) -> list[Crop]:
    """Corners drawn as the study drew them, so that its crops come out again."""
    draw, crops = random.Random(seed), []
    for frame, (frame_height, frame_width) in enumerate(sizes):
        has_room = frame_height > height or frame_width > width
        for number in range(per_frame if has_room else 1):
            left = draw.randint(0, max(0, frame_width - width - 1))
            top = draw.randint(0, max(0, frame_height - height - 1))
            crops.append((frame, number, top, left))
    return crops


def split_crops(crops: list[Crop], seed: int) -> dict[str, list[Crop]]:
    """The study's split: names sorted as text, then scikit-learn's train_test_split, twice."""

    def cut(items: list[Crop], share: float) -> tuple[list[Crop], list[Crop]]:
        order = np.random.RandomState(seed).permutation(len(items))
        held = math.ceil(share * len(items))
        return [items[at] for at in order[held:]], [items[at] for at in order[:held]]

    train, rest = cut(sorted(crops, key=lambda crop: f"img_{crop[0]}_{crop[1]}.png"), 0.3)
    val, test = cut(rest, 0.5)
    return {"train": train, "val": val, "test": test}


def split_frames(frames: dict[int, Frame], given: dict[int, str], in_blocks: bool, seed: int) -> dict[int, str]:
    """The split of each frame. Given ones are kept, and a missing split is cut from the rest."""
    stacks = defaultdict(list)
    for number, frame in frames.items():
        if given.get(number, "train") == "train":
            stacks[frame.name.partition(PAGE)[0]].append(number)
    # Slices of one stack are near-duplicates, so they stay together where there are stacks enough.
    pool = list(stacks.values())
    if len(pool) <= len({"test", "val"} - set(given.values())):
        pool = [[number] for stack in pool for number in stack]
    if in_blocks:
        pool.sort(key=lambda stack: natural_order(frames[stack[0]].name))
    else:
        random.Random(seed).shuffle(pool)
    dealt = dict.fromkeys(chain(*pool), "train") | given
    held = max(1, round(HELD_OUT * len(pool)))
    for name in ("test", "val"):  # in blocks, validation then stands between training and test
        if name not in given.values():
            dealt |= dict.fromkeys(chain(*pool[-held:]), name)
            del pool[-held:]
    return dealt


def _given_splits(frames: dict[int, Frame]) -> dict[int, str]:
    """None are kept unless they hold something out, and leave something to train on."""
    given = {number: frame.given_split for number, frame in frames.items() if frame.given_split}
    held_out = sum(name != "train" for name in given.values())
    return given if 0 < held_out < len(frames) else {}


def _splits_file(store: Store, params: DataSettings) -> SplitsFile:
    index, notes = store.index, list(store.index.notes)
    frames = {number: frame for number, frame in enumerate(index.frames) if frame.labelled}
    if blank := [frame.name for frame in index.frames if not frame.labelled]:
        notes.append(f"Left out {len(blank):,} frames with no labelled pixel: {some(blank, 3)}.")
    height, width = params.crop_height, params.crop_width
    if small := sum(frame.height < height or frame.width < width for frame in frames.values()):
        notes.append(f"Padded {small:,} frames smaller than the crop with ignored pixels.")
    sizes = [(frame.height, frame.width) for frame in index.frames]
    crops = [
        crop for crop in fix_crops(sizes, height, width, params.crops_per_frame, params.data_seed) if crop[0] in frames
    ]

    given = _given_splits(frames) if params.keep_given_splits else {}
    method = "frame" if params.split == "auto" or (given and params.split == "crop") else params.split

    def deal(how: str) -> dict[str, list[Crop]]:
        if how == "crop":
            dealt = split_crops(crops, params.data_seed)
        else:
            where = split_frames(frames, given, how == "sequence", params.data_seed)
            dealt = {name: [crop for crop in crops if where[crop[0]] == name] for name in SPLITS}
        if not all(dealt.values()):
            raise InputError(
                f"Too few frames to split: training, validation and test each need one, and there are only "
                f"{some(frame.name for frame in frames.values())}. Add frames"
                + (", or set keep_given_splits=false." if given else ".")
            )
        return dealt

    dealt = deal(method)
    leakage = measure_leakage(store, dealt, height, width)
    if (
        params.split == "auto"
        and leakage.test_frames_near_train > NEAR_DUPLICATE_LIMIT
        and "test" not in given.values()
    ):
        notes.append(
            f"Split by frame, {leakage.test_frames_near_train:.0%} of test frames had a near-duplicate in training."
        )
        method, dealt = "sequence", deal("sequence")
        leakage = measure_leakage(store, dealt, height, width)
    if given:
        missing = " and ".join(name for name in ("val", "test") if name not in given.values())
        cut = f"; {missing} was missing, and is cut from train by {method}" if missing else ""
        notes.append(f"Kept the given splits{cut} (setting: keep_given_splits).")
        if loose := len(frames) - len(given):
            notes.append(f"Added {loose:,} frames that lie in no given split to train.")
    else:
        notes.append(f"Split 70/15/15 by {method} (setting: split).")

    info = DataInfo(
        **index.model_dump(include={"name", "origin", "classes", "ignored_pixels", "unknown_pixels"}),
        fingerprint=digest(index.fingerprint, height, width, dealt),
        store_fingerprint=index.fingerprint,
        frames=len(frames),
        crop_height=height,
        crop_width=width,
        split="given" if given else method,
        samples={"train": len(dealt["train"]), "val": len(dealt["val"]), "test": len(dealt["test"])},
        leakage=leakage,
        notes=notes,
    )
    splits = {name: Split(count=len(found), crops=found) for name, found in dealt.items()}
    return SplitsFile(store=store.folder.name, info=info, splits=splits)


def measure_leakage(store: Store, dealt: dict[str, list[Crop]], height: int, width: int) -> Leakage:
    frames = store.index.frames
    # The study's PNG crops arrive as frames, but their names tell which frame each was cut from.
    matches = [_STUDY_CROP.fullmatch(PurePath(frame.name).stem) for frame in frames]
    ready_made = all(matches) and all(frame.given_split for frame in frames)
    origin = [int(match[1]) for match in matches if match] if ready_made else range(len(frames))
    trained = {origin[crop[0]] for crop in dealt["train"]}
    sharing = float(np.mean([origin[crop[0]] in trained for crop in dealt["test"]]))
    sizes = [(frame.height, frame.width) for frame in frames]
    train, test = (sorted({crop[0] for crop in dealt[name]}) for name in ("train", "test"))
    thumbnails = np.memmap(store.folder / "thumbnails.bin", np.uint8, "r").reshape(-1, THUMBNAIL[0] * THUMBNAIL[1])
    return Leakage(
        test_pixels_in_train=None if ready_made and sharing else shared_pixels(dealt, sizes, height, width),
        test_crops_sharing_frame=sharing,
        test_frames_near_train=float(np.mean(nearest(thumbnails, test, train) < NEAR_GREY_LEVELS)),
    )


def shared_pixels(dealt: dict[str, list[Crop]], sizes: list[tuple[int, int]], height: int, width: int) -> float:
    """The share of test pixels that lie inside a training crop of the same frame."""
    corners = defaultdict(list)
    for frame, _, top, left in dealt["train"]:
        corners[frame].append((top, left))
    seen = total = 0
    for frame, _, top, left in dealt["test"]:
        covered = np.zeros((min(height, sizes[frame][0]), min(width, sizes[frame][1])), bool)
        for other_top, other_left in corners[frame]:
            down, right = other_top - top, other_left - left
            covered[max(down, 0) : max(down + height, 0), max(right, 0) : max(right + width, 0)] = True
        seen += int(np.count_nonzero(covered)) if corners[frame] else 0
        total += covered.size
    return seen / total


def nearest(thumbnails: np.ndarray, these: list[int], those: list[int], block: int = 1024) -> np.ndarray:
    """For each of `these`, the distance in grey levels to the closest of `those`."""
    best = np.full(len(these), np.inf)
    for row in range(0, len(these), block):
        a = thumbnails[these[row : row + block]].astype(np.float32) - 128
        for column in range(0, len(those), block):
            b = thumbnails[those[column : column + block]].astype(np.float32) - 128
            squares = (a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T
            best[row : row + block] = np.minimum(best[row : row + block], squares.min(1))
    return np.sqrt(best.clip(0) / thumbnails.shape[1])
