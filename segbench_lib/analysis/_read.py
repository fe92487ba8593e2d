"""Records as tidy tables. Units are in the column names, and what was not measured is NaN."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from segbench_lib.params import HardwareTable, MeasuringSettings, TrainingSettings
from segbench_lib.records import (
    Environment,
    Latency,
    Load,
    Measured,
    Result,
    SweepRecord,
    Trial,
    TuningRecord,
    same_method,
)

GIB = 2**30
Row = dict[str, Any]
# A setting that a record predates was at its default.
TRAINING = TrainingSettings().model_dump(mode="json")
MEASURING = MeasuringSettings().model_dump(mode="json")
PHASES = ["warm_up", "train", "validation", "test", "inference"]
PARTS = {
    "setup_s": ["setup"],
    "warming_s": ["warm_up", "autotune", "restarts"],
    "data_wait_s": ["data_wait"],
    "steps_s": ["steps"],
    "validation_s": ["validation"],
    "checkpoints_s": ["checkpoints"],
}
CURVES = ["loss", "pixel_accuracy", "mean_iou", "f1"]


def frame(rows: Iterable[Row], *columns: str) -> pd.DataFrame:
    """A table that has `columns` even when it is empty, and in which a figure that no row has is NaN."""
    table = pd.DataFrame([{key: np.nan if value is None else value for key, value in row.items()} for row in rows])
    return table.reindex(columns=list(dict.fromkeys([*table.columns, *columns])))


def runs(records: Sequence[Measured], hardware: HardwareTable) -> pd.DataFrame:
    """A row for each record, in their order."""
    parts = (_identity, _work, _quality, _training, _inference, _memory, _energy, _parity)
    rows = []
    for number, record in enumerate(records):
        row = {"record": number} | {key: value for part in parts for key, value in part(record).items()}
        rows.append(row | _money(record, row, hardware))
    return frame(rows)


def epochs(records: Sequence[Measured]) -> pd.DataFrame:
    rows = (
        {"record": number}
        | {name: getattr(epoch, name, None) for name in ("epoch", "samples", "train_s", "val_s", "elapsed_s")}
        | {"samples_per_s": epoch.samples / epoch.train_s, "disturbed": bool(_signs([epoch.load]))}
        | {
            f"{split}_{score}": getattr(getattr(epoch, split, None), score, None)
            for split in ("train", "val")
            for score in CURVES
        }
        for number, record in enumerate(records)
        for epoch in _history(record)
    )
    return frame(rows, "record", "elapsed_s", "val_mean_iou")


def classes(records: Sequence[Measured]) -> pd.DataFrame:
    """Each class's test scores, and its row of the confusion matrix."""
    rows = []
    for number, record in enumerate(records):
        if isinstance(record, Result):
            confusion = np.array(record.test.confusion, float)
            scores = _class_scores(confusion)
            for at, info in enumerate(record.data.classes):
                row = {"record": number, "class_number": at, "class_name": info.name}
                row |= {"test_pixels": int(confusion[at].sum()), "predicted_pixels": confusion[at]}
                rows.append(row | {name: values[at] for name, values in scores.items()})
    return frame(rows, "record", "class_number", "class_name", "test_pixels", "iou")


def latencies(records: Sequence[Measured]) -> pd.DataFrame:
    """A row for each inference probe. `latencies_ms` holds its queries."""
    columns = ["batch_size", "with_transfer", "samples_per_s", "p50_ms", "p90_ms", "p99_ms", "latencies_ms"]
    rows = (
        {"record": number} | {name: getattr(probe, name) for name in columns}
        for number, record in enumerate(records)
        for probe in record.inference
    )
    return frame(rows, "record", *columns)


def sweep_points(records: Sequence[SweepRecord]) -> pd.DataFrame:
    """A row for each setting. The timing columns hold a figure for each repeat."""
    rows = (
        {"sweep": number, "device": record.device, "memory_kind": record.memory_kind}
        | {"latency_limit_ms": record.latency_limit_ms, "recipe": point.series, "cards": 1}
        | _machine(record.environment)
        | point.model_dump(exclude={"recipe", "parity", "series"})
        | {"peak_gib": _gib(point.peak_bytes)}
        | _parity(point)
        for number, record in enumerate(records)
        for point in record.points
    )
    return frame(rows, "sweep", "part", "device", *_machine(records[0].environment) if records else ())


