"""Quick looks at a run while its notebook is open."""

from collections.abc import Sequence

from pydantic import BaseModel

from segbench_lib.analysis import _plots
from segbench_lib.analysis._html import Entry, Html, paragraph, table
from segbench_lib.analysis._quality import curve_values, predictions
from segbench_lib.records._result import Epoch, Result


def show(*parts: BaseModel | None) -> Html:
    """The plain fields of parts of a record, as a table. Parts of one kind stand side by side."""
    present = [part for part in parts if part]
    if not present:
        return paragraph("Not measured.")
    rows: dict[str, list[Entry]] = {}
    for part in present:
        for name, value in {
            **part.model_dump(),
            **({"passed": part.passed} if hasattr(part, "passed") else {}),
        }.items():
            if not isinstance(value, list | dict):
                rows.setdefault(name, []).append(("yes" if value else "no") if isinstance(value, bool) else value)
    width = max(map(len, rows.values()))
    return table(
        "fields",
        "",
        [""] * (width + 1),
        [[name, *values, *[""] * (width - len(values))] for name, values in rows.items()],
    )


@_plots.styled
def show_curves(history: Sequence[Epoch]) -> Html:
    """The four learning curves of one run."""
    return _plots.curves("curves", "Learning curves.", [("this run", _plots.COLOURS[0], curve_values([history]))])


@_plots.styled
def show_predictions(result: Result) -> Html:
    """A run's best and worst test crop."""
    return predictions([(result.run.name, result.predictions)] if result.predictions else [])
