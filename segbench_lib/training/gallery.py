"""The best, a middling and the worst test prediction, small enough to keep in a record."""

import base64
import io

import numpy as np
from PIL import Image

from segbench_lib.data import IGNORE, Dataset
from segbench_lib.records import Prediction
from segbench_lib.training.distributed import FILLER
from segbench_lib.training.loop import Loop

PANEL_WIDTH = 192


def gallery(loop: Loop, dataset: Dataset) -> list[Prediction]:
    height, width = dataset.info.crop_height, dataset.info.crop_width
    size = (min(width, PANEL_WIDTH), max(1, height * min(width, PANEL_WIDTH) // width))

    def small(labels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(labels).resize(size, Image.Resampling.NEAREST))

    scored = [
        ((predicted == labels).sum().item() / labelled, number, small(predicted.byte().numpy()))
        for number, labels, predicted in loop.predictions("test")
        if number != FILLER and (labelled := (labels != IGNORE).sum().item())
    ]
    scored = sorted((found for part in loop.engine.group.gather(scored) for found in part), key=lambda found: found[:2])
    shown = []
    for at, label in {len(scored) // 2: "median", 0: "worst", len(scored) - 1: "best"}.items():
        accuracy, number, predicted = scored[at]
        images, labels = dataset.batch("test", [number])
        crop = np.asarray(Image.fromarray(images[0]).resize(size, Image.Resampling.BOX))
        file = io.BytesIO()
        Image.fromarray(np.hstack([crop, dataset.colours(small(labels[0])), dataset.colours(predicted)])).save(
            file, "PNG"
        )
        shown.append(
            Prediction(label=label, pixel_accuracy=accuracy, panels_png=base64.b64encode(file.getvalue()).decode())
        )
    return sorted(shown, key=lambda prediction: -prediction.pixel_accuracy)
