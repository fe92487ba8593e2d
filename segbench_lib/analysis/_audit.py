"""The study's published runs under the checks that measured ones meet."""

from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from segbench_lib.analysis import _canvas, _checks, _plots, _study
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._markup import Html, render
from segbench_lib.analysis._pooling import Taints
from segbench_lib.analysis._read import frame
from segbench_lib.analysis._sections import findings_of
from segbench_lib.records import PublishedRun

_HISTORY_KEYS = {"loss": "loss", "pixel_accuracy": "acc", "mean_iou": "iou", "f1": "f1"}
# What the study did not measure, so that the rules which read it are not checked.
_UNKNOWN = ["window_samples_per_s", "stated_samples_per_s", "matrix_tflops", "stated_mean_iou", "slowed_by", "warm_ups"]
_UNKNOWN += ["inference_slack", "test_pixels_in_train", "test_frames_near_train", "mapped_gib", "output_error"]
_UNKNOWN += ["trails_by", "to_targets_s", "disturbed_losers"]
# The columns of its tables, under a column of measured runs whose checks they share.
_TAINTED_LIKE = {
    "train_samples_per_s": ["train_samples_per_s", "total_training_time_sec", "avg_epoch_time_sec"],
    "step_mean_ms": ["step_samples_per_s", "step_tflops", "step_avg_s", "step_min_s", "step_max_s"],
    "latency_ms": ["top_inference_samples_per_s", "top_inference_tflops", "query_avg_s", "query_min_s", "query_max_s"],
    "mean_iou": ["accuracy", "mean_iou", "mean_precision", "mean_recall", "mean_f1"],
    "headroom_gib": ["peak_memory_reserved_gb", "headroom_gib", "peak_allocated_gib", "avg_memory_allocated_gb"],
}


def published(evidence: Evidence, *own: Html) -> Html:
    """The A100 and Gaudi 2 study: in full for the `study` profile or once its files are imported, else a paragraph."""
    runs, findings = audit(evidence)
    scored = runs[runs.per_class_iou.map(len) == len(_study.CLASSES)]
    ious = pd.DataFrame(dict(zip(scored.entrant, scored.per_class_iou, strict=True)), _study.CLASSES)
    values = {
        "runs": runs,
        "found": findings_of(findings, runs, ["rule", "record"]),
        "ious": ious,
        "curves": {run.entrant: run.history for run in runs.itertuples() if run.history},
        "looks": {entrant: _canvas.look(at) for at, entrant in enumerate(runs.entrant)},
    }
    tools = {"canvas": _canvas, "plots": _plots, "CREDIT": _study.CREDIT}
    full = render("published.html", own, in_full=True, **values, **tools)
    if evidence.name == "study" or evidence._contents.of(PublishedRun):
        return full
    # The audit's tables are saved either way, for those who read them as files.
    return Html(render("published.html", own, in_full=False, **values, **tools).markup, files=full.files)


def audit(evidence: Evidence) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Its runs and their findings. Imported files replace the printed figures that they round to; others are added."""
    chosen: list[tuple[str, PublishedRun, _study.Platform | None]] = []
    left = evidence._contents.of(PublishedRun)
    for printed in _study.printed_runs():
        rate, platform = printed.timing.throughput_samples_per_sec, _study.PLATFORMS[printed.device]
        alike = (run for run in left if run.device == printed.device)
        twin = next((run for run in alike if abs(run.timing.throughput_samples_per_sec - rate) < 0.1), None)
        chosen.append((platform.label, twin or printed, platform))
        left = [run for run in left if run is not twin]
    chosen += [(f"{run.device}, other file {at}", run, None) for at, run in enumerate(left, 1)]
    rows = ({"record": at, "entrant": label} | _row(run, on, evidence) for at, (label, run, on) in enumerate(chosen))
    runs, findings = _checks.check(_checks.add_facts(frame(rows, *_UNKNOWN)))
    taints = Taints(findings)
    flags = {
        f"{column}_flags": [tuple(taints.of(record, like)) for record in runs.record]
        for like, columns in _TAINTED_LIKE.items()
        for column in columns
    }
    return runs.assign(**flags), findings


def _row(run: PublishedRun, platform: _study.Platform | None, evidence: Evidence) -> dict[str, Any]:
    config, timing, test = run.config, run.timing, run.test_metrics
    card = evidence._hardware.find(platform.hardware if platform else run.device)
    peak = card.peak(platform.precision if platform else "bf16") if card else None
    is_unet = run.model_info.total_params == _study.PARAMETERS
    flops = (
        _study.unet_flops(config.image_height * config.image_width, config.num_classes) if is_unet else (np.nan,) * 2
    )
    wall_rate = run.dataset_info.train_samples / timing.avg_epoch_time_sec
    stated = (config, run.model_info, timing, run.memory, test, run.dataset_info)
    return (
        {key: value for part in stated for key, value in part.model_dump().items()}
        | (asdict(platform) if platform else {})
        | {f"step_{end}_s": getattr(timing, f"{end}_batch_time_sec") for end in ("avg", "min", "max")}
        | {f"query_{end}_s": getattr(test, f"{end}_batch_time") for end in ("avg", "min", "max")}
        | {f"{stretch}_signs": [] for stretch in ("training", "step", "inference")}
        | {
            "is_known": platform is not None,
            "torch": run.pytorch_version.partition("+")[0],
            "history": run.history
            and {
                f"{s}_{score}": run.history.get(f"{s}_{key}", [])
                for s in ("train", "val")
                for score, key in _HISTORY_KEYS.items()
            },
            "headroom_gib": platform and platform.capacity_gib - run.memory.peak_memory_reserved_gb,
            "model": "unet" if is_unet else "",
            "width": 64,
            "parameters": run.model_info.total_params,
            "classes": config.num_classes,
            "crop_height": config.image_height,
            "crop_width": config.image_width,
            "step_batch": config.batch_size,
            "cards": 1,
            "accumulate": 1,
            "seed": 0,
            "precision_used": "fp32",
            "forward_flops": flops[0],
            "train_flops": flops[1],
            "peak_tflops": peak and peak[0],
            "peak_precision": peak and peak[1],
            "train_samples_per_s": wall_rate,
            "train_tflops": wall_rate * flops[1] / 1e12,
            "quiet_samples_per_s": wall_rate,
            "step_samples_per_s": timing.throughput_samples_per_sec,
            "fed_share": wall_rate / timing.throughput_samples_per_sec,
            "top_inference_samples_per_s": test.throughput_samples_per_sec,
            "test_crops_sharing_frame": _study.TEST_CROPS_SHARING_FRAME if platform else None,
            "peak_allocated_gib": run.memory.peak_memory_allocated_gb,
            "peak_is_sampled": platform is not None,
            **dict.fromkeys(["watched_load", "parity_failed", "is_cpu", "counts_files"], False),
            "experiment": "published",
            "unlearned": [name for name, iou in zip(_study.CLASSES, test.per_class_iou, strict=False) if iou == 0],
        }
    )
