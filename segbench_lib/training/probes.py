"""Short synchronised measurements, kept apart from the epochs so that those never wait."""

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from segbench_lib.devices.base import Device
from segbench_lib.records import LEAST_QUERIES, MOST_QUERIES, WARM_UP_QUERIES, Kernel, Latency, Recipe, Spread
from segbench_lib.training.engine import DTYPES, Engine
from segbench_lib.training.loaders import Batch
from segbench_lib.training.timing import Clock

_FILLING_PRODUCT_S = 0.003  # a shorter product may not fill the device
_FIRST_SIDE = 1024
_LARGEST_SIDE = 8192


def spread_ms(seconds: list[float]) -> Spread:
    times = [1e3 * value for value in seconds]
    return Spread(
        mean=statistics.fmean(times), median=statistics.median(times), min=min(times), max=max(times), count=len(times)
    )


def time_steps(engine: Engine, clock: Clock, batch: Batch, steps: int) -> tuple[Spread, float]:
    """Each step timed alone; then, as a witness, the milliseconds a step takes in an unbroken window.

    The window ends by reading the loss back, which cannot return early. If the clock failed to wait for the
    device, the two disagree.
    """
    engine.start_training()
    engine.step(*batch)
    single = [clock.time(lambda: engine.step(*batch)) for _ in range(steps)]
    engine.metrics.total(engine.group)

    def window() -> None:
        for _ in range(steps):
            engine.step(*batch)
        engine.metrics.total(engine.group)

    return spread_ms(single), 1e3 * clock.time(window) / steps


def time_inference(engine: Engine, clock: Clock, images: torch.Tensor, with_transfer: bool, seconds: float) -> Latency:
    """One query at a time, from uint8 crops to labels. With transfer, both start and end on the host."""
    query = query_from_host(engine, images.cpu()) if with_transfer else partial(engine.predict, images)
    repeat_for(clock, query, seconds / 5, least=3, most=WARM_UP_QUERIES)
    times_s = repeat_for(clock, query, seconds, LEAST_QUERIES[50], MOST_QUERIES)
    tails = {
        f"p{percent}_ms": 1e3 * float(np.percentile(times_s, percent)) if len(times_s) >= least else None
        for percent, least in LEAST_QUERIES.items()
    }
    return Latency(
        batch_size=len(images),
        with_transfer=with_transfer,
        samples_per_s=len(images) * len(times_s) / sum(times_s),
        latencies_ms=[float(f"{1e3 * value:.5g}") for value in times_s],
        **tails,
    )


def query_from_host(engine: Engine, images: torch.Tensor) -> Callable[[], object]:
    """From uint8 images on the host to their labels on the host."""
    host = engine.device.pinned(images) if engine.recipe.pin_memory else images
    return lambda: engine.predict(host.to(engine.device.torch_device, non_blocking=True)).cpu()


def repeat_for(clock: Clock, work: Callable[[], object], seconds: float, least: int, most: int) -> list[float]:
    times_s: list[float] = []
    while len(times_s) < least or (sum(times_s) < seconds and len(times_s) < most):
        times_s.append(clock.time(work))
    return times_s


def matrix_tflops(device: Device, clock: Clock, recipe: Recipe) -> float:
    """The best rate of one large matrix product, in the precision that the convolutions use."""

    def best_s(side: int) -> float:
        left, right = (torch.randn(side, side).to(DTYPES[recipe.precision]).to(device.torch_device) for _ in range(2))
        kept = [left]  # a lazy device would skip a product that nothing refers to

        def multiply() -> None:
            kept[0] = left @ right
            device.mark_step()

        return min(clock.time(multiply) for _ in range(8))

    before, side = torch.get_float32_matmul_precision(), _FIRST_SIDE
    torch.set_float32_matmul_precision("high" if recipe.precision == "tf32" else "highest")
    try:
        while (seconds := best_s(side)) < _FILLING_PRODUCT_S and side < _LARGEST_SIDE:
            side *= 2
        return 2 * side**3 / seconds / 1e12
    finally:
        torch.set_float32_matmul_precision(before)


def trace_steps(engine: Engine, batch: Batch, path: Path, steps: int = 3) -> list[Kernel]:
    """Save a profiler trace of a few training steps, and return its costliest kernels."""
    activities = engine.device.profiler_activities()
    engine.start_training()
    with engine.device.profiler() as profile:
        for _ in range(steps):
            engine.step(*batch)
        engine.device.synchronize()
    engine.metrics.total(engine.group)
    path.parent.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(path))
    events = [event for event in profile.key_averages() if not getattr(event, "is_user_annotation", False)]
    if len(activities) == 1:
        costs_us = {event.key: event.self_cpu_time_total for event in events}
    else:  # an operator repeats the time of the kernels that it launched
        on_host = torch.autograd.DeviceType.CPU
        costs_us = {event.key: event.self_device_time_total for event in events if event.device_type != on_host}
    top = sorted((name for name in costs_us if costs_us[name] > 0), key=costs_us.__getitem__, reverse=True)[:10]
    total_us = sum(costs_us.values())
    return [
        Kernel(name=name[:120], share=costs_us[name] / total_us, ms_per_step=costs_us[name] / steps / 1e3)
        for name in top
    ]
