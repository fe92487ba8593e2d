"""From the records of a profile to report.html and report.pdf, with the tables, figures and verdicts as files."""

from collections.abc import Sequence
from typing import Any

from segbench_lib.errors import InputError, some
from segbench_lib.files import locked
from segbench_lib.params import Params
from segbench_lib.params.hardware import read_hardware
from segbench_lib.pipeline.environments import OWN_PYTHON
from segbench_lib.pipeline.kernel import execute
from segbench_lib.pipeline.launch import pointing_to
from segbench_lib.records.importing import holding_imports
from segbench_lib.records.notebooks import REPORT
from segbench_lib.records.schema import Failure
from segbench_lib.records.store import record_files
from segbench_lib.report.publish import publish

_LOCK_WAIT_S = 600


def render(params: Params, stages: Sequence[str] = ("report",)) -> None:
    """Execute 05_report, write the report's files, and print its answers to these stages."""
    folder = params.results_folder
    if not record_files(folder):
        others = sorted(path.name for path in folder.parent.glob("*") if record_files(path))
        hint = "Run `make report`, or `segbench import`."
        if others:
            hint = f"Those of {some(others)} exist: give --profile."
        raise InputError(f"There are no records in {folder}. {hint}")
    with holding_imports(folder):  # which waits for an import under way, and clears up after a killed one
        pass
    read_hardware(params.hardware_table)  # a bad table is refused here, and not inside the kernel
    parameters: dict[str, Any] = {"results": params.name, "workdir": str(params.workdir)}
    parameters |= {"hardware_table": params.hardware_table, **params.given_rules}
    executed = folder / REPORT
    out = params.workdir / "report"
    with locked(out / ".lock", _LOCK_WAIT_S, f"Another command is still writing {out}."):
        for leftover in [*out.rglob(".*.partial"), *folder.glob(f".{REPORT}.*.partial")]:  # of a killed command
            leftover.unlink()
        with pointing_to(executed, "The report"):
            execute(REPORT, executed, parameters, OWN_PYTHON, quiet=True)
        answers = publish(executed, out, params.name, stages)
    print("", *answers, f"Report: {out / 'report.html'} and {out / 'report.pdf'}", sep="\n")


def check_for_slowdown(params: Params) -> int:
    """Print whether new software has surely made a machine slower. Returns 3 if so, and 1 if runs failed."""
    from segbench_lib.analysis import evidence, sides  # they load pandas
    from segbench_lib.report.cautions import change_in_words

    loaded = evidence.load(params.name, params.workdir, hardware_table=params.hardware_table, **params.given_rules)
    history = loaded.history
    latest = history[history.question.isin(sides.SPEEDS) & ~history.after.isin(history.before)]
    slower = latest[latest.change == "worse"]
    for row in slower.itertuples():
        print(f"Slower than its baseline: {row.after}: {change_in_words(row)}.")
    if slower.empty and (failures := loaded.contents.of(Failure)):
        print(f"A slowdown cannot be ruled out, since {some(failure.name for failure in failures)} failed.")
        return 1
    if latest.empty:
        print("Not checked for a slowdown: no machine has finished runs under two versions of its software.")
    elif slower.empty:
        undecided = (latest.change == "undecided").sum()
        print(f"No machine is surely slower than its baseline. {undecided} of {len(latest)} comparisons are undecided.")
    return 0 if slower.empty else 3
