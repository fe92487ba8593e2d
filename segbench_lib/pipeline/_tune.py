"""`segbench tune`: one worker a device, sharing a study; and `segbench dashboard`."""

import math
import multiprocessing
import os
import shlex
import sys

from pydantic import ValidationError

from segbench_lib._errors import InputError, RunError
from segbench_lib.data._prepare import registered
from segbench_lib.params import Params
from segbench_lib.params._load import explain
from segbench_lib.pipeline import _stages
from segbench_lib.pipeline._devices import Findings
from segbench_lib.pipeline._environments import python_command
from segbench_lib.pipeline._notebook import execute
from segbench_lib.pipeline._ranks import leave_with
from segbench_lib.records import _folder
from segbench_lib.records._keys import tuning_key
from segbench_lib.records._tuning import TuningRecord

MAX_GRID_POINTS = 100_000


def check(params: Params) -> None:
    """Refuse a space that holds a value which could not be trained."""
    for name, dimension in params.tune.space.items():
        for value in dimension.choices or (dimension.low, dimension.high):
            try:
                params.changed(**{name: value}, cards=[1])
            except ValidationError as error:
                raise InputError(explain(error, f"tune.space.{name}")) from None
    points = math.prod(len(found.choices or ()) or found.grid_points for found in params.tune.space.values())
    if "grid" in params.tune.strategies and points > MAX_GRID_POINTS:
        raise InputError(f"The grid has {points:,} points, past the limit of {MAX_GRID_POINTS:,}. Lower grid_points.")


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
    set_aside_stale(params, _stages.prepare(params, "tune").info.fingerprint)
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


def set_aside_stale(params: Params, data_fingerprint: str) -> None:
    folder = params.results_folder
    for path in folder.glob("failed_tuning*.json"):
        _folder.set_aside(path)
    record = folder / "tuning.json"
    if record.exists() and _folder.read(record, TuningRecord).key != tuning_key(params, data_fingerprint):
        _folder.set_aside(record, folder / "tuned.yaml", folder / "04_tune.ipynb")


def work(params: Params, device: str, number: int) -> bool:
    dataset = registered(params)
    assert dataset is not None, "the data is prepared before any worker starts"
    suffix = f"_worker{number}" if number else ""
    notebook = params.results_folder / f"04_tune{suffix}.ipynb"
    parameters = _stages.notebook_parameters(params, "tune", device=device, prepared=str(dataset.folder))
    try:
        execute("04_tune.ipynb", notebook, parameters, python_command(params, device))
    except RunError as error:
        _stages.record_failure(params, f"tuning{suffix}", "", str(error), notebook)
        return False
    return True


def _helper(params: Params, device: str, number: int, owner: int) -> None:
    leave_with(owner, owner)
    try:
        sys.exit(not work(params, device, number))
    except (InputError, KeyboardInterrupt) as error:
        sys.exit(f"Worker {number} stopped. {error}")


def dashboard(params: Params, port: int) -> int:
    journal = params.results_folder / "tuning" / "journal.log"
    if not journal.exists():
        raise InputError(f"There is no tuning study in {params.results_folder}. Start one with `make tune`.")
    import optuna_dashboard
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    print(f"The dashboard is at http://127.0.0.1:{port}/. Ctrl-C stops it.", flush=True)
    optuna_dashboard.run_server(JournalStorage(JournalFileBackend(str(journal))), host="127.0.0.1", port=port)
    return 0
