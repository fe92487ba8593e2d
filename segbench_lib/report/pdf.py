"""The report's HTML as a PDF, through Typst. report.typ holds the layout.

The libraries that read HTML need a browser, LaTeX or system libraries, which a cluster's node may lack. So the few
tags that a report has are converted here.
"""

import base64
import itertools
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import typst
from bs4 import BeautifulSoup, Comment, PageElement, Tag

from segbench_lib.report.fonts import fonts_for
from segbench_lib.report.html import title_of

INLINE_TAGS = {"b": "strong", "strong": "strong", "i": "emph", "em": "emph", "sup": "super", "sub": "sub"}
IMAGE_SUFFIXES = {"image/svg+xml": "svg", "image/png": "png", "image/jpeg": "jpg"}


def to_pdf(body: BeautifulSoup) -> tuple[bytes, list[str]]:
    """Return the PDF, and a warning for each font that it lacks. The PDF shows those too."""
    fonts, warnings = fonts_for(body.get_text())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for at, font in enumerate(fonts):
            (folder / f"font{at}{font.suffix}").symlink_to(font)
        parts = [f"#set document(title: {_string(title_of(body))})", Path(__file__).with_name("report.typ").read_text()]
        caution = f"#caution({_arguments(map(_string, warnings))})\n" if warnings else ""
        text = _TypstWriter(folder).children(body).lstrip()
        # The first page is fitted to its sheet, so the warning goes inside it.
        parts.append(
            f"#first-page[{caution}{text.removeprefix('#first-page[')}"
            if text.startswith("#first-page[")
            else caution + text
        )
        source = folder / "report.typ"
        source.write_text("\n".join(parts), "utf-8")
        return typst.compile(str(source), font_paths=[name], ignore_system_fonts=True), warnings


