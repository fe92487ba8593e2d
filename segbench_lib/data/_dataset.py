"""`dataset_splits.json`: the fixed crops of each split, which every device reads."""

from pathlib import Path

import numpy as np
from PIL import Image

from segbench_lib.data._classes import IGNORE
from segbench_lib.data._store import Store
from segbench_lib.errors import InputError
from segbench_lib.records import DataInfo, Stored, read_record

SPLITS_FORMAT = 1
FILE_NAME = "dataset_splits.json"
Crop = tuple[int, int, int, int]  # frame, the crop's number in it, top row, left column


class Split(Stored):
    count: int
    crops: list[Crop]


class SplitsFile(Stored):
    format: int = SPLITS_FORMAT
    store: str  # the folder of the frames, beside this file's
    info: DataInfo
    splits: dict[str, Split]


class Dataset:
    """Prepared data: `info` describes it, and `batch` cuts crops from the memory-mapped frames."""

    def __init__(self, folder: Path):
        content = read_record(folder / FILE_NAME, SplitsFile)
        self.folder, self.info = folder, content.info
        self._store = Store(folder.parent / content.store)
        if not self._store.is_whole():
            raise InputError(f"The frames in {self._store.folder} are incomplete. Prepare the data again.")
        self._crops = {name: split.crops for name, split in content.splits.items()}

    @property
    def stored_bytes(self) -> int:
        return 4 * self._store.pixel_count

    @property
    def frame_height(self) -> int:
        """Of the tallest frame, as it is stored."""
        return max(frame.height for frame in self._store.index.frames)

    def size(self, split: str) -> int:
        return len(self._crops[split])

    def batch(self, split: str, numbers: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """uint8 images [N, H, W, 3] and labels [N, H, W]. A number below 0 is filler, with no labels."""
        height, width = self.info.crop_height, self.info.crop_width
        images = np.empty((len(numbers), height, width, 3), np.uint8)
        labels = np.empty((len(numbers), height, width), np.uint8)
        for at, number in enumerate(numbers):
            frame, _, top, left = self._crops[split][max(number, 0)]
            image, label = (plane[top : top + height, left : left + width] for plane in self._store.frame(frame))
            if label.shape != (height, width):  # a frame smaller than the crop
                images[at], labels[at] = 0, IGNORE
            images[at, : label.shape[0], : label.shape[1]] = image
            labels[at, : label.shape[0], : label.shape[1]] = label if number >= 0 else IGNORE
        return images, labels

    def class_pixels(self, split: str) -> np.ndarray:
        """Pixels of each class in a split's crops, counted on the host."""
        counts = np.zeros(256, np.int64)
        for number in range(self.size(split)):
            counts += Image.fromarray(self.batch(split, [number])[1][0]).histogram()
        return counts[: len(self.info.classes)]

    def colours(self, labels: np.ndarray) -> np.ndarray:
        """Labels in their classes' colours. Ignored pixels are white."""
        palette = np.full((256, 3), 255, np.uint8)
        palette[: len(self.info.classes)] = [info.colour for info in self.info.classes]
        return palette[labels]

    def planes(self) -> tuple[np.ndarray, np.ndarray]:
        return self._store.images, self._store.labels

    def window(self, split: str, number: int) -> tuple[slice, tuple[int, int], int, int]:
        """Where a crop lies in `planes`: its frame's span and shape, and its corner."""
        frame, _, top, left = self._crops[split][number]
        return *self._store.extent(frame), top, left

    def __reduce__(self) -> tuple[type["Dataset"], tuple[Path]]:
        return Dataset, (self.folder,)

    def __repr__(self) -> str:
        info = self.info
        sizes = ", ".join(f"{count:,} {name}" for name, count in info.samples.items())
        return (
            f"{info.name}: {info.frames:,} frames, {len(info.classes)} classes; crops {info.crop_height} high and "
            f"{info.crop_width} wide ({sizes}); fingerprint {info.fingerprint}"
        )


def open_dataset(folder: str | Path) -> Dataset:
    """The prepared data in a folder that holds a dataset_splits.json."""
    return Dataset(Path(folder))
