"""The records of a folder, checked and grouped into what may be compared."""

import math
import string
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from segbench_lib._errors import InputError
from segbench_lib._files import project_folder, read_json
from segbench_lib.analysis._checks import Facts, Flag, least_training_bytes, run_checks
from segbench_lib.analysis._plots import COLOURS
from segbench_lib.params._hardware import Card, HardwareTable, read_hardware
from segbench_lib.params._schema import TrainingSettings
from segbench_lib.records import _folder
from segbench_lib.records._published import PublishedRun, as_published
from segbench_lib.records._result import Failure, Result
from segbench_lib.records._sweep import SweepRecord
from segbench_lib.records._tuning import TARGET_RULE, TuningRecord, derived_target

SMALL_STEP_FLOPS = 1e12  # a few milliseconds on a current card, where launching kernels costs as much
MOST_DRAWN = 3  # experiments that get figures; the rest appear in the tables


@dataclass(eq=False)
class Run:
    result: Result
    imported: bool
    flags: list[Flag] = field(default_factory=list)
    target_miou: float | None = None

    @property
    def wall_rate(self) -> float:
        history = self.result.history
        return sum(epoch.samples for epoch in history) / sum(epoch.train_s for epoch in history)

    def to_target(self) -> tuple[float, float] | None:
        """Seconds and samples at the first validation that meets the target. A miss is infinite."""
        if self.target_miou is None:
            return None
        samples = 0
        for epoch in self.result.history:
            samples += epoch.samples
            if epoch.val.mean_iou >= self.target_miou:
                return epoch.elapsed_s, samples
        return math.inf, math.inf


@dataclass(eq=False)
class Series:
    """The seeds of one recipe on one device."""

    device: str  # a label that tells devices apart
    label: str
    colour: str
    card: Card | None
    runs: list[Run]

    @property
    def first(self) -> Result:
        return self.runs[0].result

    @property
    def recipe(self) -> str:
        return self.first.run.recipe

    @property
    def cards(self) -> int:
        return self.first.run.cards


@dataclass(eq=False)
class Experiment:
    """Series with equal data, model and settings. Nothing is ranked across experiments."""

    prefix: str  # where there are several: the model's name if that tells them apart, else a letter
    series: list[Series]
    target_miou: float | None = None
    target_rule: str = ""

    @property
    def first(self) -> Result:
        return self.series[0].first

    @property
    def runs(self) -> list[Run]:
        return [run for series in self.series for run in series.runs]

    @property
    def step_flops(self) -> float | None:
        flops = self.first.model.train_flops
        return flops and flops * self.first.timing.batch_size

    @property
    def is_small(self) -> bool:
        return bool(self.step_flops and self.step_flops < SMALL_STEP_FLOPS)

    def contests(self) -> dict[str, list[Series]]:
        """Devices are ranked within a recipe, at an equal number of cards."""
        groups = defaultdict(list)
        for series in sorted(self.series, key=lambda series: (series.cards, series.recipe)):
            groups[series.recipe + f" on {series.cards} cards" * (series.cards > 1)].append(series)
        return groups


@dataclass(repr=False)
class Evidence:
    name: str
    hardware: HardwareTable
    experiments: list[Experiment] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    sweeps: list[SweepRecord] = field(default_factory=list)
    tunings: list[TuningRecord] = field(default_factory=list)
    published: list[PublishedRun] = field(default_factory=list)
    _colours: dict[tuple[str, str], str] = field(default_factory=dict)

    @property
    def series(self) -> list[Series]:
        return [series for experiment in self.experiments for series in experiment.series]

    @property
    def runs(self) -> list[Run]:
        return [run for series in self.series for run in series.runs]

    @property
    def drawn(self) -> list[Experiment]:
        return self.experiments[:MOST_DRAWN]

    def colour(self, device: str, hardware: str) -> str:
        """One colour a device, throughout the report."""
        return self._colours.setdefault((device, hardware), COLOURS[len(self._colours) % len(COLOURS)])


def load(
    results: str | None = None,
    workdir: str | Path | None = None,
    target_miou: float | None = None,
    hardware_table: str | Path | None = None,
) -> Evidence:
    """The records in `<workdir>/executed/<results>`; with no name, those of the folder written last."""
    executed = project_folder() / Path(workdir or ".").expanduser() / "executed"
    if results is None:
        files = [file for folder in executed.glob("*") for file in _folder.record_files(folder)]
        results = max(files, key=lambda file: file.stat().st_mtime).relative_to(executed).parts[0] if files else "quick"
    evidence, runs = Evidence(results, read_hardware(hardware_table)), list[Run]()
    for path in _folder.record_files(executed / results):
        kind = path.stem.partition("_")[0]
        try:
            if kind == "failed":
                evidence.failures.append(_folder.read(path, Failure))
            elif kind == "sweep":
                evidence.sweeps.append(_folder.read(path, SweepRecord))
            elif kind == "tuning":
                evidence.tunings.append(_folder.read(path, TuningRecord))
            elif kind == "published":
                evidence.published.append(as_published(path, read_json(path)))
            else:
                run = Run(_folder.read(path, Result), imported=path.parent.name == "imported")
                if not (run.imported and any(run.result == other.result for other in runs)):
                    runs.append(run)
        except InputError as error:  # one bad file must not cost the report, but it is named there
            evidence.unreadable.append(str(error).replace(str(path), path.name))
    _group(evidence, runs, target_miou)
    return evidence


