"""The sweep: batch size, resolution, each step from `reference` to `tuned`, the input pipeline, and models."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from matplotlib.axes import Axes

from segbench_lib._units import number
from segbench_lib.analysis import _plots
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._html import (
    Cell,
    Entry,
    Html,
    bullets,
    cell,
    heading,
    join,
    listing,
    paragraph,
    percent,
    table,
)
from segbench_lib.analysis._measures import gib, ratio_cell
from segbench_lib.analysis._statistics import centre, ratio
from segbench_lib.records._sweep import Part, Point, SweepRecord

BUSY = 0.9  # of the rate with no input: the device is then the limit
_TITLES: dict[Part, str] = {
    "batch": "Batch size",
    "resolution": "Resolution",
    "steps": "From reference to tuned, one change at a time",
    "input": "Input pipeline",
    "models": "Models",
}
_LOOKS = {"reference": ("--", "o"), "tuned, not compiled": (":", "s"), "tuned": ("-", "D")}


@_plots.styled
def sweep(evidence: Evidence) -> Html:
    """Each swept device's answers. Empty where no sweep has run."""
    if not evidence.sweeps:
        return Html()
    coloured = [(record, evidence.colour(record.device, record.environment.hardware)) for record in evidence.sweeps]
    scopes = [
        f"{record.device} ({record.environment.hardware}): {point.model},"
        f" {f'width {point.width}' if point.width else 'published size'}"
        for record in evidence.sweeps
        for point in record.points[:1]
    ]
    parts = [join(heading(title, 3), body) for part, title in _TITLES.items() if (body := _part(part, coloured)).markup]
    return join(
        heading("Sweep: what limits each device?"),
        paragraph(
            f"Measured on random or generated inputs, on {listing(scopes)}.",
            "Each figure is the mean over repeats, taken in turn, of a median of synchronised steps; ± is half the"
            " range of the repeats.",
        ),
        parts,
    )


@_plots.styled
def show_sweep(record: SweepRecord, part: Part) -> Html:
    """One part of a sweep under way."""
    body = _part(part, [(record, _plots.COLOURS[0])])
    return body if body.markup else paragraph("The profile leaves this part out (setting: sweep.parts).")


def _part(part: Part, coloured: Sequence[tuple[SweepRecord, str]]) -> Html:
    found = [
        (record, colour, points)
        for record, colour in coloured
        if (points := [p for p in record.points if p.part == part])
    ]
    if not found:
        return Html()
    if part == "steps":
        return join(_steps(record, points) for record, _, points in found)
    if part == "input":
        return join(_input(record, points) for record, _, points in found)
    tables = [_sizes(part, record, points) for record, _, points in found]
    if part == "models":
        return join(tables, paragraph("For quality against speed, train them: --set compare_models=unetpp,segformer."))
    answers = [text for record, _, points in found for text in _best_batches(record, points)] if part == "batch" else []
    return join(bullets(answers, "sweep-answers"), _curves(part, found), tables)


def _rates(point: Point, times_ms: list[float]) -> list[float]:
    return [1e3 * point.batch_size / value for value in times_ms]


def _spread(values: list[float]) -> Cell:
    if not values:
        return cell(None)
    middle = centre(values)
    return Cell(middle, f"{number(middle)} ±{(max(values) - min(values)) / 2 / middle:.0%}")


def _state(point: Point) -> str:
    return "" if point.status == "ok" else point.status + f" ({point.detail})" * bool(point.detail)


