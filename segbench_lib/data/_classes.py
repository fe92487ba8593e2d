"""From the values found in all masks to one encoding and one list of classes."""

import colorsys
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from segbench_lib.data._labels import BACKGROUND, UNLABELLED
from segbench_lib.data._layout import Layout
from segbench_lib.data._masks import SMEARED, VOIDS, Value
from segbench_lib.data._names import fold, is_background, natural_order
from segbench_lib.data._palettes import CARLA_SETS, TAG_SETS, TITLES, Colour, Key, Tag, keyed
from segbench_lib.data._survey import Survey
from segbench_lib.data._tables import Table, find_tables, given_table, read_table
from segbench_lib.errors import InputError, some, suggest
from segbench_lib.params import DataSettings
from segbench_lib.records import ClassInfo

IGNORE = 255
MAX_CLASSES = 255
_ENCODINGS = {
    "colour": "colours",
    "index": "class ids",
    "red": "ids in the red channel",
    "two-tone": "two tones, cut at half brightness",
    "nonzero": "one class wherever they are not 0",
}


@dataclass
class Classes:
    encoding: str
    classes: list[ClassInfo]
    labels: dict[Value, int]  # the class of each value, or IGNORE
    ignored_pixels: int
    unknown_pixels: int
    notes: list[str]


def class_tables(layout: Layout, params: DataSettings) -> list[Table]:
    """The table that `classes` names, or else those that came with the data."""
    root = layout.source.folder
    if table := given_table(root, params.classes):
        return [table]
    if params.classes == "data" or layout.names is not None:
        return []
    if layout.listed_classes:
        names = {tag.colour: tag.name for tag in TAG_SETS["carla23"]}
        tags = [Tag(names.get(tag.colour, ""), tag.id, tag.colour) for tag in layout.listed_classes]
        return [Table("dataset_splits.json", tags, True)]
    return [read_table(root / file, str(file), is_guess=True) for file in find_tables(root, layout.other_files)]


def decide(survey: Survey, tables: list[Table], layout: Layout, params: DataSettings) -> Classes:
    """Each value gets a key by the encoding, and each key a tag from a table, or none."""
    found, first_seen = survey.found, survey.first_seen
    encoding = _chosen_encoding(survey, tables, layout, params)
    notes: list[str] = []
    if encoding == "names":
        tags, keys = _by_name(found, tables, layout, params, notes)
    else:
        notes.append(f"Read the masks as {_ENCODINGS[encoding]} (setting: mask_encoding).")
        keys = _keys(survey, encoding, params.ignore)
    pixels: Counter[Key] = Counter()
    for value, count in found.items():
        pixels[keys[value]] += count

    void = _void(pixels) if encoding != "colour" else None
    if encoding != "names":
        is_guess = params.mask_encoding == "auto" and encoding != "two-tone"
        if is_guess and not any(tag.id == 255 for table in tables for tag in table.tags):
            survey.check_mixed_whites(keys)
        if tables:
            tags = _from_tables(tables, pixels, void, encoding, params, notes)
        else:
            tags = _recognise(pixels, void, encoding, layout, params, notes)
        has_names = any(tag.name for tag in tags.values())
        if is_guess and not tables and not has_names:
            notes += survey.check_edges(keys, encoding)
        if is_guess and (tables or not has_names):
            has_table = bool(tables) and 2 * len(pixels.keys() & tags.keys()) > len(pixels)
            notes += survey.check_instances(keys, encoding, layout.pairs[0], has_table)
    if void is not None and void not in tags:
        if params.ignore == []:
            tags[void] = Tag("", void, None)
        else:
            taken = UNLABELLED if encoding == "names" else void
            notes.append(f"Took {taken} for void, not a class (to keep it, set ignore=[]).")
    skipped = _ignored(params.ignore, tags, pixels)
    tags = {key: tag for key, tag in tags.items() if key not in skipped}
    _check_count(tags, pixels, survey, layout)

    unknown = [key for key, _ in pixels.most_common() if key not in tags and key not in skipped and key != void]
    unknown_pixels = sum(pixels[key] for key in unknown)
    if unknown:
        example = next(first_seen[value] for value in found if keys[value] == unknown[0])
        notes.append(
            f"Ignored {unknown_pixels:,} pixels ({unknown_pixels / pixels.total():.3%}) of unknown values: "
            f"{some(f'({_text(key)})' for key in unknown)}, first in {example}."
        )
    position = {key: at for at, key in enumerate(tags)}
    classes = [
        ClassInfo(
            name=tag.name or f"class {_text(key)}",
            value=key if isinstance(key, int) else _text(key),
            colour=tag.colour or (key if isinstance(key, tuple) else _spread_colour(position[key])),
            pixels=pixels[key],
        )
        for key, tag in tags.items()
    ]
    labels = {value: position.get(key, IGNORE) for value, key in keys.items()}
    ignored = pixels.total() - sum(info.pixels for info in classes)
    return Classes(encoding, classes, labels, ignored, unknown_pixels, notes)


