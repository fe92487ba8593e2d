"""Preparing frames of 800x600, against decoding the same files and nothing else, on the same cores."""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from segbench_lib import data, params
from segbench_lib.data.spec import Layout
from segbench_lib.host import core_count

LABELS = ("masks", "jpeg", "coco", "labelme", "yolo")


def decode(path: Path) -> float:
    """The CPU seconds that it takes."""
    start = time.process_time()
    if path.suffix == ".json":
        json.loads(path.read_bytes())
    elif path.suffix == ".txt":
        [float(number) for number in path.read_text().split()]
    else:
        with Image.open(path) as picture:
            picture.load()
    return time.process_time() - start


def outlines(number: int, width: int, height: int) -> list[np.ndarray]:
    """Eight polygons of 24 corners, about what a COCO image has."""
    random = np.random.default_rng(number)
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    shares = [random.uniform(0.2, 0.8, 2) + circle * random.uniform(0.1, 0.2, (24, 1)) for _ in range(8)]
    return [(polygon * (width, height)).round(2) for polygon in shares]


def link_frames(layout: Layout, folder: Path, frames: int, labels: str) -> list[Path]:
    """A dataset of `frames` pairs that cycles through the layout's images, as links."""
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True)
    coco: dict[str, list[object]] = {"images": [], "annotations": []}
    for number in range(frames):
        pair = layout.pairs[number % len(layout.pairs)]
        image, stem = folder / "images" / f"{number:06d}.png", folder / "masks" / f"{number:06d}"
        image.symlink_to(layout.root / pair.image)
        with Image.open(image) as picture:
            width, height = picture.size
        polygons = list(enumerate(outlines(number, width, height))) if labels not in ("masks", "jpeg") else []
        if labels == "masks":
            stem.with_suffix(".png").symlink_to(layout.root / pair.mask)
        elif labels == "jpeg":
            red = np.asarray(Image.open(layout.root / pair.mask).convert("RGB"))[..., 0]
            Image.fromarray(red == red[-1, 0]).convert("RGB").save(stem.with_suffix(".jpg"))
        elif labels == "labelme":
            shapes = [{"label": f"kind {kind}", "points": points.tolist()} for kind, points in polygons]
            stem.with_suffix(".json").write_text(json.dumps({"shapes": shapes}))
        elif labels == "yolo":
            rows = [[kind, *(points / (width, height)).round(6).ravel()] for kind, points in polygons]
            stem.with_suffix(".txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))
        else:
            coco["images"].append({"id": number, "file_name": image.name, "width": width, "height": height})
            coco["annotations"] += [
                {"image_id": number, "category_id": kind, "segmentation": [points.ravel().tolist()]}
                for kind, points in polygons
            ]
    if labels == "coco":
        coco["categories"] = [{"id": kind, "name": f"kind {kind}"} for kind in range(8)]
        (folder / "masks" / "all.json").write_text(json.dumps(coco))
    return sorted(folder.glob("*/*"))


def measure(files: list[Path], settings: params.Params) -> dict[str, float]:
    with multiprocessing.Pool(core_count()) as pool:
        start = time.perf_counter()
        bare_busy_s = sum(pool.map(decode, files, chunksize=16))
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
        "bare_decode_s": bare_s,
        "prepare_s": first_s,
        "over_bare_decode": first_s / bare_s,
        "cpu_over_bare_decode": busy_s / bare_busy_s,
        "cores_busy": busy_s / first_s,
        "private_mib": max(private) / 2**20,
        "second_call_s": time.perf_counter() - start - first_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="frames to cycle through (default: 50 generated ones)")
    parser.add_argument("--frames", type=int, nargs="+", default=[1454, 14540], help="14,540 frames take 26 GiB")
    parser.add_argument("--labels", choices=LABELS, default="masks", help="the data's own masks, or generated labels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as workdir:
        size = {"data": arguments.data, "generated_frames": 50, "generated_height": 600, "generated_width": 800}
        origin = params.load("full", size, workdir)
        layout = data.find_pairs(data.locate(origin), origin)
        for frames in arguments.frames:
            folder = Path(workdir) / str(frames)
            with multiprocessing.Pool(1) as pool:  # so that its memory is not counted
                files = pool.apply(link_frames, (layout, folder / "frames", frames, arguments.labels))
            settings = params.load("full", {"data": os.fspath(folder / "frames"), "split": "frame"}, folder)
            found = {"frames": frames} | measure(files, settings)
            print(json.dumps({key: round(value, 2) for key, value in found.items()}), flush=True)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
