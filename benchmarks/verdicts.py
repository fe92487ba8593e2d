"""How often the verdict is wrong, and how often it finds a true lead, on made-up records.

python benchmarks/verdicts.py [--reports 200]
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import made_up
from made_up import Card
from scipy.stats import binomtest

from segbench_lib import analysis

SPEED = ["training_speed", "time_to_target", "inference_speed", "latency"]
MOST_FALSE = 0.05
LEAST_FOUND = 0.9


def winners(cards: list[Card], seed: int) -> dict[str, str]:
    """Return the winning hardware of each question of speed that has one."""
    with tempfile.TemporaryDirectory() as folder:
        verdicts = analysis.load("quick", made_up.write(Path(folder), made_up.records(cards, seed))).verdicts
    won = verdicts[(verdicts.outcome == "winner") & verdicts.question.isin(SPEED)]
    return {verdict.question: verdict.leaders[0].partition(",")[0] for verdict in won.itertuples()}


def say(case: str, count: int, reports: int) -> float:
    """Print a share of the reports with its interval, and return it."""
    low, high = binomtest(count, reports).proportion_ci()
    print(f"{case}: {count / reports:.1%} (95% interval {low:.1%} to {high:.1%})", flush=True)
    return count / reports


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reports", type=int, default=200, help="for each case")
    reports = parser.parse_args().reports
    seeds = itertools.count()
    is_met = True
    for noise, lasting, runs in itertools.product((0.01, 0.03), (0.0, 0.02), (3, 5)):
        cards = [Card(name, 400 * by, seeds=runs, launch_noise=noise) for name, by in (("A", 1 + lasting), ("B", 1))]
        false = sum(bool(winners(cards, next(seeds))) for _ in range(reports))
        case = f"Any winner; {noise:.0%} launch noise, {lasting:.0%} lasting difference, {runs} seeds"
        is_met &= say(case, false, reports) <= MOST_FALSE
    for case, question, card in (
        ("A 10% lead in throughput is found", "training_speed", Card("A", 440)),
        ("A 30% lead in time to target is found, from faster steps", "time_to_target", Card("A", 520)),
        ("The same, from faster learning", "time_to_target", Card("A", 400, learns_in_epochs=4 / 1.3)),
    ):
        found = sum(winners([card, Card("B", 400)], next(seeds)).get(question) == "A" for _ in range(reports))
        is_met &= say(case, found, reports) >= LEAST_FOUND
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
