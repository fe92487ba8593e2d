"""The validity checks. Measured and published runs are both reduced to `Facts`, so both meet the same ones."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum

from segbench_lib._errors import some
from segbench_lib._units import number, plural
from segbench_lib.records._result import TIMER_SLACK, Parity

HOST_BOUND_BELOW = 0.7  # an epoch's throughput over the bare step's
UNWITNESSED_BELOW = 0.1
LEAST_SEEDS = 3
LEAKED_PIXELS = 0.01
NEAR_DUPLICATES = 0.1
WINOGRAD_GAIN = 2.25  # fp32 convolutions may do this many times fewer products than are counted
MATRIX_SLACK = 4.0  # with no vendor peak, the bound is this many times the measured matrix rate


class Figure(Enum):
    """The groups of figures that a flag can taint."""

    QUALITY = "quality scores"
    THROUGHPUT = "training throughput"
    TARGET = "time to target"
    STEP = "batch times"
    INFERENCE = "inference speed"
    MEMORY = "memory"
    ENERGY = "energy"


_WALL_CLOCK = (Figure.THROUGHPUT, Figure.TARGET)


@dataclass(frozen=True)
class Flag:
    check: str
    taints: tuple[Figure, ...]  # none makes it a note
    finding: str


@dataclass
class Facts:
    """Rates are samples a second on one card. None is unknown."""

    wall_rate: float
    step_rate: float
    seeds: int
    stated_rate: float | None = None  # the record's own total, which must follow from its epochs
    window_rate: float | None = None
    inference_rate: float | None = None
    train_flops: float | None = None
    forward_flops: float | None = None
    peak: tuple[float, str] | None = None  # TFLOP/s, and of which precision
    matrix_tflops: float | None = None
    leaked_pixels: float | None = None
    crops_sharing_frame: float = 0.0
    near_duplicates: float = 0.0
    peak_bytes: float | None = None
    least_bytes: float = 0.0
    peak_is_sampled: bool = False  # read between steps, not from the allocator
    parity: Parity | None = None
    unlearned: list[str] = field(default_factory=list)


def run_checks(facts: Facts) -> list[Flag]:
    return [Flag(name, taints, finding) for name, (_, check) in CHECKS.items() for taints, finding in check(facts)]


def tainting(flags: list[Flag], figure: Figure) -> tuple[str, ...]:
    return tuple(dict.fromkeys(flag.check for flag in flags if figure in flag.taints))


def least_training_bytes(
    model: str, width: int | None, parameters: float, pixels: float, classes: float, value_bytes: int
) -> float:
    """What any training step must hold at once: the weights, the logits, and each batch norm's input."""
    # A UNet has four such inputs on each of its four upper levels, each level holding half as much.
    kept = {"unet": 7.5 * (width or 64), "unetpp": 7.5 * (width or 32)}.get(model, 0)
    return 4 * parameters + pixels * (classes + kept) * value_bytes


Findings = Iterator[tuple[tuple[Figure, ...], str]]


def _above_peak(facts: Facts) -> Findings:
    if facts.peak:
        limit = facts.peak[0] * (WINOGRAD_GAIN if facts.peak[1] == "fp32" else 1)
        bound = f"the card's {facts.peak[1]} peak is {facts.peak[0]:,g}"
    elif facts.matrix_tflops:
        limit, bound = (
            MATRIX_SLACK * facts.matrix_tflops,
            f"its measured matrix rate is {number(facts.matrix_tflops)}",
        )
    else:
        return
    for what, rate, flops, taints in (
        ("Training by the wall clock", facts.wall_rate, facts.train_flops, _WALL_CLOCK),
        ("Training", facts.step_rate, facts.train_flops, (Figure.STEP,)),
        ("Inference", facts.inference_rate, facts.forward_flops, (Figure.INFERENCE,)),
    ):
        if rate and flops and (tflops := rate * flops / 1e12) > limit:
            yield taints, f"{what} at {number(rate)} samples/s would need {number(tflops)} TFLOP/s; {bound}."