def _string(text: str) -> str:
    """Return a Typst string literal. All text goes in as these, so nothing in it is ever markup."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _arguments(items: Iterable[object]) -> str:
    """Join the items of a call or an array. An array of one needs the last comma."""
    return "".join(f"{item}, " for item in items)


class _TypstWriter:
    """Turns HTML into Typst's markup, and saves its pictures in a folder."""

    def __init__(self, folder: Path):
        self._folder = folder
        self._pictures = 0

    def children(self, node: Tag | None) -> str:
        """Convert all that a tag holds."""
        return "".join(map(self._convert, node.children)) if node else ""

    def _convert(self, node: PageElement) -> str:
        """Convert a text, or a tag with its children."""
        if not isinstance(node, Tag):
            text = "" if isinstance(node, Comment) else re.sub(r"[ \t\n\r]+", " ", str(node))
            # An unbroken name of any length must be able to wrap, or it would push columns off the page.
            text = re.sub(r"(\S{28})(?=\S{4})", "\\1\u200b", text)
            return f"#{_string(text)};" if text.strip() else text
        classes = node.get_attribute_list("class")
        if "screen-only" in classes or node.has_attr("hidden"):
            return ""
        match node.name:
            # Paper cannot unfold. It prints the contents or, if they can be spared, where they are.
            case "details" if "folded-in-print" in classes:
                return f"#caption[{self.children(node.summary)}: see the HTML version.]\n\n"
            case "summary":
                return ""
            case "nav":
                return "#contents()\n\n"
            case "br":
                return "#linebreak()"
            case "code":
                return f"#raw({_string(node.get_text())});"
            case "img":
                return self._image(node)
            case "table":
                return self._table(node)
            case "figure" if node.table:
                caption = self.children(node.figcaption)
                return f"#captioned-table([{caption}], rows: {len(node.find_all('tr'))})[{self._table(node.table)}]\n\n"
            case "figure":
                panels = _arguments(f"[{self._image(image)}]" for image in node.find_all("img"))
                return f"#captioned-figure([{self.children(node.figcaption)}], {panels})\n\n"
            case "pre":
                return f"#raw({_string(node.get_text())}, block: true)\n\n"
            case "ul" | "ol":
                items = _arguments(f"[{self.children(item)}]" for item in node.find_all("li", recursive=False))
                boxes = [name for name in ("verdict", "caution") if name in classes]
                plain = "list" if node.name == "ul" else "enum"
                return f"#{boxes[0] if boxes else plain}({items})\n\n"
        inner = self.children(node)
        match node.name:
            case "small" if node.parent and node.parent.name == "td":
                return f"#linebreak()#text(size: 0.85em)[{inner}];"
            case "section" if node.get("id") == "first-page":
                return f"#first-page[{inner}]\n\n"
            case "h1":
                return f"#report-title[{inner}]\n\n"
            case "h2" | "h3" | "h4" | "h5" | "h6":
                return f"#heading(level: {int(node.name[1]) - 1})[{inner}]\n\n"
            case "p":
                return f"#byline[{inner}]\n\n" if "byline" in classes else f"{inner}\n\n"
        return f"#{INLINE_TAGS[node.name]}[{inner}];" if node.name in INLINE_TAGS else inner

    def _image(self, node: Tag) -> str:
        """Save an embedded picture, and refer to it. Any other shows as its description."""
        embedded = re.fullmatch(r"data:([^;]+);base64,(.*)", str(node.get("src")), re.DOTALL)
        if not embedded or embedded[1] not in IMAGE_SUFFIXES:
            return f"#{_string(str(node.get('alt', '')))};"
        self._pictures += 1
        name = f"{self._pictures}.{IMAGE_SUFFIXES[embedded[1]]}"
        (self._folder / name).write_bytes(base64.b64decode(embedded[2]))
        return f'#image("{name}", width: 100%);'

    def _table(self, node: Tag) -> str:
        """Convert a table, with the widths in characters that its columns need and would like."""
        rows = [row.select("th:not([hidden]), td:not([hidden])") for row in node.find_all("tr")]
        if not rows:
            return ""
        head_rows = len(node.thead.find_all("tr")) if node.thead else 1
        placed = list(_place(rows))
        is_grid = len(set(map(len, rows))) == 1 and all(cell.rows == cell.columns == 1 for cell in placed)
        head: list[str] = []
        body: list[str] = []
        numeric = set()
        needed: dict[int, int] = defaultdict(int)
        wanted: dict[int, int] = defaultdict(int)
        for cell in placed:
            classes = cell.tag.get_attribute_list("class")
            text = cell.tag.get_text(" ")
            is_head = cell.y < head_rows
            is_number = "n" in classes and cell.tag.name == "td"
            if "n" in classes:
                numeric.add(cell.x)

            content = self.children(cell.tag)
            if cell.x == 1 and cell.tag.css.match(".decisions tr:not(.open) td"):
                content = f"#strong[{content}]"
            if "flagged" in classes:
                content = f"#flagged[{content}]"
            if is_number and " " in text:
                content = f"#box[{content}]"
            # Typst needs less memory for a bare string than for a cell, and a report has thousands.
            bare = re.fullmatch(r'#("[^"]*");', content)
            content = bare[1] if bare else f"[{content}]"
            if not is_grid:
                spans = f"rowspan: {cell.rows}, colspan: {cell.columns}"
                content = f"table.cell(x: {cell.x}, y: {cell.y}, {spans}, {content})"
            (head if is_head else body).append(content)

            # A column gets at least its longest word, so none is cut off; what is left goes to those with long text.
            longest = max(map(len, cell.tag.stripped_strings if is_number else text.split()), default=0)
            whole = 0 if is_number or is_head else min(60, len(text) // cell.columns) + 2
            for x in range(cell.x, cell.x + cell.columns):
                needed[x] = max(needed[x], min(32, longest // cell.columns) + 2)
                wanted[x] = max(wanted[x], needed[x], whole)
        columns = sorted(needed)
        sides = ["right" if x in numeric else "left" for x in columns]
        size = "most: 8.6pt" if node.find_parent(id="first-page") else ""
        arrays = [map(needed.get, columns), map(wanted.get, columns), sides, head, body]
        return f"#fitted-table({_arguments(f'({_arguments(items)})' for items in arrays)}{size});"


class _PlacedCell(NamedTuple):
    """A table's cell, with its column and row, and how many of each it spans."""

    tag: Tag
    x: int
    y: int
    columns: int
    rows: int


def _place(rows: Sequence[Sequence[Tag]]) -> Iterator[_PlacedCell]:
    """Put each cell into the first column of its row that no earlier cell spans."""
    taken: set[tuple[int, int]] = set()
    for y, tags in enumerate(rows):
        for tag in tags:
            x = next(at for at in itertools.count() if (at, y) not in taken)
            across, down = (max(1, int(str(tag.get(key, "1")))) for key in ("colspan", "rowspan"))
            down = min(down, len(rows) - y)
            taken.update(itertools.product(range(x, x + across), range(y, y + down)))
            yield _PlacedCell(tag, x, y, across, down)
