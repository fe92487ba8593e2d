"""Folders under data/ that are either whole or absent."""

import shutil
from collections.abc import Callable
from pathlib import Path

from segbench_lib._errors import InputError
from segbench_lib._files import locked

_WAIT_S = 24 * 3600  # for another command that is building the same folder


def data_folder(workdir: Path) -> Path:
    folder = workdir / "data"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {folder}: {error.strerror}. Give another --workdir.") from None
    return folder


def built_once(folder: Path, build: Callable[[Path], object]) -> Path:
    """`folder`, filled by `build` under another name first, so that a half-built one is never used."""
    if folder.is_dir():
        return folder
    partial = folder.with_name(f".{folder.name}.partial")
    with locked(folder.with_name(f".{folder.name}.lock"), _WAIT_S, f"Another command is still building {folder}."):
        if not folder.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                (partial / ".segbench").touch()  # so that a search for pictures passes it by
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder


def require_space(folder: Path, needed_bytes: int, what: str) -> None:
    if (free := shutil.disk_usage(folder).free) < needed_bytes:
        raise InputError(
            f"{what} needs {needed_bytes / 2**30:.1f} GiB, but {folder.parent} has {free / 2**30:.1f} GiB free. "
            "Free some space, or give another --workdir."
        )
