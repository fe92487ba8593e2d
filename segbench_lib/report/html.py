"""From the executed report notebook to one self-contained page, numbered and with its contents."""

import html
from collections import Counter
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup

from segbench_lib.records.notebooks import PARTS_TYPE


def assemble(cells: list[dict[str, Any]], folder: Path) -> tuple[BeautifulSoup, str]:
    """Join the cells' outputs and prose, without their code. Return that body, and the style sheet of its parts."""
    body = BeautifulSoup("".join(_cell_html(cell, folder) for cell in cells), "html.parser")
    # Each part carries the style sheet, so that it looks the same in JupyterLab.
    style = "".join(dict.fromkeys(tag.string or "" for tag in body.find_all("style", {"data-report": True})))
    for extra in body.find_all(["style", "script"]):
        extra.decompose()
    for div in body.find_all("div"):
        if not {"scroll", "panels"} & set(div.get_attribute_list("class")):
            div.unwrap()
    _number_figures(body)
    _add_contents(body)
    return body, style


def title_of(body: BeautifulSoup) -> str:
    return body.h1.get_text() if body.h1 else "segbench report"


def to_html(body: BeautifulSoup, style: str) -> str:
    """Return the whole page."""
    style += Path(__file__).with_name("report.css").read_text()
    script = (
        f"<script>{Path(__file__).with_name('prices.js').read_text()}</script>" if body.select("[data-money]") else ""
    )
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{html.escape(title_of(body))}</title><style>{style}</style></head>"
        f'<body><main class="segbench">{body}</main>{script}</body></html>\n'
    )


def _cell_html(cell: dict[str, Any], folder: Path) -> str:
    """Return what one cell shows."""
    if cell["cell_type"] == "code":
        outputs = list(filter(_is_shown, cell.get("outputs", ())))
        if all(PARTS_TYPE in output.get("data", ()) for output in outputs):
            return "".join("".join(output["data"]["text/html"]) for output in outputs)
        cell = cell | {"outputs": outputs}

    # A reader's own cell. The exporter takes seconds to load, and the report's parts are HTML already.
    import nbformat
    from nbconvert import HTMLExporter

    notebook = nbformat.v4.to_notebook_json({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    exporter = HTMLExporter(
        template_name="basic",  # the others load scripts from the web
        embed_images=True,
        exclude_input=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        exclude_anchor_links=True,
    )
    return exporter.from_notebook_node(notebook, {"metadata": {"path": str(folder)}})[0]


def _is_shown(output: dict[str, Any]) -> bool:
    """Say whether an output belongs in a report. A warning would show a path, and a last line's `<Axes>` is noise."""
    if output["output_type"] == "stream":
        return output["name"] == "stdout"
    data = output.get("data", {})
    is_rich = any(kind.startswith(("text/html", "text/markdown", "image/")) for kind in data)
    is_bare_object = "".join(data.get("text/plain", "<")).startswith(("<", "[<", "Text("))
    return is_rich or not is_bare_object


def _number_figures(body: BeautifulSoup) -> None:
    """Number the tables and figures, and make their ids unique. In the notebook, a rerun cell would count twice."""
    counts: Counter[str] = Counter()
    uses: Counter[str] = Counter()
    for figure in body.find_all("figure", id=True):
        name = str(figure["id"])
        uses[name] += 1
        if uses[name] > 1:
            figure["id"] = f"{name}-{uses[name]}"
        if figure.figcaption and not figure.find_parent(class_="folded-in-print"):  # the PDF would skip a number
            kind = "Table" if figure.table else "Figure"
            counts[kind] += 1
            figure.figcaption.insert(0, body.new_tag("b", string=f"{kind} {counts[kind]}. "))


def _add_contents(body: BeautifulSoup) -> None:
    """Number the sections, and list them after the first page."""
    headings = body.find_all("h2")
    entries = ""
    for number, heading in enumerate(headings, 1):
        entries += f'<li><a href="#section-{number}">{html.escape(heading.get_text())}</a></li>'
        heading["id"] = f"section-{number}"
        heading.insert(0, f"{number}\u2002")
    if len(headings) > 1:
        headings[0].insert_before(BeautifulSoup(f"<nav><b>Contents</b><ol>{entries}</ol></nav>", "html.parser"))
