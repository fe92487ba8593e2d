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

from segbench_lib.errors import InputError, RunError
from segbench_lib.params import Params
from segbench_lib.pipeline.environments import python_command
from segbench_lib.pipeline.kernel import execute
from segbench_lib.pipeline.plan import Planned
from segbench_lib.records import Scrubber


@dataclass
class Nodes:
    count: int = 1
    rank: int = 0
    first_host: str = "127.0.0.1"
    port: int | None = None


def launch(params: Params, run: Planned, notebook: Path, parameters: dict[str, Any], nodes: Nodes) -> None:
    # torchrun only starts processes, so segbench's own torch does; the kernels use the device's environment.
    with tempfile.TemporaryDirectory() as folder:
        job = {"notebook": str(notebook), "parameters": parameters, "python": python_command(params, run.device)}
        (Path(folder) / "job.json").write_text(json.dumps(job | {"owner": os.getpid()}))
        command = [
            *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={run.cards // nodes.count}"),
            *(f"--nnodes={nodes.count}", f"--node-rank={nodes.rank}", f"--master-addr={nodes.first_host}"),
            *(f"--master-port={nodes.port or free_port()}", "-m", __name__, folder),
        ]
        variables = {"OMP_NUM_THREADS": "1", "PT_HPU_AUTOLOAD": "0"}  # what torchrun would set, with a warning
        if nodes.first_host == "127.0.0.1":
            variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
        log = notebook.with_name(f"{run.name}.torchrun{nodes.rank}.log")
        with log.open("w") as errors:
            process = subprocess.Popen(command, env=variables | os.environ, stderr=errors, stdin=subprocess.DEVNULL)
            try:
                process.wait()
            finally:
                process.terminate()
                process.wait()
                log.write_text(Scrubber(params).message(log.read_text(errors="replace")))
        # The first rank to fail has the cause; the others only lost their peer.
        for path in sorted(Path(folder).glob("error_*.json"), key=lambda path: path.stat().st_mtime_ns):
            refused, message = json.loads(path.read_text())
            raise (InputError if refused else RunError)(message)
        if process.returncode:
            raise RunError(f"torchrun ended with status {process.returncode}; its messages are in {log.name}.")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def leave_with(owner: int, parent: int) -> None:
    """End this process, and so its kernel, when either of those has gone. Neither may leave a card held."""

    def watch() -> None:
        while (
            os.getppid() == parent
            and psutil.pid_exists(owner)
            and psutil.Process(owner).status() != psutil.STATUS_ZOMBIE
        ):
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    threading.Thread(target=watch, daemon=True).start()


def _run_rank(folder: Path) -> int:
    job, rank = json.loads((folder / "job.json").read_text()), int(os.environ["RANK"])
    leave_with(job["owner"], os.getppid())  # torchrun outlives a killed segbench
    notebook = Path(job["notebook"])
    try:
        output = notebook.with_stem(f"{notebook.stem}_rank{rank}") if rank else notebook
        execute("02_train.ipynb", output, job["parameters"], job["python"], quiet=rank > 0)
    except (InputError, RunError) as error:
        (folder / f"error_{rank}.json").write_text(json.dumps([isinstance(error, InputError), str(error)]))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank(Path(sys.argv[1])))
