"""The evidence that a report carries inside it, as a zip: its records, its settings and its hardware table."""

import base64
import contextlib
import io
import json
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import yaml

from segbench_lib.errors import InputError
from segbench_lib.files import MAX_TEXT_BYTES, check_format, read_bytes
from segbench_lib.params import Params, load
from segbench_lib.params.hardware import HardwareTable
from segbench_lib.params.saved import saved_settings
from segbench_lib.params.schema import MeasuringSettings, TrainingSettings
from segbench_lib.params.yaml_text import MAX_FILE_BYTES
from segbench_lib.records.redact import map_texts
from segbench_lib.records.schema import Result
from segbench_lib.records.store import Contents

BUNDLE_FORMAT = 1
MAX_BYTES = 512 * 2**20  # of a report, and of its evidence unpacked
RULES = ("target_miou", "speed_margin", "quality_margin")
# These name a person's folders, hosts or secrets, and none of them changes what is measured.
PRIVATE = {"workdir", "environments", "environments_file", "cluster", "hardware_table", "machine", "name"}
_LINK = re.compile(rb"""href=["']data:application/zip;base64,([A-Za-z0-9+/=]+)""")


class SharedSettings(NamedTuple):
    """The settings that go into a report, for whoever repeats its runs."""

    text: str  # a parameter file
    is_whole: bool  # False where the folder kept none, and the records gave what they could
    own_data: str | None  # the name of a dataset that whoever repeats the run must point to


class Bundle(NamedTuple):
    """The evidence that was taken out of a report."""

    records: Iterator[tuple[str, bytes]]  # by their paths, unpacked one at a time
    settings: str
    hardware: str


def shared_settings(folder: Path, contents: Contents, rules: Params) -> SharedSettings:
    """Return the settings that made a folder's runs, with the rules that judged them and without private details."""
    results = contents.of(Result)
    values = {}
    with contextlib.suppress(InputError, IndexError):
        values = load(saved_settings(folder)[0]).model_dump(mode="json", exclude=PRIVATE)
    is_whole = bool(values)
    if results and not is_whole:
        first = results[0]
        known = {*TrainingSettings.model_fields, *MeasuringSettings.model_fields}
        values = {"format": 1} | {key: value for key, value in first.params.items() if key in known}
        values |= {"crop_height": first.data.crop_height, "crop_width": first.data.crop_width}
        values["seeds"] = sorted({one.run.seed for one in results})
        values["recipes"] = sorted({one.run.recipe for one in results})
    own_data = next((one.data.name for one in results if one.data.origin == "files"), None)
    values = map_texts(_last_part, values | {key: getattr(rules, key) for key in RULES})
    return SharedSettings(yaml.safe_dump(values, allow_unicode=True, sort_keys=False), is_whole, own_data)


def pack_bundle(
    contents: Contents, settings: SharedSettings, hardware: HardwareTable, machines: Iterable[str]
) -> bytes:
    """Zip the evidence. Only the prices of `machines` go in: the others are nobody's business."""
    table = hardware.model_dump(mode="json", exclude_none=True)
    table["machines"] = {name: price for name, price in table.get("machines", {}).items() if name in set(machines)}
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as bundle:

        def add(name: str, text: str) -> None:  # with no date, so that equal evidence gives an equal report
            bundle.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)

        add("evidence.json", json.dumps({"format": BUNDLE_FORMAT}))
        add("settings.yaml", settings.text)
        add("hardware.yaml", yaml.safe_dump(table, allow_unicode=True, sort_keys=False))
        for name, record in contents.records.items():
            add(f"records/{name}", record.model_dump_json())
    return file.getvalue()


def unpack_bundle(report: Path) -> Bundle:
    """Take the evidence out of a report's HTML, or out of the zip that it offers."""
    content = read_bytes(report, MAX_BYTES)
    with _naming_damage(report):
        if not content.startswith(b"PK"):
            link = _LINK.search(content)
            if not link:
                raise InputError(f"{report} holds no records. Ask for its results_*.json, or for a newly rendered one.")
            content = base64.b64decode(link[1])
        bundle = zipfile.ZipFile(io.BytesIO(content))
        if sum(entry.file_size for entry in bundle.infolist()) > MAX_BYTES:
            raise InputError(f"The records in {report} unpack to more than segbench reads.")

    def read(name: str, limit_bytes: int = MAX_FILE_BYTES) -> bytes:
        entry = bundle.getinfo(name)
        # The other methods unpack without bound, whatever size the entry states.
        if entry.file_size > limit_bytes or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"The records in {report} unpack to more than segbench reads, or are packed another way.")
        with bundle.open(entry) as file:
            return file.read(limit_bytes)

    def records() -> Iterator[tuple[str, bytes]]:
        with _naming_damage(report):
            for name in bundle.namelist():
                if name.startswith("records/") and name.endswith(".json"):
                    yield name.removeprefix("records/"), read(name, MAX_TEXT_BYTES)

    with _naming_damage(report):
        check_format(report, json.loads(read("evidence.json")), BUNDLE_FORMAT)
        return Bundle(records(), read("settings.yaml").decode(), read("hardware.yaml").decode())


@contextlib.contextmanager
def _naming_damage(report: Path) -> Iterator[None]:
    """Turn any failure to unpack into a refusal that names the report."""
    try:
        yield
    except (ValueError, KeyError, RuntimeError, EOFError, OverflowError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{report} is damaged, or no segbench report: its records cannot be read ({error}).") from None


def _last_part(text: str) -> str:
    """Cut a path down to its last name."""
    return Path(text).name if text.startswith(("/", "~", "../")) else text
