"""Starting Python for a device, with the interpreter, variables and set-up lines of the profile."""

import contextlib
import json
import os
import sys
from pathlib import Path
from string import Template
from subprocess import TimeoutExpired, run
from typing import Any, NamedTuple, TypeVar

from segbench_lib.errors import InputError, error_named
from segbench_lib.files import PACKAGE, digest, project_folder
from segbench_lib.params import Params
from segbench_lib.records.redact import Scrubber, named_secrets

T = TypeVar("T")
_PROBE_TIMEOUT_S = 900
# It runs the set-up lines, then sets the variables, then becomes the command. $0 is the folder of segbench_lib.
_START_SCRIPT = """\
set -e
segbench_command=("$@")
set --  # a sourced script would take the arguments for its own
eval "$SEGBENCH_SETUP"
for segbench_name in "${!SEGBENCH_SET_@}"; do export "${segbench_name#SEGBENCH_SET_}=${!segbench_name}"; done
unset SEGBENCH_SETUP "${!SEGBENCH_SET_@}"
export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"
exec "${segbench_command[@]}"
"""


def entry_for(table: dict[str, T], device: str) -> T | None:
    """Return a table's entry for `hpu-lazy:0`, else that for `hpu-lazy`, else that for `hpu`."""
    backend = device.partition(":")[0]
    vendor = backend.partition("-")[0]
    return next((table[key] for key in (device, backend, vendor) if key in table), None)


class Python(NamedTuple):
    """How to start Python for a device."""

    command: list[str]
    variables: dict[str, str] = {}  # to add to its environment


OWN_PYTHON = Python([sys.executable])


def python_for(params: Params, device: str) -> Python:
    """Return the Python of a device. No variable or set-up line is on its command line, which `ps` shows to all."""
    if params.environments_file:
        raise InputError(
            f"These settings keep their environments in {params.environments_file}, which cannot be read here.\n"
            "Give `environments` again if the devices need any, with --set environments_file=none."
        )
    environment = entry_for(params.environments, device)
    if environment is None:
        return OWN_PYTHON
    default = "python" if environment.setup else sys.executable  # set-up lines usually activate one
    python = os.path.expanduser(with_variables(environment.python or default))  # noqa: PTH111
    variables = {f"SEGBENCH_SET_{name}": with_variables(value) for name, value in environment.variables.items()}
    variables["SEGBENCH_SETUP"] = "\n".join(environment.setup)
    return Python(["bash", "-c", _START_SCRIPT, str(_library_folder(params.workdir)), python], variables)


def variable_digests(params: Params) -> dict[str, dict[str, str]]:
    """Describe each entry of `environments` for the inputs of its records. A new token is no change."""
    digests = {}
    for device, environment in params.environments.items():
        values = {f"variable {name}": with_variables(value) for name, value in environment.variables.items()}
        if environment.python:
            values["python"] = with_variables(environment.python)
        if environment.setup:
            values["set-up"] = "\n".join(environment.setup)
        for secret in named_secrets(environment):  # records are shared, and a short one could be found from its digest
            values = {name: value.replace(secret, "") for name, value in values.items()}
        digests[device] = {name: digest(value) for name, value in values.items()}
    return digests


def ask(params: Params, device: str, question: str, **details: Any) -> dict[str, Any]:
    """Put a question to `segbench_lib.probe`, in the device's environment. An error there is raised here."""
    python = python_for(params, device)
    command = [*python.command, "-m", "segbench_lib.probe", question, device]
    try:
        done = run(
            command,
            input=json.dumps(details),
            capture_output=True,
            text=True,
            timeout=_PROBE_TIMEOUT_S,
            cwd=project_folder(),
            env=os.environ | python.variables,
        )
    except TimeoutExpired:
        raise InputError(f"The environment for {device} gave no answer in {_PROBE_TIMEOUT_S} s.") from None
    for line in reversed(done.stdout.splitlines()):  # vendors' libraries print banners
        if line.startswith('{"answer"'):
            return json.loads(line)["answer"]
        if line.startswith('{"error"'):
            raise error_named(*json.loads(line).values())
    said = "\n  ".join(done.stderr.strip().splitlines()[-2:]) or f"It ended with status {done.returncode}."
    said = Scrubber(params).without_secrets(said)
    raise InputError(f"Python for {device} failed. Check its entry under `environments`, if it has one.\n  {said}")


def with_variables(text: str) -> str:
    """Fill in each `$NAME` from this shell."""
    return Template(text).safe_substitute(os.environ)


def _library_folder(workdir: Path) -> Path:
    """Make a folder that holds segbench_lib alone. Its real parent may be a site-packages with another torch."""
    folder = workdir / "executed" / ".library" / digest(str(PACKAGE))
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / PACKAGE.name).symlink_to(PACKAGE)
    return folder
