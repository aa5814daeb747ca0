"""An image file as an RGB picture. An export's load.py holds this source, so it imports nothing of ours."""

import io
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

MAX_PIXELS = 250_000_000  # above a 200-megapixel phone camera
MAX_BYTES = 2**31  # of a file, and of its values
DEEPEST = 65535
LONGEST_PANORAMA = 8  # times `max_side`, which is what a picture of 16:1 needs
Image.init()
# Content decides the format, not the name. The list leaves out formats that start other programs (EPS).
FORMATS = tuple(filter(Image.OPEN.get, ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "PPM", "AVIF", "JPEG2000")))
TIFF_MARKS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# What makes a picture upright, for each orientation of EXIF and TIFF from 2 on.
TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")

Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of history in one


class Reading(NamedTuple):
    """How a dataset's files become pixels."""

    max_side: int
    range: tuple[float, float] | None = None  # black and white, in images of more than 8 bits
    bands: tuple[int, ...] | None = None  # gray; or red, green and blue; or those and alpha
    white: int | None = DEEPEST  # of whole numbers of more than 8 bits, where there is no range. None if unknown
    keep_panoramas: bool = False

    def longest_side(self, size: tuple[int, ...]) -> int:
        """Return the limit for a picture of this size. A panorama keeps a shorter side of half `max_side`."""
        needed = self.max_side * max(size) // (2 * min(size)) if self.keep_panoramas else 0
        return min(max(needed, self.max_side), LONGEST_PANORAMA * self.max_side)


class Levels(NamedTuple):
    """What an image shows of its dataset's white. Both are 0 if it does not depend on that."""

    peak: int = 0
    bright: int = 0  # the 99th percentile, without the value that marks missing data


class Raster(NamedTuple):
    """The values in a file."""

    values: np.ndarray  # [height, width, bands]
    bands: tuple[int, ...] | None  # which of them make the picture, if the file tells: gray or RGB, and any alpha
    premultiplied: bool = False
    inverted: bool = False


def decode(source: bytes | Image.Image, reading: Reading) -> np.ndarray:
    """Return uint8 [height, width, 3]: upright, composited on white, and shrunk as `reading` says."""
    pixels, levels = decode_with_levels(source, reading)
    if reading.white is None and 0 < levels.peak <= DEEPEST // 4:
        raise ValueError(f"its 16-bit values end at {levels.peak}, and training had none such. Set data.range=[B,W]")
    if levels.peak > (reading.white or DEEPEST):
        raise ValueError(f"it has the value {levels.peak}, and white was {reading.white} in training: see data.range")
    return pixels


def decode_with_levels(source: bytes | Image.Image, reading: Reading) -> tuple[np.ndarray, Levels]:
    if getattr(source, "tile", None) and getattr(source, "filename", None) and cast(Any, source).tell() == 0:
        source = Path(cast(Any, source).filename).read_bytes()  # Pillow has only opened it, and may lose bits or bands
    found = _tiff(source, reading) if isinstance(source, bytes) and source.startswith(TIFF_MARKS) else None
    image, orientation, side = found or _pillow(source, reading)
    levels = Levels()
    if isinstance(image, Raster):
        image, levels = _eight_bits(image, reading)
    if orientation in range(2, 9):
        image = image.transpose(Image.Transpose[TURNS[orientation - 2]])
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    # Pillow would copy an image that needs neither of these.
    if image.mode != "RGB":
        image = image.convert("RGB")
    if max(image.size) > side:
        image = image.resize(_within(image.size, side), Image.Resampling.BICUBIC)
    return np.asarray(image), levels


def _within(size: tuple[int, int], side: int) -> tuple[int, int]:
    scale = min(1, side / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def _check_size(height: int, width: int, value_bytes: int = 0) -> None:
    if height * width > MAX_PIXELS or value_bytes > MAX_BYTES:
        raise ValueError(f"{width} x {height} is above the limit of {MAX_PIXELS:,} pixels, or of 2 GiB of values")


def _pillow(source: bytes | Image.Image, reading: Reading) -> tuple[Image.Image | Raster, int, int]:
    """Return the picture, its orientation and the limit of its longer side."""
    image = Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source
    _check_size(image.height, image.width)
    side = reading.longest_side(image.size)
    # JPEG can skip detail while decoding. Twice the final size leaves enough for antialiasing.
    image.draft(None, _within(image.size, 2 * side))
    image.load()
    orientation = 1
    with suppress(Exception):  # no fault in the metadata is one of the pixels
        orientation = int(np.ravel(image.getexif().get(ExifTags.Base.Orientation, 1))[0])
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        if "transparency" in image.info:
            values = np.dstack([values, np.where(values == image.info["transparency"], 0, DEEPEST)]).astype(np.uint16)
    elif isinstance(source, bytes) and image.format == "PNG" and source[24] == 16:
        import imagecodecs  # Pillow keeps only the high byte of such colours

        values = imagecodecs.png_decode(source)
    elif reading.bands:
        values = np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))
    else:
        return image, orientation, side
    values = np.atleast_3d(values)
    return Raster(values, tuple(range(values.shape[2]))), orientation, side


