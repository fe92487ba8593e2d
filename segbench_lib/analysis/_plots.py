"""The figures of training runs. Each takes tables and gives panels."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from segbench_lib.analysis import _canvas
from segbench_lib.analysis._canvas import INK, SMALL_PT, panel, short
from segbench_lib.analysis._markup import MARK, shown, title_of
from segbench_lib.analysis._read import PARTS

if TYPE_CHECKING:
    from segbench_lib.analysis._evidence import Evidence

MOST_ROWS = 20  # of entrants or classes in one panel; the tables hold the rest
LESS_IS_BETTER = ("_ms", "_gib", "_usd", "_million", "target_s")
_PART_COLOURS = ["#d9d9d9", "#fdd49e", "#b30000", "#3f4a56", "#8c9bab", "#c994c7", "#f5f5f5"]
Looks = Mapping[str, Mapping[str, Any]]


def line_looks(evidence: "Evidence") -> dict[str, dict[str, Any]]:
    return {entrant: _canvas.look(at) for at, entrant in enumerate(evidence._entrants.index)}


def looks(evidence: "Evidence") -> dict[str, Any]:
    """Arguments for `seaborn.lineplot` that give each entrant the colour, dashes and marker it has in the report."""
    names = {"palette": "color", "dashes": "dashes", "markers": "marker"}
    found = {key: {entrant: one[name] for entrant, one in line_looks(evidence).items()} for key, name in names.items()}
    return {"hue": "entrant", "style": "entrant", **found} if found["palette"] else {}


def bars(evidence: "Evidence", columns: Sequence[str]) -> list[Axes]:
    """A panel for each column of `results` that was measured: every entrant's figure, with its 95% interval."""
    pooled, styles, panels = evidence.by_entrant(columns).head(MOST_ROWS), line_looks(evidence), []
    for column in (column for column in columns if np.isfinite(pooled[column].astype(float)).any()):
        better = "less" if column.endswith(LESS_IS_BETTER) else "more"
        panels.append(axis := _rows(pooled.entrant.tolist(), f"{title_of(column)}: {better} is better"))
        reach = 1.45 * pooled[column][np.isfinite(pooled[column])].max() or 1
        for at, row in enumerate(pooled.to_dict("records")):
            value, high, is_flagged = row[column], row[f"{column}_high"], bool(row[f"{column}_flags"])
            if not math.isfinite(value):
                axis.text(0.01 * reach, at, "missed" if value > 0 else "no figure", va="center", size=SMALL_PT)
                continue
            colour = styles[row["entrant"]]["color"]
            fill = {"color": "white", "hatch": "//////"} if is_flagged else {"color": colour, "alpha": 0.75}
            axis.barh(at, value, 0.36, edgecolor=colour, linewidth=0.8, **fill)
            axis.plot([row[f"{column}_low"], high], [at, at], "|-", color=INK, linewidth=1, markersize=5)
            text = f"{shown(value, column)}{MARK if is_flagged else ''} n={row[f'{column}_runs']}"
            blank = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axis.text(reach, at, text, ha="right", va="center", size=SMALL_PT, bbox=blank, zorder=5)
        axis.set_xlim(0, reach)
    return panels


def seed_dots(evidence: "Evidence", runs: pd.DataFrame, columns: Sequence[str]) -> list[Axes]:
    entrants, styles, panels = runs.entrant.unique().tolist()[:MOST_ROWS], line_looks(evidence), []
    for column in (column for column in columns if np.isfinite(runs[column]).any()):
        panels.append(axis := _rows(entrants, title_of(column)))
        values = runs[column].to_numpy()
        is_flagged = np.array([bool(evidence._taints.of(record, column)) for record in runs.record])
        for at, entrant in enumerate(entrants):
            is_own = runs.entrant.to_numpy() == entrant
            for chosen, marker in ((is_own & ~is_flagged, "o"), (is_own & is_flagged, "x")):
                if chosen.any():
                    axis.plot(values[chosen], [at] * chosen.sum(), marker, color=styles[entrant]["color"], alpha=0.7)
            if misses := np.isinf(values[is_own]).sum():
                axis.text(1, at, f"{misses} missed", transform=axis.get_yaxis_transform(), ha="right", va="center")
        axis.set_xlim(0, 1.3 * runs[column][np.isfinite(runs[column])].max() or 1)
    return panels


def curves(epochs: pd.DataFrame, styles: Looks) -> list[Any]:
    columns = [f"{split}_{score}" for split in ("train", "val") for score in _canvas.CURVES]
    values = {}
    for entrant, rows in epochs.dropna(subset="val_mean_iou").groupby("entrant", sort=False):
        by_run = rows.pivot(index="record", columns="epoch", values=columns).dropna(axis=1)
        values[entrant] = {column: by_run[column].to_numpy() for column in columns}
    return _canvas.curves(values, styles)


def against_time(evidence: "Evidence", epochs: pd.DataFrame, target_miou: float) -> Axes:
    import seaborn

    axis = panel(2.6, xlabel="Wall time since the first step (s)", ylabel="Validation mIoU")
    lines = {"units": "record", "estimator": None, "linewidth": 1, "markevery": [-1]}
    seaborn.lineplot(epochs, x="elapsed_s", y="val_mean_iou", ax=axis, **lines, **looks(evidence))
    axis.axhline(target_miou, color=INK, linewidth=0.6)
    ends = epochs.groupby("record").elapsed_s.max()
    if ends.max() > 10 * ends.min():
        _canvas.log_axis(axis, "x")
    return axis


