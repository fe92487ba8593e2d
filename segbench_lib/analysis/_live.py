"""Quick looks at work while its notebook is open. A vendor's environment may lack pandas, so none needs it."""

import base64
import importlib.util
import io
from collections.abc import Sequence
from typing import Any

from matplotlib.axes import Axes
from PIL import Image
from pydantic import BaseModel

from segbench_lib.analysis import _canvas
from segbench_lib.analysis._markup import Html, render, table
from segbench_lib.records import Epoch, Part, Prediction, Result, SweepRecord


def show(*parts: BaseModel | None) -> Html:
    """The plain fields of parts of a record, as a table. Parts of one kind stand side by side."""
    rows: dict[str, list[Any]] = {}
    for part in filter(None, parts):
        fields = part.model_dump() | ({"passed": part.passed} if hasattr(part, "passed") else {})
        for name, value in fields.items():
            if not isinstance(value, list | dict) and name != "load":
                rows.setdefault(name, [name]).append(value)
    if not rows:
        return render("live.html", show="nothing")
    return table(rows.values(), "fields", columns=[""] * max(map(len, rows.values())))


def show_curves(history: Sequence[Epoch]) -> Html:
    """The four learning curves of one run."""
    values = {
        f"{split}_{score}": [getattr(getattr(epoch, split), score) for epoch in history]
        for split in ("train", "val")
        for score in _canvas.CURVES
    }
    with _canvas.styled():
        panels = _canvas.curves({"validation": values}, {"validation": _canvas.look(0)})
    return _canvas.figure(panels, "curves", "Learning curves.")


def show_predictions(result: Result) -> Html:
    """A run's best and worst test crop."""
    return render("live.html", show="predictions", draw=predictions, runs={result.run.name: result.predictions})


def show_sweep(record: SweepRecord, part: Part) -> Html:
    """One part of a sweep under way."""
    if lacking := _lacking():
        return render("live.html", show="lacking", lacking=lacking)
    from segbench_lib.analysis._sweep import one_part

    return one_part(record, part)


def show_tuning(found: Any) -> Html:
    """A finished study in full, or the trials of one strategy."""
    if lacking := _lacking():
        return render("live.html", show="lacking", lacking=lacking)
    from segbench_lib.analysis._tuning import one_study

    return one_study(found)


def predictions(runs: dict[str, list[Prediction]]) -> list[Axes]:
    panels = []
    for label, kept in runs.items():
        for found in kept[:1] + kept[1:][-1:]:
            try:
                picture = Image.open(io.BytesIO(base64.b64decode(found.panels_png)), formats=["PNG"]).convert("RGB")
            except (OSError, ValueError):
                picture = Image.new("RGB", (3, 1), "white")
                found = found.model_copy(update={"label": "damaged"})
            panels.append(axis := _canvas.panel(min(2.0, 3.6 * picture.height / picture.width) + 0.45))
            axis.imshow(picture, interpolation="none")
            title = f"{_canvas.short(label, 54)}\n{_canvas.short(found.label, 8)}, {found.pixel_accuracy:.0%} right"
            axis.set_title(title, size=_canvas.SMALL_PT)
            axis.set_axis_off()
    return panels


def _lacking() -> list[str]:
    return [name for name in ("pandas", "scipy") if importlib.util.find_spec(name) is None]
