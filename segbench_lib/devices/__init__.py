"""The only code that names a vendor. Importing this package does not import torch.

registry            the back ends by name, and `open_device`
base                `Device`, which every back end implements
cpu, gaudi          back ends
gpu                 what cuda, rocm and xpu share
cuda, rocm, xpu     back ends
"""

from segbench_lib.devices.registry import open_device

__all__ = ["open_device"]
