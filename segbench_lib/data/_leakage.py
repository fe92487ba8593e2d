"""How much of the test split the training split has already shown."""

import re
from collections import defaultdict
from pathlib import PurePath

import numpy as np

from segbench_lib.data._store import THUMBNAIL, Store
from segbench_lib.records import Leakage

Crop = tuple[int, int, int, int]  # frame, the crop's number in it, top row, left column
# Root-mean-square difference of two 32x24 thumbnails, out of 255. In CARLA drives, consecutive frames
# differ by 1 to 15 and frames five apart by about 25.
NEAR_GREY_LEVELS = 12.0
_STUDY_CROP = re.compile(r"img_(\d+)_\d+")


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
