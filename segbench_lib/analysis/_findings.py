"""The checks that each run met or failed."""

from collections import defaultdict
from collections.abc import Iterable

from segbench_lib._errors import some
from segbench_lib._units import plural
from segbench_lib.analysis._checks import CHECKS, Figure, Flag
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._html import Html, bullets, heading, join, listing, paragraph, table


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
            f"Each of the {plural(len(runs), 'record')} went through {len(CHECKS)} checks. A flag names the figures"
            " that it taints. Where only some seeds are tainted, the tables and the verdict use the others; where all"
            " are, the figure is shown with † and kept out of the verdict."
        ),
        table("checks", "The checks.", ["Check", "Looks for", "Outcome"], outcomes),
        findings_table(
            "flags", "What the checks found. Where several runs share a line, the finding is the first one's.", findings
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
        seeds = defaultdict[str, list[int]](list)
        for label, seed, _ in found:
            seeds[label] += [] if seed is None else [seed]
        who = "; ".join(
            label + f" (seed{'s' * (len(numbers) > 1)} {some(numbers, 6)})" * bool(numbers)
            for label, numbers in seeds.items()
        )
        rows.append([check, who, found[0][2].finding, listing(figure.value for figure in taints) or "nothing: a note"])
    return table(name, caption, ["Check", "Runs", "Finding", "Taints"], rows)
