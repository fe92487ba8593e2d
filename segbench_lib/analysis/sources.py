"""Which verdict answers a question, where a network has both full runs and a screening.

Their figures are never ranked together, so an answer comes whole from one of them:
1. It must take in every machine that could win. If neither does, the question stays open.
2. The full runs answer if they can.
3. The screening may settle what noise or other work left open in the full runs, unless they contradict it.
"""

from collections.abc import Callable
from dataclasses import dataclass

from segbench_lib.analysis.comparisons import Judged
from segbench_lib.analysis.next_steps import NOISY
from segbench_lib.analysis.sides import COSTS
from segbench_lib.analysis.verdicts import QUALITY_DOUBTS, Judge, Verdict

NOT_COMPARED = "not compared"
DISAGREE = "sources disagree"
# The host that starved a card in real training would do so again, whatever a screening on generated frames shows.
_BEYOND_A_SCREENING = (*QUALITY_DOUBTS, "host-bound")


@dataclass
class RunsAndScreening:
    """The verdicts of the full runs and of the screening, by question."""

    runs: Callable[[str], Judged]
    screening: Callable[[str], Judged]
    judge: Judge

    def answer(self, question: str) -> Judged:
        runs = self.runs(question)
        screening = self.screening(question)
        if question in COSTS:
            return self._on_cost(question, runs, screening)
        runs_suffice = len(runs.setups) > 1 and _could_win(screening) <= runs.setups
        screening_suffices = len(screening.setups) > 1 and _could_win(runs) <= screening.setups
        if runs_suffice:
            is_settled = not runs.verdict.leaders and bool(screening.verdict.leaders)
            return screening if is_settled and screening_suffices and _agree(runs, screening) else runs
        if not screening_suffices:
            return self._left_open(question, NOT_COMPARED)
        return screening if _agree(runs, screening) else self._left_open(question, DISAGREE)

    def _on_cost(self, question: str, runs: Judged, screening: Judged) -> Judged:
        """At some price any machine is the cheapest, so the answer must take in all of them."""
        if runs.setups == screening.setups:  # a cost is then a price over the speed that the page shows
            return screening if self.answer(COSTS[question]).is_screening else runs
        if runs.setups > screening.setups:
            return runs
        if not screening.setups > runs.setups:
            return self._left_open(question, NOT_COMPARED)
        speed = COSTS[question]
        return screening if _agree(self.runs(speed), self.screening(speed)) else self._left_open(question, DISAGREE)

    def _left_open(self, question: str, reason: str) -> Judged:
        """Show every machine's figure, from its full runs if it has any, and choose none."""
        runs = self.runs(question)
        screening = self.screening(question)
        only_screened = {name: own for name, own in screening.comparison.items() if own[0]["setup"] not in runs.setups}
        unscreened = [name for name, own in runs.comparison.items() if own[0]["setup"] not in screening.setups]
        verdict = Verdict(question)
        verdict.limit(reason, unscreened if reason == NOT_COMPARED else only_screened, blocks=True)
        comparison = runs.comparison | only_screened
        self.judge.sides(verdict, comparison, best_of_each=True)
        return Judged(verdict, comparison)


def _could_win(judged: Judged) -> set[str]:
    """Return the setups that a verdict does not show to lose."""
    verdict = judged.verdict
    ruled_out = [*verdict.limits.get("parity", ()), *verdict.limits.get("lower quality", ())]
    names = verdict.leaders or verdict.contenders or [name for name in judged.comparison if name not in ruled_out]
    return {judged.comparison[name][0]["setup"] for name in names}


def _agree(runs: Judged, screening: Judged) -> bool:
    """Say whether the full runs leave room for what the screening found of the machines that both measured."""
    verdict = runs.verdict
    if len(runs.setups) < 2:
        return True
    if verdict.blocked_by in _BEYOND_A_SCREENING:
        return False
    leaders = {screening.comparison[name][0]["setup"] for name in screening.verdict.leaders}
    if leaders & (runs.setups - _could_win(runs)):
        return False
    if verdict.blocked_by not in NOISY or not (verdict.first and verdict.against):
        return True
    # The screening may reverse the full runs' order, but by no more than their interval allows.
    places = list(dict.fromkeys(screening.comparison[name][0]["setup"] for name in screening.verdict.order))
    first, against = (runs.comparison[name][0]["setup"] for name in (verdict.first, verdict.against))
    is_reversed = {first, against} <= set(places) and places.index(against) < places.index(first)
    return not (is_reversed and against in leaders and screening.verdict.low > 1 / verdict.low)
