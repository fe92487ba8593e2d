"""Training time: throughput, time to target, and where the time went."""

import numpy as np
from matplotlib.patches import Patch

from segbench_lib.analysis import _measures as m
from segbench_lib.analysis import _plots
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import Evidence, Experiment
from segbench_lib.analysis._html import Cell, Entry, Html, cell, heading, join, paragraph, percent, table
from segbench_lib.analysis._measures import Measure

# Not the devices' colours: these are stages.
_PARTS = {
    "Set-up": (("setup",), "#d9d9d9"),
    "Warm-up": (("warm_up", "autotune"), "#fdd49e"),
    "Waiting for data": (("data_wait",), "#b30000"),
    "Steps": (("steps",), "#3f4a56"),
    "Validation": (("validation",), "#8c9bab"),
    "Checkpoints": (("checkpoints",), "#c994c7"),
}
_REST = "Test, probes, other"


@_plots.styled
def training_speed(evidence: Evidence) -> Html:
    """Training time, time to target, ratios, where the time went, and the arithmetic achieved."""
    if not evidence.experiments:
        return Html()
    times = [
        Measure("Total training (s)", Figure.THROUGHPUT, lambda run: run.result.history[-1].elapsed_s),
        Measure(
            "Mean epoch (s)", Figure.THROUGHPUT, lambda run: float(np.mean([e.train_s for e in run.result.history]))
        ),
        m.THROUGHPUT,
        Measure("Mean batch (ms)", Figure.STEP, lambda run: run.result.timing.step_ms.mean),
        Measure("Min batch (ms)", Figure.STEP, lambda run: run.result.timing.step_ms.min),
        Measure("Max batch (ms)", Figure.STEP, lambda run: run.result.timing.step_ms.max),
        Measure("Warm-up (s)", Figure.THROUGHPUT, lambda run: run.result.timing.parts_s.get("warm_up")),
    ]
    caption = (
        "Training time. Throughput is real samples over the epochs' wall time. The total adds validation and "
        "checkpoints but not warm-up. Batch times come from a separate, synchronised probe."
    )
    return join(
        heading("Training speed"),
        m.measure_table("training-time", caption, evidence.series, times),
        _target_table(evidence),
        m.ratio_table("training-ratios", evidence.experiments, [m.THROUGHPUT, m.TO_TARGET]),
        [
            m.seed_dots("training-seeds", experiment, [m.THROUGHPUT, m.TO_TARGET, m.MIOU])
            for experiment in evidence.drawn
        ],
        map(_against_time, evidence.drawn),
        _breakdown(evidence),
        _arithmetic(evidence),
        _scaling(evidence),
        _kernels(evidence),
    )


def _target_table(evidence: Evidence) -> Html:
    samples = Measure("", Figure.TARGET, lambda run: (run.to_target() or (None, None))[1], decimals=0)
    cold = Measure(
        "", Figure.TARGET, lambda run: (m.TO_TARGET.read(run) or 0) + run.result.timing.parts_s.get("warm_up", 0)
    )
    rows: list[list[Entry]] = [
        [
            series.label,
            cell(experiment.target_miou, decimals=3),
            f"{sum(m.TO_TARGET.read(run) != float('inf') for run in series.runs)} of {len(series.runs)}",
            *(measure.of(series) for measure in (m.TO_TARGET, cold, samples)),
        ]
        for experiment in evidence.experiments
        for series in experiment.series
        if experiment.target_miou is not None
    ]
    caption = (
        "Time and samples to the target, which is the same for every device and is checked after each epoch. "
        "From five seeds one miss is trimmed as the slowest; otherwise a miss leaves no figure."
    )
    columns = ["Run", "Target mIoU", "Seeds that reached it", "Time (s)", "With warm-up (s)", "Samples"]
    return (
        table("time-to-target", caption, columns, rows)
        if rows
        else paragraph("There is no time to target: no reference run gives a target, and target_miou is not set.")
    )


def _against_time(experiment: Experiment) -> Html:
    figure, (axis,) = _plots.canvas(2.8)
    for series in experiment.series:
        for run in series.runs:
            history = run.result.history
            line = m.look(series).get_linestyle()
            axis.plot(
                [e.elapsed_s for e in history],
                [e.val.mean_iou for e in history],
                color=series.colour,
                linestyle=line,
                marker=".",
                linewidth=1,
                alpha=0.8,
            )
    keys = [m.line_key(series) for series in experiment.series]
    if experiment.target_miou is not None:
        axis.axhline(experiment.target_miou, color="black", linestyle=":", linewidth=1)
        keys.append(_plots.key("target", "black", line=":"))
    ends = [run.result.history[-1].elapsed_s for run in experiment.runs]
    if max(ends) > 10 * min(ends):
        _plots.log_axis(axis, "x")
    else:
        axis.set_xlim(left=0)
    axis.set(xlabel="Wall time since the first step (s)", ylabel="Validation mIoU")
    _plots.legend(figure, keys)
    return _plots.finish(
        "quality-against-time", f"{experiment.prefix}Quality against wall time, a line a seed.", figure
    )


