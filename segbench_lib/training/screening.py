"""One launch of a screening: a run's own steps on generated frames, cut to a number of seconds."""

import io
import itertools
import math
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from segbench_lib.devices.base import Device
from segbench_lib.errors import InputError
from segbench_lib.files import from_project, write_json
from segbench_lib.interference import InterferenceWatch
from segbench_lib.interrupts import uninterrupted
from segbench_lib.params import Params
from segbench_lib.records import (
    CameraProbe,
    Launch,
    Planning,
    TimedEpoch,
    next_launch,
    screen_key,
    screen_name,
    set_aside,
)
from segbench_lib.training import cameras
from segbench_lib.training.console import Console
from segbench_lib.training.launch import EPOCHS, ShortLaunch
from segbench_lib.training.loaders import generated_frames
from segbench_lib.training.probes import repeat_for
from segbench_lib.training.provenance import recorded_settings
from segbench_lib.training.timing import Clock
from segbench_lib.training.trainer import Trainer
from segbench_lib.units import plural

# Of a launch's seconds. The step probe and the rest take a few steps each, whatever those cost.
_SHARES = {"training": 0.5, "inference": 0.2, "cameras": 0.3}
_INFERENCE_PROBES = 4
_MOST_PROBE_STEPS = 6
_SHORTENED = {"epochs", "trace", "autotune", "probe_steps", "latency_seconds"}
_CROPS_PER_FRAME = 8  # for each crop of a batch, so that an epoch has 128 steps


