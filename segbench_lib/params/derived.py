"""What follows from the settings of a sweep and of a search. The work and its forecast both go by it."""

import math

from pydantic import ValidationError

from segbench_lib.errors import InputError
from segbench_lib.params.profiles import explain
from segbench_lib.params.schema import Params

MAX_GRID_POINTS = 100_000
_LARGEST_BATCH = {"cpu": 64, "accelerator": 512}
_SCALES = (0.5, 1, 1.5, 2)


def swept_batch_sizes(params: Params, device_kind: str) -> list[int]:
    largest = params.sweep.max_batch_size or _LARGEST_BATCH[device_kind]
    return sorted(params.sweep.batch_sizes or {2**power for power in range(largest.bit_length())} | {params.batch_size})


def swept_crops(params: Params) -> list[tuple[int, ...]]:
    """Heights and widths, the smallest first."""
    given = {tuple(map(int, text.split("x"))) for text in params.sweep.resolutions or ()}
    sides = (params.crop_height, params.crop_width)
    scaled = {tuple(max(32, round(side * scale / 16) * 16) for side in sides) for scale in _SCALES}
    return sorted(given or scaled, key=math.prod)


def trial_epochs(params: Params) -> int:
    """The default settings reach the target near their last epoch, so trials get a third more."""
    return params.tune.max_epochs or math.ceil(params.epochs * 4 / 3)


def grid_points(params: Params) -> int:
    return math.prod(len(span.choices or ()) or span.grid_points for span in params.tune.space.values())


def check_tuning(params: Params) -> None:
    """Whether the search space can be trained, asked before any trial runs."""
    for name, dimension in params.tune.space.items():
        for value in dimension.choices or (dimension.low, dimension.high):
            try:
                params.changed(**{name: value}, cards=[1])
            except ValidationError as error:
                raise InputError(explain(error, f"tune.space.{name}")) from None
    if "grid" in params.tune.strategies and (points := grid_points(params)) > MAX_GRID_POINTS:
        raise InputError(f"The grid has {points:,} points, past the limit of {MAX_GRID_POINTS:,}. Lower grid_points.")
