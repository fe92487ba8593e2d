"""The report's sections on training runs: each picks its tables, and a template words them.

After the evidence, a section takes tables and figures of the reader's own. One that has the name of a built-in
part stands in its place, and any other follows the section.
"""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd

from segbench_lib.analysis import _cameras, _canvas, _checks, _live, _plots, _ratios
from segbench_lib.analysis._entrants import differing_settings
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._judge import is_small
from segbench_lib.analysis._markup import Html, render
from segbench_lib.analysis._pooling import summarise
from segbench_lib.analysis._read import PARTS
from segbench_lib.records import (
    Failure,
    Measured,
    SweepRecord,
    TuningRecord,
    fastest_stock,
    pack_bundle,
    shared_settings,
)

VERDICTS_FORMAT = 1
MOST_DRAWN = 3  # experiments that get a verdict box and figures; the rest appear in the tables
HEADLINE = ["mean_iou", "pixel_accuracy", "train_samples_per_s", "to_target_s", "inference_samples_per_s"]
HEADLINE += ["latency_ms", "working_memory_gib"]


def summary(evidence: Evidence, *own: Html) -> Html:
    """The first page: what was compared, what to choose, how sure that is, and the headline figures."""
    contents, results = evidence._contents, evidence.results
    values: dict[str, Any] = {
        "failures": contents.of(Failure),
        "unreadable": contents.unreadable,
        "sweeps": contents.of(SweepRecord),
        "studies": contents.of(TuningRecord),
    }
    dates = [record.finished_at or "" for record in values["sweeps"] + values["studies"]]
    if not results.empty:
        dates += results.finished_at.tolist()
        small = [run["train_flops"] * run["step_batch"] for run in evidence._runs if is_small(run)]
        values |= {
            "small_flops": max(small, default=None),
            "flagged": _flagged(evidence),
            "worth": _ratios.worth(evidence),
        }
        values |= {"cameras": _pooled_cameras(evidence), "differing": differing_settings(evidence._runs)}
    page = _section("summary", evidence, own, always=True, date=max(dates, default="")[:10], **values)
    tables = {
        name: getattr(evidence, name).drop(columns=["labels", "setups"], errors="ignore")
        for name in ("verdicts", "choices", "history")
    }
    rows = {name: json.loads(table.to_json(orient="records", double_precision=15)) for name, table in tables.items()}
    page.files.append(("verdicts.json", json.dumps({"format": VERDICTS_FORMAT, **rows}, indent=1) + "\n"))
    return page


def discussion(evidence: Evidence, *own: Html) -> Html:
    """What to choose for each use, every verdict, and what changed with new drivers or libraries."""
    return _section("discussion", evidence, own)


def setup(evidence: Evidence, *own: Html) -> Html:
    """The workflow, the configuration, the data, and each device's loader and recipe."""
    records = evidence._entrants.record.map(evidence._records.__getitem__)
    candidates = {entrant: _candidates(record) for entrant, record in records.items()}
    return _section("setup", evidence, own, candidates=candidates)


def checks(evidence: Evidence, *own: Html) -> Html:
    """Each validity check, and what it found."""
    if evidence.results.empty:
        return Html()
    findings, results = evidence._findings, evidence.results
    by_run = findings.groupby(["check", "record"]).tripped.any().groupby("check").agg(checked="size", flagged="sum")
    outcomes = by_run.reindex(dict.fromkeys(rule.check for rule in _checks.RULES.values()), fill_value=0)
    notes = results[["entrant", "seed", "notes"]].explode("notes").dropna().groupby("notes", sort=False)
    return _section("checks", evidence, own, outcomes=outcomes, found=findings_of(findings, results), notes=notes)


def quality(evidence: Evidence, *own: Html) -> Html:
    """Test scores, learning curves, each class's IoU, the confusion matrix and predictions."""
    if evidence.classes.empty:
        return Html()
    trained = evidence.results[evidence.results.kind == "run"]
    same_data = max((rows for _, rows in trained.groupby("data")), key=lambda rows: rows.experiment.nunique())
    firsts = trained[trained.experiment == trained.experiment.iloc[0]].drop_duplicates("entrant").head(6)
    return _section(
        "quality",
        evidence,
        own,
        ious=lambda experiment: _class_ious(evidence, experiment),
        across_models=same_data if len(same_data.drop_duplicates(["model", "parameters"])) > 1 else None,
        pictures={
            f"{run.entrant}, seed {run.seed}": evidence._records[run.record].predictions  # type: ignore[attr-defined]
            for run in firsts.itertuples()
        },
        draw_pictures=_live.predictions,
    )


