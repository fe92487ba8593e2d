"""The one clock. Every reading waits for the device first; otherwise it would time the queueing of work."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from segbench_lib.devices._device import Device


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

    def carry_over(self, parts_s: dict[str, float], total_s: float) -> None:
        """Add what an interrupted attempt had spent by its last checkpoint. The gap since is left out."""
        for name, seconds in parts_s.items():
            self.parts_s[name] += seconds
        self._started -= total_s
