"""The section on tuning: what each strategy found, and what it cost."""

import math
import statistics
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from segbench_lib.analysis import tables
from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.stats import Interval
from segbench_lib.analysis.tables import Row
from segbench_lib.params.hardware import HardwareTable, Price
from segbench_lib.records.trials import disturbed, gain, gain_over_default, is_shown, misses, pick_winner, typical_cost
from segbench_lib.records.tuning import Strategy, Trial, TuningRecord
from segbench_lib.report.figures import INK, line_legend, panel, styles
from segbench_lib.report.layout import render
from segbench_lib.report.markup import Html, words
from segbench_lib.report.plots import diagram


def tuning(evidence: Evidence, *own: Html) -> Html:
    """Default, grid, random and Bayesian side by side. Empty where no tuning has run."""
    studies = evidence.contents.of(TuningRecord)
    return _render(own, evidence.hardware, show="section", studies=studies) if studies else Html()


def one_step(found: TuningRecord | Strategy | None) -> Html:
    """Show what a step of the tuning notebook returned."""
    return _render((), None, show="study" if isinstance(found, TuningRecord) else "strategy", found=found)


def _render(own: Sequence[Html], hardware: HardwareTable | None, **values: Any) -> Html:
    tools = {"compare": _compare, "bill": partial(_bill, hardware=hardware), "at_an_end": _at_an_end}
    plots = {"diagram": diagram, "progress": _progress, "slices": _slices, "pair": _pair}
    return render("tuning.html", own, pick_winner=pick_winner, **tools, **plots, **values)


def _compare(study: TuningRecord, usd_per_hour: float = math.nan) -> dict[str, Row]:
    """Return a row for the default and for each strategy's choice, which all ran on the same fresh seeds."""
    default = study.default_judged
    rows = {"default": _choice("default", study.default, default, study.objective)}
    for name, strategy in study.strategies.items():
        row = rows[name] = _choice(name, strategy.best or {}, strategy.judged, study.objective)
        row["trials"] = len(strategy.trials)
        row["hits"] = len(strategy.trials) - misses(strategy.trials)
        row["device_hours"] = strategy.device_hours
        row["usd"] = strategy.device_hours * usd_per_hour
        if strategy.best == study.default:
            row |= {"settings": "the default", "repay": "never"}
        if reduction := gain_over_default(default, strategy.judged, study.objective):
            saved_hours = _saved_hours(default, strategy.judged)
            row |= Interval(*reduction).columns("reduction") | saved_hours.columns("saved_hours")
            row["cut"] = 100 * reduction.value
            row["is_shown"] = is_shown(reduction)
            row["saved_usd"] = saved_hours.value * usd_per_hour
            row["repay"] = _trainings_to_repay(strategy.device_hours, saved_hours.value)
            if disturbed([*default, *strategy.judged]):
                timed = ["saved_hours", "saved_usd", "repay"] + (["cut"] if study.objective == "seconds" else [])
                row |= {f"{column}_flags": ["disturbed"] for column in timed}
    return rows


def _choice(name: str, settings: Row, trials: Sequence[Trial], objective: str) -> Row:
    """Describe how some settings did on the fresh seeds."""
    return {
        "strategy": name,
        "best": settings,
        "settings": words("tuning.txt", "settings", settings) or "none",
        "each_seed": words("tuning.txt", "each_seed", trials),
        "cost": typical_cost(trials, objective) or (math.inf if trials else math.nan),
        "cost_runs": len(trials),
        "cost_missed": misses(trials),
        "cost_flags": ["disturbed"] if objective == "seconds" and disturbed(trials) else [],
        "disturbed": disturbed(trials),
        "reached_at_once": sum(trial.state == "reached" and len(trial.curve) == 1 for trial in trials),
    }


def _bill(study: TuningRecord, hardware: HardwareTable | None) -> Row:
    """Return what the whole study cost, and where. Time on different machines has no one price."""
    machines = {(one.machine, one.hardware, one.kind) for one in study.environments.values()}
    price = Price()
    if hardware and len(machines) == 1 and all(trial.environment for trial in study.trials):
        [(machine, card, kind)] = machines
        price = hardware.price(machine, card, None if kind == "cpu" else 1, None)
    hours = sum(trial.device_s for trial in study.trials) / 3600
    return {
        "machines": sorted(f"{machine} ({card})" if machine else card for machine, card, _ in machines),
        "price": price if hardware else None,
        "usd_per_hour": price.usd_per_hour,
        "hours": hours,
        "usd": hours * price.usd_per_hour,
        "uncharged_hours": hours - sum(strategy.device_hours for strategy in study.strategies.values()),
        "repay": _trainings_to_repay(hours, _compare(study)[study.winner].get("saved_hours", 0)),
    }


