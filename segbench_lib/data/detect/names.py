"""What the words in file and folder names mean, and selecting files by name."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath

from segbench_lib.data.spec import Files

MASK = re.compile(
    r"masks?|.*annot.*|anns?|label(s|ids?|l?ed)?|lbls?|(sem)?seg(s|ment.*)?|semantic.*|gts?|(ground)?truths?|targets?|trimaps?"
)
IMAGE = re.compile(r"(jpeg)?images?|imgs?|rgb.?|photos?|raw|inputs?|frames?|pictures?")
# What datasets keep beside the images and labels: other sensors, instance masks and previews.
AUXILIARY = re.compile(
    r"depth.*|disparity|normals?|flow|inst(ance.*)?|objects?|panoptic|vi[sz](uali[sz].*)?|overlays?|previews?|thumb.*"
)
# Words that mean the labels beyond doubt, as `mask` does not.
GROUND_TRUTH = re.compile(r".*annot.*|label.*|(sem)?seg(s|ment.*)?|semantic.*|gts?|(ground)?truths?|manual|experts?")
# Black-and-white pictures that are made from the labels, or that say where they hold.
DERIVED = re.compile(
    r"fovs?|rois?|valid(ity)?|edges?|boundar.*|borders?|contours?|weights?|pred.*|scribbles?|skeletons?"
)
INSTANCES = re.compile(r"inst(ance.*)?|panoptic|segmentationobject")
UNPRINTABLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f]")  # terminal colours and control characters
_SPLIT = re.compile(r"(train|val|test)(ing|id|idation)?(annot.*|set|data|images?|imgs?|masks?|labels?)?\d*")


def fold(text: str) -> str:
    """Return one spelling for names that differ only in case, or in how macOS stores accents."""
    return unicodedata.normalize("NFC", text).casefold()


def printable(name: object) -> str:
    """Make a name from a user's file safe to print on one line."""
    text = UNPRINTABLE.sub("", str(name)).encode(errors="replace").decode()
    return " ".join(text.split())


def words(text: str) -> list[str]:
    """Cut at punctuation: gtFine_img007 gives gtfine and img007."""
    return re.findall(r"[^\W_]+", fold(text))


@lru_cache(maxsize=4096)
def camel_words(text: str) -> tuple[str, ...]:
    """Also cut before capitals: gtFine_img007 gives gt, fine and img007."""
    return tuple(words(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)))


def fine_words(text: str) -> list[str]:
    """Also cut around digits, and drop leading zeros: gtFine_img007 gives gt, fine, img and 7."""
    parts = [part for word in camel_words(text) for part in re.findall(r"\d+|\D+", word)]
    return [part.lstrip("0") or "0" if part.isdigit() else part for part in parts]


def mentions(found: Iterable[str], *meanings: re.Pattern[str]) -> bool:
    """Tell whether any of some words has one of the meanings above."""
    return any(meaning.fullmatch(word) for word in found for meaning in meanings)


@lru_cache(maxsize=4096)
def split_of(folder: PurePath) -> str | None:
    """Return 'train', 'val' or 'test', from the innermost folder that names exactly one of them."""
    for part in reversed(folder.parts):
        matches = map(_SPLIT.fullmatch, camel_words(part))
        splits = {match[1] for match in matches if match}
        if len(splits) == 1:
            return splits.pop()
    return None


def natural_order(name: str) -> list[tuple[int, str]]:
    """Return a sort key that puts frame9 before frame10."""
    parts = re.split(r"(\d{1,255})", fold(name))  # int() refuses thousands of digits
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in parts]


def matching(files: Files, pattern: str | None) -> Files:
    """Select the files in a folder of that name, or else those that fit it as a glob. No pattern selects all."""
    if not pattern:
        return files
    wanted = fold(pattern.removeprefix("./").rstrip("/"))
    in_folder = [file for file in files if f"/{wanted}/" in f"/{fold(str(file))}"]
    fits = re.compile(fnmatch.translate(wanted)).match
    return in_folder or [file for file in files if fits(fold(str(file))) or fits(fold(file.name))]


def with_suffix(files: Files, *suffixes: str) -> Files:
    """Select the files that have one of some suffixes, in any letter case."""
    return [file for file in files if file.suffix.lower() in suffixes]


def without(files: Files, unwanted: Iterable[PurePath]) -> Files:
    """Return the other files, in their order."""
    unwanted = set(unwanted)
    return [file for file in files if file not in unwanted]
