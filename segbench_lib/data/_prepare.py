"""The data steps in one call each, for callers that do not need to see them."""

from typing import Any

from segbench_lib.data._dataset import Dataset
from segbench_lib.data._layout import find_pairs
from segbench_lib.data._png_crops import export_crops
from segbench_lib.data._source import locate
from segbench_lib.data._splits import split
from segbench_lib.data._store import READER_VERSION, build_store, read_classes
from segbench_lib.errors import InputError
from segbench_lib.files import read_json, write_json
from segbench_lib.params import DataSettings, Params

POINTER = "dataset.json"


def prepare(params: Params) -> Dataset:
    """Locate, pair, decode and split. Work that is already done is not repeated."""
    dataset = split(build_store(find_pairs(locate(params), params), params), params)
    if params.export_crops:
        export_crops(dataset)
    return dataset


def register(dataset: Dataset, params: Params) -> None:
    """Note in the results folder which prepared data its runs use."""
    pointer = {"format": 1, "id": dataset.folder.name, "reader": READER_VERSION, "settings": params.pick(DataSettings)}
    write_json(params.results_folder / POINTER, pointer)


def registered(params: Params) -> Dataset | None:
    """The data last registered for these results, if it was prepared with these settings and is still there."""
    try:
        pointer = read_json(params.results_folder / POINTER)
        same = pointer["settings"] == params.pick(DataSettings) and pointer.get("reader") == READER_VERSION
        return Dataset(params.workdir / "data" / pointer["id"]) if same else None
    except InputError:
        return None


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
