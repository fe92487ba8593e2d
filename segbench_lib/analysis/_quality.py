"""How well the networks segment."""

import base64
import io
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image

from segbench_lib.analysis import _measures as m
from segbench_lib.analysis import _plots
from segbench_lib.analysis._checks import Figure, tainting
from segbench_lib.analysis._evidence import Evidence, Experiment, Series
from segbench_lib.analysis._html import Html, heading, join, paragraph
from segbench_lib.records._result import Epoch, Prediction

MOST_CLASSES_DRAWN = 40
MOST_PREDICTION_ROWS = 6


@_plots.styled
def quality(evidence: Evidence) -> Html:
    """Test scores, learning curves, each class's IoU, the confusion matrix and predictions."""
    if not evidence.experiments:
        return Html()
    scores = [m.ACCURACY, m.MIOU, m.score("Precision", "precision"), m.score("Recall", "recall"), m.score("F1", "f1")]
    scores += [
        m.score("mIoU, all classes", "mean_iou", all_classes=True),
        m.score("F1, all classes", "f1", all_classes=True),
    ]
    caption = (
        "Test quality. Means skip classes absent from both truth and prediction; the last two columns follow the "
        "study, where such a class scores 0."
    )
    parts = [m.measure_table("quality", caption, evidence.series, scores), _across_models(evidence)]
    for experiment in evidence.drawn:
        for recipe, contest in experiment.contests().items():
            lines = [
                (series.device, series.colour, curve_values([run.result.history for run in series.runs]))
                for series in contest
            ]
            caption = (
                f"{experiment.prefix}Learning curves under {recipe}: the mean over seeds, with the range of validation"
                " shaded."
            )
            parts.append(_plots.curves("curves", caption, lines))
        parts += [_class_iou(experiment), _confusion(experiment)]
    shown = evidence.experiments[0]
    rows = [
        (f"{series.label}, seed {series.first.run.seed}", series.first.predictions)
        for series in shown.series
        if series.first.predictions
    ]
    return join(heading("Quality"), parts, predictions(rows[:MOST_PREDICTION_ROWS], _taint(shown)))


def curve_values(histories: Sequence[Sequence[Epoch]]) -> dict[tuple[str, str], list[list[float]]]:
    return {
        (split, score): [[getattr(getattr(epoch, split), score) for epoch in history] for history in histories]
        for split in ("train", "val")
        for score in _plots.CURVES
    }


def predictions(rows: Sequence[tuple[str, Sequence[Prediction]]], remark: str = "") -> Html:
    if not rows:
        return Html()
    try:
        pictures = [
            (label, found, Image.open(io.BytesIO(base64.b64decode(found.panels_png)), formats=["PNG"]).convert("RGB"))
            for label, kept in rows
            for found in (kept[0], kept[-1])
        ]
    except (OSError, ValueError):
        return paragraph("A record's predictions are damaged, so none are shown.")
    width, height = pictures[0][2].size
    figure, axes = _plots.canvas(len(rows) * (min(1.2, 3.6 * height / width) + 0.3), len(rows), 2)
    for axis, (label, found, picture) in zip(axes, pictures, strict=True):
        axis.imshow(picture, interpolation="none")
        axis.set_title(
            f"{_plots.short(label)}: {_plots.short(found.label, 8)}, {found.pixel_accuracy:.0%} right", size=8
        )
        axis.set_axis_off()
    caption = (
        "The best and the worst test crop by pixel accuracy. Each shows the image, the ground truth and the prediction;"
        " ignored pixels are white."
    )
    return _plots.finish("predictions", caption + remark, figure)


def _taint(experiment: Experiment) -> str:
    flags = tainting([flag for run in experiment.runs for flag in run.flags], Figure.QUALITY)
    return f" † Flagged: {', '.join(flags)}." if flags else ""


def _pooled(series: Series) -> np.ndarray:
    return np.sum([run.result.test.confusion for run in series.runs], axis=0, dtype=float)


def _common_classes(experiment: Experiment) -> list[int]:
    """The classes of the test split, commonest first."""
    truth = _pooled(experiment.series[0]).sum(1)
    return [int(at) for at in np.argsort(-truth, kind="stable") if truth[at]][:MOST_CLASSES_DRAWN]