def trials(records: Sequence[TuningRecord]) -> pd.DataFrame:
    def groups(record: TuningRecord) -> Iterator[tuple[str, list[Any]]]:
        yield "default", record.baseline + record.default_judged
        yield from ((name, one.trials + one.judged) for name, one in record.strategies.items())

    def row(record: TuningRecord, trial: Trial) -> Row:
        made_on = record.environments.get(trial.environment or "")
        where = {"machine": made_on and made_on.machine, "hardware": made_on and made_on.hardware}
        return {"recipe": record.recipe} | where | trial.model_dump(exclude={"environment"}) | trial.settings

    rows = (
        {"study": number, "strategy": strategy} | row(record, trial)
        for number, record in enumerate(records)
        for strategy, found in groups(record)
        for trial in found
    )
    return frame(rows, "study", "strategy", "machine", "hardware", "purpose", "state", "cost", "device_s")


def _history(record: Measured) -> Any:
    return record.history  # type: ignore[attr-defined]


def _machine(made_on: Environment) -> Row:
    libraries = {name: version for name, version in made_on.versions.items() if name != "segbench"}
    return {
        "machine_name": made_on.machine or "",
        "hardware": made_on.hardware,
        "is_cpu": made_on.kind == "cpu",
        "driver": made_on.driver or "unknown",
        **made_on.model_dump(include={"host_cpu", "host_cores", "threads", "system"}),
        "versions": libraries,
        "method": same_method(made_on.code),
    }


def _identity(record: Measured) -> Row:
    return {
        **record.run.model_dump(include={"device", "recipe", "seed", "cards", "finished_at"}),
        "kind": getattr(record, "purpose", "run"),
        **_machine(record.environment),
        "release": record.environment.versions.get("segbench", "unknown"),
        "commit": record.environment.commit,
        "in_effect": record.recipe.model_dump(),
        "disturbed_losers": _disturbed_losers(record),
        "precision_used": record.recipe.precision,
        "switches": record.environment.switches,
        **{key: record.params.get(key, default) for key, default in (TRAINING | MEASURING).items()},
        "notes": record.notes,
    }


def _disturbed_losers(record: Measured) -> int | None:
    """Candidates of `tuned` that might have won on a quiet machine."""
    losers = [one for one in record.candidates if one.step_ms and one.recipe.label != record.recipe.label]
    is_unknown = getattr(record, "purpose", "") == "retiming" or any(one.signs is None for one in losers)
    return None if is_unknown else sum(bool(one.signs) for one in losers)


def _work(record: Measured) -> Row:
    data = record.data
    return {
        "data": data.fingerprint,
        "data_name": data.name,
        "data_origin": data.origin,
        "frames": data.frames,
        "data_cautions": [note.removeprefix("Caution: ") for note in data.notes if note.startswith("Caution: ")],
        "classes": len(data.classes),
        "crop_height": data.crop_height,
        "crop_width": data.crop_width,
        **data.leakage.model_dump(),
        "parameters": record.model.parameters,
        "forward_flops": record.model.forward_flops or None,
        "train_flops": record.model.train_flops or None,
    }


def _class_scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """NaN marks a class that is absent from both truth and prediction.

    Training has its own code for this, on purpose: the check on restated scores compares the two.
    """
    hits, truth, predicted = np.diag(confusion), confusion.sum(1), confusion.sum(0)
    shares = {
        "iou": (hits, truth + predicted - hits),
        "precision": (hits, predicted),
        "recall": (hits, truth),
        "f1": (2 * hits, truth + predicted),
    }
    return {name: np.where(truth + predicted, top / bottom.clip(1), np.nan) for name, (top, bottom) in shares.items()}


