"""Tuning: what each strategy found, and what it cost."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from segbench_lib.analysis import _canvas, _read
from segbench_lib.analysis._markup import Html, render
from segbench_lib.params import HardwareTable, Price
from segbench_lib.records import (
    Strategy,
    Trial,
    TuningRecord,
    disturbed,
    gain,
    gain_over_default,
    is_shown,
    misses,
    pick_winner,
    typical_cost,
)

if TYPE_CHECKING:
    from segbench_lib.analysis._evidence import Evidence


def tuning(evidence: "Evidence", *own: Html) -> Html:
    """Default, grid, random and Bayesian side by side. Empty where no tuning has run."""
    studies = evidence._contents.of(TuningRecord)
    return _render(own, evidence._hardware, show="section", studies=studies) if studies else Html()


def one_study(found: TuningRecord | Strategy | None) -> Html:
    if isinstance(found, TuningRecord):
        return _render((), None, show="study", studies=[found])
    return _render((), None, show="strategy", strategy=found)


def _render(own: Sequence[Html], hardware: HardwareTable | None, **values: Any) -> Html:
    tools = {"compare": compare, "bill": partial(bill, hardware=hardware), "at_an_end": at_an_end, "pick": pick_winner}
    plots = {"diagram": _canvas.diagram, "progress": _progress, "slices": _slices, "pair": _pair}
    return render("tuning.html", own, **tools, **plots, **values)


def compare(study: TuningRecord, usd_per_hour: float = math.nan) -> dict[str, dict[str, Any]]:
    """The default and each strategy's choice, on the same fresh seeds."""
    default = study.default_judged
    rows = {"default": _judged(default, study.objective) | {"strategy": "default", "best": study.default}}
    for name, strategy in study.strategies.items():
        row: dict[str, Any] = _judged(strategy.judged, study.objective) | {
            "strategy": name,
            "best": strategy.best or {},
            "trials": len(strategy.trials),
            "hits": len(strategy.trials) - misses(strategy.trials),
            "device_hours": strategy.device_hours,
            "usd": strategy.device_hours * usd_per_hour,
        }
        if gain := gain_over_default(default, strategy.judged, study.objective):
            row |= {"reduction": gain.value, "reduction_low": gain.low, "reduction_high": gain.high}
            row |= {"is_shown": is_shown(gain), **_saving(default, strategy.judged)}
            row["saved_usd"] = row["saved_hours"] * usd_per_hour
            row["repay"] = _repay(strategy.device_hours, row["saved_hours"])
            if disturbed([*default, *strategy.judged]):
                row |= _marked("saved_hours", "saved_usd", "repay")
                row |= _marked("cut") if study.objective == "seconds" else {}
        elif strategy.best == study.default:
            row["repay"] = "never"
        rows[name] = row
    return rows


def bill(study: TuningRecord, hardware: HardwareTable | None) -> dict[str, Any]:
    """What the whole study cost, and where. Time on different machines has no one price."""
    machines = {(made_on.machine, made_on.hardware, made_on.kind) for made_on in study.environments.values()}
    price = Price()
    if hardware and len(machines) == 1 and all(trial.environment for trial in study.trials):
        ((machine, card, kind),) = machines
        price = hardware.price(machine, card, 1, 0.0 if kind == "cpu" else None)
    hours = sum(trial.device_s for trial in study.trials) / 3600
    return {
        "machines": sorted(f"{machine} ({card})" if machine else card for machine, card, _ in machines),
        "price": price if hardware else None,
        "usd_per_hour": price.usd_per_hour,
        "hours": hours,
        "usd": hours * price.usd_per_hour,
        "uncharged_hours": hours - sum(strategy.device_hours for strategy in study.strategies.values()),
        "repay": _repay(hours, compare(study)[study.winner].get("saved_hours", 0)),
    }


def at_an_end(study: TuningRecord) -> list[str]:
    """The winner's numeric settings that lie at an end of their range, past which no search goes."""
    best = study.judged[study.winner][0].settings
    found = []
    for name, span in study.space.items():
        ends = sorted(end for end in (span.low, span.high, *(span.choices or ())) if isinstance(end, int | float))
        if len(ends) > 1 and best[name] != 0 and best[name] in (ends[0], ends[-1]):
            found.append(name)
    return found


