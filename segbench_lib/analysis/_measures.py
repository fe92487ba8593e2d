"""The figures that are compared, and how seeds become one cell, one ratio or one verdict."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.lines import Line2D

from segbench_lib._units import number
from segbench_lib.analysis import _plots
from segbench_lib.analysis._checks import Figure, tainting
from segbench_lib.analysis._evidence import Experiment, Run, Series
from segbench_lib.analysis._html import Cell, Entry, Html, cell, listing, table
from segbench_lib.analysis._statistics import Ratio, centre, ratio
from segbench_lib.records._result import Latency

GIB = 2**30
LEAST_DIFFERENCE = 1.02  # a smaller lead is a tie, however steady the seeds


@dataclass(frozen=True)
class Measure:
    title: str
    figure: Figure
    read: Callable[[Run], float | None]
    decimals: int | None = None
    lower_is_better: bool = False
    wins: str = ""  # completes "<device> ...", around the ratio and the runner-up
    subject: str = ""

    def clean(self, series: Series) -> list[float]:
        """The values of the seeds that no check has tainted."""
        return [
            value
            for run in series.runs
            if not tainting(run.flags, self.figure) and (value := self.read(run)) is not None
        ]

    def values(self, series: Series) -> tuple[list[float], tuple[str, ...]]:
        """The clean values; where there are none, the tainted ones and their flags."""
        if clean := self.clean(series):
            return clean, ()
        flags = tainting([flag for run in series.runs for flag in run.flags], self.figure)
        return [value for run in series.runs if (value := self.read(run)) is not None], flags

    def of(self, series: Series, scale: float = 1.0) -> Cell:
        values, flags = self.values(series)
        if values and math.isinf(centre(values)):
            return Cell(None, f"{sum(map(math.isinf, values))} of {len(values)} missed", flags)
        return cell(scale * centre(values) if values else None, flags, self.decimals)

    def of_run(self, run: Run) -> Cell:
        value, flags = self.read(run), tainting(run.flags, self.figure)
        return Cell(None, "missed", flags) if value == math.inf else cell(value, flags, self.decimals)

    def lead(self, one: Series, other: Series) -> tuple[Ratio | None, tuple[str, ...]]:
        """How many times better `one` is than `other`."""
        (a, a_flags), (b, b_flags) = self.values(one), self.values(other)
        found = (ratio(b, a) if self.lower_is_better else ratio(a, b)) if a and b else None
        if found and min(len({run.result.run.seed for run in series.runs}) for series in (one, other)) < 2:
            found = Ratio(found.value, None, None)  # repeats of one seed are no sample of seeds
        return found, tuple(dict.fromkeys(a_flags + b_flags))


def latency(run: Run, single: bool, with_transfer: bool = False) -> Latency | None:
    found = sorted(
        (entry for entry in run.result.inference if entry.with_transfer == with_transfer),
        key=lambda entry: entry.batch_size,
    )
    if single:
        return found[0] if found and found[0].batch_size == 1 else None
    return found[-1] if found else None


def gib(size_bytes: float | None) -> float | None:
    return None if size_bytes is None else size_bytes / GIB


def score(title: str, name: str, all_classes: bool = False) -> Measure:
    return Measure(
        title,
        Figure.QUALITY,
        lambda run: getattr(run.result.test.all_classes if all_classes else run.result.test, name),
        3,
    )


def _working_peak(run: Run) -> float | None:
    memory = run.result.memory
    return (
        None if memory.peak_allocated_bytes is None else gib(memory.peak_allocated_bytes - memory.resident_data_bytes)
    )


ACCURACY = score("Pixel accuracy", "pixel_accuracy")
MIOU = score("Test mIoU", "mean_iou")
THROUGHPUT = Measure(
    "Training (samples/s)", Figure.THROUGHPUT, lambda run: run.wall_rate,
    wins="has {ratio} the training throughput of {other}", subject="training throughput",
)  # fmt: skip
TO_TARGET = Measure(
    "Time to target (s)", Figure.TARGET, lambda run: (run.to_target() or (None,))[0], lower_is_better=True,
    wins="reaches the target {ratio} as fast as {other}", subject="time to target",
)  # fmt: skip
INFERENCE = Measure(
    "Inference (samples/s)", Figure.INFERENCE, lambda run: getattr(latency(run, False), "samples_per_s", None),
    wins="has {ratio} the inference throughput of {other}", subject="inference throughput",
)  # fmt: skip
LATENCY = Measure(
    "Latency at batch 1 (ms)", Figure.INFERENCE, lambda run: getattr(latency(run, True, True), "p50_ms", None),
    lower_is_better=True, wins="answers one query {ratio} as fast as {other}", subject="latency at batch 1",
)  # fmt: skip
MEMORY = Measure(
    "Peak memory (GiB)", Figure.MEMORY, _working_peak, lower_is_better=True,
    wins="needs less memory than {other}, by {ratio}", subject="peak memory",
)  # fmt: skip


def rank(
    measure: Measure, contest: Sequence[Series], small: bool, name: Callable[[Series], str]
) -> tuple[Series | None, str]:
    """The winner, if the evidence names one, and a clause that says so or says why not."""
    if measure.figure is Figure.MEMORY:  # a process's memory is not an allocator's
        cards = [series for series in contest if series.first.memory.kind != "process"]
        if len(cards) == 1 and len(contest) > 1:
            return None, "a card's memory and a CPU process's are different measures, so neither is ranked"
        contest = cards or contest
    if small and any(series.first.environment.kind != "cpu" for series in contest):
        return None, "this profile is too small to rank accelerators"
    sound = [series for series in contest if measure.clean(series)]
    flagged = [(series, measure.values(series)[1]) for series in contest if series not in sound]
    aside = listing(f"{name(series)} ({', '.join(flags) or 'not measured'})" for series, flags in flagged)
    if len(sound) < 2:
        if flagged and all("too few seeds" in flags for _, flags in flagged):
            few = "one seed" if min(len(series.runs) for series, _ in flagged) == 1 else "two seeds"
            return None, f"on {measure.subject}, {few} cannot tell"
        return None, f"there is no verdict on {measure.subject} without {aside}"
    aside = f", leaving out {aside}" if flagged else ""
    best, *rest = sorted(sound, key=lambda series: centre(measure.clean(series)), reverse=not measure.lower_is_better)
    if math.isinf(centre(measure.clean(best))):
        return None, f"none reached the target in enough seeds{aside}"
    leads = [(other, lead) for other in rest if (lead := measure.lead(best, other)[0])]
    if not leads:
        missed = listing(f"{name(series)} ({measure.of(series).text})" for series in rest)
        reached = f"{name(best)} reached it, but not every seed of {missed}"
        return None, f"times to target cannot be compared: {reached}{aside}"
    for other, lead in leads:
        if lead.low is None:
            return (
                None,
                (
                    f"on {measure.subject}, one seed cannot tell ({name(best)} leads {name(other)} by"
                    f" {number(lead.value)}×){aside}"
                ),
            )
        if lead.low <= 1 or lead.value < LEAST_DIFFERENCE:
            return (None, f"{measure.subject} is too close to call: {name(best)} leads {name(other)} by {lead}{aside}")
    return best, f"{name(best)} {measure.wins.format(ratio=leads[0][1], other=name(leads[0][0]))}{aside}"


def pairs(experiment: Experiment) -> list[tuple[Series, Series]]:
    """Each device against the first of its recipe, and `tuned` against `reference` on each device."""
    found = []
    for contest in experiment.contests().values():
        base = next((series for series in contest if series.first.environment.kind != "cpu"), contest[0])
        found += [(series, base) for series in contest if series is not base]
    references = {(series.device, series.cards): series for series in experiment.series if series.recipe == "reference"}
    tuned = [series for series in experiment.series if series.recipe == "tuned"]
    return found + [
        (series, references[key]) for series in tuned if (key := (series.device, series.cards)) in references
    ]


def ratio_cell(lead: Ratio | None, flags: tuple[str, ...] = (), scale: float = 1.0) -> list[Cell]:
    """A ratio and its interval, as two cells."""
    if lead is None:
        return [cell(None), cell(None)]
    low, high = (None if end is None else end * scale for end in (lead.low, lead.high))
    return [cell(lead.value * scale, flags), Cell(None, Ratio(lead.value * scale, low, high).interval, flags)]


def ratio_table(name: str, experiments: Sequence[Experiment], measures: Sequence[Measure]) -> Html:
    rows: list[list[Entry]] = [
        [one.label, other.label, *(part for measure in measures for part in ratio_cell(*measure.lead(one, other)))]
        for experiment in experiments
        for one, other in pairs(experiment)
    ]
    columns = [title for measure in measures for title in (f"{measure.subject.capitalize()} (×)", "95% interval")]
    caption = "Ratios, with intervals over seeds. Above 1, the first is better. One seed gives no interval."
    return table(name, caption, ["This", "Against", *columns], rows)


def measure_table(
    name: str, caption: str, series: Sequence[Series], measures: Sequence[Measure], style: str = "plain"
) -> Html:
    rows: list[list[Entry]] = [[one.label, *(measure.of(one) for measure in measures)] for one in series]
    return table(name, caption, ["Run", *(measure.title for measure in measures)], rows, style)


def look(series: Series, line: bool = True) -> Line2D:
    """The colour is the device's; `reference` is hollow and dashed."""
    plain = series.recipe == "reference"
    marker = _plots.MARKERS[int(math.log2(series.cards)) % len(_plots.MARKERS)]
    return _plots.key(series.label, series.colour, marker, ("--" if plain else "-") if line else "", hollow=plain)


