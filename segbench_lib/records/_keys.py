"""What makes two runs the same experiment: equal settings, data and code."""

import json
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from segbench_lib._files import PACKAGE, digest, project_folder, read_text, shipped
from segbench_lib.params._schema import MeasuringSettings, Params, TrainingSettings

# A change to the report or the pipeline cannot alter a measurement, so it does not cost a rerun.
_MEASURING_PACKAGES = ("devices", "models", "training")


def run_key(params: Params, data_fingerprint: str, notebook: str = "02_train.ipynb") -> str:
    settings = params.pick(TrainingSettings, MeasuringSettings)
    return digest(settings, data_fingerprint, code_digest(params.model, notebook))


def code_digest(model: str, notebook: str = "02_train.ipynb", *more_packages: str) -> str:
    files = sorted(file for name in (*_MEASURING_PACKAGES, *more_packages) for file in (PACKAGE / name).glob("*.py"))
    cells = json.loads(read_text(shipped("notebooks", notebook)))["cells"]
    # Trying values in the parameters cell, or saving outputs, is no change: the pipeline sets every parameter.
    steps = [
        "".join(cell["source"]).strip()
        for cell in cells
        if cell["cell_type"] == "code" and "parameters" not in cell["metadata"].get("tags", [])
    ]
    return digest([read_text(file) for file in files + own_model_files(model)], [step for step in steps if step])


def own_model_files(model: str) -> list[Path]:
    """The source behind `package.module:function`, found without importing it."""
    if ":" not in model:
        return []
    top = model.partition(":")[0].partition(".")[0]
    spec = PathFinder.find_spec(top, [str(project_folder())]) or PathFinder.find_spec(top, sys.path)
    if spec is None or spec.origin is None and not spec.submodule_search_locations:
        return []
    folders = [Path(folder) for folder in spec.submodule_search_locations or []]
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))] or [Path(str(spec.origin))]
    # Installed libraries differ between each vendor's environment; their versions are provenance, not code.
    return [file for file in files if file.suffix == ".py" and "site-packages" not in file.parts]


def sweep_key(params: Params) -> str:
    settings = params.pick(TrainingSettings, MeasuringSettings)
    used = {key: settings[key] for key in ("model", "width", "batch_size", "optimizer", "workers", "compile")}
    code = [code_digest(model, "03_sweep.ipynb") for model in (params.model, *params.sweep.models)]
    return digest(used, params.crop_height, params.crop_width, params.sweep.model_dump(), code)


def tuning_key(params: Params, data_fingerprint: str) -> str:
    """More workers or another strategy may join a study. Any other change starts a new one."""
    search = params.tune.model_dump(exclude={"workers", "strategies"})
    settings = params.pick(TrainingSettings) | {"compile": params.compile, "target": params.target_miou}
    return digest(search, settings, data_fingerprint, code_digest(params.model, "04_tune.ipynb", "tuning"))