def _check_count(tags: dict[Key, Tag], pixels: Counter[Key], survey: Survey, layout: Layout) -> None:
    if len(tags) > MAX_CLASSES >= len(pixels.keys() & tags.keys()):
        raise InputError(
            f"The class table has {len(tags):,} rows, past the limit of {MAX_CLASSES} classes, though the masks use "
            f"only {len(pixels):,}. Remove unused rows, or take the classes from the masks with --set classes=data."
        )
    if len(tags) > MAX_CLASSES:
        raise InputError(
            f"The masks hold {len(pixels):,} different values, past the limit of {MAX_CLASSES} classes (see "
            f"{some(dict.fromkeys(survey.first_seen.values()), 3)}). If they are instance masks, set "
            "mask_encoding=nonzero."
        )
    if sum(pixels[key] > 0 for key in tags) < 2:
        raise InputError(
            f"Fewer than two classes are left in masks such as {layout.pairs[0].mask}, whose values are "
            f"{some(map(_text, pixels))}. Check the settings masks, mask_encoding, classes and ignore."
        )


def _chosen_encoding(survey: Survey, tables: list[Table], layout: Layout, params: DataSettings) -> str:
    if layout.names is not None:
        encoding = "names"
    elif params.mask_encoding != "auto":
        encoding = params.mask_encoding
    else:
        levels = {value.level for value in survey.found}
        listed = ({max(tag.colour) if tag.colour else tag.id for tag in table.tags} for table in tables)
        is_soft = survey.has_soft_edges() and (survey.smeared or not any(levels <= known for known in listed))
        encoding = "two-tone" if is_soft else _encoding(survey.found, tables)
    if survey.smeared and encoding != "two-tone":
        raise InputError(f"These files in {layout.source.folder} {SMEARED}:\n  {some(survey.smeared)}")
    return encoding


def _by_name(
    found: Counter[Value], tables: list[Table], layout: Layout, params: DataSettings, notes: list[str]
) -> tuple[dict[Key, Tag], dict[Value, Key]]:
    """Classes for labels that name their own. The background comes first, and letter case makes no difference."""

    def plain(name: str) -> str:
        return BACKGROUND if is_background(name) else fold(name)

    used = sorted({value.name or "" for value in found} - {UNLABELLED}, key=lambda name: (natural_order(name), name))
    declared = [] if params.classes == "data" else [name for name in layout.names or () if name != UNLABELLED]
    listed = tables[0].tags if tables else [Tag(name, None, None) for name in (*declared, *used)]
    distinct: dict[str, Tag] = {}
    for tag in listed:
        distinct.setdefault(plain(tag.name), tag)
    if BACKGROUND in {*distinct, *map(plain, used)}:
        distinct = {BACKGROUND: Tag(BACKGROUND, None, None)} | distinct
    if lacking := [name for name in used if plain(name) not in distinct]:
        raise InputError(f"The labels name classes that {tables[0].title} lacks: {some(lacking)}. Add them to it.")
    notes.append(
        f"Took the classes from {tables[0].title if tables else 'the names in the labels'} (setting: classes)."
    )
    numbered = Counter(match[1] for name in used if (match := re.fullmatch(r"(\D+)[-_]\d+", name)))
    if repeated := [stem for stem, count in numbered.items() if count > 1]:
        notes.append(f"Each numbered '{repeated[0]}' is a class of its own. If they are instances, name them alike.")
    ids = {name: number for number, name in enumerate(distinct)}
    return dict(enumerate(distinct.values())), {value: ids.get(plain(value.name or ""), -1) for value in found}


