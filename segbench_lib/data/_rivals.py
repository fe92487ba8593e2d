"""Where several files could label one frame: stopping, with the settings that select each."""

import glob
import re
import shlex
from collections.abc import Callable
from pathlib import Path, PurePath

import numpy as np
from PIL import Image

from segbench_lib.data._masks import Mask, read_mask
from segbench_lib.data._names import ASIDE, DERIVED, LABELS, MASK, fine_words, matching, says
from segbench_lib.data._pictures import BadFile
from segbench_lib.errors import InputError, some

_MERGE = (
    "If they belong together, merge them with --set merge_masks=objects (all are of one class) or "
    "--set merge_masks=classes (each folder or ending is a class)."
)


def undecided(
    root: Path,
    key: str,
    options: list[PurePath],
    sides: tuple[list[PurePath], list[PurePath]],
    count_frames: Callable[[list[PurePath]], int] = len,
) -> InputError:
    """`options` are files of one frame. `sides` holds all files of their kind, and all of the other."""
    lines = [f"These could each be the {key[:-1]} of one frame: {some(options)}."]
    for option in options[:5]:
        unwanted = [*sides[1], *(rival for rival in options if rival != option)]
        if pattern := _selecting(option, sides[0], unwanted, count_frames):
            lines.append(f"  For those like {option}: --set {shlex.quote(f'{key}={pattern}')}")
    if key == "masks" and all(
        (mask := _read(root / option)) and mask.foreground() is not None for option in options[:5]
    ):
        lines.append(_MERGE)
    return InputError("\n".join(lines if len(lines) > 1 else [*lines, "Move all but one out of the folder."]))


def _selecting(
    file: PurePath, side: list[PurePath], unwanted: list[PurePath], count_frames: Callable[[list[PurePath]], int]
) -> str | None:
    """The folder or pattern that takes `file` and nothing unwanted, and serves most frames with fewest files."""
    parts, name = file.parent.parts, file.name
    folders = [*reversed(parts), *("/".join(parts[start:]) for start in range(len(parts)))]
    globs = [
        "*" * (word.start() > 0) + glob.escape(name[max(word.start() - 1, 0) : word.end() + 1]) + "*"
        for word in re.finditer(r"[^\W\d_]+|\d+", file.stem)
    ]
    globs += [f"*{file.suffix}", re.sub(r"\d+", "*", glob.escape(name))]
    inside = [f"{glob.escape(str(file.parent))}/{pattern}" for pattern in globs if parts]
    patterns: dict[tuple[PurePath, ...], str] = {}
    for pattern in (*folders, *globs, *inside):
        if file in (found := matching(side, pattern)) and not matching(unwanted, pattern):
            patterns.setdefault(tuple(found), pattern)
    ranks = {text: (count, -len(taken)) for taken, text in patterns.items() if (count := count_frames(list(taken)))}
    return max(ranks, key=ranks.__getitem__, default=None)


def doubtful_rival(root: Path, frames: list[tuple[PurePath, PurePath, list[PurePath]]]) -> list[PurePath] | None:
    """A mask and another that was passed over for no good reason. Each frame is an image, its mask and the others.

    A black-and-white picture called `mask` is as often the camera's field of view, or one class of several.
    """
    doubt = None
    for image, chosen, others in frames[:: len(frames) // 5 + 1]:
        if (mask := _read(root / chosen)) is None or (len(mask.values) > 2 and not mask.texture.is_two_tone):
            return None
        for other in others:
            own, theirs = (
                set(fine_words(str(a))) - set(fine_words(f"{b} {image}")) for a, b in ((chosen, other), (other, chosen))
            )
            is_named = says(own, LABELS) and not says(own, DERIVED)
            if says(theirs, ASIDE, DERIVED):
                continue
            if is_named and not says(theirs, LABELS, MASK):
                continue
            if (rival := _read(root / other)) and not _same_regions(mask, rival):
                doubt = doubt or [chosen, other]
    return doubt


def is_field_of_view(paths: list[Path]) -> bool:
    """Whether some masks show one large region that hardly changes."""
    regions = []
    for path in paths:
        region = mask.foreground() if (mask := _read(path)) else None
        if region is None or region.mean() < 0.25:
            return False
        regions.append(np.asarray(Image.fromarray(region).resize((64, 64))))
    return len(regions) > 1 and bool(np.all(regions, axis=0).sum() > 0.75 * np.any(regions, axis=0).sum())


def _read(path: Path) -> Mask | None:
    try:
        return read_mask(path)
    except BadFile:
        return None


def _same_regions(first: Mask, second: Mask) -> bool:
    """Whether the second is the first in other colours, or at another size, which cannot label the image."""
    if first.positions.shape != second.positions.shape:
        return True
    a, b = (
        (np.array([value.level > 127 for value in mask.values])[mask.positions])
        if mask.texture.is_two_tone
        else mask.positions
        for mask in (first, second)
    )
    together = np.bincount((a.astype(np.uint16) * 256 + b).ravel(), minlength=2**16).reshape(256, 256)
    astray = a.size - min(together.max(axis=0).sum(), together.max(axis=1).sum())
    return bool(astray <= 0.001 * a.size)
