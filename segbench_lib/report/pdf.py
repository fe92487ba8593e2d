"""The report's HTML as a PDF, through Typst: no LaTeX and no browser."""

import base64
import itertools
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bs4 import BeautifulSoup, Comment, PageElement, Tag

from segbench_lib.report.fonts import fonts_for

_TEMPLATE = Path(__file__).with_name("report.typ")
_INLINE = {"b": "strong", "strong": "strong", "i": "emph", "em": "emph", "sup": "super", "sub": "sub"}
_SUFFIXES = {"image/svg+xml": "svg", "image/png": "png", "image/jpeg": "jpg"}


def to_pdf(body: BeautifulSoup) -> tuple[bytes, list[str]]:
    """The PDF, and a warning for each font that it lacks. It prints them too."""
    import typst

    with tempfile.TemporaryDirectory() as name:
        source = Path(name) / "report.typ"
        title = _string(body.h1.get_text() if body.h1 else "segbench report")
        content = _Converter(Path(name)).children(body)
        fonts, lacking = fonts_for(body.get_text())
        for at, font in enumerate(fonts):
            (Path(name) / f"font{at}{font.suffix}").symlink_to(font)
        warnings = f"#caution({''.join(f'[#{_string(text)}], ' for text in lacking)})\n\n" if lacking else ""
        source.write_text(f"#set document(title: {title})\n{_TEMPLATE.read_text()}\n{warnings}{content}", "utf-8")
        return typst.compile(str(source), font_paths=[name], ignore_system_fonts=True), lacking


def _string(text: str) -> str:
    """All text goes in as string literals, so nothing in it is ever markup."""
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


class _Converter:
    def __init__(self, folder: Path):
        self._folder, self._pictures = folder, 0

    def children(self, node: Tag) -> str:
        return "".join(map(self._convert, node.children))

    def _convert(self, node: PageElement) -> str:
        if not isinstance(node, Tag):
            text = "" if isinstance(node, Comment) else re.sub(r"[ \t\n\r]+", " ", str(node))
            # An unbroken name of any length must be able to wrap, or it would push columns off the page.
            text = re.sub(r"(\S{28})(?=\S{4})", "\\1\u200b", text)
            return f"#{_string(text)};" if text.strip() else text
        classes = node.get_attribute_list("class")
        if "screen-only" in classes:
            return ""
        if node.name == "details":  # paper cannot unfold: it prints the contents or, if they can be spared, the title
            if "folded-in-print" in classes and node.summary:
                return f"#caption[{self.children(node.summary)}]\n\n"
            return "".join(self._convert(child) for child in node.children if child is not node.summary)
        if node.name == "nav":
            return "#contents()\n\n"
        if node.name == "img":
            return self._image(node)
        if node.name == "table":
            return self._table(node)
        if node.name == "figure":
            caption = self.children(node.figcaption) if node.figcaption else ""
            if node.table:
                return f"#captioned-table([{caption}], rows: {len(node.find_all('tr'))})[{self._table(node.table)}]\n\n"
            panels = "".join(f"[{self._image(image)}], " for image in node.find_all("img"))
            return f"#captioned-figure([{caption}], {panels})\n\n"
        if node.name == "pre":
            return f"#raw({_string(node.get_text())}, block: true)\n\n"
        if node.name in ("ul", "ol"):
            items = "".join(f"[{self.children(item)}], " for item in node.find_all("li", recursive=False))
            kind = next(
                (name for name in ("verdict", "caution") if name in classes), "list" if node.name == "ul" else "enum"
            )
            return f"#{kind}({items})\n\n"
        inner = self.children(node)
        if node.name == "small" and node.parent and node.parent.name == "td":
            return f"#linebreak()#text(size: 0.85em)[{inner}];"
        if node.name == "h1":
            return f"#report-title[{inner}]\n\n"
        if re.fullmatch(r"h[2-6]", node.name):
            return f"#heading(level: {int(node.name[1]) - 1})[{inner}]\n\n"
        if node.name == "p":
            return f"#byline[{inner}]\n\n" if "byline" in classes else f"{inner}\n\n"
        return f"#{_INLINE[node.name]}[{inner}];" if node.name in _INLINE else inner

    def _image(self, node: Tag) -> str:
        match = re.fullmatch(r"data:([^;]+);base64,(.*)", str(node.get("src")), re.DOTALL)
        if not match or match[1] not in _SUFFIXES:
            return f"#{_string(str(node.get('alt', '')))};"
        self._pictures += 1
        name = f"{self._pictures}.{_SUFFIXES[match[1]]}"
        (self._folder / name).write_bytes(base64.b64decode(match[2]))
        return f'#image("{name}", width: 100%);'

    def _table(self, node: Tag) -> str:
        if not (rows := [row.find_all(["th", "td"]) for row in node.find_all("tr")]):
            return ""
        head_rows = len(node.thead.find_all("tr")) if node.thead else 1
        texts = ["", ""]  # the header's cells, and the body's
        is_grid = len(set(map(len, rows))) == 1 and not node.find(rowspan=True) and not node.find(colspan=True)
        figures: set[int] = set()
        least: dict[int, int] = defaultdict(int)
        wanted: dict[int, int] = defaultdict(int)
        for row, column, rows_spanned, columns_spanned, tag in _placed(rows):
            classes, inner, text = tag.get_attribute_list("class"), self.children(tag), tag.get_text()
            is_figure = "n" in classes and tag.name == "td"
            inner = f"#tainted[{inner}]" if "tainted" in classes else inner
            inner = f"#box[{inner}]" if is_figure and " " in text else inner
            # Typst needs less memory for a bare string than for a cell, and a report has thousands.
            cell = plain[1] if (plain := re.fullmatch(r'#("[^"]*");', inner)) else f"[{inner}]"
            if not is_grid:
                cell = f"table.cell(x: {column}, y: {row}, rowspan: {rows_spanned}, colspan: {columns_spanned}, {cell})"
            texts[row >= head_rows] += f"{cell}, "
            if "n" in classes:
                figures.add(column)
            # A column gets at least its longest word, so none is cut off; what is left goes to those with long text.
            longest = max(map(len, tag.stripped_strings if is_figure else text.split()), default=0)
            for at in range(column, column + columns_spanned):
                least[at] = max(least[at], min(32, longest // columns_spanned) + 2)
                whole = 0 if is_figure or row < head_rows else min(60, len(text) // columns_spanned) + 2
                wanted[at] = max(wanted[at], least[at], whole)
        lists = ["".join(f"{widths[at]}, " for at in range(len(least))) for widths in (least, wanted)]
        lists.append("".join("right, " if at in figures else "left, " for at in range(len(least))))
        return f"#fitted-table({', '.join(f'({items})' for items in (*lists, *texts))});"


def _placed(rows: Sequence[Sequence[Tag]]) -> Iterator[tuple[int, int, int, int, Tag]]:
    """Each cell with its row, its column, and how many of each it spans."""
    taken: set[tuple[int, int]] = set()
    for row, tags in enumerate(rows):
        for tag in tags:
            column = next(at for at in itertools.count() if (row, at) not in taken)
            down, across = (max(1, int(str(tag.get(key, "1")))) for key in ("rowspan", "colspan"))
            down = min(down, len(rows) - row)
            taken.update(itertools.product(range(row, row + down), range(column, column + across)))
            yield row, column, down, across, tag
