"""`segbench import`: records from another machine, from a report, or the study's."""

import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from pydantic import TypeAdapter, ValidationError

from segbench_lib.errors import InputError, some
from segbench_lib.files import digest, read_bytes, write_bytes
from segbench_lib.params import Params, load
from segbench_lib.params.hardware import HardwareTable
from segbench_lib.params.profiles import IMPORTED_TABLE, explain
from segbench_lib.params.saved import saved_settings, settings_file
from segbench_lib.params.types import MachineName
from segbench_lib.params.yaml_text import parse_yaml, read_yaml
from segbench_lib.records.published import PublishedRun
from segbench_lib.records.schema import Failure, Launch, Measured, Result, Stored
from segbench_lib.records.share import PRIVATE, Bundle, unpack_bundle
from segbench_lib.records.store import (
    KINDS,
    device_slug,
    is_baseline,
    machine_of,
    parse_record,
    read_if_sound,
    record_content,
    record_files,
    record_identity,
    screen_name,
    set_aside,
)
from segbench_lib.records.sweep import SweepRecord
from segbench_lib.records.tuning import TuningRecord
from segbench_lib.units import plural

_REPORTS = (".html", ".htm", ".zip")


class _ImportedRun(NamedTuple):
    slot: str  # equal for one run of one machine
    finished_at: str
    is_result: bool
    machine: str | None


def import_files(paths: list[Path], params: Params, machine: str | None = None) -> None:
    """Check all records, then copy them in. They are named by content, so importing twice adds nothing."""
    if machine is not None:
        try:
            TypeAdapter(MachineName).validate_python(machine)
        except ValidationError:
            raise InputError("--machine takes a name of 1 to 60 characters, on one line.") from None
    folder = params.results_folder
    bundles = {path: unpack_bundle(path) for path in paths if path.suffix.lower() in _REPORTS and not path.is_dir()}
    rules = {path: _rules(path, bundle) for path, bundle in bundles.items()}
    had_records = bool(record_files(folder))
    added = dict.fromkeys(paths, 0)
    brought: set[Path] = set()
    with tempfile.TemporaryDirectory() as scratch:  # so that memory holds one record at a time
        checked = {
            path: _check(path, bundles[path].records if path in bundles else _records(path), machine, Path(scratch))
            for path in added
        }
        empty = [path for path, copies in checked.items() if not copies]
        if empty:
            raise InputError(f"There are no records in {some(empty)}.")
        for path, copies in checked.items():
            for name, copy in copies:
                target = folder / "imported" / name
                brought.add(target)
                if not target.exists() or (machine and target.read_bytes() != copy.read_bytes()):
                    set_aside(target)
                    write_bytes(target, copy.read_bytes())
                    added[path] += 1
    _set_aside_replaced(folder / "imported", brought)
    _drop_mended_failures(folder / "imported", brought)
    for path, count in added.items():
        print(f"Imported {plural(count, 'record')} from {path.name}" if count else f"Already imported {path.name}")
    for path, (settings, hardware) in rules.items():
        _take_rules(path, settings, hardware, params, is_first=not had_records and not saved_settings(folder))


def _take_rules(
    report: Path, settings: dict[str, Any], hardware: HardwareTable, params: Params, is_first: bool
) -> None:
    """Take a report's settings if the folder begins with it, and then the machines' prices of every later one."""
    folder = params.results_folder
    prices = folder / IMPORTED_TABLE
    table = hardware.model_dump(mode="json", exclude_none=True)
    if is_first:
        settings = settings | {"name": params.name, "hardware_table": str(prices)}
        write_bytes(settings_file(folder, "report"), yaml.safe_dump(settings, allow_unicode=True).encode())
    elif any(load(saved).hardware_table == str(prices) for saved in saved_settings(folder)[:1]):
        earlier = read_yaml(prices)
        table = earlier | {"machines": (earlier.get("machines") or {}) | table.get("machines", {})}
        print(f"The margins of {folder} apply. Prices in {report.name} count where you have none of your own.")
    else:
        print(f"The prices and margins of {folder} apply, not those of {report.name}. A new --workdir takes its own.")
        return
    write_bytes(prices, yaml.safe_dump(table, allow_unicode=True, sort_keys=False).encode())


def _check(
    path: Path, records: Iterable[tuple[str, bytes]], machine: str | None, scratch: Path
) -> list[tuple[str, Path]]:
    """Check each record of one source. Returns the name that each is to have, and its copy in `scratch`."""
    copies: list[tuple[str, Path]] = []
    machines = set()
    for inner, raw in records:
        content = record_content(path / inner, raw)
        record = parse_record(path / inner, content)
        # What a folder or a report had itself imported was made on some other machine.
        if machine and not inner.startswith("imported/") and not isinstance(record, PublishedRun):
            machines.add(machine_of(record))
            _name_machine(content, record, machine)
            raw = json.dumps(content, separators=(",", ":")).encode()
        copy = scratch / digest(str(path), len(copies))
        copy.write_bytes(raw)
        suffix = ".baseline.json" if is_baseline(inner) else ".json"
        copies.append((f"{KINDS[type(record)][0]}_{record_identity(record)}{suffix}", copy))
    names = sorted(filter(None, machines))
    if len(names) > 1:
        raise InputError(f"{path} holds several machines ({some(names)}), which --machine would merge.")
    return copies