def _quality(record: Measured) -> Row:
    """Scores come from the confusion matrix, whatever the record states."""
    names = ["mean_iou", "precision", "recall", "f1", "pixel_accuracy", "mean_iou_all", "f1_all", "stated_mean_iou"]
    if not isinstance(record, Result) or not (confusion := np.array(record.test.confusion, float)).any():
        return dict.fromkeys(names) | {"unlearned": []}
    scores = _class_scores(confusion)
    values = [
        *map(np.nanmean, scores.values()),
        confusion.trace() / confusion.sum(),
        *(np.nan_to_num(scores[name]).mean() for name in ("iou", "f1")),
        record.test.mean_iou,
    ]
    missed = (confusion.sum(1) > 0) & (confusion.diagonal() == 0)
    unlearned = [info.name for info, never in zip(record.data.classes, missed, strict=True) if never]
    return dict(zip(names, values, strict=True)) | {"unlearned": unlearned}


def _signs(loads: Iterable[Load | None]) -> list[str]:
    return sorted({sign for load in loads if load for sign in load.signs})


def _training(record: Measured) -> Row:
    timing, history, is_run = record.timing, _history(record), isinstance(record, Result)
    samples, train_s = sum(epoch.samples for epoch in history), sum(epoch.train_s for epoch in history)
    rate, steps, restarts = samples / train_s, timing.step_ms, len(timing.resumed_at_epochs)
    # Format 1 adds the warm-ups of all restarts together.
    warm_ups = 1 + restarts if is_run and record.format == 1 else 1
    warm_up_s = timing.parts_s.get("warm_up", np.nan) / warm_ups
    parts = {column: sum(timing.parts_s.get(name, 0) for name in names) for column, names in PARTS.items()}
    parts |= {"other_s": max(0.0, timing.total_s - sum(parts.values())), "total_s": timing.total_s}
    whole_run = parts | {
        "trained_samples": samples,
        "training_s": getattr(history[-1], "elapsed_s", None),
        "epoch_s": train_s / len(history),
        "first_epoch_s": warm_up_s + getattr(history[0], "elapsed_s", np.nan),
    }
    return (whole_run if is_run else dict.fromkeys(whole_run)) | {
        "train_samples_per_s": rate,
        "stated_samples_per_s": timing.train_samples_per_s,
        "step_batch": timing.batch_size,
        **{f"step_{name}_ms": getattr(steps, name, None) for name in ("mean", "min", "max")},
        "step_samples_per_s": steps and 1e3 * timing.batch_size / steps.median,
        "window_samples_per_s": timing.window_step_ms and 1e3 * timing.batch_size / timing.window_step_ms,
        "matrix_tflops": timing.matrix_tflops,
        "train_tflops": rate / record.run.cards * (record.model.train_flops or np.nan) / 1e12,
        "warm_up_s": warm_up_s,
        "warm_ups": warm_ups,
        "resumed_at": timing.resumed_at_epochs,
        "training_signs": _signs(epoch.load for epoch in history),
        "step_signs": _signs([timing.load]),
        "watched_load": any(stretch.load for stretch in (*history, timing, *record.inference)),
    }


def _inference(record: Measured) -> Row:
    """Throughput at the largest batch, on the device; latency at batch 1, with the host transfer."""
    on_device = [probe for probe in record.inference if not probe.with_transfer]
    batch = max(on_device, key=lambda probe: probe.batch_size, default=None)
    if batch and batch.batch_size == 1 < record.timing.batch_size / record.run.cards:
        batch = None  # one query at a time is no throughput to set against a rival's whole batch
    single = next((probe for probe in record.inference if probe.with_transfer and probe.batch_size == 1), None)

    def quick_ms(probe: Latency) -> float:
        return float(np.percentile(probe.latencies_ms, 25))

    rates = [probe.samples_per_s for probe in record.inference]
    rates += [record.timing.test_samples_per_s / record.run.cards] if record.timing.test_samples_per_s else []
    return {
        "inference_samples_per_s": batch and batch.samples_per_s,
        "quick_inference_samples_per_s": batch and 1e3 * batch.batch_size / quick_ms(batch),
        "inference_tflops": batch and batch.samples_per_s * (record.model.forward_flops or np.nan) / 1e12,
        "latency_ms": single and single.p50_ms,
        "quick_latency_ms": single and quick_ms(single),
        "test_samples_per_s": record.timing.test_samples_per_s,
        "top_inference_samples_per_s": max(rates, default=None),
        "inference_signs": _signs(probe.load for probe in record.inference),
    }


