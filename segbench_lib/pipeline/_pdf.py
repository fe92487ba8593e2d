"""The report's HTML as a PDF, through Typst: no LaTeX, no browser, no system fonts."""

import base64
import re
import tempfile
from pathlib import Path

from bs4 import BeautifulSoup, Comment, PageElement, Tag

_TEMPLATE = Path(__file__).with_name("report.typ")
_INLINE = {"b": "strong", "strong": "strong", "i": "emph", "em": "emph", "sup": "super", "sub": "sub"}
_SUFFIXES = {"image/svg+xml": "svg", "image/png": "png", "image/jpeg": "jpg"}


def to_pdf(body: BeautifulSoup) -> bytes:
    import matplotlib
    import typst

    with tempfile.TemporaryDirectory() as name:
        source = Path(name) / "report.typ"
        title = _string(body.h1.get_text() if body.h1 else "segbench report")
        text = f"#set document(title: {title})\n{_TEMPLATE.read_text()}\n{_Converter(Path(name)).children(body)}"
        source.write_text(text, encoding="utf-8")
        fonts = [str(Path(matplotlib.get_data_path()) / "fonts" / "ttf")]  # the figures' typeface
        return typst.compile(str(source), font_paths=fonts, ignore_system_fonts=True)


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
            return f"#captioned-figure([{caption}])[{''.join(map(self._image, node.find_all('img')))}]\n\n"
        if node.name == "pre":
            return f"#raw({_string(node.get_text())}, block: true)\n\n"
        if node.name in ("ul", "ol"):
            items = "".join(f"[{self.children(item)}], " for item in node.find_all("li", recursive=False))
            kind = next(
                (name for name in ("verdict", "caution") if name in classes), "list" if node.name == "ul" else "enum"
            )
            return f"#{kind}({items})\n\n"
        inner = self.children(node)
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
        head, *body = ([*row.find_all(["th", "td"])] for row in node.find_all("tr"))

        def cell(tag: Tag) -> str:
            classes, inner = tag.get_attribute_list("class"), self.children(tag)
            inner = f"#tainted[{inner}]" if "tainted" in classes else inner
            inner = f"#box[{inner}]" if "n" in classes and tag.name == "td" else inner
            span = int(str(tag.get("colspan", "1")))
            return f"table.cell(colspan: {span}, align: {'right' if 'n' in classes else 'left'})[{inner}], "

        # A column gets at least its longest word, so none is cut off; what is left goes to those with long text.
        least, wanted = [], []
        for at, title in enumerate(head):
            cells = [row[at] for row in body if at < len(row)]
            whole = [tag.get_text() for tag in cells if "n" in tag.get_attribute_list("class")]
            words = [word for tag in (title, *cells) for word in tag.get_text().split()]
            span = int(str(title.get("colspan", "1")))
            least += [min(32, max(map(len, [*whole, *words]), default=0)) + 2] * span
            wanted += [max(least[-1], min(60, max((len(tag.get_text()) for tag in cells), default=0)) + 2)] * span
        lists = ("".join(f"{width}, " for width in least), "".join(f"{width}, " for width in wanted))
        rows = ("".join(map(cell, head)), "".join(cell(tag) for row in body for tag in row))
        return f"#fitted-table({', '.join(f'({items})' for items in (*lists, *rows))});"
