"""Small generated datasets."""

import numpy as np
from PIL import Image


def picture(seed, height=12, width=12):
    """Smooth, so that crops and JPEG behave as on a photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def write_image(path, seed, height=12, width=12):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(picture(seed, height, width)).save(path, "PNG")
    return path


def write_classes(root, classes="abcdef", splits=(("train", 7), ("test", 3)), side=12):
    for s, (split, count) in enumerate(splits):
        for c, name in enumerate(classes):
            for i in range(count):
                write_image(root / split / name / f"{i}.png", [s, c, i], side, side + i % 3)
    return root
