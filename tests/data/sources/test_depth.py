"""Images of instruments: more than 8 bits, more than three bands, and any layout that tifffile writes."""

import io
import json
import runpy
import shutil
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

import ucl_dist
from tests.images import picture
from tests.tiny import rescore
from ucl_dist.cli import main
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.runtime.errors import UserError

RGB = picture(0, 20, 35)
LOADERS = sorted({"direct", resolve_loader(Data())})


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


@settings(max_examples=150)
@given(
    dtype=st.sampled_from(["u1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"]),
    bands=st.sampled_from([1, 3, 4, 5, 8]),
    layout=st.sampled_from(["contig", "separate", "pages"]),
    options=st.fixed_dictionaries(
        {
            "compression": st.sampled_from([None, "lzw", "zlib", "packbits", "zstd", "lzma"]),
            "tile": st.sampled_from([None, (16, 16)]),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
        }
    ),
)
def test_a_tiff_has_the_values_that_tifffile_reads(dtype, bands, layout, options):
    values = np.dstack([RGB] * 3)[..., :bands].astype(dtype)
    if bands == 1:
        content = tiff(values[..., 0], **options)
    elif layout == "contig":
        content = tiff(values, photometric="minisblack", planarconfig="contig", **options)
    else:
        planes = {"planarconfig": "separate"} if layout == "separate" else {}
        content = tiff(values.transpose(2, 0, 1), photometric="minisblack", **planes, **options)
    theirs = np.atleast_3d(tifffile.imread(io.BytesIO(content)))
    theirs = theirs if bands == 1 or layout == "contig" else theirs.transpose(1, 2, 0)
    chosen = (2, 0, 1) if bands > 3 else None
    expected = theirs[..., chosen] if chosen else np.broadcast_to(theirs, RGB.shape)
    assert np.array_equal(decode(content, Reading(512, (0, 255), chosen)), expected)
    if chosen:
        with pytest.raises(ValueError, match=r"data\.bands"):
            decode(content, Reading(512, (0, 255)))


def test_a_fourth_band_is_alpha_only_where_it_looks_like_it():
    infrared = np.dstack([RGB, 40 + RGB[..., 1] // 4])
    with pytest.raises(ValueError, match=r"4 bands.*data\.bands"):
        decode(tiff(infrared), Reading(512))
    assert np.array_equal(decode(tiff(infrared), Reading(512, bands=(0, 1, 2))), RGB)
    assert np.array_equal(decode(tiff(infrared, photometric="rgb", extrasamples=["unspecified"]), Reading(512)), RGB)
    mask = np.dstack([RGB, np.where(RGB[..., 0] > 99, 255, 0).astype(np.uint8)])
    assert np.array_equal(decode(tiff(mask), Reading(512)), np.where(mask[..., 3:], RGB, 255))


def test_inverted_and_compressed_tiffs_are_the_picture():
    assert np.array_equal(decode(tiff(255 - RGB[..., 0], photometric="miniswhite"), Reading(512))[..., 0], RGB[..., 0])
    assert np.abs(decode(tiff(RGB, compression="jpeg"), Reading(512)) - RGB.astype(int)).mean() < 6


def test_metadata_never_stops_good_pixels():
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    history = PngImagePlugin.PngInfo()
    history.add_text("history", "x" * 5_000_000, zip=True)
    for options, turns in ({"exif": mistyped}, -1), ({"exif": b"Exif\0\0nonsense"}, 0), ({"pnginfo": history}, 0):
        Image.fromarray(RGB).save(file := io.BytesIO(), "PNG", **options)
        assert np.array_equal(decode(file.getvalue(), Reading(512)), np.rot90(RGB, turns))


def write_scans(bits, form):
    """Class b is dark, and must stay so. Returns the 8-bit pictures, by path."""
    pictures = {}
    for number, path in enumerate(
        Path("scans", split, name, f"{i}.png") for split in ("train", "test") for name in "ab" for i in range(3)
    ):
        pictures[path] = picture(number, 16, 16) // (8 if path.parent.name == "b" else 1)
        pictures[path] = pictures[path][..., :1].repeat(3, 2) if form == "gray" else pictures[path]
        deep = np.rint(pictures[path] / 255 * (2**bits - 1)).astype(np.uint16)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            tiff(deep) if form == "tiff" else imagecodecs.png_encode(deep[..., 0].copy() if form == "gray" else deep)
        )
    return pictures


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("bits", "form"), [(10, "gray"), (12, "colour"), (14, "tiff"), (16, "colour"), (8, "tiff")])
def test_white_is_the_datasets(bits, form, loader):
    pictures = write_scans(bits, form)
    prepared = prepare(Data(root="scans", shards="shards", loader=loader))
    assert prepared.manifest.white == 2**bits - 1
    assert np.array_equal(list(Reader(prepared).images(range(12))), list(pictures.values()))
    assert {path.name for path in Path("shards").glob("*.beton")} == prepared.manifest.files


def test_one_hot_pixel_does_not_decide_the_range_in_silence():
    path = next(iter(write_scans(10, "gray")))
    values = imagecodecs.png_decode(path.read_bytes())
    values[0, 0] = 65535
    path.write_bytes(imagecodecs.png_encode(values))
    with pytest.raises(UserError, match=r"data\.range"):
        prepare(Data(root="scans", loader="direct"))
    assert prepare(Data(root="scans", loader="direct", range=(0, 1023))).manifest.settings["range"] == [0, 1023]


@pytest.mark.parametrize("keys", [[], ["data.range=[0,3000]"]])
def test_another_folder_is_read_as_the_runs_was_so_that_its_copies_are_known(without_reports, keys):
    write_scans(12, "gray")
    run = ucl_dist.train(ucl_dist.load_config("folder_seq", "debug", "data.root=scans", "data.loader=direct", *keys))
    for name in "xy":
        shutil.copytree("scans/train/b", f"dark/test/{name}")
        shutil.copytree("scans/test/b", f"dark/train/{name}")
    with pytest.raises(UserError, match="Nothing is left to score"):
        rescore(run, on="dark")


def test_an_encoder_of_ordinary_photos_does_not_guess_a_scans_depth(tiny):
    with pytest.raises(UserError, match=r"data\.range"):
        ucl_dist.load_encoder(tiny.train().path).preprocess(next(iter(write_scans(12, "gray"))))


def test_the_range_goes_with_the_encoder_and_its_export(without_reports):
    pictures = write_scans(12, "colour")
    run = ucl_dist.train(ucl_dist.load_config("folder_seq", "debug", "data.root=scans", "data.loader=direct"))
    assert main(["export", str(run), "--out", "out"]) == 0
    assert json.loads(Path("out/preprocessing.json").read_text())["white"] == 4095
    path, dark = list(pictures.items())[-1]
    encoder, preprocess = ucl_dist.load_encoder(run), runpy.run_path("out/load.py")["preprocess"]
    [expected] = encoder.preprocess(Image.fromarray(dark))
    for found in (encoder.preprocess(path)[0], preprocess(path), preprocess(Image.open(path))):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    Path("deeper.png").write_bytes(imagecodecs.png_encode(np.full((8, 8), 9000, np.uint16)))
    with pytest.raises(UserError, match=r"deeper\.png.*data\.range"):
        encoder.preprocess("deeper.png")
