"""The splits that came with a dataset: in its folders' names, in VOC's lists, or in the study's own file."""

from collections import Counter
from dataclasses import replace
from pathlib import Path, PurePath
from typing import NamedTuple

from segbench_lib._errors import InputError, some
from segbench_lib._files import read_json, read_users_text
from segbench_lib.data._labels import MaskFile, Pair
from segbench_lib.data._names import fold, split_of
from segbench_lib.data._pairing import pair_up
from segbench_lib.data._palettes import Tag

SPLITS = ("train", "val", "test")


class StudyList(NamedTuple):
    file: PurePath
    pairs: list[Pair]
    classes: list[Tag]


def with_given_splits(root: Path, files: list[PurePath], pairs: list[Pair]) -> list[Pair]:
    listed = _voc_lists(root, files)

    def split(pair: Pair) -> str | None:
        image = PurePath(pair.image)
        folders = split_of(image.parent) or split_of(PurePath(pair.mask).parent)
        stack = None if pair.page is None else split_of(PurePath(PurePath(pair.mask).stem, image.stem))
        return pair.given_split or listed.get(fold(image.stem)) or folders or stack

    return [replace(pair, given_split=split(pair)) for pair in pairs]


def _voc_lists(root: Path, files: list[PurePath]) -> dict[str, str]:
    """The split of each name in VOC's ImageSets/Segmentation/{train,val,test}.txt."""
    return {
        fold(line.strip()): file.stem.lower()
        for file in files
        if fold(str(file)).endswith(tuple(f"imagesets/segmentation/{name}.txt" for name in SPLITS))
        for line in read_users_text(root / file)[0].splitlines()
    }


def read_study_list(root: Path, files: list[PurePath]) -> StudyList | None:
    """What the study's dataset_splits.json lists. None where there is none, or the file is of another kind."""
    file = next((file for file in files if file.name.lower() == "dataset_splits.json"), None)
    if file is None:
        return None
    content = read_json(root / file)
    try:
        splits = {name: content["splits"][name] for name in SPLITS if name in content["splits"]}
        listed = [(name, split["images"], split["masks"]) for name, split in splits.items()]
        colours = [(int(red), int(green), int(blue)) for red, green, blue in content.get("classes", [])]
    except (KeyError, TypeError, ValueError, AttributeError):
        return None
    if not any(images for _, images, _ in listed):
        return None

    def find(path: str) -> str:
        """Its paths start at the folder where the study ran, which may lie above the file."""
        parts = PurePath(str(path).replace("\\", "/").lstrip("/")).parts
        for start in range(len(parts)):
            if ".." not in parts[start:] and (root / (found := file.parent.joinpath(*parts[start:]))).is_file():
                return str(found)
        raise InputError(f"{root / file} lists {path}, which is not there. Restore it, or take it off the list.")

    pairs = []
    for name, images, masks in listed:
        pairing = pair_up(root, [PurePath(find(path)) for path in images], [PurePath(find(path)) for path in masks])
        if not len(images) == len(masks) == len(pairing.pairs):
            raise InputError(f"{root / file}: the images and masks of '{name}' do not pair up by name.")
        pairs += [Pair(str(image), MaskFile(str(mask)), name) for image, mask in pairing.pairs]
    if twice := [image for image, count in Counter(pair.image for pair in pairs).items() if count > 1]:
        raise InputError(f"{root / file} lists these in two splits: {some(twice)}.")
    classes = [Tag("", number, colour) for number, colour in enumerate(colours)]
    return StudyList(file, sorted(pairs, key=lambda pair: pair.image), classes)
