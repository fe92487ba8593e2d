"""Telling masks from images, and pairing them: by name, and by position only on request.

A word that only one side uses (`rgb`, `_mask`, `gtFine`) gives a file's role. What is left of the path once
those words are gone identifies the frame, and must be equal on both sides.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from segbench_lib.data._masks import flat_values
from segbench_lib.data._names import (
    ASIDE,
    IMAGE,
    MASK,
    camel_words,
    fine_words,
    fold,
    matching,
    natural_order,
    says,
    split_of,
    words,
)
from segbench_lib.data._palettes import CARLA_SETS, TAG_SETS
from segbench_lib.data._pictures import BadFile, in_threads
from segbench_lib.data._rivals import doubtful_rival, undecided
from segbench_lib.errors import InputError, some

Role = frozenset[str]
_CARLA_COLOURS = {tag.colour for name in CARLA_SETS for tag in TAG_SETS[name]}


def assign_roles(
    root: Path, files: list[PurePath], images: str | None, masks: str | None
) -> tuple[list[PurePath], list[PurePath]]:
    """The images and the masks among `files`. The settings `images` and `masks` override the guess."""
    chosen_masks = matching(files, masks) if masks else None
    chosen_images = matching(files, images) if images else None
    if chosen_masks is not None and chosen_images is not None:
        inner_images = set(chosen_images) < set(chosen_masks)  # the narrower setting wins an overlap
        taken = set(chosen_images if inner_images else chosen_masks)
        if inner_images:
            return chosen_images, [file for file in chosen_masks if file not in taken]
        return [file for file in chosen_images if file not in taken], chosen_masks
    guessed = _guess_masks(root, files)
    taken = set(chosen_masks or chosen_images or ())
    rest = [file for file in files if file not in taken]
    return (
        chosen_images or [file for file in rest if file not in guessed],
        chosen_masks or [file for file in rest if file in guessed],
    )


def _guess_masks(root: Path, files: list[PurePath]) -> set[PurePath]:
    folder_words = {folder: fine_words(str(folder)) for folder in {file.parent for file in files}}
    stem_words = {file: [word for word in fine_words(file.stem) if not word.isdigit()] for file in files}
    uses = Counter(word for file in files for word in {*folder_words[file.parent], *stem_words[file]})

    # Files named alike are one series, judged by a few of them. Episodes that differ by a number join up.
    series = defaultdict(list)
    for file in files:
        folder = re.sub(r"\d+", "#", str(file.parent)) if len(folder_words) > 20 else str(file.parent)
        ends = stem_words[file][:1] + stem_words[file][-1:]
        rare = [word for word in stem_words[file] if MASK.fullmatch(word)]
        common = [word for word in ends if uses[word] >= max(2, len(files) / 20)]
        series[(folder, file.suffix.lower(), *common, *rare)].append(file)

    def is_mask(file: PurePath) -> bool | None:
        # A word that nearly every file carries, such as a root called seg_data, says nothing.
        levels = [
            [word for word in fine_words(part) if uses[word] < 0.9 * len(files)]
            for part in (file.stem, *reversed(file.parent.parts))
        ]
        hints = [says(level, MASK) for level in levels if says(level, MASK, IMAGE)]
        try:
            flat = flat_values(root / file) is not None
        except BadFile:
            return hints[0] if hints else None  # refused later, by name, if it is part of a pair
        if flat:
            return any(hints) or not hints
        return bool(hints) and hints[0]

    def masks_in(members: list[PurePath]) -> list[PurePath]:
        samples = {members[0], members[min(1, len(members) - 1)], members[len(members) // 2], members[-1]}
        verdicts = {is_mask(file) for file in samples} - {None}
        if len(verdicts) == 2:
            return [file for file in members if is_mask(file)]
        return members if verdicts == {True} else []

    return {file for found in in_threads(masks_in, series.values()) for file in found}


@dataclass(frozen=True)
class _Named:
    path: PurePath
    role: Role


Bucket = tuple[list[_Named], list[_Named]]  # the images and the masks of one frame


@dataclass
class Pairing:
    pairs: list[tuple[PurePath, PurePath]]  # an image comes more than once only where its masks are merged
    passed_over: list[PurePath]  # other renderings of a frame that was paired


def pair_up(root: Path, images: list[PurePath], masks: list[PurePath], merge: bool = False) -> Pairing:
    buckets = _by_name(images, masks)
    if len(buckets) < len(images):
        buckets = max(buckets, _by_folder(images, masks), key=len)
    placed = {mask.path for found in buckets for mask in found[1]}
    spare = [mask for mask in masks if mask not in placed]
    further = _further_masks(images, spare, buckets)
    # Masks that are named by another rule than the others pair up only when they are tried alone.
    attached = {mask for more in further.values() for mask in more}
    second = _by_name(images, loose) if len(loose := [mask for mask in spare if mask not in attached]) > 1 else []
    chooser = _Chooser(root, images, masks)
    if merge:
        pairs = [
            (chooser.image(found[0]).path, mask.path)
            for found in (*buckets, *second)
            for mask in [mask for mask in found[1] if not says(_parts(mask.role), ASIDE)] or found[1]
        ]
        return Pairing(pairs + [(image, mask) for image, more in further.items() for mask in more], [])

    chosen = [(chooser.image(found[0]), chooser.mask(found[1])) for found in buckets]
    unwanted = _unwanted_roles(buckets, chosen)
    mask_of = {image.path: mask.path for image, mask in chosen if (image.role, mask.role) not in unwanted}
    for image, more in further.items():
        if len(several := [mask_of[image], *more] if image in mask_of else more) > 1:
            raise chooser.rival_masks(several)

    rivals: dict[PurePath, list[PurePath]] = defaultdict(list)
    for found in (*buckets, *second):
        for image in (named.path for named in found[0] if named.path in mask_of):
            rivals[image] += [mask.path for mask in found[1] if mask.path != mask_of[image]]
    if doubt := doubtful_rival(root, [(image, mask_of[image], others) for image, others in rivals.items() if others]):
        raise chooser.rival_masks(doubt)

    others = {
        named.path
        for found, (image, _) in zip(buckets, chosen, strict=True)
        if image.path in mask_of
        for named in (*found[0], *found[1])
    }
    return Pairing(list(mask_of.items()), sorted(others - {*mask_of, *mask_of.values()}))


class _Chooser:
    """Picks among the images or the masks of one frame, or stops with the setting for each."""

    def __init__(self, root: Path, images: list[PurePath], masks: list[PurePath]):
        self._root = root
        self._images = images
        self._masks = masks
        self._ranks: dict[Role, tuple[int, ...]] = {}  # a rank reads a file, so one stands for its role

    def image(self, options: list[_Named]) -> _Named:
        if len(tied := _best(options, _image_rank)) == 1:
            return tied[0]
        paths, sides = [option.path for option in tied], (self._images, self._masks)
        raise undecided(self._root, "images", paths, sides, lambda taken: len(_by_name(taken, self._masks)))

    def mask(self, options: list[_Named]) -> _Named:
        if len(tied := _best(options, self._rank)) == 1:
            return tied[0]
        # Folders inside that of the masks hold the same labels again, a class each.
        outer = min(options, key=lambda option: len(option.path.parts))
        inner = [option for option in options if outer.path.parent in option.path.parent.parents]
        if len(inner) == len(options) - 1 > 1:
            return outer
        raise self.rival_masks([option.path for option in tied])

    def rival_masks(self, paths: list[PurePath]) -> InputError:
        sides = (self._masks, self._images)
        return undecided(self._root, "masks", paths, sides, lambda taken: len(_by_name(self._images, taken)))

    def _rank(self, mask: _Named) -> tuple[int, ...]:
        if mask.role not in self._ranks:
            self._ranks[mask.role] = _mask_rank(self._root / mask.path, mask.role)
        return self._ranks[mask.role]


def _best(options: list[_Named], rank: Callable[[_Named], tuple[int, ...]]) -> list[_Named]:
    if len(options) == 1:
        return options
    top = max(map(rank, options))
    return [option for option in options if rank(option) == top]


def _unwanted_roles(buckets: list[Bucket], chosen: list[tuple[_Named, _Named]]) -> set[tuple[Role, Role]]:
    roles = {(image.role, mask.role) for image, mask in chosen}
    # sunny/rgb with rainy/seg, where other frames pair by rgb and seg alone, is two orphans and no pair.
    wrong = {(a, b) for a, b in roles if any(c < a and d < b for c, d in roles)}
    # Nor may a frame that lacks its mask fall back on an instance mask, or its image on a depth map.
    offered = [(image, mask) for found in buckets for image in found[0] for mask in found[1]]
    losers = {(image.role, mask.role) for image, mask in set(offered) - set(chosen)}
    return wrong | losers


def pair_by_position(images: list[PurePath], masks: list[PurePath]) -> Pairing:
    """The first image with the first mask, and so on. One missing file would shift the rest, so counts must agree."""
    sides = [
        sorted(side, key=lambda file: (natural_order(str(file.parent)), natural_order(file.name)))
        for side in (images, masks)
    ]
    counts = [Counter(file.parent for file in side) for side in sides]
    if images and masks and list(counts[0].values()) != list(counts[1].values()):
        told = [some([f"{count:,} in {folder}" for folder, count in side.items()], 4) for side in counts]
        raise InputError(
            f"pair_by=position needs as many masks as images, folder by folder.\n  Images: {told[0]}\n"
            f"  Masks: {told[1]}\nName one folder of each with --set images=FOLDER --set masks=FOLDER."
        )
    return Pairing(list(zip(*sides, strict=False)), [])


def _by_name(images: list[PurePath], masks: list[PurePath]) -> list[Bucket]:
    buckets = max((_buckets(images, masks, cut) for cut in (words, fine_words)), key=len)
    return buckets or _buckets(images, masks, words, numbered_folders=True)


def _by_folder(images: list[PurePath], masks: list[PurePath]) -> list[Bucket]:
    """A file for each object, in a folder that bears its image's name or lies beside that image alone."""
    named, beneath = defaultdict(list), defaultdict(list)
    for image in images:
        named[split_of(image.parent), fold(image.stem)].append(image)
        for folder in image.parents[:-1]:
            beneath[folder].append(image)
    owned = defaultdict(list)
    for mask in masks:
        options = [
            named.get((split_of(mask.parent), fold(folder.name))) or beneath.get(folder) for folder in mask.parents
        ]
        if len(owners := next(filter(None, options), [])) == 1:
            owned[owners[0]].append(_Named(mask, Role()))
    has_several = any(len(own) > 1 for own in owned.values())
    return [([_Named(image, Role())], own) for image, own in owned.items()] if has_several else []


