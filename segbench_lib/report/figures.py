"""The style of figures, and saving them.

A figure is made of panels as wide as a phone, which a page sets side by side. So their text stays legible.
"""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.layout_engine import TightLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.ticker import LogFormatter, LogLocator, MaxNLocator, NullFormatter

from segbench_lib.report.markup import HERE, Html, printable, svg_figure

# Okabe and Ito's and Tol's colours, dark and light in turn. Dashes and markers repeat the difference for grey print.
COLOURS = ["#004488", "#E69F00", "#009E73", "#882255", "#56B4E9", "#D55E00", "#000000", "#CC79A7", "#999933"]
DASHES = [(1, 0), (4, 1.5), (1, 1.2), (5, 1.2, 1, 1.2), (8, 2)]
MARKERS = "os^DvPX"
INK = "#1b1f24"
GREY = "#57606a"
WIDTH_IN = 3.7
SMALL_PT = 7.8  # 10 px on a screen 390 px wide
_RC = matplotlib.rc_params_from_file(HERE / "report.mplstyle", use_default_template=False)
Styles = Mapping[str, Mapping[str, Any]]  # the arguments of `Axes.plot` for each named line


@contextmanager
def styled() -> Iterator[None]:
    """Draw with the report's style, and leave the notebook's own as it is."""
    with matplotlib.rc_context(_RC), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        yield


def panel(height_in: float = 2.3, **labels: Any) -> Axes:
    """Return empty axes in the report's style, to draw on and then give to `figure`."""
    with styled():
        return Figure((WIDTH_IN, height_in), layout=TightLayoutEngine(pad=0.5)).add_subplot(**labels)


def figure(panels: Any, name: str, caption: str = "") -> Html:
    """Show axes or matplotlib figures, one or a list, as a figure of the report, also saved as `figures/<name>.svg`."""
    panels = panels if isinstance(panels, list | tuple) else [panels]
    drawn = [getattr(one, "figure", one) for one in panels]
    with styled():
        # A legend inside a small panel would cover the data, so the first gets a panel of its own.
        legends = [axes.get_legend() for one in drawn for axes in one.axes if axes.get_legend()]
        if legends:
            labels = map(Text.get_text, legends[0].get_texts())
            drawn.append(legend(dict(zip(labels, legends[0].legend_handles, strict=True))))
        for inside in legends:
            inside.remove()
        return svg_figure(list(map(_svg, drawn)), name, caption)


def styles(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Give each line a colour, dashes and a marker. Their cycles differ in length, so no two lines look alike."""
    cycles: dict[str, Any] = {"color": COLOURS, "dashes": DASHES, "marker": MARKERS}
    return {name: {key: cycle[at % len(cycle)] for key, cycle in cycles.items()} for at, name in enumerate(names)}


def legend(handles: Mapping[str, Any]) -> Figure:
    """Return a panel that holds only a legend."""
    labels = [textwrap.fill(printable(label), 48, max_lines=3) for label in handles]
    columns = 2 if max(map(len, labels)) <= 20 else 1
    rows = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    drawn = Figure((WIDTH_IN, 0.1 + 0.175 * rows))
    spacing = {"handlelength": 3, "borderaxespad": 0, "fontsize": SMALL_PT}
    drawn.legend(list(handles.values()), labels, loc="upper center", ncols=columns, **spacing)
    return drawn


def line_legend(lines: Styles, only: Iterable[str] | None = None) -> Figure:
    """Return a legend of these lines, or only of those that are named."""
    return legend({name: Line2D([], [], **lines[name]) for name in (lines if only is None else only)})


def _plain_numbers(axis: Axis) -> None:
    """Label a logarithmic axis with plain numbers. Its own labels are formulas, which this style does not set."""
    low, high = axis.get_view_interval()
    if axis.get_transform().base == 10:  # type: ignore[attr-defined]
        steps = (1,) if high > 100 * low else (1, 2, 5)
        axis.set_major_locator(LogLocator(subs=steps) if high > 6 * low else MaxNLocator(4))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_formatter(NullFormatter())


def _svg(drawn: Figure) -> str:
    """Save a panel as SVG."""
    for axes in drawn.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log" and isinstance(axis.get_major_formatter(), LogFormatter):
                _plain_numbers(axis)
    for text in drawn.findobj(Text):  # names are text, whatever characters they hold
        text.set_parse_math(False)
        text.set_text("\n".join(map(printable, text.get_text().split("\n"))))
    if layout := drawn.get_layout_engine():  # saving would draw the figure twice to do this
        layout.execute(drawn)
        drawn.set_layout_engine(None)
    file = io.StringIO()
    drawn.savefig(file, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    if drawn.canvas.manager:  # pyplot would show it a second time
        from matplotlib import pyplot

        pyplot.close(drawn)
    svg = file.getvalue()
    return svg[svg.index("<svg") :]
