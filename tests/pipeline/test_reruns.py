"""What becomes of finished work when something changes. Records are made up, and no kernel is started."""

import shutil
from types import SimpleNamespace

import pytest
from helpers import FORMATS, read
from test_keys import NET, cell, released, save, write

from segbench_lib import InputError
from segbench_lib.files import digest, write_json
from segbench_lib.params import Params
from segbench_lib.pipeline import changes, launch, plan, reruns, retime
from segbench_lib.pipeline.discovery import FoundDevice
from segbench_lib.records import store
from segbench_lib.records.cache import code_digest, run_key, sweep_key, tuning_key
from segbench_lib.records.schema import DataInfo, Environment

SAMPLE = read(FORMATS / "results_cpu_reference_seed1.json")
NAME = "cpu_reference_seed1"
RECORD = f"results_{NAME}.json"


class Bench:
    """A results folder, and the settings, data and machine that the next command would meet."""

    def __init__(self, workdir, capsys):
        self.params = Params(workdir=workdir, seeds=[1], recipes="reference")
        self.folder, self._capsys = self.params.results_folder, capsys
        self.dataset = SimpleNamespace(info=DataInfo(**SAMPLE["data"] | {"fingerprint": "f"}))
        self.environment = SAMPLE["environment"] | {"driver": "550"}
        self._made = 0

    def set(self, **values):
        self.params = self.params.changed(**values)

    def devices(self, on_cluster=False):
        if on_cluster:
            return {"cpu": FoundDevice(torch=self.environment["versions"]["torch"], is_elsewhere=True)}
        return {"cpu": FoundDevice(facts=changes.facts_of(Environment(**self.environment)))}

    def settle(self, redo=False, on_cluster=False):
        reruns.invalidate_runs(self.params, self.dataset, self.devices(on_cluster), redo)
        return self._capsys.readouterr().out

    def train(self, key=None, code=None, signs=()):
        """Write what each unfinished run would. Returns their names."""
        runs = plan.plan(self.params, self.devices())
        to_do = [run for run in runs if not (self.folder / f"results_{run.name}.json").exists()]
        for run in to_do:
            settings = self.params.changed(model=run.model or self.params.model)
            self._made += 1
            identity = {"name": run.name, "seed": run.seed, "finished_at": f"2020-01-01T00:00:{self._made:02}+00:00"}
            identity["key"] = key or run_key(settings, self.dataset.info.fingerprint)
            record = SAMPLE | {
                "run": SAMPLE["run"] | identity,
                "params": {"model": settings.model, "epochs": settings.epochs},
                "model": SAMPLE["model"] | {"name": settings.model},
                "data": self.dataset.info.model_dump(mode="json"),
                "weights": f"checkpoints/{run.name}-abc/best.pt",
                "timing": SAMPLE["timing"] | {"load": {"signs": list(signs)}},
                "environment": self.environment
                | {"code": code or code_digest(settings.model), "machine": settings.machine},
            }
            write_json(self.folder / f"results_{run.name}.json", record)
            made_on = self.environment["hardware"], self.environment["versions"]["torch"]
            write(
                self.folder / f"checkpoints/{run.name}-{digest(identity['key'], 1, *made_on)}/best.pt", str(self._made)
            )
        return [run.name for run in to_do]

    def command(self, **options):
        said = self.settle(**options)
        return self.train(), said

    def retimed(self, number, signs=()):
        record = read(self.folder / RECORD) | {"format": 1, "purpose": "retiming"}
        record["timing"]["load"] = {"signs": list(signs)}
        write_json(self.folder / f"retimed_{NAME}_{number}.json", record)

    def reported(self, field="driver"):
        """The place, name and one fact of each file that the report reads."""
        return sorted(
            (path.parent.parent.name == "baseline", path.name, read(path)["environment"].get(field))
            for path in store.record_files(self.folder)
        )


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reruns, "watch_models", lambda *_: None)
    return Bench(tmp_path / "a [b]", capsys)