def _contradicted(facts: Facts) -> Findings:
    timers = (Figure.STEP, Figure.INFERENCE)  # one clock times both
    claim = f"The step timer gives {number(facts.step_rate)} samples/s"
    if facts.window_rate is None:
        if (share := facts.wall_rate / facts.step_rate) < UNWITNESSED_BELOW:
            yield (
                timers,
                f"{claim} and the wall clock {number(facts.wall_rate)}: timed steps cover {share:.1%} of an epoch.",
            )
    elif facts.step_rate > TIMER_SLACK * facts.window_rate:
        yield timers, f"{claim}, but the same steps in one window give {number(facts.window_rate)}."
    elif facts.wall_rate > TIMER_SLACK * facts.window_rate:
        yield (
            (Figure.STEP, *_WALL_CLOCK),
            (
                f"Whole epochs ran at {number(facts.wall_rate)} samples/s, faster than bare steps at "
                f"{number(facts.window_rate)}. The machine's speed changed, or a clock is wrong."
            ),
        )
    if facts.stated_rate and abs(facts.stated_rate / facts.wall_rate - 1) > 0.01:
        yield (
            _WALL_CLOCK,
            f"The record states {number(facts.stated_rate)} samples/s, but its epochs give {number(facts.wall_rate)}.",
        )


def _host_bound(facts: Facts) -> Findings:
    bare = min(facts.window_rate or facts.step_rate, facts.step_rate)
    if (share := facts.wall_rate / bare) < HOST_BOUND_BELOW:
        yield (
            (*_WALL_CLOCK, Figure.ENERGY),
            (
                f"Epochs ran at {number(facts.wall_rate)} samples/s, {share:.1%} of the bare step's rate, so they "
                "measure the host or a busy machine more than the device."
            ),
        )


def _leakage(facts: Facts) -> Findings:
    if facts.crops_sharing_frame > 0 or (facts.leaked_pixels or 0) > LEAKED_PIXELS:
        pixels = f", and {facts.leaked_pixels:.0%} of test pixels were trained on" if facts.leaked_pixels else ""
        yield ((Figure.QUALITY,), f"{facts.crops_sharing_frame:.0%} of test crops come from a training frame{pixels}.")
    elif facts.near_duplicates > NEAR_DUPLICATES:
        yield ((Figure.QUALITY,), f"{facts.near_duplicates:.0%} of test frames have a near-duplicate in training.")


def _memory(facts: Facts) -> Findings:
    if facts.peak_bytes is not None and facts.peak_bytes < facts.least_bytes:
        peak, least = (number(size / 2**30) for size in (facts.peak_bytes, facts.least_bytes))
        yield ((Figure.MEMORY,), f"The peak is given as {peak} GiB, but one step must hold at least {least} GiB.")
    elif facts.peak_is_sampled:
        yield (Figure.MEMORY,), "The peak was read between steps, during testing."


def _parity(facts: Facts) -> Findings:
    if (parity := facts.parity) is None:
        yield (), "Parity was not measured."
    elif not parity.passed:
        outputs, gradients, inference = ("not finite" if error is None else f"{error:.2g}" for error in parity.errors)
        yield (
            tuple(Figure),
            (
                f"Errors against float64 are {outputs} in outputs and {inference} in inference (limit "
                f"{parity.output_tolerance:g}), and {gradients} in gradients (limit {parity.gradient_tolerance:g}). "
                "The device may be computing another network."
            ),
        )


def _seeds(facts: Facts) -> Findings:
    if facts.seeds < LEAST_SEEDS:
        yield (
            (Figure.QUALITY, Figure.TARGET),
            f"Only {plural(facts.seeds, 'seed')}, so seed noise cannot be told from a difference.",
        )


def _unlearned(facts: Facts) -> Findings:
    if facts.unlearned:
        yield (), f"Test IoU is zero for {some(facts.unlearned, 8)}."


# name: what it looks for, and the check
CHECKS: dict[str, tuple[str, Callable[[Facts], Findings]]] = {
    "above the peak": ("Counted FLOPs times a rate exceed what the device can do", _above_peak),
    "contradicted by wall time": ("The step timer disagrees with a long wall-clock window", _contradicted),
    "host-bound": (f"Epochs run below {HOST_BOUND_BELOW:.0%} of the bare step's rate", _host_bound),
    "leakage": ("Test crops share frames with training, or have near-duplicates there", _leakage),
    "not a true peak": ("Peak memory is less than one step must hold", _memory),
    "parity": ("Outputs or gradients differ from float64 on the CPU", _parity),
    "too few seeds": (f"Fewer than {LEAST_SEEDS} seeds", _seeds),
    "unlearned classes": ("A class in the test split is never found (a note only)", _unlearned),
}
