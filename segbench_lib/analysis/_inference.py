"""Inference throughput and latency."""

import numpy as np

from segbench_lib.analysis import _measures as m
from segbench_lib.analysis import _plots
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import Evidence, Experiment, Run, Series
from segbench_lib.analysis._html import Cell, Entry, Html, cell, heading, join, table
from segbench_lib.analysis._measures import Measure


@_plots.styled
def inference_speed(evidence: Evidence) -> Html:
    """Throughput and latency at batch 1 and at the training batch."""
    if not evidence.experiments:
        return Html()
    rows: list[list[Entry]] = []
    for series in evidence.series:
        for entry in series.first.inference:
            figures = [
                _latency_cell(series, entry.batch_size, entry.with_transfer, name)
                for name in ("samples_per_s", "p50_ms", "p90_ms", "p99_ms")
            ]
            rows.append([series.label, entry.batch_size, "yes" if entry.with_transfer else "no", *figures])
    caption = (
        "Inference time, from uint8 crops to labels, one query at a time on one card. A percentile needs enough "
        "queries in every seed: 10 for p50, 64 for p90 and 662 for p99 (setting: latency_seconds)."
    )
    columns = ["Run", "Batch", "Host transfer", "Samples/s", "p50 (ms)", "p90 (ms)", "p99 (ms)"]
    test_pass = Measure("Test pass (samples/s)", Figure.INFERENCE, lambda run: run.result.timing.test_samples_per_s)
    return join(
        heading("Inference speed"),
        table("inference-time", caption, columns, rows),
        m.ratio_table("inference-ratios", evidence.experiments, [m.INFERENCE, m.LATENCY]),
        [
            m.seed_dots("inference-seeds", experiment, [m.INFERENCE, m.LATENCY, test_pass])
            for experiment in evidence.drawn
        ],
        map(_latencies, evidence.drawn),
    )


def _latency_cell(series: Series, batch_size: int, with_transfer: bool, name: str) -> Cell:
    def read(run: Run) -> float | None:
        matches = (e for e in run.result.inference if (e.batch_size, e.with_transfer) == (batch_size, with_transfer))
        return getattr(next(matches, None), name, None)

    return cell(None) if None in map(read, series.runs) else Measure("", Figure.INFERENCE, read).of(series)


def _latencies(experiment: Experiment) -> Html:
    timed = [series for series in experiment.series if series.first.inference]
    if not timed:
        return Html()
    figure, axes = _plots.canvas(2.5, columns=2, share_y=True)
    for axis, single in zip(axes, (True, False), strict=True):
        for series in timed:
            entries = [entry for run in series.runs if (entry := m.latency(run, single, with_transfer=True))]
            if entries:
                times = np.concatenate([entry.latencies_ms for entry in entries])
                shares = np.linspace(0, 100, 201)
                axis.plot(
                    np.percentile(times, shares), shares, color=series.colour, linestyle=m.look(series).get_linestyle()
                )
        axis.set(xlabel="Latency (ms)", title="Batch 1" if single else "Training batch")
        if axis.lines:
            _plots.log_axis(axis, "x")
    axes[0].set_ylabel("Queries answered (%)")
    _plots.legend(figure, [m.line_key(series) for series in timed])
    return _plots.finish(
        "latency", f"{experiment.prefix}Latency distributions with host transfer, all seeds pooled.", figure
    )
