"""Seeds whose training diverged. They leave a failure and no result, and count against their configuration."""

from collections import defaultdict

import pandas as pd

from segbench_lib.analysis.configurations import SAME_RECIPE
from segbench_lib.records.schema import Failure, Result
from segbench_lib.records.standing import Entry
from segbench_lib.records.store import run_name


def add_divergences(results: pd.DataFrame, measured: list[Entry], entries: list[Entry]) -> pd.DataFrame:
    """Add `diverged_seeds` and `diverged_share`, of each run's configuration. `measured` are the rows' own entries."""
    configurations = dict(zip(measured, results.entrant, strict=True))
    seeds = defaultdict(set)
    for entry in entries:
        if isinstance(entry.record, Failure) and entry.record.is_divergence:
            seed = entry.record.name.rpartition("_seed")[2]
            for sibling in _other_seeds(entry, entry.record, measured):
                seeds[configurations[sibling]].add(seed)
    diverged = results.entrant.map(lambda name: len(seeds[name]))
    finished = (results.kind == "run").groupby(results.entrant).transform("sum")
    share = diverged / (diverged + finished).clip(lower=1)
    # A screening learns nothing, so it takes over what the full runs of the same recipe have shown.
    share = share.mask(results.is_screening, share.groupby([results[key] for key in SAME_RECIPE]).transform("max"))
    return results.assign(diverged_seeds=diverged, diverged_share=share)


def _other_seeds(entry: Entry, failure: Failure, measured: list[Entry]) -> list[Entry]:
    """Find the finished runs that differ from a failed one in their seed alone."""
    stem = failure.name.rpartition("_seed")[0]
    found = []
    for other in measured:
        result = other.record
        if isinstance(result, Result) and other.standing == "current" and other.machine == entry.machine:
            run = result.run
            names = [run_name(run.device, run.recipe, 0, run.cards, model) for model in (None, result.model.name)]
            is_from_elsewhere = not entry.machine and len({entry.origin, other.origin} - {None}) > 1
            if f"{stem}_seed0" in names and not is_from_elsewhere:
                found.append(other)
    same_inputs = [other for other in found if getattr(other.record, "work_key", None) == failure.key]
    if same_inputs or failure.inputs:
        return same_inputs
    # A failure of format 1 says no more than its name, so it goes with the runs that it came with.
    return [other for other in found if other.source == entry.source] or found