def _tiff(content: bytes, reading: Reading) -> tuple[Raster, int, int] | None:
    """Return None for palettes, CMYK, YCbCr and fewer than 8 bits, which Pillow converts."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page: Any = file.pages.first
        if page.photometric not in (0, 1, 2) or page.bitspersample not in range(8, 65):
            return None
        # Bands may be written as pages. Any other pages are frames, of which the first stands for the file.
        series = file.series[0]
        are_bands = len(series.shape) == 3 and page.samplesperpixel == 1 and series.axes[0] in "CQ"
        stored = series if are_bands else page
        band = int(np.argmin(stored.shape)) if are_bands and series.axes[0] == "Q" else 0
        band = band if are_bands else stored.axes.find("S")
        _check_size(page.imagelength, page.imagewidth, stored.nbytes)
        values = stored.asarray(maxworkers=1)
        orientation = page.tags.valueof("Orientation", 1)
        extras = [int(extra) for extra in page.extrasamples]
        is_rgb = page.photometric == 2
        inverted = page.photometric == 0
    values = values[..., None] if band < 0 else np.moveaxis(values, band, -1)
    if values.ndim != 3:
        raise ValueError(f"it is a volume of {values.shape}, and no picture")
    raster = Raster(values, _tiff_bands(values, is_rgb, extras), extras == [1], inverted)
    return raster, orientation, reading.longest_side(values.shape[:2])


def _tiff_bands(values: np.ndarray, is_rgb: bool, extras: list[int]) -> tuple[int, ...] | None:
    """Writers call a fourth band alpha unless they are told otherwise, so it must look like alpha too."""
    count = values.shape[2]
    if count in (2, 4) and extras in ([1], [2]):
        alpha = values[..., -1]
        is_mask = np.isin(alpha, (0, _opaque(alpha))).mean() > 0.5 or extras == [1]
        return tuple(range(count)) if is_mask else None
    return (0, 1, 2) if is_rgb or count == 3 else (0,) if count == 1 else None


def _opaque(alpha: np.ndarray) -> float:
    return 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max


def _eight_bits(raster: Raster, reading: Reading) -> tuple[Image.Image, Levels]:
    count = raster.values.shape[2]
    bands = reading.bands or raster.bands
    if bands is None:
        raise ValueError(
            f"it has {count} bands, and does not tell which make the picture or whether one is alpha. "
            "Set data.bands=[0,1,2] for red, green and blue, or [0,1,2,3] if the fourth is alpha"
        )
    if max(bands) >= count:
        raise ValueError(f"data.bands names band {max(bands)}, and it has {count}")
    has_alpha = len(bands) in (2, 4)
    values = raster.values[..., list(bands[: len(bands) - has_alpha])]
    black, white, levels = _range_of(values, reading)
    colours = np.nan_to_num((values - np.float32(black)) * np.float32(255 / (white - black))).clip(0, 255)
    colours = 255 - colours if raster.inverted else colours
    if has_alpha:
        alpha = raster.values[..., [bands[-1]]]
        alpha = alpha / np.float32(_opaque(alpha))
        colours = (colours if raster.premultiplied else colours * alpha) + 255 * (1 - alpha)
    pixels = np.rint(colours.clip(0, 255)).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels), levels


def _range_of(values: np.ndarray, reading: Reading) -> tuple[float, float, Levels]:
    """Return the values of black and white. They are the dataset's, so that its images stay comparable."""
    if values.dtype == np.uint8:
        return 0, 255, Levels()
    if reading.range:
        return *reading.range, Levels()
    is_whole = values.dtype.kind != "f"
    low, high = np.nanmin(values), np.nanmax(values)
    if not (low >= 0 and high <= (DEEPEST if is_whole else 1)):
        raise ValueError(f"its values are {low:g} to {high:g}, so black and white are unknown. Set data.range=[B,W]")
    if not is_whole:
        return 0, 1, Levels()
    sample = values.ravel()[:: 1 + values.size // 2**16]
    bright = np.percentile(sample[sample < DEEPEST], 99) if (sample < DEEPEST).any() else DEEPEST
    return 0, reading.white or DEEPEST, Levels(max(1, int(high)), int(bright))
