"""The report's tables as CSV files, and its figures as SVG files."""

import base64
import csv
import io
import shutil
from pathlib import Path

from bs4 import BeautifulSoup, Tag

from segbench_lib._files import write_bytes


def save_parts(body: BeautifulSoup, folder: Path) -> None:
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
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text  # a spreadsheet would run it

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
