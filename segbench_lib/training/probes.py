"""Short measurements that wait for the device after each call. They are kept apart from the epochs, which never do."""

import statistics
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from segbench_lib.records.method import LEAST_QUERIES, MOST_QUERIES, WARM_UP_QUERIES
from segbench_lib.records.schema import KernelTime, Latency, Load, Precision, Spread
from segbench_lib.training.engine import DTYPES, Engine
from segbench_lib.training.loaders import Batch
from segbench_lib.training.monitor import Monitor
from segbench_lib.training.timing import Repeats, Work, measure

_FILLING_PRODUCT_S = 0.003  # a shorter matrix product may not fill the device
_FIRST_SIDE = 1024
_LARGEST_SIDE = 8192


@dataclass(frozen=True)
class StepTimes:
    """A training step, timed in two ways that must agree."""

    alone_ms: Spread
    window_ms: float
    load: Load


def time_steps(engine: Engine, monitor: Monitor, batch: Batch, steps: int) -> StepTimes:
    """Time each step alone, then all of them in one unbroken window.

    The window ends by reading the loss back, which cannot return early. So if the clock failed to wait for the
    device, the two would disagree.
    """
    step = partial(engine.step, *batch)

    def window() -> None:
        for _ in range(steps):
            step()
        engine.read_metrics()

    engine.start_training()
    watch = monitor.start_watch()  # over both, since either alone is too short to judge
    [alone_s] = measure([step], Repeats(steps), monitor, warm_up=Repeats(1)).times_s
    engine.read_metrics()
    [[window_s]] = measure([window], Repeats(1), monitor).times_s
    times_ms = [1e3 * seconds for seconds in alone_s]
    alone_ms = Spread(
        mean=statistics.fmean(times_ms),
        median=statistics.median(times_ms),
        min=min(times_ms),
        max=max(times_ms),
        count=steps,
    )
    return StepTimes(alone_ms, 1e3 * window_s / steps, monitor.load(watch))


def time_inference(
    engine: Engine, monitor: Monitor, images: torch.Tensor, with_transfer: bool, seconds: float
) -> Latency:
    """Time one query after another, from uint8 crops to labels. With transfer, they start and end on the host."""
    query = query_from_host(engine, images.cpu()) if with_transfer else partial(engine.predict, images)
    budget = Repeats(LEAST_QUERIES[50], MOST_QUERIES, seconds)
    samples = measure([query], budget, monitor, warm_up=Repeats(3, WARM_UP_QUERIES, seconds / 5))
    [times_s] = samples.times_s
    percentiles = {
        f"p{percent}_ms": 1e3 * float(np.percentile(times_s, percent)) if len(times_s) >= least else None
        for percent, least in LEAST_QUERIES.items()
    }
    return Latency(
        batch_size=len(images),
        with_transfer=with_transfer,
        samples_per_s=len(images) * len(times_s) / sum(times_s),
        latencies_ms=rounded_ms(times_s),
        load=samples.load,
        **percentiles,
    )


def rounded_ms(times_s: list[float]) -> list[float]:
    """Convert to milliseconds with five digits, which keeps a record small."""
    return [float(f"{1e3 * seconds:.5g}") for seconds in times_s]


def query_from_host(engine: Engine, images: torch.Tensor) -> Work:
    """Return a query that takes uint8 images on the host to their labels on the host."""
    host = engine.device.pinned(images) if engine.recipe.pin_memory else images
    return lambda: engine.predict(host.to(engine.device.torch_device, non_blocking=True)).cpu()


def matrix_tflops(monitor: Monitor, precision: Precision) -> float:
    """Return the best rate of one large matrix product, in the precision that the convolutions use."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    try:
        side = _FIRST_SIDE
        while True:
            seconds = _best_product_s(monitor, DTYPES[precision], side)
            if seconds >= _FILLING_PRODUCT_S or side >= _LARGEST_SIDE:
                return 2 * side**3 / seconds / 1e12
            side *= 2
    finally:
        torch.set_float32_matmul_precision(before)


def _best_product_s(monitor: Monitor, dtype: torch.dtype, side: int) -> float:
    device = monitor.device
    left = torch.randn(side, side).to(dtype).to(device.torch_device)
    right = torch.randn(side, side).to(dtype).to(device.torch_device)
    kept = [left]  # a lazy device would skip a product that nothing refers to

    def multiply() -> None:
        kept[0] = left @ right
        device.mark_step()

    return min(measure([multiply], Repeats(8), monitor).times_s[0])


def trace_steps(engine: Engine, batch: Batch, path: Path, steps: int = 3) -> list[KernelTime]:
    """Save a profiler trace of a few training steps, and return its ten costliest kernels."""
    engine.start_training()
    with engine.device.profiler() as profile:
        for _ in range(steps):
            engine.step(*batch)
        engine.device.synchronize()
    engine.read_metrics()
    path.parent.mkdir(parents=True, exist_ok=True)
    profile.export_chrome_trace(str(path))

    events = [event for event in profile.key_averages() if not getattr(event, "is_user_annotation", False)]
    if len(engine.device.profiler_activities()) == 1:
        costs_us = {event.key: event.self_cpu_time_total for event in events}
    else:  # an operator repeats the time of the kernels that it launched
        on_host = torch.autograd.DeviceType.CPU
        costs_us = {event.key: event.self_device_time_total for event in events if event.device_type != on_host}
    total_us = sum(costs_us.values())
    costliest = sorted(costs_us.items(), key=lambda item: item[1], reverse=True)[:10]
    return [
        KernelTime(name=name[:120], share=cost_us / total_us, ms_per_step=cost_us / steps / 1e3)
        for name, cost_us in costliest
        if cost_us > 0
    ]
