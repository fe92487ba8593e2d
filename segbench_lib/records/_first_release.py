"""The digests that release 7283155 put in its keys, so that its work is recognised.

It hashed its own source together with the notebook and the user's model. So the digest for a user's files can only be
worked out from that source, which `first_release.json.gz` holds as text. Nothing in it is ever executed.
"""

import gzip
import json
import sys
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from segbench_lib.files import digest, project_folder
from segbench_lib.text import read_text

# The settings that its keys held. Any other enters a key only when it is not at its default.
KEYED_SETTINGS = frozenset({
    "model", "width", "epochs", "batch_size", "learning_rate", "optimizer", "momentum", "weight_decay", "warmup_epochs",
    "schedule", "workers", "compile", "autotune", "probe_steps", "latency_seconds", "trace",
    "parts", "batch_sizes", "max_batch_size", "compiled_batch_sizes", "resolutions", "models", "repeats",
    "point_seconds", "latency_limit_ms",
    "space", "objective", "recipe", "max_epochs", "evaluations_per_epoch", "trials", "grid_trials", "device_hours",
    "round_trials", "confirm_seeds", "judge_seeds", "rule", "seed", "low", "high", "log", "grid_points", "choices",
})  # fmt: skip


def cells(notebook: str) -> dict[str, str]:
    """The source of each step of its notebook, by the cell's id."""
    return _archive()["notebooks"][notebook]


@cache
def unedited_code(notebook: str) -> str:
    return code("unet", notebook, list(cells(notebook).values()))


def code(model: str, notebook: str, sources: list[str]) -> str:
    """Its digest of a notebook with these code cells, and of the model's files as they are now."""
    packages = ["devices", "models", "training"]
    if notebook == "04_tune.ipynb":
        packages.append("tuning")
    library = [text for name in packages for text in _archive()["packages"][name]]
    own = [read_text(file) for file in model_files(model)]
    return digest(library + own, [source.strip() for source in sources if source.strip()])


def model_files(model: str) -> list[Path]:
    """The files of a user's model that it looked at: the top module, or all of the top package."""
    if ":" not in model:
        return []
    top = model.partition(":")[0].partition(".")[0]
    spec = PathFinder.find_spec(top, [str(project_folder())]) or PathFinder.find_spec(top, sys.path)
    if spec is None:
        return []
    folders = [Path(folder) for folder in spec.submodule_search_locations or []]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))] or [Path(str(spec.origin))]
    return [file for file in files if file.suffix == ".py" and "site-packages" not in file.parts]


@cache
def _archive() -> dict[str, Any]:
    return json.loads(gzip.decompress(Path(__file__).with_name("first_release.json.gz").read_bytes()))