def line_key(series: Series) -> Line2D:
    """`look` without its marker."""
    return _plots.key(series.label, series.colour, line=look(series).get_linestyle())


def seed_dots(name: str, experiment: Experiment, measures: Sequence[Measure]) -> Html:
    figure, axes = _plots.canvas(0.7 + 0.3 * len(experiment.series), columns=len(measures), share_y=True)
    for axis, measure in zip(axes, measures, strict=True):
        shown = []
        for row, series in enumerate(experiment.series):
            values = [(run, measure.read(run)) for run in series.runs]
            for tainted, marker in ((False, "o"), (True, "x")):
                dots = [
                    v
                    for run, v in values
                    if v is not None and v < math.inf and bool(tainting(run.flags, measure.figure)) == tainted
                ]
                axis.plot(dots, [row] * len(dots), marker, color=series.colour, alpha=0.7)
                shown += dots
            if (middle := measure.of(series).value) is not None:
                axis.plot([middle], [row], "|", color="black", markersize=11)
            if misses := sum(value == math.inf for _, value in values):
                axis.text(
                    1,
                    row - 0.3,
                    f"{misses} missed",
                    transform=axis.get_yaxis_transform(),
                    ha="right",
                    va="center",
                    size=7,
                )
        if shown and max(shown) > 30 * min(shown) > 0:
            _plots.log_axis(axis, "x")
        elif shown:
            axis.set_xlim(0, 1.1 * max(shown) or 1)
        axis.set_xlabel(measure.title)
    _plots.name_rows(axes[0], [series.label for series in experiment.series])
    return _plots.finish(
        name,
        f"{experiment.prefix}Every seed. The bar is the figure in the tables; a cross is a seed that a check has"
        " tainted.",
        figure,
    )
