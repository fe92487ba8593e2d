"""What a record says about where it was made. It names no user or path, and only a machine that the user named."""

import contextlib
import platform
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import Any

import torch
from torch import nn

from segbench_lib import __version__
from segbench_lib.devices.base import Device, tool_output
from segbench_lib.devices.cpu import processor_name
from segbench_lib.files import PACKAGE
from segbench_lib.host import core_count
from segbench_lib.models.pretrained import weights_file
from segbench_lib.params import Params
from segbench_lib.records.inputs import scalar_settings
from segbench_lib.records.model_code import Sources, Watched
from segbench_lib.records.schema import Environment

_PACKAGES = ("numpy", "pillow", "triton", "habana-torch-plugin")


def environment(
    device: Device,
    code: str,
    switches: dict[str, bool | str],
    machine: str | None = None,
    libraries: Mapping[str, str] | None = None,
) -> Environment:
    """Describe the hardware and software that this process runs on."""
    versions = {"segbench": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return Environment(
        machine=machine,
        hardware=device.hardware,
        kind=device.kind,
        driver=device.driver(),
        host_cpu=processor_name(),
        host_cores=core_count(),
        threads=torch.get_num_threads(),
        system=f"{platform.system()} {platform.machine()}",
        versions=dict(libraries or {}) | versions | device.versions(),
        switches=switches,
        commit=_commit(),
        code=code,
    )


def recorded_settings(params: Params) -> dict[str, Any]:
    """Return the settings as a record holds them. Weights from a hub count by content, since a name there can move."""
    if params.first_weights:
        params = params.changed(first_weights=str(weights_file(params.first_weights)))
    return scalar_settings(params)


def model_libraries(params: Params, network: nn.Module) -> dict[str, str]:
    """Return the versions of what a user's model and loss import, and of whatever defines the network's layers."""
    packages = Sources(params.model, Watched()).packages | Sources(params.loss, Watched()).packages
    if not packages:
        return {}
    for layer in network.modules():
        packages |= {kind.__module__.partition(".")[0] for kind in type(layer).__mro__}
    packages = (packages & sys.modules.keys()) - {"torch", PACKAGE.name, *sys.stdlib_module_names}
    owners = metadata.packages_distributions() if packages else {}
    names = sorted({name for package in packages for name in owners.get(package, ())})
    return {name.lower(): metadata.version(name) for name in names}


def installed_libraries() -> dict[str, str]:
    """Return the version of every installed library, to compare with those that a record names."""
    found = reversed(list(metadata.distributions()))  # the first on the path is the one that is imported
    return {str(one.metadata["Name"]).lower(): one.version for one in found}


def _commit() -> str | None:
    """Return the commit of segbench's own checkout, if it is one."""
    if not (PACKAGE.parent / ".git").exists():  # an installed copy may lie inside someone else's repository
        return None
    describe = ["describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return tool_output("git", "-C", str(PACKAGE.parent), *describe) or None