def settings_of(result: Result) -> dict[str, object]:
    return {
        "data": result.data.fingerprint,
        "parameters": result.model.parameters,
        "classes": len(result.data.classes),
    } | {key: result.params.get(key) for key in TrainingSettings.model_fields}


def _group(evidence: Evidence, runs: list[Run], target_miou: float | None) -> None:
    labels = _device_labels(runs)
    grouped: dict[str, dict[tuple[str, int, str], list[Run]]] = defaultdict(lambda: defaultdict(list))
    for run in sorted(
        runs, key=lambda run: (labels[run], run.result.run.cards, run.result.run.recipe, run.result.run.seed)
    ):
        grouped[repr(settings_of(run.result))][labels[run], run.result.run.cards, run.result.run.recipe].append(run)
    # This folder's own runs come before imported ones, and large experiments before small.
    ordered = sorted(
        grouped.values(),
        key=lambda found: [-sum(not run.imported for part in found.values() for run in part), -len(found)],
    )
    names = [next(iter(found.values()))[0].result.model.name for found in ordered]
    if len(set(names)) < len(names):
        names = [string.ascii_uppercase[at] if at < 26 else str(at + 1) for at in range(len(names))]
    for name, found in zip(names, ordered, strict=True):
        prefix = f"{name}: " * (len(ordered) > 1)
        experiment = Experiment(prefix, [])
        for (device, cards, recipe), seeds in found.items():
            first = seeds[0].result
            label = f"{prefix}{device}{f' ×{cards}' * (cards > 1)}, {recipe}"
            colour, card = (
                evidence.colour(first.run.device, first.environment.hardware),
                evidence.hardware.find(first.environment.hardware),
            )
            experiment.series.append(Series(device, label, colour, card, seeds))
            for run in seeds:
                run.flags = run_checks(_facts(run, card, len({other.result.run.seed for other in seeds})))
        _set_target(experiment, target_miou)
        evidence.experiments.append(experiment)


def _device_labels(runs: list[Run]) -> dict[Run, str]:
    """The device's name, lengthened only where two machines or torch versions share it."""
    setups = {}
    for run in runs:
        made_on = run.result.environment
        host = f"{made_on.host_cores} cores" if made_on.kind == "cpu" else ""
        setups[run] = (run.result.run.device, made_on.hardware, host, f"torch {made_on.versions.get('torch')}")
    labels = {}
    for run, setup in setups.items():
        twins = {other for other in setups.values() if other[0] == setup[0]}
        telling = [setup[at] for at in (1, 2, 3) if len(Counter(other[at] for other in twins)) > 1]
        labels[run] = setup[0] + f" ({', '.join(telling)})" * bool(telling)
    return labels


def _set_target(experiment: Experiment, given: float | None) -> None:
    best = sorted(
        max(epoch.val.mean_iou for epoch in run.result.history)
        for run in experiment.runs
        if run.result.run.recipe == "reference" and not (run.result.parity and not run.result.parity.passed)
    )
    if given:
        experiment.target_miou, experiment.target_rule = given, "as the profile sets it"
    elif best:
        experiment.target_miou = derived_target(best)
        experiment.target_rule = f"{TARGET_RULE} of the reference runs"
    for run in experiment.runs:
        run.target_miou = experiment.target_miou


def _facts(run: Run, card: Card | None, seeds: int) -> Facts:
    result = run.result
    timing, data, cards = result.timing, result.data, result.run.cards
    batch = timing.batch_size / cards
    width = result.params.get("width")
    return Facts(
        wall_rate=run.wall_rate / cards,
        stated_rate=timing.train_samples_per_s / cards,
        step_rate=1e3 * batch / timing.step_ms.median,
        window_rate=1e3 * batch / timing.window_step_ms,
        inference_rate=max([timing.test_samples_per_s / cards, *(found.samples_per_s for found in result.inference)]),
        seeds=seeds,
        train_flops=result.model.train_flops,
        forward_flops=result.model.forward_flops,
        peak=card.peak(result.recipe.precision) if card else None,
        matrix_tflops=timing.matrix_tflops,
        leaked_pixels=data.leakage.test_pixels_in_train,
        crops_sharing_frame=data.leakage.test_crops_sharing_frame,
        near_duplicates=data.leakage.test_frames_near_train,
        peak_bytes=result.memory.peak_allocated_bytes,
        least_bytes=least_training_bytes(
            result.model.name,
            width if isinstance(width, int) else None,
            result.model.parameters,
            batch * data.crop_height * data.crop_width,
            len(data.classes),
            2 if result.recipe.precision in ("bf16", "fp16") else 4,
        ),
        parity=result.parity,
        unlearned=[
            info.name
            for at, (info, row) in enumerate(zip(data.classes, result.test.confusion, strict=True))
            if sum(row) and not row[at]
        ],
    )
