"""From the records of a profile to report.html and report.pdf."""

import sys
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from bs4 import BeautifulSoup

from segbench_lib._errors import InputError, some
from segbench_lib._files import locked, write_bytes
from segbench_lib.params import Params
from segbench_lib.pipeline._notebook import execute
from segbench_lib.pipeline._page import assemble, page_html
from segbench_lib.pipeline._parts import save_parts
from segbench_lib.pipeline._pdf import to_pdf
from segbench_lib.pipeline._stages import pointing_to
from segbench_lib.records._folder import record_files

_ANSWERS = {
    "report": ".verdict li, .caution li, figure.headline table",
    "sweep": ".sweep-answers li",
    "tune": ".tuning-answers li",
}


def render(params: Params, stages: Sequence[str] = ("report",)) -> None:
    folder, out = params.results_folder, params.workdir / "report"
    if not record_files(folder):
        others = sorted(path.name for path in folder.parent.glob("*") if record_files(path))
        hint = (
            f"Those of {some(others)} exist: give --profile." if others else "Run `make report`, or `segbench import`."
        )
        raise InputError(f"There are no records in {folder}. {hint}")
    notebook = folder / "05_report.ipynb"
    parameters = {"results": params.name, "workdir": str(params.workdir)}
    parameters |= params.model_dump(include={"target_miou", "hardware_table"})
    with locked(out / ".lock", 600, f"Another command is still writing {out}."):
        with pointing_to(notebook, "The report"):
            execute("05_report.ipynb", notebook, parameters, [sys.executable], quiet=True)
        body = assemble(notebook)
        files = {"html": page_html(body).encode(), "pdf": to_pdf(body)}
        for suffix, content in files.items():
            for name in (params.name, "report"):
                write_bytes(out / f"{name}.{suffix}", content)
        save_parts(body, out / params.name)
    print(f"\n{_summary(body, stages)}\nReport: {out / 'report.html'} and {out / 'report.pdf'}")


def _summary(body: BeautifulSoup, stages: Sequence[str]) -> str:
    """The report's own answers to these stages, for the terminal."""
    lines = []
    for found in body.select(", ".join(_ANSWERS[stage] for stage in stages)):
        if found.name != "table":
            lines.append(textwrap.fill(found.get_text(), 110, subsequent_indent="  "))
            continue
        head, *rows = ([cell.get_text() for cell in row.find_all(["th", "td"])] for row in found.find_all("tr"))
        titles = zip_longest(*(textwrap.wrap(title, 14) for title in head), fillvalue="")
        rows = [*map(list, titles), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    return "\n".join(lines)
