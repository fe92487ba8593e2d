"""The one clock. Every reading waits for the device first; otherwise it would time the queueing of work."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from segbench_lib.devices.base import Device


class Clock:
    def __init__(self, device: Device):
        self._device = device
        self.parts_s: dict[str, float] = defaultdict(float)
        self._started = self.now()

    def now(self) -> float:
        self._device.synchronize()
        return time.perf_counter()

    def time(self, work: Callable[[], object]) -> float:
        """Seconds that `work` takes, with nothing queued before it and nothing left after it."""
        start = self.now()
        work()
        return self.now() - start

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Charge a stretch of the run to `name`."""
        start = self.now()
        yield
        self.parts_s[name] += self.now() - start

    def total_s(self) -> float:
        return self.now() - self._started

    def spent(self) -> dict[str, float]:
        """The parts so far, with what none of them covers as `other`."""
        return added(self.parts_s, {"other": max(0.0, self.total_s() - sum(self.parts_s.values()))})


def added(*parts_s: Mapping[str, float]) -> dict[str, float]:
    total_s: dict[str, float] = defaultdict(float)
    for parts in parts_s:
        for name, seconds in parts.items():
            total_s[name] += seconds
    return dict(total_s)
