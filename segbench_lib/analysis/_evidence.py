"""The records of a folder as tables: read, checked, then judged."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from segbench_lib.analysis import _cameras, _checks, _contests, _entrants, _gate, _pooling, _ratios, _read, _steadiness
from segbench_lib.analysis._judge import Judge, Run
from segbench_lib.analysis._markup import render, words
from segbench_lib.errors import InputError, suggest
from segbench_lib.files import project_folder
from segbench_lib.params import HardwareTable, Params, explain, read_hardware
from segbench_lib.records import Contents, Measured, SweepRecord, TuningRecord, is_baseline, read_folder, record_files

TABLES = ["results", "epochs", "classes", "latencies", "cameras", "sweep_points", "trials"]
TABLES += ["verdicts", "choices", "history"]
IDENTITY = ["experiment", "entrant", "machine", "hardware", "device", "recipe", "seed", "cards"]
_FIRST = [*IDENTITY, "kind", "train_samples_per_s", "inference_samples_per_s", "latency_ms", "mean_iou", "flags"]
_FIRST += ["target_miou"]


class Evidence:
    """DataFrames of what was measured, such as `results`, and of what follows from it, such as `verdicts`."""

    def __init__(self, name: str, contents: Contents, hardware: HardwareTable, rules: Params, folder: Path):
        self.name = name
        self._contents, self._hardware, self._rules, self._folder = contents, hardware, rules, folder
        measured = {path: record for path, record in contents.records.items() if isinstance(record, Measured)}
        self._records = list(measured.values())
        self._gaps: _gate.Gaps = {}
        self._findings = pd.DataFrame(columns=["record", "rule", "check", "effect", "taints", "tripped"])
        self._epochs = _read.epochs(self._records)
        self.results = self._check(list(measured)) if measured else pd.DataFrame(columns=[*_FIRST, "record"])
        self._taints = _pooling.Taints(self._findings)
        # Copied now, so that a reader who edits `results` in a notebook does not change a verdict.
        self._runs: list[Run] = self.results.to_dict("records")
        self._judge = Judge(self._taints, self._gaps, rules.speed_margin, rules.quality_margin)

    @cached_property
    def epochs(self) -> pd.DataFrame:
        return self._identified(self._epochs)

    @cached_property
    def classes(self) -> pd.DataFrame:
        return self._identified(_read.classes(self._records))

    @cached_property
    def latencies(self) -> pd.DataFrame:
        return self._identified(_read.latencies(self._records))

    @cached_property
    def cameras(self) -> pd.DataFrame:
        return self._identified(_cameras.cameras(self._records))

    @cached_property
    def sweep_points(self) -> pd.DataFrame:
        return _entrants.name_setups(_read.sweep_points(self._contents.of(SweepRecord)))

    @cached_property
    def trials(self) -> pd.DataFrame:
        return _read.trials(self._contents.of(TuningRecord))

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        return self._with_steps(_contests.verdicts(self._runs, self._judge))

    @cached_property
    def choices(self) -> pd.DataFrame:
        return self._with_steps(_contests.choices(self._runs, self._judge))

    @cached_property
    def history(self) -> pd.DataFrame:
        return self._with_steps(_contests.history(self._runs, self._judge))

    def by_entrant(self, columns: Sequence[str]) -> pd.DataFrame:
        """Columns of `results`, pooled as the verdicts pool them, with intervals, counts of runs and flags."""
        if unknown := [name for name in columns if name not in self.results and not self.results.empty]:
            raise InputError(f"The results have no column '{unknown[0]}'. {suggest(unknown[0], _pooling.FIGURE_OF)}")
        results = self.results.reindex(columns=["record", "experiment", "entrant", *dict.fromkeys(columns)])
        return _pooling.summarise(results, self._taints, columns, ["experiment", "entrant"])

    @cached_property
    def _entrants(self) -> pd.DataFrame:
        """What the runs of each entrant have in common."""
        return self.results.drop_duplicates("entrant").set_index("entrant", drop=False).rename_axis(None)

    @cached_property
    def _ratios(self) -> pd.DataFrame:
        return _ratios.pairs(self._runs, self._judge)

    def _described(self, pooled: list[str], common: list[str]) -> pd.DataFrame:
        return self.by_entrant(pooled).join(self._entrants[common], on="entrant")

    def _check(self, paths: list[str]) -> pd.DataFrame:
        results = _read.runs(self._records, self._hardware).assign(
            imported=[path.startswith("imported/") for path in paths], is_baseline=list(map(is_baseline, paths))
        )
        results = _contests.mark_replaced(_entrants.name_entrants(results))
        results = _checks.add_facts(_steadiness.add_ceilings(results, self._epochs))
        self._gaps = _gate.quality_gaps(results)
        results = _gate.add_gate(results, self._gaps, self._rules.quality_margin)
        results = _gate.add_targets(results, self._epochs, self._rules.target_miou)
        results, self._findings = _checks.check(results)
        order = ["experiment_rank", "is_replaced", "is_cpu", "setup", "cards", "recipe", "entrant", "kind", "seed"]
        results = results.sort_values(order, key=lambda s: s != "run" if s.name == "kind" else s, ignore_index=True)
        return results[list(dict.fromkeys([*_FIRST, *results]))]

    def _identified(self, table: pd.DataFrame) -> pd.DataFrame:
        return self.results[[*IDENTITY, "record"]].merge(table.astype({"record": self.results.record.dtype}))

    def _with_steps(self, verdicts: pd.DataFrame) -> pd.DataFrame:
        steps = [words("verdict.txt", "next_step", v, self._rules) or None for v in verdicts.itertuples()]
        return verdicts.assign(next_step=pd.Series(steps, dtype=object))

    def _repr_html_(self) -> str:
        tables = {name: getattr(self, name) for name in TABLES}
        return render("contents.html", name=self.name, tables=tables)._repr_html_()

    def __repr__(self) -> str:
        return f"<Evidence '{self.name}': {len(self.results)} runs, {len(self.verdicts)} verdicts>"


def load(
    results: str | None = None,
    workdir: str | Path | None = None,
    target_miou: float | None = None,
    hardware_table: str | Path | None = None,
    speed_margin: float | None = None,
    quality_margin: float | None = None,
) -> Evidence:
    """The records in `<workdir>/executed/<results>`; with no name, those of the folder written last."""
    given = {"target_miou": target_miou, "speed_margin": speed_margin, "quality_margin": quality_margin}
    try:
        rules = Params.model_validate({key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise InputError(explain(error, "analysis.load")) from None
    executed = project_folder() / Path(workdir or ".").expanduser() / "executed"
    written = {
        folder.name: max(file.stat().st_mtime for file in files)
        for folder in sorted(executed.glob("*"))
        if (files := record_files(folder))
    }
    if results is None:
        results = max(written, key=written.__getitem__, default="quick")
    elif results not in written:
        hint = suggest(str(results), written) if written else "Run `make report`, or `segbench import`."
        raise InputError(f"There are no records in {executed / str(results)}. {hint}")
    folder = executed / results
    return Evidence(results, read_folder(folder), read_hardware(hardware_table), rules, folder)
