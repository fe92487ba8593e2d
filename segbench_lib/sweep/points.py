"""The points of each part of a sweep."""

from typing import Any

from segbench_lib.devices.base import Device
from segbench_lib.host import core_count
from segbench_lib.params import Params, swept_batch_sizes, swept_crops
from segbench_lib.records import Part, Point, Recipe
from segbench_lib.training.autotune import candidates
from segbench_lib.units import plural

_REWRITES = ("skip_bias", "pad_channels", "as_products", "fold_norm", "fuse_relu")


def plan(part: Part, device: Device, params: Params) -> list[Point]:
    sweep, tuned = params.sweep, candidates(device, params)[0]
    # Compiling and searching for kernels cost most of a minute a shape, so the wide grids do without.
    uncompiled = candidates(device, params.model_copy(update={"compile": "off"}))[0]
    quick = tuned if params.compile == "on" else uncompiled.but(kernel_search=False)
    recipes = {"reference": device.reference(), "tuned" if quick == tuned else "tuned, not compiled": quick}

    def point(series: str, label: object, recipe: Recipe, **other: Any) -> Point:
        shape = {
            "model": params.model,
            "batch_size": params.batch_size,
            "height": params.crop_height,
            "crop_width": params.crop_width,
        }
        return Point(part=part, series=series, label=str(label), recipe=recipe, width=params.width, **(shape | other))

    if part == "batch":
        sizes = swept_batch_sizes(params, device.kind)
        compiled = [] if quick == tuned else sorted(sweep.compiled_batch_sizes or {1, params.batch_size})
        points = [point(name, size, recipe, batch_size=size) for name, recipe in recipes.items() for size in sizes]
        return points + [point("tuned", size, tuned, batch_size=size) for size in compiled]
    if part == "resolution":
        return [
            point(name, f"{height}x{width}", recipe, height=height, crop_width=width)
            for name, recipe in recipes.items()
            for height, width in swept_crops(params)
        ]
    if part == "models":
        return [
            point(name, model, recipe, model=model)
            for model in dict.fromkeys([params.model, *sweep.models])
            for name, recipe in recipes.items()
        ]
    if part == "steps":
        return [point("steps", label, recipe, **other) for label, recipe, other in _steps(device, tuned)]

    counts = sorted({min(workers, core_count()) for workers in sweep.workers})
    loader = tuned.but(feed="loader", pin_memory=device.reference().pin_memory)
    points = [point("no input", "a batch already on the device", tuned)]
    for source, series in (("png", "PNG files"), ("store", "frame store")):
        points += [point(series, plural(count, "worker"), loader.but(workers=count), source=source) for count in counts]
    other_way = loader.but(workers=counts[-1], pin_memory=not loader.pin_memory)
    lacking = {"status": "unsupported"} if device.kind == "cpu" else {}
    pinning = "pinned" if other_way.pin_memory else "not pinned"
    points.append(point(f"frame store, {pinning}", plural(counts[-1], "worker"), other_way, source="store", **lacking))
    lacking = {} if tuned.feed == "resident" else {"status": "unsupported"}
    return [*points, point("resident", "no loader", tuned, source="resident", **lacking)]


def _steps(device: Device, tuned: Recipe) -> list[tuple[str, Recipe, dict[str, Any]]]:
    """Each change is made to the last one that `tuned` keeps, so the chain ends at `tuned`."""
    last, recipe = "strict fp32", device.reference().but(precision="fp32")
    steps: list[tuple[str, Recipe, dict[str, Any]]] = [(last, recipe, {})]

    def change(label: str, kept: bool, status: str = "ok", detail: str | None = None, **fields: Any) -> None:
        nonlocal last, recipe
        steps.append((label, recipe.but(**fields), {"against": last, "status": status, "detail": detail}))
        if kept and status == "ok":
            last, recipe = label, recipe.but(**fields)

    for label, precision in (("TF32", "tf32"), ("fp16", "fp16"), ("bf16", "bf16")):
        status = "ok" if precision in device.precisions else "unsupported"
        change(label, precision in ("tf32", tuned.precision), status, precision=precision)
    change("channels last", tuned.channels_last, channels_last=True)
    if tuned.kernel_search:
        change("kernel search", True, kernel_search=True, deterministic=False)
    elif recipe.deterministic and not tuned.deterministic:
        change("not deterministic", True, deterministic=False)
    if tuned.fused_optimizer:
        change("fused optimiser", True, fused_optimizer=True)
    if rewrites := {name: True for name in _REWRITES if getattr(tuned, name)}:
        change("rewritten layers", True, "ok", None, **rewrites)
    compiled = device.candidates(True)[0]
    wanted = tuned.compiler or tuned.graphs
    status, detail = ("ok", None) if wanted else ("skipped", "set compile=on")
    change(
        "compiled" if compiled.compiler else "device graphs",
        True,
        status,
        detail,
        compiler=compiled.compiler,
        graphs=compiled.graphs,
    )
    return steps
