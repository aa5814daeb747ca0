"""An unlabelled stream's images are known by their content."""

import os
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.images import write_classes
from tests.months import PHOTOS, Updates, photo, photos_under, upload
from ucl_dist.data.shards import examining, scan
from ucl_dist.data.shards.examining import is_blank
from ucl_dist.data.shards.manifest import READERS
from ucl_dist.data.shards.memory_pixels import MemoryPixels, write_memory_pixels
from ucl_dist.data.shards.reading import Reader
from ucl_dist.data.shards.status import ShardStatus
from ucl_dist.data.sources.arrivals import Arrival
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.locks import sharing


def save(path, pixels):
    (PHOTOS / path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(PHOTOS / path)


def dark_noise(seed, side=64):
    return np.random.default_rng(seed).normal(8, 2, (side, side, 3)).clip(0).astype(np.uint8)


@pytest.fixture
def update():
    upload("2026-01", range(4))
    updates = Updates()
    assert updates() == {"2026-01": [0, 1, 2, 3]}
    return updates


@pytest.fixture
def ffcv():
    pytest.importorskip("ffcv")
    upload("2026-01", range(4))
    return {"loader": "ffcv"}


def test_a_learned_image_is_not_learned_again_under_any_name_or_in_any_format(update):
    (PHOTOS / "2026-01").rename(PHOTOS / "2025-12")
    shutil.copytree(PHOTOS / "2025-12", PHOTOS / "archive" / "january")
    save("2026-02/converted.bmp", photo(1))
    assert (update(), update.is_rejected) == ({}, False)
    upload("2026-02", [4, 5])
    assert update() == {"2026-02": [4, 5]}


def test_late_images_join_the_next_task_or_make_their_own(update):
    upload("2026-01", [4])
    assert (update(), update.prepared.arrivals) == ({}, [Arrival("2026-01", new=1)])
    upload("2026-02", [5, 6])
    upload("2026-03", [7, 8])
    assert update() == {"2026-02": [4, 5, 6], "2026-03": [7, 8]}
    for name, numbers in (("2026-02+1", [9, 10]), ("2026-02+2", [11, 12])):
        upload("2026-02", numbers)
        assert update() == {name: numbers}


def test_a_truncated_upload_is_named_once_and_learned_when_it_is_whole(update, messages):
    half = upload("2026-02", [4, 5, 6])[0]
    half.write_bytes(half.read_bytes()[:100])
    (PHOTOS / "2026-03").mkdir()
    assert update() == {"2026-02": [5, 6]}
    assert str(half) in messages.text
    messages.clear()
    assert (update(), update.prepared.arrivals, str(half) in messages.text) == ({}, [], False)
    upload("2026-02", [4])
    upload("2026-03", [7, 8])
    assert update() == {"2026-03": [4, 7, 8]}


def test_a_file_that_could_not_be_opened_is_tried_again_though_it_has_not_changed(update):
    upload("2026-02", [4, 5])
    with patch.object(examining, "contents", side_effect=OSError(5, "Input/output error")):
        assert (update(), update.is_rejected) == ({}, True)
    assert update() == {"2026-02": [4, 5]}


def test_a_junk_month_is_rejected_once_and_blocks_nothing(update):
    for i in range(3):
        save(f"2026-02/{i}.png", dark_noise(i))
        save(f"2026-02/frozen{i}.png", photo(9))
    assert update() == {}
    assert (update.prepared.arrivals, update.is_rejected) == ([Arrival("2026-02", new=1, blank=3, repeated=2)], True)
    os.utime(PHOTOS / "2026-02/0.png")
    assert (update(), update.is_rejected) == ({}, False)
    upload("2026-03", [4, 5])
    assert update() == {"2026-03": [9, 4, 5]}


def test_a_stream_of_junk_alone_is_refused_with_the_reasons():
    save("2026-01/0.png", dark_noise(0))
    (PHOTOS / "2026-01/1.png").write_text("no image")
    with pytest.raises(UserError, match=r"(?s)1 blank, 1 unreadable.*1\.png: empty, or no image"):
        Updates()()


def test_faint_and_sparse_pictures_are_not_blank():
    star = np.zeros((512, 512, 3), np.uint8)
    star[100, 100] = 255
    assert not any(map(is_blank, [star, photo(0) // 20, dark_noise(0) + np.arange(64, dtype=np.uint8)[:, None] // 8]))
    assert all(map(is_blank, [dark_noise(0, 512), np.full((1, 9, 3), (0, 0, 255), np.uint8)]))


def test_an_undated_folder_among_months_is_named_and_not_learned_unless_asked(update, messages):
    upload("quarantine", [4, 5])
    upload("2026-02", [6, 7])
    assert update() == {"2026-02": [6, 7]}
    assert "Left out quarantine" in messages.text
    update.data = update.data.model_copy(update={"folders": "tasks"})
    assert update() == {"quarantine": [4, 5]}


def test_copies_of_test_images_leave_the_month_and_those_of_the_bank_stay():
    labelled = write_classes(Path("labelled"), "ab")
    upload("2026-01", range(2))
    Image.open(labelled / "test/a/0.png").save(PHOTOS / "2026-01/scored.bmp")
    shutil.copy(labelled / "train/a/0.png", PHOTOS / "2026-01/votes.png")
    update = Updates(labelled=labelled)
    assert update() == {"2026-01": [0, 1, None]}
    assert update.prepared.arrivals == [Arrival("2026-01", "2026-01", new=3, test_copies=1)]


def test_an_old_file_is_not_read_again_and_a_new_one_is_decoded_once(ffcv):
    save("2026-01/blank.png", dark_noise(0))
    (PHOTOS / "2026-01/broken.png").write_text("no image")
    update = Updates(**ffcv)
    update()
    shutil.rmtree("shards")
    new = upload("2026-02", [4, 5])
    with (
        patch.object(examining, "contents", wraps=examining.contents) as read,
        patch.object(examining, "decode_with_levels", wraps=examining.decode_with_levels) as decode,
        patch.object(scan, "contents", side_effect=AssertionError),
    ):
        assert (ShardStatus(update.past.before(update.data)).current(), read.call_count) == (None, 0)
        assert (update(), update()) == ({"2026-02": [4, 5]}, {})
        assert [call.args[0] for call in read.call_args_list] == [str(path.absolute()) for path in new]
        (PHOTOS / "2026-01").rename(PHOTOS / "2025-01")
        assert (update(), decode.call_count) == ({}, 3)  # the third is the broken one


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 11), max_size=5), min_size=1, max_size=4))
def test_months_that_come_together_are_the_tasks_of_those_that_come_one_by_one(later):
    months = [[0, 1], *later]
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        stepwise = Updates(workers=1)
        tasks = {}
        for month, numbers in enumerate(months, 1):
            for i, number in enumerate(numbers):
                save(f"2026-0{month}/{i}.png", photo(number))
            tasks.update(stepwise())
        together = Updates("together", shards="other", workers=1)
        assert together() == tasks
    assert together.prepared.manifest.fingerprint == stepwise.prepared.manifest.fingerprint
    distinct = list(dict.fromkeys(number for numbers in months for number in numbers))
    assert [number for numbers in tasks.values() for number in numbers] in (distinct, distinct[:-1])


