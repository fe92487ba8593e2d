"""What a format's `find` function is given, and what it returns."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath, PureWindowsPath

from segbench_lib.data.detect.class_tables import peek
from segbench_lib.data.detect.names import (
    AUXILIARY,
    IMAGE,
    MASK,
    camel_words,
    fold,
    matching,
    mentions,
    split_of,
    words,
)
from segbench_lib.data.spec import Files, Layout, Pair
from segbench_lib.errors import InputError
from segbench_lib.params.schema import DataSettings


@dataclass
class FoundLabels:
    """The labels of one format in a dataset."""

    pairs: list[Pair] = field(default_factory=list)
    # The names that the files declare, in order; others may turn up in the labels. None if masks hold ids or colours.
    class_names: list[str] | None = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)  # labels with no image
    with_boxes: list[str] = field(default_factory=list)  # images with an object that has a box and no polygon


class LabelSearch:
    """The files in which to look for labels, and a way to find the image that each belongs to."""

    def __init__(self, layout: Layout, pictures: Files, params: DataSettings):
        self.root = layout.root
        self.params = params
        self.all_files = layout.other_files
        self.files = matching(layout.other_files, params.masks)
        self.images = matching(pictures, params.images)
        self._images_by_stem = defaultdict(list)
        for image in self.images:
            self._images_by_stem[fold(image.stem)].append(image)
        # For each folder, those that use one of its file names too.
        self._namesakes: dict[PurePath, set[PurePath]] = defaultdict(set)
        for folders in {frozenset(image.parent for image in images) for images in self._images_by_stem.values()}:
            for folder in folders:
                self._namesakes[folder] |= folders
        self._is_outranked = cache(self._has_likelier_namesake)

    def json_files(self, keys: bytes) -> Iterator[PurePath]:
        """Yield the JSON files that have one of some keys, as in b"a|b", near either end. Others are not parsed."""
        pattern = re.compile(rb'"(%s)"\s*:' % keys)
        for file in self.files:
            ends = (peek(self.root / file, 2**16, at_end) for at_end in (False, True))
            if file.suffix.lower() == ".json" and any(map(pattern.search, ends)):
                yield file

    def image_for(self, label_file: PurePath, written: str, hint: PurePath | None = None) -> PurePath | None:
        """Find the image that a label file means, wherever the folders have been moved since.

        `written` is the image's path as the labels give it, or any name with the image's stem.
        `hint` is the part of the label file's path that may tell the image's folder; by default its folder.
        """
        wanted = PureWindowsPath(fold(written))  # takes both kinds of slash
        hint = hint or label_file.parent

        def rank(image: PurePath) -> tuple[int, ...]:
            """Prefer the likeliest folder, and then the same suffix."""
            return (*_rank_folder(image.parent, wanted.parent, hint), fold(image.suffix) == wanted.suffix)

        options = sorted(self._images_by_stem.get(wanted.stem, []), key=rank, reverse=True)
        options = [image for image in options if not _is_elsewhere(image.parent, wanted.parent, label_file)]
        if not options or self._is_outranked(options[0].parent, wanted.parent, hint):
            return None
        if len(options) > 1 and rank(options[0]) == rank(options[1]):
            raise InputError(
                f"{label_file} could label {options[0]} or {options[1]}. "
                "Say which with --set images=FOLDER, or a pattern."
            )
        return options[0]

    def _has_likelier_namesake(self, folder: PurePath, written: PurePath, hint: PurePath) -> bool:
        """Tell whether the image belongs in another folder with such names. It is then missing, and not borrowed."""
        best = max(_rank_folder(other, written, hint) for other in self._namesakes[folder])
        return best > _rank_folder(folder, written, hint)


def _rank_folder(folder: PurePath, written: PurePath, hint: PurePath) -> tuple[int, ...]:
    """Rank a folder as the home of a labelled image. Higher is likelier."""
    own_words = [word for word in camel_words(str(folder)) if word not in camel_words(str(hint))]
    return (
        sum(a == b for a, b in zip(written.parts[::-1], map(fold, folder.parts[::-1]), strict=False)),  # ends alike
        not mentions(own_words, AUXILIARY, MASK),
        split_of(folder) == split_of(hint),
        sum(a == b for a, b in zip(folder.parts, hint.parts, strict=False)),  # starts alike
        -len(own_words),
    )


def _is_elsewhere(folder: PurePath, written: PurePath, label_file: PurePath) -> bool:
    """Tell whether the labels lie in another split than `folder`, or name another folder of the dataset."""
    written_words = _place_words(written)
    folder_words = _place_words(folder)
    is_inside = not written.anchor and ".." not in written.parts  # other paths are those of the labeller's machine
    if is_inside and written_words and written_words[-1] not in folder_words:
        return bool(set(folder_words) - set(_place_words(label_file)))
    splits = {split_of(folder), split_of(label_file.parent)} - {None}
    return not written_words and len(splits) > 1


def _place_words(path: PurePath) -> list[str]:
    """Return a path's words, without those such as `images` that any folder might have."""
    return [word for word in words(str(path)) if not IMAGE.fullmatch(word)]
