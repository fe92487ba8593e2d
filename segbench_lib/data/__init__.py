"""From a folder, a zip or a Kaggle name to crops that every device reads alike. Never imports torch.

`_prepare` runs four steps. Each has a module, which leans on those named after it:

    locate       _source   _kaggle, _scenes, _folders
    find_pairs   _layout   _pairing, _rivals, _names, _outlines, _split_lists
    build_store  _store    _frames, _pictures, _depth, _labels, _masks; and _classes, _survey, _tables, _palettes
    split        _splits   _dataset, which _show draws and _png_crops exports
"""

from segbench_lib.data._classes import IGNORE
from segbench_lib.data._dataset import FILE_NAME, Dataset, open_dataset
from segbench_lib.data._depth import Window
from segbench_lib.data._layout import find_pairs
from segbench_lib.data._pictures import BadFile, read_header, read_image
from segbench_lib.data._png_crops import PngCrops, export_crops
from segbench_lib.data._prepare import POINTER, inspect, prepare, register, registered
from segbench_lib.data._scenes import draw_scene
from segbench_lib.data._show import show_balance, show_leakage, show_samples
from segbench_lib.data._source import check_exists, locate
from segbench_lib.data._splits import HELD_OUT, split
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