def test_after_an_undo_images_are_new_again_and_the_memory_refills_from_files(update):
    upload("2026-02", [4, 5])
    update()
    write_memory_pixels(update.past.kept, [(0, photo(0)), (4, photo(4))])
    (PHOTOS / "2026-01").rename(PHOTOS / "archive")
    for number in (0, 2):
        (PHOTOS / f"archive/{number}.png").unlink()
    upload("2026-01", [6])
    update.past = update.past.until(1)
    assert update() == {"2026-02": [6, 4, 5]}
    assert update.prepared.at_hand(np.arange(6)).tolist() == [True, True, False, True, True, True]
    assert np.array_equal(list(Reader(update.prepared).images([0, 1, 3])), [photo(0), photo(1), photo(3)])
    update.past = update.past.until(0)
    assert update() == {"2026-02": [6, 4, 5]}


@pytest.mark.parametrize(("top", "hot", "white"), [(4000, 0, 4095), (1000, 65535, 1023), (4000, 65535, 4095)])
def test_a_brighter_month_raises_the_white_and_a_hot_pixel_does_not(top, hot, white):
    def month(name, top, hot):
        values = np.random.default_rng(len(name)).integers(0, top, (2, 16, 16)).astype(np.uint16)
        values[:, 0, 0] = hot
        for i, one in enumerate(values):
            save(f"{name}/{i}.png", one)
        return values

    update = Updates()
    first = month("2026-01", 1000, 0)
    update()
    second = month("2026-02-01", top, hot)
    for _ in range(2):  # as if the first were killed
        prepared = update.begin()
        expected = np.rint([*(first / 1023 * 255), *(second / white * 255).clip(0, 255)])
        assert prepared.manifest.white == white
        assert np.array_equal(np.array(list(Reader(prepared).images(range(4))))[..., 0], expected)


