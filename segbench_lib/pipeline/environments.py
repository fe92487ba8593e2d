"""Starting Python for a device, with the interpreter, variables and set-up lines of the profile."""

import contextlib
import json
import os
import sys
from pathlib import Path
from string import Template
from subprocess import DEVNULL, TimeoutExpired, run
from typing import Any, TypeVar

from segbench_lib.errors import InputError, error_named
from segbench_lib.files import PACKAGE, digest, project_folder
from segbench_lib.params import Params

T = TypeVar("T")
_PROBE_TIMEOUT_S = 900


def entry_for(table: dict[str, T], device: str) -> T | None:
    """Return a table's entry for `hpu-lazy:0`, else that for `hpu-lazy`, else that for `hpu`."""
    backend = device.partition(":")[0]
    vendor = backend.partition("-")[0]
    return next((table[key] for key in (device, backend, vendor) if key in table), None)


def python_command(params: Params, device: str) -> list[str]:
    """Return the start of a command line that runs Python for a device."""
    if params.environments_file:
        raise InputError(
            f"These settings keep their environments in {params.environments_file}, which cannot be read here.\n"
            "Give `environments` again if the devices need any, with --set environments_file=none."
        )
    environment = entry_for(params.environments, device)
    if environment is None:
        return [sys.executable]
    default = "python" if environment.setup else sys.executable  # set-up lines usually activate one
    python = os.path.expanduser(_with_variables(environment.python or default))  # noqa: PTH111
    # Only the set-up lines are shell text. Paths and values travel as arguments.
    lines = [
        "set -e",
        'segbench_command=("$@")',
        "set --",  # a sourced script sees them, and conda's or oneAPI's would take them for its own
        *environment.setup,
        'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"',
        'exec env "${segbench_command[@]}"',
    ]
    variables = [f"{key}={_with_variables(value)}" for key, value in environment.variables.items()]
    return ["bash", "-c", "\n".join(lines), str(_library_folder(params.workdir)), *variables, python]


def ask(params: Params, device: str, question: str, **details: Any) -> dict[str, Any]:
    """Put a question to `segbench_lib.probe`, in the device's environment. An error there is raised here."""
    command = [*python_command(params, device), "-m", "segbench_lib.probe", question, device, json.dumps(details)]
    try:
        done = run(
            command, capture_output=True, text=True, stdin=DEVNULL, timeout=_PROBE_TIMEOUT_S, cwd=project_folder()
        )
    except TimeoutExpired:
        raise InputError(f"The environment for {device} gave no answer in {_PROBE_TIMEOUT_S} s.") from None
    for line in reversed(done.stdout.splitlines()):  # vendors' libraries print banners
        if line.startswith('{"answer"'):
            return json.loads(line)["answer"]
        if line.startswith('{"error"'):
            raise error_named(*json.loads(line).values())
    said = "\n  ".join(done.stderr.strip().splitlines()[-2:]) or f"It ended with status {done.returncode}."
    raise InputError(f"Python for {device} failed. Check its entry under `environments`, if it has one.\n  {said}")


def _with_variables(text: str) -> str:
    return Template(text).safe_substitute(os.environ)


def _library_folder(workdir: Path) -> Path:
    """Make a folder that holds segbench_lib alone. Its real parent may be a site-packages with another torch."""
    folder = workdir / "executed" / ".library" / digest(str(PACKAGE))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / PACKAGE.name).symlink_to(PACKAGE)
    return folder