def _encoding(found: Counter[Value], tables: list[Table]) -> str:
    colours: Counter[Key] = Counter()
    for value, count in found.items():
        if value.colour:
            colours[value.colour] += count
    if not colours:
        return "index"
    tinted = [colour for colour in colours if isinstance(colour, tuple) and len(set(colour)) > 1]
    if tinted and any(_coverage(keyed(table.tags, "colour"), colours) > 0.99 for table in tables):
        return "colour"
    if not tinted:
        return "index"
    if not any(green or blue for _, green, blue in tinted) and len(tinted) > 1:
        return "red"
    if _indices_agree(found) and not _carla_colours(colours):
        return "index"
    is_red = len(tinted) == 1 and tinted[0][1:] == (0, 0) and len(colours) <= 2 and tinted[0][0] < 100
    return "red" if is_red else "colour"


def _indices_agree(found: Counter[Value]) -> bool:
    """Whether an index means one thing in every file. PNG optimisers renumber each file's palette."""
    colours, indices = defaultdict(set), defaultdict(set)
    for index, colour, _ in found:
        if index is None:
            return False
        if colour:
            colours[index].add(colour)
            indices[colour].add(index)
    shared = [colour for colour, seen in indices.items() if len(seen) > 1]
    return all(len(seen) == 1 for seen in colours.values()) and shared in ([], [(0, 0, 0)])


def _keys(survey: Survey, encoding: str, ignore: list[str] | None) -> dict[Value, Key]:
    found = survey.found
    if encoding == "nonzero":
        return _as_objects(survey, ignore)
    if encoding == "two-tone":
        white = max(value.level for value in found)
        return {value: 255 if 2 * value.level > white else 0 for value in found}
    # A palette of greys stands for those grey levels, unless all files share it and its indices count up.
    all_palette = all(value.colour and value.index_ is not None for value in found)
    by_index = not all(value.is_grey for value in found) or (all_palette and _indices_agree(found))
    return {value: _key(value, encoding, by_index, survey.first_seen[value]) for value in found}


def _key(value: Value, encoding: str, by_index: bool, file: str) -> Key:
    index, colour, _ = value
    if encoding == "colour":
        if colour is None and not 0 <= (index or 0) < 256:
            raise InputError(f"{file} holds ids past 255, which are not colours. Set mask_encoding=index.")
        return colour or (index or 0,) * 3
    if colour is None:
        return index or 0
    if encoding == "red":
        return colour[0]
    if index is not None and by_index:
        return index
    if not value.is_grey:
        raise InputError(f"{file} holds colours, not ids. Set mask_encoding to colour or red.")
    return colour[0]


def _void(pixels: Counter[Key]) -> int | None:
    """255 is void beside small ids, but a class in a two-valued mask or on a scale like 0, 128, 255."""
    ids = sorted(key for key in pixels if isinstance(key, int))
    if len(ids) > 2 and ids[0] in (-1, -100) and ids[1] >= 0:  # as LabelMe and PyTorch mark it
        return ids[0]
    if len(ids) > 2 and ids[-1] in (255, 65535) and ids[-2] < ids[-1] // 2:
        return ids[-1]
    return None


def _as_objects(survey: Survey, ignore: list[str] | None) -> dict[Value, Key]:
    """1 for all but 0 and void. A value that never lies beside an object is some masks' white, not void."""
    void = _void(Counter(value.level for value in survey.found))
    frames = ({value.level for value in values} - {0} for values in survey.frames)
    kept = {0, *(level for level in VOIDS if str(level) in (ignore or ()))}
    if void and ignore != [] and any(void in levels and len(levels) > 1 for levels in frames):
        kept.add(void)
    return {value: value.level if value.level in kept else 1 for value in survey.found}


def _coverage(tags: dict[Key, Tag], pixels: Counter[Key], void: int | None = None) -> float:
    counted = {key: count for key, count in pixels.items() if key != void}
    return sum(count for key, count in counted.items() if key in tags) / sum(counted.values())