def test_the_memory_is_compressed_without_loss_and_damage_has_a_remedy():
    path = Path("memory.npz")
    images = {3: np.tile(photo(0), (8, 8, 1)), 7: photo(1)}
    write_memory_pixels(path, images.items())
    assert path.stat().st_size < images[3].size / 4
    assert np.array_equal(np.load(path)["3"], images[3])
    content = bytearray(path.read_bytes())
    content[400] ^= 1
    path.write_bytes(content)
    kept = MemoryPixels(path)
    assert kept.ids == {3, 7} and np.array_equal(kept.image(7), images[7])
    with pytest.raises(UserError, match="Restore it, or remove it"):
        kept.image(3)


def test_learned_months_leave_the_shards_and_the_labelled_set_stays(ffcv):
    update = Updates(labelled=write_classes(Path("labelled"), "ab"), **ffcv)
    for month in range(1, 5):
        numbers = range(4 * month - 4, 4 * month)
        upload(f"2026-0{month}", numbers)
        update.begin()
        assert photos_under("shards", range(16)) == list(numbers)
        if month == 3:
            shutil.rmtree(PHOTOS / "2026-03")
        update.end()
        assert photos_under("shards", range(16)) == []
    assert sorted(path.name[:4] for path in Path("shards").glob("*.beton")) == ["bank", "test"]
    assert len(list(Path("shards").glob("*.json"))) == 2
    assert Updates("another", labelled="labelled", **ffcv)()["2026-01"] == [0, 1, 2, 3]


def test_the_shards_of_a_month_that_was_withdrawn_before_it_was_learned_go_too(ffcv):
    update = Updates(**ffcv)
    update()
    upload("2026-02", [4, 5])
    update.begin()
    shutil.rmtree(PHOTOS / "2026-02")
    upload("2026-03", [6, 7])
    assert (update(), photos_under("shards", range(8))) == ({"2026-03": [6, 7]}, [])


@pytest.mark.parametrize("ending", ["learns", "is deleted"])
def test_shards_stay_for_a_run_that_has_yet_to_learn_them(ffcv, ending):
    stopped, quick = Updates("stopped", **ffcv), Updates(**ffcv)
    stopped.begin()
    quick()
    assert photos_under("shards", range(4)) == [0, 1, 2, 3]
    stopped.end() if ending == "learns" else shutil.rmtree(stopped.path)
    quick()
    assert photos_under("shards", range(4)) == []


def test_shards_stay_while_they_are_read_or_stand_for_the_dataset(ffcv):
    update = Updates(**ffcv)
    update.begin()
    with sharing(Path("shards", READERS)):
        update.end()
    shutil.rmtree(PHOTOS)
    assert Updates("one", **ffcv)() == Updates("two", **ffcv)() == {"2026-01": [0, 1, 2, 3]}
