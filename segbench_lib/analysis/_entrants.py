"""Which runs are repeats of each other, and a name for each group that says how it differs from the others.

An experiment is the same data, network and training. A setup is one device of one machine, with its software. An
entrant is a setup with a recipe and a number of cards. Only the runs of one entrant are ever pooled.
"""

import string
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import pandas as pd

from segbench_lib.analysis._read import MEASURING, TRAINING
from segbench_lib.records import PACE_FREE_SETTINGS

NETWORK = ["is_screening", "data", "parameters", "classes", "crop_height", "crop_width"]
# `accumulate` is how a card copes with the batch, so it tells entrants apart and not experiments.
EXPERIMENT = [*NETWORK, *(name for name in TRAINING if name != "accumulate")]
# These cannot change how long one query takes.
BATCH_SETTINGS = ["batch_size", "learning_rate", "warmup_epochs"]
HOST = ["device", "host_cpu", "host_cores", "system"]
MOST_NAMED = 3  # differences in a label, unless more are needed to tell two apart
Traits = dict[str, Any]


def name_entrants(results: pd.DataFrame) -> pd.DataFrame:
    """Adds `experiment`, `workload`, `setup`, `machine` and `entrant`."""
    results = name_setups(results.assign(is_screening=results.kind == "screening", machine_name=_named(results)))
    rows = results.to_dict("records")
    names = _experiments(rows)
    results["experiment"] = [names[_key(row)] for row in rows]
    results["experiment_rank"] = results.experiment.map(list(names.values()).index)
    results["workload"] = pd.Series([_key(row, BATCH_SETTINGS) for row in rows]).factorize()[0]
    # A compiler that autotuning chose, or a batch that is cut up to fit a card, is another way to train.
    ways = _differences(
        rows,
        lambda row: (_key(row), row["setup"], row["recipe"], row["cards"]),
        lambda row: {key: value for key, value in (row["in_effect"] | row["switches"]).items() if key != "label"},
    )
    results["contender"] = [
        f"{row['setup']}{f' ×{cards}' if (cards := row['cards']) > 1 else ''}, {row['recipe']}{way}"
        + (f", accumulate {row['accumulate']}" if row["accumulate"] > 1 else "")
        for row, way in zip(rows, ways, strict=True)
    ]
    is_alone = ~results.is_screening & (results.experiment[~results.is_screening].nunique() == 1)
    results["entrant"] = results.contender.where(is_alone, results.experiment + ": " + results.contender)
    return results


def name_setups(table: pd.DataFrame) -> pd.DataFrame:
    """Adds `setup`, which holds the hardware's name, and `machine`, which is the user's name where there is one."""
    rows = table.to_dict("records")
    differences = _differences(rows, lambda row: (row["machine_name"], row["hardware"]), _setup_traits)
    setups = [
        f"{row['machine_name']}: {row['hardware']}{how}" if row["machine_name"] else f"{row['hardware']}{how}"
        for row, how in zip(rows, differences, strict=True)
    ]
    machines = [row["machine_name"] or setup for row, setup in zip(rows, setups, strict=True)]
    return table.assign(setup=setups, machine=machines)


def differing_settings(rows: Sequence[Traits]) -> list[str]:
    """Among the trained runs, or among the screenings."""
    values = defaultdict(set)
    for row in rows:
        for name, value in _defining(row).items():
            values[name, row["is_screening"]].add(repr(value))
    return [name for name in EXPERIMENT if len(values[name, False]) > 1 or len(values[name, True]) > 1]


def _named(results: pd.DataFrame) -> pd.Series:
    """A baseline from before its machine had a name takes that of its successors."""
    names = results.machine_name.mask(results.is_baseline).groupby([results[key] for key in ("hardware", *HOST)])
    only_name = names.transform("first").where(names.transform("nunique") == 1, "")
    return results.machine_name.mask(results.is_baseline & (results.machine_name == ""), only_name)


def _setup_traits(row: Traits) -> Traits:
    """All that can change a device's speed, the likeliest first."""
    versions = row["versions"]
    return (
        {"device": row["device"], "driver": row["driver"], "torch": versions.get("torch")}
        | {"host": row["host_cpu"], "cores": row["host_cores"], "threads": row["threads"], "system": row["system"]}
        | {key: row.get(key) for key in MEASURING}
        | versions
        | {"code": row["method"]}
    )


def _differences(
    rows: Sequence[Traits], group: Callable[[Traits], Hashable], traits: Callable[[Traits], Traits]
) -> list[str]:
    """For each row, a suffix with the traits that tell it from the others of its group."""
    found = [traits(row) for row in rows]
    members = defaultdict(list)
    for row, one in zip(rows, found, strict=True):
        members[group(row)].append(one)
    telling = {key: _telling(alike) for key, alike in members.items()}
    texts = [
        ", ".join(_trait_text(name, one.get(name)) for name in telling[group(row)])
        for row, one in zip(rows, found, strict=True)
    ]
    return [f" ({text})" if text else "" for text in texts]


def _telling(alike: Sequence[Traits]) -> list[str]:
    def kinds(names: list[str]) -> int:
        return len({tuple(repr(one.get(name)) for name in names) for one in alike})

    named: list[str] = []
    for name in dict.fromkeys(name for one in alike for name in one):
        if kinds([name]) > 1 and (len(named) < MOST_NAMED or kinds([*named, name]) > kinds(named)):
            named.append(name)
    return named


def _trait_text(name: str, value: Any) -> str:
    shown = {True: "on", False: "off"}[value] if isinstance(value, bool) else "none" if value is None else value
    return str(shown) if name == "device" else f"{name.replace('_', ' ')} {shown}"


def _defining(row: Traits) -> Traits:
    """What makes an experiment. A screening learns nothing, and each machine draws its own frames."""
    ignored = ["data", *PACE_FREE_SETTINGS] if row["is_screening"] else []
    return {name: None if name in ignored else row[name] for name in EXPERIMENT}


def _key(row: Traits, without: Sequence[str] = ()) -> str:
    return repr([value for name, value in _defining(row).items() if name not in without])


def _experiments(rows: Sequence[Traits]) -> dict[str, str]:
    """Each experiment's name by its key, in the report's order."""
    members = defaultdict(list)
    for row in rows:
        members[_key(row)].append(row)

    def rank(key: str) -> tuple[Any, ...]:
        """Trained runs come before screenings, many before few, and early before late, in whatever files they lie."""
        return members[key][0]["is_screening"], -len(members[key]), min(row["finished_at"] for row in members[key]), key

    keys = sorted(members, key=rank)
    firsts = [members[key][0] for key in keys]
    screenings = [f"screening {name}" for name in _names([row for row in firsts if row["is_screening"]])]
    names = _names([row for row in firsts if not row["is_screening"]])
    return dict(zip(keys, names + (["screening"] if len(screenings) == 1 else screenings), strict=True))


def _names(firsts: Sequence[Traits]) -> list[str]:
    """Each experiment is named by what it alone has: its model, or one or two settings. Otherwise by a letter."""
    differing = [name for name in differing_settings(firsts) if name != "parameters"]
    if "model" in differing and len({row["model"] for row in firsts}) == len(firsts):
        differing = ["model"]
    names = [
        ", ".join(row[name] if name == "model" else _trait_text(name, row[name]) for name in differing) or row["model"]
        for row in firsts
    ]
    if len(differing) > 2 or not set(differing) <= set(TRAINING) or len(set(names)) < len(names):
        letters = string.ascii_uppercase
        return [letters[at] if at < len(letters) else str(at + 1) for at in range(len(names))]
    return names
