"""A machine with a results folder. Commands plan as they do, and records are saved as kernels do, but are made up."""

import contextlib
import io
from types import SimpleNamespace

import made_up
from helpers import FORMATS, read

from segbench_lib import params
from segbench_lib.errors import RunError
from segbench_lib.params.saved import save_settings
from segbench_lib.pipeline import launch, plan, planner
from segbench_lib.pipeline.discovery import FoundDevice
from segbench_lib.records.folder import read_folder
from segbench_lib.records.inputs import facts_of, scalar_settings
from segbench_lib.records.plan import editing_plan
from segbench_lib.records.schema import DataInfo, Environment, Launch, Result
from segbench_lib.records.stamp import Stamp
from segbench_lib.records.store import next_launch, read_result
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.records.tuning import TuningRecord

(TEMPLATE,) = made_up.records([made_up.Card("Ash", 400, seeds=1, epochs=1)])
DRAWS = iter(range(10**6))  # no two measurements are alike


def stored_records(workdir):
    """The bytes of every record, by its path. The documented names, which only lead to records, are left out."""
    places = ("records", "baseline", "superseded", "imported")
    return {path: path.read_bytes() for place in places for path in workdir.glob(f"executed/*/{place}/**/*.json")}


class Site:
    def __init__(self, workdir, **settings):
        self.workdir = workdir
        self.params = params.load("quick", {"seeds": [1], "recipes": "reference", **settings}, workdir)
        self.folder = self.params.results_folder
        self.dataset = SimpleNamespace(info=DataInfo(**TEMPLATE["data"]))
        self.environment = TEMPLATE["environment"] | {"driver": "550"}
        self.on_cluster = False
        self.samples_per_s = 400
        self.year = 2026

    def set(self, **values):
        self.params = self.params.changed(**values)

    @property
    def devices(self):
        if self.on_cluster:
            return {"cpu": FoundDevice(torch=self.environment["versions"]["torch"], is_elsewhere=True)}
        return {"cpu": FoundDevice(facts=facts_of(Environment(**self.environment)))}

    def begin(self, stage="train", redo=False):
        """Do what a command does before any work. Returns what it printed."""
        with editing_plan(self.folder) as folders_plan:
            planner.begin_batch(folders_plan, self.params)
        save_settings(self.params, "report" if stage == "train" else stage)
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            planner.update_folder(self.params, stage, self.devices, self.dataset, redo)
        return printed.getvalue()

    def command(self, redo=False, signs=()):
        """Returns the names of the runs that were trained, and what was printed."""
        said = self.begin(redo=redo)
        to_do = [run for run in plan.plan(self.params, self.devices) if not run.record(self.folder).exists()]
        for run in to_do:
            settings = self.params.changed(model=run.model or self.params.model)
            stamp = Stamp(settings, "train", "cpu", self.dataset.info.fingerprint, is_planned=True)
            record = Result(**self._measured(settings, stamp, run.name, run.seed, signs))
            stamp.save(f"results_{run.name}", record, run.lasting_name(self.params), lambda _: None)
        return [run.name for run in to_do], said

    def retime(self, name, signs=()):
        run = read_result(self.folder / f"results_{name}.json")
        stamp = Stamp(self.params, "train", "cpu", self.dataset.info.fingerprint, is_planned=True)
        values = self._measured(self.params, stamp, name, run.run.seed, signs) | {"format": 2}
        stem = f"retimed_{name}_{next_launch(self.folder, f'retimed_{name}')}"
        stamp.save(stem, Launch(**values, purpose="retiming", run_id=run.id), "", lambda _: None)

    def other_stage(self, stage, redo=False):
        """Returns whether a sweep or a search had to be made, and what was printed."""
        said = self.begin(stage, redo)
        name, kind, device = ("sweep_cpu", SweepRecord, "cpu") if stage == "sweep" else ("tuning", TuningRecord, "")
        if (self.folder / f"{name}.json").exists():
            return False, said
        stamp = Stamp(self.params, stage, device, None if device else self.dataset.info.fingerprint, is_planned=True)
        values = read(FORMATS / f"{name}.json") | {"format": 3, "key": stamp.key}
        if device:
            values["points"][0]["step_ms"] = [1.0 + next(DRAWS)]
        values |= {"environment": self.environment, "environments": {"a": self.environment}}
        stamp.save(name, kind(**values), name, lambda _: None)
        return True, said

    def fail(self, name):
        self.begin()
        with contextlib.redirect_stderr(io.StringIO()):
            launch.record_failure(self.params, name, None, RunError("No driver."), self.folder / "a.ipynb")

    def reported(self, fact="driver"):
        """The standing, the purpose and one fact of each record that the report shows."""
        entries = read_folder(self.folder).entries
        return sorted((one.standing, one.purpose, str(getattr(one.record.made_on[0], fact))) for one in entries)

    def _measured(self, settings, stamp, name, seed, signs):
        draw = next(DRAWS)
        card = made_up.Card("Ash", self.samples_per_s, seeds=1, epochs=2, device="cpu", recipe="reference")
        (record,) = made_up.records([card], draw)
        finished_at = f"{self.year}-01-01T00:00:00.{draw:06}+00:00"
        record["run"] |= {"name": name, "seed": seed, "key": stamp.key, "finished_at": finished_at}
        record["params"] |= scalar_settings(settings) | {"seed": seed}
        record["model"]["name"] = settings.model
        record["timing"]["load"] = {"signs": list(signs)}
        made_on = self.environment | {"code": stamp.code, "machine": settings.machine}
        return record | {"format": 3, "environment": made_on, "data": self.dataset.info.model_dump()}
