"""The report's building blocks. Every text passes through `escape` here, and nowhere else is markup made."""

import base64
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from segbench_lib._units import number

NOT_MEASURED = "–"
MARK = "†"


@dataclass(frozen=True)
class Html:
    markup: str = ""

    def _repr_html_(self) -> str:
        return f'<div class="mathjax_ignore tex2jax_ignore">{self.markup}</div>'  # a $ in a name is no formula

    def __repr__(self) -> str:
        return "<part of the report>"


@dataclass(frozen=True)
class Cell:
    """A figure in a table: its full value, its text, and the checks that taint it."""

    value: float | None
    text: str
    flags: tuple[str, ...] = ()


Entry = Cell | str | int | float | None


def cell(value: float | None, flags: Iterable[str] = (), decimals: int | None = None) -> Cell:
    if value is None:
        return Cell(None, NOT_MEASURED)
    text = f"{value:,}" if isinstance(value, int) else number(value) if decimals is None else f"{value:,.{decimals}f}"
    return Cell(value, text, tuple(flags))


def percent(share: float | None, flags: Iterable[str] = ()) -> Cell:
    return cell(None if share is None else 100 * float(share), flags, decimals=1)


def join(*parts: Html | Iterable[Html] | None) -> Html:
    flat = (block for part in parts if part for block in ([part] if isinstance(part, Html) else part))
    return Html("\n".join(block.markup for block in flat if block))


def title(text: str, byline: str) -> Html:
    return Html(f'<h1>{_text(text)}</h1><p class="byline">{_text(byline)}</p>')


def heading(text: str, level: int = 2) -> Html:
    return Html(f"<h{level}>{_text(text)}</h{level}>")


def paragraph(*sentences: str | None) -> Html:
    text = " ".join(filter(None, sentences))
    return Html(f"<p>{_text(text)}</p>" if text else "")


def bullets(items: Iterable[str | tuple[str, str]], style: str = "plain") -> Html:
    """A list. An item that is a pair has its first part in bold."""
    lines = [_text(item) if isinstance(item, str) else f"<b>{_text(item[0])}</b> {_text(item[1])}" for item in items]
    return Html(f'<ul class="{style}">{"".join(f"<li>{line}</li>" for line in lines)}</ul>' if lines else "")


def table(
    name: str, caption: str, columns: Sequence[str], rows: Iterable[Sequence[Entry]], style: str = "plain"
) -> Html:
    cells = [[entry if isinstance(entry, Cell | str) else cell(entry) for entry in row] for row in rows]
    if not cells:
        return Html()
    numeric = [any(isinstance(row[at], Cell) for row in cells) for at in range(len(columns))]
    if flags := sorted({flag for row in cells for entry in row if isinstance(entry, Cell) for flag in entry.flags}):
        caption += f" {MARK} Not to be relied on: {'; '.join(flags)}."
    head = "".join(
        f'<th scope="col"{" class=n" * is_number}>{_text(column)}</th>'
        for column, is_number in zip(columns, numeric, strict=True)
    )
    body = "".join(f"<tr>{''.join(map(_td, row, numeric))}</tr>" for row in cells)
    return Html(
        f'<figure id="{name}" class="{style}"><figcaption>{_text(caption)}</figcaption>'
        f'<div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div></figure>'
    )


def picture(name: str, caption: str, svg: bytes) -> Html:
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
    return Html(
        f'<figure id="{name}"><img src="{source}" alt="{_text(caption.split(". ")[0])}">'
        f"<figcaption>{_text(caption)}</figcaption></figure>"
    )


def printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f\ud800-\udfff\ufffe\uffff]", " ", text)


def listing(items: Iterable[object]) -> str:
    """a, b and c"""
    *most, last = [str(item) for item in items] or [""]
    return f"{', '.join(most)} and {last}" if most else last


def _text(text: str) -> str:
    return escape(printable(text))


def _td(entry: Cell | str, numeric: bool) -> str:
    if isinstance(entry, str):
        return f"<td{' style=text-align:right' * numeric}>{_text(entry)}</td>"
    value = "" if entry.value is None and entry.text == NOT_MEASURED else entry.value
    attributes = "" if value is None else f' data-value="{value}"'
    if entry.flags:
        flags = _text(", ".join(entry.flags))
        return f'<td class="n tainted"{attributes} data-flags="{flags}" title="{flags}">{_text(entry.text)}{MARK}</td>'
    return f'<td class="n"{attributes}>{_text(entry.text)}</td>'
