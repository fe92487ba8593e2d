"""Classes as tables list them, and the well-known lists of the CARLA simulator and of Cityscapes."""

from collections.abc import Iterable
from dataclasses import dataclass

IGNORE = 255  # the class id of pixels that count in no loss and no score
BACKGROUND = "background"  # the class of pixels that no polygon covers
UNLABELLED = "__ignore__"  # LabelMe's name for pixels that are to be ignored
Colour = tuple[int, int, int]
Key = int | Colour  # what a mask's value is looked up by in a table


@dataclass(frozen=True)
class Tag:
    """One row of a class table: a class's name, and the id or colour that stands for it in masks."""

    name: str
    id: int | None = None
    colour: Colour | None = None


def by_id(tags: Iterable[Tag]) -> dict[int, Tag]:
    """Index tags by id. Those that have none are numbered in their order."""
    return {place if tag.id is None else tag.id: tag for place, tag in enumerate(tags)}


def by_key(tags: Iterable[Tag], encoding: str) -> dict[Key, Tag]:
    """Index tags by colour or by id, whichever the masks hold."""
    if encoding == "colour":
        return {tag.colour: tag for tag in tags if tag.colour}
    return dict(by_id(tags).items())


def _numbered(colours: dict[str, Colour]) -> list[Tag]:
    """Make tags whose ids count up from 0."""
    return [Tag(name, number, colour) for number, (name, colour) in enumerate(colours.items())]


_CARLA_23: dict[str, Colour] = {
    "unlabeled": (0, 0, 0),
    "building": (70, 70, 70),
    "fence": (100, 40, 40),
    "other": (55, 90, 80),
    "pedestrian": (220, 20, 60),
    "pole": (153, 153, 153),
    "road line": (157, 234, 50),
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "vegetation": (107, 142, 35),
    "vehicle": (0, 0, 142),
    "wall": (102, 102, 156),
    "traffic sign": (220, 220, 0),
    "sky": (70, 130, 180),
    "ground": (81, 0, 81),
    "bridge": (150, 100, 100),
    "rail track": (230, 150, 140),
    "guard rail": (180, 165, 180),
    "traffic light": (250, 170, 30),
    "static": (110, 190, 160),
    "dynamic": (170, 120, 50),
    "water": (45, 60, 150),
    "terrain": (145, 170, 100),
}
_CARLA_13 = dict(list(_CARLA_23.items())[:13]) | {"fence": (190, 153, 153), "other": (250, 170, 160)}
_CARLA_29: dict[str, Colour] = {
    "unlabeled": (0, 0, 0),
    "road": (128, 64, 128),
    "sidewalk": (244, 35, 232),
    "building": (70, 70, 70),
    "wall": (102, 102, 156),
    "fence": (190, 153, 153),
    "pole": (153, 153, 153),
    "traffic light": (250, 170, 30),
    "traffic sign": (220, 220, 0),
    "vegetation": (107, 142, 35),
    "terrain": (152, 251, 152),
    "sky": (70, 130, 180),
    "pedestrian": (220, 20, 60),
    "rider": (255, 0, 0),
    "car": (0, 0, 142),
    "truck": (0, 0, 70),
    "bus": (0, 60, 100),
    "train": (0, 80, 100),
    "motorcycle": (0, 0, 230),
    "bicycle": (119, 11, 32),
    "static": (110, 190, 160),
    "dynamic": (170, 120, 50),
    "other": (55, 90, 80),
    "water": (45, 60, 150),
    "road line": (157, 234, 50),
    "ground": (81, 0, 81),
    "bridge": (150, 100, 100),
    "rail track": (230, 150, 140),
    "guard rail": (180, 165, 180),
}
_STUDY = [tag for tag in _numbered(_CARLA_23) if tag.name not in ("unlabeled", "other", "guard rail")]
# The 19 classes that Cityscapes evaluates, by labelId. CARLA's 29 tags took their colours.
_CITYSCAPES_IDS = {
    "road": 7, "sidewalk": 8, "building": 11, "wall": 12, "fence": 13, "pole": 17, "traffic light": 19,
    "traffic sign": 20, "vegetation": 21, "terrain": 22, "sky": 23, "pedestrian": 24, "rider": 25, "car": 26,
    "truck": 27, "bus": 28, "train": 31, "motorcycle": 32, "bicycle": 33,
}  # fmt: skip

# The lists that the setting `classes` may name.
TAG_SETS: dict[str, list[Tag]] = {
    "study": sorted(_STUDY, key=lambda tag: tag.colour or ()),
    "carla13": _numbered(_CARLA_13),
    "carla13-0.8": _numbered(_CARLA_13 | {"other": (72, 0, 90), "vehicle": (0, 0, 255)}),
    "carla23": _numbered(_CARLA_23),
    "carla29": _numbered(_CARLA_29),
    "carla30": _numbered(_CARLA_29 | {"rock": (180, 130, 70)}),
    "cityscapes": [
        Tag(name.replace("pedestrian", "person"), number, _CARLA_29[name]) for name, number in _CITYSCAPES_IDS.items()
    ],
}
CARLA_SETS = [name for name in TAG_SETS if name != "cityscapes"]
TITLES = {
    "study": "the study's 20 CARLA classes",
    "carla13": "CARLA's 13 tags (up to 0.9.9)",
    "carla13-0.8": "CARLA's 13 tags (0.8 colours)",
    "carla23": "CARLA's 23 tags (0.9.10 to 0.9.13)",
    "carla29": "CARLA's 29 tags (0.9.14 and later)",
    "carla30": "CARLA's 29 tags and the later 'rock'",
    "cityscapes": "the 19 evaluated Cityscapes classes",
}