def _further_masks(
    images: list[PurePath], spare: list[PurePath], buckets: list[Bucket]
) -> dict[PurePath, list[PurePath]]:
    """For each image, the spare masks whose name is its own or its mask's with more at the end: 7_mask_2.png."""
    if not spare:
        return {}

    def form(text: str) -> tuple[str, ...]:
        return tuple("#" if word.isdigit() else word for word in fine_words(text) if not MASK.fullmatch(word))

    forms = {form(image.stem) for image in images}
    owners: dict[tuple[object, str], list[PurePath]] = defaultdict(list)
    for image in images:
        start, _, last = (stem := fold(image.stem)).rpartition("_")
        owners[split_of(image.parent), start if start and IMAGE.fullmatch(last) else stem].append(image)
    paired = set()
    for found in buckets:
        paired.add(image := max(found[0], key=_image_rank).path)
        for named in found[1]:
            stem = fold(named.path.stem)
            ending = re.search(r"[\W_]+(\d+)$", stem)  # as in 7_mask_1, where nearly all end in 1
            owners[named.path.parent, stem[: ending.start()] if ending and ending[1] in named.role else stem] = [image]
    further = defaultdict(list)
    for mask in spare:
        stem = fold(mask.stem)
        for end in reversed([word.end() for word in re.finditer(r"\d+|[^\W\d_]+|\)", stem)]):
            own = owners.get((mask.parent, stem[:end])) or owners.get((split_of(mask.parent), stem[:end]), [])
            if len(own) == 1:
                # Where images are named like that too, it is the mask of one that is missing.
                is_orphan = form(stem[end:]) and form(own[0].stem) + form(stem[end:]) in forms
                told = f"{mask.parent.name if own[0] in paired else ''} {stem[end:]}"
                if stem[end:] and not is_orphan and not says(fine_words(told), ASIDE):
                    further[own[0]].append(mask)
                break
    return further


