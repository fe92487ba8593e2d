"""The first page and the closing discussion. Every sentence is computed."""

from collections import defaultdict
from collections.abc import Sequence

from segbench_lib._errors import some
from segbench_lib._units import duration, number, plural
from segbench_lib.analysis import _measures as m
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import MOST_DRAWN, Evidence, Experiment, Run, Series, settings_of
from segbench_lib.analysis._html import Html, bullets, heading, join, listing, paragraph, title
from segbench_lib.analysis._statistics import centre

_VERDICTS = {"Training": (m.TO_TARGET, m.THROUGHPUT), "Inference": (m.INFERENCE, m.LATENCY), "Memory": (m.MEMORY,)}
_TURNAROUND = m.Measure(
    "", Figure.THROUGHPUT, lambda run: run.result.timing.parts_s.get("warm_up", 0) + run.result.history[0].elapsed_s,
    lower_is_better=True, wins="gets through warm-up and a first epoch {ratio} as fast as {other}",
    subject="the time to a first epoch",
)  # fmt: skip


def summary(evidence: Evidence) -> Html:
    """The title, the verdicts, what limits them, and the headline figures."""
    dates = [run.result.run.finished_at for run in evidence.runs]
    dates += [record.finished_at or "" for record in evidence.sweeps] + [
        record.finished_at for record in evidence.tunings
    ]
    byline = f"segbench, profile '{evidence.name}'" + f"; last measured {max(dates, default='')[:10]}" * bool(dates)
    verdicts = [line for experiment in evidence.drawn for line in _verdicts(experiment)]
    headline = m.measure_table(
        "headline",
        "Headline figures: the mean over seeds, trimmed if five or more. Latency is the median with host transfer; "
        "memory leaves out resident data.",
        evidence.series,
        [m.MIOU, m.ACCURACY, m.THROUGHPUT, m.TO_TARGET, m.INFERENCE, m.LATENCY, m.MEMORY],
        style="headline",
    )
    return join(
        title("Semantic segmentation: which hardware?", byline),
        heading("Summary"),
        [paragraph(_describe(experiment)) for experiment in evidence.drawn] or paragraph(_without_runs(evidence)),
        bullets(verdicts, "verdict"),
        bullets(_cautions(evidence), "caution"),
        headline,
    )


def discussion(evidence: Evidence) -> Html:
    """What to choose for each use."""
    if not evidence.experiments:
        return Html()
    parts = []
    for experiment in evidence.drawn:
        single = [
            series for series in experiment.series if series.cards == min(other.cards for other in experiment.series)
        ]
        recipe = "tuned" if any(series.recipe == "tuned" for series in single) else single[0].recipe
        contest = [series for series in single if series.recipe == recipe]
        plain = [series for series in single if series.recipe == "reference"] or contest
        uses = {
            "Prototyping": _recommend(experiment, plain, _TURNAROUND, "s to a first epoch"),
            "High-throughput inference": _recommend(experiment, contest, m.INFERENCE, "samples/s"),
            "Low latency": _recommend(experiment, contest, m.LATENCY, "ms a query"),
            "Scaling up": f"{_recommend(experiment, contest, m.THROUGHPUT, 'samples/s')} {_room(experiment, contest)}",
        }
        parts.append(bullets((f"{experiment.prefix}{use}.", text) for use, text in uses.items()))
    scope = paragraph(
        "These follow from the figures above that pass their checks. They hold for this network, data and software; "
        "prototyping is judged under the recipe that compiles least, the other uses under the fastest."
    )
    return join(heading("Discussion and recommendations"), scope, parts)


def _describe(experiment: Experiment) -> str:
    first = experiment.first
    devices = dict.fromkeys(
        series.device if "(" in series.device else f"{series.device} ({series.first.environment.hardware})"
        for series in experiment.series
    )
    data = first.data.name if first.data.origin == "generated" else f"the dataset {first.data.name}"
    imported = sum(run.imported for run in experiment.runs)
    return (
        f"{experiment.prefix}{plural(len(experiment.runs), 'measured run')}{f' ({imported} imported)' * bool(imported)}"
        f" of {first.model.name} ({first.model.parameters:,} parameters), {plural(len(first.history), 'epoch')} each,"
        f" on {listing(devices)}. Data: {data}, {first.data.frames:,} frames."
    )


def _without_runs(evidence: Evidence) -> str:
    held = ["a sweep"] * bool(evidence.sweeps) + ["a tuning study"] * bool(evidence.tunings) + ["the published study"]
    return (
        f"No training run has finished here, so there is no verdict on hardware. This report covers {listing(held)}. "
        "To add runs, use `make report` or the notebook 02_train."
    )


def _verdict(experiment: Experiment, measures: Sequence[m.Measure]) -> str:
    measures = [measure for measure in measures if any(measure.values(series)[0] for series in experiment.series)]
    if not measures:
        return "Not measured."
    clauses = {
        recipe: "; ".join(
            dict.fromkeys(m.rank(measure, contest, experiment.is_small, lambda s: s.device)[1] for measure in measures)
        )
        for recipe, contest in experiment.contests().items()
        if len(contest) > 1
    }
    if len(set(clauses.values())) == 1 and len(clauses) > 1:
        return _sentence(next(iter(clauses.values())))
    if clauses:
        return " ".join(f"Under {recipe}, {clause}." for recipe, clause in clauses.items())
    for recipes in m.pairs(experiment)[:1]:
        return _sentence("; ".join(m.rank(measure, recipes, False, lambda s: s.recipe)[1] for measure in measures))
    return "Nothing to compare."


