import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, UnidentifiedImageError

from tests.images import picture
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.data.sources.folders import images_in


def saved(image, format_="PNG", **options):
    image.save(file := io.BytesIO(), format_, **options)
    return file.getvalue()


def test_sixteen_bits_are_scaled_and_not_clipped():
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535, 300]], np.uint16))
    for format_ in ("PNG", "TIFF", "PPM"):
        assert decode(saved(deep, format_), Reading(512))[0].tolist() == [[v] * 3 for v in (0, 100, 255, 1)]
    assert decode(saved(deep, transparency=300), Reading(512))[0, 3].tolist() == [255] * 3


def test_floats_are_read_only_where_white_is_known():
    assert decode(saved(Image.fromarray(np.float32([[0.2]])), "TIFF"), Reading(512)).tolist() == [[[51] * 3]]
    with pytest.raises(ValueError, match="white are unknown"):
        decode(saved(Image.fromarray(np.float32([[700]])), "TIFF"), Reading(512))


def test_transparency_is_composited_on_white():
    assert decode(saved(Image.new("RGBA", (1, 1), (255, 0, 0, 128))), Reading(512)).tolist() == [[[255, 127, 127]]]
    assert decode(saved(Image.new("LA", (1, 1), (0, 0))), Reading(512)).tolist() == [[[255] * 3]]
    assert decode(saved(Image.new("P", (1, 1)), transparency=0), Reading(512)).tolist() == [[[255] * 3]]


def test_cmyk_is_converted_and_an_animation_gives_its_first_frame():
    assert decode(saved(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), Reading(512)).tolist() == [[[0, 255, 255]]]
    red, blue = (Image.new("RGB", (1, 1), colour) for colour in ("red", "blue"))
    assert decode(saved(red, "GIF", save_all=True, append_images=[blue]), Reading(512)).tolist() == [[[255, 0, 0]]]


@pytest.mark.parametrize("format_", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, -1), (8, 1)])
def test_exif_rotation_is_applied_once(format_, orientation, turns):
    exif, array = Image.Exif(), picture(0, 6, 9)
    exif[0x0112] = orientation
    content = saved(Image.fromarray(array), format_, exif=exif, lossless=True)
    assert np.array_equal(decode(content, Reading(512)), np.rot90(array, turns))


def test_a_large_image_keeps_its_aspect_ratio():
    assert decode(saved(Image.fromarray(picture(0, 3000, 1200)), "JPEG"), Reading(100)).shape == (100, 40, 3)
    assert decode(saved(Image.new("L", (5000, 1))), Reading(100)).shape == (1, 100, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16_000, 100_000])
def test_an_image_past_the_limit_is_refused_from_its_header(side):
    content = bytearray(saved(Image.new("L", (1, 1))))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises((ValueError, Image.DecompressionBombError), match="limit"):
        decode(bytes(content), Reading(512))


def test_postscript_is_never_interpreted():
    with pytest.raises(UnidentifiedImageError):
        decode(saved(Image.new("L", (1, 1)), "EPS"), Reading(512))


def test_real_files_of_every_kind_are_the_picture_that_a_viewer_shows(real):
    images = {
        Path(path).name: decode(Path(path).read_bytes(), Reading(512)) for path in images_in(real("image-formats"))
    }
    assert len(images) == 38
    assert all(image.dtype == np.uint8 and image.shape[2] == 3 for image in images.values())

    def distance(a, b):
        return np.abs(images[a].astype(int) - images[b]).mean()

    assert max(distance("Landscape_1.jpg", f"Landscape_{n}.jpg") for n in (3, 6)) < 4
    assert distance("Portrait_5.jpg", "Portrait_8.jpg") < 4
    for name in ("hopper.bmp", "hopper.tif", "hopper.webp", "hopper_lzw.tif", "hopper_orientation_6.webp"):
        assert distance("hopper.ppm", name) < 8, name
    assert images["transparent.png"][0, 0].tolist() == [255] * 3
    assert images["16bit.cropped.tif"].max() < 255
