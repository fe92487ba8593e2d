"""Reading and writing records in `executed/<profile>/`. Nothing here overwrites or deletes one."""

import re
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from segbench_lib.errors import InputError, NewerFormat
from segbench_lib.files import check_format, digest, parse_json, read_bytes, write_json
from segbench_lib.records.published import PublishedRun, is_published
from segbench_lib.records.redact import Scrubber
from segbench_lib.records.schema import Failure, Launch, Measured, Result, Stored
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.records.tuning import TuningRecord

M = TypeVar("M", bound=BaseModel)
# In memory a value takes some 60 bytes and an object 1,500, however short its text. 10,000 epochs need a fifth of each.
MAX_VALUES = 2_000_000
MAX_OBJECTS = 200_000
# How a file's name starts, and a key that only that kind has.
KINDS: dict[type[Stored], tuple[str, str]] = {
    SweepRecord: ("sweep", "points"),
    TuningRecord: ("tuning", "strategies"),
    Failure: ("failed", "reason"),
    Launch: ("launch", "purpose"),
    Result: ("results", "test"),
    PublishedRun: ("published", "test_metrics"),
}


def run_name(device: str, recipe: str, seed: int, cards: int = 1, model: str | None = None) -> str:
    """Name a run, as in `cuda_tuned_seed1`. The model is given only where a profile compares several."""
    prefix = re.sub(r"\W", "-", model) + "_" if model else ""
    count = f"_x{cards}" if cards > 1 else ""
    return f"{prefix}{device_slug(device)}{count}_{recipe}_seed{seed}"


def screen_name(device: str, recipe: str, model: str | None = None) -> str:
    """Name a screening's launches, as in `screen_cuda_tuned`. Each one's record adds its number."""
    return "screen_" + run_name(device, recipe, 0, model=model).removesuffix("_seed0")


def checkpoints_id(key: str, cards: int, hardware: str | None, torch: str | None) -> str:
    """Return what ends the name of a run's checkpoints. Another card or torch must not finish what one began."""
    return digest(key, cards, hardware, torch)


def checkpoints_id_of(result: Result) -> str:
    made_on = result.environment
    return checkpoints_id(result.run.key, result.run.cards, made_on.hardware, made_on.versions.get("torch"))


def candidates_file(device: str, key: str) -> str:
    """Return where autotuning keeps its timings, from the results folder. `key` may be a glob's pattern."""
    return f"checkpoints/candidates-{device_slug(device)}-{key}.json"


def next_launch(folder: Path, name: str) -> int:
    """Return the next free number for a record `<name>_<number>.json`."""
    endings = [path.stem.removeprefix(f"{name}_") for path in folder.glob(f"{name}_*.json")]
    return 1 + max((int(ending) for ending in endings if ending.isdecimal()), default=0)


def device_slug(device: str) -> str:
    return re.sub(r"[^\w-]", "", device)


def utc_now() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


def read_result(path: str | Path) -> Result:
    """Read a `results_<run>.json` file. A damaged one, or one from a later release, is refused by name."""
    return read_record(Path(path), Result)


def read_record(path: Path, kind: type[M]) -> M:
    """Read a stored file of a known kind, or refuse it by name."""
    content = record_content(path, read_bytes(path))
    check_format(path, content, kind.model_fields["format"].default)
    return validate_record(path, content, kind)


def record_content(path: Path, raw: bytes) -> Any:
    """Parse a record's JSON, unless it would take too much memory."""
    if raw.count(b",") + raw.count(b"[") > MAX_VALUES or raw.count(b"{") > MAX_OBJECTS:
        raise InputError(
            f"{path} holds more than {MAX_VALUES:,} values or {MAX_OBJECTS:,} objects: past the limit for a record."
        )
    return parse_json(path, raw)


def read_if_sound(path: Path, kind: type[M]) -> M | None:
    """Read a stored file, or return None if it is missing or damaged. One from a later release is still refused."""
    try:
        return read_record(path, kind)
    except NewerFormat:
        raise
    except InputError:
        return None


