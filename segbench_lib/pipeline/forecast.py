"""The hours, dollars and memory that a command will take, from the screenings in its work folder."""

import contextlib
import io
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from segbench_lib.data import HELD_OUT, Dataset, find_pairs, locate, prepare, registered
from segbench_lib.errors import InputError, some
from segbench_lib.params import Params, read_hardware
from segbench_lib.pipeline import changes, reruns, tune
from segbench_lib.pipeline.discovery import Findings
from segbench_lib.pipeline.estimate import Estimate, Overheads, Size, crops_at_once, read_overheads, screenings
from segbench_lib.pipeline.plan import plan
from segbench_lib.records import (
    STUDY_CLASSES,
    TRAIN,
    Failure,
    Launch,
    checkpoints_id,
    device_slug,
    read_if_sound,
    run_key,
    screen_key,
    screen_name,
)
from segbench_lib.units import duration, number, plural

FORECAST_FORMAT = 1
GIB = 2**30
PUBLISHED_FRAMES = {"kaggle:maelstro/carla-vd-dataset": 1454}  # as the study reports it
_TRAINED = ("results_*.json", "tuning.json")


@dataclass
class Work:
    """A run, a device's sweep or the tuning. What is not known is None."""

    name: str
    stage: str
    device: str
    recipe: str | None
    cards: int = 1
    forecast_s: float | None = None
    forecast_usd: float | None = None
    memory_gib: float | None = None
    capacity_gib: float | None = None
    fits: bool | None = None


def has_screenings(params: Params) -> bool:
    return any(map(screenings, params.results_folder.parent.glob("*")))


def how_to_screen(options: str) -> str:
    return f"No screening of these settings gives a forecast yet. To get one: segbench screen {options}".strip()