def test_a_change_is_named_and_undoing_it_brings_the_run_back_with_its_retimings(bench):
    bench.command()
    bench.retimed(1)
    first = read(bench.folder / RECORD)
    assert bench.command() == ([], "")
    bench.set(epochs=9)
    assert bench.command() == ([NAME], f"Moved {NAME} to superseded/: epochs changed from 5 to 9.\n")
    assert len(bench.reported()) == 1
    bench.set(epochs=5)
    assert bench.command()[0] == [] and read(bench.folder / RECORD) == first and len(bench.reported()) == 2


def test_changes_of_data_steps_and_model_are_named(bench):
    write("net.py", NET)
    write("blocks.py", "a = 1")
    bench.command()
    bench.set(model="net:build")
    assert bench.command()[1].endswith(": model changed from unet to net:build.\n")
    write("blocks.py", "a = 2")
    assert bench.command()[1].endswith(": the model's file blocks.py changed.\n")
    save([*released(), cell("print(1)", "step")])
    assert bench.command()[1].endswith(": a step of 02_train.ipynb changed.\n")
    bench.set(data_seed=1)
    bench.dataset.info.fingerprint = "g"
    assert bench.command()[1].endswith(": the data changed (data_seed changed from 42 to 1).\n")


def test_comparing_another_model_keeps_finished_and_unfinished_runs(bench):
    bench.command()
    bench.retimed(1)
    write(bench.folder / "checkpoints/cpu_reference_seed2-abc/epoch_1.pt", "")
    bench.set(compare_models="segformer", seeds=[1, 2])
    assert bench.command()[0] == [f"segformer_{NAME}", "unet_cpu_reference_seed2", "segformer_cpu_reference_seed2"]
    assert read(bench.folder / f"retimed_unet_{NAME}_1.json")["run"]["name"] == f"unet_{NAME}"
    assert read(bench.folder / f"results_unet_{NAME}.json")["weights"] == f"checkpoints/unet_{NAME}-abc/best.pt"
    assert (bench.folder / "checkpoints/unet_cpu_reference_seed2-abc/epoch_1.pt").exists()
    assert [path.read_text() for path in bench.folder.glob(f"checkpoints/unet_{NAME}-*/best.pt")] == ["1"]
    bench.set(compare_models=None)
    assert bench.command()[0] == [] and read(bench.folder / RECORD)["run"]["name"] == NAME
    assert len(bench.reported()) == 3


def test_seeds_that_are_no_longer_listed_stay_and_the_command_says_so(bench):
    bench.set(seeds=[1, 2])
    bench.command()
    bench.set(seeds=[1])
    assert "does not list: cpu_reference_seed2" in bench.command()[1] and len(bench.reported()) == 2


def test_a_corrected_class_name_reaches_the_record_and_the_earlier_file_is_kept(bench):
    bench.command()
    before = read(bench.folder / RECORD)
    bench.dataset.info.classes[1].name = "Straße"
    assert bench.command()[0] == []
    assert [read(path) for path in bench.folder.glob("superseded/*/*")] == [before]
    before["data"]["classes"][1]["name"] = "Straße"
    assert read(bench.folder / RECORD) == before


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"driver": "560"}, "the driver changed from 550 to 560"),
        ({"versions": SAMPLE["environment"]["versions"] | {"torch": "9"}}, "torch changed from"),
        ({"hardware": "H100"}, "to H100"),
        ({"host_cpu": "Xeon"}, "the host's processor changed"),
    ],
)
def test_runs_of_another_driver_or_machine_become_a_baseline_and_can_return(bench, change, named):
    bench.command()
    bench.retimed(1)
    write(bench.folder / f"trace_{NAME}.json", "{}")
    first, bench.environment = bench.environment, bench.environment | change
    trained, said = bench.command()
    assert trained == [NAME] and named in said
    assert [place[:2] for place in bench.reported()] == [
        (False, RECORD),
        (True, RECORD),
        (True, f"retimed_{NAME}_1.json"),
    ]
    assert [path.read_text() for path in bench.folder.glob("baseline/*/checkpoints/*/best.pt")] == ["1"]
    assert bench.command() == ([], "")
    bench.environment = first
    assert bench.command()[0] == [] and len(bench.reported()) == 3
    assert [path.read_text() for path in bench.folder.glob("checkpoints/*/best.pt")] == ["1"]