class Screening(ShortLaunch):
    """Call `time_epochs`, `time_steps` and `save`; the other steps are optional.

    `seconds` is for measuring; building and compiling come on top. `number` counts the launches of this device and
    recipe, and None takes the next. `fit_with` is the `accumulate` to use where the profile's own did not fit.
    """

    def __init__(
        self,
        device: Device,
        params: Params,
        recipe: str,
        seconds: float = 10.0,
        number: int | None = None,
        fit_with: int | None = None,
    ):
        if not isinstance(seconds, int | float) or not 0 < seconds <= 86_400:
            raise InputError(f"seconds cannot be {seconds!r}. Give a number above 0, up to a day's.")
        for name, value, most in (("number", number, 2**31), ("fit_with", fit_with, params.batch_size)):
            if value is not None and (type(value) is not int or not 1 <= value <= most):
                raise InputError(f"{name} cannot be {value!r}. Give None, or a whole number from 1 to {most:,}.")
        model = params.model if params.compare_models else None
        entrant = screen_name(device.name, recipe, model)
        number = number or next_launch(params.results_folder, entrant)
        self._params = params.changed(accumulate=fit_with or params.accumulate, cards=[1])
        # On a card, each candidate takes minutes to compile. A CPU would compile only for a run of many epochs.
        skips_search = device.kind != "cpu" and params.autotune == "auto"
        brief = self._params.changed(epochs=1, trace=False, autotune="off" if skips_search else params.autotune)
        if params.class_weights:  # the user's are for other classes than the generated ones. Any cost the same
            brief = brief.changed(class_weights="balanced")
        crops = min(1000, _CROPS_PER_FRAME * params.batch_size)
        with device.memory_guard():
            super().__init__(
                device, generated_frames(params, classes="study", crops_per_frame=crops), brief, recipe, seed=number
            )
        self.name = f"{entrant}_{number}"
        self._console = Console(self.name, params.results_folder / "screening")
        self._key = screen_key(params)
        self._seconds = seconds
        self._fit_with = fit_with
        self._cameras: CameraProbe | None = None
        self._saved = False
        shorter = {
            "probe_steps": min(params.probe_steps, _MOST_PROBE_STEPS),
            "latency_seconds": min(params.latency_seconds, _SHARES["inference"] * seconds / _INFERENCE_PROBES),
        }
        self._config = replace(self._config, params=brief.changed(**shorter))
        if skips_search and recipe == "tuned":
            self._found.notes["search"] = (
                "The screening left out the search for faster settings, which takes minutes, and ran the vendor's "
                "stock ones. A full run may be faster; autotune=on searches in a screening too."
            )
            self._console.say("runs the stock settings; --set autotune=on searches for faster ones, in some minutes")
        if fit_with:
            self._found.notes["fit"] = (
                f"A batch of {params.batch_size} did not fit, so each step adds up {fit_with} smaller ones "
                f"(accumulate={fit_with}). Batch norm then sees one of those at a time."
            )

    def time_epochs(self, epochs: int = EPOCHS, most_s: float | None = None) -> list[TimedEpoch]:
        """Train in `epochs` stretches, which by default share half of the launch's seconds."""
        return super().time_epochs(epochs, most_s or _SHARES["training"] * self._seconds / epochs)

    def time_cameras(self) -> CameraProbe | None:
        """Serve the profile's cameras, and find the most that the device sustains."""
        self._cameras = self._probe("cameras", self._time_cameras) if self._params.cameras.count else None
        if found := self._cameras:
            first = found.trials[0]
            self._console.say(
                f"sustains {plural(found.most_cameras, 'camera')} of {found.height}x{found.width} at {found.fps:g} "
                f"frames a second; with {first.cameras}, {first.missed:,} of {first.frames:,} frames were late"
            )
        return self._cameras

    def save(self) -> Launch:
        """Write the record. Saving again after a later step adds that step's figures to it."""
        self._require_timings()
        if "planning" not in self._found.parts_s:
            self._planning = self._probe("planning", self._plan)
        with self._working(), uninterrupted():
            fields = self._measured(self._timed)
            # The profile's own, so that screenings of any length are repeats of each other and of its runs.
            fields["params"] |= self._params.model_dump(include=_SHORTENED) | recorded_settings(self._params)
            launch = Launch(**fields, purpose="screening", cameras=self._cameras, planning=self._planning)
            path = self._params.results_folder / f"{self.name}.json"
            if not self._saved:
                set_aside(path)
                self._console.say(f"saved {from_project(path)}")
            write_json(path, launch.model_dump(mode="json"))
            self._saved = True
        return launch

    @contextmanager
    def _working(self) -> Iterator[None]:
        with super()._working(), self._config.device.memory_guard():
            yield

    def _time_cameras(self, trainer: Trainer, clock: Clock) -> CameraProbe:
        params, wanted = self._params, self._params.cameras
        height, width = map(int, wanted.size.split("x")) if wanted.size else (params.crop_height, params.crop_width)
        query, watch = cameras.frame_query(trainer.engine, height, width), InterferenceWatch()
        trials = cameras.try_cameras(query, clock, wanted, _SHARES["cameras"] * self._seconds)
        load = self._monitor.load(watch)
        return CameraProbe(
            height=height, width=width, fps=wanted.fps, deadline_ms=wanted.deadline_ms, trials=trials, load=load
        )

    def _plan(self, trainer: Trainer, clock: Clock) -> Planning:
        """What a whole run pays for that a launch does not time."""
        engine, crops = trainer.engine, math.ceil(self._config.batch_size / self._params.accumulate)
        batch = [part[:crops] for part in trainer.loop.first_batch()]
        engine.start_evaluating()
        scoring_s = statistics.median(repeat_for(clock, lambda: engine.score(*batch), 0, least=5, most=5))
        engine.metrics.total(engine.group)
        is_written_meanwhile = self._config.device.kind != "cpu"
        checkpoint_s = clock.time(
            engine.state if is_written_meanwhile else lambda: torch.save(engine.state(), io.BytesIO())
        )
        steps = [self._found.parts_s.get(name, {}) for name in ("setup", "check_parity", "matrix", "inference")]
        parts = itertools.chain.from_iterable(step.items() for step in (*steps, *self._warm_ups[:1]))
        queries_s = sum(sum(probe.latencies_ms) for probe in self._found.inference) / 1e3
        return Planning(
            fixed_s=max(0.0, sum(seconds for name, seconds in parts if name != "autotune") - queries_s),
            scoring_samples_per_s=crops / scoring_s,
            checkpoint_s=checkpoint_s,
            least_accumulate=self._fit_with,
        )
