"""A user's own panorama keeps the shorter side that `data.size` needs, on every way to its features."""

import io
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import ucl_dist
from tests.images import picture, write_classes, write_image
from tests.stored.make import scored_features
from tests.tiny import Tiny
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.sources.decode import Reading, decode
from ucl_dist.runtime.errors import UserError
from ucl_dist.workflows.export import export

pytestmark = pytest.mark.usefixtures("without_reports")


def stripes(height, width):
    """They are lost if the picture is shrunk much more than it need be."""
    wave = 60 * np.sin(np.arange(width) * 2 * np.pi * 4 / height)
    return (picture(0, height, width) / 2 + 64 + wave[:, None]).astype(np.uint8)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "TIFF"])
@pytest.mark.parametrize(
    ("size", "kept", "shrunk"),
    [
        ((300, 200), (64, 43), (64, 43)),
        ((400, 200), (64, 32), (64, 32)),
        ((1280, 128), (320, 32), (64, 6)),
        ((128, 640), (32, 160), (13, 64)),
        ((200, 20), (200, 20), (64, 6)),
        ((2048, 64), (512, 16), (64, 2)),
    ],
)
def test_it_is_shrunk_as_pillow_shrinks_it(form, size, kept, shrunk):
    file = io.BytesIO()
    Image.fromarray(stripes(*size[::-1])).save(file, form)
    pixels = decode(file.getvalue(), Reading(64, keep_panoramas=True))
    oracle = np.asarray(Image.open(file).resize(kept, Image.Resampling.BICUBIC))
    assert np.abs(pixels - oracle.astype(int)).mean() <= 2 * (form == "JPEG")
    assert decode(file.getvalue(), Reading(64)).shape[1::-1] == shrunk


def test_only_a_users_own_images_keep_them_by_default():
    keeps = [ucl_dist.load_config(name).data.keep_panoramas for name in ("folder_split", "imagenet100_seq")]
    assert keeps == [True, False]


@pytest.mark.parametrize("loader", ["direct", "ffcv"])
def test_training_embed_and_the_export_give_the_same_features(loader, tmp_path):
    if loader == "ffcv":
        pytest.importorskip("ffcv")
    root = write_classes(tmp_path / "images", splits=[("train", 3), ("test", 1)])
    Image.fromarray(stripes(64, 640)).save(root / "test/a/0.png")
    write_image(root / "train/a/0.png", 1, 400, 50)
    with scored_features() as found:
        run = Tiny(root, tmp_path).train("stream.repeats=1", "data.max_side=40", f"data.loader={loader}")
    assert [entry.largest for entry in run.manifest().entries if entry.panoramas] == [20 * 160, 20 * 200]

    paths = sorted(root.glob("test/*/*.png"))
    out = export(run.path, "last", Path("shipped"))
    script, encoder = runpy.run_path("shipped/load.py"), ucl_dist.load_encoder(out)
    ways = [
        np.load(ucl_dist.embed(run.path, root / "test", "all.npz", "train.device=cpu", task="last"))["features"],
        encoder(encoder.preprocess(paths)),
        script["load_model"]()(torch.stack([*map(script["preprocess"], paths)])).detach(),
    ]
    for features in ways:
        np.testing.assert_allclose(features, found[-1], rtol=0, atol=1e-3 * np.ptp(found[-1], axis=0).max())


@pytest.mark.parametrize("keeps", [False, True])
def test_a_stored_run_reads_panoramas_as_it_began_whatever_comes_later(tmp_path, keeps):
    tiny = Tiny(write_classes(tmp_path / "images", splits=[("train", 3), ("test", 1)]), tmp_path)
    write_image(tiny.root / "test/a/0.png", 1, 50, 1000)
    run = tiny.train("stream.repeats=1", f"data.keep_panoramas={keeps}")
    checksum = ucl_dist.load_encoder(run.path, "last").checksum
    other = "stream.repeats=1", f"data.keep_panoramas={not keeps}"

    assert ucl_dist.train(tiny.config(*other, f"runs_dir={run.path.parent}", name=None)) == run.path
    with pytest.raises(UserError, match="keep_panoramas cannot change"):
        tiny.config(*other, f"run_dir={run.path}")
    assert tiny.config("stream.repeats=1", f"run_dir={run.path}").data.keep_panoramas == keeps

    assert len(run.all_results()) == 1
    encoder = ucl_dist.load_encoder(run.path, "last")
    assert (encoder.checksum, encoder.description.preprocessing.keep_panoramas) == (checksum, keeps)
    for on in (str(tiny.root), "generated"):
        out = export(run.path, "last", tmp_path / f"on-{Path(on).name}", embeddings=True, on=on)
        [embeddings] = out.glob("*.npz")
        assert np.load(embeddings)["checksum"] == checksum


def test_read_only_shards_that_may_have_shrunk_panoramas_are_refused_with_the_key(tmp_path, monkeypatch):
    data = Data(root=write_classes(tmp_path / "images"), loader="direct")
    prepare(data)
    monkeypatch.setattr("os.access", lambda *_: False)  # which is always true for root
    with pytest.raises(UserError, match="keep_panoramas=false"):
        prepare(data.model_copy(update={"keep_panoramas": True}))


def test_a_shards_page_grows_so_that_no_image_crosses_its_end(tmp_path):
    pytest.importorskip("ffcv")
    from ffcv.reader import Reader as StockReader

    root = write_classes(tmp_path / "images", "ab", [("train", 3), ("test", 1)])
    noise = np.random.default_rng(0).integers(0, 256, (300, 4800, 3), dtype=np.uint8)
    Image.fromarray(noise).save(root / "train/a/1.png", "BMP")
    prepared = prepare(Data(root=root, max_side=600, jpeg_quality=100, keep_panoramas=True))
    assert next(Reader(prepared).images([1])).shape == noise.shape
    shard = StockReader(str(prepared.folder / prepared.manifest.entries[0].shard.file))
    starts, sizes = shard.alloc_table["ptr"], shard.alloc_table["size"]
    assert sizes.max() > 2**21
    assert (starts // shard.page_size == (starts + sizes - 1) // shard.page_size).all()
