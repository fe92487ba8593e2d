"""Datasets, records and commands that the tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from segbench_lib import data, params

ROOT = Path(__file__).resolve().parent.parent
STAND_INS = ROOT / "tests" / "stand_ins"
FORMATS = ROOT / "tests" / "formats" / "v1"
COMMAND = [sys.executable, "-m", "segbench_lib"]


def segbench(*arguments, expect=0, cwd=ROOT, **variables):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | variables,
        timeout=500,
    )
    assert done.returncode == expect, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def sets(**values):
    return [f"--set={key}={value}" for key, value in values.items()]


def read(path):
    return json.loads(Path(path).read_text())


def holds(new, old):
    """Whether all that `old` has is in `new`, which may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def photo(number, size=(40, 56)):
    """Noise whose first pixel holds its number."""
    pixels = np.random.default_rng(number).integers(0, 256, (*size, 3), np.uint8)
    pixels[0, 0] = number
    return pixels


def stripes(number, values=(0, 1, 2), size=(40, 56), dtype=np.uint8):
    """Bands of `values`, the first of them `number` + 1 rows high, so that a mask tells whose it is."""
    rows = np.resize(np.repeat(np.arange(1, len(values)), 3), size[0])
    rows[: number + 1] = 0
    return np.repeat(np.array(values, dtype)[rows][:, None], size[1], axis=1)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **{"format": "PNG", **options})


def write_pairs(root, image="images/{n}.png", mask="masks/{n}.png", numbers=range(6), make_mask=stripes):
    for number in numbers:
        save(root / image.format(n=number), photo(number))
        save(root / mask.format(n=number), make_mask(number))
    return root


def settings_for(root, **overrides):
    return params.load("smoke", {"data": str(root), **overrides}, root.parent / "work")


def inspect(root, **overrides):
    return data.inspect(settings_for(root, **overrides))


def pixel_counts(found):
    return {info["value"]: info["pixels"] for info in found["classes"] if info["pixels"]}
