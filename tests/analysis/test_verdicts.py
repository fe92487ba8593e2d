"""Stories whose right answer is known."""

import dataclasses
import json
import math
import subprocess
import sys

import numpy as np
import pytest
from made_up import GIB, Card, change, records
from reading import decision, load, said, text, verdict
from scipy import stats

from segbench_lib import InputError, analysis
from segbench_lib.analysis.stats import difference, paired_difference, runs_to_decide

BUSY = {"signs": ["run-queue delay"]}
ELM = Card("Elm", 400)


def answer(evidence, question, table="verdicts"):
    found = verdict(evidence, question, table)
    return found.outcome, sorted(name.partition(",")[0] for name in found.leaders), found.blocked_by


def won(*names):
    return "winner", list(names), None


def open_for(reason):
    return "undecided", [], reason


TIE = "tie", ["Ash", "Elm"], None
STORIES = {
    "a lead in speed is no lead in cost": (
        [Card("Ash", 600), ELM],
        {"quality": TIE, "memory": TIE, "training_cost": won("Elm"), "inference_cost": won("Elm")}
        | dict.fromkeys(["training_speed", "time_to_target", "inference_speed", "latency"], won("Ash")),
    ),
    "a steady lead within the margin": (
        [Card("Ash", 408, launch_noise=0.001), Card("Elm", 400, launch_noise=0.001)],
        {"training_speed": TIE},
    ),
    "a tie ahead of a third": (
        [Card("Ash", 400, launch_noise=0.002), Card("Elm", 400, launch_noise=0.002), Card("Oak", 100)],
        {"training_speed": TIE, "training_cost": won("Elm")},
    ),
    "noise": ([Card("Ash", 420, launch_noise=0.05, seeds=3), ELM], {"training_speed": open_for("noise")}),
    "fast, and a little worse": (
        [Card("Ash", 900, miou=0.64), ELM, Card("Oak", 100)],
        dict.fromkeys(["training_speed", "time_to_target", "latency"], won("Elm")),
    ),
    "fast and far worse, on one seed": (
        [Card("Ash", 900, miou=0.4, seeds=1), Card("Elm", 400, seeds=1)],
        {"quality": won("Elm"), "training_speed": won("Elm")},
    ),
    "fast and perhaps worse, on one seed": (
        [Card("Ash", 900, miou=0.65, seeds=1), Card("Elm", 400, seeds=1)],
        {"quality": open_for("too few seeds"), "training_speed": open_for("quality may be lower")},
    ),
    "both compute another network": (
        [Card(name, 400, changes={"parity.output_error": None}) for name in ("Ash", "Elm")],
        {"quality": open_for("parity"), "training_speed": open_for("parity")},
    ),
    "a wrong card with a high score sets no standard": (
        [Card("Ash", 900, miou=0.9, changes={"parity.gradient_error": 0.9}), ELM, Card("Oak", 100)],
        {"training_speed": won("Elm"), "time_to_target": won("Elm")},
    ),
    "mildly slow in most epochs": (
        [Card("Ash", 420, slow_epochs=range(4, 21), slow_by=1.2), ELM],
        dict.fromkeys(["training_speed", "time_to_target"], open_for("unsteady")) | {"training_cost": won("Elm")},
    ),
    "slow in every other epoch": (
        [Card("Ash", 450, slow_epochs=range(1, 21, 2), slow_by=3), ELM],
        {"training_speed": open_for("unsteady")},
    ),
    "slowed, and behind even at its best": (
        [Card("Ash", 300, slow_epochs=(3, 4), slow_by=4), ELM],
        {"training_speed": won("Elm")},
    ),
    "mildly slow in four launches of five": (
        [Card("Ash", 400, slow_seeds=(1, 2, 3, 4), slow_by=1.2), ELM],
        {"training_speed": open_for("noise"), "inference_speed": open_for("noise")},
    ),
    "mildly starved": ([Card("Ash", 440, fed_share=0.8), ELM], {"training_speed": open_for("host-bound")}),
    "starved, with no probe to show it": (
        [Card("Ash", 1000, fed_share=0.3, changes={"timing.step_ms": None, "timing.window_step_ms": None}), ELM],
        {"training_speed": open_for("no step probe")},
    ),
    "a starved twin is no leader": (
        [Card("Ash", 1000), Card("Ash", 1000, device="cuda:1", fed_share=0.5), Card("Elm", 300)],
        {"training_speed": won("Ash (cuda)")},
    ),
    "slow in two epochs of three": (
        [Card("Ash", 440, epochs=3, slow_epochs=(2, 3), slow_by=1.35), Card("Elm", 400, epochs=3)],
        {"training_speed": open_for("unsteady")},
    ),
    "a starved loser": ([Card("Ash", 300, fed_share=0.4), ELM], {"training_speed": won("Elm")}),
    "a timer that lies does not crown the next": (
        [Card("Ash", 3000), ELM, Card("Oak", 100)],
        dict.fromkeys(["training_speed", "inference_speed"], open_for("above the peak")),
    ),
    "a lost probe does not crown the next": (
        [Card("Ash", 900, changes={"inference": []}), ELM, Card("Oak", 100)],
        {"training_speed": won("Ash"), "latency": open_for("not measured")},
    ),
    "busy from first to last": (
        [Card("Ash", 100, changes={f"history.{at}.load": BUSY for at in range(20)}), ELM],
        {"training_speed": open_for("disturbed"), "inference_speed": won("Elm")},
    ),
    "busy from first to last, and ahead": (
        [Card("Ash", 900, changes={f"history.{at}.load": BUSY for at in range(20)}), ELM],
        {"training_speed": won("Ash")},
    ),
    "twins": (
        [Card("Ash", 800), Card("Ash", 800, device="cuda:1"), ELM],
        {"training_speed": won("Ash (cuda)", "Ash (cuda:1)")},
    ),
    "an unpriced card": (
        [Card("Yew", 900), ELM, Card("Oak", 100)],
        {"training_speed": won("Yew"), "training_cost": open_for("no price")},
    ),
    "a small profile": (
        [Card(name, rate, changes={"model.train_flops": 1e9}) for name, rate in (("Ash", 900), ("Elm", 400))],
        {"quality": TIE, "training_speed": open_for("small profile")},
    ),
    "a CPU's memory is not a card's": (
        [Card("Ash", 40, changes={"memory.kind": "process", "environment.kind": "cpu"}), ELM],
        {"memory": open_for("another kind of memory")},
    ),
    "faster learning at one speed": (
        [Card("Ash", 400, learns_in_epochs=2.5, launch_noise=0.002), Card("Elm", 400, launch_noise=0.002)],
        {"training_speed": TIE, "time_to_target": won("Ash")},
    ),
}


