"""The study's published figures, put through the same checks as measured ones."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from segbench_lib._units import number
from segbench_lib.analysis import _plots, _study
from segbench_lib.analysis._appendix import findings_table
from segbench_lib.analysis._checks import Facts, Figure, Flag, least_training_bytes, run_checks, tainting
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
from segbench_lib.records._published import PublishedRun

_HISTORY_KEYS = {"loss": "loss", "pixel_accuracy": "acc", "mean_iou": "iou", "f1": "f1"}


@dataclass
class Audited:
    label: str
    colour: str
    run: PublishedRun
    platform: _study.Platform | None
    facts: Facts
    flags: list[Flag]

    def cell(self, value: float | None, figure: Figure | None, decimals: int | None = None) -> Cell:
        return cell(value, tainting(self.flags, figure) if figure else (), decimals)

    def tflops(self, training: bool) -> float | None:
        rate, flops = (
            (self.facts.step_rate, self.facts.train_flops)
            if training
            else (self.facts.inference_rate, self.facts.forward_flops)
        )
        return rate * flops / 1e12 if rate and flops else None


@_plots.styled
def published(evidence: Evidence) -> Html:
    """The A100 and Gaudi 2 study: its figures, their audit, and what they support."""
    runs = audit(evidence)
    source = (
        f"Its result files were imported for {listing(one.label for one in runs if one.run.history)}."
        if any(one.run.history for one in runs)
        else "To add its curves and per-class scores, give its results_*.json files to `segbench import`."
    )
    findings = [(one.label, None, flag) for one in runs for flag in one.flags]
    return join(
        heading("The published A100 and Gaudi 2 study"),
        paragraph(
            f"The figures in this section are published, not measured here, and are never ranked with those above. They are from {_study.CREDIT}.",
            "Because the author published code, logs and results, they can be checked. The cards' generation and capacity, "
            "the kind of split, and how time and memory were read come from that source; the rest is computed.",
            source,
        ),
        _audit_table(runs),
        bullets(_conclusions(runs)),
        findings_table("published-flags", "The published runs under this report's checks.", findings),
        _tables(runs),
        _figures(runs),
    )


def audit(evidence: Evidence) -> list[Audited]:
    """Imported files take the place of the printed figures that they round to; any others are added."""
    runs, left = [], list(evidence.published)
    for printed in _study.printed_runs():
        rate = printed.timing.throughput_samples_per_sec
        twin = next(
            (
                run
                for run in left
                if run.device == printed.device and abs(run.timing.throughput_samples_per_sec - rate) < 0.1
            ),
            None,
        )
        runs.append(
            (_study.PLATFORMS[printed.device].label, twin or printed, _study.PLATFORMS[printed.device])
        )
        left = [run for run in left if run is not twin]
    others = [(f"{run.device}, other file {at}", run, None) for at, run in enumerate(left, 1)]
    return [_audit_one(evidence, *found) for found in (*runs, *others)]


def _audit_one(
    evidence: Evidence, label: str, run: PublishedRun, platform: _study.Platform | None
) -> Audited:
    config, card = run.config, evidence.hardware.find(platform.hardware if platform else run.device)
    pixels, is_unet = (
        config.image_height * config.image_width,
        run.model_info.total_params == _study.PARAMETERS,
    )
    forward, train = _study.unet_flops(pixels, config.num_classes) if is_unet else (None, None)
    facts = Facts(
        wall_rate=run.dataset_info.train_samples / run.timing.avg_epoch_time_sec,
        step_rate=run.timing.throughput_samples_per_sec,
        inference_rate=run.test_metrics.throughput_samples_per_sec,
        seeds=_study.SEEDS,
        train_flops=train,
        forward_flops=forward,
        peak=card.peak(platform.precision if platform else "bf16") if card else None,
        crops_sharing_frame=_study.TEST_CROPS_SHARING_FRAME if platform else 0,
        peak_bytes=run.memory.peak_memory_allocated_gb * 2**30,
        least_bytes=least_training_bytes(
            "unet" * is_unet,
            64,
            run.model_info.total_params,
            pixels * config.batch_size,
            config.num_classes,
            4,
        ),
        peak_is_sampled=platform is not None,
        unlearned=[
            name
            for name, iou in zip(_study.CLASSES, run.test_metrics.per_class_iou, strict=False)
            if iou == 0
        ],
    )
    return Audited(label, evidence.colour("published", label), run, platform, facts, run_checks(facts))


def _audit_table(runs: list[Audited]) -> Html:
    rows: list[list[Entry]] = [
        [
            one.label,
            one.cell(one.facts.step_rate, Figure.STEP, 1),
            one.cell(one.tflops(training=True), Figure.STEP),
            one.cell(one.facts.inference_rate, Figure.INFERENCE, 1),
            one.cell(one.tflops(training=False), Figure.INFERENCE),
            Cell(one.facts.peak[0], f"{one.facts.peak[0]:,g} ({one.facts.peak[1]})")
            if one.facts.peak
            else None,
            one.cell(one.facts.wall_rate, Figure.THROUGHPUT, 1),
            percent(one.facts.wall_rate / one.facts.step_rate),
        ]
        for one in runs
    ]
    columns = [
        "Published run",
        "Training (samples/s)",
        "Needs (TFLOP/s)",
        "Inference (samples/s)",
        "Needs (TFLOP/s)",
        "Card's peak (TFLOP/s)",
        "By wall clock (samples/s)",
        "Epoch in timed steps (%)",
    ]
    return table(
        "published-audit",
        "Published speeds, and what they imply. Where no peak is known for the precision used, the card's highest stands in.",
        columns,
        rows,
    )


def _conclusions(audited: list[Audited]) -> list[tuple[str, str]]:
    runs = [one for one in audited if one.platform]
    base, fastest = runs[0], max(runs, key=lambda one: one.facts.step_rate)
    found = []
    if doubted := [one for one in runs if tainting(one.flags, Figure.STEP)]:
        text = f"{fastest.label} is reported at {fastest.facts.step_rate / base.facts.step_rate:.0f}× the training rate of the {base.label}."
        for one in doubted:
            needs = f"{number(one.tflops(True) or 0)} TFLOP/s in training and {number(one.tflops(False) or 0)} in inference"
            peak = (
                f"a {one.facts.peak[1]} peak of {one.facts.peak[0]:,g}"
                if one.facts.peak
                else "an unknown peak"
            )
            above = "above the peak" in tainting(one.flags, Figure.STEP)
            text += f" {one.label} would need {needs}, " + (
                f"against {peak}."
                if above
                else f"which {peak} does not rule out, but the wall clock does not confirm."
            )
        if unsynchronised := [one.label for one in runs if one.platform and not one.platform.timer_waits]:
            text += f" The timers of {listing(unsynchronised)} do not wait for the device, so they measure the queueing of work, an easy thing to miss on an asynchronous card."
        found.append(("Not supported: a speed-up.", text))
    if bound := [one for one in runs if "host-bound" in tainting(one.flags, Figure.THROUGHPUT)]:
        rates = listing(f"{one.facts.wall_rate:.1f}" for one in bound)
        found.append(
            (
                "Not supported: the opposite ranking.",
                f"By the wall clock, {listing(one.label for one in bound)} ran at {rates} samples/s. Those epochs were mostly host work, so they do not rank the cards either.",
            )
        )
    accuracies, mious = (
        [getattr(one.run.test_metrics, name) for one in runs] for name in ("accuracy", "mean_iou")
    )
    text = f"Test mIoU ranges from {min(mious):.3f} to {max(mious):.3f}, on one seed each, with test crops cut from training frames."
    if all(len(one.run.test_metrics.per_class_iou) == len(_study.CLASSES) for one in runs):
        ious = np.array([one.run.test_metrics.per_class_iou for one in runs])
        if (zero := (ious == 0).any(0)).any() and not zero.all():
            text += f" Without {listing(np.array(_study.CLASSES)[zero])}, which some run never learned, it is {listing(f'{mean:.3f}' for mean in ious[:, ~zero].mean(1))}."
    found.append(("Not supported: a difference in quality.", text))
    spread = (
        f"{min(accuracies):.3f}"
        if max(accuracies) - min(accuracies) < 1e-3
        else f"{min(accuracies):.3f} to {max(accuracies):.3f}"
    )
    found.append(
        (
            "Supported.",
            f"The same network trains on all {len(runs)} platforms to a pixel accuracy of {spread} on that split.",
        )
    )
    return found


def _tables(runs: list[Audited]) -> list[Html]:
    def one_table(
        name: str,
        caption: str,
        figure: Figure | None,
        decimals: int | None,
        columns: dict[str, Callable[[Audited], float | str | None]],
    ) -> Html:
        rows = [
            [
                one.label,
                *(
                    v if isinstance(v := read(one), str) else one.cell(v, figure, decimals)
                    for read in columns.values()
                ),
            ]
            for one in runs
        ]
        return table(f"published-{name}", f"Published: {caption}", ["Published run", *columns], rows)

    def timing(one: Audited) -> list[Entry]:
        times = one.run.timing
        batches = (times.avg_batch_time_sec, times.min_batch_time_sec, times.max_batch_time_sec)
        wall = [
            one.cell(value, Figure.THROUGHPUT, 0)
            for value in (times.total_training_time_sec, times.avg_epoch_time_sec)
        ]
        return [
            one.label,
            *wall,
            *(one.cell(value, Figure.STEP, 3) for value in batches),
            one.cell(times.throughput_samples_per_sec, Figure.STEP, 1),
        ]

    def inference(one: Audited) -> list[Entry]:
        test = one.run.test_metrics
        batches = [
            one.cell(value, Figure.INFERENCE, 3)
            for value in (test.avg_batch_time, test.min_batch_time, test.max_batch_time)
        ]
        return [one.label, *batches, one.cell(test.throughput_samples_per_sec, Figure.INFERENCE, 1)]

    batch_columns = ["Mean batch (s)", "Min batch (s)", "Max batch (s)", "Samples/s"]
    pooled = listing(one.label for one in runs if one.platform and one.platform.reserves_pool)
    return [
        one_table("configuration", "configuration and loader settings.", None, 0, {
            "torch": lambda one: one.run.pytorch_version.partition("+")[0],
            "Crop": lambda one: f"{one.run.config.image_height:g}×{one.run.config.image_width:g}",
            "Training crops": lambda one: one.run.dataset_info.train_samples,
            "Epochs": lambda one: one.run.config.num_epochs,
            "Batch": lambda one: one.run.config.batch_size,
            "Learning rate": lambda one: f"{one.run.config.learning_rate:g}",
            "Workers": lambda one: one.run.config.num_workers,
            "Pinned memory": lambda one: ("yes" if one.platform.pins_memory else "no") if one.platform else "unknown",
        }),
        one_table("quality", "test quality, as means over all classes.", Figure.QUALITY, 3, {
            "Pixel accuracy": lambda one: one.run.test_metrics.accuracy,
            "mIoU": lambda one: one.run.test_metrics.mean_iou,
            "Precision": lambda one: one.run.test_metrics.mean_precision,
            "Recall": lambda one: one.run.test_metrics.mean_recall,
            "F1": lambda one: one.run.test_metrics.mean_f1,
        }),
        table("published-training", "Published: training time.", ["Published run", "Total (s)", "Mean epoch (s)", *batch_columns], map(timing, runs)),
        table("published-inference", "Published: inference time.", ["Published run", *batch_columns], map(inference, runs)),
        one_table("memory", f"memory, in GiB. For {pooled}, reserved is the size of a pool taken at start-up.", Figure.MEMORY, 2, {
            "Model": lambda one: f"{one.run.model_info.model_memory_gb:.2f}",
            "Capacity": lambda one: f"{one.platform.capacity_gib:g}" if one.platform else None,
            "Peak reserved": lambda one: one.run.memory.peak_memory_reserved_gb,
            "Free at peak": lambda one: one.platform.capacity_gib - one.run.memory.peak_memory_reserved_gb if one.platform else None,
            "Peak allocated": lambda one: one.run.memory.peak_memory_allocated_gb,
            "Average allocated": lambda one: one.run.memory.avg_memory_allocated_gb,
        }),
    ]  # fmt: skip


def _figures(runs: list[Audited]) -> list[Html]:
    parts = []
    lines = [
        (
            one.label,
            one.colour,
            {
                (split, score): [one.run.history.get(f"{split}_{key}", [])]
                for split in ("train", "val")
                for score, key in _HISTORY_KEYS.items()
            },
        )
        for one in runs
        if one.run.history
    ]
    if lines:
        parts.append(_plots.curves("published-curves", "Published: learning curves, one seed each.", lines))
    if scored := [one for one in runs if len(one.run.test_metrics.per_class_iou) == len(_study.CLASSES)]:
        dots = [
            (_plots.key(one.label, one.colour, "o", ""), one.run.test_metrics.per_class_iou) for one in scored
        ]
        rows = [
            [name, *(one.cell(one.run.test_metrics.per_class_iou[at], Figure.QUALITY, 3) for one in scored)]
            for at, name in enumerate(_study.CLASSES)
        ]
        parts.append(
            _plots.class_dots("published-class-iou", "Published: IoU of each class.", _study.CLASSES, dots)
        )
        parts.append(
            table(
                "published-class-iou-table",
                "Published: IoU of each class.",
                ["Class", *(one.label for one in scored)],
                rows,
            )
        )
    return parts
