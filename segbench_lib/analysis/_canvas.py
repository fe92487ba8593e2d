"""Figures are made of panels as wide as a phone, which a page sets side by side. So their text stays legible."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import FuncFormatter, LogFormatter, LogLocator, MaxNLocator, NullFormatter

from segbench_lib.analysis._markup import Html, check_name, printable, render

# Okabe and Ito's and Tol's colours, dark and light in turn. Dashes and markers repeat the difference for grey print.
COLOURS = ["#004488", "#E69F00", "#009E73", "#882255", "#56B4E9", "#D55E00", "#000000", "#CC79A7", "#999933"]
DASHES = [(1, 0), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2)]
MARKERS = "os^DvPX"
INK, GREY = "#1b1f24", "#57606a"
WIDTH_IN = 3.7
SMALL_PT = 7.8  # 10 px on a screen 390 px wide
_STYLE: dict[Any, Any] = {
    "font.size": 8.3,
    "axes.titlesize": 8.8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e4e7eb",
    "grid.linewidth": 0.6,
    "legend.frameon": False,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.2,
    "text.parse_math": False,
    "svg.hashsalt": "segbench",
    "svg.fonttype": "none",  # the browser and Typst then find a font for any script
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
}
CURVES = {"loss": "Loss", "pixel_accuracy": "Pixel accuracy", "mean_iou": "Mean IoU", "f1": "Mean F1"}


@contextmanager
def styled() -> Iterator[None]:
    """Draw with the report's style, and leave the notebook's own as it is."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def panel(height_in: float = 2.3, **labels: Any) -> Axes:
    """Empty axes in the report's style, to draw on and then give to `figure`."""
    with styled():
        return Figure((WIDTH_IN, height_in), layout=TightLayoutEngine(pad=0.5)).add_subplot(**labels)


def figure(panels: Any, name: str, caption: str = "") -> Html:
    """Axes or matplotlib figures, one or a list, as a figure of the report, also saved as `figures/<name>.svg`."""
    check_name(name)
    figures: list[Any] = [
        getattr(one, "figure", one) for one in (panels if isinstance(panels, list | tuple) else [panels])
    ]
    if not figures:
        return Html(name=name)
    with styled():
        legends = [found for one in figures for axis in one.axes if (found := axis.get_legend())]
        if legends:  # a legend inside a small panel would cover the data
            figures.append(legend(legends[0].legend_handles, [text.get_text() for text in legends[0].get_texts()]))
        for found in legends:
            found.remove()
        svgs = list(map(_svg, figures))
    markup = render("figure.html", name=name, caption=caption, svgs=svgs).markup
    return Html(markup, name, [(f"figures/{name}.svg", _joined(figures, svgs))])


def look(number: int) -> dict[str, Any]:
    """A line's colour, dashes and marker. Their cycles differ in length, so no two lines look alike."""
    colour, dashes, marker = (choices[number % len(choices)] for choices in (COLOURS, DASHES, MARKERS))
    return {"color": colour, "dashes": dashes, "marker": marker}


def legend(handles: Sequence[Any], labels: Sequence[str]) -> Figure:
    labels = [textwrap.fill(printable(label), 48, max_lines=3) for label in labels]
    columns = 2 if max(map(len, labels)) <= 20 else 1
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    drawn = Figure((WIDTH_IN, 0.1 + 0.175 * rows))
    drawn.legend(handles, labels, loc="upper center", ncols=columns, handlelength=3, borderaxespad=0, fontsize=SMALL_PT)
    return drawn


def key(looks: Mapping[str, Mapping[str, Any]]) -> Figure:
    return legend([Line2D([], [], **one) for one in looks.values()], list(looks))


def short(text: str, most: int) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def log_axis(axis: Axes, which: str, base: int = 10) -> None:
    """A logarithmic axis with plain numbers."""
    getattr(axis, f"set_{which}scale")("log", base=base)
    _plain_ticks(getattr(axis, f"{which}axis"))


def _plain_ticks(ticks: Any) -> None:
    low, high = ticks.get_view_interval()
    if ticks.get_transform().base == 10:
        steps = (1,) if high > 100 * low else (1, 2, 5) if high > 6 * low else None
        ticks.set_major_locator(LogLocator(subs=steps) if steps else MaxNLocator(4))
    ticks.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
    ticks.set_minor_formatter(NullFormatter())


