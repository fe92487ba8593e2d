"""The look of every figure, and the kinds of figure that several sections draw."""

import functools
import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from segbench_lib.analysis._html import Html, picture, printable

# Okabe and Ito's colours, then Tol's, which stay apart for colour-blind readers.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#882255", "#999933", "#555555"]
MARKERS = "os^Dv<>"
GREY = "#57606a"
WIDTH_IN = 7.4
_STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "text.parse_math": False,  # names are text, whatever signs they hold
    "svg.hashsalt": "segbench",
}
P = ParamSpec("P")


def styled(draw: Callable[P, Html]) -> Callable[P, Html]:
    """Draw with the report's style, and leave the notebook's own as it is."""

    @functools.wraps(draw)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> Html:
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")
            return draw(*arguments, **named)

    return wrapper


def canvas(height_in: float, rows: int = 1, columns: int = 1, share_y: bool = False) -> tuple[Figure, list[Axes]]:
    figure = Figure((WIDTH_IN, height_in), layout="constrained")
    return figure, list(figure.subplots(rows, columns, squeeze=False, sharey=share_y).flat)


def finish(name: str, caption: str, figure: Figure) -> Html:
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return picture(name, caption, svg.getvalue())


def short(text: str, most: int = 38) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def key(label: str, colour: str, marker: str = "", line: Any = "-", hollow: bool = False) -> Line2D:
    face = "white" if hollow else colour
    return Line2D([], [], label=short(label), color=colour, marker=marker, linestyle=line, markerfacecolor=face)


def legend(figure: Figure, keys: Sequence[Line2D]) -> None:
    labels = [str(entry.get_label()) for entry in keys]
    columns = max(1, min(len(keys), 110 // (max(map(len, labels), default=0) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.17 * (len(keys) // columns))
    figure.legend(keys, labels, loc="outside lower center", ncols=columns)


def log_axis(axis: Axes, which: str, base: int = 10) -> None:
    """A logarithmic axis with plain numbers."""
    getattr(axis, f"set_{which}scale")("log", base=base)
    ticks = getattr(axis, f"{which}axis")
    low, high = ticks.get_view_interval()
    if base == 10:
        steps = (1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else None
        ticks.set_major_locator(LogLocator(subs=steps) if steps else MaxNLocator(5))
    ticks.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    ticks.set_minor_formatter(NullFormatter())


def name_rows(axis: Axes, names: Sequence[str]) -> None:
    axis.set_yticks(range(len(names)), [short(name) for name in names])
    axis.set_ylim(len(names) - 0.5, -0.5)
    axis.grid(axis="y", visible=False)


CURVES = {"loss": "Loss", "pixel_accuracy": "Pixel accuracy", "mean_iou": "Mean IoU", "f1": "Mean F1"}
# A label, its colour, and for each split and score one list of epochs a seed.
Curves = tuple[str, str, dict[tuple[str, str], list[list[float]]]]


def curves(name: str, caption: str, lines: Sequence[Curves]) -> Html:
    """The study's four curves: training solid, validation dashed, and a band over the seeds."""
    figure, axes = canvas(4.3, 2, 2)
    for axis, (score, title) in zip(axes, CURVES.items(), strict=True):
        for _, colour, values in lines:
            for split, line in (("train", "-"), ("val", "--")):
                seeds = values.get((split, score), [[]])
                table = np.array([seed[: min(map(len, seeds))] for seed in seeds])
                epochs = np.arange(1, table.shape[1] + 1)
                axis.plot(epochs, table.mean(0), line, color=colour, marker="." if len(epochs) < 3 else "")
                if len(table) > 1 and split == "val":
                    axis.fill_between(epochs, table.min(0), table.max(0), color=colour, alpha=0.13, linewidth=0)
        axis.set(ylabel=title, xlabel="Epoch")
        axis.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    styles = [key("training", GREY), key("validation", GREY, line="--")]
    legend(figure, [key(label, colour) for label, colour, _ in lines] + styles)
    return finish(name, caption, figure)


def class_dots(name: str, caption: str, classes: Sequence[str], dots: Sequence[tuple[Line2D, Sequence[float]]]) -> Html:
    figure, (axis,) = canvas(min(8.5, 0.9 + 0.19 * len(classes)))
    for at, (look, values) in enumerate(dots):
        rows = np.arange(len(classes)) + 0.5 * ((at + 0.5) / len(dots) - 0.5)
        axis.plot(
            values, rows, linestyle="", color=look.get_color(), marker=look.get_marker(), mfc=look.get_markerfacecolor()
        )
    name_rows(axis, classes)
    axis.grid(axis="y", visible=True)
    axis.set(xlim=(-0.02, 1.02), xlabel="IoU on the test split")
    legend(figure, [look for look, _ in dots])
    return finish(name, caption, figure)


def diagram(
    name: str,
    caption: str,
    boxes: dict[str, tuple[float, float, str]],
    arrows: Sequence[tuple[str, str, str, float]],
    height_in: float,
) -> Html:
    """Boxes (title: x, y, text) joined by arrows (from, to, label, bend)."""
    figure = Figure((WIDTH_IN, height_in))
    axis = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(0, 1))
    axis.set_axis_off()
    frame = {"boxstyle": "round,pad=0.5", "facecolor": "#f3f7fb", "edgecolor": "#0a5ba8", "linewidth": 0.8}
    drawn = {}
    for title, (x, y, text) in boxes.items():
        lines = [line for part in text.split("\n") for line in textwrap.wrap(printable(part), 22, max_lines=3)]
        drawn[title] = axis.text(
            x, y, "\n".join([title.upper(), *lines]), ha="center", va="center", bbox=frame, size=7.5, linespacing=1.35
        )
    for start, end, label, bend in arrows:
        (x0, y0), (x1, y1) = boxes[start][:2], boxes[end][:2]
        patches = {"patchA": drawn[start].get_bbox_patch(), "patchB": drawn[end].get_bbox_patch()}
        look = {"arrowstyle": "-|>", "color": GREY, "connectionstyle": f"arc3,rad={bend}", **patches}
        axis.annotate("", (x1, y1), (x0, y0), arrowprops=look, zorder=4)
        lift = -bend * (x1 - x0) * WIDTH_IN / height_in / 2
        blank = {"facecolor": "white", "edgecolor": "none", "pad": 1.5}
        axis.text(
            (x0 + x1) / 2,
            (y0 + y1) / 2 + lift,
            label,
            ha="center",
            va="center",
            size=7.5,
            color=GREY,
            bbox=blank,
            zorder=5,
        )
    return finish(name, caption, figure)
