"""Other work on the machine: a warning before the start, and timing a disturbed run again."""

import sys
import time

from segbench_lib.data import Dataset
from segbench_lib.errors import some
from segbench_lib.interference import interference_now
from segbench_lib.params import Params
from segbench_lib.pipeline import tasks
from segbench_lib.pipeline.plan import Planned
from segbench_lib.pipeline.result_cache import retimings
from segbench_lib.records import TRAIN, Launch, Notebook, Result, read_if_sound, read_record
from segbench_lib.units import duration

_QUIET_S = 2.0  # a shorter lull is as likely a gap between two jobs


def warn_if_busy() -> None:
    if signs := interference_now():
        print(
            f"Warning: this machine is busy ({some(signs)}). Timings will suffer, and the report marks those that do.",
            file=sys.stderr,
            flush=True,
        )


def is_possible() -> bool:
    """A copy of the first release's notebook would train again instead."""
    return "budget_s" in Notebook(TRAIN).parameters


def is_due(params: Params, run: Planned) -> bool:
    """Whether every timing of a finished run was disturbed, and `retimes` allows another."""
    record = params.results_folder / f"results_{run.name}.json"
    result, earlier = read_if_sound(record, Result), retimings(record)
    if result is None or len(earlier) >= params.retimes:
        return False
    launches = [launch for path in earlier if (launch := read_if_sound(path, Launch))]
    return _is_disturbed(result) and all(map(_is_disturbed, launches))


def retime(params: Params, runs: list[Planned], dataset: Dataset) -> None:
    """In rounds, which leaves the other work time to end. The run stands, whatever becomes of its retiming."""
    due = [run for run in runs if is_due(params, run)]
    if due and not is_possible():
        print(
            f"Other work disturbed {some(run.name for run in due)}. Your {Notebook(TRAIN).path} has no `budget_s` "
            "parameter, so nothing is timed again. Use today's notebook, or --redo once the machine is quiet.",
            flush=True,
        )
        return
    patience_s = params.quiet_wait_s
    while due:
        again = []
        for run in due:
            record = params.results_folder / f"results_{run.name}.json"
            number = max((int(path.stem.rpartition("_")[2]) for path in retimings(record)), default=0) + 1
            print(
                f"Other work disturbed {run.name}. Timing it again ({number} of at most {params.retimes}).", flush=True
            )
            patience_s -= _wait_for_quiet(min(patience_s, read_record(record, Result).timing.total_s))
            if tasks.retime(params, run, dataset, number) and is_due(params, run):
                again.append(run)
        due = again


def _is_disturbed(record: Result | Launch) -> bool:
    loads = [record.timing.load, *(timed.load for timed in (*record.history, *record.inference))]
    return any(load and load.disturbed for load in loads)


def _wait_for_quiet(most_s: float) -> float:
    """Returns the seconds that it waited."""
    start = time.monotonic()
    if most_s <= 0 or not interference_now():
        return 0.0
    print(f"Waiting up to {duration(most_s)} for the machine to be quiet.", flush=True)
    while time.monotonic() - start < most_s and interference_now(_QUIET_S):
        pass
    return time.monotonic() - start
