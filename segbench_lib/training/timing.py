"""The one clock, and the one way to time a piece of work with it.

Every reading waits for the device first. Otherwise it would time the queueing of work, and not the work.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from segbench_lib.devices.base import Device
from segbench_lib.records.schema import Load
from segbench_lib.training.monitor import Monitor

Work = Callable[[], object]


class Clock:
    """A wall clock that waits for the device, and adds up the seconds spent in each named part."""

    def __init__(self, device: Device):
        self._device = device
        self.parts_s: dict[str, float] = defaultdict(float)
        self._started = self.now()

    def now(self) -> float:
        """Wait until the device has finished its queued work, then read the time."""
        self._device.synchronize()
        return time.perf_counter()

    def time(self, work: Work) -> float:
        """Return the seconds that `work` takes, with nothing queued before it and nothing left after it."""
        start = self.now()
        work()
        return self.now() - start

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Add this block's time to the part `name`."""
        start = self.now()
        yield
        self.parts_s[name] += self.now() - start

    def total_s(self) -> float:
        """Return the seconds since the clock was made."""
        return self.now() - self._started

    def spent(self) -> dict[str, float]:
        """Return the parts so far, with the time that none of them covers as `other`."""
        other_s = self.total_s() - sum(self.parts_s.values())
        return add_parts(self.parts_s, {"other": max(0.0, other_s)})


def add_parts(*parts_s: Mapping[str, float]) -> dict[str, float]:
    """Add up seconds by the names of their parts."""
    total_s: dict[str, float] = defaultdict(float)
    for parts in parts_s:
        for name, seconds in parts.items():
            total_s[name] += seconds
    return dict(total_s)


@dataclass(frozen=True)
class Repeats:
    """How many rounds to time: `least`, and up to `most` while they have taken less than `seconds`."""

    least: int
    most: int = 0
    seconds: float = 0.0
    calls: int = 1  # in a row, for each work's turn. The turn's time is their median


NO_WARM_UP = Repeats(0)


@dataclass(frozen=True)
class Samples:
    """What `measure` found."""

    times_s: list[list[float]]  # for each work, its time in each round
    load: Load  # what else the machine did meanwhile

    @property
    def disturbed(self) -> bool | None:
        """Whether other work slowed these samples. None where no counter could be read."""
        return self.load.disturbed

    def typical_ms(self) -> list[float]:
        """Return each work's typical time. For a lone work, that is its median.

        Each time is first divided by its round's geometric mean, so that a slow spell counts against no work.
        """
        times_s = np.array(self.times_s)
        round_means_s = np.exp(np.log(times_s).mean(axis=0))
        relative = np.median(times_s / round_means_s, axis=1)
        return (1e3 * relative * np.median(round_means_s)).tolist()


def measure(
    works: Sequence[Work], budget: Repeats, monitor: Monitor, warm_up: Repeats = NO_WARM_UP, tries: int = 1
) -> Samples:
    """Warm up, then time the works in turns on the monitor's device, while watching for interference.

    Samples that were disturbed are taken again, up to `tries` times in all.
    """
    clock = Clock(monitor.device)
    _take_turns(works, warm_up, clock)
    for _ in range(tries):
        watch = monitor.start_watch()
        times_s = _take_turns(works, budget, clock)
        samples = Samples(times_s, monitor.load(watch))
        if not samples.disturbed:
            break
    return samples


def _take_turns(works: Sequence[Work], repeats: Repeats, clock: Clock) -> list[list[float]]:
    """Time each work once a round. Every other round runs backwards, so that a drift favours none."""
    times_s: list[list[float]] = [[] for _ in works]
    turns = list(zip(works, times_s, strict=True))
    rounds = 0
    spent_s = 0.0
    while rounds < repeats.least or (rounds < repeats.most and spent_s < repeats.seconds):
        for work, own_times_s in turns:
            calls_s = [clock.time(work) for _ in range(repeats.calls)]
            own_times_s.append(statistics.median(calls_s))
            spent_s += sum(calls_s)
        turns.reverse()
        rounds += 1
    return times_s
