"""What follows from the speed ratios: gains over a base, and scaling over cards. No verdict rests on these."""

from typing import Any

import numpy as np
import pandas as pd

from segbench_lib.analysis.evidence import Evidence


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


def _scaled(ratios: pd.DataFrame, **factors: Any) -> pd.DataFrame:
    """Multiply columns of ratios, and their intervals, by these factors."""
    columns = {}
    for name, factor in factors.items():
        for column in (name, f"{name}_low", f"{name}_high"):
            columns[column] = ratios.get(column, np.nan) * factor
    return ratios.assign(**columns)
