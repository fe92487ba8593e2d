"""`segbench tune`: one worker a device, sharing a study."""

import multiprocessing
import os
import shlex
import sys

from segbench_lib.data import registered
from segbench_lib.errors import InputError, RunError
from segbench_lib.params import Params
from segbench_lib.pipeline import reruns, tasks
from segbench_lib.pipeline.discovery import Findings
from segbench_lib.pipeline.environments import python_command
from segbench_lib.pipeline.kernel import execute
from segbench_lib.pipeline.ranks import leave_with


def workers(params: Params, devices: Findings) -> list[str]:
    """The device of each worker: those that were named, or else the first that was found."""
    names = list(devices) if params.devices else list(devices)[:1]
    if params.tune.objective == "seconds" and len({name.partition(":")[0] for name in names}) > 1:
        raise InputError(
            "tune.objective=seconds cannot mix kinds of device, since their seconds differ. Name one kind."
        )
    return names * params.tune.workers


def run(params: Params, devices: Findings) -> bool:
    names = workers(params, devices)
    print(
        f"Tuning {', '.join(params.tune.space)} by {', '.join(params.tune.strategies)} search on {', '.join(names)}",
        flush=True,
    )
    reruns.invalidate_tuning(params, tasks.prepare(params, "tune"))
    context = multiprocessing.get_context("spawn")
    others = [
        context.Process(target=_helper, args=(params, name, number, os.getpid()))
        for number, name in enumerate(names)
        if number
    ]
    try:
        for process in others:
            process.start()
        sound = work(params, names[0], 0)
        for process in others:
            process.join()
    finally:
        for process in others:
            if process.is_alive():
                process.terminate()
    finished = (params.results_folder / "tuning.json").exists()
    if finished:
        print(f"Train the winner with: make report PROFILE={shlex.quote(str(params.results_folder / 'tuned.yaml'))}")
    return finished and sound and not any(process.exitcode for process in others)


def work(params: Params, device: str, number: int) -> bool:
    dataset = registered(params)
    assert dataset is not None, "the data is prepared before any worker starts"
    suffix = f"_worker{number}" if number else ""
    notebook = params.results_folder / f"04_tune{suffix}.ipynb"
    parameters = tasks.notebook_parameters(params, "tune", device=device, prepared=str(dataset.folder))
    try:
        execute("04_tune.ipynb", notebook, parameters, python_command(params, device))
    except RunError as error:
        tasks.record_failure(params, f"tuning{suffix}", "", str(error), notebook)
        return False
    return True


def _helper(params: Params, device: str, number: int, owner: int) -> None:
    leave_with(owner, owner)
    try:
        sys.exit(not work(params, device, number))
    except (InputError, KeyboardInterrupt) as error:
        sys.exit(f"Worker {number} stopped. {error}")
