"""Finding the devices that a command will run on."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from segbench_lib.devices.registry import BACKENDS, early_variables
from segbench_lib.errors import InputError, suggest
from segbench_lib.params import Params, load
from segbench_lib.pipeline.environments import ask, entry_for


@dataclass
class FoundDevice:
    """What a back end's `find` answered in another process. `devices.base.Availability` explains its fields."""

    problem: str | None = None
    card_is_idle: bool = False
    lacks: str | None = None
    is_present: bool = False
    cards: int | None = None
    hardware: str | None = None
    torch: str | None = None
    is_elsewhere: bool = False  # on a cluster's node, which cannot be asked from here
    facts: dict[str, Any] | None = None  # its driver and versions, once they have been asked for


Devices = dict[str, FoundDevice]


def look_for(params: Params, names: list[str] | None, *also_needed: str) -> Devices:
    """Look for these devices, or for all kinds, each in its own environment."""
    _check_entries(params)
    names = names or list(BACKENDS)
    # Loading torch takes seconds, so devices share a process unless they need it set up their own way.
    groups: dict[str, list[str]] = {}
    for name in names:
        needs_own = entry_for(params.environments, name) is not None or early_variables(name)
        groups.setdefault(name if needs_own else "", []).append(name)

    def find(group: list[str]) -> dict[str, Any]:
        return ask(params, group[0], "devices", names=group, also_needed=also_needed)

    found: dict[str, Any] = {}
    with ThreadPoolExecutor() as pool:
        for answer in pool.map(find, groups.values()):
            found |= answer
    return {name: FoundDevice(**found[name]) for name in names}


def choose(params: Params, *also_needed: str) -> Devices:
    """Return the devices to run on. Refuse if one that was named is absent, or if a card would sit idle."""
    if params.cluster:
        return _choose_for_cluster(params, *also_needed)
    devices = look_for(params, params.devices, *also_needed)
    usable = {name: found for name, found in devices.items() if not found.problem}
    usable_vendors = {name.partition("-")[0] for name in usable}
    for name, found in devices.items():
        if found.problem and params.devices:
            raise InputError(
                f"Device {name} is not available: {found.problem}\n`segbench doctor` lists those that are."
            )
        if found.card_is_idle and name.partition("-")[0] not in usable_vendors:
            raise InputError(f"{found.problem}\nTo go on without the card, name the devices: DEVICES=cpu.")
        if found.card_is_idle or found.is_present:
            print(f"Going on without {name}: {found.problem}", file=sys.stderr, flush=True)
    if params.skip_cpu and not params.devices:
        del usable["cpu"]
        if not usable:
            raise InputError(
                f"No accelerator was found, and profile '{params.name}' would take weeks on a CPU.\n"
                "`segbench doctor` says why. Use PROFILE=quick, or insist with DEVICES=cpu."
            )
    for name, found in usable.items():
        if found.cards is not None and max(params.cards) > found.cards:
            raise InputError(f"cards={max(params.cards)}, but {name} has only {found.cards} here.")
    return usable


def choose_screening(
    profile: str | None, overrides: dict[str, Any], workdir: str | None
) -> tuple[str | None, Params, Devices]:
    """Return a screening's profile, settings and devices. With no profile named, a card gets the full size."""
    params = load("quick" if profile is None else profile, overrides, workdir)
    if params.cluster:
        raise InputError(
            "A screening runs where it is started. Start it on a node with a card, with --set cluster=none."
        )
    devices = choose(params)
    if profile is None and set(devices) != {"cpu"}:
        profile = "full"
        params = load(profile, overrides, workdir)
        if params.skip_cpu and not params.devices:
            devices.pop("cpu", None)
    return profile, params, devices


def _choose_for_cluster(params: Params, *also_needed: str) -> Devices:
    """Check the named devices' environments. A login node has no cards to look for."""
    if not params.devices:
        raise InputError("With a cluster section, name the devices: `devices: [cuda, hpu-lazy]`, or DEVICES=.")
    devices = look_for(params, params.devices, *also_needed)
    for name, found in devices.items():
        if found.lacks:
            raise InputError(f"The environment for {name} lacks {found.lacks}. Name another under `environments`.")
    return {name: FoundDevice(torch=found.torch, is_elsewhere=True) for name, found in devices.items()}


def _check_entries(params: Params) -> None:
    """Refuse an entry of `environments` or `cluster.devices` that no device would use."""
    known = dict.fromkeys([*BACKENDS, *(name.partition("-")[0] for name in BACKENDS)])
    for key in (*params.environments, *(params.cluster.devices if params.cluster else ())):
        if key.partition(":")[0] not in known:
            raise InputError(f"The profile has an entry for '{key}', which is no device. {suggest(key, known)}")
