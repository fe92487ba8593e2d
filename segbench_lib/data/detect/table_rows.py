"""Parsing the lines of a class table into tags, with or without a header, however it was saved."""

import csv
import re
from pathlib import Path

from segbench_lib.data.classes import Tag
from segbench_lib.data.detect.names import UNPRINTABLE, words
from segbench_lib.errors import InputError

NUMBER = re.compile(r"\+?(\d+)([.,]0+)?")
_MAX_LINES = 20_000
_MAX_LINE_LENGTH = 2_000
_HEADINGS = {
    "name": r"(class|label|category)?(name)?s?|classes",
    "id": r"(class|label|pixel)?(id|index|value)",
    "r": r"r|red",
    "g": r"g|green",
    "b": r"b|blue",
    "colour": r"rgb|colou?r(rgb)?|hex",
}
_EXPONENT = re.compile(r"\b\d(\.\d+)?[eE]\+0?\d\b")  # as numpy.savetxt writes numbers
_HEX_COLOUR = re.compile(r"#([0-9a-fA-F]{6})(?:[0-9a-fA-F]{2})?")
_COMMENT = re.compile(r'\s*"?(sep=|//|#(?![0-9a-fA-F]{6}([0-9a-fA-F]{2})?\b))')
_QUOTED_CELL = re.compile(r'(?<![^,;\t\n])"(?:[^"]|"")*"(?![^,;\t\n])')  # a spreadsheet's may span lines
_NUMBER_AS_TEXT = re.compile(r'^(?:="|\')(\d+)"?$')  # ="007" and '007, as spreadsheets keep leading zeros
_NAME_THEN_ID = re.compile(r"(.*[^\s=\d-])[\s=-]*[\s=](\d+)")
_NAME_WITH_NUMBERS = re.compile(
    r"(\d+)(?:[.)]\s+|[.)](?=[^\W\d])|\s*=\s*|\s+-\s+)(\D.*)"  # 1. Road, 1) Road, 1 = Road, 1 - Road
    r"|((?:\d+\s+)+)(\D.*)"  # 1 Road, 128 64 128 Road
    r"|(.*?[^\d\s]\d*)((?:\s+\d+){3,5}|\s+#\w{6,8})"  # Road 128 64 128, Road #804080
)
Row = tuple[int, list[str]]  # a line's number, and its cells


def parse_rows(path: Path, text: str) -> tuple[list[Row], list[Tag | None], bool]:
    """Return the rows below any header, the tag of each or None, and whether there was a header."""
    rows, delimiter = _split_rows(path, text)
    for place, (_, header) in enumerate(rows[:10]):
        columns = _header_columns(header)
        if not columns:
            continue
        body = [(line, cells) for line, cells in rows[place + 1 :] if _header_columns(cells) != columns]
        # pandas writes its index under no heading.
        if not columns.keys() & {"id", "colour", "r"} and columns["name"] and any(_numbers(row[0]) for _, row in body):
            columns["id"] = 0
        return body, [_tag_by_header(cells, columns) for _, cells in body], True
    return rows, _tags_without_header([cells for _, cells in rows], delimiter), False


def has_heading_word(text: str) -> bool:
    """Tell whether a text has a word that could head a column."""
    return any(re.fullmatch(pattern, word) for word in words(text) for pattern in _HEADINGS.values())


