"""Telling masks from images, by their names and by how a few of them look."""

import re
from collections import Counter, defaultdict
from itertools import chain
from pathlib import Path, PurePath

from segbench_lib.data.detect.names import IMAGE, MASK, fine_words, matching, mentions, without
from segbench_lib.data.formats.mask_files import values_if_mask
from segbench_lib.data.pictures import BadFile, in_threads
from segbench_lib.data.spec import Files
from segbench_lib.params.schema import DataSettings


def assign_roles(root: Path, files: Files, params: DataSettings) -> tuple[Files, Files]:
    """Return the images and the masks among `files`. The settings `images` and `masks` override the guess."""
    masks = matching(files, params.masks) if params.masks else _guess_masks(root, files)
    if not params.images:
        other_masks = _guess_masks(root, files) if params.masks else []
        return without(files, masks + other_masks), masks
    images = matching(files, params.images)
    if params.masks and not set(images) < set(masks):  # where both settings take a file, the narrower one wins
        return without(images, masks), masks
    return images, without(masks, images)


def _guess_masks(root: Path, files: Files) -> Files:
    """Guess which files are masks. Files that are named alike form a series, which is judged by a few of them."""
    folder_words = {folder: fine_words(str(folder)) for folder in {file.parent for file in files}}
    stem_words = {file: [word for word in fine_words(file.stem) if not word.isdigit()] for file in files}
    uses = Counter(word for file in files for word in {*folder_words[file.parent], *stem_words[file]})

    series = defaultdict(list)
    for file, stem in stem_words.items():
        folder = str(file.parent)
        if len(folder_words) > 20:
            folder = re.sub(r"\d+", "#", folder)  # episodes that differ by a number are one series
        common_ends = [word for word in stem[:1] + stem[-1:] if uses[word] >= max(2, len(files) / 20)]
        mask_words = filter(MASK.fullmatch, stem)
        series[(folder, file.suffix.lower(), *common_ends, *mask_words)].append(file)

    def is_mask(file: PurePath) -> bool | None:
        """Judge one file. Return None if it cannot be read and its name says nothing."""
        named_as_mask = []  # for each part of the path that names a role, innermost first
        for part in (file.stem, *reversed(file.parent.parts)):
            # A word that nearly every file carries, such as a root called seg_data, says nothing.
            telling = [word for word in fine_words(part) if uses[word] < 0.9 * len(files)]
            if mentions(telling, MASK, IMAGE):
                named_as_mask.append(mentions(telling, MASK))
        try:
            looks_like_mask = values_if_mask(root / file) is not None
        except BadFile:  # it is refused later, by name, if it is part of a pair
            return named_as_mask[0] if named_as_mask else None
        if not named_as_mask:
            return looks_like_mask
        return any(named_as_mask) if looks_like_mask else named_as_mask[0]

    def masks_in(members: Files) -> Files:
        """Judge a series by samples, or file by file if they disagree."""
        samples = {*members[:2], members[len(members) // 2], members[-1]}
        verdicts = set(map(is_mask, samples)) - {None}
        if len(verdicts) == 2:
            return list(filter(is_mask, members))
        return members if True in verdicts else []

    masks = set(chain(*in_threads(masks_in, series.values())))
    return [file for file in files if file in masks]