def _from_tables(
    tables: list[Table], pixels: Counter[Key], void: int | None, encoding: str, params: DataSettings, notes: list[str]
) -> dict[Key, Tag]:
    table = max(tables, key=lambda table: _coverage(keyed(table.tags, encoding), pixels, void))
    tags = keyed(table.tags, encoding)
    greys = {tag.colour[0]: tag for tag in table.tags if tag.colour and len(set(tag.colour)) == 1 and tag.id is None}
    if by_grey := encoding in ("index", "two-tone") and pixels.keys() <= greys.keys():
        tags = {level: greys[level] for level in sorted(greys)}
    if list(tags) == [0, 1] and set(pixels) == {0, 255}:
        tags = {0: tags[0], 255: tags[1]}
    notes += table.check(set(tags), {key: count for key, count in pixels.items() if key != void}, params.ignore)
    if params.classes == "study" and encoding != "colour" and _carla_ids(pixels)[0] in ("carla29", "carla30"):
        raise InputError("The masks hold CARLA's 29 tags, which the study's classes do not fit. Set classes=auto.")
    if table.is_guess and (share := _coverage(tags, pixels, void)) < 0.5:
        raise InputError(
            f"{table.title} explains only {share:.0%} of the mask pixels, read as {_ENCODINGS[encoding]} "
            f"({some(f'({_text(key)})' for key, _ in pixels.most_common())}). Correct the table, name another "
            "with --set classes=FILE, or take the classes from the masks with --set classes=data."
        )
    by_order = encoding != "colour" and table.tags[0].id is None and not by_grey
    order = ", numbered in its order" if by_order else ""
    notes.append(f"Took the classes from {table.title}{order} (setting: classes).")
    return {key: tag for key, tag in tags.items() if key != void or fold(tag.name) not in ("void", "ignore")}


def _recognise(
    pixels: Counter[Key], void: int | None, encoding: str, layout: Layout, params: DataSettings, notes: list[str]
) -> dict[Key, Tag]:
    fits: list[str] = []
    if params.classes == "auto":
        mask = fold(layout.pairs[0].mask)
        if ("gtfine" in mask or "gtcoarse" in mask) and ("labelids" in mask or encoding == "colour"):
            fits = ["cityscapes"]
        elif encoding == "colour":
            fits = _carla_colours(pixels)
        elif encoding == "red" and _coverage(keyed(TAG_SETS["carla30"], encoding), pixels, void) >= 0.8:
            fits = _carla_ids(pixels)
    if not fits:
        notes.append("No class table applies, so each value in the masks is a class (setting: classes).")
        return {key: Tag("", None, None) for key in sorted(pixels) if key != void}  # type: ignore[type-var]
    others = f" The ids also fit {' and '.join(fits[1:])}." if fits[1:] and encoding == "red" else ""
    notes.append(f"Assumed {TITLES[fits[0]]}, classes={fits[0]}.{others}")
    return keyed(TAG_SETS[fits[0]], encoding)


def _carla_colours(pixels: Counter[Key]) -> list[str]:
    """The CARLA palette that explains most pixels, if it explains enough to be no accident."""
    palettes = {name: keyed(TAG_SETS[name], "colour") for name in CARLA_SETS}
    best = max(palettes, key=lambda name: _coverage(palettes[name], pixels))
    # Black and pure red or blue are in every hand-made palette.
    telling = [key for key in pixels if key in palettes[best] and isinstance(key, tuple) and set(key) - {0, 255}]
    share = _coverage(palettes[best], pixels)
    return [best] if share >= 0.8 and len(telling) >= (2 if share == 1 else 3) else []


def _carla_ids(pixels: Counter[Key]) -> list[str]:
    """The tag sets that hold every id, likeliest first."""
    top = max((key for key in pixels if isinstance(key, int) and key < 30), default=0)
    fits = [name for name in ("carla13", "carla23", "carla29") if top < len(TAG_SETS[name])] or ["carla30"]
    # Road is 7 and sky 0 or 13 in the older sets. In the 29, 7 is a traffic light, road is 1 and sky is 11.
    if "carla29" in fits and pixels[7] * 10 < min(pixels[1], pixels[11]):
        fits.sort(key=lambda name: name != "carla29")
    return fits


def _ignored(names: list[str] | None, tags: dict[Key, Tag], pixels: Counter[Key]) -> set[Key]:
    known = {_text(key): key for key in (*tags, *pixels)} | {fold(tag.name): key for key, tag in tags.items()}
    for name in names or ():
        if fold(name) not in known:
            raise InputError(
                f"ignore={name} is no class name and no mask value. {suggest(name, filter(None, known))} "
                "Write several ids as [0,1,2]."
            )
    return {known[fold(name)] for name in names or ()}


def _text(key: Key) -> str:
    return str(key) if isinstance(key, int) else ",".join(map(str, key))


def _spread_colour(position: int) -> Colour:
    red, green, blue = colorsys.hsv_to_rgb(position * 0.618 % 1, 0.65, 0.95 - 0.25 * (position % 3))
    return int(red * 255), int(green * 255), int(blue * 255)
