"""When a screening may stop."""

import math
from typing import Any

from segbench_lib.analysis.best_case import is_quiet
from segbench_lib.analysis.evidence import Evidence

# Looking after every round gives noise many chances to pass for a lead. So a screening stops for a winner only
# if it would still win with an interval this many times as wide. benchmarks/stopping.py counts the false ones.
CAUTION = 2.0


def is_settled(evidence: Evidence, since: str) -> bool:
    """Say whether more launches are of no use to the configurations that have had one since this time."""
    results = evidence.results
    launches = results[(results.kind == "screening") & ~results.imported & (results.finished_at >= since)]
    launched = set(launches.entrant)
    quiet = launches[is_quiet(launches.training_signs) & is_quiet(launches.inference_signs)]
    return launched == set(quiet.entrant) and all(
        is_final(verdict, evidence.rules.speed_margin)
        for verdict in [*evidence.verdicts.itertuples(), *evidence.choices.itertuples()]
        if verdict.question in ("training_speed", "inference_speed", "latency") and launched & set(verdict.entrants)
    )


def is_final(verdict: Any, margin: float) -> bool:
    """Say whether more launches would leave a verdict as it is."""
    if verdict.outcome == "undecided":
        return verdict.blocked_by not in ("one run", "noise", "disturbed", "unsteady")
    if math.isnan(verdict.cautious_ratio):  # no rival is left, or all tie
        return True
    return verdict.cautious_low * (verdict.cautious_low / verdict.cautious_ratio) ** (CAUTION - 1) > 1 + margin
