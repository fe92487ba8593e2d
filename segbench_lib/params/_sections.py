"""Settings that a profile gives in sections of their own: sweep, tune, environments and cluster."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from segbench_lib.params._types import Count, ModelName, Positive, Settings, Several


def _halves_four_times(text: str) -> str:
    if not re.fullmatch(r"\d{2,4}x\d{2,4}", text) or any(int(side) % 16 or int(side) < 32 for side in text.split("x")):
        raise ValueError("give HEIGHTxWIDTH in multiples of 16, from 32")
    return text


Resolution = Annotated[str, AfterValidator(_halves_four_times)]
Tunable = Literal["learning_rate", "batch_size", "weight_decay", "optimizer", "momentum", "warmup_epochs", "schedule"]


class Sweep(Settings):
    parts: Several[Literal["batch", "resolution", "steps", "input", "models"]] = [
        "batch", "resolution", "steps", "input", "models",
    ]  # fmt: skip
    batch_sizes: Several[Count] | None = None
    max_batch_size: Count | None = None
    compiled_batch_sizes: Several[Count] | None = None
    resolutions: Several[Resolution] | None = None
    workers: Several[Annotated[int, Field(ge=0, le=256)]] = [0, 1, 2, 4, 8]
    models: Several[ModelName] = ["unet", "unetpp", "segformer"]
    repeats: Annotated[int, Field(ge=2, le=100)] = 3
    point_seconds: Positive = 0.4
    latency_limit_ms: Positive = 100.0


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
    strategies: Several[Literal["grid", "random", "bayesian"]] = ["grid", "random", "bayesian"]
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
    workers: Count = 1
    seed: Annotated[int, Field(ge=0, le=1000)] = 0


def _lines(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Environment(Settings):
    """How to start Python for one device."""

    python: str | None = None
    variables: dict[Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")], Annotated[str, BeforeValidator(str)]] = {}
    setup: Annotated[list[str], BeforeValidator(_lines)] = []


class Job(Settings):
    """What one Slurm job asks for. A value left out comes from the cluster section, then from Slurm."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    gres: str | None = None
    gpus: Count | None = None
    cpus: Count | None = None
    memory_gb: Count | None = None
    time_limit_minutes: Count | None = None


class Cluster(Job):
    devices: dict[str, Job] = {}
    warning_s: Count = 120
    max_requeues: Annotated[int, Field(ge=0)] = 20
    wait: bool = False