@pytest.mark.parametrize("story", STORIES)
def test_story(tmp_path, story):
    cards, right = STORIES[story]
    evidence = load(tmp_path, records(cards))
    assert {question: answer(evidence, question) for question in right} == right
    for found in evidence.verdicts.itertuples():
        assert bool(found.next_step) or found.outcome != "undecided"
        assert found.outcome != "winner" or found.question == "quality" or not found.low <= 1.03
    assert "nan" not in said(evidence)


def test_the_shared_stories(tmp_path, shared):
    subprocess.run([sys.executable, shared / "cases" / "verdicts.py", tmp_path], check=True)
    for case, story in json.loads((tmp_path / "expected.json").read_text()).items():
        evidence = analysis.load(case, tmp_path, hardware_table=tmp_path / "hardware.yaml")
        for question, right in story["right"].items():
            leaders = verdict(evidence, question).leaders
            assert sorted({name[:5] for name in leaders}) in right, (case, question)


def test_intervals_match_scipy():
    a, b = np.array([10, 12, 11, 30, 9.0]), np.array([5, 7, 6.5, 5.5, 1])
    assert difference(a, b[:3])[1:] == pytest.approx(stats.ttest_ind(a, b[:3], equal_var=False).confidence_interval())
    paired = paired_difference(dict(enumerate(a)), dict(enumerate(b)), 0.1)
    assert paired[1:] == pytest.approx(stats.ttest_rel(a, b).confidence_interval())
    assert difference(a[:1], b[:1], 0.1) == pytest.approx((5, 5 - 1.96 * 0.02**0.5, 5 + 1.96 * 0.02**0.5), 1e-4)


def test_the_advised_number_of_runs_is_the_first_that_would_decide():
    found = paired_difference({1: 0.0, 2: 0.1, 3: 0.2}, {1: 0, 2: 0, 3: 0}, 0.1)  # a spread of 0.1
    assert stats.t.ppf(0.975, 10) * 0.1 / 11**0.5 < 0.07 < stats.t.ppf(0.975, 9) * 0.1 / 10**0.5
    assert runs_to_decide(found, 3, 0.03) == 11 and runs_to_decide(found, 3, 0.099) is None


def test_a_ratio_is_of_geometric_means_and_centres_its_interval(tmp_path):
    evidence = load(tmp_path, records([Card("Ash", 800, launch_noise=0.05), ELM]))
    rates, found = evidence.results.groupby("hardware").train_samples_per_s, verdict(evidence, "training_speed")
    assert found.ratio == pytest.approx(stats.gmean(rates.get_group("Ash")) / stats.gmean(rates.get_group("Elm")))
    assert found.ratio == pytest.approx(math.sqrt(found.low * found.high))


