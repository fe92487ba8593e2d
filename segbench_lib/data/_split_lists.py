"""The splits that came with a dataset: in its folders' names, in VOC's lists, or in the study's own file."""

import os
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path, PurePath, PureWindowsPath
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from segbench_lib.data._labels import MaskFile, Pair
from segbench_lib.data._names import fold, split_of
from segbench_lib.data._pairing import pair_up
from segbench_lib.data._palettes import Tag
from segbench_lib.data._tables import printable
from segbench_lib.errors import InputError, some
from segbench_lib.files import read_json
from segbench_lib.text import read_users_text

SPLITS = ("train", "val", "test")
_Level = Annotated[int, Field(ge=0, le=255)]
_Paths = list[Annotated[str, Field(max_length=4096)]]


class _StudySplit(BaseModel):
    images: _Paths
    masks: _Paths


class _StudySplits(BaseModel):
    train: _StudySplit = _StudySplit(images=[], masks=[])
    val: _StudySplit = _StudySplit(images=[], masks=[])
    test: _StudySplit = _StudySplit(images=[], masks=[])


class _StudyFile(BaseModel):
    splits: _StudySplits
    classes: list[tuple[_Level, _Level, _Level]] = []


class Listed(NamedTuple):
    pairs: list[Pair]
    notes: list[str]
    classes: list[Tag] | None = None


def read_study_list(root: Path, files: list[PurePath]) -> Listed:
    """What the study's dataset_splits.json lists. No pairs where there is none, or the file is of another kind."""
    file = next((file for file in files if file.name.lower() == "dataset_splits.json"), None)
    if file is None:
        return Listed([], [])
    try:
        content = _StudyFile.model_validate(read_json(root / file))
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"])) or "its top"
        return Listed([], [f"Passed over {file}, which differs from the study's lists at {place}."])
    if not any(split.images for _, split in content.splits):
        return Listed([], [f"Passed over {file}, which lists no images."])

    def find(path: str) -> PurePath:
        """Its paths start at the folder where the study ran, which may lie above the file."""
        parts = PurePath(path.replace("\\", "/").lstrip("/")).parts
        for start in range(len(parts)):
            found = file.parent.joinpath(*parts[start:])
            if ".." not in parts[start:] and os.path.isfile(root / found):  # noqa: PTH113 (pathlib fails on long names)
                return found
        raise InputError(
            f"{root / file} lists {printable(path):.500}, which is not there. Restore it, or take it off the list."
        )

    pairs = []
    for name, split in content.splits:
        pairing = pair_up(root, list(map(find, split.images)), list(map(find, split.masks)))
        if not len(split.images) == len(split.masks) == len(pairing.pairs):
            raise InputError(f"{root / file}: the images and masks of '{name}' do not pair up by name.")
        pairs += [Pair(str(image), MaskFile(str(mask)), name) for image, mask in pairing.pairs]
    if twice := [image for image, count in Counter(pair.image for pair in pairs).items() if count > 1]:
        raise InputError(f"{root / file} lists these in two splits: {some(twice)}.")
    return Listed(
        sorted(pairs, key=lambda pair: pair.image),
        [f"Took {len(pairs):,} pairs and their splits from {file}."],
        [Tag("", number, colour) for number, colour in enumerate(content.classes)],
    )


def with_given_splits(root: Path, files: list[PurePath], pairs: list[Pair]) -> Listed:
    listed, notes = _voc_lists(root, files, {fold(PurePath(pair.image).stem) for pair in pairs})

    def split(pair: Pair) -> str | None:
        image = PurePath(pair.image)
        folders = split_of(image.parent) or split_of(PurePath(pair.mask).parent)
        stack = None if pair.page is None else split_of(PurePath(PurePath(pair.mask).stem, image.stem))
        return pair.given_split or listed.get(fold(image.stem)) or folders or stack

    return Listed([replace(pair, given_split=split(pair)) for pair in pairs], notes)


def _voc_lists(root: Path, files: list[PurePath], stems: set[str]) -> tuple[dict[str, str], list[str]]:
    """The split of each stem in VOC's ImageSets/Segmentation/{train,val,test}.txt, and notes."""
    splits, notes = defaultdict(list), []
    for file in files:
        if not fold(str(file)).endswith(tuple(f"imagesets/segmentation/{name}.txt" for name in SPLITS)):
            continue
        lines = dict.fromkeys(line.strip() for line in read_users_text(root / file)[0].splitlines())
        found = {line: _stem_in(fold(line), stems) for line in lines if line}
        for stem in filter(None, found.values()):
            splits[stem].append(file.stem.lower())
        if strays := [printable(line)[:200] for line, stem in found.items() if not stem]:
            notes.append(f"Passed over {len(strays):,} lines of {file} that name no paired image: {some(strays, 3)}.")
    if twice := [f"{stem} in {names[-1]}" for stem, names in splits.items() if len(set(names)) > 1]:
        notes.append(f"The lists give {len(twice):,} images to two splits. Each was kept in one: {some(twice, 3)}.")
    return {stem: names[-1] for stem, names in splits.items()}, notes


def _stem_in(line: str, stems: set[str]) -> str | None:
    """A line is a name, or a path, which that of the mask may follow."""
    for text in (line, line.strip("\"',; \t"), line.split()[0]):
        for name in (text, PureWindowsPath(text).name, PureWindowsPath(text).stem):
            if name in stems:
                return name
    return None
