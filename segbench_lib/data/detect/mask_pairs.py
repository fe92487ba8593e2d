"""Filling a Layout with mask files, which may be TIFF stacks, parts to merge, or numbered folder by folder."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePath
from statistics import median

import numpy as np

from segbench_lib.data.classes import TAG_SETS
from segbench_lib.data.detect.class_tables import find_tables, read_table
from segbench_lib.data.detect.names import MASK, fold, without, words
from segbench_lib.data.detect.pairing import pair_by_name, pair_by_position
from segbench_lib.data.formats.mask_files import MaskFile, OwnNumbering
from segbench_lib.data.formats.merged_masks import Merged
from segbench_lib.data.pictures import BadFile, read_header
from segbench_lib.data.spec import Files, Layout, Pair
from segbench_lib.errors import InputError, some
from segbench_lib.params.schema import DataSettings

BY_POSITION = "Caution: no name confirms that a mask belongs to its image. Look at the samples (setting: pair_by)."


def add_mask_pairs(layout: Layout, images: Files, masks: Files, params: DataSettings) -> None:
    """Fill an empty layout with the images and masks that pair up, if any do."""
    if params.pair_by == "position":
        pairs, passed_over = pair_by_position(images, masks)
    else:
        pairs, passed_over = pair_by_name(layout.root, images, masks, merge=bool(params.merge_masks))
    if not pairs:
        return
    if params.merge_masks:
        layout.pairs = _merge(pairs, params.merge_masks)
        layout.label_format = "merged mask files"
        layout.class_names = []
    else:
        layout.pairs = [Pair(str(image), MaskFile(str(mask))) for image, mask in pairs]

    notes = layout.notes
    image, mask = min(pairs, key=lambda pair: str(pair[0]))
    notes.append(
        f"Paired {len(layout.pairs):,} images with masks by {params.pair_by}, such as {image} with {mask} "
        "(settings: images, masks)."
    )
    if params.pair_by == "position":
        notes.append(BY_POSITION)
    if params.merge_masks:
        notes.append(f"Merged {len(pairs):,} mask files as {params.merge_masks} (setting: merge_masks).")
    if passed_over:
        notes.append(f"Passed over other pictures of the same frames: {some(passed_over, 3)}.")
    used = set(chain(passed_over, *pairs))
    layout.leave_out("images with no mask", list(map(str, without(images, used))))
    layout.leave_out("masks with no image", list(map(str, without(masks, used))))


def _merge(pairs: list[tuple[PurePath, PurePath]], merge_as: str) -> list[Pair]:
    """Join each image's masks. A class is named by the words of a mask's path that its image and some masks lack."""
    own_words = [Counter(words(str(mask.with_suffix("")))) - Counter(words(str(image))) for image, mask in pairs]
    in_all = set(own_words[0]).intersection(*own_words)
    parts_of = defaultdict(list)
    uses: Counter[str] = Counter()
    for (image, mask), mask_words in zip(pairs, own_words, strict=True):
        name = "object"
        if merge_as == "classes":
            name = " ".join(word for word in mask_words if word not in in_all and not MASK.fullmatch(word)) or "mask"
        parts_of[str(image)].append((str(mask), name))
        uses[name] += 1
    if len(uses) > max(2, len(parts_of)) and median(uses.values()) == 1:
        raise InputError(f"The masks' names give no classes ({some(uses, 3)}). Merge them with merge_masks=objects.")
    return [Pair(image, Merged(parts[0][0], tuple(parts))) for image, parts in parts_of.items()]


def detect_black_on_white(layout: Layout, params: DataSettings) -> None:
    """Take black for the objects where masks to be merged are mostly white, and overlap in white far more."""
    if params.mask_encoding != "auto":
        return
    root = layout.root
    merged = [pair.labels for pair in layout.pairs if isinstance(pair.labels, Merged)]
    merged.sort(key=lambda labels: -len(labels.parts))
    pixels = white_lead = white_overlap = black_overlap = 0
    for labels in merged[:: len(merged) // 8 + 1]:
        # For each pixel, how many of the parts show it in white, and how many in black.
        whites = sum(labels.white_areas(root, "auto"), np.zeros(labels.size(root)[::-1], np.int32))
        blacks = len(labels.parts) - whites
        pixels += whites.size
        white_lead += int((whites - blacks).sum())
        white_overlap += int((whites > 1).sum())
        black_overlap += int((blacks > 1).sum())
    if white_lead <= 0.1 * pixels:  # classes that share out the whole image come to about 0
        return
    if white_overlap <= 10 * black_overlap:
        raise InputError(
            f"Masks such as {root / merged[0].file} are mostly white, so either tone could mark the objects.\n"
            "  If white does: --set mask_encoding=two-tone\n  If black does, invert the files."
        )
    for number, pair in enumerate(layout.pairs):
        if isinstance(pair.labels, Merged):
            layout.pairs[number] = replace(pair, labels=replace(pair.labels, is_black_on_white=True))
    layout.notes.append(
        "Took black for the objects, as the masks overlap in white (for white, set mask_encoding=two-tone)."
    )


def open_stacks(layout: Layout) -> None:
    """Turn each pair of TIFF stacks into a pair for each page."""
    pairs = []
    stacks = 0
    for pair in layout.pairs:
        mask_pages = _pages(layout.root, pair.mask) if isinstance(pair.labels, MaskFile) else [0]
        if len(mask_pages) == 1:
            pairs.append(pair)
            continue
        image_pages = _pages(layout.root, pair.image)
        if len(image_pages) != len(mask_pages):
            raise BadFile(
                "differ from their masks in the number of pages. Save one page a slice in both",
                f"{pair.image} has {len(image_pages)} but {pair.mask} has {len(mask_pages)}",
            )
        for image_page, mask_page in zip(image_pages, mask_pages, strict=True):
            pairs.append(Pair(pair.image, MaskFile(pair.mask, mask_page), page=image_page))
        stacks += 1
    if stacks:
        layout.notes.append(f"Took each page of {stacks:,} TIFF stacks for a frame, which makes {len(pairs):,}.")
    layout.pairs = pairs


def _pages(root: Path, file: str) -> Sequence[int]:
    """List a file's pages. Only TIFF files are opened."""
    return read_header(root / file).pages if file.lower().endswith((".tif", ".tiff")) else [0]


