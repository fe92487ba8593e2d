"""`segbench screen`: short launches in turn, until the verdicts on speed are settled or the time is spent."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from segbench_lib.errors import RunError
from segbench_lib.files import write_json
from segbench_lib.params import Params
from segbench_lib.pipeline import changes, tasks
from segbench_lib.pipeline.discovery import Findings
from segbench_lib.pipeline.environments import python_command
from segbench_lib.pipeline.estimate import OVERHEADS, Overheads, read_overheads, screenings
from segbench_lib.pipeline.kernel import OutOfTime, execute
from segbench_lib.pipeline.render import render
from segbench_lib.records import (
    SCREEN,
    STUDY_CLASSES,
    TRAIN,
    Launch,
    candidates_file,
    code_digest,
    next_launch,
    read_if_sound,
    screen_key,
    screen_name,
    set_aside,
    utc_now,
)
from segbench_lib.units import duration, plural

# Whether no more launches are wanted by the entrants that have had one since a time. The analysis answers it.
IsSettled = Callable[[Params, str], bool]
LEAST_ROUNDS = 3  # two launches say little of their spread, and a later machine is compared with these
GRACE = 0.05  # of the time, that a launch may overrun before it is ended
_MEASURING_SHARE = 0.1  # of an entrant's time, for one launch. Starting and compiling take as much again, or more
_MEASURING_S = (2.0, 40.0)
_RENDER_KERNELS = 1.5  # until it has been timed, the report is taken to cost as much as starting this many kernels


@dataclass
class _Entrant:
    device: str
    recipe: str
    params: Params
    fit_with: int | None = None
    launches: int = 0
    fixed_s: float = 0.0  # what its last launch took beside measuring
    once_s: float = 0.0  # the part of that which filled caches, and may be spared the next
    overheads_s: list[float] = field(default_factory=list)
    has_failed: bool = False

    def hoped_s(self, measuring_s: float) -> float:
        return self.fixed_s - self.once_s + measuring_s

    @property
    def name(self) -> str:
        return screen_name(self.device, self.recipe, self.params.model if self.params.compare_models else None)


class Screen:
    def __init__(self, params: Params, devices: Findings, started: float, options: str):
        """`started` is when the command began, by `time.monotonic`. `options` give a later one its settings."""
        self._options = options
        self._params = params
        self._folder = params.results_folder
        self._started = started
        self._budget_s = 60 * params.screen.minutes
        self._start_s = time.monotonic() - started
        self._render_s = read_overheads(self._folder).render_s
        # What is likely to take longest comes last, so that it cannot use up the others' time.
        self._entrants = [
            _Entrant(device, recipe, params.changed(model=model, cards=[1]))
            for is_cpu in (False, True)
            for recipe in sorted(params.recipes)
            for model in params.models
            for device in devices
            if (device == "cpu") == is_cpu
        ]
        least_s, most_s = _MEASURING_S
        self._usual_s = min(most_s, max(least_s, _MEASURING_SHARE * self._budget_s / len(self._entrants)))
        self._measuring_s = self._usual_s

    def run(self, is_settled: IsSettled, redo: bool = False) -> bool:
        """Launch, report, and say what was left out. False where an entrant has no figures."""
        since = utc_now()
        changes.watch_models(self._params, TRAIN, self._params.models, STUDY_CLASSES, self._entrants[0].device)
        self._set_aside_earlier(redo)
        rounds, settled = 0, False
        while not settled and self._round(rounds):
            rounds += 1
            settled = self._fewest_launches() >= LEAST_ROUNDS and is_settled(self._params, since)
        for entrant in self._entrants:
            if not entrant.launches and not entrant.has_failed:
                self._fail(entrant, self._no_time())
        if any(entrant.launches for entrant in self._entrants):
            self._report()
            self._conclude(settled)
        return not any(entrant.has_failed for entrant in self._entrants)

    def _round(self, number: int) -> bool:
        """Every other round runs backwards, so that a drift falls on all alike. False if no launch had time."""
        went_on = False
        entrants = [entrant for entrant in self._entrants[:: -1 if number % 2 else 1] if not entrant.has_failed]
        self._measuring_s = self._filling_s(entrants)
        for entrant in entrants:
            if self._has_time_for(entrant):
                went_on |= self._launch(entrant)
        return went_on

    def _filling_s(self, entrants: list[_Entrant]) -> float:
        """How long each launch of a round measures, so that whole rounds fill the time that is left."""
        spare_s = self._left_s() - self._reserve_s()
        least_s = max(_MEASURING_S[0], self._usual_s / 2)
        fitting: list[_Entrant] = []
        for entrant in entrants:
            if entrant.launches and sum(one.hoped_s(least_s) for one in (*fitting, entrant)) < spare_s:
                fitting.append(entrant)
        if not fitting:
            return least_s if any(entrant.launches for entrant in entrants) else self._usual_s
        fixed_s = statistics.fmean(entrant.fixed_s for entrant in fitting)
        each_s = spare_s / len(fitting)
        rounds = max(1, min(round(each_s / (fixed_s + self._usual_s)), int(each_s / (fixed_s + least_s))))
        return min(2 * _MEASURING_S[1], max(least_s, each_s / rounds - fixed_s))

    def _has_time_for(self, entrant: _Entrant) -> bool:
        if not entrant.launches:
            return self._time_for_s(entrant) > 0
        return entrant.hoped_s(self._measuring_s) < self._time_for_s(entrant) + GRACE / 2 * self._budget_s

    def _launch(self, entrant: _Entrant) -> bool:
        number, start = next_launch(self._folder, entrant.name), time.monotonic()
        name = f"{entrant.name}_{number}"
        print(f"[{duration(max(0, self._left_s()))} left] {name}", flush=True)
        parameters = tasks.notebook_parameters(
            self._params, "screen", device=entrant.device, recipe=entrant.recipe, seconds=self._measuring_s
        )
        parameters |= {"number": number, "fit_with": entrant.fit_with}
        parameters["overrides"] = self._params.switch_to(entrant.params.model)
        notebook = self._folder / "screening" / f"00_{name}.ipynb"
        most_s = self._time_for_s(entrant) + GRACE * self._budget_s
        problem = None
        try:
            execute(SCREEN, notebook, parameters, python_command(self._params, entrant.device), most_s=most_s)
        except RunError as error:
            problem = error
        if launch := read_if_sound(self._folder / f"{name}.json", Launch):
            if problem:
                print(f"Left out the cameras of {name}. {problem}", flush=True)
            self._count(entrant, launch, time.monotonic() - start, is_whole=not problem)
            return True
        if isinstance(problem, OutOfTime):
            print(f"Ended {name}: the time is spent.", flush=True)
        elif "out of memory" in str(problem) and self._cut_batch(entrant):
            return self._launch(entrant)
        else:
            self._fail(entrant, str(problem or "The notebook ended without writing its record."), notebook.name)
        return False

    def _count(self, entrant: _Entrant, launch: Launch, took_s: float, is_whole: bool) -> None:
        parts_s = launch.timing.parts_s
        # A first launch fills caches that the later ones find full.
        entrant.once_s = 0.0 if entrant.launches else parts_s.get("autotune", 0) + parts_s["warm_up"]
        entrant.fixed_s = max(0.0, took_s - self._measuring_s)
        entrant.launches += 1
        if is_whole:
            entrant.overheads_s.append(max(0.0, took_s - launch.timing.total_s))

    def _cut_batch(self, entrant: _Entrant) -> bool:
        """Into at least twice as many equal parts. False once a part is one crop."""
        batch_size, parts = entrant.params.batch_size, entrant.fit_with or entrant.params.accumulate
        if parts >= batch_size:
            return False
        counts = range(2 * parts, batch_size)
        entrant.fit_with = next((count for count in counts if batch_size % count == 0), batch_size)
        print(
            f"{plural(math.ceil(batch_size / parts), 'crop')} at a time do not fit {entrant.device} with "
            f"{entrant.recipe}. Trying {batch_size // entrant.fit_with}.",
            flush=True,
        )
        return True

    def _fail(self, entrant: _Entrant, reason: str, notebook: str = "") -> None:
        entrant.has_failed = True
        path = self._folder / "screening" / notebook
        tasks.record_failure(self._params, entrant.name, screen_key(entrant.params), reason, path)

    def _no_time(self) -> str:
        minutes = self._params.screen.minutes
        return (
            f"It was left out, since no launch of it ended within {minutes:g} min. Give more time, as in "
            f"--minutes {2 * max(1, math.ceil(minutes))}. What it has compiled is kept."
        )

    def _set_aside_earlier(self, redo: bool) -> None:
        """Earlier launches count with the new ones, unless the model's code has changed since."""
        codes = {model: code_digest(model, params=self._params) for model in self._params.models}
        own = {path: launch for path, launch in screenings(self._folder).items() if path.parent == self._folder}
        stale = [
            path
            for path, launch in own.items()
            if redo or codes.get(launch.model.name, launch.environment.code) != launch.environment.code
        ]
        # The timings of `tuned`'s candidates stay while runs rest on them, so that all seeds run one recipe.
        is_choice_free = redo and not any(self._folder.glob("results_*.json"))
        devices = {entrant.device for entrant in self._entrants if is_choice_free}
        if stale:
            set_aside(*stale, *(path for device in devices for path in self._folder.glob(candidates_file(device, "*"))))
            reason = "--redo was given" if redo else "the code has changed"
            print(f"Moved {plural(len(stale), 'earlier screening')} to superseded/: {reason}.", flush=True)
        for entrant in self._entrants:
            set_aside(self._folder / f"failed_{entrant.name}.json")

    def _report(self) -> None:
        if self._reserve_s() > self._left_s() + 2 * GRACE * self._budget_s:
            print(f"Left out the report, for lack of time. To write it: segbench render {self._options}")
        else:
            start = time.monotonic()
            render(self._params)
            self._render_s = time.monotonic() - start
        overheads = Overheads(start_s=self._start_s, kernel_s=self._kernel_s(), render_s=self._render_s)
        write_json(self._folder / OVERHEADS, overheads.model_dump())

    def _conclude(self, settled: bool) -> None:
        counts = ", ".join(
            f"{entrant.launches} of {entrant.name.removeprefix('screen_')}" for entrant in self._entrants
        )
        ending = (
            "More would change no verdict on speed."
            if settled
            else "The time ran out before speed was settled; the same command adds more."
        )
        print(f"\nLaunches in {duration(time.monotonic() - self._started)}: {counts}. {ending}")
        if max(self._params.cards) > 1:
            print("Left out scaling over several cards, which only a full run measures.")
        fits = [entrant.fit_with for entrant in self._entrants if entrant.launches and entrant.fit_with]
        more = f" --set accumulate={max(fits)}" if fits else ""
        if fits:
            batch_size = self._params.batch_size
            print(
                f"A batch of {batch_size} does not fit. accumulate={max(fits)} keeps it as the global batch, by adding "
                f"up the gradients of {batch_size // max(fits)} crops at a time. Batch norm then sees only that many, "
                "which can change quality; give every machine the same value to compare that."
            )
        print(f"Quality takes a full run. To price one: segbench report {self._options}{more} --dry-run")

    def _fewest_launches(self) -> int:
        return min((entrant.launches for entrant in self._entrants if not entrant.has_failed), default=0)

    def _left_s(self) -> float:
        return self._budget_s - (time.monotonic() - self._started)

    def _kernel_s(self) -> float:
        """The low median, since the very first launch also draws the frames."""
        return statistics.median_low([value for entrant in self._entrants for value in entrant.overheads_s] or [0.0])

    def _reserve_s(self) -> float:
        return self._render_s or _RENDER_KERNELS * self._kernel_s()

    def _time_for_s(self, entrant: _Entrant) -> float:
        """All but the report's. A first launch that would not fit beside that takes it too: a report can wait."""
        spare_s = self._left_s() - self._reserve_s()
        longest_s = max((other.hoped_s(self._measuring_s) for other in self._entrants if other.launches), default=0)
        return spare_s if entrant.launches or 0 < longest_s < spare_s else self._left_s()
