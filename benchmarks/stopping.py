"""How often a screening names a false winner, and how soon it finds a true one. The cards are made up.

python benchmarks/stopping.py [--trials 100]
"""

import argparse
from pathlib import Path
from typing import Any

import made_up

from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.stopping import is_settled
from segbench_lib.params import Params
from segbench_lib.params.hardware import HardwareTable
from segbench_lib.pipeline.screen import LEAST_ROUNDS
from segbench_lib.records.folder import Contents
from segbench_lib.records.schema import Launch
from segbench_lib.records.standing import Entry

MOST_ROUNDS = 12  # about what ten minutes give two configurations
CASES = [(1.0, 0.01), (1.0, 0.03), (1.0, 0.1), (1.1, 0.01), (1.1, 0.03)]  # the true lead, and a launch's noise


def as_screening(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a made-up run into a launch of a screening."""
    return {key: value for key, value in record.items() if key != "test"} | {"format": 1, "purpose": "screening"}


def screen(lead: float, noise: float, seed: int) -> tuple[str, int]:
    """Return the verdict on training speed where the screening stops, and the rounds that it took."""
    cards = [
        made_up.Card(name, 500 * gain, seeds=MOST_ROUNDS, epochs=3, launch_noise=noise)
        for name, gain in (("A", lead), ("B", 1.0))
    ]
    launches = [Launch.model_validate(as_screening(record)) for record in made_up.records(cards, seed)]
    for rounds in range(LEAST_ROUNDS, MOST_ROUNDS + 1):
        so_far = Contents([Entry(Path(), launch, "", b"") for launch in launches if launch.run.seed <= rounds])
        evidence = Evidence("made up", so_far, HardwareTable(), Params(), Path())
        if is_settled(evidence, since=""):
            break
    verdict = evidence.verdicts.set_index("question").loc["training_speed"]
    return verdict.labels[verdict.leaders[0]] if verdict.outcome == "winner" else verdict.outcome, rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    trials = parser.parse_args().trials
    print("| A over B | Launch noise | A wins | B wins | Tie | Mean rounds |\n|---|---|---|---|---|---|")
    for lead, noise in CASES:
        outcomes, rounds = zip(*(screen(lead, noise, seed) for seed in range(trials)), strict=True)
        shares = " | ".join(f"{outcomes.count(outcome) / trials:.0%}" for outcome in ("A", "B", "tie"))
        print(f"| {lead:g} | {noise:.0%} | {shares} | {sum(rounds) / trials:.1f} |", flush=True)


if __name__ == "__main__":
    main()