def _split_rows(path: Path, text: str) -> tuple[list[Row], str]:
    """Cut a text into rows of cells, without blank lines and comments. Return them and the delimiter."""
    text = UNPRINTABLE.sub("", text)
    text = _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", " "), text)
    text = _EXPONENT.sub(lambda number: f"{float(number[0]):.12g}", text)
    text = text.replace("\xa0", " ").replace("\u200b", "")
    lines: dict[int, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip(' \t,;|"') or _COMMENT.match(line):
            continue
        if len(line) > _MAX_LINE_LENGTH or len(lines) == _MAX_LINES:
            raise InputError(
                f"{path}, line {number}: a class table may have {_MAX_LINES:,} lines of {_MAX_LINE_LENGTH:,} "
                "characters. If it is none, take the classes from the masks with --set classes=data."
            )
        lines[number] = line.strip(" ")

    # csv.Sniffer fails on titles, ragged rows and single columns, so take the first delimiter that most lines have.
    common = [sign for sign in "\t;|:," if sum(sign in line for line in lines.values()) > len(lines) / 2]
    delimiter = common[0] if common else "\t"
    rows = []
    for number, line in lines.items():  # one at a time, so that a stray quote cannot swallow the rest
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        if len(cells) == 1 and delimiter != "\t":  # a whole line that a spreadsheet quoted as one cell
            cells = next(csv.reader(cells, delimiter=delimiter, skipinitialspace=True))
        rows.append((number, [_NUMBER_AS_TEXT.sub(r"\1", cell.strip()) for cell in cells]))
    return rows, delimiter


def _header_columns(cells: list[str]) -> dict[str, int]:
    """Return the column of each known heading, or nothing if the row is no header."""
    if len(cells) == 1 and len(cells[0].split()) > 2:
        return {}  # headings set apart by spaces alone: the rows are read without them
    columns: dict[str, int] = {}
    for column, cell in enumerate(cells):
        word = re.sub(r"[\W_]", "", cell.lower())
        for heading, pattern in _HEADINGS.items():
            if word and re.fullmatch(pattern, word):
                columns.setdefault(heading, column)
    has_values = columns.keys() & {"id", "colour"} or columns.keys() >= {"r", "g", "b"}
    is_name_alone = list(columns) == ["name"] and sum(map(bool, cells)) == 1
    return columns if (has_values and len(columns) > 1) or is_name_alone else {}


def _tag_by_header(cells: list[str], columns: dict[str, int]) -> Tag | None:
    """Read a row by its table's header. Return None if an id or a colour that the header promises is not there."""
    row = {heading: cells[column] if column < len(cells) else "" for heading, column in columns.items()}
    ids = _numbers(row.get("id", "")) or []
    levels = _numbers(" ".join(row.get(heading, "") for heading in ("r", "g", "b", "colour"))) or []
    if "id" in row and len(ids) != 1:
        return None
    if (levels or row.keys() & {"r", "colour"}) and len(levels) != 3:
        return None
    return _tag(row.get("name", ""), ids + levels)


def _tags_without_header(rows: list[list[str]], delimiter: str) -> list[Tag | None]:
    """Read rows that have no header. What a number or a second text means shows only in the table as a whole."""
    rows = [[cell for cell in cells if cell] for cells in rows]
    rows = [_cut_at_spaces(cells[0]) if len(cells) == 1 else cells for cells in rows]
    rows = _cut_trailing_ids(rows)
    numbers_by_row = [[number for cell in cells for number in _numbers(cell) or ()] for cells in rows]
    texts_by_row = [[cell for cell in cells if _numbers(cell) is None] for cells in rows]

    # Of four numbers the first is an id, unless the last is an opacity and the first does not count up.
    fours = [numbers for numbers in numbers_by_row if len(numbers) == 4]
    firsts = sorted(numbers[0] for numbers in fours if numbers[0] != 255)
    counts_up = len(firsts) > 1 and firsts in (list(range(len(firsts))), list(range(1, len(firsts) + 1)))
    name_follows_id = any(cells[0].isdigit() and not _numbers(cells[1]) for cells in rows if len(cells) > 2)
    has_alpha = not counts_up and not name_follows_id and {numbers[3] for numbers in fours[1:]} in ({255}, {1}, {128})
    # A second text is a remark, but where only some rows have one after a comma it is the rest of a name.
    contents = list(zip(texts_by_row, numbers_by_row, strict=True))
    has_remarks = delimiter != "," or all(len(texts) > 1 for texts, numbers in contents if numbers)

    tags = []
    for texts, numbers in contents:
        name = ", ".join(texts[:1] if has_remarks and numbers else texts)
        ends_in_alpha = len(numbers) == 5 or (len(numbers) == 4 and has_alpha)
        tags.append(_tag(name, numbers[:-1] if ends_in_alpha else numbers))
    return tags


def _tag(name: str, numbers: list[int]) -> Tag | None:
    """Make a tag of a name with no number, an id, a colour, or an id and a colour."""
    number = numbers[0] if len(numbers) in (1, 4) else None
    if len(numbers) < 2:
        return Tag(name, number)
    if len(numbers) in (3, 4) and max(numbers[-3:]) < 256:
        red, green, blue = numbers[-3:]
        return Tag(name, number, (red, green, blue))
    return None


def _cut_at_spaces(text: str) -> list[str]:
    """Part a name from the numbers before it, or from the colour after it."""
    match = _NAME_WITH_NUMBERS.fullmatch(text)
    return [part.strip() for part in match.groups() if part] if match else [text]


def _cut_trailing_ids(rows: list[list[str]]) -> list[list[str]]:
    """Part names from ids, as in 'Person 4'. But 'car 2' among plain names is a name, as are 'type 1' and 'type 2'."""
    matches = [_NAME_THEN_ID.fullmatch(cells[0]) if len(cells) == 1 else None for cells in rows]
    names = [match[1] for match in matches if match]
    ids = [match[2] for match in matches if match]
    is_the_rule = all(matches) or (len(ids) > len(rows) / 2 and max(map(int, ids)) < 2 * len(rows))
    all_differ = len(set(names)) == len(set(ids)) == len(names) > 1
    if not (is_the_rule and all_differ):
        return rows
    return [list(match.groups()) if match else cells for match, cells in zip(matches, rows, strict=True)]


def _numbers(text: str) -> list[int] | None:
    """Return the whole numbers in a text, or None if it holds anything else."""
    text = text.strip()
    colour = _HEX_COLOUR.fullmatch(text)
    if colour:
        return list(bytes.fromhex(colour[1]))
    text = text.strip("()[]")
    for parts in (text.split(), text.replace(",", " ").split()):  # a comma is first taken for a decimal one: 1,0
        matches = list(map(NUMBER.fullmatch, parts))
        if all(matches):
            return [int(match[1]) for match in matches if match]
    return None
