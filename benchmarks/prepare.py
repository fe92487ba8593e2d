"""Preparing frames of 800x600, against decoding the same PNG files and nothing else, on the same cores."""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import psutil
from PIL import Image

from segbench_lib import data, params
from segbench_lib._host import core_count
from segbench_lib.data._layout import Layout


def decode(path: Path) -> None:
    with Image.open(path) as picture:
        picture.load()


def link_frames(layout: Layout, folder: Path, frames: int) -> list[Path]:
    """A dataset of `frames` pairs that cycles through the layout's, as links."""
    files = []
    for number in range(frames):
        pair = layout.pairs[number % len(layout.pairs)]
        for kind, name in (("images", pair.image), ("masks", pair.mask)):
            files.append(folder / kind / f"{number:06d}.png")
            files[-1].parent.mkdir(parents=True, exist_ok=True)
            files[-1].symlink_to(layout.source.folder / name)
    return files


def measure(files: list[Path], settings: params.Params) -> dict[str, float]:
    with multiprocessing.Pool(core_count()) as pool:
        start = time.perf_counter()
        pool.map(decode, files, chunksize=16)
        bare_s = time.perf_counter() - start
    process, done, private = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.1):
            use = process.memory_info()
            private.append(use.rss - getattr(use, "shared", 0))

    threading.Thread(target=watch, daemon=True).start()
    start, busy = time.perf_counter(), time.process_time()
    data.prepare(settings)
    first_s, busy_s = time.perf_counter() - start, time.process_time() - busy
    done.set()
    data.prepare(settings)
    return {
        "frames": len(files) // 2,
        "bare_decode_s": bare_s,
        "prepare_s": first_s,
        "over_bare_decode": first_s / bare_s,
        "cores_busy": busy_s / first_s,
        "private_mib": max(private) / 2**20,
        "second_call_s": time.perf_counter() - start - first_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="frames to cycle through (default: 50 generated ones)")
    parser.add_argument("--frames", type=int, nargs="+", default=[1454, 14540], help="14,540 frames take 26 GiB")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as workdir:
        size = {"data": arguments.data, "generated_frames": 50, "generated_height": 600, "generated_width": 800}
        origin = params.load("full", size, workdir)
        layout = data.find_pairs(data.locate(origin), origin)
        for frames in arguments.frames:
            folder = Path(workdir) / str(frames)
            files = link_frames(layout, folder / "frames", frames)
            found = measure(
                files, params.load("full", {"data": os.fspath(folder / "frames"), "split": "frame"}, folder)
            )
            print(json.dumps({key: round(value, 2) for key, value in found.items()}), flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
