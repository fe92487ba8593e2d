"""Direct evidence of other work on this host, from Linux's own counters. Elsewhere nothing is read."""

import multiprocessing
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from segbench_lib.host import core_count
from segbench_lib.records.schema import Load

LIMIT = 0.1  # the share of a timed interval that may be lost before it counts as disturbed
BUSY_SHARE = 0.2  # of the cores, before a run has started
_LEAST_LOST_S = 0.03  # /proc/stat counts in hundredths of a second
_ROOT = Path("/")


@dataclass
class _Counters:
    """Totals in seconds since each counter began. Core times are summed over the cores that we may use."""

    at_s: float
    ran_s: dict[str, float]  # for each thread of ours
    waited_s: dict[str, float]  # runnable but without a core, for each thread that does the run's work
    idle_s: float | None
    stolen_s: float | None
    pressure_s: float | None
    throttled_s: float | None


class InterferenceWatch:
    """Reads the counters now and at `stop`, and does nothing in between."""

    def __init__(self, more_pids: Collection[int] = ()):
        """`more_pids` are further processes that belong to the run, such as its other ranks."""
        self.own_pids = {*more_pids, *own_pids()}
        self._start = _read_counters(self.own_pids)

    def stop(self, card_processes: int | None = None, card_clock_mhz: float | None = None) -> Load:
        """Return how much time was lost to other work, and the causes that were past the limit."""
        self.own_pids |= _working_pids()  # loader workers may have started since
        start = self._start
        end = _read_counters(self.own_pids)
        seconds = end.at_s - start.at_s
        idle_s = _rise(start.idle_s, end.idle_s)
        stolen_s = _rise(start.stolen_s, end.stolen_s)
        pressure_s = _rise(start.pressure_s, end.pressure_s)
        throttled_s = _rise(start.throttled_s, end.throttled_s)
        # The worst thread, since all the others wait for it at the next barrier.
        waited_s = max(_rises(start.waited_s, end.waited_s), default=None)
        others_s = None
        steal_share = None
        if idle_s is not None and stolen_s is not None:
            wanted_s = max(core_count() * seconds - idle_s, seconds)
            steal_share = min(1.0, stolen_s / wanted_s)
            if end.ran_s:
                busy_s = core_count() * seconds - idle_s - stolen_s
                others_s = max(0.0, busy_s - sum(_rises(start.ran_s, end.ran_s)))

        lost_s = {
            # Our own workers also make us wait, and other processes on spare cores do not. It takes both.
            "run-queue delay": min(waited_s or 0, others_s or 0),
            "steal time": (steal_share or 0) * seconds,
            "cgroup throttling": throttled_s or 0,
        }
        causes = [cause for cause, lost in lost_s.items() if lost > max(LIMIT * seconds, _LEAST_LOST_S)]
        if card_processes:
            causes.append("other processes on the card")

        def share(part_s: float | None) -> float | None:
            return None if part_s is None else round(part_s / seconds, 4)

        return Load(
            signs=causes,
            run_queue_share=None if others_s is None else share(waited_s),
            other_cores=share(others_s),
            steal_share=steal_share,
            pressure_share=share(pressure_s),
            throttled_share=share(throttled_s),
            card_processes=card_processes,
            card_clock_mhz=card_clock_mhz,
            cpu_clock_mhz=_cpu_clock_mhz(),
        )


def interference_now(seconds: float = 0.5) -> list[str]:
    """Watch the host for a moment, and name what would disturb a run that started now."""
    watch = InterferenceWatch()
    time.sleep(seconds)
    load = watch.stop()
    # A sleeping process waits for no core, so here the others' use of the cores has to speak for itself.
    if load.other_cores and load.other_cores > BUSY_SHARE * core_count():
        return [f"other processes using {load.other_cores:.1f} of {core_count()} cores", *load.signs]
    return load.signs


def own_pids() -> set[int]:
    """Return the ids of this process, its loader workers, and the papermill or Jupyter that started it."""
    return _working_pids() | {os.getppid()}


def _working_pids() -> set[int]:
    return {os.getpid(), *(child.pid for child in multiprocessing.active_children() if child.pid)}


def _read_counters(pids: set[int]) -> _Counters:
    """Read /proc directly: psutil gives neither a thread's wait for a core nor a cgroup's throttling."""
    ran_s = {}
    waited_s = {}
    working = _working_pids()
    for pid in pids:
        for thread in _threads(pid):
            fields = _text(f"proc/{pid}/task/{thread}/schedstat").split()
            if not any(map(int, fields)):  # a sandbox such as gVisor shows counters, but leaves them at zero
                continue
            ran_s[thread] = int(fields[0]) / 1e9
            if pid in working:
                waited_s[thread] = int(fields[1]) / 1e9
    idle_s, stolen_s = _core_times_s()
    pressure = re.search(r"some .*total=(\d+)", _text("proc/pressure/cpu"))
    pressure_s = int(pressure[1]) / 1e6 if pressure else None
    return _Counters(time.monotonic(), ran_s, waited_s, idle_s, stolen_s, pressure_s, _throttled_s())


def _core_times_s() -> tuple[float | None, float | None]:
    """Return idle and stolen time. The kernel times idleness exactly, and only samples the rest at its ticks."""
    rows = re.findall(r"^cpu(\d+) (.*)", _text("proc/stat"), re.MULTILINE)
    allowed = os.sched_getaffinity(0) if rows else set()
    ticks = [list(map(int, row.split())) for core, row in rows if int(core) in allowed]
    if not any(map(any, ticks)) or len(ticks) < len(allowed):  # a container may count nothing, or renumber its cores
        return None, None
    idle = sum(row[3] + row[4] for row in ticks)  # idle, and waiting for a disk
    stolen = sum(row[7] for row in ticks)
    per_second = os.sysconf("SC_CLK_TCK")
    return idle / per_second, stolen / per_second


def _throttled_s() -> float | None:
    """Add up the time held back by a quota, on our control group or any above it, in either version of cgroups."""
    seconds = []
    for controllers, group in re.findall(r"^\d+:([^:]*):/(.*)", _text("proc/self/cgroup"), re.MULTILINE):
        if controllers and "cpu" not in controllers.split(","):
            continue
        for folder in (Path(group), *Path(group).parents):
            stat = _text(Path("sys/fs/cgroup", controllers, folder, "cpu.stat"))
            match = re.search(r"throttled_(usec|time) (\d+)", stat)
            if match:
                seconds.append(int(match[2]) / (1e6 if match[1] == "usec" else 1e9))
    return sum(seconds) if seconds else None


def _cpu_clock_mhz() -> float | None:
    """Return the clock of the core that this thread last ran on. Most virtual machines do not tell."""
    fields = _text("proc/thread-self/stat").rpartition(")")[2].split()
    khz = _text(f"sys/devices/system/cpu/cpu{fields[36]}/cpufreq/scaling_cur_freq").strip() if fields else ""
    return int(khz) / 1e3 if khz.isdecimal() else None


def _rise(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else max(0.0, end - start)


def _rises(start: dict[str, float], end: dict[str, float]) -> list[float]:
    return [max(0.0, total - start.get(thread, 0.0)) for thread, total in end.items()]


def _threads(pid: int) -> list[str]:
    try:
        return [path.name for path in (_ROOT / f"proc/{pid}/task").iterdir()]
    except OSError:
        return []


def _text(path: str | Path) -> str:
    """Read a counter's file. It is empty where this kernel lacks the counter, or the thread has just ended."""
    try:
        return (_ROOT / path).read_text()
    except OSError:
        return ""
