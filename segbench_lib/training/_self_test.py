"""Parity and the timer check on a small network, for `segbench doctor`."""

import torch

from segbench_lib.devices._device import Device
from segbench_lib.models import build_model
from segbench_lib.params import Params
from segbench_lib.records._result import TIMER_SLACK
from segbench_lib.training._clock import Clock
from segbench_lib.training._engine import Engine
from segbench_lib.training._failures import explained
from segbench_lib.training._parity import ParityCheck
from segbench_lib.training._probes import time_steps

CLASSES = 20


def self_test(device: Device) -> list[tuple[str, bool]]:
    """Each finding, and whether it is sound."""
    findings = []
    network = build_model("unet", CLASSES, width=8)
    check = ParityCheck(network, CLASSES)
    for label, recipe in (("reference", device.reference()), ("tuned", device.candidates(None)[0])):
        with explained(device, 4):
            parity = check.measure(device, recipe)
        outputs, gradients, inference = ("not finite" if error is None else f"{error:.1e}" for error in parity.errors)
        findings.append((
            f"parity, {label} ({recipe.precision}): outputs {outputs}, gradients {gradients}, inference {inference}; "
            f"limits {parity.output_tolerance:g} and {parity.gradient_tolerance:g}",
            parity.passed,
        ))  # fmt: skip
    # On a card the step must far outlast its queueing, or a clock that does not wait would pass.
    width, shape = (8, (4, 64, 64)) if device.kind == "cpu" else (64, (4, 384, 512))
    engine = Engine(device, build_model("unet", CLASSES, width), CLASSES, Params(), device.reference())
    images, labels = torch.randint(256, (*shape, 3)).byte(), torch.randint(CLASSES, shape).byte()
    batch = images.to(device.torch_device), labels.to(device.torch_device)
    with explained(device, shape[0]):
        engine.step(*batch)
        single, window_ms = time_steps(engine, Clock(device), batch, steps=8)
    sound = single.median * TIMER_SLACK >= window_ms
    return [*findings, (f"timer: a step takes {single.median:.1f} ms alone and {window_ms:.1f} ms in a window", sound)]
