"""The hardware and software that a record was made on, against what is here now."""

from typing import Any

from segbench_lib._errors import InputError
from segbench_lib.params import Params
from segbench_lib.pipeline._environments import ask
from segbench_lib.records import Environment

Facts = dict[str, Any]  # by the names that messages use; None where it is not known
_HOST = ("the host's processor", "the host's core count", "the system")
_HARDWARE = ("the hardware", *_HOST)


def facts_of(environment: Environment) -> Facts:
    values = (environment.hardware, environment.host_cpu, environment.host_cores, environment.system)
    versions = {name: version for name, version in environment.versions.items() if name != "segbench"}
    return dict(zip(_HARDWARE, values, strict=True)) | {"the driver": environment.driver} | versions


def facts_here(params: Params, device: str, found: dict[str, Any]) -> Facts:
    """Opens the device once a command. A login node knows no more than the version of torch."""
    if "facts" not in found:
        found["facts"] = {"the hardware": found.get("hardware"), "torch": found.get("torch")}
        if not found.get("is_elsewhere"):
            try:
                found["facts"] = facts_of(Environment(**ask(params, device, "environment")))
            except InputError as error:
                print(f"Could not check whether the driver of {device} has changed: {error}", flush=True)
    return found["facts"]


def is_complete(facts: Facts) -> bool:
    return "the driver" in facts


def host_of(facts: Facts) -> Facts:
    return {name: facts.get(name) for name in _HOST}


def differences(before: Facts, now: Facts) -> list[str]:
    return [f"{name} changed from {before[name]} to {now[name]}" for name in _differing(before, now)]


def is_same_machine(before: Facts, now: Facts) -> bool:
    """Whatever its software."""
    return not set(_differing(before, now)) & set(_HARDWARE)


def _differing(before: Facts, now: Facts) -> list[str]:
    return [name for name in before if None not in (before[name], now.get(name)) and before[name] != now[name]]
