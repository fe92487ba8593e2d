"""From a profile's YAML and `--set` pairs to checked settings."""

import importlib.util
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic import BaseModel, ValidationError

from segbench_lib.errors import InputError, suggest
from segbench_lib.files import check_format, project_folder, read_json, shipped, shipped_folder, users_path
from segbench_lib.params import sections, tune
from segbench_lib.params.schema import PROFILE_FORMAT, Params
from segbench_lib.text import read_text, read_users_text

ENVIRONMENTS_FORMAT = 1
IMPORTED_TABLE = "imported/hardware.yaml"  # in a results folder that began with a report
MAX_FILE_BYTES = 2**20
_SECTIONS: dict[str, type[BaseModel]] = {
    "screen": sections.ScreenSettings,
    "cameras": sections.CameraSettings,
    "sweep": sections.SweepSettings,
    "tune": tune.Tune,
    "space": tune.Dimension,
    "environments": sections.PythonEnvironment,
    "cluster": sections.Cluster,
    "devices": sections.SlurmJob,
}
_NO_COMMAS = "Write numbers with no comma, as in 1677 or 0.5"
_TEXT_KEYS = ("data", "images", "masks", "classes", "hardware_table", "environments_file", "name", "machine")


def load(
    profile: str | Path = "quick", overrides: Mapping[str, Any] | None = None, workdir: str | Path | None = None
) -> Params:
    """Settings from a profile's name or file, with `overrides` on top (dotted keys reach into sections)."""
    path = profile_path(profile)
    values = _read_profile(path, seen=())
    values.setdefault("name", path.stem)
    if str(values.get("hardware_table")).endswith(IMPORTED_TABLE) and (path.parent / IMPORTED_TABLE).exists():
        values["hardware_table"] = str(path.parent / IMPORTED_TABLE)  # the folder may have been moved
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        # A dotted key changes one dimension of the search space; a whole `space` replaces it.
        values = _merge(values, value, replace_space=not key.startswith("tune.space."))
    values["workdir"] = _absolute("workdir", workdir or values.get("workdir") or ".")
    for key in ("data", "hardware_table", "environments_file"):
        if isinstance(values.get(key), str | Path) and not str(values[key]).startswith("kaggle:"):
            values[key] = str(_absolute(key, values[key]))
    for key, value in values.items():
        if re.search(
            r"[\ud800-\udfff]|(?<!\\)\\u0000", json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        ):
            raise InputError(f"{key} cannot be {value!r:.60}, which holds a forbidden character.")
    try:
        return restore_environments(Params.model_validate(values))
    except ValidationError as error:
        raise InputError(explain(error, f"Settings of profile '{path.stem}'")) from None


