"""From the records of a profile to report.html, report.pdf, and their tables and figures as files."""

import base64
import csv
import io
import shutil
import sys
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from bs4 import BeautifulSoup, Tag

from segbench_lib._errors import InputError, some
from segbench_lib._files import locked, write_bytes
from segbench_lib.params import Params
from segbench_lib.pipeline._notebook import execute
from segbench_lib.pipeline._page import assemble, page_html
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
            f"Those of {some(others)} exist: give --profile."
            if others
            else "Run `make report`, or `segbench import`."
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
        _save_parts(body, out / params.name)
    print(f"\n{_summary(body, stages)}\nReport: {out / 'report.html'} and {out / 'report.pdf'}")


def _save_parts(body: BeautifulSoup, folder: Path) -> None:
    for kind in ("tables", "figures"):
        shutil.rmtree(folder / kind, ignore_errors=True)
    for figure in body.select("figure[id]"):
        name = str(figure["id"])
        if table := figure.table:
            text = io.StringIO()
            csv.writer(text).writerows(_csv_rows(table))
            write_bytes(folder / "tables" / f"{name}.csv", text.getvalue().encode("utf-8-sig"))
        elif figure.img and (source := str(figure.img["src"])).startswith("data:image/svg"):
            write_bytes(folder / "figures" / f"{name}.svg", base64.b64decode(source.partition(",")[2]))


def _csv_rows(table: Tag) -> list[list[str]]:
    """Numbers in full, and a last column that names any figure a check has tainted."""

    def value(cell: Tag) -> str:
        if cell.has_attr("data-value"):
            return str(cell["data-value"])
        text = cell.get_text()
        return (
            f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
        )  # a spreadsheet would run it

    head, *body = ([*row.find_all(["th", "td"])] for row in table.find_all("tr"))
    rows = [[value(cell) for cell in row] for row in (head, *body)]
    if table.select("[data-flags]"):
        rows[0].append("Flags")
        for row, cells in zip(rows[1:], body, strict=True):
            flagged = [
                (title, cell["data-flags"])
                for title, cell in zip(rows[0], cells, strict=False)
                if cell.has_attr("data-flags")
            ]
            row.append("; ".join(f"{title}: {flags}" for title, flags in flagged))
    return rows


def _summary(body: BeautifulSoup, stages: Sequence[str]) -> str:
    """The report's own answers to these stages, for the terminal."""
    lines = []
    for found in body.select(", ".join(_ANSWERS[stage] for stage in stages)):
        if found.name != "table":
            lines.append(textwrap.fill(found.get_text(), 110, subsequent_indent="  "))
            continue
        head, *rows = (
            [cell.get_text() for cell in row.find_all(["th", "td"])] for row in found.find_all("tr")
        )
        titles = zip_longest(*(textwrap.wrap(title, 14) for title in head), fillvalue="")
        rows = [*map(list, titles), *rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    return "\n".join(lines)
