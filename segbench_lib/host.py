"""Facts about the machine that this process runs on."""

import os


def core_count() -> int:
    """Count the cores that this process may use, which under Slurm or in a container are not all of the node's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