def restore_environments(params: Params) -> Params:
    """With those of `environments_file` beneath its own. Whoever only reads shared results lacks that file."""
    if not params.environments_file or not os.access(params.environments_file, os.R_OK):
        return params
    kept = read_json(path := Path(params.environments_file))
    check_format(path, kept, ENVIRONMENTS_FORMAT)
    merged = _merge(kept, params.model_dump(include={"environments"}, exclude_unset=True))
    return params.changed(environments=merged.get("environments"), environments_file=None)


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts from the command line."""
    values = {}
    for pair in pairs:
        key, sign, text = (part.strip() for part in pair.partition("="))
        if not sign or not key:
            raise InputError(f"--set takes KEY=VALUE, as in --set epochs=3, but got '{pair}'.")
        is_structure = text.startswith(("[", "{")) and key not in _TEXT_KEYS
        keys = tuple(key.split("."))
        values[key] = parse_yaml(text, f"--set {key}", keys) if is_structure else _scalar(text, keys)
    return values


def profile_path(profile: str | Path) -> Path:
    given = _absolute("profile", profile)
    if given.is_file():
        return given
    if re.fullmatch(r"[^/.]+", str(profile)):
        if (path := shipped("params", f"{profile}.yaml")).is_file():
            return path
        folders = (project_folder() / "params", shipped_folder("params"))
        names = {file.stem for folder in folders for file in folder.glob("*.yaml")} - {"hardware"}
        raise InputError(f"There is no profile '{profile}'. {suggest(str(profile), sorted(names))}")
    raise InputError(f"There is no parameter file {given}.")


def read_yaml(path: Path) -> dict[str, Any]:
    # A vendor's environment may lack the decoder. It is handed the settings that segbench saved, in UTF-8.
    has_decoder = importlib.util.find_spec("bs4") is not None
    text = read_users_text(path, MAX_FILE_BYTES)[0] if has_decoder else read_text(path, MAX_FILE_BYTES)
    values = parse_yaml(text, str(path))
    if not isinstance(values, dict):
        subject = f"{path} is empty; it" if values is None else path
        raise InputError(f"{subject} must hold lines of the form 'key: value'.")
    return values


def parse_yaml(text: str, source: str, keys: tuple[str, ...] = ()) -> Any:
    """YAML whose scalars stay text for pydantic to convert, so 1e-4 is a number and 010 is ten."""
    text = text.replace("\xa0", " ")  # web pages put these, and editors tabs, where YAML wants spaces
    tab = re.search(r"^ *\t\s*?[^\s#]", text, re.MULTILINE)
    if tab is None:
        return _parse(text.replace("\t", " "), source, keys)
    # Tabs may indent as long as their width makes no difference.
    readings = []
    for width in (1, 8):
        indented = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(width), text)  # noqa: B023
        try:
            readings.append(_parse(indented.replace("\t", " "), source, keys))
        except InputError as error:
            readings.append(error)
    if readings[0] == readings[1]:
        return readings[0]
    line = text.count("\n", 0, tab.end()) + 1
    also = f"\n{readings[0]}" if all(isinstance(reading, InputError) for reading in readings) else ""
    raise InputError(f"{source}, line {line} is indented with a tab, which YAML forbids. Indent with spaces.{also}")


def _parse(text: str, source: str, outer_keys: tuple[str, ...]) -> Any:
    budget = 100_000  # aliases can unfold a small file without bound

    def refuse(node: yaml.Node, problem: str) -> NoReturn:
        raise InputError(f"{source}, line {node.start_mark.line + 1}: {problem}.")

    def convert(node: yaml.Node, keys: tuple[str, ...]) -> Any:
        nonlocal budget
        if (budget := budget - 1) < 0:
            raise InputError(f"{source} holds more than 100,000 values.")
        if isinstance(node, yaml.ScalarNode):
            if re.search("[\0\ud800-\udfff]", node.value):
                refuse(node, f"{'.'.join(keys)} cannot be {node.value!r:.60}, which holds a forbidden character")
            return node.value if node.style else _scalar(node.value, keys)
        if isinstance(node, yaml.SequenceNode):
            return [convert(item, keys) for item in node.value]
        values: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                refuse(key, "a key must be a name, not a list or a section")
            if getattr(node, "flow_style", False) and values and key.value[:1].isdigit() and value.value == "":
                refuse(key, f"the comma before '{key.value}' ends the value. {_NO_COMMAS}")
            if key.value in values:
                refuse(key, f"'{key.value}' is given twice")
            values[key.value] = convert(value, (*keys, key.value))
        return {**values.pop("<<", {}), **values}

    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
        return None if root is None else convert(root, outer_keys)
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise InputError(f"{source}{where} is not valid YAML: {getattr(error, 'problem', error)}.") from None


def explain(error: ValidationError, subject: str) -> str:
    """Pydantic's findings, one line each, with a suggestion where one exists."""
    lines = []
    for problem in error.errors()[:8]:
        keys = [str(part) for part in problem["loc"] if not isinstance(part, int) and "[" not in part]
        key, value = ".".join(keys), problem["input"]
        if problem["type"] == "extra_forbidden":
            section = next((_SECTIONS[part] for part in reversed(keys[:-1]) if part in _SECTIONS), Params)
            known = section.model_fields if error.title == "Params" else ()
            hint = suggest(keys[-1], known) if known else ""
            lines.append(f"unknown key '{key}'. {hint if len(hint) < 200 else 'See docs/parameters.md.'}")
        elif problem["type"] == "literal_error":
            choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
            lines.append(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")
        elif key:
            shown = "be left out" if problem["type"] == "missing" else f"be {value!r:.60}"
            reason = problem["msg"].removeprefix("Value error, ").replace("Input", "it")
            if problem["type"] in ("int_parsing", "float_parsing") and "," in value:
                reason = f"it holds a comma. {_NO_COMMAS}"
            lines.append(f"{key} cannot {shown}: {reason}{'.' * reason[-1:].isalnum()}")
        else:
            lines.append(problem["msg"].removeprefix("Value error, ") + ".")
    return f"{subject}: " + "\n  ".join(dict.fromkeys(lines))


def _read_profile(path: Path, seen: tuple[Path, ...]) -> dict[str, Any]:
    if path in seen:
        raise InputError(f"{path} extends itself.")
    values = read_yaml(path)
    if re.fullmatch(r"[0-9]{1,9}", str(values.get("format"))) and int(values["format"]) > PROFILE_FORMAT:
        raise InputError(f"{path} has format {values['format']}, newer than this segbench reads. Upgrade segbench.")
    if (base := values.pop("extends", None)) is None:
        return values
    beside = _absolute("extends", path.parent / str(base))
    inherited = _read_profile(beside if beside.is_file() else profile_path(str(base)), (*seen, path))
    inherited.pop("name", None)
    return _merge(inherited, values)


def _merge(base: dict[str, Any], over: dict[str, Any], replace_space: bool = True) -> dict[str, Any]:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        whole = not both or (key == "space" and replace_space)
        merged[key] = value if whole else _merge(base[key], value, replace_space)
    return merged


def _scalar(text: str, keys: tuple[str, ...]) -> str | None:
    is_variable = "variables" in keys[:-1]  # a program may well want the word none, or the empty text
    return None if text.lower() in ("", "~", "null", "none") and not is_variable else text


def _absolute(key: str, path: str | Path) -> Path:
    try:
        return users_path(path)
    except InputError as error:
        raise InputError(f"{key}: {error}") from None