def test_a_slowed_rival_does_not_inflate_the_least_that_a_lead_can_be(tmp_path):
    found = verdict(
        load(tmp_path, records([Card("Ash", 200, slow_epochs=range(5, 21), slow_by=5), ELM])), "training_speed"
    )
    assert (found.ratio, found.cautious_ratio) == pytest.approx((2 * (4 + 16 * 5) / 20, 2), 0.03)


def test_the_margins_are_settings(tmp_path):
    made = records([Card("Ash", 440, miou=0.65), ELM])
    assert answer(load(tmp_path, made), "training_speed") == won("Elm")
    assert answer(load(tmp_path, [], quality_margin=0.1), "training_speed") == won("Ash")
    assert answer(load(tmp_path, [], quality_margin=0.1, speed_margin=0.2), "training_speed") == TIE
    with pytest.raises(InputError, match="speed_margin"):
        load(tmp_path, [], speed_margin=-1)


def test_a_rival_that_misses_a_given_target_loses(tmp_path):
    made = records([Card("Ash", 900, learns_in_epochs=9, miou=0.76), Card("Elm", 400, miou=0.72)])
    evidence = load(tmp_path, made, target_miou=0.695, quality_margin=0.1)
    assert answer(evidence, "time_to_target") == won("Elm") and answer(evidence, "training_speed") == won("Ash")
    assert answer(load(tmp_path, [], target_miou=0.99), "time_to_target") == open_for("missed target")


def test_a_quiet_retiming_stands_in_for_a_disturbed_run(tmp_path):
    busy = records([Card("Ash", 100, changes={f"history.{at}.load": BUSY for at in range(20)})])
    again = [change(record, {"format": 1, "purpose": "retiming"}) for record in records([Card("Ash", 800, seeds=3)])]
    evidence = load(
        tmp_path, busy + [{key: one[key] for key in one if key != "test"} for one in again] + records([ELM])
    )
    found = verdict(evidence, "training_speed")
    assert (found.leaders, found.ratio) == (["Ash, tuned"], pytest.approx(2, 0.03))
    assert (found.runs, found.set_aside) == ({"Ash, tuned": 3, "Elm, tuned": 5}, {"Ash, tuned": 2})
    assert answer(evidence, "time_to_target") == open_for("disturbed") and "(3 of 5 runs)" in said(evidence)


def test_the_advice_takes_each_machine_at_its_best_recipe(tmp_path):
    cards = [Card("Ash", 300), Card("Ash", 900, recipe="reference"), ELM, Card("Elm", 100, recipe="reference")]
    evidence = load(tmp_path, records(cards))
    found = decision(evidence, "training_speed")
    assert (found.choose, found.scores[0].recipe, found.ratio) == (["Ash"], "reference", pytest.approx(2.25, 0.02))
    speed = evidence.verdicts[evidence.verdicts.question == "training_speed"]
    assert [(v.recipe, v.leaders) for v in speed.itertuples()] == [
        ("reference", ["Ash, reference"]),
        ("tuned", ["Elm, tuned"]),
        (None, ["Ash, reference"]),
        (None, ["Elm, tuned"]),
    ]


@pytest.mark.parametrize(("rate", "right"), [(100, open_for("not tuned")), (900, won("Ash"))])
def test_an_untuned_machine_can_win_but_cannot_lose_to_a_tuned_one(tmp_path, rate, right):
    evidence = load(tmp_path, records([Card("Ash", rate, recipe="reference"), ELM]))
    assert answer(evidence, "training_speed", "choices") == right and evidence.advice[0].compares == "machines"


@pytest.mark.parametrize("changes", [{"data.fingerprint": "b"}, {"params.epochs": 9}, {"params.model": "unetpp"}])
def test_different_experiments_are_never_ranked_together(tmp_path, changes):
    evidence = load(tmp_path, records([Card("Ash", 900, changes=changes), ELM]))
    assert evidence.verdicts.empty and "Not comparable" in said(evidence)


def test_latency_is_compared_across_training_batches(tmp_path):
    evidence = load(tmp_path, records([Card("Ash", 900, changes={"params.batch_size": 8}), ELM]))
    assert [(v.question, v.leaders) for v in evidence.verdicts.itertuples()] == [
        ("latency", ["batch size 8: Ash, tuned"])
    ]


def test_two_learning_rates_stand_side_by_side(tmp_path):
    made = records([Card("Ash", 400, seeds=1, changes={"params.learning_rate": rate}) for rate in (0.01, 0.001)])
    page = said(load(tmp_path, made))
    assert "learning rate 0.01: Ash, tuned" in page and "learning rate 0.001: Ash, tuned" in page


def test_bad_seeds_that_the_rival_did_not_run_still_count(tmp_path):
    made = records([Card("Ash", 800), Card("Elm", 400, seeds=3)])
    made[3:5] = records([Card("Ash", 800, miou=0.2)])[3:]
    evidence = load(tmp_path, made)
    assert (
        answer(evidence, "training_speed") == open_for("quality may be lower") and not evidence.advice[0].quality.choose
    )


