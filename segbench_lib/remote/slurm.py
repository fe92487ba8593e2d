"""Running the stages as Slurm jobs, through submitit, and `segbench status` and `cancel`."""

import contextlib
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segbench_lib.data import POINTER, registered
from segbench_lib.errors import InputError, RunError
from segbench_lib.files import project_folder, write_json
from segbench_lib.params import Params, SlurmJob, restore_environments, withhold_environments
from segbench_lib.pipeline import plan, reruns, retime, tasks, tune
from segbench_lib.pipeline.discovery import Findings
from segbench_lib.pipeline.environments import family_entry
from segbench_lib.pipeline.ranks import Nodes
from segbench_lib.pipeline.render import render
from segbench_lib.records import Stored, device_slug, read_record
from segbench_lib.units import plural

DEFAULT_MINUTES = 480
_LONGEST_POLL_S = 60
# These say how to reach Slurm, not what a job is given.
_CONNECTION = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_USERS_DEFAULTS = ("account", "constraint", "partition", "qos", "reservation")
_ALLOCATED_CARDS = (
    "CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "HABANA_VISIBLE_MODULES", "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK",
)  # fmt: skip
JOBS_FILE = "jobs.json"


class _Jobs(Stored):
    format: int = 1
    jobs: dict[str, str]  # Slurm's id for each name


@dataclass
class _Task:
    """What a job runs. Near its time limit, submitit calls `checkpoint` and requeues what it returns."""

    folder: Path
    work: Callable[..., object]
    params: Params  # without environments, since the task is written to a file
    arguments: tuple[Any, ...]

    def __call__(self) -> None:
        os.chdir(self.folder)
        if self.work(restore_environments(self.params), *self.arguments) is False:
            raise RunError("The stage failed; its message is above.")

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)  # every stage resumes from its own files


def submit(params: Params, stages: list[str], devices: Findings, redo: bool) -> int:
    if shutil.which("sbatch") is None:
        raise InputError(
            "The profile has a cluster section, but sbatch is not here. To run locally: --set cluster=null."
        )
    assert params.cluster is not None
    if odd := re.search(r"%[\w%]|[\\\x00-\x1f]", str(params.results_folder)):
        raise InputError(
            f"Slurm would take {odd[0]!r} in {str(params.results_folder)!r} for a pattern. Give another --workdir."
        )
    most_jobs = params.cluster.max_jobs
    runs = plan.plan(params, devices) if "report" in stages else []
    folder, to_do = params.results_folder, runs
    if runs and not redo and (earlier := registered(params)):
        reruns.invalidate_runs(params, earlier, devices)
        disturbed = [run for run in runs if retime.is_due(params, run)] if retime.is_possible() else []
        to_do = [run for run in runs if not _is_finished(params, run) or run in disturbed]
    for device in devices if "sweep" in stages else ():
        reruns.invalidate_sweep(params, device, devices[device], redo)  # not in its job, which may be requeued
    for run in to_do:
        _resources(params, run.device, run.cards)
    jobs: dict[str, str] = {}
    withheld = withhold_environments(params, "jobs")
    (folder / "slurm").mkdir(parents=True, exist_ok=True)
    (folder / "slurm").chmod(0o700)  # a job's log holds whatever set-up lines and libraries print

    def queue(
        name: str,
        work: Callable[..., object],
        *arguments: Any,
        after: str = "",
        device: str | None = None,
        cards: int = 1,
    ) -> None:
        if most_jobs and len(jobs) >= most_jobs:  # so many chains, each of which runs one job at a time
            after = ",".join(filter(None, [after, f"afterany:{list(jobs.values())[-most_jobs]}"]))
        task = _Task(project_folder(), work, withheld, arguments)
        jobs[name] = _submit(params, name, task, _resources(params, device, cards), after)
        write_json(folder / JOBS_FILE, _Jobs(jobs=jobs).model_dump())

    try:
        ready = ""
        if stages != ["sweep"]:
            queue("prepare", _prepare, stages, devices, redo)
            ready = f"afterok:{jobs['prepare']}"
        for run in to_do:
            queue(run.name, _train, run, after=ready, device=run.device, cards=run.cards)
        for device in devices if "sweep" in stages else ():
            queue(f"sweep_{device_slug(device)}", _sweep, device, device=device)
        for number, device in enumerate(tune.workers(params, devices) if "tune" in stages else ()):
            queue(f"tune_worker{number}", tune.work, device, number, after=ready, device=device)
        expected = [name for name in jobs if name.startswith("sweep_")] + [run.name for run in runs]
        if "tune" in stages:
            expected.append("tuning")
        queue(
            "report", _report, expected, devices if runs and redo else {}, after=f"afterany:{':'.join(jobs.values())}"
        )
    except BaseException:
        if jobs:  # half a plan would never reach its report
            subprocess.run(["scancel", *jobs.values()])
        raise
    where = shlex.join(["--profile", params.name, "--workdir", str(params.workdir)])
    print(
        f"Submitted {plural(len(jobs), 'job')}. You can log out.\n  segbench status {where}\n  segbench cancel {where}"
    )
    return _wait(params) if params.cluster.wait else 0


