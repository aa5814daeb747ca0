"""Shards are deleted unasked only when nothing can need them, and take little more room than their pixels."""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.data.shards.test_shards import betons, changed, everything
from tests.images import write_classes, write_image
from ucl_dist.cli import main
from ucl_dist.config.data import Data
from ucl_dist.data.shards.build import prepare, prune
from ucl_dist.data.shards.status import resolve_loader
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.skipif(resolve_loader(Data()) != "ffcv", reason="needs FFCV")


@pytest.fixture
def data(tmp_path):
    return Data(root=write_classes(tmp_path / "set", "abcd", (("train", 3), ("test", 1))), shards="shards", tasks=2)


def test_a_live_runs_shards_outlast_a_rebuild(data):
    with closing(Pixels(prepare(data), torch.device("cpu"), 1)) as live:
        write_image(data.root / "train" / "a" / "new.png", 77)
        rebuilt = prepare(data)
        assert len(betons(data)) == 5
        assert len(live.get(np.arange(16)).layout) == 16
        with pytest.raises(UserError, match="A run is reading"):
            prune(rebuilt)
    write_image(data.root / "train" / "c" / "new.png", 78)
    assert prepare(data).manifest.files == set(betons(data))


def test_the_last_copy_of_an_image_stays_until_it_is_pruned(data, messages):
    before = everything(data)
    (data.root / "train" / "a" / "1.png").unlink()
    prepare(data)
    assert "--prune" in messages.text
    write_image(data.root / "train" / "c" / "new.png", 78)
    prepare(data)
    rescued = Path(shutil.copytree(data.shards, "rescued")).absolute()
    [earlier] = [path for path in rescued.glob("earlier-*.json") if path.name in messages.text]
    earlier.replace(rescued / "manifest.json")
    assert all(map(np.array_equal, everything(changed(data, root=Path("/gone"), shards=rescued)), before))

    keys = [f"data.root={data.root}", f"data.shards={data.shards}", "data.tasks=2"]
    assert main(["build", "-c", "folder_seq", *keys, "--prune"]) == 0
    assert (len(betons(data)), list(data.shards.glob("earlier*"))) == (4, [])


def test_shards_are_small_and_a_stock_loader_reads_them_with_and_without_the_os_cache():
    for i in range(104):  # 100 raw images of 48 KiB cross two of FFCV's pages
        write_image(Path("set", "train" if i > 1 else "test", "b" if i in (1, 2, 3) else "a", f"{i}.png"), i, 128, 128)
    data = Data(root="set", shards="shards")
    for entry in prepare(data).manifest.entries:
        assert entry.shard.size <= 1.05 * 3 * entry.pixels + 1024
    script = """if True:
        import sys, ffcv, numpy
        loaders = [ffcv.Loader(sys.argv[1], 100, 1, os_cache=cached) for cached in (True, False)]
        numpy.save("read", [[x.clone() for x, _ in loader][0] for loader in loaders])"""
    subprocess.run([sys.executable, "-c", script, next(Path("shards").glob("train-000*"))], check=True, timeout=200)
    assert np.array_equal(np.load("read.npy"), [everything(data)[:100]] * 2)
