"""Scores, all from one exact confusion matrix."""

import numpy as np
import torch
from torch import Tensor

from segbench_lib.devices.base import Device
from segbench_lib.records.schema import Means, Scores, TestScores
from segbench_lib.training.distributed import ProcessGroup


class Metrics:
    """Sums loss and confusion on the device, so that the host waits only when it asks for the total."""

    def __init__(self, device: Device, classes: int):
        self.class_weights = np.ones(classes)
        self._limit = device.count_limit
        self._device_loss = torch.zeros(()).to(device.torch_device)
        self._device_counts = torch.zeros(classes, classes, dtype=torch.int64).to(device.torch_device)
        self._loss = 0.0
        self._counts = np.zeros((classes, classes), np.int64)
        self._pending_pixels = 0

    def add(self, loss_sum: Tensor, confusion: Tensor, pixels: int) -> None:
        """Add a batch, without waiting for the device unless its integers would overflow."""
        if self._pending_pixels + pixels > self._limit:
            self._drain()
        self._pending_pixels += pixels
        self._device_loss += loss_sum.detach()  # a replayed training graph gives every output a gradient
        self._device_counts += confusion

    def total(self, group: ProcessGroup) -> tuple[float, np.ndarray]:
        """Return the mean loss of a labelled pixel and the confusion matrix, over all cards, and start anew."""
        self._drain()
        losses, matrices = zip(*group.gather((self._loss, self._counts)), strict=True)
        self._loss = 0.0
        self._counts = np.zeros_like(self._counts)
        confusion = np.sum(matrices, axis=0)
        weighted_pixels = float(confusion.sum(1) @ self.class_weights)
        return sum(losses) / (weighted_pixels or 1), confusion

    def _drain(self) -> None:
        """Move the device's sums to the host."""
        self._loss += self._device_loss.item()
        self._counts += self._device_counts.cpu().numpy()
        self._device_loss.zero_()
        self._device_counts.zero_()
        self._pending_pixels = 0


def per_class(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """Return each class's scores. NaN marks a class that is absent from both truth and prediction."""
    hits = np.diag(confusion)
    truth = confusion.sum(1)
    predicted = confusion.sum(0)
    ratios = {
        "mean_iou": (hits, truth + predicted - hits),
        "precision": (hits, predicted),
        "recall": (hits, truth),
        "f1": (2 * hits, truth + predicted),
    }
    present = truth + predicted > 0
    return {name: np.where(present, top / np.maximum(bottom, 1), np.nan) for name, (top, bottom) in ratios.items()}


def scores(loss: float, confusion: np.ndarray) -> Scores:
    """Average the scores over the classes that are present."""
    means = {name: float(np.nanmean(values)) for name, values in per_class(confusion).items()}
    return Scores(loss=loss, pixel_accuracy=float(np.trace(confusion) / confusion.sum()), **means)


def all_class_means(confusion: np.ndarray) -> Means:
    """Average the scores as the study does: an absent class counts as 0."""
    return Means(**{name: float(np.nan_to_num(values).mean()) for name, values in per_class(confusion).items()})


def final_scores(loss: float, confusion: np.ndarray, pixels: int, best_epoch: int) -> TestScores:
    """Return all that a record keeps of the test."""
    return TestScores(
        **scores(loss, confusion).model_dump(),
        all_classes=all_class_means(confusion),
        per_class_iou=[None if np.isnan(iou) else iou for iou in per_class(confusion)["mean_iou"]],
        confusion=confusion.tolist(),
        ignored_pixels=pixels - int(confusion.sum()),
        best_epoch=best_epoch,
    )
