"""Crops as PNG files, the form in which the study kept them."""

from pathlib import Path

import numpy as np
from PIL import Image

from segbench_lib.data.classes import IGNORE
from segbench_lib.data.dataset import FILE_NAME, Dataset
from segbench_lib.data.folders import build_once
from segbench_lib.data.formats.mask_files import read_mask
from segbench_lib.data.pictures import in_threads
from segbench_lib.data.read import read_image
from segbench_lib.errors import InputError
from segbench_lib.files import write_json


def export_crops(dataset: Dataset) -> Path:
    """Write the crops as PNG files, named and listed as the study's were, and return their folder."""
    info = dataset.info
    name = f"cropped_{info.crop_height}x{info.crop_width}"
    return build_once(dataset.folder / name, lambda partial: _write_crops(partial, name, dataset))


def _write_crops(folder: Path, folder_name: str, dataset: Dataset) -> None:
    """Write the images, the masks in colour, and the study's list of them."""
    info = dataset.info
    colours = [kind.colour for kind in info.classes]
    if len(set(colours)) < len(colours):
        raise InputError(
            "Two classes share a colour, so colour masks would merge them. Give each its own in the table."
        )
    ignored_grey = next(level for level in range(256) if (level,) * 3 not in colours)

    def write(crop: tuple[str, int]) -> tuple[str, str]:
        """Write one crop, and return its two paths as the list gives them."""
        split, number = crop
        images, labels = dataset.batch(split, [number])
        mask = dataset.colours(labels[0])
        mask[labels[0] == IGNORE] = ignored_grey
        image_file, mask_file = _crop_files(dataset, split, number)
        Image.fromarray(images[0]).save(folder / image_file, compress_level=3)
        Image.fromarray(mask).save(folder / mask_file, compress_level=3)
        return f"{folder_name}/{image_file}", f"{folder_name}/{mask_file}"

    (folder / "images").mkdir()
    (folder / "masks").mkdir()
    splits = {}
    for split, count in info.samples.items():
        written = in_threads(write, [(split, number) for number in range(count)])
        image_paths, mask_paths = zip(*written, strict=True)
        splits[split] = {"images": image_paths, "masks": mask_paths, "count": count}
    config = {"image_height": info.crop_height, "image_width": info.crop_width, "num_classes": len(colours)}
    total = sum(info.samples.values())
    write_json(folder / FILE_NAME, {"config": config, "classes": colours, "splits": splits, "total_samples": total})


def _crop_files(dataset: Dataset, split: str, number: int) -> tuple[str, str]:
    """Name a crop's image and mask."""
    frame, crop, _, _ = dataset._crops[split][number]
    return f"images/img_{frame}_{crop}.png", f"masks/mask_{frame}_{crop}.png"


class PngCrops:
    """Serves batches by decoding the files each time, as the study did. A sweep times this against the store."""

    def __init__(self, dataset: Dataset):
        self._dataset = dataset
        self._folder = export_crops(dataset)
        self._class_ids = {info.colour: class_id for class_id, info in enumerate(dataset.info.classes)}

    def batch(self, split: str, numbers: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the same as `Dataset.batch`."""
        images = []
        labels = []
        for number in numbers:
            image_file, mask_file = _crop_files(self._dataset, split, number)
            mask = read_mask(self._folder / mask_file)
            class_ids = [self._class_ids.get(value.colour or (0, 0, 0), IGNORE) for value in mask.values]
            images.append(np.asarray(read_image(self._folder / image_file)))
            labels.append(np.array(class_ids, np.uint8)[mask.indices])
        return np.stack(images), np.stack(labels)
