"""Which of a folder's files are its images and its labels, and in which format."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from statistics import median

import numpy as np

from segbench_lib.data._labels import MaskFile, Merged, OwnNumbering, Pair
from segbench_lib.data._masks import flat_values
from segbench_lib.data._names import ASIDE, DERIVED, LABELS, MASK, fine_words, fold, matching, says, words
from segbench_lib.data._outlines import Images, find_coco, find_labelme, find_yolo, yolo_names
from segbench_lib.data._pairing import assign_roles, pair_by_position, pair_up
from segbench_lib.data._palettes import TAG_SETS, Tag
from segbench_lib.data._pictures import SUFFIXES, BadFile, read_header, refusal
from segbench_lib.data._rivals import is_field_of_view, undecided
from segbench_lib.data._source import Source
from segbench_lib.data._split_lists import Listed, read_study_list, with_given_splits
from segbench_lib.data._tables import find_tables, read_table
from segbench_lib.errors import InputError, some
from segbench_lib.params import DataSettings

_FORMATS = "Labels may be mask pictures, .npy arrays, COCO or LabelMe JSON, or YOLO polygons."
BY_POSITION = "Caution: no name confirms that a mask belongs to its image. Look at the samples (setting: pair_by)."
_TRY_POSITION = "\nThere are as many of each. If they only differ in their numbers, try --set pair_by=position."
MAX_FILES = 1_000_000


@dataclass
class Layout:
    source: Source
    pairs: list[Pair]
    other_files: list[PurePath]
    notes: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    listed_classes: list[Tag] | None = None  # from the study's dataset_splits.json
    names: list[str] | None = None  # where the labels name their classes: those whose order they give

    def __repr__(self) -> str:
        return "\n".join(self.notes)

    def leave_out(self, what: str, orphans: list[str]) -> None:
        if orphans:
            self.orphans += orphans
            self.notes.append(f"Left out {what} ({len(orphans):,} orphans): {some(orphans)}.")


def find_pairs(source: Source, params: DataSettings) -> Layout:
    """Each image with its labels, and a note on everything that was guessed or left out."""
    root, files = source.folder, _walk(source.folder)
    others = [file for file in files if file.suffix.lower() not in SUFFIXES]
    study = Listed([], []) if params.images or params.masks else read_study_list(root, others)
    if study.pairs:
        return Layout(source, study.pairs, others, study.notes, listed_classes=study.classes)
    given = {key: text.removeprefix(f"{root}/") for key in ("images", "masks") if (text := getattr(params, key))}
    for key, pattern in given.items():
        if not matching(files, pattern):
            raise InputError(
                f"{key}={pattern} matches no file in {root}. Give a folder in it, or a pattern like *_gt.png."
            )
    try:
        layout = _choose_format(source, files, others, params.model_copy(update=given))
        _open_stacks(layout)
        if params.mask_encoding == "auto":
            _choose_marking_tone(layout)
    except BadFile as error:
        raise refusal(root, [error]) from None
    if layout.names is None and params.classes not in ("data", *TAG_SETS) and params.mask_encoding != "nonzero":
        _use_own_tables(layout)
    listed = with_given_splits(root, others, sorted(layout.pairs, key=lambda pair: pair.image))
    layout.pairs = listed.pairs
    layout.notes += study.notes + listed.notes
    return layout


def _walk(root: Path) -> list[PurePath]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    files: list[PurePath] = []
    seen = set()
    for folder, inner, names in os.walk(root, followlinks=True, onerror=refuse):
        real = os.path.realpath(folder)
        # A link that loops, or segbench's own output when the work folder lies inside the dataset.
        if real in seen or ".segbench" in names and Path(folder) != root:
            inner.clear()
            continue
        seen.add(real)
        inner[:] = sorted(name for name in inner if not name.startswith(".") and name.upper() != "__MACOSX")
        relative = PurePath(folder).relative_to(root)
        files += [relative / name for name in sorted(names) if not name.startswith(".")]
        if len(files) > MAX_FILES:
            raise InputError(f"{root} holds more than the limit of {MAX_FILES:,} files. Give a folder inside it.")
    return files


def _choose_format(source: Source, files: list[PurePath], others: list[PurePath], params: DataSettings) -> Layout:
    """Mask pictures come first, then arrays, then outlines. Previews and photographs come last."""
    root = source.folder
    pictures = [file for file in files if file.suffix.lower() in SUFFIXES]
    arrays = [file for file in files if file.suffix.lower() == ".npy"]
    if not pictures + arrays:
        raise InputError(
            f"{root} holds no pictures ({', '.join(sorted(SUFFIXES))}). "
            f"Give the folder or zip that holds both the images and their masks.{_others_seen(files)}"
        )
    images: list[PurePath] = pictures
    masks: list[PurePath] = []
    layout = Layout(source, [], others)
    for pool in [pictures, pictures + arrays] if arrays else [pictures]:
        if all(matching(pool, pattern) for pattern in (params.images, params.masks) if pattern):
            images, masks = assign_roles(root, pool, params.images, params.masks)
            layout = _with_mask_files(Layout(source, [], others), images, masks, params)
            if layout.pairs and _is_flat(layout) and not _is_aside(layout):
                break
    if not layout.pairs:
        outlined = _with_outlines(Layout(source, [], others), pictures, params)
        if not outlined.pairs:
            raise InputError(
                f"No image in {root} could be paired with a mask of the same name.\n"
                f"  Taken for images: {some(images, 3) or 'none'}\n  Taken for masks: {some(masks, 3) or 'none'}\n"
                "Give the folder that holds both, or name them with --set images=FOLDER --set masks=FOLDER. "
                f"Masks in JPEG look like photographs, and may need naming.{_others_seen(others)}"
                + (_TRY_POSITION if len(images) == len(masks) else "")
                + "".join(f"\n{note}" for note in outlined.notes)
            )
        return outlined

    is_flat, is_aside = _is_flat(layout), _is_aside(layout)
    is_doubtful = is_aside or not is_flat or len(layout.orphans) > len(layout.pairs)
    if is_doubtful and not params.masks:
        outlined = _sound_outlines(layout, pictures, params)
        if outlined.pairs and not is_flat:
            return outlined
        if len(outlined.pairs) > 2 * len(layout.pairs) or (is_aside and not _drawn_from(layout, outlined)):
            options = [PurePath(found.pairs[0].mask) for found in (layout, outlined)]
            raise undecided(root, "masks", options, (masks + others, images))
    if is_aside and not (params.masks or params.merge_masks) and _shows_view(layout):
        layout.notes.append("The masks hardly differ. If they are the field of view, name the labels (setting: masks).")
    _note_other_labels(layout, params)
    return layout


def _sound_outlines(masked: Layout, pictures: list[PurePath], params: DataSettings) -> Layout:
    """The outlines beside some masks. Boxes, or a broken export, are no rival to those."""
    root = masked.source.folder
    try:
        outlined = _with_outlines(Layout(masked.source, [], masked.other_files), pictures, params)
        for pair in outlined.pairs[:5]:
            pair.labels.read(root, pair.labels.size(root) or (64, 64), "auto")
    except (BadFile, InputError):
        return Layout(masked.source, [], masked.other_files)
    return outlined


def _is_aside(layout: Layout) -> bool:
    """Whether the masks seem to be something that comes with labels."""
    own = set(fine_words(layout.pairs[0].mask)) - set(fine_words(layout.pairs[0].image))
    by_name = says(own, ASIDE, DERIVED)
    return by_name or (not says(own, LABELS) and _shows_view(layout))


def _shows_view(layout: Layout) -> bool:
    sample = layout.pairs[:: len(layout.pairs) // 4 + 1]
    return is_field_of_view([layout.source.folder / pair.mask for pair in sample])


def _drawn_from(layout: Layout, outlined: Layout) -> bool:
    """Whether the masks show what the outlines do, judged by the first image that has both."""
    root, outlines = layout.source.folder, {pair.image: pair.labels for pair in outlined.pairs}
    for pair in (pair for pair in layout.pairs if pair.image in outlines):
        size = pair.labels.size(root) or (1, 1)
        own, drawn = pair.labels.read(root, size, "auto"), outlines[pair.image].read(root, size, "auto")
        first, second = np.array([value.level > 0 for value in own.values])[own.positions], drawn.positions > 0
        return bool((first & second).sum() >= 0.8 * (first | second).sum())
    return True


def _is_flat(layout: Layout) -> bool:
    try:
        return flat_values(layout.source.folder / layout.pairs[0].mask) is not None
    except BadFile:
        return True  # it is refused by name when it is read


def _others_seen(files: list[PurePath]) -> str:
    kinds = defaultdict(list)
    for file in files:
        kinds[file.suffix.lower()].append(file)
    seen = [f"{len(found):,} like {found[0]}" for found in sorted(kinds.values(), key=len, reverse=True)]
    return f"\nOther files, from which no labels could be taken: {some(seen, 4)}. {_FORMATS}" if seen else ""


def _note_other_labels(layout: Layout, params: DataSettings) -> None:
    stems = {PurePath(pair.image).stem for pair in layout.pairs}
    used = {file for pair in layout.pairs for file in (pair.image, *pair.labels.files)}
    others = [file for file in layout.other_files if file.stem in stems and str(file) not in used]
    if others and not params.masks:
        layout.notes.append(f"Passed over other files of the same frames: {some(others, 3)} (setting: masks).")


def _with_mask_files(layout: Layout, images: list[PurePath], masks: list[PurePath], params: DataSettings) -> Layout:
    if params.pair_by == "position":
        pairing = pair_by_position(images, masks)
    else:
        pairing = pair_up(layout.source.folder, images, masks, bool(params.merge_masks))
    if not pairing.pairs:
        return layout
    image, mask = min(pairing.pairs, key=lambda pair: str(pair[0]))
    if params.merge_masks:
        layout.pairs, layout.names = _merged(pairing.pairs, params.merge_masks), []
    else:
        layout.pairs = [Pair(str(image), MaskFile(str(mask))) for image, mask in pairing.pairs]
    layout.notes.append(
        f"Paired {len(layout.pairs):,} images with masks by {params.pair_by}, such as {image} with {mask} "
        "(settings: images, masks)."
    )
    if params.pair_by == "position":
        layout.notes.append(BY_POSITION)
    if params.merge_masks:
        layout.notes.append(f"Merged {len(pairing.pairs):,} mask files as {params.merge_masks} (setting: merge_masks).")
    if pairing.passed_over:
        layout.notes.append(f"Passed over other pictures of the same frames: {some(pairing.passed_over, 3)}.")
    used = {*pairing.passed_over, *(file for pair in pairing.pairs for file in pair)}
    for side, lacking in ((images, "images with no mask"), (masks, "masks with no image")):
        layout.leave_out(lacking, [str(file) for file in side if file not in used])
    return layout


def _merged(pairs: list[tuple[PurePath, PurePath]], how: str) -> list[Pair]:
    """A class is named by the words of its masks' paths that are neither their images' nor in every path."""
    own = [Counter(words(str(mask.with_suffix("")))) - Counter(words(str(image))) for image, mask in pairs]
    everywhere = set(own[0]).intersection(*own)
    parts = defaultdict(list)
    for (image, mask), found in zip(pairs, own, strict=True):
        name = " ".join(word for word in found if word not in everywhere and not MASK.fullmatch(word)) or "mask"
        parts[str(image)].append((str(mask), name if how == "classes" else "object"))
    names = Counter(name for files in parts.values() for _, name in files)
    if len(names) > max(2, len(parts)) and median(names.values()) == 1:
        raise InputError(f"The masks' names give no classes ({some(names, 3)}). Merge them with merge_masks=objects.")
    return [Pair(image, Merged(files[0][0], tuple(files))) for image, files in parts.items()]


def _with_outlines(layout: Layout, pictures: list[PurePath], params: DataSettings) -> Layout:
    root = layout.source.folder
    pictures = matching(pictures, params.images) if params.images else pictures
    files = matching(layout.other_files, params.masks) if params.masks else layout.other_files
    images = Images(pictures)

    formats = {
        "COCO": find_coco(root, files, images),
        "LabelMe": find_labelme(root, files, images),
        "YOLO": find_yolo(root, files, images, lambda: yolo_names(root, layout.other_files, params.classes)),
    }
    layout.names = [name for found in formats.values() for name in found.names]
    layout.pairs = [pair for found in formats.values() for pair in found.pairs]
    claims = defaultdict(list)
    for pair in layout.pairs:
        claims[PurePath(pair.image)].append(PurePath(pair.mask))
    for image, rivals in claims.items():
        if len(set(rivals)) > 1:
            raise undecided(root, "masks", rivals, (sorted({PurePath(pair.mask) for pair in layout.pairs}), pictures))
        if len(rivals) > 1:
            raise InputError(f"{root / rivals[0]} lists {image.name} twice, and only {image} is there. Remove one.")
    for title, found in formats.items():
        if found.pairs:
            layout.notes.append(
                f"Drew the masks of {len(found.pairs):,} images from {title} labels, such as {found.pairs[0].image} "
                f"from {found.pairs[0].mask}. What no shape covers is background (settings: images, masks)."
            )
        layout.leave_out(f"{title} labels with no image", found.orphans)
    folders = {image.parent for image in claims}
    unlabelled = [str(file) for file in pictures if file.parent in folders and file not in claims]
    layout.leave_out("images with no labels", unlabelled)
    if boxed := [image for found in formats.values() for image in found.boxed]:
        layout.notes.append(f"Took boxes with no outline for void, in {len(boxed):,} images: {some(boxed, 3)}.")
    return layout


def _open_stacks(layout: Layout) -> None:
    """A pair of TIFF stacks becomes a pair for each page."""

    def pages_of(file: str) -> tuple[int, ...]:
        return read_header(layout.source.folder / file).pages if file.lower().endswith((".tif", ".tiff")) else (0,)

    pairs, stacks = [], 0
    for pair in layout.pairs:
        mask_pages = pages_of(pair.mask) if isinstance(pair.labels, MaskFile) else (0,)
        if len(mask_pages) == 1:
            pairs.append(pair)
            continue
        image_pages = pages_of(pair.image)
        if len(image_pages) != len(mask_pages):
            raise BadFile(
                "differ from their masks in the number of pages. Save one page a slice in both",
                f"{pair.image} has {len(image_pages)} but {pair.mask} has {len(mask_pages)}",
            )
        pages = zip(image_pages, mask_pages, strict=True)
        pairs += [Pair(pair.image, MaskFile(pair.mask, mask_page), page=page) for page, mask_page in pages]
        stacks += 1
    if stacks:
        layout.notes.append(f"Took each page of {stacks:,} TIFF stacks for a frame, which makes {len(pairs):,}.")
    layout.pairs = pairs


def _choose_marking_tone(layout: Layout) -> None:
    """Masks to be merged mark in black where they are mostly white, and overlap in white far more than in black."""
    root = layout.source.folder
    merged = [pair.labels for pair in layout.pairs if isinstance(pair.labels, Merged)]
    merged.sort(key=lambda labels: -len(labels.parts))
    pixels = white_lead = white_overlap = black_overlap = 0
    for labels in merged[:: len(merged) // 8 + 1]:
        whites = sum(labels.whites(root, "auto"), np.zeros(labels.size(root)[::-1], np.int32))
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
    layout.pairs = [
        replace(pair, labels=replace(pair.labels, is_black_on_white=True)) if isinstance(pair.labels, Merged) else pair
        for pair in layout.pairs
    ]
    layout.notes.append(
        "Took black for the objects, as the masks overlap in white (for white, set mask_encoding=two-tone)."
    )


def _use_own_tables(layout: Layout) -> None:
    """Where folders number their classes differently, each mask is read with the table nearest to it."""
    root = layout.source.folder
    by_folder = {file.parent: file for file in reversed(find_tables(root, layout.other_files))}
    if len(by_folder) < 2:
        return
    # A table in train/meta/ is that of train/, if no other lies beneath.
    beneath = Counter(parent for folder in by_folder for parent in folder.parents)
    by_folder = {up: file for file in by_folder.values() for up in file.parents if beneath[up] == 1} | by_folder
    nearest = [next(filter(None, map(by_folder.get, PurePath(pair.mask).parents)), None) for pair in layout.pairs]
    tables = {file: tuple(read_table(root / file).tags) for file in dict.fromkeys(nearest) if file}
    meanings = [{(tag.id, tag.colour, fold(tag.name)) for tag in tags} for tags in tables.values()]
    if not meanings or set().union(*meanings) in meanings:
        return
    pairs = []
    for pair, file in zip(layout.pairs, nearest, strict=True):
        if file is None or not isinstance(pair.labels, MaskFile):
            raise InputError(
                f"Class tables such as {some(tables, 2)} number their classes differently, and {pair.mask} has none "
                "in its folder. Add one, or take the ids as they are with --set classes=data."
            )
        pairs.append(replace(pair, labels=OwnNumbering(pair.mask, pair.labels.page, tables[file])))
    layout.pairs, layout.names = pairs, []
    layout.notes.append(f"Joined the classes of {len(tables):,} tables by name, such as {some(tables, 2)}.")
