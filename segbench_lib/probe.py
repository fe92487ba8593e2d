"""`python -m segbench_lib.probe QUESTION [DEVICE ...]`: answers about a device or a model, as a last line of JSON.

The pipeline asks in a process of its own, in that device's environment, so it never imports torch or holds a
card. Only the standard library is imported until the environment is known to be complete.
"""

import dataclasses
import importlib.util
import json
import sys
from typing import Any

from segbench_lib.errors import InputError, RunError

# What a kernel that trains needs, by the name it is imported under and the name pip knows.
NEEDED = {
    "ipykernel": "ipykernel", "jinja2": "jinja2",
    "matplotlib": "matplotlib", "numpy": "numpy", "PIL": "pillow", "psutil": "psutil",
    "pydantic": "pydantic", "torch": "torch", "tqdm": "tqdm", "yaml": "pyyaml",
}  # fmt: skip


def answer(question: str, name: str = "", *details: str) -> dict[str, Any]:
    """`details` are what the question needs: further modules to look for, a list of devices, settings."""
    further = {"find": details, "find_each": details[1:]}.get(question, ())
    needed = NEEDED | {module: module for module in further}
    if missing := [package for module, package in needed.items() if importlib.util.find_spec(module) is None]:
        return {"missing": missing}
    from segbench_lib.devices import BACKENDS, find, open_device

    if question == "names":
        return {"names": list(BACKENDS), "alone": [name for name, (_, variables) in BACKENDS.items() if variables]}
    if question == "find":
        return dataclasses.asdict(find(name))
    if question == "find_each":
        return {name: dataclasses.asdict(find(name)) for name in json.loads(details[0])}
    if question == "model":
        find(name)  # the process is then set up as a kernel's is
        return _files_of_model(*details)
    device = open_device(name)
    from segbench_lib.training.provenance import environment, installed_libraries

    return environment(device, "", {}, libraries=installed_libraries()).model_dump(mode="json")


def _files_of_model(settings: str, classes: str) -> dict[str, Any]:
    from segbench_lib.models import build_model
    from segbench_lib.params import Params
    from segbench_lib.records import watch_files

    params = Params.model_validate_json(settings)
    return watch_files(lambda: build_model(params.model, int(classes), params.width, 0, params.model_args)).model_dump()


if __name__ == "__main__":
    try:
        print(json.dumps(answer(*sys.argv[1:])))
    except (InputError, RunError) as error:
        print(json.dumps({"refused": str(error)}))