def _buckets(
    images: list[PurePath], masks: list[PurePath], cut: Callable[[str], list[str]], numbered_folders: bool = False
) -> list[Bucket]:
    """The images and masks that name the same frame, for each frame that has both."""
    sides = (images, masks)
    stems = [[cut(file.stem) for file in side] for side in sides]
    folders = [[camel_words(str(file.parent)) for file in side] for side in sides]
    stem_roles, folder_roles = _one_sided(stems, least=2), _one_sided(folders, least=1)
    if numbered_folders:  # masks/0/ and v1.2/, where the number is no episode's
        folder_roles[1] |= {word for folder in folders[1] for word in folder}.difference(*folders[0])
    both_split = all(any(split_of(file.parent) for file in side) for side in sides)
    buckets: dict[object, Bucket] = defaultdict(lambda: ([], []))
    for side, files in enumerate(sides):
        in_stem, in_folder = stem_roles[side], folder_roles[side]
        for file, stem, folder in zip(files, stems[side], folders[side], strict=True):
            frame = (
                tuple(word for word in stem if word not in in_stem),
                _in_order(word for word in folder if word not in in_folder),
                split_of(file.parent) if both_split else None,
            )
            role = in_stem.intersection(stem) | in_folder.intersection(folder)
            buckets[frame][side].append(_Named(file, frozenset(role)))
    return [found for found in buckets.values() if all(found)]


