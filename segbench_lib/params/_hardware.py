"""The editable table of vendor peaks and prices, params/hardware.yaml."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, ValidationError, model_validator

from segbench_lib._errors import InputError
from segbench_lib._files import project_folder, shipped
from segbench_lib.params._load import explain, read_yaml
from segbench_lib.params._types import Positive, Settings, Several


class Card(Settings):
    name: str
    match: Several[str]
    peak_tflops: dict[Literal["fp32", "tf32", "bf16", "fp16"], Positive] = {}
    usd_per_hour: Positive | None = None
    price_date: str | None = None
    price_source: str | None = None

    @model_validator(mode="after")
    def _price_is_dated(self) -> Self:
        if self.usd_per_hour and not self.price_date:
            raise ValueError("a price needs its price_date")
        return self

    def peak(self, precision: str) -> tuple[float, str] | None:
        """The peak for a precision. With none published, the card's highest still bounds it."""
        peaks: dict[str, float] = {str(key): value for key, value in self.peak_tflops.items()}
        used = precision if precision in peaks else max(peaks, key=peaks.__getitem__, default=None)
        return (peaks[used], used) if used else None


class HardwareTable(Settings):
    format: Annotated[int, Field(ge=1, le=1)] = 1
    cards: list[Card]

    def find(self, hardware: str) -> Card | None:
        """The first card one of whose `match` texts has all its words in the name that the device reports."""
        reported = set(_words(hardware))
        return next((card for card in self.cards if any(set(_words(text)) <= reported for text in card.match)), None)


def read_hardware(path: str | Path | None = None) -> HardwareTable:
    path = project_folder() / path if path else shipped("params", "hardware.yaml")
    try:
        return HardwareTable.model_validate(read_yaml(path))
    except ValidationError as error:
        raise InputError(explain(error, str(path))) from None


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())
