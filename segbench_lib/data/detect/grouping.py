"""Grouping the images and masks that show the same frame.

A word that only images or only masks use (`rgb`, `_mask`, `gtFine`) is part of a file's role. What is left of the
path once those words are gone identifies the frame, and must be equal on both sides.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePath
from typing import NamedTuple

from segbench_lib.data.detect.names import camel_words, fine_words, fold, split_of, words
from segbench_lib.data.spec import Files

Role = frozenset[str]


class FrameFile(NamedTuple):
    """An image or a mask, with the words of its path that give its role."""

    path: PurePath
    role: Role = Role()


class FrameGroup(NamedTuple):
    """All the images and masks of one frame."""

    images: list[FrameFile]
    masks: list[FrameFile]


def group_by_name(images: Files, masks: Files) -> list[FrameGroup]:
    """Group files by their paths, cut into words in whichever way gives more frames."""
    groups = max(_group(images, masks, words), _group(images, masks, fine_words), key=len)
    return groups or _group(images, masks, words, numbered_mask_folders=True)


def group_by_folder(images: Files, masks: Files) -> list[FrameGroup]:
    """Group masks of single objects, in a folder that bears their image's name or lies beside that image alone."""
    by_stem = defaultdict(list)
    beneath = defaultdict(list)
    for image in images:
        by_stem[split_of(image.parent), fold(image.stem)].append(image)
        for folder in image.parents[:-1]:
            beneath[folder].append(image)

    masks_of = defaultdict(list)
    for mask in masks:
        for folder in mask.parents:
            owners = by_stem[split_of(mask.parent), fold(folder.name)] or beneath[folder]
            if len(owners) == 1:
                masks_of[owners[0]].append(FrameFile(mask))
            if owners:
                break
    if all(len(own) == 1 for own in masks_of.values()):
        return []
    return [FrameGroup([FrameFile(image)], own) for image, own in masks_of.items()]


def _group(
    images: Files, masks: Files, cut: Callable[[str], list[str]], numbered_mask_folders: bool = False
) -> list[FrameGroup]:
    """Group the files whose paths are equal but for their roles. Side 0 is the images and side 1 the masks."""
    sides = (images, masks)
    stems = [[cut(file.stem) for file in files] for files in sides]
    folders = [[camel_words(str(file.parent)) for file in files] for files in sides]
    both_have_splits = all(any(split_of(file.parent) for file in files) for files in sides)

    groups: dict[object, FrameGroup] = defaultdict(lambda: FrameGroup([], []))
    for side, other in ((0, 1), (1, 0)):
        stem_roles = _role_words(stems[side], stems[other], min_uses=2)
        folder_roles = _role_words(folders[side], folders[other], min_uses=1)
        if numbered_mask_folders and side == 1:  # masks/0/ and v1.2/, where the number is no episode's
            folder_roles |= set().union(*folders[side]).difference(*folders[other])
        for file, stem, folder in zip(sides[side], stems[side], folders[side], strict=True):
            place = [word for word in folder if word not in folder_roles]
            frame = (
                tuple(word for word in stem if word not in stem_roles),
                frozenset(place),  # words may move or repeat: train/images, masks/train
                tuple(filter(str.isdigit, place)),  # numbers keep their order: 1/2 is not 2/1
                split_of(file.parent) if both_have_splits else None,
            )
            role = stem_roles.intersection(stem) | folder_roles.intersection(folder)
            groups[frame][side].append(FrameFile(file, Role(role)))
    return [group for group in groups.values() if group.images and group.masks]


def _role_words(names: Sequence[Sequence[str]], other_names: Sequence[Sequence[str]], min_uses: int) -> set[str]:
    """Return the words that one side's names use and the other's do not."""
    uses = Counter(word for name in names for word in set(name))
    other_uses = Counter(word for name in other_names for word in set(name))
    roles = set()
    for word, count in uses.items():
        # A number is a frame's own, unless nearly every file has it.
        needed = max(3, 0.9 * len(names)) if word.isdigit() else min(min_uses, len(names))
        if count >= needed and count > 20 * other_uses[word]:  # a stray file on the other side changes nothing
            roles.add(word)
    return roles