def latency(probes: pd.DataFrame, styles: Looks) -> list[Any]:
    panels, probes, shares = [], probes[probes.with_transfer.astype(bool)], np.linspace(0, 100, 101)
    for batch_size, rows in probes.groupby("batch_size"):
        panels.append(axis := panel(title=f"Batch {batch_size}", xlabel="Latency (ms)", ylabel="Queries answered (%)"))
        for entrant, times in rows.groupby("entrant", sort=False).latencies_ms:
            axis.plot(np.percentile(np.concatenate(times.tolist()), shares), shares, markevery=[50], **styles[entrant])
        _canvas.log_axis(axis, "x")
    return [*panels, _canvas.key({entrant: styles[entrant] for entrant in probes.entrant})] if panels else []


def class_dots(ious: pd.DataFrame, styles: Looks) -> list[Any]:
    """`ious` has a row for each class and a column for each entrant."""
    axis = panel(0.6 + 0.19 * len(ious), xlim=(-0.03, 1.03), xlabel="IoU on the test split")
    dots = _dots(styles, ious)
    for at, entrant in enumerate(ious):
        axis.plot(ious[entrant], np.arange(len(ious)) + 0.5 * ((at + 0.5) / len(dots) - 0.5), **dots[entrant])
    axis.set_yticks(range(len(ious)), [short(name, 18) for name in ious.index])
    axis.set_ylim(len(ious) - 0.5, -0.5)
    return [axis, _canvas.key(dots)]


def confusion(classes: pd.DataFrame) -> Axes:
    """`classes` holds the runs of one entrant."""
    counts = np.stack(classes.groupby("class_number").predicted_pixels.apply(lambda rows: np.sum(rows.tolist(), 0)))
    order = [at for at in np.argsort(-counts.sum(1), kind="stable") if counts[at].any()][:MOST_ROWS]
    shares = 100 * (counts / counts.sum(1, keepdims=True).clip(1))[np.ix_(order, order)]
    names = [short(name, 14) for name in classes.groupby("class_number").class_name.first()[order]]
    axis = panel(min(4.0, 1.5 + 0.19 * len(order)), xlabel="Predicted", ylabel="Truth")
    axis.grid(False)
    axis.imshow(shares, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none")
    for row, column in np.argwhere(shares >= 5) if len(order) <= 15 else ():
        ink = "white" if shares[row, column] > 60 else "black"
        axis.text(column, row, f"{shares[row, column]:.0f}", ha="center", va="center", size=SMALL_PT, color=ink)
    axis.set_xticks(range(len(order)), names, rotation=90, size=SMALL_PT)
    axis.set_yticks(range(len(order)), names, size=SMALL_PT)
    return axis


def breakdown(parts: pd.DataFrame) -> list[Any]:
    parts, columns = parts.head(MOST_ROWS), [*PARTS, "other_s"]
    axis = _rows(parts.entrant.tolist(), "Share of the run's wall time (%)")
    shares = 100 * parts[columns].to_numpy() / parts[["total_s"]].to_numpy()
    for at, colour in enumerate(_PART_COLOURS):
        axis.barh(range(len(parts)), shares[:, at], 0.36, shares[:, :at].sum(1), color=colour, edgecolor=INK, lw=0.3)
    axis.set_xlim(0, 100)
    patches = [Patch(facecolor=colour, edgecolor=INK, linewidth=0.3) for colour in _PART_COLOURS]
    return [axis, _canvas.legend(patches, list(map(title_of, columns)))]


def power(runs: pd.DataFrame, styles: Looks) -> list[Any]:
    firsts, panels = runs.drop_duplicates("entrant"), []
    for name, title in (("power_w", "Power (W)"), ("clock_mhz", "Clock (MHz)")):
        panels.append(axis := panel(2.0, xlabel="Time in training (s)", ylabel=title))
        for entrant, readings in zip(firsts.entrant, firsts.readings, strict=True):
            every = max(1, len(readings[name]) // 6)
            axis.plot(readings["at_s"], readings[name], linewidth=1, markevery=every, **styles[entrant])
        axis.set_ylim(0)
    return [*panels, _canvas.key({entrant: styles[entrant] for entrant in firsts.entrant})]


def quality_against_speed(runs: pd.DataFrame, styles: Looks) -> list[Any]:
    dots = _dots(styles, runs.entrant)
    panels = []
    for column in ("train_samples_per_s", "inference_samples_per_s"):
        panels.append(axis := panel(xlabel=title_of(column), ylabel="Test mIoU"))
        for entrant, rows in runs.groupby("entrant", sort=False):
            axis.plot(rows[column], rows.mean_iou, **dots[entrant])
        axis.set_xlim(0)
    return [*panels, _canvas.key(dots)]


def _dots(styles: Looks, entrants: Iterable[str]) -> Looks:
    return {name: {"color": styles[name]["color"], "marker": styles[name]["marker"], "ls": ""} for name in entrants}


def _rows(names: Sequence[str], title: str) -> Axes:
    """A row for each name, which stands above it: beside it, a long one would leave no room on a phone."""
    height_in = 0.5 + 0.33 * len(names)
    axis = panel(height_in, yticks=[], ylim=(len(names) - 0.65, -0.75))
    axis.figure.set_layout_engine(None)  # type: ignore[union-attr]
    axis.set_position((0.045, 0.25 / height_in, 0.91, 1 - 0.5 / height_in))
    axis.set_title(title, loc="left", y=1, weight="bold", size=SMALL_PT)
    axis.grid(False)
    axis.locator_params(axis="x", nbins=5)
    for at, name in enumerate(names):
        axis.text(
            0.01, at - 0.28, short(name, 60), transform=axis.get_yaxis_transform(), size=SMALL_PT, in_layout=False
        )
    return axis
