"""Which devices will run."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from segbench_lib.errors import InputError, suggest
from segbench_lib.params import Params, load
from segbench_lib.pipeline.environments import ask, python_command

Findings = dict[str, dict[str, Any]]


def look_for(params: Params, names: list[str] | None, *also_needed: str) -> Findings:
    backends = ask(params, None, "names")
    known = backends["names"]
    families = [*known, *dict.fromkeys(name.partition("-")[0] for name in known if "-" in name)]
    for key in (*params.environments, *(params.cluster.devices if params.cluster else ())):
        if key.partition(":")[0] not in families:
            raise InputError(f"The profile has an entry for '{key}', which is no device. {suggest(key, families)}")
    # Loading torch takes seconds, so devices share a process unless they need it set up their own way.
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names or known:
        own = [name] if name.partition(":")[0] in backends["alone"] else []
        groups.setdefault((*python_command(params, name), *own), []).append(name)
    with ThreadPoolExecutor() as pool:
        answers = pool.map(
            lambda group: ask(params, group[0], "find_each", json.dumps(group), *also_needed), groups.values()
        )
        findings = {name: found for answer in answers for name, found in answer.items()}
    return {name: findings[name] for name in names or known}


def choose(params: Params, *also_needed: str) -> Findings:
    """The devices to run on. One that was asked for and is absent, or a card that would sit idle, is refused."""
    if params.cluster:
        return _choose_for_cluster(params, *also_needed)
    findings = look_for(params, params.devices, *also_needed)
    usable = {name: found for name, found in findings.items() if not found["problem"]}
    for name, found in findings.items():
        if found["problem"] and params.devices:
            raise InputError(
                f"Device {name} is not available: {found['problem']}\n`segbench doctor` lists those that are."
            )
        if found["card_is_idle"] and not any(other.split("-")[0] == name.split("-")[0] for other in usable):
            raise InputError(f"{found['problem']}\nTo go on without the card, name the devices: DEVICES=cpu.")
        if found["card_is_idle"] or found.get("is_present"):
            print(f"Going on without {name}: {found['problem']}", file=sys.stderr, flush=True)
    if params.skip_cpu and not params.devices:
        del usable["cpu"]
        if not usable:
            raise InputError(
                f"No accelerator was found, and profile '{params.name}' would take weeks on a CPU.\n"
                "`segbench doctor` says why. Use PROFILE=quick, or insist with DEVICES=cpu."
            )
    for name, found in usable.items():
        if found["cards"] is not None and max(params.cards) > found["cards"]:
            raise InputError(f"cards={max(params.cards)}, but {name} has only {found['cards']} here.")
    return usable


def choose_screening(
    profile: str | None, overrides: dict[str, Any], workdir: str | None
) -> tuple[str | None, Params, Findings]:
    """A screening's profile, settings and devices. With no profile named, a card gets the full size."""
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


def _choose_for_cluster(params: Params, *also_needed: str) -> Findings:
    """A login node has no cards, so only the environments can be checked."""
    if not params.devices:
        raise InputError("With a cluster section, name the devices: `devices: [cuda, hpu-lazy]`, or DEVICES=.")
    findings = look_for(params, params.devices, *also_needed)
    for name, found in findings.items():
        if found["lacks"]:
            raise InputError(f"The environment for {name} lacks {found['lacks']}. Name another under `environments`.")
    return {name: {"torch": found["torch"], "is_elsewhere": True} for name, found in findings.items()}
