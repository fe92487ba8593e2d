"""The published study: its figures, and the facts about it that its result files lack.

All of it is from CREDIT: the paper, its scripts and its logs.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from segbench_lib.records import PublishedRun

CREDIT = (
    'B. M. Shah, "Benchmarking NVIDIA A100 vs Intel Gaudi for UNet Semantic Segmentation on CARLA", December 2025; '
    "code and results at github.com/BhavyaShah1234/GaudiAcceleratorBenchmarking, commit 9560ce5"
)
PARAMETERS = 31_044_756
TEST_CROPS_SHARING_FRAME = 1.0  # it splits crops, not frames; the share comes from replaying that split
CLASSES = [
    "vehicle", "water", "building", "sky", "ground", "fence", "wall", "vegetation", "static", "road", "terrain",
    "bridge", "pole", "road line", "dynamic", "pedestrian", "traffic sign", "rail track", "sidewalk", "traffic light",
]  # fmt: skip


@dataclass(frozen=True)
class Platform:
    label: str
    hardware: str
    capacity_gib: float
    precision: str
    pins_memory: bool
    timer_waits: bool
    reserves_pool: bool


# By the `device` text of its result files.
PLATFORMS = {
    "NVIDIA CUDA (A100)": Platform("A100", "NVIDIA A100-SXM4-80GB", 80, "tf32", True, True, False),
    "Intel Gaudi (Lazy Mode)": Platform("Gaudi 2 lazy", "Gaudi 2", 96, "fp32", False, False, True),
    "Intel Gaudi (Eager Mode)": Platform("Gaudi 2 eager", "Gaudi 2", 96, "fp32", False, False, True),
}
# A column a platform, in that order, under the keys of its result files.
_FIGURES: dict[str, dict[str, Sequence[float]]] = {
    "model_info": {"total_params": [PARAMETERS] * 3, "model_memory_gb": (0.118, 0.121, 0.121)},
    "timing": {
        "total_training_time_sec": (20_182, 21_867, 22_388),
        "avg_epoch_time_sec": (849, 910, 941),
        "avg_batch_time_sec": (0.602, 0.019, 0.084),
        "throughput_samples_per_sec": (53.2, 1700.4, 378.9),
    },
    "memory": {
        "peak_memory_allocated_gb": (1.57, 31.58, 19.54),
        "peak_memory_reserved_gb": (52.27, 94.62, 94.62),
        "avg_memory_allocated_gb": (1.56, 31.10, 18.00),
    },
    "test_metrics": {
        "accuracy": (0.977, 0.977, 0.977),
        "mean_iou": (0.781, 0.791, 0.730),
        "mean_precision": (0.899, 0.893, 0.797),
        "mean_recall": (0.820, 0.833, 0.770),
        "mean_f1": (0.848, 0.856, 0.782),
        "avg_batch_time": (0.191, 0.008, 0.063),
        "throughput_samples_per_sec": (167.6, 4173.1, 506.2),
    },
}
_SHARED = {
    "config": {
        "image_height": 384, "image_width": 512, "batch_size": 32, "num_epochs": 20, "learning_rate": 1e-4,
        "num_workers": 8, "num_classes": 20,
    },
    "dataset_info": {"train_samples": 10_178, "val_samples": 2_181, "test_samples": 2_181},
}  # fmt: skip


def printed_runs() -> list[PublishedRun]:
    """The three runs, at the precision of the paper's tables."""
    return [
        PublishedRun.model_validate(
            {"device": device, "pytorch_version": version, **_SHARED}
            | {group: {key: column[at] for key, column in figures.items()} for group, figures in _FIGURES.items()}
        )
        for at, (device, version) in enumerate(zip(PLATFORMS, ("2.8.0", "2.7.1", "2.7.1"), strict=True))
    ]


def unet_flops(pixels: float, classes: float, width: int = 64) -> tuple[float, float]:
    """FLOPs of one sample through the study's UNet: forward, and forward with backward."""
    first = 9 * 3 * width
    products = first + 9 * width**2 + width * classes
    # Each level down has twice the width and a quarter of the pixels, so all levels cost alike.
    products += 4 * 9 * (0.5 + 1) * width**2  # the encoder's two convolutions
    products += 4 * (2 + 9 * (2 + 1)) * width**2  # the decoder's transposed one and its two
    return 2 * products * pixels, 2 * (3 * products - first) * pixels  # the image itself needs no gradient
