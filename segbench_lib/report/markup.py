"""Filling the templates, which gives the parts of the report. The templates escape all text.

A `.html` template lays out a section. A `.txt` template holds macros that give plain sentences, which the page, the
CSV files and the terminal share.
"""

import base64
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import yaml
from markupsafe import Markup

from segbench_lib.errors import InputError, some
from segbench_lib.records.notebooks import PARTS_TYPE
from segbench_lib.units import duration, listing, number, plural

HERE = Path(__file__).parent
MARK = "†"  # beside a figure that a check has flagged


@dataclass(frozen=True, repr=False)
class Html:
    """What a cell shows. `files` and `terminal` travel beside the markup, so nothing is read back out of it."""

    markup: str = ""
    name: str = ""
    files: list[tuple[str, str]] = field(default_factory=list)  # a path under report/<profile>/, and its text
    terminal: list[tuple[str, str]] = field(default_factory=list)  # a stage, and what its command prints

    def _repr_html_(self) -> str:
        style = (HERE / "parts.css").read_text()
        # A $ in a name is no formula.
        return (
            f'<style data-report>{style}</style><div class="segbench mathjax_ignore tex2jax_ignore">{self.markup}</div>'
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {PARTS_TYPE: {"files": self.files, "terminal": self.terminal}}

    def __repr__(self) -> str:
        return "<part of the report>"


def read_yaml(name: str) -> Any:
    """Read one of this package's data files, with the fast parser where it is installed."""
    return yaml.load((HERE / name).read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def fill(template: str, **values: Any) -> str:
    """Fill a template."""
    return _TEMPLATES.get_template(template).render(values)


def words(template: str, macro: str, *arguments: Any) -> str:
    """Return the plain text of a macro in a `.txt` template."""
    return tidy(getattr(_TEMPLATES.get_template(template).module, macro)(*arguments))


def lines(template: str, macro: str, *arguments: Any) -> list[tuple[str, ...]]:
    """Return the items of a list or the rows of a table, from a macro in a `.txt` template.

    The macro's first argument is a function, which it calls for each: `{% call line(lead) %}text{% endcall %}`.
    """
    found = []

    def line(*leads: str, caller: Callable[[], str]) -> str:
        found.append(tuple(map(tidy, (*leads, caller()))))
        return ""

    words(template, macro, line, *arguments)
    return found


def svg_figure(svgs: list[str], name: str, caption: str) -> Html:
    """Make SVG panels one figure of the report. Its file holds them in two columns."""
    check_name(name)
    if not svgs:
        return Html(name=name)
    sizes_pt = [re.findall(r'(?:width|height)="([\d.]+)pt"', svg)[:2] for svg in svgs]
    width_px = 4 / 3 * max(float(width) for width, _ in sizes_pt)
    placed = ""
    top_px = 0.0
    for start in range(0, len(svgs), 2):
        for column, svg in enumerate(svgs[start : start + 2]):
            placed += f'<g transform="translate({column * width_px:g} {top_px:g})">{svg}</g>'
        top_px += 4 / 3 * max(float(height) for _, height in sizes_pt[start : start + 2])
    size = f'width="{min(2, len(svgs)) * width_px:g}" height="{top_px:g}"'
    file = (f"figures/{name}.svg", f'<svg xmlns="http://www.w3.org/2000/svg" {size}>{placed}</svg>\n')
    return Html(fill("figure.html", name=name, caption=caption, svgs=svgs), name, [file])


def check_name(name: str) -> None:
    """Refuse a name for a table or figure that would not do for a file."""
    if not re.fullmatch(r"\w[\w-]{0,79}", name):
        raise InputError(f"'{name}' cannot name a table or figure, since it becomes a file. Use letters, digits and -.")


def tidy(text: Any) -> str:
    """Undo a template's line breaks, which may come before a full stop too."""
    return re.sub(r" (?=[.,;:](?: |$))", "", " ".join(str(text).split()))


def printable(value: Any) -> Any:
    """Replace the characters of a plain text that XML, Typst or a terminal cannot take."""
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]", " ", value) if is_plain else value


def short(text: str, most: int) -> str:
    """Cut the middle out of a text that is too long for a figure."""
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[-(most // 2 - 1) :]}"


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


PHRASES = read_yaml("phrases.yaml")
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(HERE / "templates"),
    autoescape=jinja2.select_autoescape(["html", "svg"]),
    undefined=jinja2.StrictUndefined,
    finalize=printable,
    optimized=False,  # each is compiled to be run about once
    extensions=["jinja2.ext.do"],
)
_TEMPLATES.filters.update(number=number, duration=duration, plural=plural, some=some, fmt=format)
_TEMPLATES.filters.update(listing=listing, data_uri=data_uri, short=short)
_TEMPLATES.tests.update(missing=is_missing)
_TEMPLATES.globals.update(PHRASES, words=words, lines=lines, MARK=MARK)
