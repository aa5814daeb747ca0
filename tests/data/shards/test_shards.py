import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image

from tests.images import picture, write_classes, write_image
from tests.tiny import assert_same_run, environment
from tests.workflows.test_resuming import files_limited_to
from ucl_dist.config.data import Data
from ucl_dist.data.shards import build, reading, status
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.sources.folders import images_in
from ucl_dist.data.views import pixels
from ucl_dist.data.views.pixels import Pixels
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.storage import aside

pytestmark = pytest.mark.skipif(status.resolve_loader(Data()) != "ffcv", reason="needs FFCV")


@pytest.fixture
def data(tmp_path):
    root = write_classes(tmp_path / "set", "abcd", (("train", 3), ("test", 1)))
    return Data(root=root, shards=tmp_path / "shards", tasks=2, loader="ffcv")


def changed(data, **keys):
    return data.model_copy(update=keys)


def everything(data):
    prepared = prepare(data)
    reader, largest = Reader(prepared), max(entry.largest for entry in prepared.manifest.entries)
    buffers = list(np.empty((reader.starts[-1], 3 * largest), np.uint8))
    sides = reader.read(np.arange(len(buffers)), buffers)
    return [np.ndarray((*side, 3), np.uint8, buffer) for side, buffer in zip(sides, buffers, strict=True)]


def assert_loaders_agree(data):
    for stored, original in zip(everything(data), everything(changed(data, loader="direct")), strict=True):
        assert stored.shape == original.shape
        error = np.abs(stored.astype(int) - original).mean()
        assert error == 0 if original.size <= 3 * 128 * 128 else error < 6


def betons(data):
    return {path.name: path.stat().st_mtime_ns for path in sorted(data.shards.glob("*.beton"))}


def test_there_is_a_shard_for_each_task_and_split_raw_or_jpeg(data):
    from ffcv.reader import Reader as Metadata

    write_image(data.root / "train" / "a" / "0.png", 0, 600, 1500)
    assert_loaders_agree(data)
    assert [name[:-19] for name in betons(data)] == ["test-000", "test-001", "train-000", "train-001"]
    first, second = Metadata(str(next(data.shards.glob("train-000*")))).metadata["f0"][:2].tolist()
    assert (first[:3], second[:3]) == ((0, 512, 205), (1, 13, 12))
    assert json.loads((data.shards / "manifest.json").read_text())["format"] == 5