def use_folder_tables(layout: Layout, params: DataSettings) -> None:
    """Where folders number their classes differently, have each mask read with the class table nearest to it."""
    if layout.class_names is not None or params.classes in ("data", *TAG_SETS) or params.mask_encoding == "nonzero":
        return
    table_in = {file.parent: file for file in reversed(find_tables(layout.root, layout.other_files))}
    if len(table_in) < 2:
        return
    # A table in train/meta/ is that of train/, if no other lies beneath train/.
    tables_beneath = Counter(parent for folder in table_in for parent in folder.parents)
    for file in list(table_in.values()):
        for parent in file.parents:
            if tables_beneath[parent] == 1:
                table_in.setdefault(parent, file)

    nearest = []
    for pair in layout.pairs:
        above = [table_in[folder] for folder in PurePath(pair.mask).parents if folder in table_in]
        nearest.append(above[0] if above else None)
    tables = {file: tuple(read_table(layout.root / file).tags) for file in dict.fromkeys(nearest) if file}
    meanings = [{(tag.id, tag.colour, fold(tag.name)) for tag in tags} for tags in tables.values()]
    if not meanings or set().union(*meanings) in meanings:  # one table holds all the others
        return

    for number, (pair, table) in enumerate(zip(layout.pairs, nearest, strict=True)):
        if table is None or not isinstance(pair.labels, MaskFile):
            raise InputError(
                f"Class tables such as {some(tables, 2)} number their classes differently, and {pair.mask} has none "
                "in its folder. Add one, or take the ids as they are with --set classes=data."
            )
        layout.pairs[number] = replace(pair, labels=OwnNumbering(pair.mask, pair.labels.page, tables[table]))
    layout.class_names = []
    layout.notes.append(f"Joined the classes of {len(tables):,} tables by name, such as {some(tables, 2)}.")
