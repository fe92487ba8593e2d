"""The commands that come before a first run: `segbench inspect` and `init`."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from segbench_lib import data
from segbench_lib.files import shipped_folder
from segbench_lib.params import Params


def inspect(params: Params, as_json: bool) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # Kaggle's client prints
        found = data.inspect(params)
    if as_json:
        print(json.dumps(found, indent=1))
        return 0
    total = found["ignored_pixels"] + sum(info["pixels"] for info in found["classes"])
    rows = [*found["classes"], {"name": "(ignored)", "value": "", "pixels": found["ignored_pixels"]}]
    width = max(len(row["name"]) for row in rows)
    print(*found["notes"], f"\n{'Class':<{width}}  {'Value':>11}  {'Pixels':>14}    Share", sep="\n")
    for row in rows:
        print(f"{row['name']:<{width}}  {row['value']:>11}  {row['pixels']:>14,}  {row['pixels'] / total:7.2%}")
    return 0


def init(folder: Path) -> int:
    for kind, pattern in (("notebooks", "*.ipynb"), ("params", "*.yaml")):
        (folder / kind).mkdir(parents=True, exist_ok=True)
        for source in sorted(shipped_folder(kind).glob(pattern)):
            if (target := folder / kind / source.name).exists():
                print(f"Kept your {target}")
            else:
                shutil.copyfile(source, target)
    print(f"Notebooks and parameter files are in {folder}. Commands that you run there use them.")
    return 0