def _saving(default: Sequence[Trial], chosen: Sequence[Trial]) -> dict[str, float]:
    """Device-hours for each training that stops at the target."""
    before, after = ([(trial.device_s - trial.lost_s) / 3600 for trial in side] for side in (default, chosen))
    saved = statistics.geometric_mean(before) * np.array(gain(before, after))
    return dict(zip(("saved_hours", "saved_hours_low", "saved_hours_high"), saved.tolist(), strict=True))


def _repay(spent_hours: float, saved_hours: float) -> int | str:
    return math.ceil(spent_hours / saved_hours) if saved_hours > 0 else "never"


def _costs(trials: Sequence[Trial]) -> np.ndarray:
    """Of the hits. The penalty that ranks misses is never reported as a result."""
    return np.array([trial.cost if trial.state == "reached" and trial.cost else np.inf for trial in trials])


def _judged(trials: Sequence[Trial], objective: str) -> dict[str, Any]:
    marks = _marked("cost") if objective == "seconds" and disturbed(trials) else {}
    return marks | {
        "cost": typical_cost(trials, objective) or (math.inf if trials else math.nan),
        "costs": [trial.cost if trial.state == "reached" else trial.state for trial in trials],
        "cost_runs": len(trials),
        "cost_missed": misses(trials),
        "disturbed": disturbed(trials),
        "reached_at_once": sum(trial.state == "reached" and len(trial.curve) == 1 for trial in trials),
    }


def _marked(*figures: str) -> dict[str, Any]:
    return {f"{figure}_flags": ("disturbed",) for figure in figures}


def _progress(study: TuningRecord) -> list[Any]:
    axis = _canvas.panel(xlabel="Device-hours spent", ylabel=f"{study.objective.capitalize()} to target")
    looks = {name: _canvas.look(at) for at, name in enumerate(study.strategies)}
    judged = compare(study)
    for name, strategy in study.strategies.items():
        spent = np.cumsum([trial.device_s for trial in strategy.trials]) / 3600
        costs = np.where([trial.purpose == "search" for trial in strategy.trials], _costs(strategy.trials), np.inf)
        axis.plot(spent, np.minimum.accumulate(costs), drawstyle="steps-post", markevery=[], **looks[name])
        axis.plot(strategy.device_hours, judged[name]["cost"], markersize=7, **looks[name])
    looks["default"] = {"color": _canvas.INK, "linewidth": 0.6}
    axis.axhline(judged["default"]["cost"], **looks["default"])
    axis.locator_params(axis="x", nbins=4)
    axis.set(xlim=(0, None), ylim=(0, None))
    return [axis, _canvas.key(looks)]


def _searched(study: TuningRecord) -> pd.DataFrame:
    trials = _read.trials([study])
    return trials[(trials.purpose == "search") & (trials.cost > 0)]


def _scale(axis: Axes, which: str, name: str, study: TuningRecord) -> None:
    axis.set(**{f"{which}label": name.replace("_", " ")})
    if study.space[name].log or name == "batch_size":
        _canvas.log_axis(axis, which, 2 if name == "batch_size" else 10)


def _slices(study: TuningRecord) -> list[Axes]:
    trials = _searched(study)
    panels = []
    for name in (found.setting for found in study.importances):
        panels.append(axis := _canvas.panel(2.0, ylabel=f"{study.objective.capitalize()} to target"))
        for reached, rows in trials.groupby(trials.state == "reached"):
            axis.plot(rows[name], rows.cost, "o" if reached else "x", color=_canvas.INK, alpha=0.6)
        _scale(axis, "x", name, study)
        _canvas.log_axis(axis, "y")
    return panels


def _pair(study: TuningRecord) -> Axes:
    trials = _searched(study)
    one, other = study.interactions[0].settings
    axis = _canvas.panel()
    dots = axis.scatter(trials[one], trials[other], c=trials.cost, cmap="viridis_r", norm=LogNorm())
    _scale(axis, "x", one, study)
    _scale(axis, "y", other, study)
    _canvas.log_axis(axis.figure.colorbar(dots, label=f"{study.objective.capitalize()}, misses penalised").ax, "y")
    return axis
