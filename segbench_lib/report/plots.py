"""The plots of training runs, and the diagrams. Each returns panels for `figures.figure`."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.tables import TIME_PARTS
from segbench_lib.report.figures import (
    COLOURS,
    GREY,
    INK,
    SMALL_PT,
    WIDTH_IN,
    Styles,
    legend,
    line_legend,
    panel,
    styled,
    styles,
)
from segbench_lib.report.markup import MARK, PHRASES, printable, short
from segbench_lib.report.tables import FORMATTER, column
from segbench_lib.units import number

MOST_ROWS = 20  # of configurations or classes in one panel; the tables hold the rest
LESS_IS_BETTER = ("_ms", "_gib", "_usd", "_million", "target_s")  # how such columns' names end
PART_COLOURS = ["#d9d9d9", "#fdd49e", "#b30000", "#3f4a56", "#8c9bab", "#c994c7", "#f5f5f5"]


class Bar(NamedTuple):
    name: str
    value: float
    low: float = math.nan
    high: float = math.nan
    is_flagged: bool = False


def styles_of(evidence: Evidence) -> Styles:
    """Return the colour, dashes and marker that each configuration has throughout the report."""
    return styles(evidence.configurations.index)


def looks(evidence: Evidence) -> dict[str, Any]:
    """Return arguments for `seaborn.lineplot` that draw each configuration as the report does."""
    lines = styles_of(evidence)
    arguments: dict[str, Any] = {"hue": "entrant", "style": "entrant"}
    for argument, key in {"palette": "color", "dashes": "dashes", "markers": "marker"}.items():
        arguments[argument] = {name: style[key] for name, style in lines.items()}
    return arguments if lines else {}


def bars(evidence: Evidence, columns: Sequence[str]) -> list[Axes]:
    """Draw a panel for each column of `results` that was measured: a bar a configuration, with its 95% interval."""
    everyone = evidence.by_entrant(columns)
    pooled = everyone[everyone.entrant.isin(_leaders(evidence.results))]
    lines = styles_of(evidence)
    panels = []
    for (key, title, form, *_), largest in _measured(pooled, columns).items():
        better = "less" if key.endswith(LESS_IS_BETTER) else "more"
        axes = _rows_panel(pooled.entrant, f"{title}: {better} is better", len(everyone))
        right = 1.45 * largest or 1
        for at, row in enumerate(pooled.to_dict("records")):
            value = row[key]
            if not math.isfinite(value):
                axes.text(0.01 * right, at, "missed" if value > 0 else "no figure", va="center", size=SMALL_PT)
                continue
            colour = lines[row["entrant"]]["color"]
            mark = MARK if row[f"{key}_flags"] else ""
            fill = {"color": "white", "hatch": "//////"} if mark else {"color": colour, "alpha": 0.75}
            axes.barh(at, value, 0.36, edgecolor=colour, linewidth=0.8, **fill)
            axes.plot([row[f"{key}_low"], row[f"{key}_high"]], [at, at], "|-", color=INK, linewidth=1, markersize=5)
            text = f"{FORMATTER.format_field(value, form)}{mark} n={row[f'{key}_runs']}"
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            axes.text(right, at, text, ha="right", va="center", size=SMALL_PT, bbox=backing, zorder=5)
        axes.set_xlim(0, right)
        panels.append(axes)
    return panels


def named_bars(panels: Mapping[str, Sequence[Bar]]) -> list[Axes]:
    """Draw a low panel for each title, with each bar's name to its left and its figure to its right."""
    names = list(dict.fromkeys(bar.name for drawn in panels.values() for bar in drawn))
    lines = styles(names)
    labels = {name: textwrap.fill(short(name, 44), 23, max_lines=2, placeholder="…") for name in names}
    longest = max((len(line) for label in labels.values() for line in label.split("\n")), default=0)
    left = 0.03 + 0.018 * longest
    row_in = 0.28 if any("\n" in label for label in labels.values()) else 0.2
    rows = max(map(len, panels.values()), default=0)
    height_in = 0.3 + row_in * rows
    found = []
    for title, drawn in panels.items():
        box = (left, 0.04 / height_in, 0.99 - left, row_in * rows / height_in)
        axes = Figure((WIDTH_IN, height_in)).add_axes(box, ylim=(rows - 0.5, -0.5))
        axes.figure.text(0.01, 1 - 0.18 / height_in, title, weight="bold", size=SMALL_PT)
        axes.set_axis_off()
        right = 1.35 * max((bar.value for bar in drawn if math.isfinite(bar.value)), default=1)
        for at, bar in enumerate(drawn):
            axes.text(-0.02 * right, at, labels[bar.name], ha="right", va="center", size=SMALL_PT, linespacing=0.95)
            if not math.isfinite(bar.value):
                axes.text(0, at, "missed", va="center", size=SMALL_PT)
                continue
            colour = lines[bar.name]["color"]
            fill = {"color": "white", "hatch": "//////"} if bar.is_flagged else {"color": colour, "alpha": 0.75}
            axes.barh(at, bar.value, 0.13 / row_in, edgecolor=colour, linewidth=0.8, **fill)
            axes.plot([bar.low, bar.high], [at, at], "|-", color=INK, linewidth=1, markersize=4)
            backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
            text = number(bar.value) + (MARK if bar.is_flagged else "")
            axes.text(right, at, text, ha="right", va="center", size=SMALL_PT, bbox=backing, zorder=5)
        axes.set_xlim(0, right)
        found.append(axes)
    return found


