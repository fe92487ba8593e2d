"""Cameras as an open loop: frames fall due whether or not the last has been answered, so queueing shows."""

import math
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from segbench_lib.data import draw_scene
from segbench_lib.params import CameraSettings
from segbench_lib.records import CameraTrial
from segbench_lib.training.engine import Engine
from segbench_lib.training.probes import query_from_host, repeat_for
from segbench_lib.training.timing import Clock

Query = Callable[[], object]
_SIDE_STEP = 16  # the networks halve a frame four times
_LEAST_ROUNDS = 3
_WARM_UP_QUERIES = 3
_USUAL_TRIALS = 2  # a search tries the count that it expects, and one more


def frame_query(engine: Engine, height: int, width: int) -> Query:
    """From a whole uint8 frame on the host to its labels on the host."""
    margins = [(0, -height % _SIDE_STEP), (0, -width % _SIDE_STEP), (0, 0)]
    frame = torch.from_numpy(np.pad(draw_scene(height, width, seed=0, frame=0)[0], margins))[None]
    engine.start_evaluating()
    return query_from_host(engine, frame)


def try_cameras(query: Query, clock: Clock, wanted: CameraSettings, seconds: float) -> list[CameraTrial]:
    """The wanted cameras for half of `seconds`, then other counts until the most that are sustained is known."""
    repeat_for(clock, query, 0, _WARM_UP_QUERIES, _WARM_UP_QUERIES)  # a new size compiles
    trials = [serve(query, clock, wanted, wanted.count, seconds / 2)]
    window_ms = min(1e3 / wanted.fps, wanted.deadline_ms)
    # A failure of the first trial bounds nothing, so that one hiccup in it cannot end the search.
    sustained, too_many = wanted.count if trials[0].is_sustained else 0, math.inf
    while too_many > sustained + 1:
        expected = math.floor(window_ms / trials[-1].service_ms)
        stride = 2 ** max(0, len(trials) - 3)  # where the service time keeps misleading, the steps grow
        if expected <= sustained:
            count = min(sustained + stride, (sustained + too_many) / 2)
        elif expected >= too_many:
            count = max(too_many - stride, (sustained + too_many) / 2)
        else:
            count = expected
        trials.append(serve(query, clock, wanted, int(count), seconds / 2 / _USUAL_TRIALS))
        if trials[-1].is_sustained:
            sustained = trials[-1].cameras
        else:
            too_many = trials[-1].cameras
    return trials


def serve(query: Query, clock: Clock, wanted: CameraSettings, cameras: int, seconds: float) -> CameraTrial:
    """The cameras fire together, as a car's do, and their frames are answered one at a time, oldest first."""
    rounds = max(_LEAST_ROUNDS, round(seconds * wanted.fps))
    latencies_s: list[float] = []
    services_s: list[float] = []
    start = clock.now()
    last_deadline = start + (rounds - 1) / wanted.fps + wanted.deadline_ms / 1e3
    for frame in range(rounds * cameras):
        due = start + frame // cameras / wanted.fps
        if (early_s := due - clock.now()) > 0:
            time.sleep(early_s)
        elif latencies_s and clock.now() > last_deadline:  # all that still wait have missed theirs
            break
        services_s.append(clock.time(query))
        latencies_s.append(clock.now() - due)
    service_s = statistics.fmean(services_s)
    return CameraTrial(
        cameras=cameras,
        frames=rounds * cameras,
        missed=rounds * cameras - sum(1e3 * value <= wanted.deadline_ms for value in latencies_s),
        service_ms=1e3 * service_s,
        busy_share=cameras * wanted.fps * service_s,
        latencies_ms=[float(f"{1e3 * value:.5g}") for value in latencies_s],
    )
