"""`segbench screen`, `report`, `sweep`, `tune` and `all`, on this machine."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

from segbench_lib.data import check_exists
from segbench_lib.errors import InputError
from segbench_lib.files import locked
from segbench_lib.params import Params, check_tuning, read_hardware, save_settings
from segbench_lib.pipeline import discovery, plan, reruns, retime, tasks, tune
from segbench_lib.pipeline.discovery import Findings
from segbench_lib.pipeline.forecast import Forecast, has_screenings, how_to_screen
from segbench_lib.pipeline.render import render
from segbench_lib.pipeline.screen import IsSettled, Screen
from segbench_lib.records import PREPARE, REPORT, SCREEN, SWEEP, TRAIN, TUNE, Notebook
from segbench_lib.remote import slurm
from segbench_lib.units import duration, plural

_NOTEBOOKS = {"report": TRAIN, "sweep": SWEEP, "tune": TUNE}
_ALSO_NEEDED = {"sweep": ("pandas", "scipy"), "tune": ("optuna", "scipy")}  # in each device's environment


def run(params: Params, stages: list[str], redo: bool = False, options: str = "") -> int:
    """Check everything, run the stages, then render whatever exists. Returns the exit status.

    `options` give a screening the same settings.
    """
    devices = _checked(params, stages)
    with _own_folder(params, stages):
        if "report" in stages:
            print(plan.describe(params, devices), flush=True)
        if has_screenings(params):
            if forecast := Forecast(params, stages, devices, redo, options).describe():
                print(forecast, flush=True)
        else:
            print(how_to_screen(options), flush=True)
        if redo and "tune" in stages:
            reruns.redo_tuning(params)
        if "sweep" in stages:
            reruns.watch_sweep_models(params, next(iter(devices)))
        if params.cluster:
            return slurm.submit(params, stages, devices, redo)
        retime.warn_if_busy()
        sound = []
        if "report" in stages:
            sound.append(_report(params, devices, redo))
        if "sweep" in stages:
            sound.append(_sweep(params, devices, redo))
        if "tune" in stages:
            sound.append(tune.run(params, devices))
        render(params, stages)
    return 0 if all(sound) else 1


def dry_run(params: Params, stages: list[str], redo: bool, options: str, as_json: bool) -> int:
    devices = _checked(params, stages)
    forecast = Forecast(params, stages, devices, redo, options)
    if as_json:
        print(json.dumps(forecast.as_json(), indent=1))
        return 0
    if "report" in stages:
        print(plan.describe(params, devices))
    print(forecast.describe(lists_names=True))
    return 0


def screen(
    params: Params, devices: Findings, is_settled: IsSettled, started: float, options: str, redo: bool = False
) -> int:
    read_hardware(params.hardware_table)
    Notebook(SCREEN)
    with _own_folder(params, ["screen"]):
        print(plan.describe(params, devices, is_screening=True), flush=True)
        retime.warn_if_busy()
        return 0 if Screen(params, devices, started, options).run(is_settled, redo) else 1


def _checked(params: Params, stages: list[str]) -> Findings:
    if stages != ["sweep"]:
        check_exists(params)
    read_hardware(params.hardware_table)
    if "tune" in stages:
        check_tuning(params)
    for name in (PREPARE, *map(_NOTEBOOKS.__getitem__, stages), REPORT):
        Notebook(name)
    needed = dict.fromkeys(name for stage in stages for name in _ALSO_NEEDED.get(stage, ()))
    return discovery.choose(params, *needed)


@contextmanager
def _own_folder(params: Params, stages: list[str]) -> Iterator[None]:
    """Hold the results folder, with the settings that these stages' notebooks load saved in it."""
    try:
        params.results_folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {params.results_folder}: {error.strerror}. Give another --workdir.") from None
    busy = f"Another segbench command is running in {params.results_folder}. Wait for it, or give another --workdir."
    with locked(params.results_folder / ".lock", 0, busy):
        slurm.refuse_if_queued(params)
        for stage in stages:
            save_settings(params, stage)
        yield


def _report(params: Params, devices: Findings, redo: bool) -> bool:
    dataset = tasks.prepare(params, "report")
    runs = plan.plan(params, devices)
    folder = params.results_folder
    reruns.invalidate_runs(params, dataset, devices, redo)
    to_do = [run for run in runs if not (folder / f"results_{run.name}.json").exists()]
    if len(to_do) < len(runs):
        print(f"Skipping {plural(len(runs) - len(to_do), 'finished run')} whose settings, data and code are unchanged.")
    took_s: dict[tuple[str, str], float] = {}
    failed = 0
    for at, run in enumerate(to_do):
        # A run is expected to take as long as its like did, or else as the latest one.
        left_s = sum(took_s.get((later.device, later.recipe), [0.0, *took_s.values()][-1]) for later in to_do[at:])
        outlook = f"; about {duration(left_s)} left in all" if took_s else ""
        print(f"[{at + 1}/{len(to_do)}] {run.name}{outlook}", flush=True)
        start = time.monotonic()
        if tasks.train(params, run, dataset):
            took_s[run.device, run.recipe] = time.monotonic() - start
        else:
            failed += 1
    retime.retime(params, runs, dataset)
    return not failed


def _sweep(params: Params, devices: Findings, redo: bool) -> bool:
    print(f"Sweeping {', '.join(params.sweep.parts)} on {', '.join(devices)}", flush=True)
    sound = [tasks.sweep(params, device, found, redo) for device, found in devices.items()]
    return all(sound)