def _breakdown(evidence: Evidence) -> Html:
    everyone = evidence.series
    rows = []
    for series in everyone:
        timings = [run.result.timing for run in series.runs]
        parts = [
            float(np.mean([sum(t.parts_s.get(name, 0) for name in names) for t in timings]))
            for names, _ in _PARTS.values()
        ]
        total = float(np.mean([timing.total_s for timing in timings]))
        rows.append([*parts, max(0.0, total - sum(parts)), total])
    figure, (axis,) = _plots.canvas(min(8.5, 1.1 + 0.25 * len(everyone)))
    shares = 100 * np.array(rows)[:, :-1] / np.array(rows)[:, -1:]
    colours = {title: colour for title, (_, colour) in _PARTS.items()} | {_REST: "#f0f0f0"}
    for at, colour in enumerate(colours.values()):
        axis.barh(
            range(len(everyone)),
            shares[:, at],
            left=shares[:, :at].sum(1),
            color=colour,
            edgecolor="white",
            linewidth=0.4,
        )
    _plots.name_rows(axis, [series.label for series in everyone])
    axis.set(xlim=(0, 100), xlabel="Share of the run's wall time (%)")
    figure.legend(
        handles=[Patch(color=colour, label=title) for title, colour in colours.items()],
        loc="outside lower center",
        ncols=4,
    )
    caption = (
        "Seconds in each part, as plain means over seeds, so that the parts add up to the whole. Waiting for data is"
        " the host's wait; a card may still be working through earlier steps meanwhile."
    )
    cells: list[list[Entry]] = [
        [series.label, *(cell(value, decimals=1) for value in row)] for series, row in zip(everyone, rows, strict=True)
    ]
    return join(
        _plots.finish("time-breakdown", "Where the wall time went.", figure),
        table("time-parts", caption, ["Run", *colours, "Whole"], cells),
    )


def _arithmetic(evidence: Evidence) -> Html:
    rows: list[list[Entry]] = []
    for series in evidence.series:
        model = series.first.model
        if not (model.train_flops and model.forward_flops):
            continue
        training = m.THROUGHPUT.of(series, model.train_flops / 1e12 / series.cards)
        matrix = Measure("", Figure.STEP, lambda run: run.result.timing.matrix_tflops).of(series)
        peak = series.card.peak(series.first.recipe.precision) if series.card else None
        shares = [
            percent(training.value / limit if training.value and limit else None, training.flags)
            for limit in (matrix.value, peak and peak[0])
        ]
        vendor = Cell(peak[0], f"{peak[0]:,g} ({peak[1]})") if peak else None
        rows.append(
            [series.label, training, m.INFERENCE.of(series, model.forward_flops / 1e12), matrix, vendor, *shares]
        )
    columns = [
        "Run",
        "Training",
        "Inference",
        "Measured matrix rate",
        "Vendor peak",
        "Training over matrix rate (%)",
        "Training over peak (%)",
    ]
    return table(
        "tflops",
        "Arithmetic achieved on one card, in TFLOP/s, from counted FLOPs. The matrix rate is one large product, timed"
        " in the same run.",
        columns,
        rows,
    )


def _scaling(evidence: Evidence) -> Html:
    rows: list[list[Entry]] = []
    hours = Measure("", Figure.THROUGHPUT, lambda run: run.result.history[-1].elapsed_s * run.result.run.cards / 3600)
    for experiment in evidence.experiments:
        for series in experiment.series:
            alike = [
                other for other in experiment.series if (other.device, other.recipe) == (series.device, series.recipe)
            ]
            if len(alike) > 1 or series.cards > 1:
                base = min(alike, key=lambda other: other.cards)
                lead, flags = m.THROUGHPUT.lead(series, base) if base is not series else (None, ())
                efficiency = m.ratio_cell(lead, flags, 100 * base.cards / series.cards)
                rows.append([series.label, series.cards, m.THROUGHPUT.of(series), *efficiency, hours.of(series)])
    caption = (
        "Data-parallel scaling at a fixed global batch. Efficiency is the speed-up over the fewest cards that ran,"
        " divided by the rise in cards."
    )
    return table(
        "scaling",
        caption,
        ["Run", "Cards", "Samples/s", "Efficiency (%)", "95% interval", "Card-hours of training"],
        rows,
    )


def _kernels(evidence: Evidence) -> Html:
    rows: list[list[Entry]] = [
        [series.label, kernel.name, kernel.ms_per_step, percent(kernel.share)]
        for series in evidence.series
        for kernel in series.first.kernels[:6]
    ]
    return table(
        "kernels",
        "The costliest kernels of a training step, from the first seed's profiler trace.",
        ["Run", "Kernel", "Time a step (ms)", "Share (%)"],
        rows,
    )
