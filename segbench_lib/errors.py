"""The two errors that reach users as a few lines, with no traceback."""

import difflib
import errno
from collections.abc import Iterable


class _Explained(Exception):
    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of a traceback."""
        return [f"{type(self).__name__}: {self}"]


class InputError(_Explained):
    """Refused input. The message names the cause and the remedy. The command line exits with 2."""


class NewerFormat(InputError):
    """A stored file from a later release. Unlike a damaged one, it must not be replaced."""


class RunError(_Explained):
    """A stage failed for a known reason, which the message gives. The command line exits with 1."""


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(word.lower(), known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and how many more there are."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
