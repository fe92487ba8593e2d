"""Parts of the report: templates filled in, and tables with their CSV. All text is escaped by the templates."""

import base64
import csv
import io
import math
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from textwrap import wrap
from typing import Any, NamedTuple

import jinja2
import yaml
from markupsafe import Markup

from segbench_lib.errors import InputError, some
from segbench_lib.records import PARTS_TYPE
from segbench_lib.units import duration, number, plural

TEMPLATES = Path(__file__).with_name("templates")
# Each column's title, or its title and format.
TITLES: dict[str, Any] = yaml.safe_load((TEMPLATES / "titles.yaml").read_bytes())
NOT_MEASURED = "–"
MARK = "†"


@dataclass(frozen=True, repr=False)
class Html:
    """What a cell shows. `files` and `terminal` travel beside the markup, so nothing is read back out of it."""

    markup: str = ""
    name: str = ""
    files: list[tuple[str, str]] = field(default_factory=list)  # a path under report/<profile>/, and its text
    terminal: list[tuple[str, str]] = field(default_factory=list)  # a stage, and what its command prints

    def _repr_html_(self) -> str:
        style = (TEMPLATES / "parts.css").read_text()
        # A $ in a name is no formula.
        return (
            f'<style data-report>{style}</style><div class="segbench mathjax_ignore tex2jax_ignore">{self.markup}</div>'
        )

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {PARTS_TYPE: {"files": self.files, "terminal": self.terminal}}

    def __repr__(self) -> str:
        return "<part of the report>"


class Cell(NamedTuple):
    text: str
    value: Any = None  # in full, for the CSV
    is_number: bool = False
    flags: Sequence[str] = ()
    runs: str = ""  # where some missed the target, or it rests on fewer than its row's


def printable(value: Any) -> Any:
    is_plain = isinstance(value, str) and not isinstance(value, Markup)
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]", " ", value) if is_plain else value


def listing(items: Iterable[object], last_word: str = "and") -> str:
    """a, b and c; with semicolons where the items hold commas."""
    *most, last = [str(item) for item in items] or [""]
    comma = "; " if any("," in item for item in most) else ", "
    return f"{comma.join(most)} {last_word} {last}" if most else last


def data_uri(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def render(template: str, own: Iterable[Html] = (), **values: Any) -> Html:
    """Fill a template. A part of `own` stands in for those of its name, and any others follow at the end."""
    whole, waiting = Html(), {part.name: part for part in own if part}
    given = set(waiting)

    def put(part: Html) -> Markup:
        whole.files.extend(part.files)
        whole.terminal.extend(part.terminal)
        return Markup(part.markup)

    def unless_given(make: Callable[..., Html]) -> Callable[..., Markup]:
        def place(name: str, *arguments: Any, **named: Any) -> Markup:
            if name not in given:
                return put(make(name, *arguments, **named))
            return put(waiting.pop(name, Html()))

        return place

    def draw(name: str, caption: str, plot: Callable[..., Any], *arguments: Any) -> Html:
        from segbench_lib.analysis._canvas import figure, styled

        with styled():
            return figure(plot(*arguments), name, caption)

    def answers(stage: str, lines: Sequence[tuple[str, str]]) -> Sequence[tuple[str, str]]:
        whole.terminal.extend((stage, "\n".join(wrap(" ".join(line), 110, subsequent_indent="  "))) for line in lines)
        return lines

    tools = {
        "table": unless_given(lambda name, caption, *more, **named: table(more[0], name, caption, *more[1:], **named)),
        "figure": unless_given(draw),
        "put": put,
        "answers": answers,
    }
    markup = _HTML.get_template(template).render(tools | values)
    markup += "".join(map(put, waiting.values()))
    return Html(markup, files=whole.files, terminal=whole.terminal)


def words(template: str, macro: str, *arguments: Any) -> str:
    """Plain text from a macro of a `.txt` template."""
    return _tidy(getattr(_TEXT.get_template(template).module, macro)(*arguments))


def lines(template: str, macro: str, *arguments: Any) -> list[tuple[str, ...]]:
    """Plain texts from a macro whose first argument is called for each: `{% call line(lead) %}text{% endcall %}`."""
    found = []

    def line(*leads: str, caller: Callable[[], str]) -> str:
        found.append(tuple(map(_tidy, (*leads, caller()))))
        return ""

    words(template, macro, line, *arguments)
    return found


def table(rows: Any, name: str, caption: str = "", columns: Sequence[Any] | None = None) -> Html:
    """A DataFrame as a table of the report, which is also saved as `tables/<name>.csv`.

    Each of `columns` is a column's name, or a name with its title and, if wanted, its format.
    """
    check_name(name)
    rows = rows.to_dict("records") if hasattr(rows, "to_dict") else list(rows)
    if not rows:
        return Html(name=name)
    if not isinstance(rows[0], Mapping):  # texts, under `columns` as their titles
        rows, columns = [dict(enumerate(row)) for row in rows], list(enumerate(columns or ()))
    pooled = [key for key in rows[0] if f"{key}_runs" in rows[0]]
    specs = [_spec(column) for column in columns or (["entrant", *pooled, "runs"] if pooled else rows[0])]
    titles, cells = (
        [title for _, title, _ in specs],
        [[_cell(row, key, form) for key, _, form in specs] for row in rows],
    )
    text = _csv(titles, cells)
    markup = _HTML.get_template("table.html").render(
        name=name,
        caption=caption,
        titles=titles,
        cells=cells,
        numeric=[any(cell.is_number for cell in column) for column in zip(*cells, strict=True)],
        flags=sorted({flag for row in cells for cell in row for flag in cell.flags}),
        download=data_uri(text.encode(), "text/csv"),
    )
    terminal = [("report", _aligned(titles, cells))] if name == "headline" else []
    return Html(markup, name, [(f"tables/{name}.csv", text)], terminal)


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,79}", name):
        raise InputError(f"'{name}' cannot name a table or figure, since it becomes a file. Use letters, digits and -.")


