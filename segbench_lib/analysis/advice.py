"""What would settle an undecided verdict. Each function takes a row of a table of verdicts.

The sentences are here, and not in the report's templates, because `next_step` is a column of verdicts.json.
"""

import math
from collections.abc import Iterable
from typing import Any

from segbench_lib.units import listing

NOISY = ("noise", "one run", "too few seeds")
SLOWED = ("disturbed", "unsteady", "no step probe")
# The cheapest cure for each other reason. The braces take the configurations that it concerns.
STEPS = {
    "host-bound": "Give {} more workers or a faster host; “make sweep” shows which.",
    "not tuned": "Run the tuned recipe on {}.",
    "less tuning": "Run {} again with the same compile and autotune settings as its rival.",
    "measured differently": "Run {} again with this release (--redo).",
    "small profile": "Run “make screen” on each card to rank its speed, then “make report PROFILE=full”.",
    "no price": "Name each machine (setting: machine), and give its price under “machines” in params/hardware.yaml.",
    "not measured": "Run “make report” for {} in full.",
    "missed target": "Lower target_miou, or train for more epochs.",
    "quality may be lower": "Run more seeds, to show whether {} is worse.",
    "another kind of memory": "Compare two cards.",
    "lower quality": "Use the recipe that keeps the quality.",
    **dict.fromkeys(SLOWED, "Run {} again on a quiet, well-cooled machine (--redo)."),
}
# Looking after every round gives noise many chances to pass for a lead. So a screening stops for a winner only
# if it would still win with an interval this many times as wide. benchmarks/stopping.py counts the false ones.
CAUTION = 2.0


def next_step(verdict: Any) -> str | None:
    """Say what the cheapest thing is that would decide it."""
    reason = verdict.blocked_by
    is_screening = "quality not measured" in verdict.reasons
    if not reason:
        return "Run more seeds to show equal quality." if "quality not shown equal" in verdict.reasons else None
    if reason in NOISY:
        return _more_runs(verdict.question, verdict.runs_needed, is_screening)
    step = STEPS.get(reason, "Run “segbench doctor” on {}, and then run it again (--redo).")
    if reason in SLOWED and is_screening:
        step = "Screen {} again on a quiet, well-cooled machine."
    return step.format(concerned(verdict))


def is_final(verdict: Any, margin: float) -> bool:
    """Say whether more launches of a screening would leave it as it is."""
    if verdict.outcome == "undecided":
        return verdict.blocked_by not in ("one run", "noise", "disturbed", "unsteady")
    if math.isnan(verdict.ratio) or verdict.against in verdict.leaders:  # no rival is left, or all tie
        return True
    return verdict.low * (verdict.low / verdict.ratio) ** (CAUTION - 1) > 1 + margin


def names(verdict: Any, configurations: Iterable[str], last_word: str = "and") -> str:
    """List configurations by their short labels. A machine is named once where all its recipes are meant."""
    meant = list(configurations)
    labels = []
    for name in meant:
        setup = verdict.setups[name]
        recipes = {other for other in verdict.entrants if verdict.setups[other] == setup}
        is_whole_machine = 1 < len(recipes) < len(verdict.entrants) and recipes <= set(meant)
        labels.append(setup if is_whole_machine else verdict.labels[name])
    return listing(dict.fromkeys(labels), last_word)


def concerned(verdict: Any) -> str:
    """List those that its blocking reason concerns. A machine is priced or tuned, not one of its recipes."""
    meant = [name for name in verdict.entrants if name in verdict.limits[verdict.blocked_by]]
    if verdict.blocked_by in ("no price", "not tuned"):
        return listing(dict.fromkeys(verdict.setups[name] for name in meant))
    return names(verdict, meant)


def _more_runs(question: str, runs: int | None, is_screening: bool) -> str:
    """Say how to get the runs that would overcome the noise."""
    if not runs and question == "quality":
        return (
            "Look for a seed that went astray, or train for longer: these seeds vary too much for more of them to "
            "settle it."
        )
    if not runs:
        return (
            "More runs are unlikely to settle it, since the difference is too near the margin for runs that vary this "
            "much."
        )
    if is_screening:
        return f"Run “make screen” again on each machine, for about {runs} launches of each in all."
    if question in ("quality", "time_to_target"):
        return f"Run about {runs} seeds of each (setting: seeds)."
    return f"Run “make screen” on each machine, which takes minutes; or about {runs} seeds of each (setting: seeds)."
