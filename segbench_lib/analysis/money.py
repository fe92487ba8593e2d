"""What the same work costs on each machine, and the price at which the cheapest would change."""

import math
from dataclasses import dataclass, field

import numpy as np

from segbench_lib.analysis.machines import MachineFacts
from segbench_lib.analysis.pairs import PairTests
from segbench_lib.analysis.sides import Side
from segbench_lib.analysis.tables import Row
from segbench_lib.analysis.verdicts import Comparison, Judge, Verdict, are_two_cards, trains_far_behind
from segbench_lib.params.hardware import HardwareTable

BREAK_EVEN_COLUMNS = ["machine", "question", "usd_per_hour", "break_even_usd_per_hour", "break_even_purchase_usd"]
BREAK_EVEN_COLUMNS += ["may_be_faster", "leads", "rival", "times_rivals_price", "experiment"]


@dataclass
class Offer:
    """One machine for one question of cost, at its cheapest recipe."""

    machine: str
    seller: str  # equal for devices that one price covers, which are no rivals in price
    side: Side  # at its own price, or at 1 USD an hour if it has none
    usd_per_hour: float  # of all the cards that it trained on. NaN if it has no price
    hours_per_million: float  # paid for, to train on or to serve a million images
    can_be_spared: bool  # the others can be ranked while it has no price
    may_be_faster: bool  # it was slowed or had less tuning, so it may be worth more
    # For an owned machine: usd_per_hour = running_usd + purchase_usd / hours_of_life.
    running_usd: float = math.nan
    hours_of_life: float = math.nan

    @property
    def usd_per_million(self) -> float:
        return self.usd_per_hour * self.hours_per_million


@dataclass
class Rivalry:
    """How one offer stands against another at equal hourly prices. pairs.py explains the three tests."""

    beats: float
    keeps_up: float
    is_far_ahead: float
    low: float  # the ends of the interval, as shares of the ratio
    high: float
    doubt: str | None  # about its quality
    handicap: str | None  # the other's
    are_two_cards: bool
    are_twins: bool


@dataclass
class Market:
    """The offers for one question of cost."""

    question: str
    experiment: str
    blocked_by: str | None  # whatever the prices
    concerned: list[str]  # the machines that block it
    offers: list[Offer] = field(default_factory=list)
    rivalries: list[list[Rivalry]] = field(default_factory=list)  # by the offers' places in their list

    def break_even(self) -> list[Row]:
        """Give each machine the price at which it costs as much as the cheapest of the others."""
        priced = sorted((one for one in self.offers if one.usd_per_hour > 0), key=lambda one: one.usd_per_million)
        fastest_first = sorted(self.offers, key=lambda one: one.hours_per_million)
        rows = []
        for offer in self.offers:
            rivals = [other for other in [*priced, *fastest_first] if other.seller != offer.seller]
            if not rivals:
                continue
            rival = rivals[0]
            price = rival.usd_per_million / offer.hours_per_million
            rows.append(
                {
                    "machine": offer.machine,
                    "question": self.question,
                    "usd_per_hour": offer.usd_per_hour,
                    "break_even_usd_per_hour": price,
                    "break_even_purchase_usd": (price - offer.running_usd) * offer.hours_of_life,
                    "may_be_faster": offer.may_be_faster,
                    "leads": offer.usd_per_million < rival.usd_per_million,
                    "rival": rival.machine,
                    "times_rivals_price": rival.hours_per_million / offer.hours_per_million,
                    "experiment": self.experiment,
                }
            )
        return rows


