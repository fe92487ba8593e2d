"""What file and folder names say: their words, their role and their split."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath

MASK = re.compile(
    r"masks?|.*annot.*|anns?|label(s|ids?|l?ed)?|lbls?|(sem)?seg(s|ment.*)?|semantic.*|gts?|(ground)?truths?|targets?|trimaps?"
)
IMAGE = re.compile(r"(jpeg)?images?|imgs?|rgb.?|photos?|raw|inputs?|frames?|pictures?")
# Folders that datasets keep beside the real thing: other sensors, instance masks and previews.
ASIDE = re.compile(
    r"depth.*|disparity|normals?|flow|inst(ance.*)?|objects?|panoptic|vi[sz](uali[sz].*)?|overlays?|previews?|thumb.*"
)
# Words that mean the labels beyond doubt, as `mask` does not.
LABELS = re.compile(r".*annot.*|label.*|(sem)?seg(s|ment.*)?|semantic.*|gts?|(ground)?truths?|manual|experts?")
# Black-and-white pictures that are made from the labels, or that say where they hold.
DERIVED = re.compile(
    r"fovs?|rois?|valid(ity)?|edges?|boundar.*|borders?|contours?|weights?|pred.*|scribbles?|skeletons?"
)
INSTANCES = re.compile(r"inst(ance.*)?|panoptic|segmentationobject")
_SPLIT = re.compile(r"(train|val|test)(ing|id|idation)?(annot.*|set|data|images?|imgs?|masks?|labels?)?\d*")


def fold(text: str) -> str:
    """One spelling for names that differ only in case, or in how macOS stores accents."""
    return unicodedata.normalize("NFC", text).casefold()


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", fold(text))


@lru_cache(maxsize=4096)
def camel_words(text: str) -> tuple[str, ...]:
    return tuple(words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def fine_words(text: str) -> list[str]:
    """Also cut between letters and digits, and drop leading zeros: img007 gives img and 7."""
    parts = [part for word in camel_words(text) for part in re.findall(r"\d+|\D+", word)]
    return [part.lstrip("0") or "0" if part.isdigit() else part for part in parts]


def says(found: Iterable[str], *meanings: re.Pattern[str]) -> bool:
    """Whether any of some words has one of the meanings above."""
    return any(meaning.fullmatch(word) for word in found for meaning in meanings)


def is_background(name: str) -> bool:
    return words(name) == ["background"]


@lru_cache(maxsize=4096)
def split_of(folder: PurePath) -> str | None:
    """'train', 'val' or 'test', from the innermost folder that names exactly one of them."""
    for part in reversed(folder.parts):
        found = {match[1] for word in camel_words(part) if (match := _SPLIT.fullmatch(word))}
        if len(found) == 1:
            return found.pop()
    return None


def natural_order(path: str) -> list[tuple[int, str]]:
    """frame9 before frame10."""
    pieces = re.split(r"(\d{1,255})", fold(path))  # int() refuses thousands of digits
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in pieces]


def matching(files: list[PurePath], pattern: str) -> list[PurePath]:
    """The files in a folder of that name, or else those that fit it as a pattern."""
    wanted = fold(pattern.removeprefix("./").rstrip("/"))
    return [file for file in files if f"/{wanted}/" in f"/{fold(str(file))}"] or [
        file for file in files if any(fnmatch.fnmatchcase(fold(text), wanted) for text in (str(file), file.name))
    ]