def seed_dots(evidence: Evidence, runs: pd.DataFrame, columns: Sequence[str]) -> list[Axes]:
    """Draw a panel for each column: a dot for each run, or a cross where a check has flagged it."""
    names = _leaders(runs)
    lines = styles_of(evidence)
    panels = []
    for (key, title, *_), largest in _measured(runs, columns).items():
        axes = _rows_panel(names, title, runs.entrant.nunique())
        values = runs[key].to_numpy()
        markers = np.array(["x" if flags else "o" for flags in evidence.flags.by_run(runs, key)])
        for at, name in enumerate(names):
            is_own = runs.entrant.to_numpy() == name
            for marker in np.unique(markers[is_own]):
                shown = values[is_own & (markers == marker)]
                axes.plot(shown, [at] * len(shown), marker, color=lines[name]["color"], alpha=0.7)
            if misses := np.isinf(values[is_own]).sum():
                axes.text(1, at, f"{misses} missed", transform=axes.get_yaxis_transform(), ha="right", va="center")
        axes.set_xlim(0, 1.3 * largest or 1)
        panels.append(axes)
    return panels


def curves(epochs: pd.DataFrame, lines: Styles) -> list[Any]:
    """Draw the learning curves of some runs, over the epochs that all runs of a configuration have."""
    values = {}
    for name, rows in epochs.dropna(subset="val_mean_iou").groupby("entrant", sort=False):
        values[name] = rows.set_index(["record", "epoch"]).filter(regex="^(train|val)_").unstack().dropna(axis=1)
    return curves_of(values, lines)


