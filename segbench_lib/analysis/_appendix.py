"""The checks that each run met or failed, and every run on its own."""

from collections import defaultdict
from collections.abc import Iterable

from segbench_lib._errors import some
from segbench_lib._units import plural
from segbench_lib.analysis import _measures as m
from segbench_lib.analysis._checks import CHECKS, Figure, Flag
from segbench_lib.analysis._evidence import Evidence, Series
from segbench_lib.analysis._html import Cell, Entry, Html, bullets, heading, join, listing, paragraph, table

_SERIES_A_TABLE = 6


def checks(evidence: Evidence) -> Html:
    """Each validity check, and what it found."""
    runs = evidence.runs
    if not runs:
        return Html()
    outcomes = []
    for name, (question, _) in CHECKS.items():
        flags = [[flag for flag in run.flags if flag.check == name] for run in runs]
        flagged, noted = sum(any(flag.taints for flag in found) for found in flags), sum(map(bool, flags))
        outcome = (
            f"flagged in {flagged} of {len(runs)}"
            if flagged
            else f"noted in {noted} of {len(runs)}"
            if noted
            else "passed"
        )
        outcomes.append([name, question, outcome])
    findings = [
        (series.label, run.result.run.seed, flag)
        for series in evidence.series
        for run in series.runs
        for flag in run.flags
    ]
    notes = defaultdict(list)
    for series in evidence.series:
        for run in series.runs:
            resumed = run.result.timing.resumed_at_epochs
            for note in run.result.notes + [
                f"Restarted after epoch {listing(resumed)}; the gap is not in its times."
            ] * bool(resumed):
                notes[note].append(f"{series.label}, seed {run.result.run.seed}")
    return join(
        heading("Can the figures be trusted?"),
        paragraph(
            f"Each of the {plural(len(runs), 'record')} went through {len(CHECKS)} checks. A flag names the figures that it taints. "
            "Where only some seeds are tainted, the tables and the verdict use the others; where all are, the figure "
            "is shown with † and kept out of the verdict."
        ),
        table("checks", "The checks.", ["Check", "Looks for", "Outcome"], outcomes),
        findings_table(
            "flags",
            "What the checks found. Where several runs share a line, the finding is the first one's.",
            findings,
        ),
        bullets(f"{note} ({some(where, 2)})" for note, where in notes.items()),
    )


def findings_table(name: str, caption: str, findings: Iterable[tuple[str, int | None, Flag]]) -> Html:
    """A line for each check and set of tainted figures; runs that share one are listed together."""
    groups: dict[tuple[str, tuple[Figure, ...], str], list[tuple[str, int | None, Flag]]] = defaultdict(list)
    for label, seed, flag in findings:
        groups[flag.check, flag.taints, flag.finding if seed is None else ""].append((label, seed, flag))
    rows = []
    for (check, taints, _), found in sorted(groups.items(), key=lambda item: list(CHECKS).index(item[0][0])):
        seeds = defaultdict(list)
        for label, seed, _ in found:
            seeds[label] += [] if seed is None else [seed]
        who = "; ".join(
            label + f" (seed{'s' * (len(numbers) > 1)} {some(numbers, 6)})" * bool(numbers)
            for label, numbers in seeds.items()
        )
        rows.append(
            [check, who, found[0][2].finding, listing(figure.value for figure in taints) or "nothing: a note"]
        )
    return table(name, caption, ["Check", "Runs", "Finding", "Taints"], rows)


def appendix(evidence: Evidence) -> Html:
    """Every run's figures, its parity, and where it was made."""
    if not evidence.experiments:
        return Html()
    measures = [m.ACCURACY, m.MIOU, m.THROUGHPUT, m.TO_TARGET, m.INFERENCE, m.LATENCY, m.MEMORY]
    runs: list[list[Entry]] = [
        [series.label, str(run.result.run.seed), *(measure.of_run(run) for measure in measures)]
        for series in evidence.series
        for run in series.runs
    ]
    columns = ["Run", "Outputs", "Inference", "Limit", "Gradients", "Limit"]
    return join(
        heading("Appendix: every run"),
        table("runs", "Every run.", ["Run", "Seed", *(measure.title for measure in measures)], runs),
        _class_tables(evidence),
        table(
            "parity",
            "Parity: the relative error against float64 on the CPU, for the worst seed.",
            columns,
            filter(None, map(_parity_row, evidence.series)),
        ),
        table("provenance", "Provenance.", ["Runs", "Hardware", "Software", "Code"], _provenance(evidence)),
    )


def _class_tables(evidence: Evidence) -> list[Html]:
    tables = []
    for experiment in evidence.drawn:
        for start in range(0, len(experiment.series), _SERIES_A_TABLE):  # a wider table would not fit a page
            shown, rows = experiment.series[start : start + _SERIES_A_TABLE], []
            for at, info in enumerate(experiment.first.data.classes):
                iou = m.Measure("", Figure.QUALITY, lambda run, at=at: run.result.test.per_class_iou[at], 3)  # type: ignore[misc]
                if any(iou.values(series)[0] for series in shown):
                    rows.append(
                        [
                            info.name,
                            sum(experiment.first.test.confusion[at]),
                            *(iou.of(series) for series in shown),
                        ]
                    )
            tables.append(
                table(
                    "class-iou-table",
                    f"{experiment.prefix}Test IoU of each class.",
                    ["Class", "Test pixels", *(series.label for series in shown)],
                    rows,
                )
            )
    return tables


def _parity_row(series: Series) -> list[Entry] | None:
    if not (found := [run.result.parity for run in series.runs if run.result.parity]):
        return None

    def worst(name: str) -> Cell:
        values = [getattr(parity, name) for parity in found]
        return Cell(None, "not finite") if None in values else Cell(max(values), f"{max(values):.1e}")

    return [
        series.label,
        *map(
            worst,
            ("output_error", "inference_error", "output_tolerance", "gradient_error", "gradient_tolerance"),
        ),
    ]


def _provenance(evidence: Evidence) -> list[list[str]]:
    groups = defaultdict(list)
    for series in evidence.series:
        for run in series.runs:
            made_on = run.result.environment
            host = (
                f"{made_on.host_cpu}, {made_on.host_cores} cores, {made_on.threads} threads, {made_on.system}"
            )
            hardware = (
                host
                if made_on.kind == "cpu"
                else f"{made_on.hardware}, driver {made_on.driver or 'unknown'}; host {host}"
            )
            software = ", ".join(f"{name} {version}" for name, version in made_on.versions.items())
            code = f"commit {made_on.commit or 'unknown'}, digest {made_on.code}{', imported' * run.imported}"
            groups[hardware, software, code].append(series.label)
    return [["; ".join(dict.fromkeys(labels)), *key] for key, labels in groups.items()]
