"""One training loop for every device. Open the device before importing this package, which imports torch."""

from typing import TYPE_CHECKING, Any

from segbench_lib.training.launch import Retiming
from segbench_lib.training.predict import load_trained
from segbench_lib.training.run import Run
from segbench_lib.training.screening import Screening

if TYPE_CHECKING:
    from segbench_lib.sweep.runner import Sweep
    from segbench_lib.tuning.objective import Objective

__all__ = ["Objective", "Retiming", "Run", "Screening", "Sweep", "load_trained"]


def __getattr__(name: str) -> Any:
    """Give the two documented names that live in add-ons. Those build on this package, so they cannot load with it."""
    if name == "Sweep":
        from segbench_lib.sweep.runner import Sweep

        return Sweep
    if name == "Objective":
        from segbench_lib.tuning.objective import Objective

        return Objective
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