def _at_an_end(study: TuningRecord) -> list[str]:
    """List the winner's numeric settings that lie at an end of their range, past which no search goes."""
    best = study.judged[study.winner][0].settings
    names = []
    for name, span in study.space.items():
        ends = sorted(end for end in (span.low, span.high, *(span.choices or ())) if isinstance(end, int | float))
        if len(ends) > 1 and best[name] != 0 and best[name] in (ends[0], ends[-1]):
            names.append(name)
    return names


def _saved_hours(default: Sequence[Trial], chosen: Sequence[Trial]) -> Interval:
    """Return the device-hours saved by each training that stops at the target."""
    before = [(trial.device_s - trial.lost_s) / 3600 for trial in default]
    after = [(trial.device_s - trial.lost_s) / 3600 for trial in chosen]
    return Interval(*(statistics.geometric_mean(before) * share for share in gain(before, after)))


def _trainings_to_repay(spent_hours: float, saved_hours: float) -> int | str:
    return math.ceil(spent_hours / saved_hours) if saved_hours > 0 else "never"


def _progress(study: TuningRecord, rows: dict[str, Row]) -> list[Any]:
    """Draw each strategy's best cost so far against the time that it has spent."""
    axes = panel(xlabel="Device-hours spent", ylabel=f"{study.objective.capitalize()} to target")
    lines = styles(study.strategies)
    for name, strategy in study.strategies.items():
        spent = np.cumsum([trial.device_s for trial in strategy.trials]) / 3600
        # The penalty that ranks misses is never reported as a result.
        costs = [one.cost if one.purpose == "search" and one.state == "reached" else np.inf for one in strategy.trials]
        axes.plot(spent, np.minimum.accumulate(np.array(costs)), drawstyle="steps-post", markevery=[], **lines[name])
        axes.plot(strategy.device_hours, rows[name]["cost"], markersize=7, **lines[name])
    lines["default"] = {"color": INK, "linewidth": 0.6}
    axes.axhline(rows["default"]["cost"], **lines["default"])
    axes.locator_params(axis="x", nbins=4)
    axes.set(xlim=(0, None), ylim=(0, None))
    return [axes, line_legend(lines)]


def _slices(study: TuningRecord) -> list[Axes]:
    """Draw the cost of every search trial against each setting."""
    trials = _search_trials(study)
    panels = []
    for importance in study.importances:
        axes = panel(2.0, ylabel=f"{study.objective.capitalize()} to target", yscale="log")
        for reached, rows in trials.groupby(trials.state == "reached"):
            axes.plot(rows[importance.setting], rows.cost, "o" if reached else "x", color=INK, alpha=0.6)
        _label_axis(axes, "x", importance.setting, study)
        panels.append(axes)
    return panels


def _pair(study: TuningRecord) -> Axes:
    """Draw the cost over the two settings that interact most."""
    trials = _search_trials(study)
    x, y = study.interactions[0].settings
    axes = panel()
    dots = axes.scatter(trials[x], trials[y], c=trials.cost, cmap="viridis_r", norm="log")
    _label_axis(axes, "x", x, study)
    _label_axis(axes, "y", y, study)
    axes.figure.colorbar(dots, label=f"{study.objective.capitalize()}, misses penalised")
    return axes


def _search_trials(study: TuningRecord) -> pd.DataFrame:
    return tables.trials([study]).query("purpose == 'search' and cost > 0")


def _label_axis(axes: Axes, which: str, setting: str, study: TuningRecord) -> None:
    """Name the "x" or "y" axis after a setting, and give it that setting's scale."""
    axes.set(**{f"{which}label": setting.replace("_", " ")})
    if study.space[setting].log or setting == "batch_size":
        getattr(axes, f"set_{which}scale")("log", base=2 if setting == "batch_size" else 10)