def _in_order(folder_words: Iterable[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Numbers keep their order (1/2 is not 2/1); words may move or repeat (train/images, masks/train)."""
    kept = list(folder_words)
    return tuple(word for word in kept if word.isdigit()), frozenset(kept)


def _one_sided(sides: Sequence[Sequence[Sequence[str]]], least: int) -> list[set[str]]:
    uses = [Counter(word for name in side for word in set(name)) for side in sides]
    return [
        {
            word
            for word, count in uses[own].items()
            if uses[1 - own][word] * 20 < count  # a stray file on the other side changes nothing
            # A number is a frame's own, unless nearly every file has it.
            and count >= (max(3, 0.9 * len(sides[own])) if word.isdigit() else min(least, len(sides[own])))
        }
        for own in (0, 1)
    ]


def _parts(role: Role) -> list[str]:
    return [part for word in role for part in fine_words(word)]


def _image_rank(image: _Named) -> tuple[int, ...]:
    parts = _parts(image.role)
    return (not says(parts, ASIDE), says(parts, IMAGE), -len(image.role))


def _mask_rank(path: Path, role: Role) -> tuple[int, ...]:
    try:
        values = flat_values(path)
    except BadFile:
        values = None
    colours = {value.colour for value in values or () if value.colour and len(set(value.colour)) > 1}
    # CARLA's colours name their classes, where its ids fit several tag sets. Elsewhere ids are safer.
    names_itself = bool(colours) and colours <= _CARLA_COLOURS and not role & {"gtfine", "gtcoarse"}
    parts = _parts(role)
    return (
        not says(parts, ASIDE),
        values is not None,
        names_itself,
        not any(green or blue for _, green, blue in colours),
        says(parts, MASK),
        "gtcoarse" not in role,
    )
