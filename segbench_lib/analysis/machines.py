"""The machines that a reader chooses between: a short name for each, and what it is and costs."""

import math
from collections import Counter
from dataclasses import dataclass

import pandas as pd

from segbench_lib.analysis.comparisons import Judged
from segbench_lib.analysis.configurations import grouped
from segbench_lib.analysis.tables import Row


@dataclass
class MachineFacts:
    """One device of one machine, with its software."""

    name: str
    setup: str
    machine_name: str  # as the user gave it, or empty
    hardware: str
    cards: int  # that it is compared on
    is_cpu: bool
    power_limit_w: float
    host_cpu: str
    host_cores: int
    usd_per_hour: float  # of those cards. NaN where it has no price
    utilisation: float  # of an owned machine: the share of the time that it works. NaN for any other
    recipes: list[str]
    trainings: int  # of its most trained recipe
    launches: int  # the same, in a screening
    usd_per_year: float = math.nan


def describe_machines(runs: list[Row], judged: list[Judged]) -> dict[str, MachineFacts]:
    """Describe each setup of these runs, the fastest in training first. The verdicts say on how many cards."""
    experiments = {run["experiment"] for run in runs}
    compared = {name for one in judged if one.first["experiment"] in experiments for name in one.comparison}
    by_setup = grouped(runs, lambda run: run["setup"])
    devices = Counter(own[0]["machine"] for own in by_setup.values())
    found = []
    for setup, own in by_setup.items():
        first = next((run for run in own if run["entrant"] in compared), own[0])
        own = [run for run in own if run["cards"] == first["cards"]]
        facts = MachineFacts(
            name=first["machine"] if devices[first["machine"]] == 1 else setup,
            setup=setup,
            **{
                key: first[key]
                for key in ("machine_name", "hardware", "cards", "is_cpu", "power_limit_w", "host_cpu", "host_cores")
            },
            # Only an owned machine's price differs between runs, with the power that each drew.
            usd_per_hour=float(pd.Series([run["usd_per_hour"] for run in own]).mean()),
            utilisation=next((run["utilisation"] for run in own if run["price_basis"] == "owned"), math.nan),
            recipes=list(dict.fromkeys(run["recipe"] for run in own)),
            trainings=_most_of_one_configuration(own, "run"),
            launches=_most_of_one_configuration(own, "screening"),
        )
        found.append((max(run["train_samples_per_s"] for run in own), facts))
    return {one.setup: one for _, one in sorted(found, key=lambda pair: -pair[0])}


def _most_of_one_configuration(runs: list[Row], kind: str) -> int:
    return max(Counter(run["entrant"] for run in runs if run["kind"] == kind).values(), default=0)
