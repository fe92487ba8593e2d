"""One loop for every device. Open the device before importing this package, which imports torch."""

from segbench_lib.training._run import Run

__all__ = ["Run"]
