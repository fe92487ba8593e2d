"""The study's own `results_*.json` files, as `segbench import` accepts them."""

from typing import Any

from segbench_lib.records.schema import Amount, Positive, Share, Stored


class PublishedConfig(Stored):
    image_height: Positive
    image_width: Positive
    batch_size: Positive
    num_epochs: Positive
    learning_rate: Positive
    num_workers: Amount
    num_classes: Positive


class PublishedModel(Stored):
    total_params: Positive
    model_memory_gb: Amount


class PublishedTiming(Stored):
    total_training_time_sec: Positive
    avg_epoch_time_sec: Positive
    avg_batch_time_sec: Positive
    min_batch_time_sec: Positive | None = None
    max_batch_time_sec: Positive | None = None
    throughput_samples_per_sec: Positive


class PublishedMemory(Stored):
    peak_memory_allocated_gb: Amount
    peak_memory_reserved_gb: Amount
    avg_memory_allocated_gb: Amount


class PublishedScores(Stored):
    accuracy: Share
    mean_precision: Share
    mean_recall: Share
    mean_f1: Share
    mean_iou: Share
    per_class_iou: list[Share] = []
    avg_batch_time: Positive
    min_batch_time: Positive | None = None
    max_batch_time: Positive | None = None
    throughput_samples_per_sec: Positive


class PublishedSizes(Stored):
    train_samples: Positive
    val_samples: Positive
    test_samples: Positive


class PublishedRun(Stored):
    """One of the study's result files."""

    device: str
    pytorch_version: str
    config: PublishedConfig
    model_info: PublishedModel
    timing: PublishedTiming
    memory: PublishedMemory
    test_metrics: PublishedScores
    history: dict[str, list[float]] = {}
    dataset_info: PublishedSizes


def is_published(content: Any) -> bool:
    """Say whether parsed JSON is one of the study's files."""
    return (
        isinstance(content, dict) and "format" not in content and bool({"test_metrics", "model_info"} & content.keys())
    )
