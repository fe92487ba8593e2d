"""Whether a profile's search space can be trained, asked before any trial runs."""

import math

from pydantic import ValidationError

from segbench_lib._errors import InputError
from segbench_lib.params._load import explain
from segbench_lib.params._schema import Params

MAX_GRID_POINTS = 100_000


def check_tuning(params: Params) -> None:
    for name, dimension in params.tune.space.items():
        for value in dimension.choices or (dimension.low, dimension.high):
            try:
                params.changed(**{name: value}, cards=[1])
            except ValidationError as error:
                raise InputError(explain(error, f"tune.space.{name}")) from None
    points = math.prod(len(found.choices or ()) or found.grid_points for found in params.tune.space.values())
    if "grid" in params.tune.strategies and points > MAX_GRID_POINTS:
        raise InputError(f"The grid has {points:,} points, past the limit of {MAX_GRID_POINTS:,}. Lower grid_points.")
