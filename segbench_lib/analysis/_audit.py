"""The study's published runs under the checks that measured ones meet, and what they then support."""

from dataclasses import dataclass

import numpy as np

from segbench_lib._units import number
from segbench_lib.analysis import _study
from segbench_lib.analysis._checks import Facts, Figure, Flag, least_training_bytes, run_checks, tainting
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._html import Cell, cell, listing
from segbench_lib.records._published import PublishedRun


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
        runs.append((_study.PLATFORMS[printed.device].label, twin or printed, _study.PLATFORMS[printed.device]))
        left = [run for run in left if run is not twin]
    others = [(f"{run.device}, other file {at}", run, None) for at, run in enumerate(left, 1)]
    return [_audit_one(evidence, *found) for found in (*runs, *others)]


def _audit_one(evidence: Evidence, label: str, run: PublishedRun, platform: _study.Platform | None) -> Audited:
    config, card = run.config, evidence.hardware.find(platform.hardware if platform else run.device)
    pixels, is_unet = (config.image_height * config.image_width, run.model_info.total_params == _study.PARAMETERS)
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
            "unet" * is_unet, 64, run.model_info.total_params, pixels * config.batch_size, config.num_classes, 4
        ),
        peak_is_sampled=platform is not None,
        unlearned=[name for name, iou in zip(_study.CLASSES, run.test_metrics.per_class_iou, strict=False) if iou == 0],
    )
    return Audited(label, evidence.colour("published", label), run, platform, facts, run_checks(facts))


def conclusions(audited: list[Audited]) -> list[tuple[str, str]]:
    runs = [one for one in audited if one.platform]
    base, fastest = runs[0], max(runs, key=lambda one: one.facts.step_rate)
    found = []
    if doubted := [one for one in runs if tainting(one.flags, Figure.STEP)]:
        text = (
            f"{fastest.label} is reported at {fastest.facts.step_rate / base.facts.step_rate:.0f}× the training rate of"
            f" the {base.label}."
        )
        for one in doubted:
            needs = (
                f"{number(one.tflops(True) or 0)} TFLOP/s in training and {number(one.tflops(False) or 0)} in inference"
            )
            peak = f"a {one.facts.peak[1]} peak of {one.facts.peak[0]:,g}" if one.facts.peak else "an unknown peak"
            above = "above the peak" in tainting(one.flags, Figure.STEP)
            text += f" {one.label} would need {needs}, " + (
                f"against {peak}." if above else f"which {peak} does not rule out, but the wall clock does not confirm."
            )
        if unsynchronised := [one.label for one in runs if one.platform and not one.platform.timer_waits]:
            text += (
                f" The timers of {listing(unsynchronised)} do not wait for the device, so they measure the queueing of"
                " work, an easy thing to miss on an asynchronous card."
            )
        found.append(("Not supported: a speed-up.", text))
    if bound := [one for one in runs if "host-bound" in tainting(one.flags, Figure.THROUGHPUT)]:
        rates = listing(f"{one.facts.wall_rate:.1f}" for one in bound)
        found.append(
            (
                "Not supported: the opposite ranking.",
                (
                    f"By the wall clock, {listing(one.label for one in bound)} ran at {rates} samples/s."
                    " Those epochs were"
                    " mostly host work, so they do not rank the cards either."
                ),
            )
        )
    accuracies, mious = ([getattr(one.run.test_metrics, name) for one in runs] for name in ("accuracy", "mean_iou"))
    text = (
        f"Test mIoU ranges from {min(mious):.3f} to {max(mious):.3f}, on one seed each, with test crops cut from"
        " training frames."
    )
    if all(len(one.run.test_metrics.per_class_iou) == len(_study.CLASSES) for one in runs):
        ious = np.array([one.run.test_metrics.per_class_iou for one in runs])
        if (zero := (ious == 0).any(0)).any() and not zero.all():
            text += (
                f" Without {listing(np.array(_study.CLASSES)[zero])}, which some run never learned, it is"
                f" {listing(f'{mean:.3f}' for mean in ious[:, ~zero].mean(1))}."
            )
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
