"""Reading text files: segbench's own, and those that people saved."""

import json
from pathlib import Path

from segbench_lib.files import MAX_TEXT_BYTES, read_bytes


def read_text(path: Path, limit_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, as segbench writes it."""
    return _normalise(read_bytes(path, limit_bytes).decode(errors="surrogateescape"))


def read_users_text(path: Path, limit_bytes: int = MAX_TEXT_BYTES) -> tuple[str, str]:
    """Read text that a person saved in UTF-8, UTF-16 or Windows-1252. Return it and the name of its encoding."""
    from bs4 import UnicodeDammit  # a kernel that only trains may lack it

    raw = read_bytes(path, limit_bytes) or b"\n"  # the library takes no text at all for a failure
    # Latin-1 takes any byte, so the library never goes on to statistics, which misread short tables.
    decoded = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252", "latin-1"])
    return _normalise(decoded.unicode_markup or ""), decoded.original_encoding or "utf-8"


def _normalise(text: str) -> str:
    """Drop a byte-order mark and DOS's end-of-file mark, and end all lines with a line feed."""
    return text.lstrip("\ufeff").rstrip("\x1a\0").replace("\r\n", "\n").replace("\r", "\n")
