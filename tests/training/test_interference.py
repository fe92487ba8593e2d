"""Signs of a disturbance, from made-up kernel counters with known answers, and from the real ones."""

import os
import subprocess
import time

import pytest

from segbench_lib import interference

SIBLING = 4_000_000  # another rank's process


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Ten seconds on a host, given as totals in seconds."""

    def write(at_s, cores, ours=0, waited=0, sibling=0, others=0, stolen=0, throttled=0, cgroup=2):
        idle = at_s * cores - ours - sibling - others - stolen
        row = f"1 0 0 {round(100 * idle / cores)} 0 0 0 {round(100 * stolen / cores)} 0 0"
        files = {
            "proc/stat": "".join(f"cpu{core} {row}\n" for core in range(cores)),
            f"proc/{os.getpid()}/task/1/schedstat": f"{int(ours * 1e9)} {int(waited * 1e9)} 5",
            f"proc/{SIBLING}/task/2/schedstat": f"{int(sibling * 1e9)} 0 5",
            "proc/pressure/cpu": f"some avg10=0 total={int(waited * 1e6)}\nfull avg10=0 total=0",
            "proc/self/cgroup": "0::/config/step" if cgroup == 2 else "3:cpuset:/\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/config/cpu.stat": f"nr_throttled 1\nthrottled_usec {int(throttled * 1e6)}",
            "sys/fs/cgroup/cpu,cpuacct/cpu.stat": f"nr_throttled 1\nthrottled_time {int(throttled * 1e9)}",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(time, "monotonic", lambda: at_s)

    def begin(cores=2, cgroup=2, **totals):
        monkeypatch.setattr(interference, "_ROOT", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)), raising=False)
        write(0, cores, cgroup=cgroup)
        monkeypatch.setattr(time, "sleep", lambda _: write(10, cores, cgroup=cgroup, **totals))

    return begin


def watched(**card):
    watch = interference.InterferenceWatch([SIBLING])
    time.sleep(10)
    return watch.stop(**card)


@pytest.mark.parametrize(
    ("totals", "signs"),
    [
        ({"ours": 19, "others": 0.3, "stolen": 0.6}, []),
        ({"ours": 20, "waited": 4}, []),  # behind its own workers
        ({"ours": 10, "sibling": 10, "waited": 4}, []),
        ({"cores": 50, "ours": 20, "others": 40, "waited": 0.1}, []),
        ({"ours": 10, "others": 10, "waited": 5}, ["run-queue delay"]),
        ({"ours": 15, "stolen": 5}, ["steal time"]),
        ({"ours": 10, "throttled": 5}, ["cgroup throttling"]),
        ({"ours": 10, "throttled": 5, "cgroup": 1}, ["cgroup throttling"]),
        ({"ours": 10, "throttled": 0.5, "cgroup": 1}, []),
    ],
)
def test_only_what_costs_the_run_is_a_disturbance(host, totals, signs):
    host(**totals)
    assert watched().signs == signs


def test_the_readings_by_hand(host):
    host(ours=8, waited=3, others=6, stolen=1, throttled=0.5)
    load = watched(card_processes=1)
    found = [load.run_queue_share, load.other_cores, load.steal_share, load.pressure_share, load.throttled_share]
    assert found == pytest.approx([0.3, 0.6, 1 / 15, 0.3, 0.05])
    assert load.signs == ["run-queue delay", "other processes on the card"]


def test_the_warning_before_a_start_is_for_a_busy_host_alone(host):
    host(others=10)
    assert interference.interference_now() == ["other processes using 1.0 of 2 cores"]
    host(cores=50, others=40)
    assert interference.interference_now() == []


def test_a_worker_that_starts_meanwhile_is_no_interference(host, monkeypatch):
    host(ours=10, sibling=10, waited=4)
    watch = interference.InterferenceWatch()
    monkeypatch.setattr(interference, "_working_pids", lambda: {os.getpid(), SIBLING})
    time.sleep(10)
    assert watch.stop().signs == []


def test_without_counters_nothing_is_claimed(tmp_path, monkeypatch):
    monkeypatch.setattr(interference, "_ROOT", tmp_path)
    assert interference.InterferenceWatch().stop().model_dump(exclude_none=True) == {"signs": []}


def test_counters_that_stay_at_zero_as_under_gvisor_claim_nothing(host, tmp_path, monkeypatch):
    host()
    (tmp_path / "proc/stat").write_text("cpu0 0 0 0 0 0 0 0 0 0 0\ncpu1 0 0 0 0 0 0 0 0 0 0\n")
    (tmp_path / f"proc/{os.getpid()}/task/1/schedstat").write_text("0 0 0")
    watch = interference.InterferenceWatch()
    monkeypatch.setattr(time, "monotonic", lambda: 10)
    assert watch.stop(card_processes=0).disturbed is None
    host(ours=19)
    assert watched().disturbed is False


@pytest.mark.skipif(not interference._text("proc/self/schedstat"), reason="this kernel has no scheduler statistics")
def test_a_real_stranger_on_our_core_is_noticed():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    other_machine = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    try:
        watch, end = interference.InterferenceWatch(), time.monotonic() + 0.4
        while time.monotonic() < end:
            pass
        assert "run-queue delay" in watch.stop().signs
    finally:
        other_machine.kill()
        other_machine.wait()
        os.sched_setaffinity(0, allowed)