@pytest.mark.parametrize("side", [20, 200])
def test_a_stock_loader_reads_a_shard(tmp_path, side):
    for i in range(6):
        write_image(tmp_path / "set" / ("train", "test")[i // 4] / "ab"[i % 2] / f"{i}.png", i, side, side)
    data = Data(root=tmp_path / "set", shards=tmp_path / "shards", tasks=1)
    ours = everything(data)[:4]
    # In a process of its own, since the loader changes PyTorch's thread count.
    script = "import sys, ffcv, numpy; x, y = next(iter(ffcv.Loader(sys.argv[1], 4, 1))); numpy.savez('read', x=x, y=y)"
    subprocess.run([sys.executable, "-c", script, next(data.shards.glob("train*"))], check=True)
    assert np.array_equal(np.load("read.npz")["x"], ours)
    assert np.load("read.npz")["y"].ravel().tolist() == [0, 0, 1, 1]


def test_loading_ffcv_leaves_pytorch_its_threads():
    script = "import torch; torch.set_num_threads(2); import ucl_dist.data.shards.beton; print(torch.get_num_threads())"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True).strip() == "2"


def test_both_loaders_agree_on_real_files_of_every_kind(real, tmp_path):
    for i, path in enumerate(images_in(real("image-formats"))):
        (tmp_path / "set" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, tmp_path / "set" / "ab"[i % 2])
    data = Data(root=tmp_path / "set", loader="ffcv")
    assert len(everything(data)) == 38
    assert_loaders_agree(data)


def test_both_loaders_give_one_run_on_small_images(tiny):
    shards = tiny.train("data.loader=ffcv", name="ffcv")
    assert shards.results()["loader"] == "ffcv"
    assert shards.identity() == tiny.train().identity()
    assert_same_run(shards, tiny.train(), exact=True)


def test_jpeg_shards_are_part_of_a_runs_identity(data):
    write_image(data.root / "train" / "a" / "0.png", 0, 200, 200)
    manifest = prepare(data).manifest
    assert (manifest.encoding("ffcv"), manifest.encoding("direct")) == ("jpeg90", "exact")


def test_a_sample_may_be_larger_than_ffcvs_default_page(data):
    noise = np.random.default_rng(0).integers(0, 256, (2600, 2600, 3), dtype=np.uint8)
    Image.fromarray(noise).save(data.root / "train" / "a" / "0.png", "BMP")
    assert everything(changed(data, max_side=2600, jpeg_quality=100))[0].shape == noise.shape


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: write_image(folder / "0.png", 77),
        lambda folder: write_image(folder / "new.png", 77),
        lambda folder: (folder / "1.png").unlink(),
        lambda folder: (folder / "1.png").rename(folder.parent / "b" / "9.png"),
    ],
)
def test_a_changed_dataset_rebuilds_its_own_shards_only(data, change, messages):
    fingerprint, before = prepare(data).manifest.fingerprint, betons(data)
    change(data.root / "train" / "a")
    assert_loaders_agree(data)
    assert prepare(data).manifest.fingerprint != fingerprint
    assert [name[:9] for name, _ in betons(data).items() - before.items()] == ["train-000"]
    assert len(prepare(data).manifest.files) == 4
    assert "older than the dataset" in messages.text


@pytest.mark.parametrize("loader", ["ffcv", "direct"])
def test_touched_or_moved_files_are_not_decoded_again_and_linked_ones_not_even_read(data, tmp_path, loader):
    data = changed(data, loader=loader)
    fingerprint = prepare(data).manifest.fingerprint
    (tmp_path / "link").symlink_to(data.root)
    with patch.object(build.Scanner, "scan", side_effect=AssertionError):
        assert prepare(changed(data, root=tmp_path / "link")).manifest.fingerprint == fingerprint
    with patch.object(build.Scanner, "_scan", side_effect=AssertionError):
        subprocess.run(["chmod", "-R", "u+r", data.root], check=True)
        assert prepare(data).manifest.fingerprint == fingerprint
        moved = changed(data, root=data.root.rename(tmp_path / "moved"))
        assert prepare(moved).manifest.fingerprint == fingerprint
    assert status.ShardStatus(moved).current()


def test_data_that_has_just_been_checked_is_not_listed_unless_a_shard_is_damaged(data):
    manifest = prepare(data).manifest
    with patch.object(status, "read_catalog", side_effect=AssertionError):
        assert prepare(data, checked=True).manifest.fingerprint == manifest.fingerprint
    os.truncate(next(data.shards.glob("train-000*")), 100)
    assert all(entry.shard.is_whole(data.shards) for entry in prepare(data, checked=True).manifest.entries)


def test_builds_that_no_lock_keeps_apart_all_finish(data):
    with patch.object(build, "locked", lambda _: nullcontext()), ThreadPoolExecutor(6) as pool:
        assert len({prepared.manifest.fingerprint for prepared in pool.map(prepare, [data] * 6)}) == 1
    assert_loaders_agree(data)


def test_a_build_clears_away_what_a_killed_one_left(data):
    data.shards.mkdir()
    left = aside(data.shards / "train-000")
    left.write_bytes(b"half a shard")
    os.utime(left, (1, 1))
    prepare(data)
    assert not list(data.shards.glob(".*.partial"))


def test_a_run_without_ffcv_leaves_good_shards_alone(data):
    prepare(data)
    before = betons(data)
    for path in data.root.rglob("*.png"):
        path.touch()
    prepare(changed(data, loader="direct"))
    prepare(data)
    assert betons(data) == before


