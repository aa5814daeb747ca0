"""An image file as the RGB picture that a viewer shows."""

import inspect
import io

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 250_000_000  # above a 200-megapixel phone camera
MAX_FILE_BYTES = 2**31
# Content decides the format, not the name. The list leaves out formats that start other programs (EPS).
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS


def decode(content: bytes, max_side: int) -> np.ndarray:
    """uint8 [height, width, 3]."""
    with Image.open(io.BytesIO(content), formats=FORMATS) as file:
        if file.width * file.height > MAX_PIXELS:
            raise ValueError(f"{file.width} x {file.height} is above the limit of {MAX_PIXELS:,} pixels")
        return np.asarray(as_seen(file, max_side))


# An export's load.py has the source of the next three, so they use only Pillow and NumPy.
def as_seen(image: Image.Image, max_side: int) -> Image.Image:
    """RGB, upright, composited on white, with no side above `max_side`."""
    # JPEG can skip detail while decoding. Twice the final size leaves enough for antialiasing.
    image.draft(None, _within(image.size, 2 * max_side))
    ImageOps.exif_transpose(image, in_place=True)
    image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB").resize(_within(image.size, max_side), Image.Resampling.BICUBIC)


def _within(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = min(1, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep grayscale, which Pillow's own conversion would clip."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise ValueError(f"its values lie outside 0 to {white}, so white is unknown; save it with 8 or 16 bits")
    gray = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def source() -> str:
    return "\n\n".join(inspect.getsource(function) for function in (as_seen, _within, _eight_bits))
