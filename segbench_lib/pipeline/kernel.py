"""Executing one notebook with papermill, in a kernel of its own."""

import json
import logging
import math
import os
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, TextIO

from segbench_lib.errors import KernelDied, OutOfTime, RunError, error_named
from segbench_lib.files import project_folder, write_bytes, write_json
from segbench_lib.records import NOTEBOOKS, PARTS_TYPE, Notebook, Scrubber, map_texts


class _ExecutedCopy:
    """Where papermill saves, after every cell. So even a killed run leaves nothing private in its notebook."""

    ADDRESS = "segbench://executed.ipynb"

    def __init__(self, path: Path, scrubber: Scrubber):
        self._path = path
        self._scrubber = scrubber

    def pretty_path(self, _address: str) -> str:
        return str(self._path)

    def write(self, text: str, _address: str) -> None:
        notebook = json.loads(text)
        notebook["metadata"]["papermill"] |= {"input_path": None, "output_path": None}
        notebook["metadata"] = map_texts(self._scrubber.text, notebook["metadata"])
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":  # prose is the author's own, and may name pictures for the report
                cell["source"] = self._scrubber.text("".join(cell["source"]))
                cell["outputs"] = list(map(self._scrubbed, cell["outputs"]))
        write_bytes(self._path, json.dumps(notebook, indent=1).encode())

    def _scrubbed(self, output: dict[str, Any]) -> dict[str, Any]:
        if output["output_type"] == "error":
            return output | {key: map_texts(self._scrubber.message, output[key]) for key in ("evalue", "traceback")}
        if output["output_type"] == "stream":
            scrub = self._scrubber.message if output["name"] == "stderr" else self._scrubber.text
            return output | {"text": scrub("".join(output["text"]))}
        if PARTS_TYPE not in (data := output["data"]):  # the report's parts come from scrubbed records
            for kind in data:
                if kind in ("text/html", "text/markdown"):  # where a mark such as <path> would be taken for a tag
                    data[kind] = re.sub("<(path|secret)>", r"&lt;\1&gt;", self._scrubber.text("".join(data[kind])))
                elif kind.startswith("text/"):
                    data[kind] = self._scrubber.text("".join(data[kind]))
                elif kind.endswith("json"):
                    data[kind] = map_texts(self._scrubber.text, data[kind])
        return output


class _Echo:
    """A kernel's output, on its way to the terminal or a job's log."""

    def __init__(self, stream: TextIO, scrubber: Scrubber):
        self._stream = stream
        self._scrubber = scrubber
        self.flush = stream.flush

    def write(self, text: str) -> None:
        self._stream.write(self._scrubber.without_secrets(text))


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

    # jsonschema would spend seconds compiling this optional grammar of addresses, which no notebook's schema uses.
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
    import papermill
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpec
    from nbclient.exceptions import CellTimeoutError, DeadKernelError
    from papermill.iorw import papermill_io

    # A log would get a line for each refresh of a progress bar.
    is_watched = sys.stdout.isatty() and sys.stderr.isatty() and not quiet
    variables = {"TQDM_DISABLE": "" if is_watched else "1"}
    variables["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    for logger in ("papermill", "traitlets", "asyncio"):  # the last would add a traceback to an interrupt
        logging.getLogger(logger).setLevel(logging.CRITICAL)
    results = Path(parameters.get("workdir", "."), "executed", parameters.get("results", ""))
    scrubber = Scrubber.of_results(results)
    papermill_io.register(_ExecutedCopy.ADDRESS, _ExecutedCopy(output, scrubber))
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

        write_json(source := Path(sockets) / name, Notebook(name).without_scratch())
        if name in NOTEBOOKS and "budget_s" in Notebook(name).parameters:  # whatever was last tried in that cell
            parameters = {"budget_s": None} | parameters
        try:
            papermill.execute_notebook(
                str(source).replace("{", "{{").replace("}", "}}"),
                _ExecutedCopy.ADDRESS,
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
                stdout_file=None if quiet else _Echo(sys.stdout, scrubber),
                stderr_file=None if quiet else _Echo(sys.stderr, scrubber),
            )
        except papermill.PapermillExecutionError as error:
            said = scrubber.without_secrets(error.evalue)
            if error.ename == "KeyboardInterrupt":
                raise KeyboardInterrupt from None
            raise error_named(error.ename, said) from None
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
