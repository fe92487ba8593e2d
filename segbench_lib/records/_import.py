"""`segbench import`: records from another machine, from a report, or the study's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError

from segbench_lib._errors import InputError, some
from segbench_lib._files import read_json, write_bytes, write_json
from segbench_lib._units import plural
from segbench_lib.params import HardwareTable, MachineName, Params, explain, parse_yaml, saved_settings, settings_file
from segbench_lib.records._bundle import PRIVATE, Bundle, unpack_bundle
from segbench_lib.records._folder import (
    KINDS,
    is_baseline,
    machine_of,
    parse_record,
    read_if_sound,
    record_files,
    record_identity,
    set_aside,
)
from segbench_lib.records._result import Launch, Measured, Result

_REPORTS = (".html", ".htm", ".zip")


def import_files(paths: list[Path], params: Params, machine: str | None = None) -> None:
    """All records are checked before any is taken. They are named by content, so importing twice adds nothing."""
    if machine is not None:
        try:
            TypeAdapter(MachineName).validate_python(machine)
        except ValidationError:
            raise InputError("--machine takes a name of 1 to 60 characters, on one line.") from None
    folder = params.results_folder
    bundles = {path: unpack_bundle(path) for path in paths if path.suffix.lower() in _REPORTS and not path.is_dir()}
    checked = [
        (path, inner, content, parse_record(path / inner if inner else path, content))
        for path in paths
        for inner, content in (bundles[path].records.items() if path in bundles else _records(path))
    ]
    rules = {path: _rules(path, bundle) for path, bundle in bundles.items()}
    for path in paths if machine else ():
        own = [record for source, inner, _, record in checked if source == path and not inner.startswith("imported/")]
        if len(names := set(filter(None, map(machine_of, own)))) > 1:
            raise InputError(f"{path} holds several machines ({some(sorted(names))}), which --machine would merge.")
    had_records = bool(record_files(folder))
    added, targets = dict.fromkeys(paths, 0), set[Path]()
    for path, inner, content, record in checked:
        # What a folder or a report had itself imported was made on some other machine.
        if machine and not inner.startswith("imported/"):
            _name_machine(content, machine)
        suffix = ".baseline.json" if is_baseline(inner) else ".json"
        stem = f"{KINDS[type(record)][0]}_{record_identity(record)}"
        target = folder / "imported" / f"{stem}{suffix}"
        targets.add(target)
        if not target.exists() or (machine and read_json(target) != content):
            set_aside(target)
            write_json(target, content)
            added[path] += 1
    _give_way(folder / "imported", targets)
    for path, count in added.items():
        print(f"Imported {plural(count, 'record')} from {path.name}" if count else f"Already imported {path.name}")
    for path, (settings, hardware) in rules.items():
        if had_records or saved_settings(folder):
            print(f"The prices and margins of {folder} apply, not those of {path.name}. A new --workdir takes its own.")
            continue
        write_bytes(prices := folder / "imported" / "hardware.yaml", hardware.encode())
        settings |= {"name": params.name, "hardware_table": str(prices)}
        write_bytes(settings_file(folder, "report"), yaml.safe_dump(settings, allow_unicode=True).encode())


def _give_way(folder: Path, brought: set[Path]) -> None:
    """A run that its machine has done again, as with --redo, replaces the earlier import as it did the earlier run."""
    kinds: dict[str, Any] = {"results_*.json": Result, "launch_*.json": Launch}
    found: dict[Path, Any] = {
        path: read_if_sound(path, kind) for pattern, kind in kinds.items() for path in folder.glob(pattern)
    }
    runs = {path: run for path, run in found.items() if run and getattr(run, "purpose", None) != "screening"}

    def slot(run: Measured) -> str:
        made_on = run.environment.model_dump_json(exclude={"commit": True, "versions": {"segbench"}})
        return repr((made_on, run.run.name, run.run.key, run.params, run.recipe))

    latest = {
        slot(run): run.run.finished_at for path, run in runs.items() if path in brought and isinstance(run, Result)
    }
    earlier = [
        path for path, run in runs.items() if path not in brought and run.run.finished_at < latest.get(slot(run), "")
    ]
    if named := [path for path in earlier if runs[path].environment.machine]:
        set_aside(*named)
        print(f"Moved {plural(len(named), 'earlier record')} of the same machine and runs to {folder / 'superseded'}.")
    if unnamed := [path.name for path in earlier if path not in named]:
        print(
            f"Earlier runs of the same kind stay, and count as repeats. "
            f"If these replace them, delete {some(unnamed)} from {folder}."
        )


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    """Each record of a file or a folder, with its path inside the folder."""
    if not path.is_dir():
        yield "", read_json(path)
        return
    if not (files := record_files(path)):
        inside = [found for found in (*path.glob("*"), *path.glob("executed/*")) if record_files(found)]
        raise InputError(f"There are no records in {path}. {f'Did you mean {some(sorted(inside))}?' if inside else ''}")
    yield from ((file.relative_to(path).as_posix(), read_json(file)) for file in files)


def _rules(path: Path, bundle: Bundle) -> tuple[dict[str, Any], str]:
    """A report's settings and prices, checked. A stranger's set-up lines must never be taken for one's own."""
    try:
        HardwareTable.model_validate(parse_yaml(bundle.hardware, str(path)))
        settings = Params.model_validate(parse_yaml(bundle.settings, str(path)))
    except ValidationError as error:
        raise InputError(explain(error, f"The settings in {path}")) from None
    return settings.model_dump(mode="json", exclude=PRIVATE, exclude_unset=True), bundle.hardware


def _name_machine(content: dict[str, Any], machine: str) -> None:
    """The record keeps its format, which says how it was measured. A reader of format 1 passes over the name."""
    environments = [content["environment"]] if "environment" in content else content.get("environments", {}).values()
    for environment in environments:
        environment["machine"] = machine
