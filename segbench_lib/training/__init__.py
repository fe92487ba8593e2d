"""One loop for every device. Open the device before importing this package, which imports torch."""

from segbench_lib.training._objective import Objective
from segbench_lib.training._run import Run
from segbench_lib.training._sweep import Sweep

__all__ = ["Objective", "Run", "Sweep"]
