"""`segbench doctor`: which devices there are, and whether each works. The checks run in processes of their own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import psutil

from segbench_lib import __version__
from segbench_lib.files import project_folder, write_json
from segbench_lib.params import Params
from segbench_lib.pipeline.discovery import look_for
from segbench_lib.pipeline.environments import python_command
from segbench_lib.pipeline.ranks import free_port
from segbench_lib.records import Scrubber, utc_now
from segbench_lib.units import plural

DOCTOR_FORMAT = 1
DEVICE_S = 460.0  # for all checks of one device
SILENCE_S = 240.0  # for one check, or it counts as hung
TEAM_S = 120.0
_LOST = "starting"  # stands for a check where the process ended before any had begun


def doctor(params: Params, full: bool = False, as_json: bool = False) -> int:
    def say(text: str) -> None:
        print(text, file=sys.stderr if as_json else sys.stdout, flush=True)

    devices, findings = [], look_for(params, params.devices)
    has_card = any(name != "cpu" and not found["problem"] for name, found in findings.items())
    for name, found in findings.items():
        entry = {"name": name, "problem": found["problem"], "torch": found["torch"], "cards": found["cards"]}
        if found["problem"]:
            say(f"{name}: not available: {found['problem']}")
            devices.append(entry | {"passed": False if found["card_is_idle"] or params.devices else None})
            continue
        say(f"{name}: found, {found['hardware'] or 'card'}, torch {found['torch']}")
        with tempfile.TemporaryDirectory() as folder:
            examination = _Examination(params, name, folder, say)
            is_bystander = name == "cpu" and has_card and not params.devices  # the minutes are the card's
            examination.run(full and not is_bystander, found["cards"])
        checks = examination.checks
        passed = all(check["outcome"] in ("passed", "skipped") for check in checks)
        devices.append(entry | {"passed": passed, "environment": examination.environment, "checks": checks})
    passed = all(device["passed"] is not False for device in devices)
    report = {
        "format": DOCTOR_FORMAT,
        "passed": passed,
        "full": full,
        "segbench": __version__,
        "finished_at": utc_now(),
    }
    report["devices"] = _without_private_details(devices, Scrubber(params))
    if full:
        path = params.workdir / "report" / "doctor.json"
        write_json(path, report)
        failed = sum(device["passed"] is False for device in devices)
        say(f"{plural(failed, 'device')} failed." if failed else "No check failed.")
        if unusable := [name for name, found in findings.items() if found["problem"] and found.get("is_present")]:
            say(f"Present, but not examined: {', '.join(unusable)}. The lines above say why.")
        say(f"Wrote {path}. It names no user, host or folder, so it can go with a bug report.")
    if as_json:
        print(json.dumps(report, indent=1))
    return 0 if passed else 1


class _Examination:
    """A check that ends or hangs its process fails alone: another process takes up the rest."""

    def __init__(self, params: Params, device: str, folder: str, say: Callable[[str], None]):
        self._params = params
        self._device = device
        self._folder = folder
        self._say = say
        self._ends_at = time.monotonic() + DEVICE_S
        self.checks: list[dict[str, Any]] = []
        self.environment: dict[str, Any] | None = None

    def run(self, full: bool, cards: int | None) -> None:
        if full and cards == 1:
            self._note("two cards", "skipped", "there is only one")
        elif full:  # a CPU stands for two
            self._run_scope("ranks", time.monotonic() + TEAM_S)
        self._run_scope("full" if full else "short", self._ends_at)

    def _run_scope(self, scope: str, ends_at: float) -> None:
        left = ["two cards"] if scope == "ranks" else [_LOST]
        while left and time.monotonic() < ends_at:
            before, running, cause = len(self.checks), None, ""
            for event in self._events(scope, ends_at):
                if "planned" in event:
                    left, self.environment = event["planned"], event["environment"]
                running, cause = event.get("begun", running), event.get("refused", cause or event.get("ended", ""))
                if "check" in event:
                    self._note(**event["check"])
                    running = None
            left = [name for name in left if name not in self._done]
            if left and (running or len(self.checks) == before):
                self._note(running or left[0], "failed", cause)
                left.remove(running or left[0])
        for name in left:
            self._note(name, "not run", "the time was used up")

    def _events(self, scope: str, ends_at: float) -> Iterator[dict[str, Any]]:
        """What the first process prints, and last how it `ended`."""
        with contextlib.ExitStack() as stack:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            ranks = _team_variables() if scope == "ranks" else [{}]
            processes = [self._start(scope, variables, log) for variables in ranks]
            stack.callback(_end, processes)
            is_late, first = threading.Event(), processes[0]

            def give_up() -> None:
                is_late.set()
                _end(processes)

            assert first.stdout
            while True:
                alarm = threading.Timer(min(SILENCE_S, ends_at - time.monotonic()), give_up)
                alarm.daemon = True
                alarm.start()
                line = first.stdout.readline()
                alarm.cancel()
                if not line:
                    break
                with contextlib.suppress(ValueError):  # vendors' libraries print banners
                    if line.startswith("{"):
                        yield json.loads(line)
            status = first.wait()
            log.seek(0)
            said = " ".join(log.read().strip().splitlines()[-2:])[-400:]
            yield {"ended": "it did not end in time" if is_late.is_set() else f"it ended with status {status}. {said}"}

    def _start(self, scope: str, variables: dict[str, str], log: Any) -> "subprocess.Popen[str]":
        asked = {"folder": self._folder, "scope": scope, "compile": self._params.compile, "done": self._done}
        python = python_command(self._params, self._device)
        return subprocess.Popen(
            [*python, "-m", "segbench_lib.doctor", self._device, json.dumps(asked)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if variables.get("RANK", "0") == "0" else subprocess.DEVNULL,
            stderr=log,
            text=True,
            errors="replace",
            cwd=project_folder(),
            env=os.environ | {"TQDM_DISABLE": "1"} | variables,
            start_new_session=True,
        )

    @property
    def _done(self) -> list[str]:
        return [check["name"] for check in self.checks]

    def _note(self, name: str, outcome: str, detail: str, seconds: float | None = None) -> None:
        self.checks.append({"name": name, "outcome": outcome, "detail": detail, "seconds": seconds})
        self._say(f"  {outcome if outcome in ('passed', 'skipped') else outcome.upper():<7} {name}: {detail}")


def _team_variables() -> list[dict[str, str]]:
    """What torchrun would set for two processes on this host."""
    shared = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["GLOO_SOCKET_IFNAME"] = "lo" if psutil.LINUX else "lo0"
    return [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def _end(processes: "list[subprocess.Popen[str]]") -> None:
    """With their loader workers and compilers, none of which may keep a card."""
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _without_private_details(value: Any, scrubber: Scrubber, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _without_private_details(item, scrubber, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_private_details(item, scrubber) for item in value]
    return scrubber.message(value) if key in ("detail", "problem") and value else value
