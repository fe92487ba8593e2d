"""The only code that names a vendor. Importing this package does not import torch."""

from segbench_lib.devices._open import open_device

__all__ = ["open_device"]
