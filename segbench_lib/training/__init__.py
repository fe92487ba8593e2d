"""One loop for every device. Open the device before importing this package, which imports torch."""

from segbench_lib.training._acceptance import run_checks
from segbench_lib.training._launch import Retiming
from segbench_lib.training._objective import Objective
from segbench_lib.training._provenance import environment, installed_libraries
from segbench_lib.training._run import Run
from segbench_lib.training._screen import Screening
from segbench_lib.training._sweep import Sweep
from segbench_lib.training._trained import load_trained

__all__ = ["Objective", "Retiming", "Run", "Screening", "Sweep", "load_trained"]
