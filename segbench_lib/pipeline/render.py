"""From the records of a profile to report.html and report.pdf, with the tables, figures and verdicts as files."""

import sys
from collections.abc import Sequence

from segbench_lib.errors import InputError, some
from segbench_lib.files import locked
from segbench_lib.params import Params, read_hardware
from segbench_lib.pipeline.kernel import execute
from segbench_lib.pipeline.tasks import pointing_to
from segbench_lib.records import REPORT, record_files
from segbench_lib.report.publish import publish


def render(params: Params, stages: Sequence[str] = ("report",)) -> None:
    folder, out = params.results_folder, params.workdir / "report"
    if not record_files(folder):
        others = sorted(path.name for path in folder.parent.glob("*") if record_files(path))
        hint = (
            f"Those of {some(others)} exist: give --profile." if others else "Run `make report`, or `segbench import`."
        )
        raise InputError(f"There are no records in {folder}. {hint}")
    read_hardware(params.hardware_table)
    executed = folder / REPORT
    parameters = {"results": params.name, "workdir": str(params.workdir)}
    parameters |= params.model_dump(include={"target_miou", "hardware_table", "speed_margin", "quality_margin"})
    with locked(out / ".lock", 600, f"Another command is still writing {out}."):
        with pointing_to(executed, "The report"):
            execute(REPORT, executed, parameters, [sys.executable], quiet=True)
        said = publish(executed, out, params.name, stages)
    print("", *said, f"Report: {out / 'report.html'} and {out / 'report.pdf'}", sep="\n")
