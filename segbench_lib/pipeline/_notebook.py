"""Executing one notebook with papermill, in a kernel of its own."""

import logging
import math
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from segbench_lib._errors import InputError, RunError
from segbench_lib._files import project_folder, read_json, shipped, write_json
from segbench_lib.records import NOTEBOOKS, SCREEN, Notebook

REPORT = "05_report.ipynb"


class KernelDied(RunError):
    pass


def tags(cell: dict[str, Any]) -> list[str]:
    return cell["metadata"].get("tags", [])


def cells_to_run(name: str) -> dict[str, Any]:
    """A notebook less its scratch cells. An early copy of one that measures nothing has no tags, and is run whole."""
    if name in (SCREEN, *NOTEBOOKS):
        return Notebook(name).without_scratch()
    notebook, tag = read_json(path := shipped("notebooks", name)), "report" if name == REPORT else "step"
    try:
        kept = [cell for cell in notebook["cells"] if {tag, "parameters"} & {*tags(cell)}]
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is not a notebook. Delete it, and `segbench init` copies one.") from None
    return notebook | {"cells": kept} if any(tag in tags(cell) for cell in kept) else notebook


class OutOfTime(RunError):
    pass


def execute(
    name: str,
    output: Path,
    parameters: dict[str, Any],
    python: list[str],
    quiet: bool = False,
    most_s: float | None = None,
) -> None:
    """Run `notebooks/<name>` less its scratch cells, and keep the executed copy. It is ended after `most_s`."""
    start = time.monotonic()

    def left_s(_cell: object = None) -> float | None:
        return None if most_s is None else max(0.01, start + most_s - time.monotonic())

    import papermill
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpec
    from nbclient.exceptions import CellTimeoutError, DeadKernelError

    # A log would get a line for each refresh of a progress bar.
    is_watched = sys.stdout.isatty() and sys.stderr.isatty() and not quiet
    variables = {"TQDM_DISABLE": "" if is_watched else "1"}
    variables["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    for logger in ("papermill", "traitlets"):
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    output.parent.mkdir(parents=True, exist_ok=True)
    # Socket files, because kernels race for TCP ports; in a short path, because their names are limited.
    with tempfile.TemporaryDirectory(dir="/tmp" if os.access("/tmp", os.W_OK) else None) as sockets:

        class Manager(AsyncKernelManager):
            """Needs no installed kernelspec, so a user's own `python3` cannot shadow the interpreter."""

            def __init__(self, **arguments: Any):
                super().__init__(transport="ipc", ip=f"{sockets}/k", connection_file=f"{sockets}/k.json", **arguments)

            @property
            def kernel_spec(self) -> KernelSpec:
                argv = [
                    *python,
                    "-m",
                    "ipykernel_launcher",
                    "-f",
                    "{connection_file}",
                    "--HistoryManager.enabled=False",
                ]
                return KernelSpec(language="python", env=variables, argv=argv)

        write_json(source := Path(sockets) / name, cells_to_run(name))
        if name in NOTEBOOKS and "retime" in Notebook(name).parameters:  # whatever was last tried in that cell
            parameters = {"retime": 0} | parameters
        try:
            papermill.execute_notebook(
                *(str(path).replace("{", "{{").replace("}", "}}") for path in (source, output)),
                parameters,
                kernel_name="python3",
                kernel_manager_class=Manager,
                cwd=str(project_folder()),
                start_timeout=min(300, math.ceil(left_s() or 300)),
                timeout_func=left_s,
                shutdown_kernel="immediate",
                request_save_on_cell_execute=not quiet,
                progress_bar=False,
                coalesce_streams=True,
                stdout_file=None if quiet else sys.stdout,
                stderr_file=None if quiet else sys.stderr,
            )
        except papermill.PapermillExecutionError as error:
            if error.ename == "InputError":
                raise InputError(error.evalue) from None
            if error.ename == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            raise RunError(error.evalue if error.ename == "RunError" else f"{error.ename}: {error.evalue}") from None
        except CellTimeoutError:
            raise OutOfTime("The time is spent.") from None
        except DeadKernelError:
            raise KernelDied(
                "Its kernel was killed, most likely because the host ran out of memory. Lower batch_size or workers, "
                "or ask for more memory; the same command goes on from what was saved."
            ) from None
        except RuntimeError as error:
            if most_s is not None and time.monotonic() - start >= most_s:
                raise OutOfTime("The time is spent.") from None
            raise RunError(f"Its kernel did not start ({error}). Run `segbench doctor`.") from None