def title_of(column: str) -> str:
    return _spec(column)[1]


def shown(value: float, column: str) -> str:
    return _FORMAT.format_field(value, _spec(column)[2])


class _Formatter(string.Formatter):
    """Three significant figures by default. "%" is a share in per cent, without its sign."""

    def format_field(self, value: Any, format_spec: str) -> str:
        if is_missing(value):
            raise KeyError
        if isinstance(value, bool):
            return "yes" if value else "no"
        if format_spec == "%":
            return f"{100 * value:,.1f}"
        if format_spec or not isinstance(value, int | float):
            return listing(value) if isinstance(value, list | tuple) else format(value, format_spec)
        return f"{value:,}" if isinstance(value, int) else number(value)


def _spec(column: Any) -> tuple[Any, str, str]:
    key, *given = column if isinstance(column, list | tuple) else [column]
    known = TITLES.get(key, "95% interval" if str(key).endswith("_interval") else str(key))
    title, form = [*known] if isinstance(known, list) else [known, ""]
    return key, given[0] if given else title, given[1] if len(given) > 1 else form


def _cell(row: Mapping[Any, Any], key: Any, form: str) -> Cell:
    """`form` is a number's format, or a text with the row's columns in braces."""
    base, value = str(key).removesuffix("_interval"), row.get(key)
    if base != str(key):
        form = form or f"{{{base}_low}} to {{{base}_high}}"
    flags = row.get(f"{base}_flags") or ()
    runs, aside, misses = (row.get(f"{key}_{count}", 0) for count in ("runs", "set_aside", "missed"))
    missed, out_of = f"{misses} of {runs} missed" if misses else "", runs and max(runs + aside, row.get("runs", 0))
    fewer = missed or (f"{runs} of {out_of} runs" if 0 < runs < out_of else "")
    if isinstance(value, float) and math.isinf(value):
        return Cell("not finite" if base.endswith("error") else missed or "missed", None, True, flags)
    is_number = base != str(key) or (isinstance(value, int | float) and not isinstance(value, bool))
    try:
        text = _FORMAT.vformat(form, (), row) if "{" in form else _FORMAT.format_field(value, form)
    except KeyError:
        return Cell(NOT_MEASURED, "", is_number)
    full = (100 * value if form == "%" else value) if is_number else None  # type: ignore[operator]
    return Cell(printable(text), full, is_number, flags, fewer)


def _csv(titles: list[str], cells: list[list[Cell]]) -> str:
    """Numbers in full, and a last column that names any figure that is tainted or rests on fewer runs."""

    def disarmed(text: str) -> str:  # a spreadsheet would run it
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    def remarks(row: list[Cell]) -> str:
        found = [(title, [*cell.flags, cell.runs]) for title, cell in zip(titles, row, strict=True)]
        return disarmed("; ".join(f"{title}: {', '.join(filter(None, said))}" for title, said in found if any(said)))

    rows = [[disarmed(printable(title)) for title in titles]]
    rows += [[disarmed(cell.text) if cell.value is None else cell.value for cell in row] for row in cells]
    if any(last := [remarks(row) for row in cells]):
        rows = [[*row, remark] for row, remark in zip(rows, ["Flags", *last], strict=True)]
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return "\ufeff" + text.getvalue()


def _aligned(titles: list[str], cells: list[list[Cell]]) -> str:
    rows = [list(line) for line in zip_longest(*(wrap(title, 12) for title in titles), fillvalue="")]
    rows += [
        [cell.text + (MARK if cell.flags else "") + (f" ({cell.runs})" if cell.runs else "") for cell in row]
        for row in cells
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""])


def _tidy(text: Any) -> str:
    """Templates break lines wherever they like, before a full stop too."""
    return re.sub(r" (?=[.,;:](?: |$))", "", " ".join(str(text).split()))


def _environment(autoescape: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=autoescape,
        undefined=jinja2.StrictUndefined,
        finalize=printable,
        optimized=False,  # each is compiled to be run about once
        extensions=["jinja2.ext.do"],
    )
    environment.filters.update(number=number, duration=duration, plural=plural, listing=listing, some=some, fmt=format)
    environment.filters.update(data_uri=data_uri, merged=lambda row, more: {**row, **more})
    environment.tests.update(missing=is_missing)
    environment.globals.update(words=words, lines=lines, MARK=MARK, zip=zip)
    return environment


_FORMAT, _HTML, _TEXT = _Formatter(), _environment(autoescape=True), _environment(autoescape=False)
