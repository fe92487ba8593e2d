"""Which tuned settings matter: importances, slices and interactions."""

import math

from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from segbench_lib.analysis import _plots
from segbench_lib.analysis._html import Cell, Entry, Html, join, paragraph, percent, table
from segbench_lib.records._tuning import TuningRecord


def sensitivity(record: TuningRecord) -> Html:
    trials = [
        trial
        for strategy in record.strategies.values()
        for trial in strategy.trials
        if trial.purpose == "search" and trial.cost
    ]
    if not record.importances:
        return paragraph("There are too few trials with different costs to say which settings matter.")
    rows: list[list[Entry]] = [
        [
            found.setting.replace("_", " "),
            percent(found.share),
            Cell(None, f"{100 * found.low:.0f} to {100 * found.high:.0f}"),
        ]
        for found in record.importances
    ]
    pairs: list[list[Entry]] = [
        [" with ".join(found.settings).replace("_", " "), percent(found.share)] for found in record.interactions[:6]
    ]

    def scale(axis: Axes, which: str, name: str) -> None:
        span, values = record.space[name], sorted({trial.settings[name] for trial in trials})
        getattr(axis, f"set_{which}label")(name.replace("_", " "))
        if span.log or name == "batch_size" and len(values) > 1:
            _plots.log_axis(axis, which, 2 if name == "batch_size" else 10)

    names = [found.setting for found in record.importances]
    columns = min(3, len(names))
    lines = math.ceil(len(names) / columns)
    figure, axes = _plots.canvas(2.2 * lines, lines, columns, share_y=True)
    for axis, name in zip(axes, names, strict=False):
        for reached, marker, colour in ((True, "o", "#1b1f24"), (False, "x", "#8c9bab")):
            shown = [trial for trial in trials if (trial.state == "reached") == reached]
            axis.plot(
                [trial.settings[name] for trial in shown],
                [trial.cost or 0 for trial in shown],
                marker,
                color=colour,
                alpha=0.7,
            )
        scale(axis, "x", name)
    for axis in axes[len(names) :]:
        axis.set_axis_off()
    axes[0].set_ylabel(f"{record.objective.capitalize()} to target")
    _plots.log_axis(axes[0], "y")
    slices = _plots.finish(
        "tuning-slices",
        "Slices through all search trials. A cross missed or was pruned, and stands at its penalised cost.",
        figure,
    )
    strongest = None
    if record.interactions:
        one, other = record.interactions[0].settings
        figure, (axis,) = _plots.canvas(2.6)
        dots = axis.scatter(
            *([trial.settings[name] for trial in trials] for name in (one, other)),
            c=[trial.cost or 0 for trial in trials],
            cmap="viridis_r",
            norm=LogNorm(),
        )  # type: ignore[misc]
        scale(axis, "x", one)
        scale(axis, "y", other)
        _plots.log_axis(figure.colorbar(dots, label=f"{record.objective.capitalize()}, misses penalised").ax, "y")
        strongest = _plots.finish("tuning-pair", "The pair that interacts most.", figure)
    return join(
        table(
            "tuning-importance",
            "Importance of each setting among the best quarter of trials (PED-ANOVA), with bootstrap intervals.",
            ["Setting", "Share (%)", "95% interval"],
            rows,
        ),
        slices,
        table(
            "tuning-interactions",
            "Pairwise interactions: the variance in log cost that a pair explains beyond its two settings, on held-out"
            " trials.",
            ["Pair", "Share (%)"],
            pairs,
        ),
        strongest,
    )
