"""Write the report's files from its executed notebook."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from segbench_lib.files import read_json, write_bytes
from segbench_lib.records import PARTS_TYPE
from segbench_lib.report.html import assemble, page_html
from segbench_lib.report.pdf import to_pdf


def publish(executed: Path, out: Path, name: str, stages: Sequence[str]) -> list[str]:
    """Write the report's files from its executed notebook. Returns its answers to these stages, for the terminal."""
    cells = [cell for cell in read_json(executed)["cells"] if "notebook-only" not in cell["metadata"].get("tags", [])]
    outputs = [output for cell in cells for output in cell.get("outputs", ())]
    parts = [output["data"][PARTS_TYPE] for output in outputs if PARTS_TYPE in output.get("data", {})]
    page = assemble(cells, executed.parent)
    pdf, lacking = to_pdf(page.body)
    for suffix, content in {"html": page_html(page).encode(), "pdf": pdf}.items():
        for stem in (name, "report"):
            write_bytes(out / f"{stem}.{suffix}", content)
    for kind in ("tables", "figures"):
        shutil.rmtree(out / name / kind, ignore_errors=True)
    (out / name / "verdicts.json").unlink(missing_ok=True)
    uses: Counter[str] = Counter()
    for path, text in (file for part in parts for file in part["files"]):
        uses[path] += 1
        write_bytes(out / name / (path if uses[path] == 1 else path.replace(".", f"-{uses[path]}.")), text.encode())
    return [text for part in parts for stage, text in part["terminal"] if stage in stages] + lacking
