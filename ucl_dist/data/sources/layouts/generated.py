"""Generated textures for the quick start. They are no benchmark.

A class is a pattern. Colours, scale and phase are random, so that an untrained encoder, which mostly
sees colour, does badly, and one that has learned to ignore colour does well.
"""

from collections.abc import Callable

import numpy as np

from ucl_dist.config.data import Data
from ucl_dist.data.sources.catalog import ByClass, Catalog, Layout, class_incremental, class_list
from ucl_dist.runtime.seeds import generator

SIDE = 32
PATTERNS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "rows": lambda x, y: np.sin(y),
    "dots": lambda x, y: np.sin(x) + np.sin(y) - 1,
    "columns": lambda x, y: np.sin(x),
    "checks": lambda x, y: np.sin(x) * np.sin(y),
    "waves": lambda x, y: np.sin(y + 2 * np.sin(x)),
    "diagonals": lambda x, y: np.sin((x + y) * 0.7),
    "ripples": lambda x, y: np.sin(x + 2 * np.sin(y)),
    "diamonds": lambda x, y: np.sin(x * 0.7) + np.sin(y * 0.7),
}


def textures(split: str, count: int, side: int = SIDE) -> ByClass:
    """`count` images of each class."""
    images = {}
    for name, pattern in PATTERNS.items():
        rng = generator(0, f"{split} {name}")
        frequency = rng.uniform(0.6, 1.1, (count, 1, 1))
        phase = rng.uniform(0, 2 * np.pi, (2, count, 1, 1))
        y, x = np.mgrid[:side, :side]
        ink = 1 / (1 + np.exp(-4 * pattern(x * frequency + phase[0], y * frequency + phase[1])))
        ground = rng.uniform(0.2, 0.8, (count, 1, 1, 3))
        contrast = rng.choice([-1, 1], (count, 1, 1, 1)) * rng.uniform(0.15, 0.35, (count, 1, 1, 3))
        pixels = ground + (ink[..., None] - 0.5) * contrast + rng.normal(0, 0.03, (count, side, side, 3))
        images[name] = np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)
    return images


def read_generated(data: Data) -> Catalog:
    return class_incremental(textures("train", 100), textures("test", 100), data, class_list(data))


DATASETS = {"generated": Layout(read_generated, reads=(), official=True)}
