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


def made_up_record(device="cuda", recipe="tuned", seed=1, rate=100.0, hardware=None):
    """A self-consistent record of the study's size that passes every check. `rate` is samples a second."""
    record = read(FORMATS / "results_cpu_reference_seed1.json")
    record["run"] |= {"name": f"{device}_{recipe}_seed{seed}", "device": device, "recipe": recipe, "seed": seed}
    hardware = hardware or {"cuda": "NVIDIA A100-SXM4-80GB"}.get(device, "GAUDI2")
    record["environment"] |= {"hardware": hardware, "kind": "accelerator"}
    record["recipe"]["precision"] = "bf16"
    record["params"] |= {"width": 64, "batch_size": 32}
    record["data"] |= {"crop_height": 384, "crop_width": 512}
    record["data"]["leakage"] = dict.fromkeys(record["data"]["leakage"], 0.0)
    record["model"] |= {"parameters": 31_044_756, "forward_flops": 289.5e9, "train_flops": 867.8e9}
    for at, epoch in enumerate(record["history"], 1):
        epoch |= {"samples": 3200, "train_s": 3200 / rate, "elapsed_s": at * 4000 / rate}
        epoch["val"]["mean_iou"] = 0.2 * at
    step_ms = 32e3 / rate
    record["timing"] |= {
        "batch_size": 32,
        "train_samples_per_s": rate,
        "test_samples_per_s": 2 * rate,
        "window_step_ms": step_ms,
    }
    record["timing"]["step_ms"] |= dict.fromkeys(("mean", "median", "min", "max"), step_ms)
    for entry in record["inference"]:
        batch = 1 if entry["batch_size"] == 1 else 32
        ms = 1e3 * batch / (3 * rate)
        entry |= {
            "batch_size": batch,
            "samples_per_s": 3 * rate,
            "p50_ms": ms,
            "latencies_ms": [ms * (1 + k / 1e4) for k in range(700)],
        }
    record["memory"] |= {"kind": "allocator", "capacity_bytes": 80 * 2**30, "peak_allocated_bytes": 17 * 2**30}
    classes = len(record["data"]["classes"])
    record["test"]["confusion"] = (1 + 99 * np.eye(classes, dtype=int)).tolist()
    return record


def write_records(workdir, records, name="quick"):
    folder = workdir / "executed" / name
    folder.mkdir(parents=True, exist_ok=True)
    for at, record in enumerate(records):
        (folder / f"results_{at}.json").write_text(json.dumps(record))
    return workdir
