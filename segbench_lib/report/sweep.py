"""The section on the sweep: batch size, resolution, each step from `reference` to `tuned`, input, and models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from segbench_lib.analysis import stats, tables
from segbench_lib.analysis.configurations import name_setups
from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.tables import Row
from segbench_lib.records.sweep import Part, SweepRecord
from segbench_lib.report.figures import INK, line_legend, panel, styles
from segbench_lib.report.layout import render
from segbench_lib.report.markup import Html

BUSY = 0.9  # of the rate with no input: the device is then the limit
# Each rate, and the timing that it comes from. "feed" is the loader alone, and "fed" a step that waits for it.
RATES = {"training": "step_ms", "inference": "inference_ms", "feed": "feed_ms", "fed": "fed_step_ms"}


def sweep(evidence: Evidence, *own: Html) -> Html:
    """Each swept device's answers. Empty where no sweep has run."""
    return Html() if evidence.sweep_points.empty else _render(evidence.sweep_points, None, own)


def one_part(record: SweepRecord, part: Part) -> Html:
    """Show one part of one sweep."""
    return _render(name_setups(tables.sweep_points([record])), part, ())


def _render(points: pd.DataFrame, only: Part | None, own: Sequence[Html]) -> Html:
    points = tables.frame(map(_with_rates, points.to_dict("records")), "part")
    tools = {"best_batch": _best_batch, "with_gains": _with_gains, "with_shares": _with_shares, "curves": _curves}
    return render("sweep.html", own, points=points, only=only, BUSY=BUSY, **tools)


def _with_rates(point: Row) -> Row:
    """Add the samples a second of each timing: the geometric mean of the repeats, their ends, and half their range."""
    for name, timing in RATES.items():
        rates = 1e3 * point["batch_size"] / np.array(point[timing] or [np.nan])
        point[name] = np.exp(np.log(rates).mean())
        point[f"{name}_min"] = rates.min()
        point[f"{name}_max"] = rates.max()
        point[f"{name}_spread"] = np.ptp(rates) / 2 / point[name]
    detail = f" ({point['detail']})" if isinstance(point["detail"], str) else ""
    outcome = "" if point["status"] == "ok" else point["status"] + detail
    return point | {
        **{f"{name}_flags": _disturbance(point) for name in (*RATES, "latency_ms", "share")},
        "latency_ms": 1e3 * point["batch_size"] / point["inference"],
        "kilopixels": point["height"] * point["crop_width"] / 1e3,
        "train_gflop": point["train_flops"] / 1e9,
        "outcome": outcome,
        "described": f"{point['label']}: {outcome}" if outcome else point["label"],
    }


def _best_batch(points: pd.DataFrame) -> Row:
    """Find the largest batch that trained, the fastest within the latency limit, and those level with it."""
    in_time = points[points.latency_ms <= points.latency_limit_ms].sort_values("inference", ascending=False)
    best = in_time.iloc[0] if len(in_time) else None
    others = in_time[1:]
    return {
        "largest": points.batch_size[points.training.notna()].max(),
        "ran_out": (points.status == "out of memory").any(),
        "best": best,
        "level": [] if best is None else sorted(others.batch_size[others.inference_max >= best.inference_min]),
    }


def _with_gains(points: pd.DataFrame) -> list[Row]:
    """Add each step's gain over the one that it changes."""
    rows = {point["label"]: point for point in points.to_dict("records")}
    for point in rows.values():
        base = rows.get(point["against"])
        flags = ["parity"] if point["parity_failed"] else []
        for name, timing in {"training_gain": "step_ms", "inference_gain": "inference_ms"}.items():
            gain = stats.Interval()
            if base and base[timing] and point[timing]:
                gain = stats.difference(np.log(base[timing]), np.log(point[timing])).exp()
            point |= gain.columns(name) | {f"{name}_flags": flags + _disturbance(point, base or point)}
        point |= {"output_error_flags": flags, "gradient_error_flags": flags, "against": base["label"] if base else ""}
    return list(rows.values())


def _with_shares(points: pd.DataFrame) -> pd.DataFrame | None:
    """Add the rate of fed steps as a share of the bare ones that were timed beside them. None if those failed."""
    bare = points.training[points.source.isna()].dropna()
    if bare.empty:
        return None
    return points.assign(
        share=points.fed / points.training.fillna(bare.iloc[0]),
        fed=points.fed.fillna(points.training),
        fed_spread=points.fed_spread.fillna(points.training_spread),
    )


def _disturbance(*points: Row) -> list[str]:
    return ["disturbed"] if any(point["signs"] for point in points) else []


def _curves(points: pd.DataFrame, training_x: str, inference_x: str) -> list[Any]:
    """Draw training and inference throughput, each against a column."""
    titles = {
        "batch_size": "Batch size",
        "latency_ms": "Latency of a batch (ms)",
        "kilopixels": "Pixels a crop (thousands)",
    }
    names = points.setup + ", " + points.recipe
    lines = styles(names.unique())
    panels = []
    for x, y in [(training_x, "training"), (inference_x, "inference")]:
        axes = panel(xlabel=titles[x], ylabel=f"{y.capitalize()} (samples/s)")
        for name, rows in points.dropna(subset=y).groupby(names, sort=False):
            axes.plot(rows[x], rows[y], **lines[name])
            axes.vlines(rows[x], rows[f"{y}_min"], rows[f"{y}_max"], color=lines[name]["color"], linewidth=0.8)
        if x == "latency_ms":
            axes.axvline(points.latency_limit_ms.iloc[0], color=INK, linewidth=0.6)
        axes.set_ylim(0)
        if points[y].notna().any():
            axes.set_xscale("log", base=2 if x == "batch_size" else 10)
        panels.append(axes)
    return [*panels, line_legend(lines)]
