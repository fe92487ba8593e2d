"""What a search for better training settings found, as one more decision."""

import math

from segbench_lib.analysis.advice import Decision
from segbench_lib.analysis.next_steps import NextStep
from segbench_lib.records.trials import disturbed, gain_over_default, is_shown
from segbench_lib.records.tuning import TuningRecord


def tuning_decision(study: TuningRecord) -> Decision:
    """Decide between the default settings and the search's winner, which both ran on the same fresh seeds."""
    default = study.default_judged
    chosen = study.judged[study.winner]
    gain = gain_over_default(default, chosen, study.objective)
    is_slowed = study.objective == "seconds" and disturbed(default) > 0
    if study.winner == "default":
        doubt = "no better settings"
    elif gain is None:
        doubt = "missed in the search"
    else:
        doubt = "disturbed" if is_slowed else "" if is_shown(gain) else "noise"
    name = "the default settings" if study.winner == "default" else "the settings found"
    ratio, low, high = (1 / (1 - share) for share in gain) if gain and not is_slowed else [math.nan] * 3
    return Decision(
        question="tuning",
        outcome="undecided" if doubt else "winner",
        choose=[] if doubt else [name],
        ahead=name,
        against=None if study.winner == "default" else "the default settings",
        ratio=ratio,
        low=low,
        high=high,
        at_least=math.nan,
        doubt=doubt or None,
        reasons={doubt: ["the default settings"]} if doubt else {},
        left_out=[],
        source="search",
        experiment=study.model,
        runs={name: len(chosen)},
        next_step=NextStep("Raise tune.judge_seeds, and search again") if doubt == "noise" else None,
        scores=[],
    )
