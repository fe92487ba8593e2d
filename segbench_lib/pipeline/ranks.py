"""Data-parallel runs: torchrun starts this module once for each card, and each executes the notebook."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from segbench_lib.errors import RunError, SegbenchError, error_named
from segbench_lib.pipeline.environments import Python
from segbench_lib.pipeline.kernel import execute
from segbench_lib.pipeline.plan import PlannedRun
from segbench_lib.records.notebooks import TRAIN
from segbench_lib.records.redact import Scrubber

LOCALHOST = "127.0.0.1"
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


@dataclass(frozen=True)
class Nodes:
    """The hosts that share a run, and which of them this is."""

    count: int = 1
    rank: int = 0
    first_host: str = LOCALHOST
    port: int | None = None


ONE_NODE = Nodes()


def execute_on_ranks(
    run: PlannedRun, notebook: Path, parameters: dict[str, Any], python: Python, nodes: Nodes, scrubber: Scrubber
) -> None:
    """Execute 02_train once for each of this node's cards. If ranks fail, raise the first one's error."""
    with tempfile.TemporaryDirectory() as folder:
        request: dict[str, Any] = {"notebook": str(notebook), "parameters": parameters, "python": python.command}
        request["command_pid"] = os.getpid()
        Path(folder, "request.json").write_text(json.dumps(request))
        options = {
            "nproc-per-node": run.cards // nodes.count,
            "nnodes": nodes.count,
            "node-rank": nodes.rank,
            "master-addr": nodes.first_host,
            "master-port": nodes.port or free_port(),
        }
        # torchrun only starts processes, so segbench's own torch does. The kernels use the device's environment.
        command = [sys.executable, "-m", "torch.distributed.run"]
        command += [f"--{name}={value}" for name, value in options.items()]
        command += ["-m", __name__, folder]
        variables = {"OMP_NUM_THREADS": "1", "PT_HPU_AUTOLOAD": "0"}  # what torchrun would set, with a warning
        if nodes.first_host == LOCALHOST:
            variables["GLOO_SOCKET_IFNAME"] = LOOPBACK
        log = notebook.with_name(f"{run.name}.torchrun{nodes.rank}.log")
        with log.open("w") as errors:
            variables |= os.environ | python.variables  # each rank's kernel inherits them
            process = subprocess.Popen(command, env=variables, stderr=errors, stdin=subprocess.DEVNULL)
            try:
                process.wait()
            finally:
                process.terminate()
                process.wait()
                log.write_text(scrubber.message(log.read_text(errors="replace")))
        failures = sorted(Path(folder).glob("error_*.json"), key=lambda path: path.stat().st_mtime_ns)
        if failures:  # the first has the cause; the others only lost their peer
            raise error_named(*json.loads(failures[0].read_text()))
        if process.returncode:
            raise RunError(f"torchrun ended with status {process.returncode}; its messages are in {log.name}.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOCALHOST, 0))
        return probe.getsockname()[1]


def exit_with(command_pid: int, parent_pid: int) -> None:
    """End this process, and so its kernel, when the command or the parent has gone. Neither may leave a card held."""

    def are_alive() -> bool:
        if os.getppid() != parent_pid or not psutil.pid_exists(command_pid):
            return False
        return psutil.Process(command_pid).status() != psutil.STATUS_ZOMBIE

    def watch() -> None:
        while are_alive():
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    threading.Thread(target=watch, daemon=True).start()


def _run_rank(folder: Path) -> int:
    """Execute the notebook as one rank, and leave any error in `folder`."""
    request = json.loads((folder / "request.json").read_text())
    rank = int(os.environ["RANK"])
    exit_with(request["command_pid"], os.getppid())  # torchrun outlives a killed segbench
    notebook = Path(request["notebook"])
    output = notebook.with_stem(f"{notebook.stem}_rank{rank}") if rank else notebook
    try:
        execute(TRAIN, output, request["parameters"], Python(request["python"]), quiet=rank > 0)
    except SegbenchError as error:
        (folder / f"error_{rank}.json").write_text(json.dumps([type(error).__name__, str(error)]))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank(Path(sys.argv[1])))
