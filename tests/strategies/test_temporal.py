"""Sources and places, the positives that come from them, and plug-ins' orders."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

import ucl_dist
from tests.images import write_image
from tests.tiny import Tiny, assert_same_run
from ucl_dist.cli import main
from ucl_dist.data.frames import read_frames
from ucl_dist.data.shards.build import prepare
from ucl_dist.engine.crops import Crops
from ucl_dist.runtime.errors import UserError

BY_CLIP = r"stream.sources=_(clip\d)"


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Six classes, each with two clips of 11 frames whose files are interleaved, and named by frame and clip."""
    root = tmp_path_factory.mktemp("clips")
    for label in range(6):
        write_image(root / "test" / f"c{label}" / "0.png", 1000 + label)
        for number in range(22):
            write_image(root / "train" / f"c{label}" / f"{number // 2}_clip{number % 2}.png", 22 * label + number)
    return root


@contextmanager
def named(clips, folder, *words):
    """A run, and the class, the clip and the frame of each id, as the files' names give them."""
    tiny = Tiny(clips, folder)
    prepared = prepare(tiny.config().data)
    paths = [Path(path) for task in range(3) for path in prepared.items(task)]
    with tiny.trainer("temporal", BY_CLIP, "stream.per_task=44", *words) as run:
        yield run, [(path.parent.name, path.stem[-1], int(path.stem.split("_")[0])) for path in paths]


@pytest.mark.parametrize("loader", ["direct", "ffcv"])
def test_a_step_knows_each_images_source_and_place(clips, tmp_path, loader):
    pytest.importorskip("ffcv" if loader == "ffcv" else "PIL")
    with named(clips, tmp_path, f"data.loader={loader}") as (run, names):
        sources, places = run.run().frames(np.arange(132))
    assert places.tolist() == [frame for *_, frame in names]
    assert len(set(zip(sources, (name[:2] for name in names), strict=True))) == len(set(sources)) == 12


@pytest.mark.parametrize("mode", ["offline", "online"])
def test_positives_are_all_and_only_the_near_frames_that_a_step_may_read(clips, tmp_path, mode):
    words = ["strategies.temporal.window=2", f"stream.mode={mode}", "stream.batch=11", "views.count=40", "data.size=8"]
    with named(clips, tmp_path, *words) as (run, names):
        run.run(3)
        for step in run.steps:
            pool = run.samples.train[0] if mode == "offline" else step.arrivals
            main_crops = step.crops["main"]
            shown = main_crops.shown(np.arange(40 * len(main_crops.ids))).reshape(-1, 40)
            for id_, row in zip(step.arrivals, shown, strict=False):
                near = {i for i in pool if names[i][:2] == names[id_][:2] and 0 < abs(names[i][2] - names[id_][2]) <= 2}
                assert (row[0], set(row[1:])) == (id_, near or {id_})
            assert (shown[11:] == main_crops.ids[11:, None]).all()  # replayed images show themselves


def test_a_view_has_the_pixels_of_the_frame_that_it_shows(clips, tmp_path):
    with named(clips, tmp_path, "folder_split", "mcc") as (run, _):
        step = run.run()
        crops = step.crops["main"]
        own, other = (step.batch([one]).pixels[0] for one in (crops, Crops(crops.frames[:, 1], crops.views)))
        assert (crops.frames[:, 1] != crops.ids).all()
        torch.testing.assert_close(own[1::4], other[1::4])


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        ("folders", "told the labels"),
        ("(x)", "does not match"),
        ("clip", "with a group"),
        ("null", "set stream.sources"),
    ],
)
def test_sources_that_make_no_sense_are_refused(clips, tmp_path, rule, reason):
    with pytest.raises(UserError, match=reason):
        Tiny(clips, tmp_path).train("temporal", f"stream.sources={rule}")


def test_core50s_sources_are_its_clips(tmp_path):
    for recording in 1, 2, 3:
        for number in range(100):
            write_image(tmp_path / "core" / f"s{recording}" / f"o{number // 2 + 1}" / f"{number % 2}.png", number)
    keys = [f"data.root={tmp_path / 'core'}", "data.loader=direct", "stream.batch=4", "train.device=cpu", "data.size=8"]
    config = ucl_dist.load_config("core50_seq", "temporal", "debug", *keys)
    frames = read_frames(config, prepare(config.data))
    assert (frames.sources.tolist(), frames.places.tolist()) == ([i - i % 2 for i in range(200)], [0, 1] * 100)


ORDER = """
import numpy as np
from ucl_dist.data.orders import Order

class ByClass(Order):
    skip: int = 0

    def arrange(self, tasks, known):
        ids = np.concatenate(tasks)
        return ids[np.argsort(known.rng("classes").permutation(6)[known.labels[ids]], kind="stable")][self.skip :]

ORDERS = {"by_class": ByClass}
"""
ORDERED = ["plugins=[mine.py]", "stream.order=by_class"]


def test_a_plug_in_orders_an_online_stream_and_each_epoch(tiny):
    Path("mine.py").write_text(ORDER)
    with tiny.trainer(*ORDERED) as run:
        labels = run.samples.labels[run.stream.first_pass()].reshape(6, 7)
        assert (labels == labels[:, :1]).all()
        assert labels[:, 0].tolist() != sorted(labels[:, 0])
        assert run.run().arrivals.tolist() == run.stream.first_pass()[:5].tolist()
    with tiny.trainer("folder_split", *ORDERED) as run:
        epochs = [run.samples.labels[run.stream.epoch(1, epoch)].tolist() for epoch in range(8)]
        assert {tuple(one) for one in epochs} == {(2,) * 7 + (3,) * 7, (3,) * 7 + (2,) * 7}


def test_such_a_run_resumes_and_is_reported_and_a_wrong_order_is_refused(tiny):
    Path("mine.py").write_text(ORDER)
    words = [*ORDERED, "stream.per_task=6"]
    tiny.train(*words, "train.stop_after=3")
    assert_same_run(tiny.train(*words), tiny.train(*words, name="unbroken"), exact=True)
    assert "code of stream order by_class" in tiny.train(*words).identity()
    assert main(["report", "run"]) == main(["eval", "run"]) == 0
    with pytest.raises(UserError, match="each id that it is given"):
        tiny.train(*words, "stream.options.skip=1", name="wrong")
    with pytest.raises(UserError, match="sequential"):
        tiny.config("stream.order=sequental")
