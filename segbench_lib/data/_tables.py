"""Class tables (`class_dict.csv`, `label_colors.txt`, `class_names.txt`), however they were saved."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path, PurePath

from segbench_lib.data._names import words
from segbench_lib.data._palettes import TAG_SETS, TITLES, Key, Tag
from segbench_lib.data._pictures import SUFFIXES
from segbench_lib.errors import InputError, suggest
from segbench_lib.files import users_path
from segbench_lib.text import read_users_text

MAX_TABLE_BYTES = 2**20
_MOST_LINES = 20_000
_LONGEST_LINE = 2_000
_FILE_NAME = re.compile(
    r"_?(classes|labels|(class|label)(es|s)?[ _-]?(dict|names?|colou?rs?|map))(_seg)?\.(csv|tsv|txt)"
)
_HEADINGS = {
    "name": r"(class|label|category)?(name)?s?|classes",
    "id": r"(class|label|pixel)?(id|index|value)",
    "r": r"r|red",
    "g": r"g|green",
    "b": r"b|blue",
    "colour": r"rgb|colou?r(rgb)?|hex",
}
_NUMBER = re.compile(r"\+?(\d+)([.,]0+)?")
_EXPONENT = re.compile(r"\b\d(\.\d+)?[eE]\+0?\d\b")  # as numpy.savetxt writes numbers
_HEX = re.compile(r"#([0-9a-fA-F]{6})(?:[0-9a-fA-F]{2})?")
_NOTHING = re.compile(r"[\W_]*(back ?ground|bg|unlabell?ed|void|none)[\W_]*", re.IGNORECASE)
_TITLE = re.compile(r".*\b(classes|labels|names|categories|legend|list)\b\D*|.*:", re.IGNORECASE)
_REMARK = re.compile(r"(total|sum|source|note)s?\b.*|[\W_]*", re.IGNORECASE)
_COMMENT = re.compile(r'\s*"?(sep=|//|#(?![0-9a-fA-F]{6}([0-9a-fA-F]{2})?\b))')
_FOREIGN = re.compile(r"[^\x00-\x7f]{3}")  # no Western word has three such letters in a row
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]|"")*"(?![^,;\t\n])')  # a spreadsheet's may span lines
_UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f]")  # names are printed on terminals
Row = tuple[int, list[str]]  # a line's number, and its cells


@dataclass
class Table:
    title: str
    tags: list[Tag]
    is_guess: bool
    is_bare: bool = False  # a bare list of names, whose ids are their places
    skipped: list[Row] = field(default_factory=list)  # lines above or below it, which could be mistyped classes

    def check(self, listed: set[Key], pixels: Mapping[Key, int], ignore: list[str] | None) -> list[str]:
        """Refuse a line whose meaning the masks put in doubt. Returns notes."""
        unknown = [key for key in pixels if key not in listed and str(key) not in (ignore or ())]
        stray = 1e-4 * sum(pixels.values())  # a few pixels of odd colours are usual
        if self.skipped and any(isinstance(key, int) or pixels[key] > stray for key in unknown):
            raise _unreadable(self.title, self.skipped[0])
        if not self.is_bare or len(self.tags) < 2 or _NOTHING.fullmatch(first := self.tags[0].name):
            return []
        if len(self.tags) in unknown:
            return [f"The masks hold an id past the last name. If 0 is not '{first}', add a first line that names it."]
        if len(self.tags) - 1 in pixels or 255 in listed:
            return []
        if _TITLE.fullmatch(first) or _NOTHING.fullmatch(self.tags[1].name):
            raise InputError(
                f"{self.title} has {len(self.tags)} lines, but the masks hold {len(pixels)} ids and never the last. "
                f"If '{first}' is a title, remove it. If it is class 0, write each line as 'id,name'."
            )
        return [f"No mask holds '{self.tags[-1].name}'. If '{first}' is a title and not class 0, remove it."]


def given_table(root: Path, setting: str) -> Table | None:
    """The table that the setting `classes` names, if it names one."""
    if setting in ("auto", "data"):
        return None
    if setting in TAG_SETS:
        return Table(TITLES[setting], TAG_SETS[setting], False)
    for path in (users_path(setting), root / setting):
        if path.is_file():
            return read_table(path)
    known = ["auto", "data", *TAG_SETS]
    raise InputError(f"classes={setting} is no file and no known set. {suggest(setting, known)}")


def printable(name: object) -> str:
    return " ".join(_UNPRINTABLE.sub("", str(name)).encode(errors="replace").decode().split())


def peek(path: Path, most_bytes: int, at_end: bool = False) -> bytes:
    """One end of a text file, without the zeros of UTF-16, to tell what it is."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - most_bytes) if at_end else 0)
            return file.read(most_bytes).replace(b"\0", b"")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def find_tables(root: Path, files: list[PurePath]) -> list[PurePath]:
    """Class tables among a dataset's files, outermost first."""
    named = [file for file in files if _FILE_NAME.fullmatch(file.name.lower())]
    return sorted((file for file in named if not _lists_pictures(root / file)), key=lambda file: len(file.parts))


