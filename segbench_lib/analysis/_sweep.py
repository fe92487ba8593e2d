"""The sweep: batch size, resolution, each step from `reference` to `tuned`, the input pipeline, and models."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from segbench_lib.analysis import _canvas, _read, _statistics
from segbench_lib.analysis._entrants import name_setups
from segbench_lib.analysis._markup import Html, render
from segbench_lib.records import Part, SweepRecord

if TYPE_CHECKING:
    from segbench_lib.analysis._evidence import Evidence

BUSY = 0.9  # of the rate with no input: the device is then the limit
_RATES = {"training": "step_ms", "inference": "inference_ms", "feed": "feed_ms", "fed": "fed_step_ms"}


def sweep(evidence: "Evidence", *own: Html) -> Html:
    """Each swept device's answers. Empty where no sweep has run."""
    return Html() if evidence.sweep_points.empty else _render(evidence.sweep_points, None, own)


def one_part(record: SweepRecord, part: Part) -> Html:
    return _render(name_setups(_read.sweep_points([record])), part, ())


def _render(points: pd.DataFrame, only: Part | None, own: Any) -> Html:
    tools = {"best_batch": best_batch, "with_gains": with_gains, "with_shares": with_shares, "curves": _curves}
    return render(
        "sweep.html", own, points=with_rates(points) if len(points) else points, only=only, BUSY=BUSY, **tools
    )


def with_rates(points: pd.DataFrame) -> pd.DataFrame:
    """Samples a second for each timing: the geometric mean of the repeats, their ends, and half their range."""
    rows = []
    for point in points.to_dict("records"):
        for name, column in _RATES.items():
            rates = 1e3 * point["batch_size"] / np.array(point[column] or [np.nan])
            point |= {name: np.exp(np.log(rates).mean()), f"{name}_min": rates.min(), f"{name}_max": rates.max()}
            point[f"{name}_spread"] = (rates.max() - rates.min()) / 2 / point[name]
        point |= {f"{name}_flags": _disturbance(point) for name in (*_RATES, "latency_ms", "share")}
        point["latency_ms"] = 1e3 * point["batch_size"] / point["inference"]
        point["kilopixels"] = point["height"] * point["crop_width"] / 1e3
        point["train_gflop"] = point["train_flops"] / 1e9
        detail = f" ({point['detail']})" if isinstance(point["detail"], str) else ""
        point["outcome"] = "" if point["status"] == "ok" else point["status"] + detail
        point["described"] = f"{point['label']}: {point['outcome']}" if point["outcome"] else point["label"]
        rows.append(point)
    return pd.DataFrame(rows)


def best_batch(points: pd.DataFrame) -> dict[str, Any]:
    """The largest batch that trained; the fastest within the latency limit, and those level with it."""
    quick = points[points.latency_ms <= points.latency_limit_ms].sort_values("inference", ascending=False)
    best = quick.iloc[0] if len(quick) else None
    return {
        "largest": points.batch_size[points.training.notna()].max(),
        "ran_out": (points.status == "out of memory").any(),
        "best": best,
        "level": [] if best is None else sorted(quick.batch_size[1:][quick.inference_max[1:] >= best.inference_min]),
    }


def with_gains(points: pd.DataFrame) -> list[dict[str, Any]]:
    """Each step over the one that it changes."""
    rows = {point["label"]: point for point in points.to_dict("records")}
    for point in rows.values():
        base, flags = rows.get(point["against"]), ("parity",) if point["parity_failed"] else ()
        for name, column in (("training_gain", "step_ms"), ("inference_gain", "inference_ms")):
            gain = _statistics.Interval()
            if base and base[column] and point[column]:
                gain = _statistics.difference(np.log(base[column]), np.log(point[column])).exp()
            point |= {name: gain.value, f"{name}_low": gain.low, f"{name}_high": gain.high}
            point[f"{name}_flags"] = flags + _disturbance(point, base or point)
        point |= {"output_error_flags": flags, "gradient_error_flags": flags}
        point["against"] = base["label"] if base else ""
    return list(rows.values())


def with_shares(points: pd.DataFrame) -> pd.DataFrame | None:
    """Fed steps over the bare ones that were timed beside them. None where the bare step failed."""
    bare = points.training[points.source.isna()].dropna()
    if bare.empty:
        return None
    points = points.assign(share=points.fed / points.training.fillna(bare.iloc[0]))
    return points.assign(
        fed=points.fed.fillna(points.training), fed_spread=points.fed_spread.fillna(points.training_spread)
    )


def _disturbance(*points: dict[str, Any]) -> tuple[str, ...]:
    return ("disturbed",) if any(point["signs"] for point in points) else ()


def _curves(points: pd.DataFrame, part: Part) -> list[Any]:
    pixels = ("kilopixels", "Pixels a crop (thousands)")
    across = (
        [("batch_size", "Batch size"), ("latency_ms", "Latency of a batch (ms)")] if part == "batch" else [pixels] * 2
    )
    lines = {f"{setup}, {recipe}": rows for (setup, recipe), rows in points.groupby(["setup", "recipe"], sort=False)}
    looks, panels = {label: _canvas.look(at) for at, label in enumerate(lines)}, []
    for (x, label), y in zip(across, ("training", "inference"), strict=True):
        panels.append(axis := _canvas.panel(xlabel=label, ylabel=f"{y.capitalize()} (samples/s)"))
        for name, rows in lines.items():
            rows = rows.dropna(subset=y)
            axis.plot(rows[x], rows[y], **looks[name])
            axis.vlines(rows[x], rows[f"{y}_min"], rows[f"{y}_max"], color=looks[name]["color"], linewidth=0.8)
        if x == "latency_ms":
            axis.axvline(points.latency_limit_ms.iloc[0], color=_canvas.INK, linewidth=0.6)
        axis.set_ylim(0)
        if points[y].notna().any():
            _canvas.log_axis(axis, "x", 2 if x == "batch_size" else 10)
    return [*panels, _canvas.key(looks)]
