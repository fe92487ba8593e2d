"""The data steps in one call each, for callers that do not need to see them."""

from typing import Any

from segbench_lib.data._dataset import Dataset, export_crops
from segbench_lib.data._layout import find_pairs
from segbench_lib.data._source import locate
from segbench_lib.data._splits import split
from segbench_lib.data._store import build_store, read_classes
from segbench_lib.params import Params


def prepare(params: Params) -> Dataset:
    """Locate, pair, decode and split. Work that is already done is not repeated."""
    dataset = split(build_store(find_pairs(locate(params), params), params), params)
    if params.export_crops:
        export_crops(dataset)
    return dataset


def inspect(params: Params) -> dict[str, Any]:
    """What `params.data` holds and how it will be read, counted over whole paired masks."""
    layout = find_pairs(locate(params), params)
    found = read_classes(layout, params)
    return {
        "pairs": len(layout.pairs),
        "ignored_pixels": found.ignored_pixels,
        "classes": [info.model_dump(include={"name", "value", "pixels"}) for info in found.classes],
        "encoding": found.encoding,
        "orphans": layout.orphans,
        "notes": layout.notes + found.notes,
    }
