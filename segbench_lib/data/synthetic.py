"""Generated street scenes in the study's 20 classes, for when no data is given.

Several classes share their paint (grey road, walls and poles; cars, signs and clothes of any colour), and
light, shadow and haze vary by frame, so a network needs shape, texture and position as well as colour.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from segbench_lib.data.classes import TAG_SETS
from segbench_lib.data.pictures import in_threads

VERSION = 1
_LABELS = {tag.name: label for label, tag in enumerate(TAG_SETS["study"])}
_COLOURS = np.array([tag.colour for tag in TAG_SETS["study"]], np.uint8)
# Strength of fine grain, coarse blotches, horizontal courses and vertical bars.
_TEXTURES = {
    "road": (7, 3, 0, 0), "sidewalk": (3, 0, 9, 9), "building": (2, 3, 13, 0), "wall": (4, 3, 20, 0),
    "fence": (2, 0, 0, 34), "vegetation": (22, 20, 0, 0), "terrain": (10, 8, 0, 0), "ground": (13, 12, 0, 0),
    "water": (1, 4, 14, 0), "sky": (0, 5, 0, 0), "rail track": (8, 0, 30, 0), "bridge": (3, 0, 0, 14),
}  # fmt: skip


def write_scenes(folder: Path, frames: int, height: int, width: int, seed: int) -> None:
    """Write images and colour masks as PNG files, which are then read like any dataset."""
    for name in ("images", "masks"):
        (folder / name).mkdir(parents=True)

    def write(frame: int) -> None:
        """Write one frame's two files."""
        image, labels = draw_scene(height, width, seed, frame)
        Image.fromarray(image).save(folder / "images" / f"{frame:06d}.png", compress_level=3)
        Image.fromarray(_COLOURS[labels]).save(folder / "masks" / f"{frame:06d}.png", compress_level=3)

    list(in_threads(write, range(frames)))