def read_table(path: Path, title: str = "", is_guess: bool = False) -> Table:
    text, encoding = read_users_text(path, MAX_TABLE_BYTES)
    rows, delimiter = _rows(path, text)
    header = next((at for at, (_, cells) in enumerate(rows[:10]) if _columns(cells)), None)
    if header is None:
        found = _by_shape([cells for _, cells in rows], delimiter)
    else:
        columns = _columns(rows[header][1])
        rows = [row for row in rows[header + 1 :] if _columns(row[1]) != columns]
        # pandas writes its index under no heading.
        if not columns.keys() & {"id", "colour", "r"} and columns["name"] and any(_numbers(row[1][0]) for row in rows):
            columns["id"] = 0
        found = [_by_heading(cells, columns) for _, cells in rows]
    by_line = _most_alike(rows, found)
    if rows and not by_line:
        raise _unreadable(path, rows[0])
    if all(tag.name == "__ignore__" for tag in by_line.values()):
        raise InputError(f"{path} lists no classes. Correct it, or take them from the masks with --set classes=data.")
    skipped = _doubtful_rows(path, rows, by_line, has_header=header is not None)
    for line, tag in by_line.items():
        if not encoding.startswith("utf") and _FOREIGN.search(tag.name):
            raise InputError(f"{path}, line {line}: '{tag.name}' is not in a Western encoding. Save it as UTF-8.")
    is_bare = all(tag.id is None and tag.colour is None for tag in by_line.values())
    tags = _number_by_line(path, by_line) if is_bare else list(by_line.values())
    keys = Counter(tag.colour if tag.id is None else tag.id for tag in tags)
    if twice := [key for key, count in keys.items() if count > 1]:
        raise InputError(f"{path} gives {twice[0]} to two classes. Keep one of the lines.")
    return Table(title or path.name, tags, is_guess, is_bare, skipped)


def _most_alike(rows: list[Row], found: list[Tag | None]) -> dict[int, Tag]:
    """By line, the tags that give what most do: an id, a colour, both or neither."""
    shapes: dict[tuple[bool, bool], dict[int, Tag]] = defaultdict(dict)
    for (line, _), tag in zip(rows, found, strict=True):
        if tag:
            shapes[tag.id is not None, tag.colour is not None][line] = tag
    return shapes[max(shapes, key=lambda shape: (len(shapes[shape]), shape), default=(False, False))]


def _doubtful_rows(path: Path, rows: list[Row], by_line: dict[int, Tag], has_header: bool) -> list[Row]:
    """A title above the table or a remark below it may go; anything that looks like a class may not."""
    first, last = min(by_line), max(by_line)
    doubtful = []
    for line, cells in rows:
        if line in by_line:
            continue
        if first < line < last or sum(bool(_NUMBER.fullmatch(cell.lstrip("-"))) for cell in cells) > 1:
            raise _unreadable(path, (line, cells))
        joined = " ".join(cells).strip()
        is_heading = not has_header and line < first and (_TITLE.fullmatch(joined) or _has_heading(joined))
        is_prose = sum(map(bool, cells)) == 1 and (":" in joined or len(joined.split()) > 3)
        if not (is_heading or is_prose or _REMARK.fullmatch(joined)):
            doubtful.append((line, cells))
    return doubtful


