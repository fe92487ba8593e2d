"""From the executed report notebook to one self-contained page, numbered and with its contents."""

import html
from collections import Counter
from pathlib import Path

from bs4 import BeautifulSoup

_STYLE = Path(__file__).with_name("report.css")


def assemble(notebook: Path) -> BeautifulSoup:
    """The notebook's outputs and prose, without its code."""
    import nbformat
    from nbconvert import HTMLExporter

    content = nbformat.read(notebook, as_version=4)
    content.cells = [cell for cell in content.cells if "notebook-only" not in cell.metadata.get("tags", [])]
    for cell in content.cells:  # a library's warning is no part of the report, and would show a path
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    # The other templates load scripts from the web.
    exporter = HTMLExporter(template_name="basic", embed_images=True, exclude_input=True, exclude_output_prompt=True)
    exporter.exclude_input_prompt = exporter.exclude_anchor_links = True
    exported = exporter.from_notebook_node(content, {"metadata": {"path": str(notebook.parent)}})[0]
    body = BeautifulSoup(exported, "html.parser")
    for extra in body.select("style, script"):
        extra.decompose()
    for wrapper in body.select("div:not(.scroll)"):
        wrapper.unwrap()
    _number(body)
    return body


def page_html(body: BeautifulSoup) -> str:
    title = html.escape(body.h1.get_text() if body.h1 else "segbench report")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{_STYLE.read_text()}</style></head><body><main>{body}</main></body></html>\n"
    )


def _number(body: BeautifulSoup) -> None:
    """Numbers are given here, not in the notebook, where rerunning a cell would count it twice."""
    counts: Counter[str] = Counter()
    uses: Counter[str] = Counter()
    for figure in body.select("figure[id]"):
        kind, name = "Table" if figure.table else "Figure", str(figure["id"])
        counts[kind] += 1
        uses[name] += 1
        figure["id"] = name if uses[name] == 1 else f"{name}-{uses[name]}"
        if figure.figcaption:
            figure.figcaption.insert(0, body.new_tag("b", string=f"{kind} {counts[kind]}. "))

    headings, contents = body.find_all("h2"), body.new_tag("nav")
    contents.append(body.new_tag("b", string="Contents"))
    contents.append(entries := body.new_tag("ol"))
    for number, heading in enumerate(headings, 1):
        heading["id"] = f"section-{number}"
        entries.append(entry := body.new_tag("li"))
        entry.append(body.new_tag("a", href=f"#section-{number}", string=heading.get_text()))
        heading.insert(0, f"{number}\u2002")
    if len(headings) > 1:
        headings[1].insert_before(contents)