def validate_record(path: Path, content: Any, kind: type[M]) -> M:
    """Check parsed JSON against its kind. `path` names it in a refusal."""
    try:
        record = kind.model_validate(content)
        record.model_dump_json()  # JSON can hold half a character, which no report could
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its content"
        raise InputError(f"{path} is damaged: {where}: {first['msg'].lower()}.") from None
    except ValueError:
        raise InputError(f"{path} is damaged: some of its text is not Unicode.") from None
    return record


def write_record(path: Path, record: BaseModel) -> Path:
    """Write a record. One that stood under its name is set aside."""
    if path.exists():
        set_aside(path)
    write_json(path, record.model_dump(mode="json"))
    return path


def set_aside(*paths: Path) -> None:
    """Move files that belong together, the record first, into one new folder under `superseded/`."""
    folder = new_superseded(paths[0].parent)
    for path in paths:
        if path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            path.rename(folder / path.name)


def new_superseded(folder: Path, suffix: str = "") -> Path:
    """Name a new folder under `superseded/`."""
    return folder / "superseded" / f"{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%fZ}{suffix}"


def record_files(folder: Path) -> list[Path]:
    """List everything in a results folder that a report reads."""
    patterns = ["results_*", "retimed_*", "screen_*", "failed_*", "sweep_*", "tuning", "imported/*"]
    patterns += ("baseline/*/results_*", "baseline/*/retimed_*", "baseline/*/sweep_*")
    return [path for pattern in patterns for path in sorted(folder.glob(f"{pattern}.json"))]


@dataclass
class Contents:
    """The records of a results folder, and what was wrong with the files that are none."""

    records: dict[str, Stored] = field(default_factory=dict)  # by their path inside the folder
    unreadable: list[str] = field(default_factory=list)

    def of(self, kind: Any) -> list[Any]:
        return [record for record in self.records.values() if isinstance(record, kind)]


def parse_record(path: Path, content: Any) -> Stored:
    """Make a record of whichever kind `content` is. `path` names it in a refusal."""
    if is_published(content):
        return validate_record(path, content, PublishedRun)
    keys = content if isinstance(content, dict) else {}
    kind = next((kind for kind, (_, key) in KINDS.items() if key in keys and kind is not PublishedRun), Result)
    check_format(path, content, kind.model_fields["format"].default)
    return validate_record(path, content, kind)


def record_identity(record: Stored) -> str:
    """Return a digest that two copies of one measurement share, whatever its machine or classes were called later."""
    later: Any = {"format": True, "environment": {"machine"}, "environments": True}
    if isinstance(record, Failure):
        later |= {"machine": True}
    if isinstance(record, Measured):
        later |= {"data": {"classes", "name", "notes"}, "run": {"key"}, "weights": True, "notes": True}
    return digest(record.model_dump_json(exclude=later))


def is_baseline(path: str) -> bool:
    """Say whether the record at this path inside a results folder was made under software since replaced."""
    return path.startswith("baseline/") or path.endswith(".baseline.json")


def read_folder(folder: Path) -> Contents:
    """Read a results folder. A copy of a record counts once. A bad file is only named, so that it costs no report.

    Whichever release wrote them, their texts are made fit to share.
    """
    scrubber = Scrubber.of_results(folder)
    contents = Contents()
    seen: dict[str, str] = {}  # the first path of each measurement
    for path in record_files(folder):
        try:
            record = parse_record(path, record_content(path, read_bytes(path)))
        except InputError as error:
            contents.unreadable.append(scrubber.text(str(error).replace(str(path), path.name)))
            continue
        _scrub(record, scrubber)
        name = seen.setdefault(record_identity(record), path.relative_to(folder).as_posix())
        if name not in contents.records or (machine_of(record) and not machine_of(contents.records[name])):
            contents.records[name] = record
    return contents


def _scrub(record: Stored, scrubber: Scrubber) -> None:
    if isinstance(record, Failure):
        record.reason = scrubber.message(record.reason)
        record.notebook = scrubber.text(record.notebook)
    elif isinstance(record, Measured):
        record.notes = list(map(scrubber.text, record.notes))
        record.data.notes = list(map(scrubber.text, record.data.notes))


def machine_of(record: Stored) -> str | None:
    """Return the name that the user gave to the machine which made a record, if any."""
    if isinstance(record, Failure):
        return record.machine
    environments = getattr(record, "environments", {"": getattr(record, "environment", None)})
    return next((made_on.machine for made_on in environments.values() if made_on), None)
