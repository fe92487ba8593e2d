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
    """Return the batch sizes that a sweep tries on this kind of device."""
    largest = params.sweep.max_batch_size or _LARGEST_BATCH[device_kind]
    powers_of_two = {2**power for power in range(largest.bit_length())}
    return sorted(params.sweep.batch_sizes or powers_of_two | {params.batch_size})


def swept_crops(params: Params) -> list[tuple[int, ...]]:
    """Return the heights and widths that a sweep tries, the smallest first."""
    given = {tuple(map(int, text.split("x"))) for text in params.sweep.resolutions or ()}
    scaled = {(_side(params.crop_height * scale), _side(params.crop_width * scale)) for scale in _SCALES}
    return sorted(given or scaled, key=math.prod)


def _side(pixels: float) -> int:
    """Round to a side that the networks can halve four times."""
    return max(32, round(pixels / 16) * 16)


def trial_epochs(params: Params) -> int:
    """Return the most epochs of a trial. The defaults reach the target near their last, so trials get a third more."""
    return params.tune.max_epochs or math.ceil(params.epochs * 4 / 3)


def grid_points(params: Params) -> int:
    """Count the points of a grid search."""
    return math.prod(len(span.choices or ()) or span.grid_points for span in params.tune.space.values())


def check_tuning(params: Params) -> None:
    """Refuse a search space that cannot be trained, before any trial runs."""
    for name, dimension in params.tune.space.items():
        for value in dimension.choices or (dimension.low, dimension.high):
            try:
                params.changed(**{name: value}, cards=[1])
            except ValidationError as error:
                raise InputError(explain(error, f"tune.space.{name}")) from None
    points = grid_points(params)
    if "grid" in params.tune.strategies and points > MAX_GRID_POINTS:
        raise InputError(f"The grid has {points:,} points, past the limit of {MAX_GRID_POINTS:,}. Lower grid_points.")