def training_speed(evidence: Evidence, *own: Html) -> Html:
    """Training time, time to target, ratios, where the time went, and the arithmetic achieved."""
    if evidence.results.empty:
        return Html()
    columns = ["train_tflops", "inference_tflops", "matrix_tflops"]
    arithmetic = evidence._described(columns, ["peak_tflops", "peak_precision"]).dropna(subset="train_tflops")
    for name in ("matrix", "peak"):
        arithmetic[f"over_{name}"] = arithmetic.train_tflops / arithmetic[f"{name}_tflops"]
        arithmetic[f"over_{name}_flags"] = arithmetic.train_tflops_flags
    targets = evidence._described(["to_target_s", "cold_to_target_s", "to_target_samples"], ["target_miou"])
    targets = targets[targets.to_target_s_runs > 0].assign(reached=lambda t: t.to_target_s_runs - t.to_target_s_missed)
    return _section(
        "training",
        evidence,
        own,
        targets=targets,
        ratios=_ratios.against_base(evidence),
        parts=evidence.by_entrant([*PARTS, "other_s", "total_s"]).dropna(subset="total_s"),
        arithmetic=arithmetic,
        scaling=_ratios.scaling(evidence),
    )


def inference_speed(evidence: Evidence, *own: Html) -> Html:
    """Throughput and latency at batch 1 and at the training batch, and the cameras that a device serves."""
    if evidence.latencies.empty:
        return Html()
    by, tails = ["entrant", "batch_size", "with_transfer"], ["p50_ms", "p90_ms", "p99_ms"]
    probes = evidence.latencies.copy()
    # The slower runs are the ones with too few queries, so a percentile of the others alone would flatter.
    probes[tails] = probes[tails].mask(probes[tails].isna().groupby([probes[key] for key in by]).transform("any"))
    pooled = summarise(probes, evidence._taints, ["samples_per_s", *tails], by)
    return _section(
        "inference",
        evidence,
        own,
        probes=pooled,
        ratios=_ratios.against_base(evidence),
        cameras=_pooled_cameras(evidence),
    )


def memory(evidence: Evidence, *own: Html) -> Html:
    """Memory in training, and the peak of each phase."""
    return _section("memory", evidence, own)


def energy_and_cost(evidence: Evidence, *own: Html) -> Html:
    """The cards' energy, power and clocks; cost at each machine's price; break-even prices."""
    if evidence.results.empty:
        return Html()
    columns = ["usd_per_hour", "card_usd_per_hour", "to_target_usd", "training_usd_per_million"]
    costs = evidence._described([*columns, "inference_usd_per_million"], ["price_basis", "price_source", "setup"])
    return _section(
        "costs",
        evidence,
        own,
        costs=costs,
        break_even=_ratios.break_even(evidence),
        is_small=any(map(is_small, evidence._runs)),
    )


def appendix(evidence: Evidence, *own: Html) -> Html:
    """Every run's figures, its parity and where it was made; and the records and settings behind the report."""
    if not evidence._contents.records:
        return Html()
    settings = shared_settings(evidence._folder, evidence._contents, evidence._rules)
    machines = evidence.results.get("machine_name", ())
    values: dict[str, Any] = {"bundle": pack_bundle(evidence._contents, settings, evidence._hardware, machines)}
    if not evidence.results.empty:
        flags = {f"{c}_flags": [tuple(evidence._taints.of(at, c)) for at in evidence.results.record] for c in HEADLINE}
        errors = ["output_error", "inference_error", "output_tolerance", "gradient_error", "gradient_tolerance"]
        values["runs"] = evidence.results[["entrant", "seed", "kind", *HEADLINE]].assign(**flags)
        values["parity"] = evidence.results.groupby("entrant", sort=False)[errors].max().dropna().reset_index()
        values["class_tables"] = lambda experiment: _class_tables(evidence, experiment)
    return _section("appendix", evidence, own, always=True, settings=settings, **values)


