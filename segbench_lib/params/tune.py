"""The `tune` section of a profile."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from segbench_lib.params.types import Count, Positive, Settings, Several, setting

Tunable = Literal["learning_rate", "batch_size", "weight_decay", "optimizer", "momentum", "warmup_epochs", "schedule"]


class Dimension(Settings):
    """One searched setting: a range of numbers, or a list of choices."""

    low: float | None = None
    high: float | None = None
    log: bool = False
    grid_points: Annotated[int, Field(ge=1, le=100)] = 3
    choices: Several[Annotated[int | float | str, Field(union_mode="left_to_right")]] | None = None

    @model_validator(mode="after")
    def _is_range_or_choices(self) -> Self:
        if self.choices is not None:
            if self.low is not None or self.high is not None:
                raise ValueError("give either low and high, or choices")
        elif self.low is None or self.high is None or self.low >= self.high:
            raise ValueError("give choices, or low and high with low below high")
        elif self.log and self.low <= 0:
            raise ValueError("a log range must start above 0")
        return self


def _list_means_choices(value: Any) -> Any:
    return {"choices": value} if isinstance(value, list) else value


class Tune(Settings):
    space: Annotated[dict[Tunable, Annotated[Dimension, BeforeValidator(_list_means_choices)]], Field(min_length=1)] = {
        "learning_rate": Dimension(low=1e-3, high=3e-2, log=True),
        "batch_size": Dimension(choices=[4, 8, 16]),
    }
    # More strategies, and more workers, may join a study.
    strategies: Several[Literal["grid", "random", "bayesian"]] = setting(["grid", "random", "bayesian"])
    objective: Literal["epochs", "seconds"] = "epochs"
    recipe: Literal["reference", "tuned"] = "tuned"
    max_epochs: Count | None = None
    evaluations_per_epoch: Annotated[int, Field(ge=1, le=100)] = 4
    trials: Count = 26
    grid_trials: Count | None = None
    device_hours: Positive | None = None
    round_trials: Count = 8
    confirm_seeds: Annotated[int, Field(ge=2, le=100)] = 3
    judge_seeds: Annotated[int, Field(ge=2, le=100)] = 3
    rule: Literal["confirmed", "plain"] = "confirmed"
    workers: Count = setting(1)
    seed: Annotated[int, Field(ge=0, le=1000)] = 0
