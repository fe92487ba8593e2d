"""From a folder, a zip or a Kaggle name to crops that every device reads alike. Never imports torch."""

from segbench_lib.data._dataset import Dataset, export_crops, open_dataset
from segbench_lib.data._layout import find_pairs
from segbench_lib.data._prepare import inspect, prepare, register
from segbench_lib.data._show import show_balance, show_leakage, show_samples
from segbench_lib.data._source import locate
from segbench_lib.data._splits import split
from segbench_lib.data._store import build_store

__all__ = [
    "Dataset",
    "build_store",
    "export_crops",
    "find_pairs",
    "inspect",
    "locate",
    "open_dataset",
    "prepare",
    "register",
    "show_balance",
    "show_leakage",
    "show_samples",
    "split",
]