def findings_of(findings: pd.DataFrame, runs: pd.DataFrame, by: Sequence[str] = ("rule",)) -> list[pd.DataFrame]:
    """The runs that tripped each rule."""
    tripped = findings[findings.tripped].merge(runs, on="record")
    return [rows for _, rows in tripped.groupby(list(by), sort=False)]


def _section(name: str, evidence: Evidence, own: Sequence[Html], always: bool = False, **values: Any) -> Html:
    results = evidence.results
    if results.empty and not always:
        return Html()
    experiments = [rows for _, rows in results.groupby("experiment", sort=False)]

    def pooled(columns: Sequence[Any]) -> pd.DataFrame:
        found = evidence.by_entrant([column if isinstance(column, str) else column[0] for column in columns])
        return found[found.runs > 0]

    shared = {"evidence": evidence, "results": results, "entrants": evidence._entrants, "rules": evidence._rules}
    shared |= {"experiments": experiments, "drawn": experiments[:MOST_DRAWN], "records": evidence._records}
    shared |= {"plots": _plots, "canvas": _canvas, "looks": _plots.line_looks(evidence)}
    shared |= {"pooled": pooled, "HEADLINE": HEADLINE}
    return render(f"{name}.html", own, **shared, **values)


def _pooled_cameras(evidence: Evidence) -> list[dict[str, Any]]:
    return _cameras.pooled(evidence.cameras, evidence.results, evidence._taints)


def _flagged(evidence: Evidence) -> list[pd.DataFrame]:
    findings = evidence._findings
    return findings_of(findings[findings.taints.map(len) > 0], evidence.results[["record", "entrant"]], ["check"])


def _candidates(record: Measured) -> list[dict[str, Any]]:
    """What autotuning timed, each against the fastest of the stock settings."""
    stock = fastest_stock(record.candidates)
    is_stock_disturbed = any(one.signs for one in record.candidates if one.recipe.is_stock)
    rows = []
    for one in record.candidates:
        row: dict[str, Any] = {"label": one.recipe.label, "problem": one.problem}
        row["is_chosen"] = one.recipe.label == record.recipe.label
        for time, gain in (("step_ms", "training_gain"), ("inference_ms", "inference_gain")):
            own_ms, stock_ms = getattr(one, time), getattr(stock, time, None)
            row |= {time: own_ms, gain: own_ms and stock_ms and stock_ms / own_ms}
            row[f"{time}_flags"] = ("disturbed",) if one.signs else ()
            row[f"{gain}_flags"] = ("disturbed",) if one.signs or is_stock_disturbed else ()
        rows.append(row)
    return rows


def _class_ious(evidence: Evidence, experiment: str) -> pd.DataFrame:
    """The commonest classes of the test split, with a column for each entrant."""
    classes = evidence.classes[evidence.classes.experiment == experiment]
    pixels = classes.groupby("class_number").test_pixels.first().sort_values(ascending=False, kind="stable")
    common = pixels.index[pixels > 0][: 2 * _plots.MOST_ROWS]
    ious = classes.pivot_table("iou", "class_number", "entrant", sort=False).reindex(common)
    return ious.rename(classes.groupby("class_number").class_name.first())


def _class_tables(evidence: Evidence, experiment: str, width: int = 6) -> list[tuple[list[dict[str, Any]], list[Any]]]:
    """Rows and columns, a few entrants a table: a wider one would not fit a page."""
    classes = evidence.classes[evidence.classes.experiment == experiment]
    entrants = classes.entrant.unique().tolist()
    rows = classes.groupby("class_number")[["class_name", "test_pixels"]].first().to_dict("index")
    for found in summarise(classes, evidence._taints, ["iou"], ["entrant", "class_number"]).itertuples():
        at = entrants.index(found.entrant)
        rows[found.class_number] |= {f"iou{at}": found.iou, f"iou{at}_flags": found.iou_flags}
    present = [rows[number] for number in sorted(classes.dropna(subset="iou").class_number.unique())]
    columns = [(f"iou{at}", entrant, ".3f") for at, entrant in enumerate(entrants)]
    return [(present, ["class_name", "test_pixels", *columns[at : at + width]]) for at in range(0, len(columns), width)]
