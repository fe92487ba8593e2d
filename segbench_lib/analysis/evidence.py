"""The records of a folder as DataFrames: read, checked, then judged."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from pathlib import Path

import pandas as pd
from pydantic import ValidationError

from segbench_lib.analysis import accuracy, comparisons, tables, validity
from segbench_lib.analysis.advice import is_final
from segbench_lib.analysis.best_case import add_best_cases, is_quiet
from segbench_lib.analysis.configurations import name_configurations, name_setups
from segbench_lib.analysis.pooling import RunFlags, summarise
from segbench_lib.analysis.terms import prices_in_force, rules_in_force
from segbench_lib.analysis.verdicts import Judge
from segbench_lib.errors import InputError, some, suggest
from segbench_lib.files import project_folder
from segbench_lib.params import Params
from segbench_lib.params.hardware import HardwareTable, read_hardware
from segbench_lib.params.profiles import explain
from segbench_lib.records.folder import Contents, read_folder
from segbench_lib.records.redact import Scrubber
from segbench_lib.records.schema import Measured
from segbench_lib.records.standing import Entry
from segbench_lib.records.store import record_files
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.records.tuning import TuningRecord

TABLES = ["results", "epochs", "classes", "latencies", "cameras", "sweep_points", "trials"]
TABLES += ["verdicts", "choices", "history"]
IDENTITY = ["experiment", "entrant", "machine", "hardware", "device", "recipe", "seed", "cards"]
FIRST_COLUMNS = [*IDENTITY, "kind", "train_samples_per_s", "inference_samples_per_s", "latency_ms", "mean_iou"]
FIRST_COLUMNS += ["flags", "target_miou"]


class Evidence:
    """DataFrames of what was measured, such as `results`, and of what follows from it, such as `verdicts`.

    docs/formats.md describes those in TABLES. The other attributes are for the report, and may change.
    """

    def __init__(self, name: str, contents: Contents, hardware: HardwareTable, rules: Params, folder: Path):
        self.name = name
        self.contents = contents
        self.own_hardware = hardware
        self.prices = prices_in_force(hardware, contents.entries, Scrubber.of_results(folder))
        self.hardware = self.prices.table
        self.rules = rules
        self.folder = folder
        measured = [entry for entry in contents.entries if isinstance(entry.record, Measured)]
        self.records: list[Measured] = contents.of(Measured)  # a table's column `record` is an index into these
        self._epochs = tables.epochs(self.records)

        self.results = pd.DataFrame(columns=[*FIRST_COLUMNS, "record"])
        self.findings = pd.DataFrame(columns=validity.FINDING_COLUMNS)
        self._gaps: accuracy.Gaps = {}
        if measured:
            self._read_and_check(measured)
        self.flags = RunFlags(self.findings)
        self._judge = Judge(self.flags, self._gaps, rules.speed_margin, rules.quality_margin)
        # Copied now, so that a reader who edits `results` in a notebook does not change a verdict.
        self.runs: list[tables.Row] = self.results.to_dict("records")
        self._current_runs = [run for run in self.runs if not run["is_replaced"]]

    def _read_and_check(self, entries: list[Entry]) -> None:
        """Build `results`, one group of columns after another, and `findings`."""
        results = tables.runs(self.records, self.hardware)
        results["imported"] = [entry.is_imported for entry in entries]
        results["is_baseline"] = [entry.standing == "baseline" for entry in entries]
        results = name_configurations(results)
        results = add_best_cases(results, self._epochs)
        self._gaps = accuracy.quality_gaps(results)
        results = accuracy.add_disqualifications(results, self._gaps, self.rules.quality_margin)
        results = accuracy.add_targets(results, self._epochs, self.rules.target_miou)
        results, self.findings = validity.check_runs(results)

        order = ["experiment_rank", "is_replaced", "is_cpu", "setup", "cards", "recipe", "entrant", "is_short", "seed"]
        results = results.assign(is_short=results.kind != "run").sort_values(order, ignore_index=True)
        self.results = results[list(dict.fromkeys([*FIRST_COLUMNS, *results]))].drop(columns="is_short")

    @cached_property
    def epochs(self) -> pd.DataFrame:
        return self._with_identity(self._epochs)

    @cached_property
    def classes(self) -> pd.DataFrame:
        return self._with_identity(tables.classes(self.records))

    @cached_property
    def latencies(self) -> pd.DataFrame:
        return self._with_identity(tables.latencies(self.records))

    @cached_property
    def cameras(self) -> pd.DataFrame:
        return self._with_identity(tables.cameras(self.records))

    @cached_property
    def sweep_points(self) -> pd.DataFrame:
        return name_setups(tables.sweep_points(self.contents.of(SweepRecord)))

    @cached_property
    def trials(self) -> pd.DataFrame:
        return tables.trials(self.contents.of(TuningRecord))

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        return comparisons.like_for_like(self._current_runs, self._judge)

    @cached_property
    def choices(self) -> pd.DataFrame:
        return comparisons.best_against_best(self._current_runs, self._judge)

    @cached_property
    def history(self) -> pd.DataFrame:
        return comparisons.before_and_after(self.runs, self._judge)

    @cached_property
    def ratios(self) -> pd.DataFrame:
        return comparisons.speed_ratios(self._current_runs, self._judge)

    @cached_property
    def configurations(self) -> pd.DataFrame:
        """The first run of each configuration, by its name, for what all its runs have in common."""
        return self.results.drop_duplicates("entrant").set_index("entrant", drop=False).rename_axis(None)

    def by_entrant(self, columns: Sequence[str]) -> pd.DataFrame:
        """Pool columns of `results` for each configuration as the verdicts do, with intervals, counts and flags."""
        for name in columns:
            if name not in self.results and not self.results.empty:
                raise InputError(f"The results have no column '{name}'. {suggest(name, self.results.columns)}")
            if name in self.results and not all(isinstance(value, Real) for value in self.results[name]):
                raise InputError(f"The column '{name}' does not hold numbers, so its runs cannot be pooled.")
        results = self.results.reindex(columns=["record", "experiment", "entrant", *dict.fromkeys(columns)])
        return summarise(results, self.flags, columns, ["experiment", "entrant"])

    def described(self, pooled: list[str], common: Sequence[str]) -> pd.DataFrame:
        """Return `by_entrant(pooled)`, beside columns that all runs of a configuration have in common."""
        return self.by_entrant(pooled).join(self.configurations[list(common)], on="entrant")

    def _with_identity(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add the columns that say which run a row belongs to."""
        return self.results[[*IDENTITY, "record"]].merge(table.astype({"record": self.results.record.dtype}))

    def _repr_html_(self) -> str:
        """List the tables, when a notebook shows this object."""
        rows = [(name, len(getattr(self, name)), some(getattr(self, name).columns, 14)) for name in TABLES]
        return pd.DataFrame(rows, columns=[f"Attribute of '{self.name}'", "Rows", "Columns"]).to_html(index=False)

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
    """Read the records in `<workdir>/executed/<results>`; with no name, those of the folder written last.

    A margin or a target that is None comes from the imported reports, or else is the default.
    """
    given = {"target_miou": target_miou, "speed_margin": speed_margin, "quality_margin": quality_margin}
    given = {key: value for key, value in given.items() if value is not None}
    try:
        Params.model_validate(given)
    except ValidationError as error:
        raise InputError(explain(error, "analysis.load")) from None

    executed = project_folder() / Path(workdir or ".").expanduser() / "executed"
    written_at = {}
    for folder in sorted(executed.glob("[!.]*")):
        if files := record_files(folder):
            written_at[folder.name] = max(file.stat().st_mtime for file in files)
    if results is None:
        results = max(written_at, key=written_at.__getitem__, default="quick")
    elif results not in written_at:
        hint = suggest(str(results), written_at) if written_at else "Run `make report`, or `segbench import`."
        raise InputError(f"There are no records in {executed / str(results)}. {hint}")
    folder = executed / results
    contents = read_folder(folder)
    rules = Params.model_validate(rules_in_force(given, contents.entries))
    return Evidence(results, contents, read_hardware(hardware_table), rules, folder)


def is_settled(evidence: Evidence, since: str) -> bool:
    """Say whether a screening may stop: more launches are of no use to those that have had one since this time."""
    results = evidence.results
    launches = results[(results.kind == "screening") & ~results.imported & (results.finished_at >= since)]
    launched = set(launches.entrant)
    quiet = launches[is_quiet(launches.training_signs) & is_quiet(launches.inference_signs)]
    return launched == set(quiet.entrant) and all(
        is_final(verdict, evidence.rules.speed_margin)
        for verdict in [*evidence.verdicts.itertuples(), *evidence.choices.itertuples()]
        if verdict.question in ("training_speed", "inference_speed", "latency") and launched & set(verdict.entrants)
    )