def _class_iou(experiment: Experiment) -> Html:
    order, dots = _common_classes(experiment), []
    if not order:
        return Html()
    for series in experiment.series:
        ious = np.array([[run.result.test.per_class_iou[at] or 0 for at in order] for run in series.runs])
        dots.append((m.look(series, line=False), ious.mean(0).tolist()))
    caption = (
        f"{experiment.prefix}IoU of the {len(order)} commonest classes in the test split, commonest first; the mean"
        f" over seeds.{_taint(experiment)}"
    )
    return _plots.class_dots("class-iou", caption, [experiment.first.data.classes[at].name for at in order], dots)


def _confusion(experiment: Experiment) -> Html:
    import seaborn

    series, order = (
        max(experiment.series, key=lambda series: m.MIOU.of(series).value or 0),
        _common_classes(experiment),
    )
    if not order:
        return Html()
    counts = _pooled(series)
    shares = 100 * (counts / counts.sum(1, keepdims=True).clip(1))[np.ix_(order, order)]
    names = [_plots.short(experiment.first.data.classes[at].name, 20) for at in order]
    figure, (axis,) = _plots.canvas(min(7, 1.7 + 0.17 * len(order)))
    axis.grid(False)
    shown = axis.imshow(
        shares,
        cmap=seaborn.light_palette(series.colour, as_cmap=True),
        vmin=0,
        vmax=100,
        aspect="auto",
        interpolation="none",
    )
    for row, column in np.argwhere(shares >= 5):
        ink = "white" if shares[row, column] > 60 else "black"
        axis.text(column, row, f"{shares[row, column]:.0f}", ha="center", va="center", size=6.5, color=ink)
    axis.set_xticks(range(len(order)), names, rotation=45, ha="right", rotation_mode="anchor")
    axis.set_yticks(range(len(order)), names)
    axis.set(xlabel="Predicted", ylabel="Truth")
    figure.colorbar(shown, label="Share of the true class (%)", fraction=0.03)
    caption = (
        f"Confusion matrix of {series.label}, which has the highest test mIoU, summed over its seeds. Shares from 5%"
        f" are printed.{_taint(experiment)}"
    )
    return _plots.finish("confusion", caption, figure)


def _across_models(evidence: Evidence) -> Html:
    """Experiments on the same data with different networks."""
    by_data = defaultdict(list)
    for experiment in evidence.experiments:
        by_data[experiment.first.data.fingerprint].append(experiment)
    experiments = max(by_data.values(), key=len)
    if len({(found.first.model.name, found.first.model.parameters) for found in experiments}) < 2:
        return Html()
    figure, axes = _plots.canvas(2.8, columns=2, share_y=True)
    keys = {}
    for at, experiment in enumerate(experiments):
        marker = _plots.MARKERS[at % len(_plots.MARKERS)]
        model = experiment.first.model.name
        name = model if experiment.prefix == f"{model}: " else f"{experiment.prefix}{model}"
        keys[name] = _plots.key(name, _plots.GREY, marker, "")
        for series in experiment.series:
            keys.setdefault(series.device, _plots.key(series.device, series.colour))
            for axis, measure in zip(axes, (m.THROUGHPUT, m.INFERENCE), strict=True):
                points = [(speed, run.result.test.mean_iou) for run in series.runs if (speed := measure.read(run))]
                if points:
                    axis.plot(
                        *zip(*points, strict=True),
                        marker,
                        color=series.colour,
                        mfc=m.look(series).get_markerfacecolor(),
                    )
                axis.set_xlabel(measure.title)
    for axis in axes:
        axis.set_xlim(left=0)
    axes[0].set_ylabel("Test mIoU")
    _plots.legend(figure, list(keys.values()))
    caption = (
        "Quality against speed across networks on the same data, a mark a seed; hollow marks are the reference recipe."
        f" This is no ranking of devices.{_taint(experiments[0])}"
    )
    return _plots.finish("quality-against-speed", caption, figure)
