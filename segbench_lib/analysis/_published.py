"""The report's section on the study's published figures."""

from collections.abc import Callable

from segbench_lib.analysis import _plots, _study
from segbench_lib.analysis._audit import Audited, audit, conclusions
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._findings import findings_table
from segbench_lib.analysis._html import Cell, Entry, Html, bullets, heading, join, listing, paragraph, percent, table

_HISTORY_KEYS = {"loss": "loss", "pixel_accuracy": "acc", "mean_iou": "iou", "f1": "f1"}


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
            "The figures in this section are published, not measured here, and are never ranked with those above. They"
            f" are from {_study.CREDIT}.",
            "Because the author published code, logs and results, they can be checked. The cards' generation and"
            " capacity, the kind of split, and how time and memory were read come from that source; the rest is"
            " computed.",
            source,
        ),
        _audit_table(runs),
        bullets(conclusions(runs)),
        findings_table("published-flags", "The published runs under this report's checks.", findings),
        _tables(runs),
        _figures(runs),
    )


def _audit_table(runs: list[Audited]) -> Html:
    rows: list[list[Entry]] = [
        [
            one.label,
            one.cell(one.facts.step_rate, Figure.STEP, 1),
            one.cell(one.tflops(training=True), Figure.STEP),
            one.cell(one.facts.inference_rate, Figure.INFERENCE, 1),
            one.cell(one.tflops(training=False), Figure.INFERENCE),
            Cell(one.facts.peak[0], f"{one.facts.peak[0]:,g} ({one.facts.peak[1]})") if one.facts.peak else None,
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
        "Published speeds, and what they imply. Where no peak is known for the precision used, the card's highest"
        " stands in.",
        columns,
        rows,
    )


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
                *(v if isinstance(v := read(one), str) else one.cell(v, figure, decimals) for read in columns.values()),
            ]
            for one in runs
        ]
        return table(f"published-{name}", f"Published: {caption}", ["Published run", *columns], rows)

    def timing(one: Audited) -> list[Entry]:
        times = one.run.timing
        batches = (times.avg_batch_time_sec, times.min_batch_time_sec, times.max_batch_time_sec)
        wall = [
            one.cell(value, Figure.THROUGHPUT, 0) for value in (times.total_training_time_sec, times.avg_epoch_time_sec)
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
        one_table(
            "configuration",
            "configuration and loader settings.",
            None,
            0,
            {
                "torch": lambda one: one.run.pytorch_version.partition("+")[0],
                "Crop": lambda one: f"{one.run.config.image_height:g}×{one.run.config.image_width:g}",
                "Training crops": lambda one: one.run.dataset_info.train_samples,
                "Epochs": lambda one: one.run.config.num_epochs,
                "Batch": lambda one: one.run.config.batch_size,
                "Learning rate": lambda one: f"{one.run.config.learning_rate:g}",
                "Workers": lambda one: one.run.config.num_workers,
                "Pinned memory": lambda one: (
                    ("yes" if one.platform.pins_memory else "no") if one.platform else "unknown"
                ),
            },
        ),
        one_table(
            "quality",
            "test quality, as means over all classes.",
            Figure.QUALITY,
            3,
            {
                "Pixel accuracy": lambda one: one.run.test_metrics.accuracy,
                "mIoU": lambda one: one.run.test_metrics.mean_iou,
                "Precision": lambda one: one.run.test_metrics.mean_precision,
                "Recall": lambda one: one.run.test_metrics.mean_recall,
                "F1": lambda one: one.run.test_metrics.mean_f1,
            },
        ),
        table(
            "published-training",
            "Published: training time.",
            ["Published run", "Total (s)", "Mean epoch (s)", *batch_columns],
            map(timing, runs),
        ),
        table(
            "published-inference", "Published: inference time.", ["Published run", *batch_columns], map(inference, runs)
        ),
        one_table(
            "memory",
            f"memory, in GiB. For {pooled}, reserved is the size of a pool taken at start-up.",
            Figure.MEMORY,
            2,
            {
                "Model": lambda one: f"{one.run.model_info.model_memory_gb:.2f}",
                "Capacity": lambda one: f"{one.platform.capacity_gib:g}" if one.platform else None,
                "Peak reserved": lambda one: one.run.memory.peak_memory_reserved_gb,
                "Free at peak": lambda one: (
                    one.platform.capacity_gib - one.run.memory.peak_memory_reserved_gb if one.platform else None
                ),
                "Peak allocated": lambda one: one.run.memory.peak_memory_allocated_gb,
                "Average allocated": lambda one: one.run.memory.avg_memory_allocated_gb,
            },
        ),
    ]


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
        dots = [(_plots.key(one.label, one.colour, "o", ""), one.run.test_metrics.per_class_iou) for one in scored]
        rows: list[list[Entry]] = [
            [name, *(one.cell(one.run.test_metrics.per_class_iou[at], Figure.QUALITY, 3) for one in scored)]
            for at, name in enumerate(_study.CLASSES)
        ]
        parts.append(_plots.class_dots("published-class-iou", "Published: IoU of each class.", _study.CLASSES, dots))
        parts.append(
            table(
                "published-class-iou-table",
                "Published: IoU of each class.",
                ["Class", *(one.label for one in scored)],
                rows,
            )
        )
    return parts
