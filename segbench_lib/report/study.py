"""The section on the published study, whose runs meet the same checks as measured ones. published.yaml holds it."""

import numpy as np
import pandas as pd

from segbench_lib.analysis.evidence import Evidence
from segbench_lib.analysis.pooling import RunFlags
from segbench_lib.analysis.tables import Row, frame
from segbench_lib.analysis.validity import check_runs
from segbench_lib.params.hardware import HardwareTable
from segbench_lib.records.published import PublishedRun
from segbench_lib.report import figures, plots
from segbench_lib.report.layout import render
from segbench_lib.report.markup import Html, read_yaml
from segbench_lib.report.sections import tripped

STUDY = read_yaml("published.yaml")
CLASSES = STUDY["classes"]
HISTORY_KEYS = {"loss": "loss", "pixel_accuracy": "acc", "mean_iou": "iou", "f1": "f1"}  # ours, and its files'


def published(evidence: Evidence, *own: Html) -> Html:
    """The A100 and Gaudi 2 study: for the `study` profile, or once its files are imported."""
    runs, findings = audit(evidence)
    scored = runs[runs.per_class_iou.map(len) == len(CLASSES)]
    ious = pd.DataFrame(dict(zip(scored.entrant, scored.per_class_iou, strict=True)), CLASSES)
    class_rows = ious.assign(class_name=CLASSES)
    for run in scored.itertuples():
        class_rows[f"{run.entrant}_flags"] = [run.mean_iou_flags] * len(CLASSES)
    return render(
        "published.html",
        own,
        in_full=is_subject(evidence),
        credit=STUDY["credit"],
        runs=runs,
        found=tripped(findings, runs, ["rule", "record"]),
        ious=ious,
        class_rows=class_rows,
        class_columns=[(name, name, ".3f") for name in ious],
        curves={run.entrant: run.history for run in runs.itertuples() if run.history},
        styles=figures.styles(runs.entrant),
        plots=plots,
    )


def is_subject(evidence: Evidence) -> bool:
    return evidence.name == "study" or bool(evidence.contents.of(PublishedRun))


def audit(evidence: Evidence) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Check its runs. An imported file replaces the printed figures that it rounds to; any other is added."""
    imported = evidence.contents.of(PublishedRun)
    rows = []
    for printed in map(PublishedRun.model_validate, STUDY["runs"]):
        run = next((run for run in imported if _rounds_to(run, printed)), printed)
        imported = [other for other in imported if other is not run]
        rows.append(_row(run, STUDY["platforms"][run.device], evidence.own_hardware))
    for number, run in enumerate(imported, 1):
        platform = {"entrant": f"{run.device}, other file {number}", "hardware": run.device}
        rows.append(_row(run, platform, evidence.own_hardware))

    runs, findings = check_runs(frame(rows, *STUDY["unknown"]).reset_index(names="record"))
    flags = RunFlags(findings)
    for like, columns in STUDY["flagged_like"].items():
        runs = runs.assign(**{f"{column}_flags": flags.by_run(runs, like) for column in columns})
    return runs, findings


def unet_flops(pixels: float, classes: float, width: int = 64) -> tuple[float, float]:
    """Count the FLOPs of one sample through the study's UNet: forward, and forward with backward."""
    first = 9 * 3 * width
    products = first + 9 * width**2 + width * classes
    # Each level down has twice the width and a quarter of the pixels, so all levels cost alike.
    products += 4 * 9 * (0.5 + 1) * width**2  # the encoder's two convolutions
    products += 4 * (2 + 9 * (2 + 1)) * width**2  # the decoder's transposed one and its two
    return 2 * products * pixels, 2 * (3 * products - first) * pixels  # the image itself needs no gradient


def _rounds_to(run: PublishedRun, printed: PublishedRun) -> bool:
    gap = run.timing.throughput_samples_per_sec - printed.timing.throughput_samples_per_sec
    return run.device == printed.device and abs(gap) < 0.1


def _row(run: PublishedRun, platform: Row, hardware: HardwareTable) -> Row:
    """Return all that a run states, and the same under the names of the columns that the checks read."""
    row = STUDY["defaults"] | platform
    for part in (run.config, run.model_info, run.timing, run.memory, run.test_metrics, run.dataset_info):
        row |= part.model_dump()
    card = hardware.find(row["hardware"])
    peak = card.peak(row["precision"]) if card else None
    is_unet = row["total_params"] == STUDY["parameters"]
    pixels = row["image_height"] * row["image_width"] if is_unet else np.nan
    forward_flops, train_flops = unet_flops(pixels, row["num_classes"])
    wall_rate = row["train_samples"] / row["avg_epoch_time_sec"]
    step_rate = run.timing.throughput_samples_per_sec
    history: Row = {}
    for split in ("train", "val") if run.history else ():
        history |= {f"{split}_{ours}": run.history.get(f"{split}_{its}", []) for ours, its in HISTORY_KEYS.items()}
    return row | {
        "torch": run.pytorch_version.partition("+")[0],
        "history": history,
        "model": "unet" if is_unet else "",
        "parameters": row["total_params"],
        "classes": row["num_classes"],
        "crop_height": row["image_height"],
        "crop_width": row["image_width"],
        "step_batch": row["batch_size"],
        "forward_flops": forward_flops,
        "train_flops": train_flops,
        "peak_tflops": peak and peak[0],
        "peak_precision": peak and peak[1],
        "train_samples_per_s": wall_rate,
        "train_tflops": wall_rate * train_flops / 1e12,
        "quiet_samples_per_s": wall_rate,
        "step_samples_per_s": step_rate,
        "fed_share": wall_rate / step_rate,
        "top_inference_samples_per_s": run.test_metrics.throughput_samples_per_sec,
        "peak_allocated_gib": row["peak_memory_allocated_gb"],
        "headroom_gib": row.get("capacity_gib", np.nan) - row["peak_memory_reserved_gb"],
        "unlearned": [name for name, iou in zip(CLASSES, row["per_class_iou"], strict=False) if iou == 0],
    }