def curves(values: Mapping[str, Mapping[str, Any]], looks: Mapping[str, Mapping[str, Any]]) -> list[Any]:
    """The study's four curves. `values` has, for each line and column such as `val_loss`, a row of epochs a seed."""
    panels = []
    for score, title in CURVES.items():
        panels.append(axis := panel(2.0, xlabel="Epoch", ylabel=title))
        for label, found in values.items():
            trained, validated = (np.atleast_2d(found[f"{split}_{score}"]) for split in ("train", "val"))
            colour, epochs = looks[label]["color"], np.arange(1, validated.shape[1] + 1)
            axis.plot(np.arange(1, trained.shape[1] + 1), trained.mean(0), color=colour, linewidth=0.6)
            axis.plot(epochs, validated.mean(0), markevery=math.ceil(len(epochs) / 7) or 1, **looks[label])
            axis.fill_between(epochs, validated.min(0), validated.max(0), color=colour, alpha=0.13, linewidth=0)
        axis.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return [*panels, key({**{label: looks[label] for label in values}, "thin: training": {"color": GREY, "lw": 0.6}})]


def diagram(boxes: Sequence[Sequence[str]], loops: Sequence[tuple[int, int, str]] = ()) -> Axes:
    """Steps from top to bottom, each a title and a text. A loop leads back from one step to an earlier one."""
    axis = Figure((WIDTH_IN, (0.62 if loops else 0.42) * len(boxes))).add_axes(
        (0, 0, 1, 1), xlim=(0, 1), ylim=(len(boxes) - 0.5, -0.5)
    )
    axis.set_axis_off()
    middle, width = (0.32, 33) if loops else (0.5, 52)
    frame = {"boxstyle": "round,pad=0.4", "facecolor": "#f3f7fb", "edgecolor": COLOURS[0], "linewidth": 0.8}
    for at, (title, text) in enumerate(boxes):
        filled = textwrap.fill(printable(f"{title}: {text}"), width, max_lines=2)
        axis.text(middle, at, filled, ha="center", va="center", bbox=frame, size=SMALL_PT)
        if at:
            axis.annotate("", (middle, at - 0.3), (middle, at - 0.7), arrowprops={"arrowstyle": "-|>", "color": GREY})
    for start, end, label in loops:
        bend = {"arrowstyle": "-|>", "color": GREY, "connectionstyle": "arc3,rad=0.4"}
        axis.annotate("", (0.62, end), (0.62, start), arrowprops=bend)
        axis.text(0.75, start - 0.45, textwrap.fill(label, 15), va="center", size=SMALL_PT, color=GREY)
    return axis


def _svg(drawn: Figure) -> str:
    for ticks in (one for axis in drawn.axes for one in (axis.xaxis, axis.yaxis)):
        if ticks.get_scale() == "log" and isinstance(ticks.get_major_formatter(), LogFormatter):
            _plain_ticks(ticks)  # its own labels are formulas
    for text in drawn.findobj(Text):  # names are text, whatever signs they hold
        text.set(parse_math=False, text="\n".join(map(printable, text.get_text().split("\n"))))
    if layout := drawn.get_layout_engine():  # saving would draw the figure twice to do this
        layout.execute(drawn)
        drawn.set_layout_engine(None)
    svg = io.StringIO()
    drawn.savefig(svg, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    if drawn.canvas.manager:  # pyplot would show it a second time
        from matplotlib import pyplot

        pyplot.close(drawn)
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _joined(figures: Sequence[Figure], svgs: Sequence[str]) -> str:
    """The panels in two columns, as one file."""
    width_px = 96 * max(one.get_figwidth() for one in figures)
    placed, top_px = [], 0.0
    for start in range(0, len(svgs), 2):
        for column, svg in enumerate(svgs[start : start + 2]):
            placed.append(f'<g transform="translate({column * width_px:g} {top_px:g})">{svg}</g>')
        top_px += 96 * max(one.get_figheight() for one in figures[start : start + 2])
    size = f'width="{min(2, len(svgs)) * width_px:g}" height="{top_px:g}"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{"".join(placed)}</svg>\n'
