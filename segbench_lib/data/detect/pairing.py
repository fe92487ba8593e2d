"""Choosing each frame's image and mask: by name, and by position only on request."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import chain, product
from pathlib import Path, PurePath
from typing import NamedTuple

from segbench_lib.data.classes import CARLA_SETS, TAG_SETS
from segbench_lib.data.detect.ambiguity import ambiguous, find_ambiguous_masks
from segbench_lib.data.detect.grouping import FrameFile, FrameGroup, Role, group_by_folder, group_by_name
from segbench_lib.data.detect.names import (
    AUXILIARY,
    IMAGE,
    MASK,
    fine_words,
    fold,
    mentions,
    natural_order,
    split_of,
    without,
)
from segbench_lib.data.formats.mask_files import values_if_mask
from segbench_lib.data.pictures import BadFile
from segbench_lib.data.spec import Files
from segbench_lib.errors import InputError, some

_CARLA_COLOURS = {tag.colour for name in CARLA_SETS for tag in TAG_SETS[name]}
Rank = tuple[int, ...]  # higher is better


class Pairing(NamedTuple):
    """Images with their masks."""

    pairs: list[tuple[PurePath, PurePath]]  # an image comes more than once only where its masks are merged
    passed_over: Files  # other renderings of a frame that was paired


def pair_by_position(images: Files, masks: Files) -> Pairing:
    """Pair the first image with the first mask, and so on. A gap would shift the rest, so counts must agree."""

    def order(file: PurePath) -> tuple[list[tuple[int, str]], ...]:
        """Sort folder by folder."""
        return natural_order(str(file.parent)), natural_order(file.name)

    def describe(counts: Counter[PurePath]) -> str:
        """Say how many files each folder holds."""
        return some((f"{count:,} in {folder}" for folder, count in counts.items()), 4)

    images = sorted(images, key=order)
    masks = sorted(masks, key=order)
    image_counts = Counter(file.parent for file in images)
    mask_counts = Counter(file.parent for file in masks)
    if images and masks and list(image_counts.values()) != list(mask_counts.values()):
        raise InputError(
            f"pair_by=position needs as many masks as images, folder by folder.\n  Images: {describe(image_counts)}\n"
            f"  Masks: {describe(mask_counts)}\nName one folder of each with --set images=FOLDER --set masks=FOLDER."
        )
    return Pairing(list(zip(images, masks, strict=False)), [])


def pair_by_name(root: Path, images: Files, masks: Files, merge: bool = False) -> Pairing:
    """Pair each image with its one mask or, if they are to be merged, with all of them."""
    groups = group_by_name(images, masks)
    if len(groups) < len(images):
        groups = max(groups, group_by_folder(images, masks), key=len)
    spare = without(masks, (mask.path for group in groups for mask in group.masks))
    extra_masks = _extra_masks(images, spare, groups)
    # Masks that are named by another rule than the others form groups only when they are tried alone.
    spare = without(spare, chain(*extra_masks.values()))
    all_groups = groups + (group_by_name(images, spare) if len(spare) > 1 else [])
    chooser = _Chooser(root, images, masks)

    if merge:
        pairs = []
        for group in all_groups:
            image = chooser.image(group).path
            wanted = [mask for mask in group.masks if not _role_mentions(mask, AUXILIARY)] or group.masks
            pairs += [(image, mask.path) for mask in wanted]
        for image, extra in extra_masks.items():
            pairs += [(image, mask) for mask in extra]
        return Pairing(pairs, [])

    mask_of, passed_over = _choose_pairs(groups, chooser)
    for image, extra in extra_masks.items():
        several = [mask_of[image], *extra] if image in mask_of else extra
        if len(several) > 1:
            raise chooser.ambiguous_masks(several)
    doubt = find_ambiguous_masks(root, mask_of, all_groups)
    if doubt:
        raise chooser.ambiguous_masks(doubt)
    return Pairing(list(mask_of.items()), passed_over)


class _Chooser:
    """Picks among the images or the masks of one frame, or stops with the setting for each."""

    def __init__(self, root: Path, images: Files, masks: Files):
        self.root = root
        self.images = images
        self.masks = masks
        self.mask_ranks: dict[Role, Rank] = {}

    def image(self, group: FrameGroup) -> FrameFile:
        """Choose the frame's image."""
        best = _best(group.images, _rank_image)
        if len(best) == 1:
            return best[0]
        options = [image.path for image in best]
        raise ambiguous(
            self.root, "images", options, self.images, self.masks, lambda taken: len(group_by_name(taken, self.masks))
        )

    def mask(self, group: FrameGroup) -> FrameFile:
        """Choose the frame's mask."""
        best = _best(group.masks, self._rank_mask)
        if len(best) == 1:
            return best[0]
        # Folders inside that of the masks hold the same labels again, a class each.
        outer = min(group.masks, key=lambda mask: len(mask.path.parts))
        inner = [mask for mask in group.masks if outer.path.parent in mask.path.parent.parents]
        if len(inner) == len(group.masks) - 1 > 1:
            return outer
        raise self.ambiguous_masks([mask.path for mask in best])

    def ambiguous_masks(self, options: Files) -> InputError:
        """Make the refusal for several masks of one frame."""
        return ambiguous(
            self.root, "masks", options, self.masks, self.images, lambda taken: len(group_by_name(self.images, taken))
        )

    def _rank_mask(self, mask: FrameFile) -> Rank:
        """Rank a mask among those of its frame. That takes decoding it, so one file stands for all of its role."""
        if mask.role not in self.mask_ranks:
            try:
                values = values_if_mask(self.root / mask.path)
            except BadFile:
                values = None
            colours = {value.colour for value in values or () if value.colour and not value.is_grey}
            # CARLA's colours name their classes, whereas its ids fit several tag sets. Elsewhere ids are safer.
            has_carla_colours = bool(colours) and colours <= _CARLA_COLOURS and not mask.role & {"gtfine", "gtcoarse"}
            has_ids = not any(green or blue for _, green, blue in colours)
            self.mask_ranks[mask.role] = (
                not _role_mentions(mask, AUXILIARY),
                values is not None,
                has_carla_colours,
                has_ids,
                _role_mentions(mask, MASK),
                "gtcoarse" not in mask.role,
            )
        return self.mask_ranks[mask.role]


