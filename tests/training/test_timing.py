"""`measure`, on a made-up clock."""

from functools import partial
from types import SimpleNamespace

import pytest

from segbench_lib.records.schema import Load
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.timing import Clock, Repeats, measure

QUIET = Load(run_queue_share=0.0)
BUSY = Load(signs=["steal time"])


@pytest.fixture
def world(cpu, monkeypatch):
    """`world.work(name, *seconds)` is a work whose calls take those times."""
    world = SimpleNamespace(now_s=0.0, calls="", loads=[], monitor=Monitor(cpu))

    def call(name, seconds):
        world.now_s += seconds.pop(0)
        world.calls += name

    world.work = lambda name, *seconds: partial(call, name, list(seconds))
    monkeypatch.setattr(Clock, "now", lambda _: world.now_s)
    monkeypatch.setattr(Monitor, "load", lambda *_: world.loads.pop(0) if world.loads else QUIET)
    return world


def test_works_take_turns_after_a_warm_up_that_is_not_counted(world):
    works = [world.work("a", 9, 1, 2, 3), world.work("b", 9, 4, 5, 6)]
    samples = measure(works, Repeats(3), world.monitor, warm_up=Repeats(1))
    assert (samples.times_s, world.calls) == ([[1, 2, 3], [4, 5, 6]], "ab" + "ab" + "ba" + "ab")


@pytest.mark.parametrize(("each_s", "rounds"), [(1, 11), (5, 5), (40, 3)])
def test_rounds_go_on_while_there_is_time_within_their_bounds(world, each_s, rounds):
    samples = measure([world.work("a", *[each_s] * 20)], Repeats(least=3, most=11, seconds=24), world.monitor)
    assert len(samples.times_s[0]) == rounds


def test_a_turn_of_several_calls_gives_their_median(world):
    works = [world.work("a", 1, 9, 2), world.work("b", 5, 4, 3)]
    assert measure(works, Repeats(1, calls=3), world.monitor).times_s == [[2], [4]] and world.calls == "aaabbb"


def test_a_slow_spell_falls_on_all_works(world):
    """It ends in the middle of the third round, so that the plain medians, 80 and 50, would name the wrong one."""
    works = [world.work("a", 0.08, 0.08, 0.08, 0.04, 0.04), world.work("b", 0.1, 0.1, 0.05, 0.05, 0.05)]
    first_ms, second_ms = measure(works, Repeats(5), world.monitor).typical_ms()
    assert first_ms / second_ms == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("busy_tries", "time_s", "disturbed"), [(0, 1, False), (1, 2, False), (3, 3, True)])
def test_a_disturbance_is_waited_out_or_reported(world, busy_tries, time_s, disturbed):
    world.loads = [BUSY] * busy_tries
    samples = measure([world.work("a", 1, 2, 3)], Repeats(1), world.monitor, tries=3)
    assert (samples.times_s, samples.disturbed) == ([[time_s]], disturbed)


def test_with_no_counter_to_read_it_is_unknown_whether_samples_were_disturbed(world):
    world.loads = [Load()]
    assert measure([world.work("a", 1)], Repeats(1), world.monitor, tries=3).disturbed is None


def test_work_that_the_device_has_only_queued_is_waited_for(cpu, monkeypatch):
    now_s, queued_s = [0.0], [7.0]  # something else is still queued at the start

    def synchronize():
        now_s[0] += sum(queued_s)
        queued_s.clear()

    monkeypatch.setattr(cpu, "synchronize", synchronize)
    monkeypatch.setattr("time.perf_counter", lambda: now_s[0])
    assert measure([lambda: queued_s.append(2.0)], Repeats(2), Monitor(cpu)).times_s == [[2.0, 2.0]]
