"""Writing the report's files from its executed notebook. It needs neither pandas nor matplotlib."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from segbench_lib.files import read_json, write_bytes
from segbench_lib.records.notebooks import PARTS_TYPE
from segbench_lib.report.html import assemble, to_html
from segbench_lib.report.pdf import to_pdf


def publish(executed: Path, out: Path, name: str, stages: Sequence[str]) -> list[str]:
    """Write the HTML, the PDF, and each table and figure. Return the report's answers to `stages`, for the terminal."""
    cells = [cell for cell in read_json(executed)["cells"] if "notebook-only" not in cell["metadata"].get("tags", [])]
    body, style = assemble(cells, executed.parent)
    pdf, font_warnings = to_pdf(body)
    html = to_html(body, style).encode()
    for stem in (name, "report"):
        write_bytes(out / f"{stem}.html", html)
        write_bytes(out / f"{stem}.pdf", pdf)

    folder = out / name
    for kind in ("tables", "figures"):
        shutil.rmtree(folder / kind, ignore_errors=True)
    (folder / "verdicts.json").unlink(missing_ok=True)
    outputs = [output.get("data", {}) for cell in cells for output in cell.get("outputs", ())]
    answers = []
    uses: Counter[str] = Counter()
    for part in (output[PARTS_TYPE] for output in outputs if PARTS_TYPE in output):
        answers += [text for stage, text in part["terminal"] if stage in stages]
        for path, text in part["files"]:
            uses[path] += 1
            numbered = path if uses[path] == 1 else path.replace(".", f"-{uses[path]}.")
            write_bytes(folder / numbered, text.encode())
    return answers + font_warnings
