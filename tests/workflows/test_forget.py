"""Forgotten images leave everything that a run and its shards keep."""

import io
import shutil
import tarfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

import ucl_dist
from tests.images import picture, write_classes
from tests.months import PHOTOS, photo, photos_under, upload
from tests.tiny import Tiny, final_state
from ucl_dist.cli import main
from ucl_dist.data.shards.build import prepare
from ucl_dist.data.shards.manifest import READERS
from ucl_dist.data.shards.reading import Reader
from ucl_dist.experiments.runs import Run
from ucl_dist.runtime.errors import RunError, UserError
from ucl_dist.runtime.locks import sharing
from ucl_dist.runtime.storage import aside
from ucl_dist.workflows import loop
from ucl_dist.workflows.forget import Forgotten, forget

pytestmark = pytest.mark.usefixtures("without_reports")
KEYS = ("data.tasks=null", "memory.capacity=32", "stream.repeats=1", "views.count=2")
ALL = range(20)


def train(*keys):
    return Tiny(PHOTOS.absolute(), Path.cwd()).train(*KEYS, *keys)


def kept():
    return sorted({*photos_under("run", ALL), *photos_under("shards", ALL)})


@pytest.fixture
def run():
    upload("2026-01", range(6))
    return train()


def test_by_a_copy_or_a_deleted_path_they_leave_the_memory_and_are_never_learned_again(run, messages):
    assert kept() == [0, 1, 2, 3, 4, 5]
    Image.fromarray(photo(1)).save("request.bmp")
    (PHOTOS / "2026-01/2.png").unlink()
    shutil.copy(run.memory_pixels, aside(run.memory_pixels))
    assert forget(run, [Path("request.bmp"), PHOTOS / "2026-01/2.png"]) == Forgotten(2, 2, 2, 0)
    assert kept() == [0, 3, 4, 5]
    assert "Trained weights are not unlearned" in messages.text and "2026-01/1.png" in messages.text

    assert forget(run, upload("2026-02", [6])) == Forgotten(1, 0, 0, 0)
    upload("2026-02", [2, 7, 8])
    ucl_dist.continue_run(run.path)
    assert (kept(), sorted(final_state(run)["memory/ids"])) == ([0, 3, 4, 5, 7, 8], [0, 3, 4, 5, 6, 7])
    undone = prepare(run.past(may_grow=True).until(0).before(Tiny(PHOTOS, Path()).config(*KEYS).data))
    assert np.array_equal(list(Reader(undone).images(range(6))), [photo(number) for number in (0, 3, 4, 5, 7, 8)])


def test_a_deleted_folder_can_be_forgotten_and_the_run_goes_on_with_an_empty_memory(run):
    shutil.rmtree(PHOTOS / "2026-01")
    assert (forget(run, [PHOTOS / "2026-01"]).from_memory, kept()) == (6, [])
    upload("2026-02", [6, 7, 8])
    ucl_dist.continue_run(run.path)
    assert kept() == [6, 7, 8]


def test_an_update_that_stopped_within_a_batch_resumes_without_them():
    upload("2026-01", range(6))
    run = train("stream.repeats=3")
    upload("2026-02", range(6, 10))
    ucl_dist.continue_run(run.path, f"train.stop_after={run.results()['steps'] + 1}")
    forget(run, [PHOTOS / "2026-01"])
    ucl_dist.continue_run(run.path)
    assert kept() == [6, 7, 8, 9]


def test_no_undo_and_no_branch_brings_them_back(run):
    upload("2026-02", range(6, 10))
    ucl_dist.continue_run(run.path)
    forget(run, [PHOTOS / "2026-01/0.png", PHOTOS / "2026-02/6.png"])
    main(["continue", "run", "--from", "2026-01"])
    assert (kept(), run.results()["images"]["stream"]) == ([1, 2, 3, 4, 5, 7, 8, 9], [6, 3])
    main(["train", "--from", "run", "--task", "2026-01", "run_dir=branch"])
    assert photos_under("branch", ALL) == kept()


def test_a_path_stands_for_all_that_it_has_held(run):
    Image.fromarray(photo(9)).save(PHOTOS / "2026-01/0.png")
    assert (forget(run, [PHOTOS / "2026-01/0.png"]), kept()) == (Forgotten(2, 1, 1, 0), [1, 2, 3, 4, 5])


def test_one_unknown_path_forgets_nothing(run):
    with pytest.raises(UserError, match=r"2026-01/9\.png, and the run has no record"):
        forget(run, [PHOTOS / "2026-01/0.png", PHOTOS / "2026-01/9.png"])
    with run.claimed(), pytest.raises(RunError, match="Another process"):
        forget(run, [PHOTOS / "2026-01/0.png"])
    assert kept() == [0, 1, 2, 3, 4, 5]


def test_an_image_in_a_pack_is_named_as_embed_names_it():
    PHOTOS.mkdir()
    with tarfile.open(PHOTOS / "2026-01.tar", "w") as archive:
        for number in range(4):
            content = io.BytesIO()
            Image.fromarray(photo(number)).save(content, "PNG")
            member = tarfile.TarInfo(f"{number}.png")
            member.size = content.tell()
            archive.addfile(member, io.BytesIO(content.getvalue()))
    forget(train(), [PHOTOS / "2026-01.tar/2.png"])
    assert kept() == [0, 1, 3]


def test_they_leave_the_shards_of_an_update_that_was_killed():
    pytest.importorskip("ffcv")
    upload("2026-01", range(4))
    run = train("data.loader=ffcv")
    files = upload("2026-02", range(4, 10))
    with patch.object(loop.Loop, "advance", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        ucl_dist.continue_run(run.path)
    assert photos_under("shards", ALL) == [4, 5, 6, 7, 8, 9]
    [shard] = Path("shards").glob("*.beton")
    for left in (aside(shard), shard.with_name(f"train-007-{'0' * 12}.beton")):
        shutil.copy(shard, left)
    Path("shards/mine.beton").write_text("the user's own")
    files[0].unlink()
    with sharing(Path("shards", READERS)), pytest.raises(RunError, match="A run is reading"):
        forget(run, files[:1])
    assert forget(run, [files[0], files[1], PHOTOS / "2026-01/0.png"]) == Forgotten(3, 1, 1, 2)
    assert (kept(), Path("shards/mine.beton").exists()) == ([1, 2, 3, 6, 7, 8, 9], True)
    ucl_dist.continue_run(run.path)
    assert (kept(), photos_under("shards", ALL)) == ([1, 2, 3, 6, 7, 8, 9], [])


def test_shards_that_stand_for_a_dataset_lose_only_those_images(messages):
    pytest.importorskip("ffcv")
    tiny = Tiny(write_classes(Path("set").absolute(), "ab", [("train", 3), ("test", 2)]), Path.cwd())
    Image.fromarray(picture(5, 150, 140)).save("set/train/b/2.png")  # which is stored as a JPEG
    words = (*KEYS, "data.tasks=1", "data.loader=ffcv")
    run = tiny.train(*words)
    before = list(Reader(prepare(tiny.config(*words).data)).images(range(10)))
    Path("set").rename("elsewhere")
    assert forget(Run(run.path), [Path("elsewhere/train/a/1.png")]) == Forgotten(1, 1, 0, 1)
    assert "Delete them there" in messages.text
    prepared = prepare(tiny.config(*words).data)
    assert prepared.manifest.entries[0].labels.tolist() == [0, 0, 1, 1, 1]
    assert all(map(np.array_equal, Reader(prepared).images(range(9)), before[:1] + before[2:]))
    assert not any(before[1].tobytes() in path.read_bytes() for path in Path("shards").iterdir())
