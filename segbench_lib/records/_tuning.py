"""`tuning.json`: every trial of every search strategy, and what each search concluded."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from segbench_lib.records._result import Amount, Share, Stored

TUNING_FORMAT = 1
Setting = int | float | str


class Evaluation(NamedTuple):
    """One validation of a trial under way."""

    epochs: float
    seconds: float  # of training and validation
    miou: float
    device_s: float  # everything so far, set-up and compilation included


class TrialFailed(Exception):
    def __init__(self, detail: str, device_s: float):
        super().__init__(detail)
        self.detail, self.device_s = detail, device_s


def derived_target(best_mious: Iterable[float]) -> float:
    """Half of all runs would miss the median, and one poor seed would make the lowest too easy."""
    ordered = sorted(best_mious)
    return 0.99 * ordered[(len(ordered) - 1) // 4]


TARGET_RULE = "99% of the lower quartile of the best validation mIoU"


class Trial(Stored):
    """One training. `cost` is epochs or seconds to the target; a miss costs more than any hit."""

    settings: dict[str, Setting]
    seed: int
    purpose: Literal["search", "confirm", "baseline", "judge"]
    state: Literal["reached", "missed", "pruned", "failed"]
    cost: Amount | None
    epochs: Amount  # trained, whatever the outcome
    best_miou: Share | None
    device_s: Amount
    device: str = ""
    round: int = 0
    detail: str | None = None


class Range(Stored):
    low: float | None = None
    high: float | None = None
    log: bool = False
    choices: list[Setting] | None = None


class Round(Stored):
    space: dict[str, Range]
    trials: int
    challenger: dict[str, Setting] | None
    gain: float | None  # against the incumbent, on fresh seeds unless the rule is "plain"
    detectable_gain: float | None
    accepted: bool
    outcome: str


class Strategy(Stored):
    trials: list[Trial]
    device_hours: Amount
    best: dict[str, Setting] | None
    rounds: list[Round] = []
    judged: list[Trial] = []  # the winner on fresh seeds, charged to no strategy


class Importance(Stored):
    setting: str
    share: Share
    low: Share
    high: Share


class Interaction(Stored):
    settings: tuple[str, str]
    share: Share


class TuningRecord(Stored):
    format: int = TUNING_FORMAT
    key: str
    finished_at: str
    data_name: str
    data_origin: str
    data_fingerprint: str
    model: str
    recipe: str
    objective: Literal["epochs", "seconds"]
    rule: Literal["confirmed", "plain"]
    target_miou: Share
    target_rule: str
    max_epochs: int
    space: dict[str, Range]
    default: dict[str, Setting]
    baseline: list[Trial]  # the default settings, trained in full to set the target
    default_judged: list[Trial]
    strategies: dict[str, Strategy]
    winner: str
    importances: list[Importance] = []
    interactions: list[Interaction] = []