def curves_of(values: Mapping[str, Any], lines: Styles) -> list[Any]:
    """Draw the four learning curves. `values[name]["val_loss"]` and its like hold a row of epochs for each seed."""
    panels = []
    for score, title in PHRASES["CURVES"].items():
        axes = panel(2.0, xlabel="Epoch", ylabel=title)
        for name, history in values.items():
            train = np.atleast_2d(history[f"train_{score}"])
            val = np.atleast_2d(history[f"val_{score}"])
            colour = lines[name]["color"]
            epochs = np.arange(val.shape[1]) + 1
            axes.plot(np.arange(train.shape[1]) + 1, train.mean(0), color=colour, linewidth=0.6)
            axes.plot(epochs, val.mean(0), markevery=math.ceil(len(epochs) / 7) or 1, **lines[name])
            axes.fill_between(epochs, val.min(0), val.max(0), color=colour, alpha=0.13, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        panels.append(axes)
    training = {"thin: training": {"color": GREY, "lw": 0.6}}
    return [*panels, line_legend({**lines, **training}, [*values, *training])]


def against_time(epochs: pd.DataFrame, lines: Styles, target_miou: float) -> list[Any]:
    """Draw each run's validation mIoU against wall time."""
    axes = panel(2.6, xlabel="Wall time since the first step (s)", ylabel="Validation mIoU")
    for (name, _), run in epochs.groupby(["entrant", "record"], sort=False):
        axes.plot(run.elapsed_s, run.val_mean_iou, linewidth=1, markevery=[-1], **lines[name])
    axes.axhline(target_miou, color=INK, linewidth=0.6)
    ends_s = epochs.groupby("record").elapsed_s.max()
    if ends_s.max() > 10 * ends_s.min():
        axes.set_xscale("log")
    return [axes, line_legend(lines, epochs.entrant)]


def latency(probes: pd.DataFrame, lines: Styles) -> list[Any]:
    """Draw the cumulative distribution of latency with host transfer, a panel for each batch size."""
    probes = probes[probes.with_transfer.astype(bool)]
    percents = np.arange(101)
    panels = []
    for batch_size, rows in probes.groupby("batch_size"):
        axes = panel(title=f"Batch {batch_size}", xlabel="Latency (ms)", ylabel="Queries answered (%)", xscale="log")
        for name, runs in rows.groupby("entrant", sort=False).latencies_ms:
            axes.plot(np.percentile(np.concatenate(runs.tolist()), percents), percents, markevery=[50], **lines[name])
        panels.append(axes)
    return [*panels, line_legend(lines, probes.entrant)] if panels else []


def class_dots(ious: pd.DataFrame, lines: Styles) -> list[Any]:
    """Draw each class's IoU. `ious` has a row for each class and a column for each configuration."""
    axes = panel(0.6 + 0.19 * len(ious), xlim=(-0.03, 1.03), xlabel="IoU on the test split")
    dots = _as_dots(lines, ious)
    rows = np.arange(len(ious))
    for at, name in enumerate(ious):
        offset = 0.5 * ((at + 0.5) / len(dots) - 0.5)  # so that equal scores do not hide each other
        axes.plot(ious[name], rows + offset, **dots[name])
    axes.set_yticks(rows, [short(name, 18) for name in ious.index])
    axes.set_ylim(len(ious) - 0.5, -0.5)
    return [axes, line_legend(dots)]


def confusion(classes: pd.DataFrame) -> Axes:
    """Draw the confusion matrix of the commonest classes, summed over the runs in `classes`."""
    by_class = classes.groupby("class_number")
    counts = np.array([np.sum(rows.tolist(), 0) for _, rows in by_class.predicted_pixels])
    order = [at for at in np.argsort(-counts.sum(1), kind="stable") if counts[at].any()][:MOST_ROWS]
    percents = 100 * (counts / counts.sum(1, keepdims=True).clip(1))[np.ix_(order, order)]
    names = [short(name, 14) for name in by_class.class_name.first()[order]]

    axes = panel(min(4.0, 1.5 + 0.19 * len(order)), xlabel="Predicted", ylabel="Truth")
    axes.grid(False)
    axes.imshow(percents, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="none")
    for (truth, predicted), percent in np.ndenumerate(percents):
        if percent >= 5 and len(order) <= 15:
            ink = "white" if percent > 60 else "black"
            axes.text(predicted, truth, f"{percent:.0f}", ha="center", va="center", size=SMALL_PT, color=ink)
    axes.set_xticks(range(len(order)), names, rotation=90, size=SMALL_PT)
    axes.set_yticks(range(len(order)), names, size=SMALL_PT)
    return axes


def breakdown(parts: pd.DataFrame) -> list[Any]:
    """Draw each configuration's wall time as a bar, cut into its parts."""
    total = len(parts)
    parts = parts.loc[sorted(parts.total_s.nsmallest(MOST_ROWS).index)]
    axes = _rows_panel(parts.entrant, "Share of the run's wall time (%)", total)
    handles = {}
    left = 0
    for key, colour in zip([*TIME_PARTS, "other_s"], PART_COLOURS, strict=True):
        percents = 100 * parts[key] / parts.total_s
        handles[column(key).title] = axes.barh(range(len(parts)), percents, 0.36, left, color=colour, ec=INK, lw=0.3)
        left = left + percents
    axes.set_xlim(0, 100)
    return [axes, legend(handles)]


def power(runs: pd.DataFrame, lines: Styles) -> list[Any]:
    """Draw power and clock over the training of each configuration's first run."""
    firsts = runs.drop_duplicates("entrant")
    panels = []
    for key, title in {"power_w": "Power (W)", "clock_mhz": "Clock (MHz)"}.items():
        axes = panel(2.0, xlabel="Time in training (s)", ylabel=title)
        for name, readings in zip(firsts.entrant, firsts.readings, strict=True):
            every = max(1, len(readings[key]) // 6)
            axes.plot(readings["at_s"], readings[key], linewidth=1, markevery=every, **lines[name])
        axes.set_ylim(0)
        panels.append(axes)
    return [*panels, line_legend(lines, firsts.entrant)]


def quality_against_speed(runs: pd.DataFrame, lines: Styles) -> list[Any]:
    """Draw each run's test mIoU against its training and its inference throughput."""
    dots = _as_dots(lines, runs.entrant)
    panels = []
    for key in ("train_samples_per_s", "inference_samples_per_s"):
        axes = panel(xlabel=column(key).title, ylabel="Test mIoU")
        for name, rows in runs.groupby("entrant", sort=False):
            axes.plot(rows[key], rows.mean_iou, **dots[name])
        axes.set_xlim(0)
        panels.append(axes)
    return [*panels, line_legend(dots)]


def diagram(boxes: Sequence[Sequence[str]], loops: Sequence[tuple[int, int, str]] = ()) -> Axes:
    """Draw steps from top to bottom, each a title and a text. A loop leads back from one step to an earlier one."""
    row_in, middle, line_length = (0.62, 0.32, 33) if loops else (0.42, 0.5, 52)
    axes = Figure((WIDTH_IN, row_in * len(boxes))).add_axes((0, 0, 1, 1), ylim=(len(boxes) - 0.5, -0.5))
    axes.set_axis_off()
    frame = {"boxstyle": "round,pad=0.4", "facecolor": "#f3f7fb", "edgecolor": COLOURS[0], "linewidth": 0.8}
    arrow = {"arrowstyle": "-|>", "color": GREY}
    for at, (title, text) in enumerate(boxes):
        filled = textwrap.fill(printable(f"{title}: {text}"), line_length, max_lines=2)
        axes.text(middle, at, filled, ha="center", va="center", bbox=frame, size=SMALL_PT)
        if at:
            axes.annotate("", (middle, at - 0.3), (middle, at - 0.7), arrowprops=arrow)
    for start, end, label in loops:
        axes.annotate("", (0.62, end), (0.62, start), arrowprops=arrow | {"connectionstyle": "arc3,rad=0.4"})
        axes.text(0.75, start - 0.45, textwrap.fill(label, 15), va="center", size=SMALL_PT, color=GREY)
    return axes


def _measured(table: pd.DataFrame, keys: Sequence[str]) -> dict[Any, float]:
    """Return the columns that have a finite figure, each with its largest."""
    largest = table[list(keys)].astype(float).replace(np.inf, np.nan).max().dropna()
    return {column(key): value for key, value in largest.items()}


def _leaders(runs: pd.DataFrame) -> list[str]:
    """Name the configurations that a panel has room for: the fastest in training, in their usual order."""
    fastest = set(runs.groupby("entrant").train_samples_per_s.max().astype(float).nlargest(MOST_ROWS).index)
    return [name for name in runs.entrant.unique() if name in fastest]


def _as_dots(lines: Styles, names: Iterable[str]) -> Styles:
    return {name: {"color": lines[name]["color"], "marker": lines[name]["marker"], "ls": ""} for name in names}


def _rows_panel(names: Sequence[str], title: str, total: int) -> Axes:
    """Return axes with a row for each name, which stands above it: beside it, it would leave no room on a phone."""
    height_in = 0.5 + 0.33 * len(names)
    box = (0.045, 0.25 / height_in, 0.91, 1 - 0.5 / height_in)
    with styled():
        axes = Figure((WIDTH_IN, height_in)).add_axes(box, yticks=[], ylim=(len(names) - 0.65, -0.75))
    if total > len(names):
        axes.figure.text(
            0.955, 0.25 / height_in, f"{total - len(names)} slower ones are left out", ha="right", size=SMALL_PT
        )
    axes.set_title(title, loc="left", y=1, weight="bold", size=SMALL_PT)
    axes.grid(False)
    axes.locator_params(axis="x", nbins=5)
    for at, name in enumerate(names):
        axes.text(0.01, at - 0.28, short(name, 60), transform=axes.get_yaxis_transform(), size=SMALL_PT)
    return axes
