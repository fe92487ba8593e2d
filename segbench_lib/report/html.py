"""From the executed report notebook to one self-contained page, numbered and with its contents."""

import html
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from bs4 import BeautifulSoup

from segbench_lib.records import PARTS_TYPE

_STYLE = Path(__file__).with_name("report.css")
_SHOWN = ("text/html", "text/markdown", "image/")


class Page(NamedTuple):
    body: BeautifulSoup
    style: str  # of the report's parts, which carry it so that they look the same in JupyterLab


def assemble(cells: list[dict[str, Any]], folder: Path) -> Page:
    """The cells' outputs and prose, without their code."""
    body = BeautifulSoup("".join(_cell_html(cell, folder) for cell in cells), "html.parser")
    style = "".join(dict.fromkeys(tag.string or "" for tag in body.select("style[data-report]")))
    for extra in body.select("style, script"):
        extra.decompose()
    for wrapper in body.select("div:not(.scroll, .panels)"):
        wrapper.unwrap()
    _number(body)
    return Page(body, style)


def page_html(page: Page) -> str:
    title = html.escape(page.body.h1.get_text() if page.body.h1 else "segbench report")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{title}</title><style>{page.style}{_STYLE.read_text()}</style></head>"
        f'<body><main class="segbench">{page.body}</main></body></html>\n'
    )


def _cell_html(cell: dict[str, Any], folder: Path) -> str:
    outputs = list(filter(_is_shown, cell.get("outputs", ())))
    if cell["cell_type"] == "code" and all(PARTS_TYPE in output.get("data", ()) for output in outputs):
        return "".join("".join(output["data"]["text/html"]) for output in outputs)
    # A reader's own cell. The exporter takes seconds to load, and the report's parts are HTML already.
    import nbformat
    from nbconvert import HTMLExporter

    cell = cell | {"outputs": outputs} if cell["cell_type"] == "code" else cell
    notebook = nbformat.v4.to_notebook_json({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5})
    # The other templates load scripts from the web.
    exporter = HTMLExporter(template_name="basic", embed_images=True, exclude_input=True, exclude_output_prompt=True)
    exporter.exclude_input_prompt = exporter.exclude_anchor_links = True
    return str(exporter.from_notebook_node(notebook, {"metadata": {"path": str(folder)}})[0])


def _is_shown(output: dict[str, Any]) -> bool:
    """A warning would show a path, and a last line's `<Axes: ...>` is no part of a report."""
    if output["output_type"] == "stream":
        return bool(output["name"] == "stdout")
    data = output.get("data", {})
    return any(kind.startswith(_SHOWN) for kind in data) or not "".join(data.get("text/plain", "<")).startswith(
        ("<", "[<", "Text(")
    )


def _number(body: BeautifulSoup) -> None:
    """Numbers are given here, not in the notebook, where rerunning a cell would count it twice."""
    counts: Counter[str] = Counter()
    uses: Counter[str] = Counter()
    for figure in body.select("figure[id]"):
        kind, name = "Table" if figure.table else "Figure", str(figure["id"])
        uses[name] += 1
        figure["id"] = name if uses[name] == 1 else f"{name}-{uses[name]}"
        if figure.figcaption and not figure.find_parent(class_="folded-in-print"):  # the PDF would skip a number
            counts[kind] += 1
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
