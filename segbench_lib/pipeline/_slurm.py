"""Running the stages as Slurm jobs, through submitit; and `segbench status` and `cancel`."""

import math
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from segbench_lib._errors import InputError, RunError
from segbench_lib._files import check_format, project_folder, read_json, write_json
from segbench_lib._units import plural
from segbench_lib.data._prepare import registered
from segbench_lib.params import Params
from segbench_lib.params._sections import Job
from segbench_lib.pipeline import _plan, _stages, _tune
from segbench_lib.pipeline._devices import Findings
from segbench_lib.pipeline._environments import family_entry
from segbench_lib.pipeline._ranks import Nodes
from segbench_lib.pipeline._render import render
from segbench_lib.records import _folder

JOBS_FILE = "jobs.json"
DEFAULT_MINUTES = 480


@dataclass
class _Task:
    """What a job runs. Near its time limit, submitit calls `checkpoint` and requeues what it returns."""

    folder: Path
    work: Callable[..., object]
    arguments: tuple[Any, ...]

    def __call__(self) -> None:
        os.chdir(self.folder)
        if self.work(*self.arguments) is False:
            raise RunError("The stage failed; its message is above.")

    def checkpoint(self) -> Any:
        import submitit

        return submitit.helpers.DelayedSubmission(self)  # every stage resumes from its own files


def submit(params: Params, stages: list[str], devices: Findings) -> int:
    if shutil.which("sbatch") is None:
        raise InputError(
            "The profile has a cluster section, but sbatch is not here. To run locally: --set cluster=null."
        )
    runs = _plan.plan(params, devices) if "report" in stages else []
    earlier, folder = registered(params), params.results_folder
    keys = _plan.current_keys(params, earlier) if earlier else {}
    to_do = [run for run in runs if not _plan.is_current(folder / f"results_{run.name}.json", keys, devices)]
    for run in to_do:
        _resources(params, run.device, run.cards)
    jobs: dict[str, str] = {}

    def queue(
        name: str,
        work: Callable[..., object],
        *arguments: Any,
        after: str = "",
        device: str | None = None,
        cards: int = 1,
    ) -> None:
        task = _Task(project_folder(), work, (params, *arguments))
        jobs[name] = _submit(params, name, task, _resources(params, device, cards), after)
        write_json(folder / JOBS_FILE, {"format": 1, "jobs": jobs})

    try:
        ready = ""
        if stages != ["sweep"]:
            queue("prepare", _prepare, stages, runs)
            ready = f"afterok:{jobs['prepare']}"
        for run in to_do:
            queue(run.name, _train, run, after=ready, device=run.device, cards=run.cards)
        for device in devices if "sweep" in stages else ():
            queue(f"sweep_{_folder.device_slug(device)}", _stages.sweep, device, {}, device=device)
        for number, device in enumerate(_tune.workers(params, devices) if "tune" in stages else ()):
            queue(f"tune_worker{number}", _tune.work, device, number, after=ready, device=device)
        expected = [name for name in jobs if name.startswith("sweep_")] + [run.name for run in runs]
        queue(
            "report",
            _report,
            expected + ["tuning"] * ("tune" in stages),
            after=f"afterany:{':'.join(jobs.values())}",
        )
    except BaseException:
        if jobs:  # half a plan would never reach its report
            subprocess.run(["scancel", *jobs.values()])
        raise
    where = f"--profile {params.name} --workdir {params.workdir}"
    print(
        f"Submitted {plural(len(jobs), 'job')}. You can log out.\n  segbench status {where}\n  segbench cancel {where}"
    )
    if not (params.cluster and params.cluster.wait):
        return 0
    while _active(params):
        time.sleep(2)
    return status(params)


def status(params: Params) -> int:
    """Print what has become of each job. Returns 1 if any has ended without its result."""
    jobs, active, folder = _jobs(params), _active(params), params.results_folder
    if not jobs:
        raise InputError(f"No jobs have been submitted from {folder}.")
    report = params.workdir / "report" / f"{params.name}.html"
    outputs = {"prepare": folder / "dataset.json", "report": report}
    sound = True
    for name, job in jobs.items():
        default = (
            "tuning.json"
            if name.startswith("tune_")
            else f"{name}.json"
            if name.startswith("sweep_")
            else f"results_{name}.json"
        )
        output = outputs.get(name, folder / default)
        stale = (
            name == "report"
            and output.exists()
            and output.stat().st_mtime < (folder / JOBS_FILE).stat().st_mtime
        )
        state = active.get(job) or (
            "done"
            if output.exists() and not stale
            else f"FAILED or cancelled; see {folder / 'slurm'}/{job}_*"
        )
        sound &= not state.startswith("FAILED")
        print(f"{job:>10}  {name:<32} {state}")
    return 0 if sound else 1


