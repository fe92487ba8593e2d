"""What a run costs, in energy and in money."""

import itertools

import numpy as np

from segbench_lib.analysis import _measures as m
from segbench_lib.analysis import _plots
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import Evidence, Run, Series
from segbench_lib.analysis._html import Entry, Html, cell, heading, join, listing, paragraph, table
from segbench_lib.analysis._measures import Measure


@_plots.styled
def energy_and_cost(evidence: Evidence) -> Html:
    """The cards' energy, power and clocks; cost from the hardware table; break-even prices."""
    if not evidence.experiments:
        return Html()
    return join(heading("Energy and cost"), _energy(evidence), _cost(evidence), _break_even(evidence))


def _joules(run: Run) -> float | None:
    return run.result.energy.train_j if run.result.energy else None


def _reading(name: str, run: Run) -> list[float]:
    readings = run.result.energy.readings if run.result.energy else []
    return [value for reading in readings if (value := getattr(reading, name)) is not None]


def _energy(evidence: Evidence) -> Html:
    metered = [series for series in evidence.series if any(run.result.energy for run in series.runs)]
    unmetered = dict.fromkeys(series.device for series in evidence.series if series not in metered)
    missing = (
        paragraph(f"Energy was not measured on {listing(unmetered)}: no card's meter could be read.")
        if unmetered
        else None
    )
    if not metered:
        return join(missing)

    def summary(title: str, name: str, scale: float = 1) -> Measure:
        return Measure(
            title, Figure.ENERGY, lambda run: scale * float(np.mean(found)) if (found := _reading(name, run)) else None
        )

    measures = [
        Measure("Energy (Wh)", Figure.ENERGY, lambda run: (joules := _joules(run)) and joules / 3600),
        Measure(
            "A sample (J)",
            Figure.ENERGY,
            lambda run: (joules := _joules(run)) and joules / sum(e.samples for e in run.result.history),
        ),
        summary("Mean power (W)", "power_w"),
        summary("Mean clock (MHz)", "clock_mhz"),
        summary("Throttled (% of readings)", "throttled", 100),
    ]
    figure, axes = _plots.canvas(2.5, columns=2)
    for axis, (name, title) in zip(axes, (("power_w", "Power (W)"), ("clock_mhz", "Clock (MHz)")), strict=True):
        for series in metered:
            energy = next(run.result.energy for run in series.runs if run.result.energy)
            times, values = (
                [r.at_s for r in energy.readings],
                np.array([getattr(r, name) for r in energy.readings], float),
            )
            axis.plot(times, values, color=series.colour, linestyle=m.look(series).get_linestyle(), linewidth=1)
        axis.set(xlabel="Time in training (s)", ylabel=title, ylim=(0, None))
    _plots.legend(figure, [m.line_key(series) for series in metered])
    caption = (
        "Energy of training and validation, card only: the host, its memory and cooling are left out. Energy sums all"
        " cards; power and clock are the first card's."
    )
    return join(
        m.measure_table("energy", caption, metered, measures),
        _plots.finish(
            "power", "Power and clock over each first seed's training. A falling clock is throttling.", figure
        ),
        missing,
    )


def _price(series: Series) -> float | None:
    return series.card.usd_per_hour if series.card else None


def _cost(evidence: Evidence) -> Html:
    rows: list[list[Entry]] = []
    per_million = Measure("", Figure.INFERENCE, lambda run: (rate := m.INFERENCE.read(run)) and 1e6 / rate / 3600)
    for series in evidence.series:
        if series.card and (price := _price(series)):
            source = ", ".join(filter(None, [series.card.price_date, series.card.price_source]))
            rows.append(
                [
                    series.label,
                    cell(price, decimals=2),
                    m.TO_TARGET.of(series, price * series.cards / 3600),
                    per_million.of(series, price),
                    source,
                ]
            )
    unpriced = dict.fromkeys(series.first.environment.hardware for series in evidence.series if not _price(series))
    columns = ["Run", "USD a card-hour", "To the target (USD)", "A million inferences (USD)", "Price date and source"]
    return join(
        table(
            "cost",
            "Cost at the prices of the hardware table, which are inputs, not measurements. Every card's hours are"
            " charged.",
            columns,
            rows,
        ),
        (
            paragraph(
                f"The hardware table has no price for {listing(unpriced)}, so no cost is given. Add one to"
                " params/hardware.yaml."
            )
            if unpriced
            else None
        ),
    )


def _break_even(evidence: Evidence) -> Html:
    rows: list[list[Entry]] = []
    for experiment in evidence.experiments:
        for contest in experiment.contests().values():
            for one, other in itertools.combinations(contest[:5], 2):
                if _price(one) and not _price(other):
                    one, other = other, one
                price = _price(other)
                unit = f"USD, against {price:.2f}" if price else "times the other's price"
                cells = [
                    part
                    for measure in (m.TO_TARGET, m.INFERENCE)
                    for part in m.ratio_cell(*measure.lead(one, other), price or 1)
                ]
                rows.append([one.label, other.device, unit, *cells])
    caption = "Break-even hourly price: below it, the first device does the same work for less than the second."
    if any(experiment.is_small for experiment in evidence.experiments):
        caption += " A small profile does not keep a card busy, so these say little about real work."
    return table(
        "break-even",
        caption,
        ["This", "Against", "Unit", "To the target", "95% interval", "Inference", "95% interval"],
        rows,
    )