def _unreadable(table: Path | str, row: Row) -> InputError:
    return InputError(
        f"{table}, line {row[0]}: cannot read '{' '.join(row[1]).strip():.200}' like the other lines. "
        "Give a name with an id, or with red, green and blue from 0 to 255. If it is no class, remove it."
    )


def _has_heading(text: str) -> bool:
    return any(re.fullmatch(pattern, word) for word in words(text) for pattern in _HEADINGS.values())


def _lists_pictures(path: Path) -> bool:
    """labels.csv is as often a row for each picture as a row for each class."""
    start = peek(path, 4096).lower()
    return sum(start.count(suffix.encode()) for suffix in SUFFIXES) > 1


def _rows(path: Path, text: str) -> tuple[list[Row], str]:
    text = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", " "), _UNPRINTABLE.sub("", text))
    text = _EXPONENT.sub(lambda number: f"{float(number[0]):.12g}", text)
    lines: list[tuple[int, str]] = []
    for number, line in enumerate(text.replace("\xa0", " ").replace("\u200b", "").split("\n"), 1):
        if not line.strip(' \t,;|"') or _COMMENT.match(line):
            continue
        if len(line) > _LONGEST_LINE or len(lines) == _MOST_LINES:
            raise InputError(
                f"{path}, line {number}: a class table may have {_MOST_LINES:,} lines of {_LONGEST_LINE:,} characters. "
                "If it is none, take the classes from the masks with --set classes=data."
            )
        lines.append((number, line.strip(" ")))
    delimiter = next((sign for sign in "\t;|:," if sum(sign in line for _, line in lines) > len(lines) / 2), "\t")
    rows = []
    for number, line in lines:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if len(cells) == 1 and delimiter != "\t":  # a whole line that a spreadsheet quoted as one cell
            cells = next(csv.reader(cells, delimiter=delimiter, skipinitialspace=True))
        rows.append((number, [re.sub(r'^(="|\')(\d+)"?$', r"\2", cell.strip()) for cell in cells]))
    return rows, delimiter


def _columns(cells: list[str]) -> dict[str, int]:
    """Where each known heading stands, if the row is a header."""
    if len(cells) == 1 and len(cells[0].split()) > 2:
        return {}  # headings set apart by spaces alone: the rows are read by their shape
    found: dict[str, int] = {}
    for at, cell in enumerate(cells):
        for key, pattern in _HEADINGS.items():
            if (word := re.sub(r"[\W_]", "", cell.lower())) and re.fullmatch(pattern, word):
                found.setdefault(key, at)
    has_value = bool(found.keys() & {"id", "colour"}) or found.keys() >= set("rgb")
    alone = list(found) == ["name"] and sum(map(bool, cells)) == 1
    return found if (has_value and len(found) > 1) or alone else {}


def _by_heading(cells: list[str], columns: dict[str, int]) -> Tag | None:
    cell = {key: cells[at] if at < len(cells) else "" for key, at in columns.items()}
    levels = _numbers(" ".join(cell.get(key, "") for key in ("r", "g", "b", "colour")))
    number = _numbers(cell.get("id", ""))
    if "id" in cell and len(number or ()) != 1:
        return None
    if (levels or cell.keys() & {"r", "colour"}) and not (levels and len(levels) == 3 and max(levels) < 256):
        return None
    colour = (levels[0], levels[1], levels[2]) if levels else None
    return Tag(cell.get("name", ""), number[0] if number else None, colour)


