"""Seeds whose training diverged. They leave a failure and no result, and count against their configuration."""

from collections import defaultdict
from collections.abc import Iterator

import pandas as pd

from segbench_lib.analysis.configurations import SAME_RECIPE, TIMED_ALIKE
from segbench_lib.records.schema import Failure, Measured, Result
from segbench_lib.records.standing import Entry
from segbench_lib.records.store import run_name


def add_divergences(results: pd.DataFrame, measured: list[Entry], entries: list[Entry]) -> pd.DataFrame:
    """Add `diverged_seeds` and `diverged_share`, of each run's configuration. `measured` are the rows' own entries."""
    configurations = dict(zip(measured, results.entrant, strict=True))
    seeds = defaultdict(set)
    for entry in entries:
        if isinstance(entry.record, Failure) and entry.record.is_divergence:
            seed = entry.record.name.rpartition("_seed")[2]
            for sibling in _other_seeds(entry, entry.record, measured) or _screenings(entry, entry.record, measured):
                seeds[configurations[sibling]].add(seed)
    diverged = results.entrant.map(lambda name: len(seeds[name]))
    finished = (results.kind == "run").groupby(results.entrant).transform("sum")
    share = diverged / (diverged + finished).clip(lower=1)
    # A screening learns nothing, so it takes over what the full runs of the same recipe have shown.
    share = share.mask(results.is_screening, share.groupby([results[key] for key in SAME_RECIPE]).transform("max"))
    return results.assign(diverged_seeds=diverged, diverged_share=share)


def _other_seeds(entry: Entry, failure: Failure, measured: list[Entry]) -> list[Entry]:
    """Find the finished runs that differ from a failed one in their seed alone."""
    found = [other for other in _of_same_recipe(entry, failure, measured) if isinstance(other.record, Result)]
    same_inputs = [other for other in found if getattr(other.record, "work_key", None) == failure.key]
    if same_inputs or failure.inputs:
        return same_inputs
    # A failure of format 1 says no more than its name, so it goes with the runs that it came with.
    return [other for other in found if other.source == entry.source] or found


def _screenings(entry: Entry, failure: Failure, measured: list[Entry]) -> list[Entry]:
    """Find the launches that screened a failed run's network. Where every seed diverged, only they are left."""
    found = []
    for other in _of_same_recipe(entry, failure, measured):
        screened = other.inputs.settings if other.inputs else {}
        trained = failure.inputs.settings if failure.inputs else {}
        shared = screened.keys() & trained.keys() & set(TIMED_ALIKE)
        if other.purpose == "screening" and all(screened[name] == trained[name] for name in shared):
            found.append(other)
    return found


def _of_same_recipe(entry: Entry, failure: Failure, measured: list[Entry]) -> Iterator[Entry]:
    """Yield the current records of a failed run's machine, device, recipe and number of cards."""
    stem = failure.name.rpartition("_seed")[0]
    for other in measured:
        record = other.record
        if isinstance(record, Measured) and other.standing == "current" and other.machine == entry.machine:
            run = record.run
            names = [run_name(run.device, run.recipe, 0, run.cards, model) for model in (None, record.model.name)]
            is_from_elsewhere = not entry.machine and len({entry.origin, other.origin} - {None}) > 1
            if f"{stem}_seed0" in names and not is_from_elsewhere:
                yield other
