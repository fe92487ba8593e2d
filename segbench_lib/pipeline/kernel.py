"""Executing one notebook with papermill, in a kernel of its own."""

import json
import logging
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from segbench_lib.errors import InputError, KernelDied, OutOfTime, RunError, error_named, some
from segbench_lib.files import project_folder, write_bytes, write_json
from segbench_lib.records.notebooks import Notebook
from segbench_lib.records.redact import Scrubber

_START_S = 300  # for a kernel to start


def execute(
    name: str,
    output: Path,
    parameters: dict[str, Any],
    python: list[str],
    quiet: bool = False,
    most_s: float | None = None,
) -> None:
    """Run the steps of `notebooks/<name>`, and keep the executed copy as `output`. It is ended after `most_s`.

    An error in the kernel is raised here again, with its type.
    """
    deadline = time.monotonic() + (most_s or math.inf)

    def left_s(_cell: object = None) -> float | None:
        return None if most_s is None else max(0.01, deadline - time.monotonic())

    notebook = Notebook(name)
    _check_parameters(notebook, parameters)
    # jsonschema would spend seconds compiling this optional grammar of addresses, which no notebook's schema uses.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    import papermill  # slow to load, and a dry run does without
    from papermill.iorw import papermill_io

    for logger in ("papermill", "traitlets", "asyncio"):  # the last would add a traceback to an interrupt
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    scrubber = Scrubber.of_results(Path(parameters.get("workdir", "."), "executed", parameters.get("results", "")))
    papermill_io.register(_ExecutedCopy.ADDRESS, _ExecutedCopy(output, scrubber))
    # Socket files, because kernels race for TCP ports; in a short path, because their names are limited.
    short_folder = "/tmp" if os.access("/tmp", os.W_OK) else None
    with tempfile.TemporaryDirectory(dir=short_folder) as sockets, _typed_errors(scrubber, deadline):
        source = Path(sockets) / name
        write_json(source, notebook.without_scratch())
        papermill.execute_notebook(
            str(source).replace("{", "{{").replace("}", "}}"),  # papermill fills parameters into its paths
            _ExecutedCopy.ADDRESS,
            parameters,
            kernel_name="python3",
            kernel_manager_class=_kernel_manager(python, sockets, quiet),
            cwd=str(project_folder()),
            start_timeout=min(_START_S, math.ceil(left_s() or _START_S)),
            timeout_func=left_s,
            shutdown_kernel="immediate",
            request_save_on_cell_execute=not quiet,
            progress_bar=False,
            coalesce_streams=True,
            stdout_file=None if quiet else _Echo(sys.stdout, scrubber),
            stderr_file=None if quiet else _Echo(sys.stderr, scrubber),
        )


def _check_parameters(notebook: Notebook, parameters: dict[str, Any]) -> None:
    """Refuse a user's copy that lacks a parameter, since it would pass over the value and do something else."""
    missing = [name for name, value in parameters.items() if value is not None and name not in notebook.parameters]
    if missing:
        raise InputError(
            f"{notebook.path} has no parameter {some(missing)}. Move it away, and `segbench init .` copies today's."
        )


def _kernel_manager(python: list[str], sockets: str, quiet: bool) -> type:
    """Make a kernel manager that starts this Python. It needs no kernelspec, so a user's own cannot get in the way."""
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpec

    argv = [*python, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--HistoryManager.enabled=False"]
    shows_bars = sys.stdout.isatty() and sys.stderr.isatty() and not quiet  # a log would get a line for each refresh
    variables = {"TQDM_DISABLE": "" if shows_bars else "1", "MPLBACKEND": "module://matplotlib_inline.backend_inline"}

    class Manager(AsyncKernelManager):
        def __init__(self, **arguments: Any):
            super().__init__(transport="ipc", ip=f"{sockets}/k", connection_file=f"{sockets}/k.json", **arguments)

        @property
        def kernel_spec(self) -> KernelSpec:
            return KernelSpec(language="python", env=variables, argv=argv)

    return Manager


@contextmanager
def _typed_errors(scrubber: Scrubber, deadline: float) -> Iterator[None]:
    """Turn papermill's errors into segbench's own."""
    from nbclient.exceptions import CellTimeoutError, DeadKernelError
    from papermill import PapermillExecutionError

    try:
        yield
    except PapermillExecutionError as error:
        if error.ename == "KeyboardInterrupt":
            raise KeyboardInterrupt from None
        raise error_named(error.ename, scrubber.without_secrets(error.evalue)) from None
    except DeadKernelError:
        raise KernelDied(
            "Its kernel was killed, most likely because the host ran out of memory. Lower batch_size or workers, "
            "or ask for more memory; the same command goes on from what was saved."
        ) from None
    except (CellTimeoutError, RuntimeError) as error:
        if isinstance(error, CellTimeoutError) or time.monotonic() >= deadline:
            raise OutOfTime("The time is spent.") from None
        raise RunError(f"Its kernel did not start ({error}). Run `segbench doctor`.") from None


class _ExecutedCopy:
    """Where papermill saves, after every cell. So even a killed run leaves nothing private in its notebook."""

    ADDRESS = "segbench://executed.ipynb"

    def __init__(self, path: Path, scrubber: Scrubber):
        self._path = path
        self._scrubber = scrubber

    def pretty_path(self, _address: str) -> str:
        return str(self._path)

    def write(self, text: str, _address: str) -> None:
        notebook = self._scrubber.notebook(json.loads(text))
        write_bytes(self._path, json.dumps(notebook, indent=1).encode())


class _Echo:
    """A kernel's output, on its way to the terminal or a job's log."""

    def __init__(self, stream: TextIO, scrubber: Scrubber):
        self._stream = stream
        self._scrubber = scrubber
        self.flush = stream.flush

    def write(self, text: str) -> None:
        self._stream.write(self._scrubber.without_secrets(text))
