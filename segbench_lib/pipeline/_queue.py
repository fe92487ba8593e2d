"""The Slurm jobs that a profile has submitted: `segbench status` and `cancel`."""

import os
import shutil
import subprocess

from segbench_lib._errors import InputError, RunError
from segbench_lib._files import check_format, read_json
from segbench_lib._units import plural
from segbench_lib.data import POINTER
from segbench_lib.params import Params

JOBS_FILE = "jobs.json"


def status(params: Params) -> int:
    """Print what has become of each job. Returns 1 if any has ended without its result."""
    jobs, active, folder = _jobs(params), active_jobs(params), params.results_folder
    if not jobs:
        raise InputError(f"No jobs have been submitted from {folder}.")
    report = params.workdir / "report" / f"{params.name}.html"
    outputs = {"prepare": folder / POINTER, "report": report}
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
    content = read_json(path)
    check_format(path, content, 1)
    return content["jobs"]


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
