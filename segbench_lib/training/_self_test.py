"""The checks of `segbench doctor`, on the device. Each is announced and reported at once, as a line of JSON.

pipeline/_doctor.py reads those lines, so it knows which check a crash or a hang belongs to.
"""

import gc
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from segbench_lib._errors import RunError
from segbench_lib.devices import Device
from segbench_lib.training._acceptance import Acceptance, NotApplicable
from segbench_lib.training._failures import explained, is_spoilt
from segbench_lib.training._provenance import environment

Check = Callable[[], tuple[bool, str]]
_MOST_CHARACTERS = 600


def run_checks(device: Device, folder: str, scope: str, compile: str, done: list[str]) -> dict[str, Any]:
    """`scope` is `short`, `full`, or `team` under torchrun. The checks that are `done` are left out."""
    tests = Acceptance(device, Path(folder), compile)
    checks = _checks(tests, scope)
    _tell(planned=list(checks), environment=environment(device, "", {}).model_dump(mode="json", exclude={"code"}))
    for name, check in checks.items():
        if name in done:
            continue
        _tell(begun=name)
        start = time.perf_counter()
        outcome, detail = _outcome(device, check)
        seconds = round(time.perf_counter() - start, 1)
        _tell(check={"name": name, "outcome": outcome, "detail": detail[:_MOST_CHARACTERS], "seconds": seconds})
        if outcome == "failed" and is_spoilt(device):
            break  # a new process takes the rest
        gc.collect()
        device.release_memory()
    return {}


def _checks(tests: Acceptance, scope: str) -> dict[str, Check]:
    """The cheap ones first, so that a slow compiler cannot keep them from running."""
    if scope == "team":
        return {"two cards": tests.two_cards}
    device, recipes = tests.device, tests.candidates()
    reference = device.reference()
    checks: dict[str, Check] = {f"parity, reference ({reference.precision})": partial(tests.parity, reference)}
    if scope == "short":
        checks[f"parity, tuned ({recipes[0].precision})"] = partial(tests.parity, recipes[0])
        return checks | {"timer": tests.timer}
    for precision in device.precisions:
        if precision != reference.precision:
            checks[f"parity, {precision}"] = partial(tests.parity, reference.but(precision=precision))
    checks |= {
        "timer": tests.timer,
        "optimiser": tests.optimizer,
        "hidden waits": tests.hidden_waits,
        "peak memory": tests.peak_memory,
        "meter": tests.meter,
        "loader workers": tests.loader,
        "resuming": tests.resuming,
        "trace": tests.trace,
        "out of memory": tests.out_of_memory,
        "compilation": tests.compilation,
    }
    checks |= {f"parity, candidate '{recipe.label}'": partial(tests.parity, recipe) for recipe in recipes}
    return checks | {"graphs": tests.graphs}


def _outcome(device: Device, check: Check) -> tuple[str, str]:
    try:
        with explained(device, 4):
            passed, detail = check()
    except NotApplicable as reason:
        return "skipped", str(reason)
    except RunError as error:
        return "failed", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())}"
    return "passed" if passed else "failed", detail


def _tell(**event: object) -> None:
    print(f"\n{json.dumps(event)}\n", end="", flush=True)  # on a line of its own, whatever a library has printed