def test_a_changed_machine_does_not_finish_what_the_old_one_began(bench):
    bench.command()
    ending = next(bench.folder.glob("checkpoints/*")).name.rpartition("-")[2]
    begun = [f"checkpoints/cpu_reference_seed2-{ending}/epoch_1.pt", f"checkpoints/candidates-cpu-{ending}.json"]
    for name in begun:
        write(bench.folder / name, "")
    shutil.copy(FORMATS / "sweep_cpu.json", draft := bench.folder / f"checkpoints/sweep_cpu-{ending}.json")
    reruns.invalidate_sweep(
        bench.params, "cpu", FoundDevice(facts=changes.facts_of(Environment(**read(draft)["environment"])))
    )
    assert draft.exists()
    bench.environment["host_cores"] = 999
    bench.settle()
    reruns.invalidate_sweep(bench.params, "cpu", bench.devices()["cpu"])
    assert not any((bench.folder / name).exists() for name in (*begun, draft))


def test_a_new_segbench_is_no_new_machine(bench):
    bench.command()
    bench.environment["versions"] = bench.environment["versions"] | {"segbench": "9"}
    assert bench.command() == ([], "")


@pytest.mark.parametrize("on_cluster", [False, True])
def test_redo_keeps_the_old_record_and_a_new_driver_makes_it_a_baseline_that_follows_its_settings(bench, on_cluster):
    bench.command()
    write(bench.folder / f"checkpoints/{NAME}-abc/epoch_1.pt", "")
    assert "--redo" in bench.settle(redo=True, on_cluster=on_cluster)
    assert not list(bench.folder.glob("checkpoints/*")) and len(list(bench.folder.glob("superseded/*/results_*"))) == 1
    assert bench.command(on_cluster=on_cluster)[0] == [NAME], "an interrupted redo goes on"
    bench.environment["driver"] = "560"
    assert bench.command(redo=True, on_cluster=on_cluster)[0] == [NAME]
    reruns.keep_baselines(bench.params, bench.dataset, bench.devices(on_cluster))
    both = [(False, RECORD, "560"), (True, RECORD, "550")]
    assert bench.reported() == both
    assert read(next(bench.folder.glob(f"baseline/*/{RECORD}")))["run"]["finished_at"].endswith("02+00:00")
    bench.set(epochs=9)
    assert bench.command(on_cluster=on_cluster)[0] == [NAME] and bench.reported() == both[:1]
    bench.set(epochs=5)
    assert bench.command(on_cluster=on_cluster)[0] == [] and bench.reported() == both


@pytest.mark.parametrize("on_cluster", [False, True])
def test_naming_the_machine_relabels_its_own_runs_alone(bench, on_cluster):
    for change in ({"host_cpu": "another host"}, {"host_cpu": "this host"}, {"driver": "560"}):
        bench.environment |= change
        bench.command()
    for name in ("lab", "desk"):
        bench.set(machine=name)
        assert bench.command(on_cluster=on_cluster)[0] == []
        machines = [read(path)["environment"] for path in store.record_files(bench.folder)]
        assert sorted(f"{found['host_cpu']}: {found['machine']}" for found in machines) == [
            "another host: None",
            f"this host: {name}",
            f"this host: {name}",
        ]


def test_a_twin_with_a_name_of_its_own_is_not_taken_for_this_machine(bench):
    bench.set(machine="theirs")
    bench.train()
    bench.set(machine="ours")
    assert bench.command()[0] == [NAME]
    assert bench.reported("machine") == [(False, RECORD, "ours"), (True, RECORD, "theirs")]


def test_the_first_releases_run_of_a_users_model_is_kept_aside_whole_and_done_again(bench):
    write("net.py", NET)
    bench.set(model="net:build")
    bench.train(key="d2cec0a48e06e765", code="aaaa4e3fe8715a26")
    before = read(bench.folder / RECORD)
    assert bench.command()[0] == [NAME]
    assert [read(path) for path in bench.folder.glob("superseded/*/results_*")] == [before]