class Forecast:
    def __init__(self, params: Params, stages: list[str], devices: Findings, redo: bool, options: str):
        """`options` give another command the same settings."""
        self._params = params
        self._devices = devices
        self._options = options
        self._hardware = read_hardware(params.hardware_table)
        self._standing = _rehearse(params, stages, devices, redo)
        folders = sorted(params.results_folder.parent.glob("*"), key=lambda folder: folder != params.results_folder)
        self._launches = {path: launch for folder in folders for path, launch in screenings(folder).items()}
        self._overheads = next((found for found in map(read_overheads, folders) if found.kernel_s), Overheads())
        self.done: list[str] = []
        self.warnings: list[str] = []
        self.notes: list[str] = []
        makers = {"report": self._runs, "sweep": self._sweeps, "tune": self._tuning}
        self.work = [work for stage in stages for work in makers[stage]()]
        if self._standing.size is None and any(work.stage != "sweep" for work in self.work):
            self.notes.append(f"The size of {params.data} is not known until it has been prepared.")
        if params.cluster and self.work:
            self.notes.append("On a cluster, these are the jobs' times added up, without their wait in the queue.")
        # Finding the devices, a kernel that prepares the data for each stage that needs them, and the report.
        overheads, preparations = self._overheads, len(set(stages) - {"sweep"})
        self._around_s = overheads.start_s + preparations * overheads.kernel_s + overheads.render_s

    @property
    def total_s(self) -> float | None:
        work_s = _total(work.forecast_s for work in self.work)
        return None if work_s is None else work_s + self._around_s

    @property
    def total_usd(self) -> float | None:
        return _total(work.forecast_usd for work in self.work)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": FORECAST_FORMAT,
            "runs": [asdict(work) for work in self.work],
            "done": self.done,
            "forecast_s": self.total_s,
            "forecast_usd": self.total_usd,
            "warnings": list(dict.fromkeys(self.warnings)),
            "notes": list(dict.fromkeys(self.notes)),
        }

    def describe(self, lists_names: bool = False) -> str:
        lines = []
        if lists_names:
            for title, names in (("Would run", [work.name for work in self.work]), ("Already done", self.done)):
                lines.append(f"{title}: {some(names, most=100) or 'nothing'}")
        if self.work and self.total_s is not None:
            lines.append(f"Forecast: about {duration(self.total_s)}{_dollars(self.total_usd, ' and ')}")
        groups: dict[tuple[str, str, str | None, int], list[Work]] = {}
        for work in self.work:
            groups.setdefault((work.stage, work.device, work.recipe, work.cards), []).append(work)
        lines += [f"  {_line(alike)}" for alike in groups.values() if alike[0].fits is not None]
        return "\n".join([*lines, *dict.fromkeys(self.notes), *(f"Warning: {w}" for w in dict.fromkeys(self.warnings))])

    def _runs(self) -> Iterator[Work]:
        params, size, autotuned = self._params, self._standing.size, set()
        for run in plan(params, self._devices):
            alike = (run.device, run.recipe, run.cards, run.model)
            if run.name in self._standing.done:
                self.done.append(run.name)
            else:
                work = Work(run.name, "report", run.device, run.recipe, run.cards)
                if (pace := self._pace(work, run.recipe, run.model)) and size:
                    epochs_left = params.epochs - self._standing.epochs_done.get(run.name, 0)
                    once_s = 0.0 if alike in autotuned else pace.autotune_s(params)
                    self._price(work, pace, once_s + pace.run_s(params, size, run.cards, epochs_left))
                if run.cards > 1:
                    self.notes.append("Several cards are taken to scale perfectly.")
                yield work
            autotuned.add(alike)

    def _sweeps(self) -> Iterator[Work]:
        for device in self._devices:
            work = Work(f"sweep_{device_slug(device)}", "sweep", device, None)
            if work.name in self._standing.done:
                self.done.append(work.name)
                continue
            reference, tuned = self._pace(work, "reference"), self._pace(work, "tuned")
            if reference and tuned:
                self._price(work, tuned, reference.sweep_s(self._params, False) + tuned.sweep_s(self._params, True))
                self.notes.append(
                    "A sweep's time is rough: it scales one step to other sizes, and counts no compiling."
                )
            yield work

    def _tuning(self) -> Iterator[Work]:
        if "tuning" in self._standing.done:
            self.done.append("tuning")
            return
        params, size = self._params, self._standing.size
        workers = list(dict.fromkeys(tune.workers(params, self._devices)))
        work = Work("tuning", "tune", workers[0], params.tune.recipe, cards=len(workers))
        if (pace := self._pace(work, params.tune.recipe)) and size:
            self._price(work, pace, pace.tuning_s(params, size) / len(workers))
            self.notes.append("Tuning's time is an upper bound: every trial is taken to run to its last epoch.")
        yield work

    def _pace(self, work: Work, recipe: str, model: str | None = None) -> Estimate | None:
        """From the screenings nearest to this work. It also fills in the work's memory."""
        params, size = self._params, self._standing.size
        share = params.batch_size // (work.cards if work.stage == "report" else 1)
        crops = math.ceil(share / params.accumulate)
        if not (launches := self._nearest(work.device, recipe, model, crops)):
            self._explain_absence(work, recipe, model)
            return None
        pace, first = Estimate(launches), launches[0]
        if (memory_bytes := pace.memory_bytes(crops, size)) is not None:
            work.memory_gib = max(work.memory_gib or 0, memory_bytes / GIB)
        work.capacity_gib = first.memory.capacity_bytes and first.memory.capacity_bytes / GIB
        work.fits = pace.fits(crops, size) and work.fits is not False
        if not pace.fits(crops, size):
            parts = next(n for n in range(2, share + 1) if share % n == 0 and pace.fits(share // n, size))
            self.warnings.append(
                f"{recipe} will not fit {work.device} with {plural(crops, 'crop')} at a time. To keep the global "
                f"batch, add --set accumulate={parts}; batch norm then sees {share // parts} at a time."
            )
        elif crops != crops_at_once(first):
            self.notes.append(
                f"{work.device}, {recipe} was screened with {plural(crops_at_once(first), 'crop')} at a time, not "
                f"{crops}. Its samples a second are taken to be the same."
            )
        if not self._devices[work.device].get("hardware"):  # as on a login node
            self.notes.append(f"{work.device} is taken to be {first.environment.hardware}, as in its screening.")
        if _is_disturbed(first):
            self.notes.append("Other work disturbed the screening, so a quiet machine will take less.")
        return pace

    def _nearest(self, device: str, recipe: str, model: str | None, crops: int) -> Sequence[Launch]:
        """This machine's before imported ones, then the nearest batch, then the latest software, then the quiet."""
        key, hardware = self._standing.screen_keys[model or self._params.model], self._devices[device].get("hardware")
        candidates = [
            (path.parent.name == "imported", launch)
            for path, launch in self._launches.items()
            if launch.planning
            and (launch.run.key, launch.run.recipe) == (key, recipe)
            and launch.run.device.partition(":")[0] == device.partition(":")[0]
            and hardware in (None, launch.environment.hardware)
        ]
        candidates.sort(key=lambda found: found[1].run.finished_at, reverse=True)
        candidates.sort(key=lambda found: (found[0], abs(math.log(crops_at_once(found[1]) / crops))))
        alike = [launch for _, launch in candidates if _setting(launch) == _setting(candidates[0][1])]
        return [launch for launch in alike if not _is_disturbed(launch)] or alike

    def _explain_absence(self, work: Work, recipe: str, model: str | None) -> None:
        path = self._params.results_folder / f"failed_{screen_name(work.device, recipe, model)}.json"
        failure = read_if_sound(path, Failure)
        if failure and failure.key == self._standing.screen_keys[model or self._params.model]:
            self.warnings.append(f"The screening of {work.device}, {recipe} failed. {failure.reason}")
        both = "" if recipe in self._params.recipes else " --set=recipes=reference,tuned"
        self.notes.append(how_to_screen(self._options + both))

    def _price(self, work: Work, pace: Estimate, seconds: float) -> None:
        work.forecast_s = seconds + self._overheads.kernel_s
        hardware = pace.launches[0].environment.hardware
        usd_per_hour = self._hardware.price(self._params.machine, hardware, work.cards, pace.card_watts).usd_per_hour
        if math.isnan(usd_per_hour):
            self.notes.append(
                f"There is no price for {hardware}. Name the machine (setting: machine), and price it in "
                "params/hardware.yaml."
            )
        else:
            work.forecast_usd = usd_per_hour * work.forecast_s / 3600


def _setting(launch: Launch) -> tuple[Any, ...]:
    return launch.timing.batch_size, crops_at_once(launch), launch.environment.model_dump(exclude={"commit", "machine"})


def _is_disturbed(launch: Launch) -> bool:
    return any(epoch.load and epoch.load.disturbed for epoch in launch.history)


def _total(values: Iterable[float | None]) -> float | None:
    found = list(values)
    return None if None in found else sum(filter(None, found), 0.0)


def _dollars(usd: float | None, lead: str) -> str:
    return "" if usd is None else f"{lead}{usd:,.2f} USD"


def _line(alike: list[Work]) -> str:
    first, seconds = alike[0], _total(work.forecast_s for work in alike)
    what = {"report": plural(len(alike), "run"), "sweep": "the sweep", "tune": "the tuning"}[first.stage]
    who = ", ".join(filter(None, [first.device + (f" x{first.cards}" if first.cards > 1 else ""), first.recipe]))
    text = f"{who}: {what}, {'time unknown' if seconds is None else duration(seconds)}"
    text += _dollars(_total(work.forecast_usd for work in alike), ", ")
    if (memory_gib := max(work.memory_gib or 0 for work in alike)) and first.capacity_gib:
        text += f", {number(memory_gib, 2)} of {number(first.capacity_gib, 2)} GiB"
    return text


@dataclass
class _Standing:
    size: Size | None = None
    done: set[str] = field(default_factory=set)  # runs by their names, `sweep_<device>` and `tuning`
    epochs_done: dict[str, int] = field(default_factory=dict)  # of runs that would go on from a checkpoint
    screen_keys: dict[str, str] = field(default_factory=dict)  # by model


def _rehearse(params: Params, stages: list[str], devices: Findings, redo: bool) -> _Standing:
    """The real rules on reruns are applied to a copy of the records."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        dataset = None if stages == ["sweep"] else _prepared(params)
        found = _Standing(None if stages == ["sweep"] else _size(params, dataset))
        copy = params.changed(workdir=Path(scratch))
        _copy_records(params.results_folder, copy.results_folder)
        changes.watch_models(copy, TRAIN, params.models, STUDY_CLASSES, next(iter(devices)))
        found.screen_keys = {model: screen_key(copy.changed(model=model)) for model in params.models}
        if redo:
            return found
        if dataset and "report" in stages:
            reruns.invalidate_runs(copy, dataset, devices)
            found.done |= {path.stem.removeprefix("results_") for path in copy.results_folder.glob("results_*.json")}
            found.epochs_done = _epochs_done(copy, params.results_folder, dataset, devices)
        if "sweep" in stages:
            reruns.watch_sweep_models(copy, next(iter(devices)))
            for device, facts in devices.items():
                reruns.invalidate_sweep(copy, device, facts)
                found.done |= {path.stem for path in copy.results_folder.glob(f"sweep_{device_slug(device)}.json")}
        if dataset and "tune" in stages:
            reruns.invalidate_tuning(copy, dataset)
            found.done |= {path.stem for path in copy.results_folder.glob("tuning.json")}
    return found


def _prepared(params: Params) -> Dataset | None:
    """Data is decoded only to learn whether finished work still stands, and never downloaded."""
    known = registered(params)
    has_work = any(_records(params.results_folder, _TRAINED))
    if (params.data or "").startswith("kaggle:") or not has_work:
        return known
    try:
        fresh = prepare(params)
    except InputError:  # the user's own first notebook may know how to read it
        return known
    return known if known and known.info.store_fingerprint == fresh.info.store_fingerprint else fresh


def _size(params: Params, dataset: Dataset | None) -> Size | None:
    if dataset:
        return Size(dataset.size("train"), dataset.size("val"), dataset.size("test"), dataset.stored_bytes)
    if params.data is None:
        frames = params.generated_frames
    elif params.data.startswith("kaggle:"):
        frames = PUBLISHED_FRAMES.get(params.data, 0)
    else:
        try:
            frames = len(find_pairs(locate(params), params).pairs)
        except InputError:
            return None
    held = max(1, round(HELD_OUT * frames))
    return Size(*(params.crops_per_frame * count for count in (frames - 2 * held, held, held))) if frames > 2 else None


def _records(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    places = ("", "baseline/*/", "superseded/*/")
    return [path for place in places for pattern in patterns for path in folder.glob(place + pattern)]


def _copy_records(folder: Path, target: Path) -> None:
    target.mkdir(parents=True)
    for path in _records(folder, (*_TRAINED, "sweep_*.json", "keys.json", "params_*.yaml")):
        (target / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(folder))


def _epochs_done(params: Params, folder: Path, dataset: Dataset, devices: Findings) -> dict[str, int]:
    done = {}
    for run in plan(params, devices):
        key = run_key(params.changed(model=run.model or params.model), dataset.info.fingerprint)
        found = devices[run.device]
        setting = checkpoints_id(key, run.cards, found.get("hardware"), found.get("torch"))
        numbers = [path.stem.removeprefix("epoch_") for path in folder.glob(f"checkpoints/{run.name}-{setting}/*.pt")]
        done[run.name] = max((int(number) for number in numbers if number.isdecimal()), default=0)
    return done