def changed(card, **changes):
    return dataclasses.replace(card, changes=card.changes | changes)


PLAIN = [Card("Ash", 400, recipe="reference"), Card("Elm", 200, recipe="reference")]
CPU = Card("Chip", 3, recipe="reference", changes={"environment.kind": "cpu"})
ADVICE = {
    "a machine of another size": ([Card("Ash", 520), ELM, Card("Oak", 1500, changes={"run.cards": 2})], "Oak ×2"),
    "a rival whose tuning failed parity": (
        [Card("Ash", 800), changed(ELM, **{"parity.output_error": 1}), *PLAIN],
        "Ash",
    ),
    "a rival's plain recipe without a probe": ([Card("Ash", 1000), ELM, changed(PLAIN[1], inference=[])], "Ash"),
    "an untuned, unpriced CPU": ([Card("Ash", 1000), ELM, *PLAIN, CPU], "Ash"),
}


@pytest.mark.parametrize("story", ADVICE)
def test_advice(tmp_path, story):
    cards, right = ADVICE[story]
    evidence = load(tmp_path, records(cards))
    assert answer(evidence, "inference_speed", "choices") == answer(evidence, "inference_cost", "choices") == won(right)
    assert ("leaves out Chip" in said(evidence)) == (CPU in cards)


def test_larger_networks_are_not_sent_to_the_card_that_needs_least_and_has_least_left(tmp_path):
    small = {"memory.peak_allocated_bytes": 12 * GIB, "memory.headroom_bytes": 2 * GIB}
    evidence = load(tmp_path, records([Card("Ash", 400, changes=small), ELM]))
    assert "to spare in training is 60.0 GiB on Elm, 2.00 GiB on Ash" in text(analysis.discussion(evidence))


def test_a_card_does_not_win_in_memory_because_its_only_rival_is_a_cpu(tmp_path):
    made = records([ELM, PLAIN[1], changed(CPU, **{"memory.kind": "process"})])
    assert answer(load(tmp_path, made), "memory", "choices") == open_for("another kind of memory")


def test_machines_of_different_sizes_get_recommendations(tmp_path):
    evidence = load(tmp_path, records([ELM, Card("Oak", 1500, changes={"run.cards": 4})]))
    assert (
        evidence.verdicts.empty
        and decision(evidence, "training_speed").choose == ["Oak"]
        and "4 × Oak" in said(evidence)
    )


def test_a_machine_without_a_price_is_valued_against_its_rivals_best_recipe(tmp_path):
    cards = [Card("Yew", 300, recipe="reference"), Card("Elm", 100, recipe="reference"), ELM, Card("Yew", 600)]
    for added, price, may_be_faster in ((cards[:3], 1.5, True), (cards[3:], 3, False)):
        evidence = load(tmp_path, records([dataclasses.replace(card, launch_noise=0) for card in added]))
        row = evidence.break_even.query("machine == 'Yew' and question == 'training_cost'").iloc[0]
        assert (row.break_even_usd_per_hour, row.may_be_faster) == (pytest.approx(price, 0.01), may_be_faster)


def test_the_rerun_that_is_advised_is_of_the_configuration_that_was_slowed_most(tmp_path):
    busy = Card("Ash", 800, slow_epochs=range(5, 21), slow_by=3, changes={"history.9.load": BUSY})
    found = verdict(load(tmp_path, records([busy, Card("Elm", 400, slow_seeds=[2], slow_by=1.5)])), "training_speed")
    assert (found.first, found.blocked_by) == ("Elm, tuned", "disturbed") and "again on Ash" in found.next_step


def test_an_open_question_says_who_is_ahead(tmp_path):
    found = decision(
        load(tmp_path, records([Card("Ash", 420, seeds=1, launch_noise=0), Card("Elm", 400, seeds=1, launch_noise=0)])),
        "latency",
    )
    assert (found.choose, found.doubt, found.ahead, found.ratio) == ([], "one run", "Ash", pytest.approx(1.05, 0.01))


@pytest.mark.parametrize("bare_rate", [100, 200])
def test_the_break_even_price_of_a_starved_card_is_a_bound(tmp_path, bare_rate):
    """Elm gives 400 samples a second for 2 USD. Ash gives 100, and might give its bare rate."""
    ash = Card("Ash", bare_rate, launch_noise=0, fed_share=100 / bare_rate)
    evidence = load(tmp_path, records([ash, Card("Elm", 400, launch_noise=0, fed_share=1)]))
    row = evidence.break_even.query("machine == 'Ash' and question == 'training_cost'").iloc[0]
    assert (row.break_even_usd_per_hour, row.may_be_faster) == (pytest.approx(0.5, 0.01), bare_rate > 100)
