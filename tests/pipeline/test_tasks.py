"""A command's list of tasks, and the local executor on made-up ones."""

import pickle
from dataclasses import dataclass

import pytest
from helpers import read

from segbench_lib import params
from segbench_lib.errors import Diverged, InputError, RunError
from segbench_lib.pipeline import executor
from segbench_lib.pipeline.discovery import FoundDevice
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
