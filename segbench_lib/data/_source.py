"""Where the frames come from: a folder, a zip, Kaggle, or the scene generator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from segbench_lib.data import _kaggle, _scenes
from segbench_lib.data._folders import built_once, data_folder, unpack
from segbench_lib.errors import InputError, suggest
from segbench_lib.files import digest
from segbench_lib.params import Params


@dataclass(frozen=True)
class Source:
    folder: Path
    name: str
    origin: Literal["generated", "files", "kaggle"]


def locate(params: Params) -> Source:
    """The folder that holds `params.data`, which is generated, downloaded or unpacked first if need be."""
    check_exists(params)
    if params.data is None:
        size = (params.generated_frames, params.generated_height, params.generated_width, params.data_seed)
        folder = data_folder(params.workdir) / f"generated-{digest(_scenes.VERSION, size)}"
        built_once(folder, lambda partial: _scenes.write_scenes(partial, *size))
        return Source(folder, "generated street scenes", "generated")
    if params.data.startswith("kaggle:"):
        reference = params.data.removeprefix("kaggle:")
        return Source(_kaggle.fetch(reference, data_folder(params.workdir) / "kaggle"), reference, "kaggle")
    path = Path(params.data)
    if path.is_dir():
        return Source(path, path.name, "files")
    if path.name.lower() == "dataset_splits.json":
        return Source(path.parent, path.parent.name, "files")
    if path.suffix.lower() != ".zip":
        raise InputError(f"{path} is neither a folder nor a zip. Unpack it, and give the folder.")
    status = path.stat()
    folder = data_folder(params.workdir) / f"unpacked-{digest(str(path), status.st_size, status.st_mtime_ns)}"
    return Source(built_once(folder, lambda partial: unpack(path, partial)), path.stem, "files")


def check_exists(params: Params) -> None:
    if params.data is None or params.data.startswith("kaggle:") or (path := Path(params.data)).exists():
        return
    beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    hint = suggest(path.name, beside)
    raise InputError(
        f"There is no {path}. {hint if hint.startswith('Did') else 'Give a folder, a zip or kaggle:owner/slug.'}"
    )
