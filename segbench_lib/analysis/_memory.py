"""Memory in training, and in each phase."""

from segbench_lib.analysis import _measures as m
from segbench_lib.analysis._checks import Figure
from segbench_lib.analysis._evidence import Evidence
from segbench_lib.analysis._html import Html, heading, join, paragraph
from segbench_lib.analysis._measures import Measure, gib

_KINDS = {
    "process": "On a CPU the figures are the whole process's resident memory, libraries included.",
    "pool": (
        "A Gaudi reserves one pool at start-up, so its reserved figure is a constant, and free memory is the pool less"
        " the allocated peak."
    ),
}

_PHASES = {
    "warm_up": "Warm-up",
    "train": "Training",
    "validation": "Validation",
    "test": "Test",
    "inference": "Inference",
}


def memory(evidence: Evidence) -> Html:
    """Memory in training, and the peak of each phase."""
    if not evidence.experiments:
        return Html()

    def size(title: str, name: str) -> Measure:
        return Measure(title, Figure.MEMORY, lambda run: gib(getattr(run.result.memory, name)))

    def phase(title: str, name: str) -> Measure:
        return Measure(
            title,
            Figure.MEMORY,
            lambda run: gib(getattr(run.result.memory.phases.get(name), "peak_allocated_bytes", None)),
        )

    sizes = [
        Measure("Model", Figure.MEMORY, lambda run: gib(run.result.model.size_bytes)),
        size("Capacity", "capacity_bytes"),
        size("Peak reserved", "peak_reserved_bytes"),
        size("Free at peak", "headroom_bytes"),
        size("Peak allocated", "peak_allocated_bytes"),
        size("Average allocated", "average_allocated_bytes"),
        size("Resident data", "resident_data_bytes"),
    ]
    remarks = [
        text for kind, text in _KINDS.items() if any(series.first.memory.kind == kind for series in evidence.series)
    ]
    return join(
        heading("Memory"),
        paragraph(
            "Peaks are true high-water marks, reset at the start of each phase; averages are sampled inside steps too.",
            *remarks,
        ),
        m.measure_table(
            "memory",
            "Memory of one card during training, in GiB. Allocated figures include resident data.",
            evidence.series,
            sizes,
        ),
        m.measure_table(
            "memory-phases",
            "Peak allocated memory in each phase, in GiB.",
            evidence.series,
            [phase(title, name) for name, title in _PHASES.items()],
        ),
    )