def _verdicts(experiment: Experiment) -> list[tuple[str, str]]:
    found = {topic: _verdict(experiment, measures) for topic, measures in _VERDICTS.items()}
    if all(len(contest) == 1 for contest in experiment.contests().values()):
        devices = dict.fromkeys(series.device for series in experiment.series)
        why = f"Only {listing(devices)} ran" if len(devices) == 1 else "No recipe ran on two devices"
        recipes = "".join(
            f" The lines below compare the recipes on {one.device}." for one, _ in m.pairs(experiment)[:1]
        )
        found = {"Hardware": f"{why}, so no hardware is ranked.{recipes}"} | found
    return [(f"{experiment.prefix}{topic}.", text) for topic, text in found.items()]


def _sentence(clause: str) -> str:
    """Names of devices and recipes keep their case."""
    starts = ("this ", "there ", "on ", "a ", "none ", "time", "training ", "inference ", "latency ", "peak ")
    return f"{clause[0].upper()}{clause[1:]}." if clause.startswith(starts) else f"{clause}."


def _cautions(evidence: Evidence) -> list[tuple[str, str]]:
    found = [(f"{failure.name} failed.", f"{failure.reason} See {failure.notebook}.") for failure in evidence.failures]
    found += [("A record was left out.", problem) for problem in evidence.unreadable]
    if len(evidence.experiments) > 1:
        settings = [settings_of(experiment.first) for experiment in evidence.experiments]
        differing = [key for key in settings[0] if any(other[key] != settings[0][key] for other in settings)]
        drawn = f" Only the first {MOST_DRAWN} have verdicts and figures." * (len(settings) > MOST_DRAWN)
        found.append(
            (
                "Not comparable.",
                (
                    f"The records form {len(settings)} experiments that differ in {listing(differing)}. They are never"
                    f" ranked together.{drawn}"
                ),
            )
        )
    for experiment in evidence.drawn:
        if len({run.result.environment.code for run in experiment.runs}) > 1:
            found.append(
                (
                    f"{experiment.prefix}Different code.",
                    "These runs were made with different versions of the training code.",
                )
            )
    if any(run.result.data.origin == "generated" for run in evidence.runs):
        found.append(("Generated data.", "Scores on generated scenes say nothing about real streets."))
    if small := [experiment for experiment in evidence.drawn if experiment.is_small]:
        work = number(max(experiment.step_flops or 0 for experiment in small) / 1e9)
        found.append(
            (
                "A small profile.",
                (
                    f"A step is {work} GFLOP, which cannot keep an accelerator busy. To choose between cards, use"
                    " PROFILE=full."
                ),
            )
        )
    flagged, tainted = defaultdict[str, set[Run]](set), defaultdict[str, set[Figure]](set)
    for run in evidence.runs:
        for flag in (flag for flag in run.flags if flag.taints):
            flagged[flag.check].add(run)
            tainted[flag.check].update(flag.taints)
    for check, runs in flagged.items():
        figures = listing(figure.value for figure in Figure if figure in tainted[check])
        found.append(
            (
                f"Flagged: {check}.",
                (
                    f"In {len(runs)} of {plural(len(evidence.runs), 'run')}, this taints {figures}."
                    " They are marked † and"
                    " kept out of the verdict."
                ),
            )
        )
    return found


def _recommend(experiment: Experiment, contest: list[Series], measure: m.Measure, unit: str) -> str:
    def figure(series: Series) -> str:
        clean = measure.clean(series)
        return f"{number(centre(clean))} {unit}, {series.recipe}" if clean else "no figure that passes its checks"

    if len(contest) == 1:
        return f"No choice to make: only {contest[0].device} ran ({figure(contest[0])})."
    winner, clause = m.rank(measure, contest, experiment.is_small, lambda series: series.device)
    return f"Choose {winner.device} ({figure(winner)}): {clause}." if winner else f"No recommendation: {clause}."


def _room(experiment: Experiment, contest: list[Series]) -> str:
    headroom = m.Measure("", Figure.MEMORY, lambda run: m.gib(run.result.memory.headroom_bytes))
    free = [
        f"{series.device} has {number(centre(values))} GiB" for series in contest if (values := headroom.clean(series))
    ]
    hours = [
        f"{series.device} {duration(centre(values))}"
        for series in contest
        if (values := m.TO_TARGET.clean(series)) and centre(values) < float("inf")
    ]
    several = any(series.cards > 1 for series in experiment.series)
    return " ".join(
        filter(
            None,
            [
                f"Time to target: {some(hours)}." if hours else None,
                f"For larger batches or networks, {listing(free)} to spare." if free else None,
                "Scaling over cards is in the training section."
                if several
                else "Scaling over several cards was not measured (setting: cards).",
            ],
        )
    )