def _choose_pairs(groups: list[FrameGroup], chooser: _Chooser) -> tuple[dict[PurePath, PurePath], Files]:
    """Return each image's mask, and the other files of the frames that were paired."""
    chosen = [(chooser.image(group), chooser.mask(group)) for group in groups]
    roles = {(image.role, mask.role) for image, mask in chosen}
    # sunny/rgb with rainy/seg, where other frames pair by rgb and seg alone, is two orphans and no pair.
    unwanted = {
        (image_role, mask_role)
        for image_role, mask_role in roles
        if any(other_image < image_role and other_mask < mask_role for other_image, other_mask in roles)
    }
    # Nor may a frame that lacks its mask fall back on an instance mask, or its image on a depth map.
    for group, choice in zip(groups, chosen, strict=True):
        unwanted.update((image.role, mask.role) for image, mask in product(*group) if (image, mask) != choice)

    mask_of = {}
    passed_over: set[PurePath] = set()
    for group, (image, mask) in zip(groups, chosen, strict=True):
        if (image.role, mask.role) not in unwanted:
            mask_of[image.path] = mask.path
            passed_over.update(file.path for file in chain(*group) if file not in (image, mask))
    return mask_of, sorted(passed_over)


def _best(options: list[FrameFile], rank: Callable[[FrameFile], Rank]) -> list[FrameFile]:
    """Return the options that tie for the highest rank."""
    if len(options) == 1:
        return options
    top = max(map(rank, options))
    return [option for option in options if rank(option) == top]


def _rank_image(image: FrameFile) -> Rank:
    """Rank an image among those of its frame."""
    return not _role_mentions(image, AUXILIARY), _role_mentions(image, IMAGE), -len(image.role)


def _role_mentions(file: FrameFile, meaning: re.Pattern[str]) -> bool:
    """Tell whether a word of a file's role has some meaning."""
    return mentions(fine_words(" ".join(file.role)), meaning)


def _extra_masks(images: Files, spare: Files, groups: list[FrameGroup]) -> dict[PurePath, Files]:
    """Find each image's spare masks: those named like it or like its mask, with more at the end, as 7_mask_2.png."""
    if not spare:
        return {}
    # The images that a stem leads to, within a split (for their own stems) or a folder (for their masks').
    owners: dict[tuple[object, str], Files] = defaultdict(list)
    for image in images:
        stem = fold(image.stem)
        start, _, last_word = stem.rpartition("_")
        owners[split_of(image.parent), start if start and IMAGE.fullmatch(last_word) else stem].append(image)
    paired = set()
    for group in groups:
        image = max(group.images, key=_rank_image).path
        paired.add(image)
        for path, role in group.masks:
            stem = fold(path.stem)
            ending = re.search(r"[\W_]+(\d+)$", stem)
            if ending and ending[1] in role:  # as in 7_mask_1, where nearly all end in 1
                stem = stem[: ending.start()]
            owners[path.parent, stem] = [image]

    image_forms = {_form(image.stem) for image in images}
    extra_masks = defaultdict(list)
    for mask in spare:
        stem = fold(mask.stem)
        word_ends = [word.end() for word in re.finditer(r"\d+|[^\W\d_]+|\)", stem)]
        for end in reversed(word_ends):  # the longest start that has one owner decides
            found = owners.get((mask.parent, stem[:end])) or owners.get((split_of(mask.parent), stem[:end]), [])
            if len(found) != 1:
                continue
            image = found[0]
            rest = stem[end:]
            # Where images are named like that too, it is the mask of one that is missing.
            is_orphan = _form(rest) and _form(image.stem) + _form(rest) in image_forms
            folder = mask.parent.name if image in paired else ""
            if rest and not is_orphan and not mentions(fine_words(f"{folder} {rest}"), AUXILIARY):
                extra_masks[image].append(mask)
            break
    return extra_masks


def _form(stem: str) -> tuple[str, ...]:
    """Return the pattern of a name, without its numbers and mask words: img_7_mask gives img and #."""
    return tuple("#" if word.isdigit() else word for word in fine_words(stem) if not MASK.fullmatch(word))