def _wait(params: Params) -> int:
    waited_s = 0.0
    while active_jobs(params):  # every user's queries share one controller, so ask ever less often
        pause_s = min(max(2, waited_s / 5), _LONGEST_POLL_S)
        time.sleep(pause_s)
        waited_s += pause_s
    return status(params)


def _resources(params: Params, device: str | None, cards: int) -> dict[str, Any]:
    """submitit's parameters for a job on `device`; with None, for one that needs no card."""
    assert params.cluster is not None
    asked = params.cluster.model_dump(include=set(SlurmJob.model_fields), exclude_none=True)
    if own := family_entry(params.cluster.devices, device or ""):
        asked |= own.model_dump(exclude_none=True) | {"options": asked["options"] | own.options}
    job = SlurmJob(**asked)
    nodes = math.ceil(cards / (job.gpus or cards))
    if cards % nodes:
        raise InputError(f"cards={cards} cannot be spread evenly over nodes with {job.gpus} each (`gpus` of {device}).")
    minutes = job.time_limit_minutes or DEFAULT_MINUTES
    if params.cluster.warning_s >= 60 * minutes:
        raise InputError(f"cluster.warning_s is {params.cluster.warning_s}, longer than a time limit of {minutes} min.")
    wanted: dict[str, Any] = {
        "partition": job.partition,
        "account": job.account,
        "qos": job.qos,
        "gres": f"{job.gres or 'gpu'}:{cards // nodes}" if device not in (None, "cpu") else None,
        "nodes": nodes,
        "ntasks_per_node": 1,
        "cpus_per_task": job.cpus,
        "mem": f"{job.memory_gb}G" if job.memory_gb else None,
        "time": minutes,
        "signal_delay_s": params.cluster.warning_s,
    }
    # Without the first, a site's JobRequeue=0 would end a job at its time limit. Without the second, the
    # dependants of a failed job would wait for ever.
    options = {"requeue": True, "kill-on-invalid-dep": "yes"} | job.options
    wanted["additional_parameters"] = {
        name: value if value is True else str(value).replace("{cards}", str(cards // nodes))
        for name, value in options.items()
        if value is not False
    }
    # One failed node must end the others. Slurm 22.05 and 23.02 do not pass a job's cores on to srun.
    wanted["srun_args"] = ["--kill-on-bad-exit=1", *([f"--cpus-per-task={job.cpus}"] if job.cpus else [])]
    return {key: value for key, value in wanted.items() if value is not None and key not in options}


def _submit(params: Params, name: str, task: _Task, resources: dict[str, Any], after: str) -> str:
    import submitit

    assert params.cluster is not None
    executor = submitit.SlurmExecutor(params.results_folder / "slurm", max_num_timeout=params.cluster.max_requeues)
    executor.update_parameters(job_name=f"segbench-{name}", dependency=after or None, **resources)
    try:
        with _own_variables({*resources, *resources["additional_parameters"]}):
            return str(executor.submit(task).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the job {name}: {str(error).strip()}\nCheck the profile's cluster section."
        ) from None


@contextlib.contextmanager
def _own_variables(asked: set[str]) -> Iterator[None]:
    """Without those of a surrounding allocation, and without an SBATCH_ variable that would overrule the profile."""
    import submitit

    names = [*_CONNECTION, *(f"SBATCH_{option.upper()}" for option in _USERS_DEFAULTS if option not in asked)]
    kept = {name: os.environ[name] for name in names if name in os.environ}
    with submitit.helpers.clean_env(_ALLOCATED_CARDS if "SLURM_JOB_ID" in os.environ else ()):
        os.environ.update(kept)
        yield


def _prepare(params: Params, stages: list[str], devices: Findings, redo: bool) -> None:
    try:
        dataset = tasks.prepare(params, stages[0])
    except (InputError, RunError) as error:
        tasks.record_failure(params, "prepare", "", str(error), params.results_folder / "01_prepare_data.ipynb")
        raise
    if "report" in stages:
        reruns.invalidate_runs(params, dataset, devices, redo)
    if "tune" in stages:
        reruns.invalidate_tuning(params, dataset)


def _is_finished(params: Params, run: plan.Planned) -> bool:
    return (params.results_folder / f"results_{run.name}.json").exists()


def _sweep(params: Params, device: str) -> bool:
    retime.warn_if_busy()
    return tasks.sweep(params, device, {})


def _train(params: Params, run: plan.Planned) -> bool:
    import submitit

    dataset, job = registered(params), submitit.JobEnvironment()
    assert dataset is not None, "the job that prepares the data has succeeded"
    nodes = (
        Nodes(job.num_nodes, job.node, job.hostnames[0], 20_000 + int(job.raw_job_id) % 20_000)
        if job.num_nodes > 1
        else None
    )
    try:
        if not _is_finished(params, run):
            retime.warn_if_busy()
            if not tasks.train(params, run, dataset, nodes):
                return False
    except InputError as error:  # such as a node without the card; there is no terminal to refuse it on
        tasks.record_failure(params, run.name, "", str(error), params.results_folder / f"02_train_{run.name}.ipynb")
        return False
    if nodes is None:  # several nodes could not agree on when it is quiet
        retime.retime(params, [run], dataset)
    return True


def _report(params: Params, expected: list[str], redone: Findings) -> None:
    folder = params.results_folder
    if redone and (dataset := registered(params)):
        reruns.keep_baselines(params, dataset, redone)
    for name in expected:
        if not any((folder / f"{prefix}{name}.json").exists() for prefix in ("", "results_", "failed_")):
            reason = (
                "Its job was cancelled, was killed or ran out of requeues, or the data changed. Run the same command"
                " again."
            )
            tasks.record_failure(params, name, "", reason, folder / "slurm")
    render(params)


def status(params: Params) -> int:
    """Print what has become of each job. Returns 1 if any has ended without its result."""
    jobs, active, folder = _jobs(params), active_jobs(params), params.results_folder
    if not jobs:
        raise InputError(f"No jobs have been submitted from {folder}.")
    report = params.workdir / "report" / f"{params.name}.html"
    outputs = {"prepare": folder / POINTER, "report": report}
    sound = True
    for name, job in jobs.items():
        kind = name.partition("_")[0]
        record = {"tune": "tuning.json", "sweep": f"{name}.json"}.get(kind, f"results_{name}.json")
        output = outputs.get(name, folder / record)
        stale = name == "report" and output.exists() and output.stat().st_mtime < (folder / JOBS_FILE).stat().st_mtime
        state = active.get(job) or (
            "done" if output.exists() and not stale else f"FAILED or cancelled; see {folder / 'slurm'}/{job}_*"
        )
        sound &= not state.startswith("FAILED")
        print(f"{job:>10}  {name:<32} {state}")
    return 0 if sound else 1


def cancel(params: Params) -> int:
    if active := active_jobs(params):
        # submitit ignores the SIGTERM of a plain scancel, and would run on until Slurm's own SIGKILL.
        subprocess.run(["scancel", *reversed(active)], check=True)
        subprocess.run(["scancel", "--full", "--signal=KILL", *active], capture_output=True)
    print(f"Cancelled {plural(len(active), 'job')}. Finished runs and checkpoints are kept.")
    return 0


def refuse_if_queued(params: Params) -> None:
    if shutil.which("squeue") and (active := active_jobs(params)):
        raise InputError(
            f"{plural(len(active), 'job')} of this profile are still queued. See `segbench status` or `cancel`."
        )


def _jobs(params: Params) -> dict[str, str]:
    if not (path := params.results_folder / JOBS_FILE).exists():
        return {}
    return read_record(path, _Jobs).jobs


def active_jobs(params: Params) -> dict[str, str]:
    """The state of each job that is still queued. squeue, because sacct needs accounting."""
    if not (jobs := _jobs(params)):
        return {}
    # A job in a hidden partition, or one that a user's SQUEUE_ defaults leave out, would seem to have ended.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--all", "--me", "--noheader", "--format=%i %T (%r)"]
    done = subprocess.run(command, capture_output=True, text=True, env=variables)
    if done.returncode:
        raise RunError(f"squeue failed: {done.stderr.strip()}")
    states = dict(line.removesuffix(" (None)").split(" ", 1) for line in done.stdout.splitlines())
    return {job: states[job].lower() for job in jobs.values() if job in states}
