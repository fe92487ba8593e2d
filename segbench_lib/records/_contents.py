"""All the records of a results folder, read and sorted by kind."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from segbench_lib._errors import InputError
from segbench_lib._files import check_format, digest, read_json
from segbench_lib.records._folder import record_files, validate_record
from segbench_lib.records._privacy import Scrubber
from segbench_lib.records._published import PublishedRun, as_published, is_published
from segbench_lib.records._result import Failure, Launch, Measured, Result, Stored
from segbench_lib.records._sweep import SweepRecord
from segbench_lib.records._tuning import TuningRecord

# How a file's name starts, and a key that only that kind has.
KINDS: dict[type[Stored], tuple[str, str]] = {
    SweepRecord: ("sweep", "points"),
    TuningRecord: ("tuning", "strategies"),
    Failure: ("failed", "reason"),
    Launch: ("launch", "purpose"),
    Result: ("results", "test"),
    PublishedRun: ("published", "test_metrics"),
}


@dataclass
class Contents:
    records: dict[str, Stored] = field(default_factory=dict)  # by their path inside the folder
    unreadable: list[str] = field(default_factory=list)

    def of(self, kind: Any) -> list[Any]:
        return [record for record in self.records.values() if isinstance(record, kind)]


def parse_record(path: Path, content: Any) -> Stored:
    """A record of whichever kind `content` is. `path` names it in a refusal."""
    if is_published(content):
        return as_published(path, content)
    keys = content if isinstance(content, dict) else {}
    kind = next((kind for kind, (_, key) in KINDS.items() if key in keys and kind is not PublishedRun), Result)
    check_format(path, content, kind.model_fields["format"].default)
    return validate_record(path, content, kind)


def record_identity(record: Stored) -> str:
    """Equal for two copies of one measurement, whatever its machine or its classes were called later."""
    later: Any = {"format": True, "environment": {"machine"}, "environments": True}
    if isinstance(record, Measured):
        later |= {"data": {"classes", "name", "notes"}, "run": {"key"}, "weights": True, "notes": True}
    return digest(record.model_dump_json(exclude=later))


def is_baseline(path: str) -> bool:
    """Whether the record at this path inside a results folder was made under software since replaced."""
    return path.startswith("baseline/") or path.endswith(".baseline.json")


def read_folder(folder: Path) -> Contents:
    """A copy of a record counts once. One bad file must not cost the report, so it is only named.

    Whichever release wrote them, their texts are made fit to share.
    """
    scrubber = Scrubber.of_results(folder)
    contents, seen = Contents(), dict[str, str]()
    for path in record_files(folder):
        try:
            record = parse_record(path, read_json(path))
        except InputError as error:
            contents.unreadable.append(scrubber.text(str(error).replace(str(path), path.name)))
            continue
        _scrub(record, scrubber)
        name = seen.setdefault(record_identity(record), path.relative_to(folder).as_posix())
        if name not in contents.records or machine_of(record) and not machine_of(contents.records[name]):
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
    environments = getattr(record, "environments", {"": getattr(record, "environment", None)})
    return next((made_on.machine for made_on in environments.values() if made_on), None)
