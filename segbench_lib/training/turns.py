"""Timing rival pieces of work call by call, so that a change in the machine's speed falls on all of them."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from segbench_lib.devices.base import Device
from segbench_lib.interference import InterferenceWatch
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.probes import repeat_for
from segbench_lib.training.timing import Clock

Work = Callable[[], object]
_WARM_ROUNDS = 3
_MOST_TRIES = 3  # what follows from the times is kept, so a passing disturbance is waited out


class Timed(NamedTuple):
    times_ms: list[float]
    signs: list[str]  # of other work, if no try was free of them


def in_turns(device: Device, works: Sequence[Work], seconds_each: float, own_pids: Collection[int] = ()) -> Timed:
    clock, monitor = Clock(device), Monitor(device)
    rounds_s: list[list[float]] = []

    def one_round() -> None:
        rounds_s.append([clock.time(work) for work in works])

    repeat_for(clock, one_round, 0, _WARM_ROUNDS, _WARM_ROUNDS)
    for _ in range(_MOST_TRIES):
        rounds_s.clear()
        watch = InterferenceWatch(own_pids)
        repeat_for(clock, one_round, seconds_each * len(works), least=5, most=100)
        if not (signs := monitor.load(watch).signs):
            break
    # Each call is held against the others of its round. For a lone piece of work this is its median.
    paces_s = np.exp(np.log(rounds_s).mean(axis=1, keepdims=True))
    return Timed((1e3 * np.median(rounds_s / paces_s, axis=0) * np.median(paces_s)).tolist(), signs)
