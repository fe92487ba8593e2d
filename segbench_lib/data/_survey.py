"""What all masks hold, and whether their values may be something other than classes."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from statistics import median

from segbench_lib.data._labels import Pair
from segbench_lib.data._masks import Mask, Value
from segbench_lib.data._names import INSTANCES, fine_words, says
from segbench_lib.data._palettes import Colour, Key
from segbench_lib.errors import InputError, some

_FEW_GREYS = 7
_AS_OBJECTS = "--set mask_encoding=nonzero"


class Survey:
    def __init__(self) -> None:
        self.found: Counter[Value] = Counter()
        self.first_seen: dict[Value, str] = {}
        self.frames: list[tuple[Value, ...]] = []  # each mask's values
        self.smeared: list[str] = []
        self._runs: Counter[Value] = Counter()
        self._steps: Counter[Value] = Counter()
        self._tints: set[Colour] = set()
        self._all_two_tone = True
        self._shared: dict[Value, Value] = {}

    def add(self, pair: Pair, mask: Mask) -> None:
        values, texture = mask.values, mask.texture
        for value, count in zip(values, mask.counts, strict=True):
            if count:
                self.found[value] += count
                self.first_seen.setdefault(value, pair.mask)
        for value, runs, steps in zip(values, texture.runs, texture.steps, strict=False):
            self._runs[value] += runs
            self._steps[value] += steps
        # One object a value keeps memory flat.
        self.frames.append(tuple(self._shared.setdefault(value, value) for value in values))
        self._all_two_tone &= texture.is_two_tone
        if texture.is_smeared:
            self.smeared.append(pair.mask)
        if texture.tint:
            self._tints.add(texture.tint)

    def has_soft_edges(self) -> bool:
        """Whether the masks are black and white, with greys only where the two meet."""
        if not self._all_two_tone or len(self._tints) > 1:
            return False
        if self.smeared:
            return True
        levels = {value.level for value in self.found}
        greys = [value for value in self.found if 0 < value.level < 255]
        if len(levels - {0, 255}) < 3 or min(levels) > 0 or max(levels) < 192:
            return False
        # Few greys could be thin classes, so each must then be seen on an edge.
        each = len(greys) > _FEW_GREYS or all(10 * self._steps[value] >= self._runs[value] for value in greys)
        return each and 4 * sum(self._steps[value] for value in greys) >= sum(self._runs[value] for value in greys)

    def check_mixed_whites(self, keys: Mapping[Value, Key]) -> None:
        distinct = set(keys.values())
        whites = [white for white in (1, 253, 254, 255, 65535) if white in distinct]
        if len(whites) != 2 or distinct != {0, *whites}:
            return
        if not any(set(whites) <= {keys[value] for value in values} for values in self.frames):
            low, high = whites
            raise InputError(
                f"Some masks hold 0 and {low} ({self._example(keys, low)}), others 0 and {high} "
                f"({self._example(keys, high)}), and none holds both.\n"
                f"  If {low} and {high} are one class: {_AS_OBJECTS}\n"
                f"  If {high} is void: --set mask_encoding=index (add ignore=[] to keep it as a class)"
            )

    def check_edges(self, keys: Mapping[Value, Key], encoding: str) -> list[str]:
        """For values that no table names. Returns notes."""
        ids = sorted(key for key in set(keys.values()) if isinstance(key, int) and key != 255)
        if ids and ids[-1] < 2 * len(ids) + 2 and ids[-1] < 64:  # small ids are classes, however thin
            return []
        edges = [value for value in keys if 0 < self._runs[value] <= 2 * self._steps[value]]
        edge_keys = {keys[value] for value in edges} - {keys[value] for value in keys.keys() - set(edges)}
        if not edge_keys:
            is_thin = self._all_two_tone and any(0 < value.level < 255 for value in keys) and len(ids) > 1
            return (
                ["Only black and white fill an area. If the rest is blur, set mask_encoding=two-tone."]
                if is_thin
                else []
            )
        where = f"Values such as {some(sorted(edge_keys), 3)} lie only along edges (see {self.first_seen[edges[0]]})."
        if len(edge_keys) < 3:
            return [f"{where} They were kept as classes; if they are blur, set ignore, or mask_encoding=two-tone."]
        raise InputError(
            f"{where}\n  If they are the soft edges of one class: --set mask_encoding=two-tone\n"
            "  If they are those of several, list the true classes, and the rest is ignored: --set classes=FILE\n"
            f"  If they are classes: --set mask_encoding={encoding}"
        )

    def check_instances(self, keys: Mapping[Value, Key], encoding: str, first: Pair, has_table: bool) -> list[str]:
        """Whether the values number objects, not classes. Returns notes."""
        objects = set(keys.values()) - {0, 255, 65535, -1, (0, 0, 0)}
        if len(objects) < 2:
            return []
        appearances = Counter(key for values in self.frames for key in {keys[value] for value in values} & objects)
        # Ids count up, perhaps in steps. Colours come from a list, whose order shows in how often each is used.
        order = [key for key, _ in appearances.most_common()] if encoding == "colour" else sorted(objects)
        sizes, counting_up = [], 0
        for values in self.frames:
            own = {keys[value] for value in values} & objects
            sizes.append(len(own))
            counting_up += bool(own) and own == set(order[: len(own)])
        restarts = counting_up >= 0.9 * sum(map(bool, sizes)) and len(set(sizes) - {0}) > 2
        words = fine_words(first.mask)
        sign = None
        if says([*words, *map("".join, pairwise(words))], INSTANCES):
            sign = None if says(fine_words(first.image), INSTANCES) else "their names say so"
        if not has_table and restarts and max(sizes) > 4 and encoding != "colour":
            sign = f"each counts up anew, through {min(filter(None, sizes))} to {max(sizes)} values"
        if not has_table and len(sizes) > 2 and Counter(appearances.values())[1] >= max(20, 0.9 * len(objects)):
            sign = "hardly a value occurs in two of them"
        if sign:
            raise InputError(
                f"Masks such as {first.mask} look like instance masks, with a value for each object: {sign}.\n"
                f"  To read all objects as one class: {_AS_OBJECTS}\n"
                f"  To read each value as a class: --set mask_encoding={encoding}"
            )
        largest = max(count for value, count in self.found.items() if keys[value] in objects)
        if not has_table and (restarts or (median(sizes) >= 8 and largest < 0.1 * self.found.total())):
            return [f"The values could be instance ids. To read all objects as one class, use {_AS_OBJECTS}."]
        return []

    def _example(self, keys: Mapping[Value, Key], key: Key) -> str:
        return next(file for value, file in self.first_seen.items() if keys[value] == key)