def test_sweeps_and_tuning_follow_the_same_rules(bench, capsys):
    def command(redo=False):
        if redo:
            reruns.redo_tuning(bench.folder)
        reruns.invalidate_sweep(bench.params, "cpu", bench.devices()["cpu"], redo)
        reruns.invalidate_tuning(bench.params, bench.dataset)
        made = {
            "sweep_cpu.json": {"key": sweep_key(bench.params), "environment": bench.environment | {"code": "method 1"}},
            "tuning.json": {"key": tuning_key(bench.params, "f")},
        }
        missing = [name for name in made if not (bench.folder / name).exists()]
        for name in missing:
            write_json(bench.folder / name, read(FORMATS / name) | made[name])
        return missing, capsys.readouterr().out

    command()
    assert command() == ([], "")
    bench.set(sweep={"repeats": 9}, tune={"trials": 3})
    missing, said = command()
    assert (
        len(missing) == 2 and "sweep.repeats changed from 3 to 9" in said and "tune.trials changed from 26 to 3" in said
    )
    bench.set(sweep={})
    assert command()[0] == []
    bench.environment["driver"] = "560"
    assert command()[0] == ["sweep_cpu.json"] and len(list(bench.folder.glob("baseline/*/sweep_cpu.json"))) == 1
    write(bench.folder / "tuning/key/trials/grid-0.json", "")
    assert len(command(redo=True)[0]) == 2 and not (bench.folder / "tuning").exists()


@pytest.mark.parametrize("content", ["", "[]", '{"format": 1}'])
def test_damaged_records_of_every_kind_are_set_aside(bench, content):
    names = {
        RECORD,
        "failed_other.json",
        "failed_tuning.json",
        f"retimed_{NAME}_1.json",
        "sweep_cpu.json",
        "tuning.json",
    }
    for name in (*names, "keys.json"):
        write(bench.folder / name, content)
    bench.settle()
    reruns.invalidate_sweep(bench.params, "cpu", FoundDevice())
    reruns.invalidate_tuning(bench.params, bench.dataset)
    assert not store.record_files(bench.folder)
    assert {path.name for path in bench.folder.glob("superseded/*/*")} == names


def test_a_record_of_a_later_release_is_refused_and_left(bench):
    write(bench.folder / RECORD, '{"format": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        bench.settle()
    assert (bench.folder / RECORD).exists()


@pytest.mark.parametrize(
    ("disturbed", "launches"), [([False], 0), ([True, False], 1), ([True, True, False], 2), ([True] * 9, 2)]
)
def test_a_disturbed_run_is_timed_again_until_quiet_or_out_of_tries(bench, monkeypatch, disturbed, launches):
    signs = iter(["steal time"] * found for found in disturbed)
    monkeypatch.setattr(retime, "_time_again", lambda *given: bench.retimed(given[-1], next(signs)) or True)
    monkeypatch.setattr(retime, "interference_now", lambda *_: ["never quiet"])
    bench.set(quiet_wait_s=0.01)
    bench.train(signs=next(signs))
    before = read(bench.folder / RECORD)
    for _ in range(2):  # the bound holds across commands
        retime.retime(bench.params, plan.plan(bench.params, bench.devices()))
    assert len(bench.reported()) == 1 + launches and read(bench.folder / RECORD) == before


def test_the_last_releases_notebook_is_not_asked_to_time_a_run_again(bench, capsys, monkeypatch):
    """It would train, and replace the run's record."""
    monkeypatch.setattr(launch, "prepared_data", lambda _: SimpleNamespace(folder="data"))
    save(released())
    bench.set(quiet_wait_s=0)
    bench.train(signs=["steal time"])
    retime.retime(bench.params, plan.plan(bench.params, bench.devices()))
    assert "has no parameter budget_s" in capsys.readouterr().err and len(bench.reported()) == 1


def test_undoing_a_change_also_brings_back_runs_that_the_command_does_not_list(bench):
    for epochs, seeds in ((1, [1, 2]), (2, [1]), (1, [1])):
        bench.set(epochs=epochs, seeds=seeds)
        said = bench.command()[1]
    assert "does not list: cpu_reference_seed2" in said and len(bench.reported()) == 2