def _by_shape(rows: list[list[str]], delimiter: str) -> list[Tag | None]:
    """Rows with no header. What a number or a second text means shows only in the table as a whole."""
    rows = [[cell for cell in cells if cell] for cells in rows]
    rows = [_cut_at_spaces(cells[0]) if len(cells) == 1 else cells for cells in rows]
    # 'Person 4' gives an id, but 'car 2' among plain names is a name, and so are 'type 1' and 'type 2'.
    ends = [re.fullmatch(r"(.*[^\s=\d-])[\s=-]*[\s=](\d+)", cells[0]) if len(cells) == 1 else None for cells in rows]
    stems, ids = ([match[part] for match in ends if match] for part in (1, 2))
    is_regular = all(ends) or (len(ids) > len(rows) / 2 and max(map(int, ids)) < 2 * len(rows))
    if is_regular and 1 < len(set(stems)) == len(set(ids)) == len(stems):
        rows = [list(match.groups()) if match else cells for match, cells in zip(ends, rows, strict=True)]
    numbers = [[number for cell in cells for number in _numbers(cell) or ()] for cells in rows]
    texts = [[cell for cell in cells if _numbers(cell) is None] for cells in rows]
    # Of four numbers the first is an id, unless the last is an opacity and the first does not count up.
    fours = [found for found in numbers if len(found) == 4]
    firsts = sorted(found[0] for found in fours if found[0] != 255)
    counts_up = firsts in (list(range(len(firsts))), list(range(1, len(firsts) + 1))) and len(firsts) > 1
    name_follows_id = any(cells[0].isdigit() and not _numbers(cells[1]) for cells in rows if len(cells) > 2)
    has_alpha = not (counts_up or name_follows_id) and {found[3] for found in fours[1:]} in ({255}, {1}, {128})
    # A second text is a remark, but where only some rows have one after a comma it is the rest of a name.
    has_remarks = delimiter != "," or all(len(names) > 1 for names, found in zip(texts, numbers, strict=True) if found)

    def tag(found: list[int], names: list[str]) -> Tag | None:
        name = ", ".join(names[:1] if has_remarks and found else names)
        if len(found) < 2:
            return Tag(name, found[0] if found else None, None)
        found = found[:-1] if len(found) == 5 or (len(found) == 4 and has_alpha) else found
        if len(found) in (3, 4) and max(found[-3:]) < 256:
            return Tag(name, found[0] if len(found) == 4 else None, (found[-3], found[-2], found[-1]))
        return None

    return list(map(tag, numbers, texts))


def _cut_at_spaces(text: str) -> list[str]:
    """Numbers lead, as in '1 Road', '1. Road' and '1 = Road', or those of a colour trail."""
    leading = r"(\d+)(?:[.)]\s+|[.)](?=[^\W\d])|\s*=\s*|\s+-\s+)(\D.*)|((?:\d+\s+)+)(\D.*)"
    match = re.fullmatch(leading + r"|(.*?[^\d\s]\d*)((?:\s+\d+){3,5}|\s+#\w{6,8})", text)
    return [part.strip() for part in match.groups() if part] if match else [text]


def _numbers(text: str) -> list[int] | None:
    """The whole numbers in a text that holds nothing else."""
    text = text.strip()
    if match := _HEX.fullmatch(text):
        return list(bytes.fromhex(match[1]))
    parts = text.strip("()[]").split()
    if not all(map(_NUMBER.fullmatch, parts)):
        parts = text.strip("()[]").replace(",", " ").split()
    matches = [_NUMBER.fullmatch(part) for part in parts]
    return [int(match[1]) for match in matches if match] if all(matches) else None


def _number_by_line(path: Path, by_line: dict[int, Tag]) -> list[Tag]:
    gaps = {before: after - before for before, after in pairwise(by_line)}
    if len(sizes := set(gaps.values())) > 1:
        line = next(line for line, gap in gaps.items() if gap > min(sizes))
        raise InputError(
            f"{path}, line {line + 1}: a gap in the list leaves the ids of later classes in doubt. "
            "Remove it, with any title, or write each line as 'id,name'."
        )
    names = [tag.name for tag in by_line.values() if tag.name != "__ignore__"]  # labelme's name for id -1
    return [Tag(name, number, None) for number, name in enumerate(names)]