def _gib(size_bytes: float | None) -> float:
    return np.nan if size_bytes is None else size_bytes / GIB


def _memory(record: Measured) -> Row:
    memory, data = record.memory, record.data
    sizes = ["capacity", "peak_reserved", "headroom", "peak_allocated", "average_allocated", "resident_data"]
    # Format 1 leaves mapped files in a CPU's peak: libraries, and up to four bytes for each pixel of the frames.
    counts_files = memory.kind == "process" and isinstance(record, Result) and record.format == 1
    is_mapped = counts_files and (record.recipe.feed == "resident" or not record.recipe.workers)
    pixels = data.ignored_pixels + sum(info.pixels for info in data.classes)
    return {
        "memory_kind": memory.kind,
        "model_gib": _gib(record.model.size_bytes),
        "working_memory_gib": _gib(memory.peak_allocated_bytes) - _gib(memory.resident_data_bytes),
        "peak_is_sampled": False,
        "counts_files": counts_files,
        "mapped_gib": _gib(4 * pixels if is_mapped else 0),
        **{f"{size}_gib": _gib(getattr(memory, f"{size}_bytes")) for size in sizes},
        **{f"{name}_peak_gib": _gib(getattr(memory.phases.get(name), "peak_allocated_bytes", None)) for name in PHASES},
    }


def _energy(record: Measured) -> Row:
    history, energy = _history(record), record.energy
    joules = energy.train_j if energy and energy.train_j else np.nan
    readings = energy.readings if energy else []
    series = {
        name: np.array([getattr(reading, name) for reading in readings], float)
        for name in ("at_s", "power_w", "clock_mhz", "throttled")
    }

    def mean(name: str) -> float:
        return np.nan if np.isnan(series[name]).all() else float(np.nanmean(series[name]))

    metered_s = sum(epoch.train_s + getattr(epoch, "val_s", 0) for epoch in history)
    return {
        "is_metered": energy is not None,
        "energy_wh": joules / 3600 if isinstance(record, Result) else None,
        "sample_energy_j": joules / sum(epoch.samples for epoch in history),
        "card_power_w": joules / metered_s / record.run.cards,
        "power_w": mean("power_w"),
        "clock_mhz": mean("clock_mhz"),
        "throttled_share": mean("throttled"),
        "readings": series,
    }


def _parity(record: Any) -> Row:
    """An error that was not a finite number is infinite."""
    names = ["output_error", "gradient_error", "inference_error", "output_tolerance", "gradient_tolerance"]
    if record.parity is None:
        return dict.fromkeys(names) | {"parity_failed": False}
    errors = {name: np.inf if (value := getattr(record.parity, name)) is None else value for name in names}
    return errors | {"parity_failed": not record.parity.passed}


def _money(record: Measured, row: Row, hardware: HardwareTable) -> Row:
    made_on, card = record.environment, hardware.find(record.environment.hardware)
    peak = card.peak(record.recipe.precision) if card else None
    # A CPU has no meter, so the machine's `host_watts` is all that it draws.
    watts = 0.0 if made_on.kind == "cpu" else None if np.isnan(row["card_power_w"]) else row["card_power_w"]
    price = hardware.price(made_on.machine, made_on.hardware, record.run.cards, watts)
    one_card = hardware.price(made_on.machine, made_on.hardware, 1, watts).usd_per_hour  # inference uses one
    return {
        "peak_tflops": peak and peak[0],
        "peak_precision": peak and peak[1],
        "usd_per_hour": price.usd_per_hour,
        "card_usd_per_hour": one_card,
        "price_basis": price.basis,
        "price_source": price.source,
        "training_usd_per_million": price.usd_per_hour * 1e6 / 3600 / row["train_samples_per_s"],
        "inference_usd_per_million": one_card * 1e6 / 3600 / (row["inference_samples_per_s"] or np.nan),
    }