def test_another_datasets_shards_are_never_replaced(data, tmp_path):
    expected, before = everything(data), betons(data)
    with pytest.raises(UserError, match="shards of another dataset"):
        prepare(changed(data, root=write_classes(tmp_path / "other", "abcd")))
    assert betons(data) == before
    assert np.array_equal(everything(changed(data, root=tmp_path / "absent"))[0], expected[0])


def test_an_edit_that_keeps_size_and_time_is_noticed(data):
    path = data.root / "train" / "a" / "0.png"
    Image.fromarray(picture(1)).save(path, "BMP")
    stat, _ = path.stat(), prepare(data)
    Image.fromarray(picture(2)).save(path, "BMP")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert np.array_equal(everything(data)[0], picture(2))


def test_shards_of_another_task_split_are_refused_and_kept(data):
    prepare(data)
    before = betons(data)
    with pytest.raises(UserError, match=r"another data\.tasks"):
        prepare(changed(data, tasks=4))
    assert betons(data) == before
    assert prepare(changed(data, shards=None)).folder != prepare(changed(data, shards=None, tasks=4)).folder


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[: 2**21] + b"\xff" * 9 + b[2**21 + 9 :]])
def test_a_damaged_shard_is_rebuilt_or_without_the_dataset_refused(data, damage):
    prepare(data)
    shard = next(data.shards.glob("train-001*"))
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.raises(UserError, match=f"missing or damaged: {shard.name}"):
        prepare(changed(data, root=data.root / "absent"))
    assert_loaders_agree(data)


def test_a_shard_that_changes_under_a_run_stops_it(data):
    reader = Reader(prepare(data))
    os.truncate(next(data.shards.glob("train-000*")), 100)
    with pytest.raises(RunError, match="changed while it was in use"):
        reader.read(np.array([0]), [np.empty(1000, np.uint8)])


@pytest.mark.parametrize("loader", ["ffcv", "direct"])
def test_an_image_is_never_written_past_its_buffer(data, loader):
    with pytest.raises(RunError, match=r"larger image|has grown"):
        Reader(prepare(changed(data, loader=loader))).read(np.array([0]), [np.empty(12 * 12 * 3 - 1, np.uint8)])


def test_copied_shards_train_without_the_dataset(tiny, tmp_path):
    original = tiny.train("data.loader=ffcv")
    shutil.copytree(tmp_path / "shards", tmp_path / "copy")
    copied = tiny.train(
        "data.loader=ffcv", f"data.shards={tmp_path / 'copy'}", "data.root=/no/such/folder", name="copied"
    )
    assert_same_run(original, copied, exact=True)


@pytest.mark.parametrize("loader", ["ffcv", "direct"])
def test_every_unreadable_image_is_listed_or_on_request_skipped(data, loader):
    data, good = changed(data, loader=loader), everything(changed(data, shards=None))
    bad = [
        data.root / "train" / "a" / "1.png",
        data.root / "train" / "d" / "0.png",
        data.root / "test" / "b" / "x.heic",
    ]
    bad[0].write_bytes(bad[0].read_bytes()[:100])
    bad[1].write_bytes(b"")
    bad[2].write_text("not an image")
    bad.append(data.root / "train" / "c" / "pipe.png")
    os.mkfifo(bad[-1])
    with pytest.raises(UserError, match="4 images cannot be read") as caught:
        prepare(data)
    assert all(str(path) in str(caught.value) for path in bad)
    assert not [path for path in data.shards.iterdir() if "train" in path.name or path.name == "manifest.json"]

    data = changed(data, skip_unreadable=True)
    assert {path for entry in prepare(data).manifest.entries for _, path in entry.skipped} == set(map(str, bad))
    assert [image.tobytes() for image in everything(data)] == [
        image.tobytes() for i, image in enumerate(good) if i not in (1, 9)
    ]


def test_skipping_never_drops_a_class(data):
    (data.root / "test" / "c" / "0.png").write_bytes(b"")
    with pytest.raises(UserError, match="No test image of c can be read"):
        prepare(changed(data, skip_unreadable=True))


