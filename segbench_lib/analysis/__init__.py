"""From records to checks, statistics, tables and figures. Never imports torch.

Each section of the report is a function of the loaded evidence, and displays itself in a notebook.
"""

from segbench_lib.analysis._appendix import appendix
from segbench_lib.analysis._costs import energy_and_cost
from segbench_lib.analysis._evidence import load
from segbench_lib.analysis._findings import checks
from segbench_lib.analysis._inference import inference_speed
from segbench_lib.analysis._live import show, show_curves, show_predictions
from segbench_lib.analysis._memory import memory
from segbench_lib.analysis._published import published
from segbench_lib.analysis._quality import quality
from segbench_lib.analysis._setup import setup
from segbench_lib.analysis._speed import training_speed
from segbench_lib.analysis._summary import discussion, summary
from segbench_lib.analysis._sweep import show_sweep, sweep
from segbench_lib.analysis._tuning import show_tuning, tuning

__all__ = [
    "appendix",
    "checks",
    "discussion",
    "energy_and_cost",
    "inference_speed",
    "load",
    "memory",
    "published",
    "quality",
    "setup",
    "show",
    "show_curves",
    "show_predictions",
    "show_sweep",
    "show_tuning",
    "summary",
    "sweep",
    "training_speed",
    "tuning",
]