def _drop_mended_failures(folder: Path, brought: set[Path]) -> None:
    """Set aside an imported failure once the same work has succeeded on the same machine."""
    failures = dict(_imported(folder, Failure))
    mended = set()
    for path, record in _imported(folder, Result, Launch, SweepRecord, TuningRecord) if failures else ():
        finished_at = (record.run if isinstance(record, Measured) else record).finished_at or ""
        for other, failure in failures.items():
            # Some failures of format 1 have no date, so there the order of the imports decides.
            is_later = (
                finished_at > failure.failed_at if failure.failed_at else path in brought and other not in brought
            )
            is_same = failure.machine == machine_of(record) and _mends(record, failure.name)
            if is_later and is_same and not is_baseline(path.name):
                mended.add(other)
    if mended:
        set_aside(*mended)
        names = some(sorted(failures[path].name for path in mended))
        print(f"Moved the failure of {names} to {folder / 'superseded'}: that work has since succeeded.")


def _mends(record: Stored, failed: str) -> bool:
    """Say whether a record is a success of the work that failed under this name."""
    if isinstance(record, SweepRecord):
        return failed == f"sweep_{device_slug(record.device)}"
    if isinstance(record, Launch):
        run = record.run
        screenings = [screen_name(run.device, run.recipe, model) for model in (None, record.model.name)]
        return record.purpose == "screening" and failed in screenings
    if isinstance(record, Result):
        return failed in (record.run.name, "prepare")
    return failed.startswith(("tuning", "prepare"))


def _imported(folder: Path, *kinds: type[Stored]) -> Iterator[tuple[Path, Any]]:
    for kind in kinds:
        for path in sorted(folder.glob(f"{KINDS[kind][0]}_*.json")):
            record = read_if_sound(path, kind)
            if record:
                yield path, record


def _set_aside_replaced(folder: Path, brought: set[Path]) -> None:
    """Set aside an earlier import of a run that its machine has done again, as with --redo."""
    runs = {
        path: _ImportedRun(_slot(run), run.run.finished_at, isinstance(run, Result), run.environment.machine)
        for path, run in _imported(folder, Result, Launch)
        if getattr(run, "purpose", None) != "screening"
    }
    latest = {run.slot: run.finished_at for path, run in runs.items() if path in brought and run.is_result}
    earlier = [path for path, run in runs.items() if path not in brought and run.finished_at < latest.get(run.slot, "")]
    named = [path for path in earlier if runs[path].machine]
    if named:
        set_aside(*named)
        print(f"Moved {plural(len(named), 'earlier record')} of the same machine and runs to {folder / 'superseded'}.")
    unnamed = [path.name for path in earlier if path not in named]
    if unnamed:
        print(
            f"Earlier runs of the same kind stay, and count as repeats. "
            f"If these replace them, delete {some(unnamed)} from {folder}."
        )


def _slot(run: Measured) -> str:
    """Return what is equal for two records of one run on one machine."""
    made_on = run.environment.model_dump_json(exclude={"commit": True, "versions": {"segbench"}})
    return repr((made_on, run.run.name, run.run.key, run.params, run.recipe))


def _records(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yield each record of a file or a folder, with its path inside the folder."""
    if path.suffix.lower() == ".pdf":
        raise InputError(f"{path} holds no records. Import the report's HTML, which does.")
    if not path.is_dir():
        yield "", read_bytes(path)
        return
    files = record_files(path)
    if not files:
        inside = [found for found in (*path.glob("*"), *path.glob("executed/*")) if record_files(found)]
        inside += path.glob("report.html")
        raise InputError(f"There are no records in {path}. {f'Did you mean {some(sorted(inside))}?' if inside else ''}")
    yield from ((file.relative_to(path).as_posix(), read_bytes(file)) for file in files)


def _rules(path: Path, bundle: Bundle) -> tuple[dict[str, Any], HardwareTable]:
    """Check a report's settings and prices. Its sender's set-up lines must never be taken for one's own."""
    try:
        hardware = HardwareTable.model_validate(parse_yaml(bundle.hardware, str(path)))
        settings = Params.model_validate(parse_yaml(bundle.settings, str(path)))
    except ValidationError as error:
        raise InputError(explain(error, f"The settings in {path}")) from None
    return settings.model_dump(mode="json", exclude=PRIVATE, exclude_unset=True), hardware


def _name_machine(content: dict[str, Any], record: Stored, machine: str) -> None:
    """Write a machine's name into a record. It keeps its format, which says how it was measured."""
    if isinstance(record, TuningRecord):
        parts = content.get("environments", {}).values()
    else:
        parts = [content if isinstance(record, Failure) else content["environment"]]
    for part in parts:
        part["machine"] = machine