def draw_scene(height: int, width: int, seed: int, frame: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one frame's image and class ids, which depend on these arguments alone."""
    canvas = _Canvas(height, width, np.random.default_rng([seed, frame]))
    # Rare things come by turn rather than by chance, so that even a dozen frames show every class.
    _draw_land(canvas, water=frame % 7 == 3, rails=frame % 9 == 5)
    _draw_skyline(canvas, bridge=frame % 11 == 7)
    _draw_street_life(canvas)
    return canvas.render(), np.asarray(canvas.labels)


class _Canvas:
    """Paints an image and its labels together, in coordinates from 0 to 1."""

    def __init__(self, height: int, width: int, random: np.random.Generator):
        self.random = random
        self.size = (width, height)
        self.image = Image.new("RGB", self.size)
        self.labels = Image.new("L", self.size)
        self.horizon = random.uniform(0.4, 0.55)
        self.centre = random.uniform(0.35, 0.65)

    def paint(self, name: str, colour: Sequence[float], points: Sequence[float], shape: str = "rectangle") -> None:
        """Draw a shape of the class `name`, in about that colour. `points` are x and y by turns."""
        scaled = [value * self.size[place % 2] for place, value in enumerate(points)]
        tint = np.asarray(colour) * self.random.uniform(0.88, 1.12) + self.random.normal(0, 4, 3)
        getattr(ImageDraw.Draw(self.image), shape)(scaled, fill=tuple(tint.clip(0, 255).astype(int).tolist()))
        getattr(ImageDraw.Draw(self.labels), shape)(scaled, fill=_LABELS[name])

    def strip(
        self, name: str, colour: Sequence[float], left: float, right: float, far: float = 0, near: float = 1
    ) -> None:
        """Paint a band on the ground that runs to the vanishing point."""
        corners = [(left, far), (right, far), (right, near), (left, near)]
        self.paint(name, colour, [value for corner in corners for value in self.project(*corner)], "polygon")

    def project(self, side: float, nearness: float) -> tuple[float, float]:
        """Return the x and y of a point on the ground. Nearness runs from 0 at the horizon to 1."""
        return self.centre + side * nearness, self.horizon + (1 - self.horizon) * nearness

    def render(self) -> np.ndarray:
        """Return the painted image, with each class's texture and this frame's light."""
        random = self.random
        width, height = self.size
        rows = np.arange(height, dtype=np.float32)[:, None]
        columns = np.arange(width, dtype=np.float32)
        period = height / 150
        patterns = [
            random.standard_normal((height, width), np.float32),
            self._blotches(30),
            np.sin(rows * 1.3 / period),
            np.sin(columns * 1.6 / period),
        ]
        strengths = np.array([_TEXTURES.get(name, (2, 0, 0, 0)) for name in _LABELS], np.float32)
        labels = np.asarray(self.labels)
        texture = sum(strengths[:, kind][labels] * pattern for kind, pattern in enumerate(patterns))
        shade = np.where(labels == _LABELS["sky"], 1, 1 - 0.22 * (self._blotches(6) > 0.6)).astype(np.float32)
        light = (random.uniform(0.6, 1.15) * random.uniform(0.9, 1.1, 3)).astype(np.float32)
        haze = random.uniform(0, 0.2)
        pixels = (np.asarray(self.image) + np.asarray(texture)[..., None]) * shade[..., None] * light
        return (pixels * (1 - haze) + 190 * haze).clip(0, 255).astype(np.uint8)

    def _blotches(self, across: int) -> np.ndarray:
        """Return smooth noise with so many blotches across."""
        coarse = Image.fromarray(self.random.standard_normal((across, across), np.float32))
        return np.asarray(coarse.resize(self.size, Image.Resampling.BICUBIC))


def _draw_land(canvas: _Canvas, water: bool, rails: bool) -> None:
    """Paint the sky, the terrain and the road."""
    random = canvas.random
    canvas.paint("sky", (140, 180, 235) if random.random() < 0.7 else (195, 200, 215), (0, 0, 1, 1))
    canvas.paint("terrain", (105, 140, 70), (0, canvas.horizon, 1, 1))
    side = random.choice([-1, 1])
    if water:
        canvas.strip("water", (90, 130, 190), side * 1.1, side * 9)
    canvas.strip("ground", (135, 115, 90), -side * 0.9, -side * 3, 0.1, random.uniform(0.2, 0.5))
    half = random.uniform(0.4, 0.6)
    canvas.strip("sidewalk", (165, 160, 155), -half - 0.3, half + 0.3)
    canvas.strip("road", (85, 85, 90), -half, half)
    for start in np.arange(random.uniform(0.05, 0.2), 1, 0.25):
        canvas.strip("road line", (225, 220, 190), -0.02, 0.02, start, start + 0.14)
    if rails:
        canvas.strip("rail track", (120, 100, 90), -9, 9, 0.3, 0.42)


def _draw_skyline(canvas: _Canvas, bridge: bool) -> None:
    """Paint what stands on the horizon: buildings, walls and trees."""
    random = canvas.random
    base = canvas.horizon + 0.02
    for _ in range(random.integers(3, 7)):
        x = random.uniform(-0.1, 0.95)
        wide = random.uniform(0.1, 0.25)
        facade = [(170, 120, 100), (150, 145, 140), (190, 170, 130)][random.integers(3)]
        canvas.paint("building", facade, (x, base - random.uniform(0.15, 0.45), x + wide, base))
    if bridge:
        canvas.paint("bridge", (130, 125, 125), (0, base - 0.24, 1, base - 0.15))
    for name, colour in (("wall", (150, 140, 130)), ("fence", (130, 105, 80))):
        if random.random() < 0.6:
            x = random.choice([0.0, 0.72])
            canvas.paint(name, colour, (x, base - 0.05, x + 0.28, base + 0.04))
    for _ in range(random.integers(2, 6)):
        x = random.uniform(0, 1)
        radius = random.uniform(0.04, 0.1)
        canvas.paint("vegetation", (60, 105, 50), (x - radius, base - 3 * radius, x + radius, base), "ellipse")


def _draw_street_life(canvas: _Canvas) -> None:
    """Paint vehicles, people and signs, the farthest first."""
    random = canvas.random
    kinds = ["vehicle"] * random.integers(1, 4) + ["traffic sign", "traffic light", "pedestrian", "static", "dynamic"]
    kinds = [kind for kind in kinds if kind == "vehicle" or random.random() < 0.6]
    for nearness, kind in sorted((random.uniform(0.2, 0.8), kind) for kind in kinds):
        side = random.uniform(-0.35, 0.35) if kind == "vehicle" else random.choice([-1, 1]) * random.uniform(0.6, 0.8)
        x, y = canvas.project(side, nearness)
        unit = nearness / 10
        colour = random.uniform(20, 230, 3).tolist()
        if kind == "vehicle":
            canvas.paint(kind, colour, (x - 1.8 * unit, y - 2 * unit, x + 1.8 * unit, y - 0.4 * unit))
            canvas.paint(kind, (35, 45, 60), (x - 1.3 * unit, y - 3.1 * unit, x + 1.3 * unit, y - 2 * unit))
            for wheel in (x - 1.6 * unit, x + unit):
                canvas.paint(kind, (20, 20, 20), (wheel, y - 0.5 * unit, wheel + 0.6 * unit, y))
        elif kind == "pedestrian":
            canvas.paint(kind, colour, (x - 0.35 * unit, y - 3 * unit, x + 0.35 * unit, y))
            canvas.paint(
                kind, (200, 160, 130), (x - 0.3 * unit, y - 3.8 * unit, x + 0.3 * unit, y - 3 * unit), "ellipse"
            )
        elif kind in ("static", "dynamic"):
            shape = "rectangle" if kind == "static" else "ellipse"
            canvas.paint(kind, colour, (x - 0.6 * unit, y - 1.4 * unit, x + 0.6 * unit, y), shape)
        else:
            canvas.paint("pole", (120, 120, 125), (x - 0.15 * unit, y - 7 * unit, x + 0.15 * unit, y))
            head = (x - 0.6 * unit, y - 8.4 * unit, x + 0.6 * unit, y - 6.6 * unit)
            if kind == "traffic sign":
                canvas.paint(kind, colour, head, "ellipse")
            else:
                canvas.paint(kind, (45, 45, 30), head)