def market(
    question: str, comparison: Comparison, judge: Judge, machines: dict[str, MachineFacts], table: HardwareTable
) -> Market:
    """Collect the offers of the machines that may win. `machines` are by their setups."""
    verdict = Verdict(question)
    priced = {name: [_at_some_price(run, machines[run["setup"]]) for run in runs] for name, runs in comparison.items()}
    sides = judge.sides(verdict, priced, best_of_each=True)
    tests = judge.pair_tests(sides, comparison, best_of_each=True)
    by_setup: dict[str, list[Side]] = {}
    for side in sides:
        by_setup.setdefault(side.setup, []).append(side)

    blocking = [comparison[name][0]["setup"] for name in verdict.limits.get(verdict.blocked_by or "", ())]
    concerned = [machines[setup].name for setup in dict.fromkeys(blocking)]
    found = Market(question, next(iter(comparison.values()))[0]["experiment"], verdict.blocked_by, concerned)
    for setup, (best, *_) in by_setup.items():
        price = machines[setup].usd_per_hour
        offer = Offer(
            machine=machines[setup].name,
            seller=best.info["machine_name"] or best.info["hardware"],
            side=best,
            usd_per_hour=price,
            hours_per_million=math.exp(-best.measured.mean()) / (price if price > 0 else 1),
            can_be_spared=best.info["is_cpu"] or trains_far_behind(best, sides),
            may_be_faster=bool(best.slowed_by) or any(tests.handicap(other, best) for other in sides),
        )
        if machines[setup].utilisation > 0:
            _split_owned_price(offer, question, table)
        found.offers.append(offer)
    for one in found.offers:
        row = [_rivalry(one, other, by_setup[other.side.setup], tests, judge) for other in found.offers]
        found.rivalries.append(row)
    return found


def usd_per_year(machine: str, markets: list[Market], images: dict[str, float]) -> float:
    """Price a year's work on a machine. `images` gives, for each question of cost, how many a year."""
    costs = {one.question: offer.usd_per_million for one in markets for offer in one.offers if offer.machine == machine}
    parts = [costs.get(question, math.nan) * count / 1e6 for question, count in images.items() if count != 0]
    return sum(parts) if parts else math.nan


def _at_some_price(run: Row, machine: MachineFacts) -> Row:
    """Give a machine that has no price one of 1 USD an hour, so that it can be ranked at whatever a reader types."""
    if machine.usd_per_hour > 0:
        return run
    card_usd_per_million_s = 1e6 / 3600 / machine.cards
    return run | {
        "usd_per_hour": run["cards"] / machine.cards,
        "training_usd_per_million": card_usd_per_million_s * run["cards"] / run["train_samples_per_s"],
        "inference_usd_per_million": card_usd_per_million_s / run["inference_samples_per_s"],
    }


def _split_owned_price(offer: Offer, question: str, table: HardwareTable) -> None:
    """Work out how much of an owned machine's hourly price is its purchase, and how much its electricity."""
    run = offer.side.info
    machine = table.machine(run["machine_name"])
    assert machine and machine.purchase_usd is not None
    is_training = question == "training_cost"
    hours = machine.hours_of_life(None if run["is_cpu"] else run["cards"] if is_training else 1)
    charged = np.mean([run["usd_per_hour" if is_training else "card_usd_per_hour"] for run in offer.side.used])
    # Inference pays for one card, but the offer's price is that of all that it trained on.
    offer.hours_of_life = float(hours * charged / offer.usd_per_hour)
    offer.running_usd = offer.usd_per_hour - machine.purchase_usd / offer.hours_of_life


def _rivalry(one: Offer, other: Offer, recipes: list[Side], tests: PairTests, judge: Judge) -> Rivalry:
    """Test one offer against every recipe of another, and take the prices out of the results."""
    side = one.side
    lead = side.lead(other.side)
    of_prices = lead.value - math.log(other.hours_per_million / one.hours_per_million)
    doubts = [judge.quality_doubt(side, rival) for rival in recipes]
    return Rivalry(
        beats=min(tests.beats(side, rival) for rival in recipes) - of_prices,
        keeps_up=min(tests.keeps_up(side, rival) for rival in recipes) - of_prices,
        is_far_ahead=min(tests.is_far_ahead(side, rival) for rival in recipes) - of_prices,
        low=math.exp(lead.low - lead.value),
        high=math.exp(lead.high - lead.value),
        doubt=next(filter(None, doubts), None),
        handicap=next(filter(None, (tests.handicap(side, rival) for rival in recipes)), None),
        are_two_cards=are_two_cards(side, other.side),
        are_twins=side.is_twin(other.side),
    )
