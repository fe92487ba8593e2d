"""What follows from the speed ratios: scaling over cards, and break-even prices. No verdict rests on these."""

from typing import Any

import numpy as np
import pandas as pd

from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.tables import Row

MOST_BREAK_EVEN_ROWS = 24  # or one for each configuration


def against_base(evidence: Evidence) -> pd.DataFrame:
    """Return the ratios of each device to the first of its recipe, and of `tuned` to `reference` on each device."""
    ratios = evidence.ratios[evidence.ratios.same_cards]
    current = evidence.configurations[~evidence.configurations.is_replaced]
    firsts = current.drop_duplicates(["experiment", "recipe", "cards"]).index
    references = current.index[current.recipe == "reference"]
    of_devices = ratios[ratios.same_recipe & ratios.against.isin(firsts)]
    of_recipes = ratios[~ratios.same_recipe & ratios.against.isin(references)]
    return pd.concat([of_devices, of_recipes])


def scaling(evidence: Evidence, rows: pd.DataFrame) -> pd.DataFrame:
    """Keep the configurations that also ran on several cards, and add their efficiency in per cent.

    It is in `training_speed`: the speed-up over the fewest cards, divided by the rise in cards.
    """
    alike = ["experiment", "setup", "recipe"]
    rows = rows[rows.groupby(alike).cards.transform("max") > 1].sort_values([*alike, "cards"])
    fewest = rows.groupby(alike)[["entrant", "cards"]].transform("first")
    rows = rows.assign(against=fewest.entrant).merge(evidence.ratios, how="left")
    return _scaled(rows, training_speed=100 * fewest.cards.to_numpy() / rows.cards)


def break_even(evidence: Evidence) -> pd.DataFrame:
    """Return the hourly price at which one device's work costs as much as another's.

    Where the other has no price either, the figure is a multiple of whatever it costs.
    """
    prices = evidence.by_entrant(["usd_per_hour", "card_usd_per_hour"]).set_index("entrant")
    # Each pair appears once, against the side that has a price.
    order = prices.usd_per_hour[::-1].isna().astype(int).rank(method="first")
    ratios = evidence.ratios[evidence.ratios.same_recipe & evidence.ratios.same_cards]
    ratios = ratios[ratios.entrant.map(order) > ratios.against.map(order)]
    rows_each = max(1, MOST_BREAK_EVEN_ROWS // max(1, ratios.entrant.nunique()))
    ratios = ratios[ratios.against.map(order).groupby(ratios.entrant).rank() <= rows_each]

    ratios = ratios.join(prices, on="against")
    price = ratios.usd_per_hour.fillna(1)
    card_price = ratios.card_usd_per_hour.fillna(1)  # inference uses one card
    return _scaled(ratios, training_speed=price, time_to_target=price, inference_speed=card_price)


def worth(evidence: Evidence) -> dict[str, Row]:
    """For each experiment, find what an hour of training on the fastest machine without a price is worth.

    Both sides are at their best recipe: beside a rival's slower one, a machine would seem worth too much.
    """
    speeds = evidence.described(["train_samples_per_s", "usd_per_hour"], ["setup", "barred"])
    found = {}
    for choice in evidence.choices.itertuples():
        if choice.question == "training_cost" and choice.blocked_by == "no price":
            eligible = speeds[speeds.entrant.isin(choice.entrants) & (speeds.barred == "")]
            best = eligible.sort_values("train_samples_per_s", ascending=False).drop_duplicates("setup")
            prices = best.set_index("entrant").usd_per_hour
            rows = evidence.ratios.join(prices.rename("price"), on="against", how="inner")
            rows = rows[rows.entrant.isin(prices.index[prices.isna()][:1])]
            if len(rows):
                rows = _scaled(rows.assign(lacks_price=rows.price.isna()), training_speed=rows.price.fillna(1))
                found[choice.experiment] = rows.sort_values(["lacks_price", "training_speed"]).iloc[0].to_dict()
    return found


def _scaled(ratios: pd.DataFrame, **factors: Any) -> pd.DataFrame:
    """Multiply columns of ratios, and their intervals, by these factors."""
    columns = {}
    for name, factor in factors.items():
        for column in (name, f"{name}_low", f"{name}_high"):
            columns[column] = ratios.get(column, np.nan) * factor
    return ratios.assign(**columns)
