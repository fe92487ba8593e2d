"""One entrant over another, as they ran, and what follows: scaling and break-even prices. No verdict rests on these."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from segbench_lib.analysis._contests import contests, current
from segbench_lib.analysis._judge import QUESTIONS, Judge, Run, Side
from segbench_lib.analysis._read import frame

if TYPE_CHECKING:
    from segbench_lib.analysis._evidence import Evidence

MOST_BREAK_EVEN_ROWS = 24  # or one for each entrant


def pairs(runs: list[Run], judge: Judge) -> pd.DataFrame:
    """Pairs that differ in recipe, setup or cards alone, as they ran. Above 1, `entrant` is better."""
    rows = []
    for contest in contests(current(runs), lambda run: run["experiment"]):
        questions = ("training_speed", "time_to_target", "inference_speed", "latency")
        sides = {name: [Side(name, found, q, judge.taints) for q in questions] for name, found in contest.items()}
        for one, other in itertools.permutations(contest, 2):
            common = {key: contest[one][0][key] == contest[other][0][key] for key in ("recipe", "setup", "cards")}
            if sum(common.values()) >= 2:
                row = {"entrant": one, "against": other} | {f"same_{key}": same for key, same in common.items()}
                for question, a, b in zip(questions, sides[one], sides[other], strict=True):
                    row |= dict(_ratio(question, a, b, judge))
                rows.append(row)
    shared = dict.fromkeys(["same_recipe", "same_setup", "same_cards"], bool)
    return frame(rows, "entrant", "against", *shared).astype(shared | {"entrant": str, "against": str})


def _ratio(question: str, one: Side, other: Side, judge: Judge) -> Iterator[tuple[str, Any]]:
    is_timed = all(side.used and not side.mostly_misses for side in (one, other))
    lead = one.lead(other).exp() if is_timed else (None,) * 3
    yield from zip((question, f"{question}_low", f"{question}_high"), lead, strict=True)
    checks = [
        check for side in (one, other) for check in judge.taints.pool(side.used, QUESTIONS[question].column).checks
    ]
    yield f"{question}_flags", tuple(dict.fromkeys(checks))


def against_base(evidence: "Evidence") -> pd.DataFrame:
    """Each device against the first of its recipe, and `tuned` against `reference` on each device."""
    ratios, entrants = evidence._ratios, evidence._entrants[~evidence._entrants.is_replaced]
    bases = entrants.drop_duplicates(["experiment", "recipe", "cards"]).index
    references = entrants.index[entrants.recipe == "reference"]
    between_devices = ratios[ratios.same_cards & ratios.same_recipe & ratios.against.isin(bases)]
    return pd.concat(
        [between_devices, ratios[ratios.same_cards & ~ratios.same_recipe & ratios.against.isin(references)]]
    )


def scaling(evidence: "Evidence") -> pd.DataFrame:
    """`training_speed` is the efficiency in per cent: the speed-up over the fewest cards, over the rise in cards."""
    alike = ["experiment", "setup", "recipe"]
    rows = evidence._described(["train_samples_per_s", "card_hours"], ["setup", "recipe", "cards"])
    rows = rows[rows.groupby(alike).cards.transform("max") > 1].sort_values([*alike, "cards"])
    bases = rows.groupby(alike)[["entrant", "cards"]].transform("first")
    rows = rows.assign(against=bases.entrant).merge(evidence._ratios, how="left")
    return _times(rows, {"training_speed": 100 * bases.cards.to_numpy() / rows.cards})


def break_even(evidence: "Evidence") -> pd.DataFrame:
    """The hourly price at which one device's work costs as much as another's. A known price is the yardstick."""
    prices = evidence.by_entrant(["usd_per_hour", "card_usd_per_hour"]).set_index("entrant")
    order = prices.usd_per_hour[::-1].isna().astype(int).rank(method="first")
    ratios = evidence._ratios[evidence._ratios.same_recipe & evidence._ratios.same_cards]
    ratios = ratios[ratios.entrant.map(order) > ratios.against.map(order)]
    place = ratios.against.map(order).groupby(ratios.entrant).rank()
    ratios = ratios[place <= max(1, MOST_BREAK_EVEN_ROWS // max(1, ratios.entrant.nunique()))]
    price, card_price = (
        ratios.against.map(prices[name]).astype(float) for name in ("usd_per_hour", "card_usd_per_hour")
    )
    scales = {"training_speed": price, "time_to_target": price, "inference_speed": card_price}
    return _times(ratios.assign(price=price), {name: scale.fillna(1) for name, scale in scales.items()})


def worth(evidence: "Evidence") -> dict[str, dict[str, Any]]:
    """For each experiment, what an hour of training on the fastest machine without a price is worth.

    Both sides are at their best recipe: beside a rival's slower one, a machine would seem worth too much.
    """
    entrants = evidence._described(["train_samples_per_s", "usd_per_hour"], ["setup", "barred"])
    found = {}
    for choice in evidence.choices.itertuples():
        if (choice.question, choice.blocked_by) != ("training_cost", "no price"):
            continue
        passed = entrants[entrants.entrant.isin(choice.entrants) & (entrants.barred == "")]
        best = passed.sort_values("train_samples_per_s", ascending=False).drop_duplicates("setup")
        prices, ratios = best.set_index("entrant").usd_per_hour, evidence._ratios
        rows = ratios[ratios.entrant.isin(prices.index[prices.isna()][:1]) & ratios.against.isin(prices.index)]
        if len(rows):
            price = rows.against.map(prices)
            rows = _times(rows.assign(price=price, lacks_price=price.isna()), {"training_speed": price.fillna(1)})
            found[choice.experiment] = rows.sort_values(["lacks_price", "training_speed"]).iloc[0].to_dict()
    return found


def _times(ratios: pd.DataFrame, scales: dict[str, Any]) -> pd.DataFrame:
    columns = {f"{name}{end}": scale for name, scale in scales.items() for end in ("", "_low", "_high")}
    return ratios.assign(**{column: ratios.get(column, np.nan) * scale for column, scale in columns.items()})
