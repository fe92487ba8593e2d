"""Pictures and tables of prepared data, for the notebooks."""

from typing import TYPE_CHECKING

import numpy as np

from segbench_lib.data.dataset import Dataset

if TYPE_CHECKING:  # pandas and matplotlib are slow to import, and the command line needs neither
    import pandas as pd


def show_samples(dataset: Dataset, split: str = "train", count: int = 5) -> None:
    """Draw evenly spaced crops above their labels."""
    import matplotlib.pyplot as plt

    numbers = np.unique(np.linspace(0, dataset.size(split) - 1, count).astype(int)).tolist()
    images, labels = dataset.batch(split, numbers)
    _, axes = plt.subplots(2, len(numbers), figsize=(2.2 * len(numbers), 3.6), squeeze=False, layout="constrained")
    for axis, picture in zip(axes.flat, [*images, *dataset.colours(labels)], strict=True):
        axis.imshow(picture, interpolation="nearest")
        axis.set_axis_off()
    plt.show()


def show_balance(dataset: Dataset) -> None:
    """Draw each class's share of the labelled pixels."""
    import matplotlib.pyplot as plt

    classes = sorted(dataset.info.classes, key=lambda info: info.pixels)
    total = sum(info.pixels for info in classes)
    _, axis = plt.subplots(figsize=(7, 1 + 0.22 * len(classes)), layout="constrained")
    shares = [100 * info.pixels / total for info in classes]
    axis.barh(range(len(classes)), shares, color=[np.divide(info.colour, 255) for info in classes], log=True)
    names = [info.name if info.pixels else f"{info.name} (absent)" for info in classes]
    axis.set_yticks(range(len(classes)), names, parse_math=False)
    axis.set_xlabel("Share of labelled pixels (%, log scale)")
    plt.show()


def show_leakage(dataset: Dataset) -> "pd.DataFrame":
    """Tabulate how much of the test split the training split shows."""
    import pandas as pd

    leakage = dataset.info.leakage
    shares = {
        "Test pixels that are also in a training crop": leakage.test_pixels_in_train,
        "Test crops cut from a training frame": leakage.test_crops_sharing_frame,
        "Test frames with a near-duplicate in training": leakage.test_frames_near_train,
    }
    cells = {title: "unknown" if share is None else f"{share:.1%}" for title, share in shares.items()}
    return pd.DataFrame({"Share": cells})