def _sizes(part: Part, record: SweepRecord, points: list[Point]) -> Html:
    rows: list[list[Entry]] = []
    for point in points:
        size = [point.parameters, point.train_flops and point.train_flops / 1e9] * (part == "models")
        figures = [
            _spread(_rates(point, point.step_ms)),
            _spread(_rates(point, point.inference_ms)),
            _spread(point.inference_ms),
        ]
        rows.append([point.series, point.label, *size, *figures, gib(point.peak_bytes), _state(point)])
    first = {"batch": "Batch", "resolution": "Crop"}.get(part, "Model")
    columns = ["Recipe", first, *["Parameters", "Training GFLOP a sample"] * (part == "models")]
    columns += ["Training (samples/s)", "Inference (samples/s)", "Latency (ms)", "Training peak (GiB)", "Outcome"]
    if not any(row[-1] for row in rows):
        columns, rows = columns[:-1], [row[:-1] for row in rows]
    fixed = f"{points[0].height}x{points[0].crop_width} crops" if part == "batch" else f"batch {points[0].batch_size}"
    memory = " Memory is the whole process's." * (record.memory_kind == "process")
    return table(f"sweep-{part}", f"{_TITLES[part]} on {record.device}, at {fixed}.{memory}", columns, rows)


def _best_batches(record: SweepRecord, points: list[Point]) -> list[tuple[str, str]]:
    answers = []
    for series, found in _by_series(points).items():
        fitting = [point.batch_size for point in found if point.step_ms]
        limit = (
            "larger ran out of memory"
            if any(point.status == "out of memory" for point in found)
            else "no larger was tried"
        )
        text = f"The largest training batch was {max(fitting)}; {limit}." if fitting else "No batch could be trained."
        quick = [
            point for point in found if point.inference_ms and centre(point.inference_ms) <= record.latency_limit_ms
        ]
        if quick:
            best = max(quick, key=lambda point: centre(_rates(point, point.inference_ms)))
            slowest = min(_rates(best, best.inference_ms))
            ties = [
                point.batch_size
                for point in quick
                if point is not best and max(_rates(point, point.inference_ms)) >= slowest
            ]
            text += (
                f" Within {record.latency_limit_ms:g} ms, batch {best.batch_size} infers fastest, at"
                f" {number(centre(_rates(best, best.inference_ms)))}"
                f" samples/s{f'; its repeats overlap those of {listing(ties)}' * bool(ties)}."
            )
        else:
            text += f" No batch answers within {record.latency_limit_ms:g} ms."
        answers.append((f"{record.device}, {series}.", text))
    return answers


