"""Every run on its own: its figures, its parity, and where it was made."""

from collections import defaultdict

from segbench_lib.analysis import _measures as m
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import Evidence, Series
from segbench_lib.analysis._html import Cell, Entry, Html, heading, join, table

_SERIES_A_TABLE = 6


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
            shown, rows = experiment.series[start : start + _SERIES_A_TABLE], list[list[Entry]]()
            for at, info in enumerate(experiment.first.data.classes):
                iou = m.Measure("", Figure.QUALITY, lambda run, at=at: run.result.test.per_class_iou[at], 3)  # type: ignore[misc]
                if any(iou.values(series)[0] for series in shown):
                    rows.append(
                        [info.name, sum(experiment.first.test.confusion[at]), *(iou.of(series) for series in shown)]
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
        *map(worst, ("output_error", "inference_error", "output_tolerance", "gradient_error", "gradient_tolerance")),
    ]


def _provenance(evidence: Evidence) -> list[list[str]]:
    groups = defaultdict(list)
    for series in evidence.series:
        for run in series.runs:
            made_on = run.result.environment
            host = f"{made_on.host_cpu}, {made_on.host_cores} cores, {made_on.threads} threads, {made_on.system}"
            hardware = (
                host
                if made_on.kind == "cpu"
                else f"{made_on.hardware}, driver {made_on.driver or 'unknown'}; host {host}"
            )
            software = ", ".join(f"{name} {version}" for name, version in made_on.versions.items())
            code = f"commit {made_on.commit or 'unknown'}, digest {made_on.code}{', imported' * run.imported}"
            groups[hardware, software, code].append(series.label)
    return [["; ".join(dict.fromkeys(labels)), *key] for key, labels in groups.items()]
