"""Starting Python for a device, with the interpreter, variables and set-up lines of the profile."""

import contextlib
import json
import os
import sys
from pathlib import Path
from string import Template
from subprocess import DEVNULL, TimeoutExpired, run
from typing import Any

from segbench_lib.errors import InputError
from segbench_lib.files import PACKAGE, digest, project_folder
from segbench_lib.params import Params, PythonEnvironment

_PROBE_TIMEOUT_S = 900


def family_entry(table: dict[str, Any], device: str) -> Any:
    """The entry for `hpu-lazy:0`, else for `hpu-lazy`, else for `hpu`."""
    family = device.partition(":")[0]
    return next((table[key] for key in (device, family, family.partition("-")[0]) if key in table), None)


def python_command(params: Params, device: str | None) -> list[str]:
    """The start of a command that runs Python for `device`. With None, segbench's own Python."""
    if params.environments_file:
        raise InputError(
            f"These settings keep their environments in {params.environments_file}, which cannot be read here.\n"
            "Give `environments` again if the devices need any, with --set environments_file=none."
        )
    environment: PythonEnvironment | None = family_entry(params.environments, device) if device else None
    if environment is None:
        return [sys.executable]
    default = "python" if environment.setup else sys.executable  # set-up lines usually activate one
    python = os.path.expanduser(Template(environment.python or default).safe_substitute(os.environ))  # noqa: PTH111
    # Only the set-up lines are shell text. Paths and values travel as arguments.
    lines = [
        "set -e",
        'segbench_command=("$@")',
        "set --",  # a sourced script sees them, and conda's or oneAPI's would take them for its own
        *environment.setup,
        'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"',
        'exec env "${segbench_command[@]}"',
    ]
    variables = [f"{key}={Template(value).safe_substitute(os.environ)}" for key, value in environment.variables.items()]
    return ["bash", "-c", "\n".join(lines), str(_library_folder(params)), *variables, python]


def ask(params: Params, device: str | None, question: str, *details: str) -> dict[str, Any]:
    """Put a question to `segbench_lib.probe` in the device's environment."""
    command = [*python_command(params, device), "-m", "segbench_lib.probe", question, device or "", *details]
    try:
        done = run(
            command, capture_output=True, text=True, stdin=DEVNULL, timeout=_PROBE_TIMEOUT_S, cwd=project_folder()
        )
    except TimeoutExpired:
        raise InputError(f"The environment for {device} gave no answer in {_PROBE_TIMEOUT_S} s.") from None
    for line in reversed(done.stdout.splitlines()):  # vendors' libraries print banners
        if line.startswith("{"):
            with contextlib.suppress(ValueError):
                return _checked(json.loads(line), device)
    said = "\n  ".join(done.stderr.strip().splitlines()[-2:]) or f"It ended with status {done.returncode}."
    raise InputError(f"Python for {device} failed. Check its entry under `environments`, if it has one.\n  {said}")


def _checked(answer: dict[str, Any], device: str | None) -> dict[str, Any]:
    if "refused" in answer:
        raise InputError(answer["refused"])
    if missing := answer.get("missing"):
        raise InputError(
            f"The environment for {device} lacks {', '.join(missing)}. There, run: pip install {' '.join(missing)}"
        )
    return answer


def _library_folder(params: Params) -> Path:
    """A folder that holds segbench_lib alone. Its real parent may be a site-packages with another torch."""
    folder = params.workdir / "executed" / ".library" / digest(str(PACKAGE))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / PACKAGE.name).symlink_to(PACKAGE)
    return folder
