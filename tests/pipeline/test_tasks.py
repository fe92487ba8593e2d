"""A command's list of tasks, and the local executor on made-up ones."""

import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from helpers import ROOT, read

from segbench_lib import params
from segbench_lib.errors import Diverged, InputError, RunError
from segbench_lib.files import write_json
from segbench_lib.pipeline import executor
from segbench_lib.pipeline.discovery import FoundDevice
from segbench_lib.pipeline.environments import OWN_PYTHON
from segbench_lib.pipeline.kernel import execute
from segbench_lib.pipeline.tasks import Task, list_tasks

DEVICES = {"cuda": FoundDevice(), "cpu": FoundDevice()}


@dataclass(kw_only=True)
class Touch(Task):
    error: Exception | None = None

    def run(self, settings):
        if self.error:
            raise self.error
        with (settings.workdir / "ran").open("a") as file:
            file.write(self.name)

    def is_done(self, settings):
        return self.name == "done"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(executor, "warn_if_busy", lambda: None)
    return params.load("smoke", {"recipes": "tuned"}, tmp_path)


def test_all_stages_make_one_list_that_another_process_can_run(settings):
    tasks = list_tasks(settings, ["report", "sweep", "tune"], DEVICES, redo=False)
    names = "prepare cuda_tuned_seed1 cpu_tuned_seed1 retime sweep_cuda sweep_cpu tune_worker0 report"
    assert [task.name for task in tasks] == names.split() and pickle.loads(pickle.dumps(tasks)) == tasks
    assert [task.name for task in list_tasks(settings, ["sweep"], DEVICES, False)] == names.split()[4:6] + ["report"]


def test_a_failure_on_a_device_is_recorded_with_its_type_and_the_others_go_on(settings):
    tasks = [Touch(name="a", device="cpu", error=Diverged("no")), Touch(name="done"), Touch(name="b", device="cpu")]
    assert executor.run_locally(settings, tasks) == 1 and (settings.workdir / "ran").read_text() == "b"
    assert read(settings.results_folder / "failed_a.json")["kind"] == "Diverged"
    assert executor.run_locally(settings, tasks[1:]) == 0


@pytest.mark.parametrize(("device", "error"), [(None, RunError("no data")), ("cpu", InputError("a bad setting"))])
def test_refused_input_or_a_failure_that_all_depend_on_ends_the_command(settings, device, error):
    with pytest.raises(type(error)):
        executor.run_locally(settings, [Touch(name="a", device=device, error=error), Touch(name="b")])
    assert not (settings.workdir / "ran").exists()


def test_kernels_start_ahead_in_batches_and_are_idle_before_any_task_is_timed(settings, monkeypatch):
    events = []

    @dataclass(kw_only=True)
    class Timed(Task):
        def start_kernel(self, _):
            events.append(f"start {self.name}")
            return SimpleNamespace(
                wait_until_idle=lambda: f"idle {self.name}" in events or events.append(f"idle {self.name}"),
                close=lambda: events.append(f"close {self.name}"),
            )

        def run(self, _):
            events.append(f"run {self.name}")
            if self.name == "c":
                raise KeyboardInterrupt

    monkeypatch.setattr(executor, "core_count", lambda: 2)
    with pytest.raises(KeyboardInterrupt):
        executor.run_locally(settings, [Timed(name=name, device="cpu") for name in "abcde"])
    assert ", ".join(events) == (
        "start a, start b, idle a, idle b, run a, run b, start c, start d, idle c, idle d, run c, "
        "close a, close b, close c, close d"
    )


def test_a_kernel_that_starts_ahead_has_imported_torch_unless_a_step_was_edited(settings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    task = list_tasks(settings, ["report"], {"cpu": FoundDevice()}, False)[1]
    kernel = task.start_kernel(settings)
    notebook = read(ROOT / "notebooks" / "02_train.ipynb")
    steps = [cell for cell in notebook["cells"] if "step" in cell["metadata"].get("tags", [])]
    steps[0]["source"] = "import sys\nassert 'torch._dynamo' in sys.modules"
    write_json(tmp_path / "notebooks" / "02_train.ipynb", notebook | {"cells": steps[:1]})
    execute("02_train.ipynb", tmp_path / "out.ipynb", {}, OWN_PYTHON, kernel=kernel)
    assert not kernel.manager.has_kernel and task.start_kernel(settings) is None