def _by_series(points: list[Point]) -> dict[str, list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[point.series].append(point)
    return groups


def _curves(part: Part, found: Sequence[tuple[SweepRecord, str, list[Point]]]) -> Html:
    figure, (left, right) = _plots.canvas(2.9, columns=2)
    keys = []

    def draw(axis: Axes, xs: list[float], ys: list[list[float]], colour: str, series: str) -> None:
        line, marker = _LOOKS.get(series, ("-", "o"))
        middles = [centre(values) for values in ys]
        reach = [
            [max(0, abs(end(values) - middle)) for values, middle in zip(ys, middles, strict=True)]
            for end in (min, max)
        ]
        axis.errorbar(
            xs,
            middles,
            reach if xs else None,
            color=colour,
            linestyle=line,
            marker=marker,
            markersize=3.5,
            elinewidth=0.8,
        )

    def size(point: Point) -> float:
        return point.batch_size if part == "batch" else point.height * point.crop_width / 1e3

    for record, colour, points in found:
        for series, members in _by_series(points).items():
            trained, inferred = [p for p in members if p.step_ms], [p for p in members if p.inference_ms]
            draw(left, list(map(size, trained)), [_rates(p, p.step_ms) for p in trained], colour, series)
            xs = [centre(p.inference_ms) if part == "batch" else size(p) for p in inferred]
            draw(right, xs, [_rates(p, p.inference_ms) for p in inferred], colour, series)
            for x, point in zip(xs, inferred, strict=True):
                if part == "batch" and len(found) == 1:
                    right.annotate(
                        point.label,
                        (x, centre(_rates(point, point.inference_ms))),
                        (4, -8),
                        textcoords="offset points",
                        size=6.5,
                    )
            line, marker = _LOOKS.get(series, ("-", "o"))
            keys.append(_plots.key(f"{record.device}, {series}", colour, marker, line))
    pixels = "Pixels a crop (thousands)"
    left.set(xlabel="Batch size" if part == "batch" else pixels, ylabel="Training (samples/s)", ylim=(0, None))
    right.set(
        xlabel="Latency of a batch (ms)" if part == "batch" else pixels, ylabel="Inference (samples/s)", ylim=(0, None)
    )
    if part == "batch":
        right.axvline(found[0][0].latency_limit_ms, color="black", linewidth=0.8)
        keys.append(_plots.key("latency limit", "black"))
    if any(point.step_ms for _, _, points in found for point in points):
        _plots.log_axis(left, "x", 2 if part == "batch" else 10)
        _plots.log_axis(right, "x")
    _plots.legend(figure, keys)
    caption = (
        "Throughput against batch size, and against latency." if part == "batch" else "Throughput against crop size."
    )
    return _plots.finish(f"sweep-{part}-curves", f"{caption} Bars span the repeats.", figure)


def _steps(record: SweepRecord, points: list[Point]) -> Html:
    by_label, rows = {point.label: point for point in points}, list[list[Entry]]()
    for point in points:
        base, parity = by_label.get(point.against or ""), point.parity
        flags = ("parity",) if parity and not parity.passed else ()
        gains = [
            (
                ratio(getattr(base, name), getattr(point, name))
                if base and getattr(base, name) and getattr(point, name)
                else None
            )
            for name in ("step_ms", "inference_ms")
        ]
        errors = [
            Cell(value, f"{value:.0e}", flags) if (value := getattr(parity, name, None)) else cell(None)
            for name in ("output_error", "gradient_error")
        ]
        label = point.label + f": {_state(point)}" * (point.status != "ok")
        rows.append(
            [
                label,
                point.against or "",
                _spread(_rates(point, point.step_ms)),
                *ratio_cell(gains[0], flags),
                *ratio_cell(gains[1], flags),
                *errors,
            ]
        )
    columns = [
        "Change",
        "Made to",
        "Training (samples/s)",
        "Training gain (×)",
        "95% interval",
        "Inference gain (×)",
        "95% interval",
        "Output error",
        "Gradient error",
    ]
    return table(
        "sweep-steps",
        f"Each change on {record.device}, with its relative error against float64. Intervals are over repeats.",
        columns,
        rows,
    )


def _input(record: SweepRecord, points: list[Point]) -> Html:
    bare = next((point for point in points if point.source is None and point.step_ms), None)
    if bare is None:
        return paragraph(
            f"On {record.device} the bare step failed, so the input pipelines have nothing to be compared with."
        )

    def busy(point: Point) -> float | None:
        if not point.fed_step_ms:
            return None
        return statistics.fmean(point.step_ms or bare.step_ms) / statistics.fmean(point.fed_step_ms)

    answers = []
    for series, found in _by_series([point for point in points if point.fed_step_ms]).items():
        enough = [point for point in found if (busy(point) or 0) >= BUSY]
        best = max(found, key=lambda point: busy(point) or 0)
        text = (
            f"The device is the limit, with {enough[0].label}."
            if enough
            else f"The host is the limit: at best, with {best.label}, steps run at {busy(best):.0%} of their bare rate."
        )
        answers.append((f"{record.device}, {series}.", text))
    rows: list[list[Entry]] = [
        [
            point.series,
            point.label + f": {_state(point)}" * (point.status != "ok"),
            _spread(_rates(point, point.feed_ms)),
            _spread(_rates(point, point.fed_step_ms or point.step_ms)),
            percent(busy(point)),
        ]
        for point in points
    ]
    shared = " On a CPU, workers and steps share the same cores." * (record.environment.kind == "cpu")
    caption = (
        f"Input pipelines on {record.device}, under the tuned recipe. The device counts as the limit from {BUSY:.0%} of"
        f" the bare rate.{shared}"
    )
    columns = [
        "Source",
        "Loader",
        "Input alone (samples/s)",
        "Training (samples/s)",
        "Of bare steps timed beside it (%)",
    ]
    return join(bullets(answers, "sweep-answers"), table("sweep-input", caption, columns, rows))
