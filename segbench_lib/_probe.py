"""`python -m segbench_lib._probe QUESTION [DEVICE]`: answers about a device, as a last line of JSON.

The pipeline asks in a process of its own, in that device's environment, so it never imports torch or holds a
card. Only the standard library is imported until the environment is known to be complete.
"""

import dataclasses
import importlib.util
import json
import sys
from typing import Any

from segbench_lib._errors import InputError, RunError

# What a kernel that trains needs, by the name it is imported under and the name pip knows.
NEEDED = {
    "ipykernel": "ipykernel", "matplotlib": "matplotlib", "numpy": "numpy", "PIL": "pillow", "psutil": "psutil",
    "pydantic": "pydantic", "torch": "torch", "tqdm": "tqdm", "yaml": "pyyaml",
}  # fmt: skip


def answer(question: str, name: str = "", *also_needed: str) -> dict[str, Any]:
    needed = NEEDED | {module: module for module in also_needed}
    if missing := [package for module, package in needed.items() if importlib.util.find_spec(module) is None]:
        return {"missing": missing}
    from segbench_lib.devices._open import BACKENDS, find, open_device

    if question == "names":
        return {"names": list(BACKENDS)}
    if question == "find":
        return dataclasses.asdict(find(name))
    device = open_device(name)
    from segbench_lib.training._self_test import self_test

    return {"findings": self_test(device)}


if __name__ == "__main__":
    try:
        print(json.dumps(answer(*sys.argv[1:])))
    except (InputError, RunError) as error:
        print(json.dumps({"refused": str(error)}))
