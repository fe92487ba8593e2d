"""Crops as PNG files, the form in which the study kept them."""

from collections import Counter
from pathlib import Path

import numpy as np
from PIL import Image

from segbench_lib.data._classes import IGNORE
from segbench_lib.data._dataset import FILE_NAME, Dataset
from segbench_lib.data._folders import built_once
from segbench_lib.data._masks import read_mask
from segbench_lib.data._pictures import in_threads, read_image
from segbench_lib.errors import InputError
from segbench_lib.files import write_json


def export_crops(dataset: Dataset) -> Path:
    """Write the crops as PNG files, named and listed as the study's were. Returns their folder."""
    info = dataset.info
    name = f"cropped_{info.crop_height}x{info.crop_width}"
    colours = Counter(found.colour for found in info.classes)
    if len(colours) < len(info.classes):
        raise InputError(
            "Two classes share a colour, so colour masks would merge them. Give each its own in the table."
        )
    unused = next(colour for level in range(256) if (colour := (level,) * 3) not in colours)

    def build(folder: Path) -> None:
        def write(item: tuple[str, int]) -> None:
            images, labels = dataset.batch(item[0], [item[1]])
            mask = np.where(labels[0, ..., None] == IGNORE, np.array(unused, np.uint8), dataset.colours(labels[0]))
            for pixels, file in zip((images[0], mask), _crop_files(dataset, *item), strict=True):
                Image.fromarray(pixels).save(folder / file, compress_level=3)

        for inner in ("images", "masks"):
            (folder / inner).mkdir()
        list(in_threads(write, [(split, at) for split in info.samples for at in range(dataset.size(split))]))
        splits = {}
        for split, count in info.samples.items():
            files = [_crop_files(dataset, split, at) for at in range(count)]
            images, masks = ([f"{name}/{pair[side]}" for pair in files] for side in (0, 1))
            splits[split] = {"images": images, "masks": masks, "count": count}
        config = {"image_height": info.crop_height, "image_width": info.crop_width, "num_classes": len(colours)}
        listing = {"config": config, "classes": list(colours), "splits": splits}
        write_json(folder / FILE_NAME, listing | {"total_samples": sum(info.samples.values())})

    return built_once(dataset.folder / name, build)


def _crop_files(dataset: Dataset, split: str, number: int) -> tuple[str, str]:
    frame, crop, _, _ = dataset._crops[split][number]
    return f"images/img_{frame}_{crop}.png", f"masks/mask_{frame}_{crop}.png"


class PngCrops:
    """Decodes the files for every batch, as the study did. A sweep times this against the store."""

    def __init__(self, dataset: Dataset):
        self._dataset, self._folder = dataset, export_crops(dataset)
        self._labels = {info.colour: label for label, info in enumerate(dataset.info.classes)}

    def batch(self, split: str, numbers: list[int]) -> tuple[np.ndarray, np.ndarray]:
        images, labels = [], []
        for number in numbers:
            image, mask_file = _crop_files(self._dataset, split, number)
            mask = read_mask(self._folder / mask_file)
            table = np.array([self._labels.get(value.colour or (0, 0, 0), IGNORE) for value in mask.values], np.uint8)
            images.append(np.asarray(read_image(self._folder / image)))
            labels.append(table[mask.positions])
        return np.stack(images), np.stack(labels)
