"""Pairing images with masks by name, never by position.

A word that only one side uses (`rgb`, `_mask`, `gtFine`) gives a file's role. What is left of the path once
those words are gone identifies the frame, and must be equal on both sides.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from segbench_lib._errors import InputError, some
from segbench_lib.data._names import camel_words, fine_words, says_aside, says_image, says_mask, split_of, words
from segbench_lib.data._palettes import CARLA_SETS, TAG_SETS
from segbench_lib.data._pictures import BadPicture, flat_values

Role = frozenset[str]
_CARLA_COLOURS = {tag.colour for name in CARLA_SETS for tag in TAG_SETS[name]}


@dataclass(frozen=True)
class _Named:
    path: PurePath
    role: Role


@dataclass
class Pairing:
    pairs: list[tuple[PurePath, PurePath]]
    passed_over: list[PurePath]  # other renderings of a frame that was paired


def pair_up(root: Path, images: list[PurePath], masks: list[PurePath]) -> Pairing:
    tries = [_buckets(images, masks, cut) for cut in (words, fine_words)]
    buckets = max(tries, key=len)
    mask_ranks: dict[Role, tuple[int, ...]] = {}

    def mask_rank(mask: _Named) -> tuple[int, ...]:
        if mask.role not in mask_ranks:
            mask_ranks[mask.role] = _mask_rank(root / mask.path, mask.role)
        return mask_ranks[mask.role]

    chosen = [(_best(found[0], _image_rank, "images"), _best(found[1], mask_rank, "masks")) for found in buckets]
    roles = {(image.role, mask.role) for image, mask in chosen}
    # sunny/rgb with rainy/seg, where other frames pair by rgb and seg alone, is two orphans and no pair.
    wrong = {(a, b) for a, b in roles if any(c < a and d < b for c, d in roles)}
    # Nor may a frame that lacks its mask fall back on an instance mask, or its image on a depth map.
    offered = [(image, mask) for found in buckets for image in found[0] for mask in found[1]]
    losers = {(image.role, mask.role) for image, mask in set(offered) - set(chosen)}
    pairs = [(image.path, mask.path) for image, mask in chosen if (image.role, mask.role) not in wrong | losers]
    used = {path for pair in pairs for path in pair}
    others = {
        named.path
        for found, (image, _) in zip(buckets, chosen, strict=True)
        if image.path in used
        for named in (*found[0], *found[1])
    }
    return Pairing(pairs, sorted(others - used))


def _buckets(
    images: list[PurePath], masks: list[PurePath], cut: Callable[[str], list[str]]
) -> list[tuple[list[_Named], list[_Named]]]:
    """The images and masks that name the same frame, for each frame that has both."""
    sides = (images, masks)
    stems = [[cut(file.stem) for file in side] for side in sides]
    folders = [[camel_words(str(file.parent)) for file in side] for side in sides]
    stem_roles, folder_roles = _one_sided(stems, least=2), _one_sided(folders, least=1)
    both_split = all(any(split_of(file.parent) for file in side) for side in sides)
    buckets: dict[object, tuple[list[_Named], list[_Named]]] = defaultdict(lambda: ([], []))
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
    return (not any(map(says_aside, parts)), any(map(says_image, parts)), -len(image.role))


def _mask_rank(path: Path, role: Role) -> tuple[int, ...]:
    try:
        values = flat_values(path)
    except BadPicture:
        values = None
    colours = {value.colour for value in values or () if value.colour and len(set(value.colour)) > 1}
    # CARLA's colours name their classes, where its ids fit several tag sets. Elsewhere ids are safer.
    names_itself = bool(colours) and colours <= _CARLA_COLOURS and not role & {"gtfine", "gtcoarse"}
    parts = _parts(role)
    return (
        not any(map(says_aside, parts)),
        values is not None,
        names_itself,
        not any(green or blue for _, green, blue in colours),
        any(map(says_mask, parts)),
        "gtcoarse" not in role,
    )


def _best(options: list[_Named], rank: Callable[[_Named], tuple[int, ...]], key: str) -> _Named:
    if len(options) == 1:
        return options[0]
    top = max(map(rank, options))
    best = [option for option in options if rank(option) == top]
    if len(best) > 1:
        raise InputError(
            f"These could each be the {key[:-1]} of one frame: {some(option.path for option in best)}.\n"
            f"Say which to use with --set {key}=FOLDER, or a pattern such as --set '{key}=*{best[0].path.suffix}'."
        )
    return best[0]
