"""The stages that local commands and Slurm jobs share: each executes a notebook and checks what it wrote."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from segbench_lib.data import POINTER, Dataset, registered
from segbench_lib.errors import DeviceLost, InputError, RunError
from segbench_lib.params import Params, settings_file
from segbench_lib.pipeline import ranks, reruns
from segbench_lib.pipeline.environments import python_command
from segbench_lib.pipeline.kernel import KernelDied, execute
from segbench_lib.pipeline.plan import Planned
from segbench_lib.records import Failure, Scrubber, device_slug, run_key, sweep_key, utc_now, write_record

_MOST_SWEEP_RESTARTS = 10


def notebook_parameters(params: Params, command: str, **more: Any) -> dict[str, Any]:
    profile = settings_file(params.results_folder, command)
    return {"profile": str(profile), "overrides": {}, "results": params.name, "workdir": str(params.workdir), **more}


def prepare(params: Params, command: str) -> Dataset:
    notebook = params.results_folder / "01_prepare_data.ipynb"
    (params.results_folder / POINTER).unlink(missing_ok=True)
    with pointing_to(notebook, "Preparing the data"):
        execute("01_prepare_data.ipynb", notebook, notebook_parameters(params, command), [sys.executable])
        if dataset := registered(params):
            return dataset
        raise RunError("The notebook ended without calling data.register.")


def train(params: Params, run: Planned, dataset: Dataset, nodes: ranks.Nodes | None = None) -> bool:
    """One run. A failure is printed and recorded, so that the others go on and the report names it."""
    notebook = params.results_folder / f"02_train_{run.name}.ipynb"
    try:
        _launch(params, run, dataset, notebook, f"results_{run.name}.json", nodes or ranks.Nodes())
    except RunError as error:
        key = run_key(params.changed(model=run.model or params.model), dataset.info.fingerprint)
        record_failure(params, run.name, key, str(error), notebook)
        return False
    return True


def retime(params: Params, run: Planned, dataset: Dataset, number: int) -> bool:
    notebook = params.results_folder / f"02_train_{run.name}_retimed{number}.ipynb"
    try:
        _launch(params, run, dataset, notebook, f"retimed_{run.name}_{number}.json", ranks.Nodes(), budget_s=60)
    except (InputError, RunError) as error:
        print(f"{run.name} could not be timed again. {error}\n  See {notebook}", file=sys.stderr, flush=True)
        return False
    return True


def _launch(
    params: Params, run: Planned, dataset: Dataset, notebook: Path, record: str, nodes: ranks.Nodes, **more: int
) -> None:
    parameters = notebook_parameters(
        params, "report", device=run.device, recipe=run.recipe, seed=run.seed, prepared=str(dataset.folder), **more
    )
    parameters["overrides"] = params.switch_to(run.model) if run.model else {}
    if run.cards == 1:
        execute("02_train.ipynb", notebook, parameters, python_command(params, run.device))
    else:
        ranks.launch(params, run, notebook, parameters, nodes)
    if nodes.rank == 0 and not (params.results_folder / record).exists():
        raise RunError("The notebook ended without writing its record.")


def sweep(params: Params, device: str, found: dict[str, Any], redo: bool = False) -> bool:
    slug = device_slug(device)
    record = params.results_folder / f"sweep_{slug}.json"
    notebook = params.results_folder / f"03_sweep_{slug}.ipynb"
    reruns.invalidate_sweep(params, device, found, redo)
    if record.exists():
        print(f"The sweep of {device} is already done.")
        return True
    reason = "The notebook ended without writing its record."
    for _ in range(_MOST_SWEEP_RESTARTS):
        try:
            execute(
                "03_sweep.ipynb",
                notebook,
                notebook_parameters(params, "sweep", device=device),
                python_command(params, device),
            )
            break
        except KernelDied as error:  # the draft knows which point it was, so a new kernel goes on past it
            print(f"The kernel died; restarting the sweep of {device}.", flush=True)
            reason = str(error)
        except RunError as error:
            reason = str(error)
            if not isinstance(error, DeviceLost):
                break
    if not record.exists():
        record_failure(params, f"sweep_{slug}", sweep_key(params), reason, notebook)
    return record.exists()


def record_failure(params: Params, name: str, key: str, reason: str, notebook: Path) -> None:
    scrubber = Scrubber(params)
    print(f"{name} failed. {scrubber.without_secrets(reason)}\n  See {notebook}", file=sys.stderr, flush=True)
    reason = scrubber.message(reason)
    where = str(notebook.relative_to(params.workdir))
    failure = Failure(
        name=name, key=key, reason=reason[:600], notebook=where, machine=params.machine, failed_at=utc_now()
    )
    write_record(params.results_folder / f"failed_{name}.json", failure)


@contextmanager
def pointing_to(notebook: Path, stage: str) -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise RunError(f"{stage} failed. {error}\n  See {notebook}") from None
