"""The search space: its grid, and settings as points in the unit cube.

As in scikit-learn, `X` is an array with a row for each point, and `x` is one point.
"""

import itertools
import math
import random
from collections.abc import Mapping
from typing import Any

import numpy as np

from segbench_lib.params.tune import Tune
from segbench_lib.records.tuning import Range, Setting

Space = dict[str, Range]
Settings = dict[str, Setting]
OUTSIDE = 100.0  # the coordinate of a value that its range does not hold: near nothing else


def initial_space(tune: Tune) -> Space:
    """Return the ranges that the profile gives."""
    return {name: Range(**dimension.model_dump(exclude={"grid_points"})) for name, dimension in tune.space.items()}


def grid(tune: Tune) -> list[Settings]:
    """Return every point, shuffled, so that a budget which ends early still covers the space evenly."""
    axes = []
    for name, span in tune.space.items():
        count = span.grid_points
        coordinates = np.linspace(0, 1, count) if count > 1 else [0.5]
        axes.append(dict.fromkeys(span.choices or [_value_at(name, span, at) for at in coordinates]))
    points: list[Settings] = [dict(zip(tune.space, values, strict=True)) for values in itertools.product(*axes)]
    random.Random(tune.seed).shuffle(points)
    return points


def random_settings(space: Space, seed: int) -> Settings:
    """Draw one point, uniformly."""
    return decode(space, sample(space, space, 1, np.random.default_rng(seed))[0])


def sample(space: Space, within: Space, count: int, generator: np.random.Generator) -> np.ndarray:
    """Draw points of `space`, uniformly over the part of it that `within` holds."""
    columns = []
    for name, span in space.items():
        allowed = coordinates_of(span, within[name])
        if span.choices:
            columns.append(generator.choice(allowed, count))
        else:
            columns.append(generator.uniform(allowed[0], allowed[1], count))
    return np.column_stack(columns)


def snap(space: Space, within: Space, X: np.ndarray) -> np.ndarray:
    """Move each point to the nearest that `within` holds."""
    columns = []
    for name, column in zip(space, X.T, strict=True):
        allowed = coordinates_of(space[name], within[name])
        nearest = allowed[np.abs(column[:, None] - allowed).argmin(1)]
        columns.append(nearest if space[name].choices else column.clip(*allowed))
    return np.column_stack(columns)


def bounding_space(space: Space, X: np.ndarray) -> Space:
    """Return the smallest part of `space` that holds these points."""
    part = {}
    for (name, span), column in zip(space.items(), X.T, strict=True):
        if span.choices:
            part[name] = Range(choices=[choice for choice in span.choices if coordinate(span, choice) in column])
        else:
            # Samples never fall on a range's very end, where the best may well lie.
            low = _value_at(name, span, max(0, column.min() - 0.05))
            high = _value_at(name, span, min(1, column.max() + 0.05))
            part[name] = Range(low=low, high=high, log=span.log)
    return part


def encode(space: Space, settings: Mapping[str, Setting]) -> list[float]:
    """Turn settings into a point."""
    return [coordinate(span, settings[name]) for name, span in space.items()]


def decode(space: Space, x: np.ndarray) -> Settings:
    """Turn a point into settings."""
    return {name: _value_at(name, space[name], at) for name, at in zip(space, x, strict=True)}


def is_categorical(span: Range) -> bool:
    """Say whether the choices are names, which have no order."""
    return span.choices is not None and isinstance(span.choices[0], str)


def coordinate(span: Any, value: Setting) -> float:
    """Return where a value lies in its range, from 0 at one end to 1 at the other."""
    if span.choices:
        return _ordered(span).index(value) / max(1, len(span.choices) - 1) if value in span.choices else OUTSIDE
    if not span.low <= value <= span.high:
        return OUTSIDE
    if span.log:
        return math.log(value / span.low) / math.log(span.high / span.low)
    return (value - span.low) / (span.high - span.low)


def coordinates_of(span: Range, part: Any) -> np.ndarray:
    """Return the coordinates of the choices, or else of the two ends, of a part of a range."""
    return np.array([coordinate(span, value) for value in part.choices or (part.low, part.high)])


def _ordered(span: Any) -> list[Setting]:
    """Return the choices. Numbers are sorted, so that the model knows that 8 lies between 4 and 16."""
    return span.choices if is_categorical(span) else sorted(span.choices)


def _value_at(name: str, span: Any, at: float) -> Any:
    """Return the value at a coordinate of its range."""
    if span.choices:
        return _ordered(span)[round(at * (len(span.choices) - 1))]
    value = span.low * (span.high / span.low) ** at if span.log else span.low + (span.high - span.low) * at
    if name != "batch_size":
        value = float(f"{value:.3g}")  # three figures are all that seed noise lets a search tell apart
    value = min(span.high, max(span.low, value))
    return round(value) if name == "batch_size" else value