def cancel(params: Params) -> None:
    if active := _active(params):
        # submitit ignores the SIGTERM of a plain scancel, and would run on until Slurm's own SIGKILL.
        subprocess.run(["scancel", *reversed(active)], check=True)
        subprocess.run(["scancel", "--full", "--signal=KILL", *active], capture_output=True)
    print(f"Cancelled {plural(len(active), 'job')}. Finished runs and checkpoints are kept.")


def refuse_if_queued(params: Params) -> None:
    if shutil.which("squeue") and (active := _active(params)):
        raise InputError(
            f"{plural(len(active), 'job')} of this profile are still queued. See `segbench status` or `cancel`."
        )


def _jobs(params: Params) -> dict[str, str]:
    if not (path := params.results_folder / JOBS_FILE).exists():
        return {}
    content = read_json(path)
    check_format(path, content, 1)
    return content["jobs"]


def _active(params: Params) -> dict[str, str]:
    """The state of each job that is still queued. squeue, because sacct needs accounting."""
    if not (jobs := _jobs(params)):
        return {}
    done = subprocess.run(
        ["squeue", "--me", "--noheader", "--format=%i %T (%r)"], capture_output=True, text=True
    )
    if done.returncode:
        raise RunError(f"squeue failed: {done.stderr.strip()}")
    states = dict(line.removesuffix(" (None)").split(" ", 1) for line in done.stdout.splitlines())
    return {job: states[job].lower() for job in jobs.values() if job in states}


def _resources(params: Params, device: str | None, cards: int) -> dict[str, Any]:
    """submitit's parameters for a job on `device`; with None, for one that needs no card."""
    assert params.cluster is not None
    asked = params.cluster.model_dump(include=set(Job.model_fields), exclude_none=True)
    if own := family_entry(params.cluster.devices, device or ""):
        asked |= own.model_dump(exclude_none=True)
    job = Job(**asked)
    nodes = math.ceil(cards / (job.gpus or cards))
    if cards % nodes:
        raise InputError(
            f"cards={cards} cannot be spread evenly over nodes with {job.gpus} each (`gpus` of {device})."
        )
    minutes = job.time_limit_minutes or DEFAULT_MINUTES
    if params.cluster.warning_s >= 60 * minutes:
        raise InputError(
            f"cluster.warning_s is {params.cluster.warning_s}, longer than a time limit of {minutes} min."
        )
    wanted = {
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
    return {key: value for key, value in wanted.items() if value is not None}


def _submit(params: Params, name: str, task: _Task, resources: dict[str, Any], after: str) -> str:
    import submitit

    assert params.cluster is not None
    executor = submitit.SlurmExecutor(
        params.results_folder / "slurm", max_num_timeout=params.cluster.max_requeues
    )
    # Without the second key, the dependants of a failed job would wait for ever.
    waits = {"dependency": after, "kill-on-invalid-dep": "yes"} if after else {}
    executor.update_parameters(job_name=f"segbench-{name}", additional_parameters=waits, **resources)
    try:
        return str(executor.submit(task).job_id)
    except submitit.core.utils.FailedJobError as error:
        raise InputError(
            f"Slurm refused the job {name}: {str(error).strip()}\nCheck the profile's cluster section."
        ) from None


def _prepare(params: Params, stages: list[str], runs: list[_plan.Planned]) -> None:
    try:
        dataset = _stages.prepare(params, stages[0])
    except (InputError, RunError) as error:
        _stages.record_failure(
            params, "prepare", "", str(error), params.results_folder / "01_prepare_data.ipynb"
        )
        raise
    if runs:
        _plan.tidy(params.results_folder, _plan.current_keys(params, dataset), runs, {})
    if "tune" in stages:
        _tune.set_aside_stale(params, dataset.info.fingerprint)


def _train(params: Params, run: _plan.Planned) -> bool:
    import submitit

    if (params.results_folder / f"results_{run.name}.json").exists():
        return True
    dataset, job = registered(params), submitit.JobEnvironment()
    assert dataset is not None, "the job that prepares the data has succeeded"
    nodes = (
        Nodes(job.num_nodes, job.node, job.hostnames[0], 20_000 + int(job.raw_job_id) % 20_000)
        if job.num_nodes > 1
        else None
    )
    try:
        return _stages.train(params, run, dataset, nodes)
    except InputError as error:  # such as a node without the card; there is no terminal to refuse it on
        _stages.record_failure(
            params, run.name, "", str(error), params.results_folder / f"02_train_{run.name}.ipynb"
        )
        return False


def _report(params: Params, expected: list[str]) -> None:
    folder = params.results_folder
    for name in expected:
        if not any((folder / f"{prefix}{name}.json").exists() for prefix in ("", "results_", "failed_")):
            reason = "Its job was cancelled, was killed or ran out of requeues, or the data changed. Run the same command again."
            _stages.record_failure(params, name, "", reason, folder / "slurm")
    render(params)
