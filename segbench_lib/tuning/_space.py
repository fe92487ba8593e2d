"""The search space: its grid, and the way between settings and places in the unit cube."""

import itertools
import math
import random
from collections.abc import Mapping, Sequence

import numpy as np

from segbench_lib.params import Tune
from segbench_lib.records import Range, Setting

Space = dict[str, Range]
Settings = dict[str, Setting]
OUTSIDE = 100.0  # the place of a value that its range does not hold: near nothing else


def initial_space(tune: Tune) -> Space:
    return {name: Range(**found.model_dump(exclude={"grid_points"})) for name, found in tune.space.items()}


def grid(tune: Tune) -> list[Settings]:
    """Every point, shuffled, so that a budget which ends early still covers the space evenly."""
    axes = []
    for (name, span), dimension in zip(initial_space(tune).items(), tune.space.values(), strict=True):
        shares = np.linspace(0, 1, dimension.grid_points) if dimension.grid_points > 1 else [0.5]
        axes.append(dict.fromkeys(span.choices or [_setting(name, span, float(share)) for share in shares]))
    points: list[Settings] = [dict(zip(tune.space, values, strict=True)) for values in itertools.product(*axes)]
    random.Random(tune.seed).shuffle(points)
    return points


def draw(space: Space, seed: int) -> Settings:
    return settings_at(space, sample(space, space, 1, np.random.default_rng(seed))[0])


def sample(space: Space, within: Space, count: int, generator: np.random.Generator) -> np.ndarray:
    """Places in `space`, spread evenly over the part of it that `within` holds."""
    columns = []
    for name, span in space.items():
        part = within[name]
        if part.choices:
            columns.append(generator.choice([share_of(span, choice) for choice in part.choices], count))
        else:
            low, high = (share_of(span, end) for end in _ends(part))
            columns.append(generator.uniform(low, high, count))
    return np.column_stack(columns)


def snapped(space: Space, within: Space, places: np.ndarray) -> np.ndarray:
    """The nearest places that `within` holds."""
    columns = []
    for (name, span), shares in zip(space.items(), places.T, strict=True):
        part = within[name]
        if part.choices:
            allowed = np.array([share_of(span, choice) for choice in part.choices])
            columns.append(allowed[np.abs(shares[:, None] - allowed).argmin(1)])
        else:
            low, high = (share_of(span, end) for end in _ends(part))
            columns.append(np.clip(shares, low, high))
    return np.column_stack(columns)


def around(space: Space, places: np.ndarray) -> Space:
    """The smallest part of `space` that holds these places."""
    part = {}
    for (name, span), shares in zip(space.items(), places.T, strict=True):
        if span.choices:
            part[name] = Range(choices=[choice for choice in span.choices if share_of(span, choice) in shares])
        else:
            # Samples never fall on a range's very end, where the best may well lie.
            low = _setting(name, span, max(0.0, shares.min() - 0.05))
            high = _setting(name, span, min(1.0, shares.max() + 0.05))
            part[name] = Range(low=float(low), high=float(high), log=span.log)
    return part


def place_of(space: Space, settings: Mapping[str, Setting]) -> list[float]:
    return [share_of(span, settings[name]) for name, span in space.items()]


def settings_at(space: Space, place: np.ndarray) -> Settings:
    return {name: _setting(name, span, float(share)) for (name, span), share in zip(space.items(), place, strict=True)}


def is_unordered(span: Range) -> bool:
    return span.choices is not None and isinstance(span.choices[0], str)


def share_of(span: Range, value: Setting) -> float:
    """Where a value lies, from 0 at one end to 1 at the other."""
    if span.choices:
        return _order(span).index(value) / max(1, len(span.choices) - 1) if value in span.choices else OUTSIDE
    low, high = _ends(span)
    at = float(value)
    if not low <= at <= high:
        return OUTSIDE
    return math.log(at / low) / math.log(high / low) if span.log else (at - low) / (high - low)


def _order(span: Range) -> Sequence[Setting]:
    """Numeric choices are ranked, so that the model knows that 8 lies between 4 and 16."""
    choices = span.choices or []
    return choices if is_unordered(span) else sorted(choices)


def _ends(span: Range) -> tuple[float, float]:
    assert span.low is not None and span.high is not None
    return span.low, span.high


def _setting(name: str, span: Range, share: float) -> Setting:
    if span.choices:
        return _order(span)[round(share * (len(span.choices) - 1))]
    low, high = _ends(span)
    value = low * (high / low) ** share if span.log else low + (high - low) * share
    # Three figures are all that seed noise lets a search tell apart.
    value = min(high, max(low, value if name == "batch_size" else float(f"{value:.3g}")))
    return round(value) if name == "batch_size" else value
