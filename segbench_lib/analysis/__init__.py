"""From records to tables, verdicts and the report. Never imports torch.

Each section of the report is a function of the loaded evidence, and displays itself in a notebook. Modules load on
first use, so that a kernel that trains neither needs pandas nor carries it in its measured memory.
"""

from segbench_lib._lazy import on_first_use
from segbench_lib.interrupts import spare_imports

_PUBLIC = {
    "_evidence": "load",
    "_sections": "summary setup checks quality training_speed inference_speed memory energy_and_cost discussion "
    "appendix",
    "_audit": "published",
    "_sweep": "sweep",
    "_tuning": "tuning",
    "_live": "show show_curves show_predictions show_sweep show_tuning",
    "_markup": "table",
    "_canvas": "figure panel",
    "_plots": "bars looks",
}
__all__ = sorted(" ".join(_PUBLIC.values()).split())
__getattr__ = on_first_use(__name__, **_PUBLIC, _screening="is_settled")
spare_imports()


def __dir__() -> list[str]:
    return __all__