def test_an_interrupted_build_keeps_its_finished_shards(data):
    scan = build.Scanner.scan

    def interrupted(scanner, part, *arguments):
        if part.split == "test":
            raise KeyboardInterrupt
        return scan(scanner, part, *arguments)

    with patch.object(build.Scanner, "scan", interrupted), pytest.raises(KeyboardInterrupt):
        prepare(changed(data, workers=1))
    finished, scanned = betons(data), []
    with patch.object(build.Scanner, "scan", lambda s, part, *a: (scanned.append(part.split), scan(s, part, *a))[1]):
        assert_loaders_agree(data)
    assert (len(finished), scanned) == (2, ["test", "test"])


def test_two_builds_at_once_do_the_work_once(data):
    with (
        patch.object(build.Scanner, "scan", autospec=True, side_effect=build.Scanner.scan) as scan,
        ThreadPoolExecutor(2) as pool,
    ):
        one, other = pool.map(prepare, [data, data])
    assert scan.call_count == 4
    assert one.manifest.fingerprint == other.manifest.fingerprint


@pytest.mark.parametrize("limit", [100, 400, 800])
def test_a_full_disk_gives_a_message_and_no_shard(data, limit):
    with files_limited_to(limit), pytest.raises(RunError, match="Cannot write"):
        prepare(data)
    assert not [path for path in data.shards.iterdir() if path.name not in (".lock", "unfinished.json")]
    assert_loaders_agree(data)


def test_without_ffcv_a_run_reads_the_files_and_says_so(data, monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "ffcv", None)
    assert prepare(changed(data, loader="auto")).loader == "direct"
    assert "FFCV is not installed" in messages.text
    with pytest.raises(UserError, match="libturbojpeg0-dev"):
        prepare(data)


@pytest.mark.parametrize("resident", [2**30, 0])
@pytest.mark.parametrize("slots", [1, 4, 8, 100])
def test_pixels_come_by_id_in_any_order_and_leave_no_thread(data, resident, slots):
    expected, rng, threads, read = everything(data), np.random.default_rng(0), threading.active_count(), Reader.read

    def late(reader, ids, buffers):
        time.sleep(0.002 * (ids[0] % 3))  # so that reads end out of order
        return read(reader, ids, buffers)

    for _ in range(6):
        with patch.object(pixels, "RESIDENT_BYTES", resident), patch.object(reading, "CACHE_BYTES", slots * 504):
            store = Pixels(prepare(data), torch.device("cpu"), workers=3)
        with patch.object(Reader, "read", late):
            for ids in rng.integers(0, 16, (6, 5)):
                images = store.get(ids)
                for ahead in rng.integers(0, 16, (3, 4)):  # reading ahead must leave `images` alone
                    store.prefetch(ahead)
                for id_, (offset, height, width) in zip(ids, images.layout, strict=True):
                    image = images.pixels[offset : offset + height * width * 3].view(height, width, 3)
                    assert np.array_equal(image, expected[id_])
        store.close()
    assert threading.active_count() <= threads


def test_a_run_is_the_same_whether_its_pixels_are_resident_or_pass_through_a_small_cache(tiny):
    words = ["folder_split", "lump", "data.loader=ffcv", "eval.batch=4"]
    resident = tiny.train(*words)
    with patch.object(pixels, "RESIDENT_BYTES", 0), patch.object(reading, "CACHE_BYTES", 7 * 504):
        assert_same_run(resident, tiny.train(*words, name="streamed"), exact=True)


def listings_of_a_run(tiny):
    with patch.object(status, "read_catalog", side_effect=status.read_catalog) as listed:
        tiny.train("train.stop_after=1")
    return listed.call_count


@pytest.mark.xdist_group("pool")
def test_only_one_rank_lists_the_dataset(tiny, pool):
    assert pool(3).run(listings_of_a_run, tiny) == [1, 0, 0]
