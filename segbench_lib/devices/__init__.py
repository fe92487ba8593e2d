"""The only code that names a vendor. Importing this package does not import torch."""

from typing import TYPE_CHECKING

from segbench_lib._lazy import on_first_use
from segbench_lib.devices._open import BACKENDS, find, open_device

if TYPE_CHECKING:
    from segbench_lib.devices._cpu import processor_name
    from segbench_lib.devices._device import Device, Meter, NoMeter, conv_relu, tool_output
else:
    __getattr__ = on_first_use(__name__, _cpu="processor_name", _device="Device Meter NoMeter conv_relu tool_output")

__all__ = ["open_device"]
