"""An update fits a map, keeps the best of three encoders, and leaves maps between their spaces."""

import shutil
import signal
import traceback
import tracemalloc
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.linalg import fractional_matrix_power

import ucl_dist
from tests.images import picture, write_classes, write_image
from tests.tiny import Tiny, _train, assert_same_run, final_state
from tests.workflows.verdicts import always
from ucl_dist.engine import checkpoints
from ucl_dist.engine.embedder import Embedder
from ucl_dist.evaluation.held_out import accuracy
from ucl_dist.experiments.runs import Run
from ucl_dist.models.whitening import Whitening
from ucl_dist.runtime.errors import UserError
from ucl_dist.runtime.signals import InterruptedRunError
from ucl_dist.workflows import gate, index_maps
from ucl_dist.workflows.convert import convert
from ucl_dist.workflows.embedding import embed
from ucl_dist.workflows.index_maps import Affine
from ucl_dist.workflows.loop import Loop

pytestmark = pytest.mark.usefixtures("without_reports")
MONTHS = ["2026-01", "2026-02", "2026-03"]
ADAPT = ("adapt", "stream.repeats=1", "update.passes=2", "memory.capacity=12", "memory.batch=3")


@pytest.fixture
def months(tmp_path, tiny_root):
    """Return a function that adds months of ten images to a stream, and trains on it."""

    def arrive(names, root="photos", images=10):
        for name in names:
            for i in range(images):
                write_image(tmp_path / root / name / f"{i}.png", [9, MONTHS.index(name), i])

    def train(*words, names=MONTHS, name="run", labelled=tiny_root, images=10, on=None):
        arrive(names, f"photos-{name}", images)
        tiny = Tiny(tmp_path / f"photos-{name}", tmp_path)
        keys = ["data.tasks=null", "stream.per_task=null", "views.count=2", f"data.shards={tmp_path}/shards-{name}"]
        words = (*keys, *([f"data.labelled={labelled}"] if labelled else []), *words)
        return Run(on.run(train_to_trained, tiny, words, name)[0]) if on else tiny.train(*words, name=name)

    train.arrive = arrive
    return train


def train_to_trained(tiny, words, name):
    with always("trained"):
        return _train(tiny, words, name)


def weights(run, name):
    return checkpoints.read(run.encoder(name))[0]


def changed(one, other):
    return {name for name in one if not np.array_equal(one[name], other[name])}


def test_the_map_is_the_formulas_however_its_images_are_split():
    rng = np.random.default_rng(0)
    views = rng.normal(size=(30, 2, 5)) @ rng.normal(size=(5, 5)) + 3
    whitening = Whitening(5).double()
    for month in torch.from_numpy(views).split(13):
        whitening.add(month.split(4))
    whitening.fit()
    moves = views[:, 0] - views[:, 1]
    within = np.mean([np.outer(move, move) for move in moves], 0)
    shrunk = within + (0.1 + 5 / 60) * np.trace(within) / 5 * np.eye(5)
    expected = (views[:, 1] - views[:, 0].mean(0)) @ fractional_matrix_power(shrunk, -0.5)
    np.testing.assert_allclose(whitening.map(torch.from_numpy(views[:, 1])), expected, atol=1e-10)


def test_frames_of_one_scene_do_not_vote_for_each_other():
    """Features that know the scene and nothing of the class get 100% by leaving one out."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(10), 20)
    scenes = torch.from_numpy(rng.normal(size=(40, 32)).repeat(5, 0) + 0.01 * rng.normal(size=(200, 32)))
    assert accuracy(scenes, scenes, labels) < 30
    knowing = scenes + 20 * torch.eye(32)[labels]
    assert accuracy(knowing, knowing, labels) == 100


@pytest.mark.parametrize(
    ("own", "guard", "chosen", "words"),
    [
        ((50, 55, 60), None, "trained", "The map alone scores 55.0"),
        ((50, 55, 55.5), None, "map", "The trained encoder scores 55.5"),
        ((50, 49.5, 10), None, "map", "40.0 points below"),
        ((50, 45, 51), None, "trained", "5.0 points below"),
        ((50, 48, 47), None, "last", "3.0 points below the best so far on the labelled set"),
        ((50, 55, 70), (80, 80, 77), "map", "3.0 points below the best so far on the guard"),
        ((50, 55, 70), (80, 78, 77), "last", "The map alone is 2.0 points below"),
    ],
)
def test_the_best_candidate_that_falls_on_no_set_is_chosen(own, guard, chosen, words):
    sets = {"labelled": own, **({"the guard": guard} if guard else {})}
    verdict = gate.decide({name: dict(zip(("last", "map", "trained"), x, strict=True)) for name, x in sets.items()}, [])
    assert (verdict["chosen"], verdict["accepted"]) == (chosen, chosen != "last")
    assert words in verdict["reason"]


def test_small_falls_do_not_add_up():
    verdicts = []
    for last, now in ((50, 49.4), (49.4, 48.8), (49.4, 48.9), (49.4, 50.2), (50.2, 49.3)):
        verdicts.append(gate.decide({"labelled": {"last": last, "map": now}}, verdicts))
    assert [verdict["accepted"] for verdict in verdicts] == [True, False, False, True, True]


def test_whiten_changes_only_the_map_and_keeps_no_image(months):
    with always("map"):
        run = months("whiten")
    start = weights(run, "untrained")
    assert start["whitening.matrix"].equal(torch.eye(16))
    assert changed(start, weights(run, "task-002")) == {name for name in start if name.startswith("whitening.")}
    assert [int(weights(run, f"task-00{task}")["whitening.count"]) for task in range(3)] == [10, 20, 30]
    assert (run.results()["steps"], run.memory_pixels.exists(), run.identity()["method"]) == (0, False, "whiten")


def test_adapt_trains_the_last_blocks_and_offers_each_image_to_the_memory_once(months):
    with always("trained"):
        run = months(*ADAPT)
    parts = {name.partition(".")[0] for name in changed(weights(run, "untrained"), weights(run, "task-002"))}
    assert parts == {"layer3", "layer4", "whitening"}
    assert [line["task"] for line in run.metrics()] == [0] * 4 + [1] * 4 + [2] * 4
    state = final_state(run)
    assert (len(set(state["memory/ids"])), state["memory/counts"][1]) == (12, 30)


def test_the_map_alone_is_what_whiten_gives_and_the_memory_goes_on(months):
    with always("map"):
        adapted = months(*ADAPT)
        whitened = months("whiten", name="whitened")
    assert not changed(weights(adapted, "task-002"), weights(whitened, "task-002"))
    state = final_state(adapted)
    assert state["memory/counts"][1] == 30
    assert not any(name.startswith("momentum/") for name in state)


@pytest.mark.parametrize("more", [(), ("folder_split", "cassle")], ids=["online", "offline with a teacher"])
def test_a_rejected_month_leaves_weights_optimiser_and_memory_as_they_were(months, more):
    with always("trained"):
        run = months(*ADAPT, *more, "stream.epochs=1", names=MONTHS[:1])
    before = final_state(run)
    months.arrive(MONTHS[1:2], "photos-run")
    with always("last"):
        ucl_dist.continue_run(run.path)
    assert [verdict["accepted"] for verdict in run.results()["verdicts"]] == [True, False]
    assert not changed(before, final_state(run))
    assert not changed(weights(run, "task-000"), weights(run, "task-001"))


def test_month_by_month_on_any_ranks_and_with_any_stop_is_one_run(months, pool):
    words = (*ADAPT, "train.precision=fp64", "eval.batch=2")
    with always("trained"):
        whole = months(*words, name="whole")
        months(*words, "train.stop_after=2", names=MONTHS[:1])
        run = months(*words, names=MONTHS[:1])
        for month in MONTHS[1:]:
            shutil.rmtree("photos-run")
            months.arrive([month], "photos-run")
            ucl_dist.continue_run(run.path)
    assert_same_run(run, whole, exact=True)
    assert run.results()["verdicts"] == whole.results()["verdicts"]
    assert_same_run(months(*words, name="three", on=pool(3)), whole, exact=False)


@pytest.mark.parametrize("words", [ADAPT, ("whiten",)], ids=["adapt", "whiten"])
def test_a_stop_while_the_map_is_fitted_or_judged_changes_nothing(months, words):
    words = (*words, "eval.batch=21", "train.checkpoint_minutes=0")
    poll = Loop._poll
    stopped_in = set()

    def stop_once_in_each_pass(loop):
        poll(loop)
        place = (
            loop.position.iterations,
            loop.position.rows,
            *(frame.lineno for frame in traceback.extract_stack()[-7:]),
        )
        if "workflows/update.py" in "".join(traceback.format_stack(limit=7)) and place not in stopped_in:
            stopped_in.add(place)
            raise InterruptedRunError(signal.SIGTERM, loop.position.steps, advanced=True)

    with always("trained"):
        whole = months(*words, names=MONTHS[:1], name="whole")
        with patch.object(Loop, "_poll", stop_once_in_each_pass):
            while not Run(Path("run")).finished:
                with suppress(InterruptedRunError):
                    months(*words, names=MONTHS[:1])
    assert len(stopped_in) >= 2
    assert not changed(final_state(whole), final_state(Run(Path("run"))))
    assert Path("run/encoders/task-000.index").read_bytes() == Path("whole/encoders/task-000.index").read_bytes()


def test_without_labels_nothing_is_trained_and_the_map_waits_for_enough_images(months):
    run = months(*ADAPT, labelled=None, images=25)
    assert run.results()["steps"] == 0
    assert [verdict["chosen"] for verdict in run.results()["verdicts"]] == ["map"] * 3
    is_identity = [weights(run, f"task-00{task}")["whitening.matrix"].equal(torch.eye(16)) for task in range(3)]
    assert is_identity == [True, True, False]


def test_the_test_side_has_no_part_in_a_verdict(months, tiny_root):
    shutil.copytree(tiny_root / "train", "other/train")
    for number, path in enumerate(sorted(tiny_root.glob("test/*/*.png"))):
        write_image(Path("other") / path.relative_to(tiny_root), [77, number])
    one = months(*ADAPT, names=MONTHS[:1])
    other = months(*ADAPT, names=MONTHS[:1], name="other-run", labelled=Path("other").absolute())
    assert one.results()["verdicts"] == other.results()["verdicts"]
    assert one.results()["verdicts"][0]["scores"]["labelled"].keys() == {"last", "map", "trained"}


def test_a_guard_is_scored_on_its_own_images_and_can_refuse_a_month(months):
    """Each class of the guard is copies of one picture, but the months' mean is so far off that the map hides that."""
    for number in range(4):
        for i in range(8):
            Path(f"guard/train/{number}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(picture(number) // 2 + i).save(f"guard/train/{number}/{i}.png")
        write_image(Path(f"guard/test/{number}/0.png"), [5, number])
    plain_and_augmented = Embedder.plain_and_augmented

    def far_off(*arguments):
        return (views * 1e7 + 1e9 for views in plain_and_augmented(*arguments))

    with patch.object(Embedder, "plain_and_augmented", far_off):
        run = months("whiten", "data.guard=[guard]", names=MONTHS[:1], labelled=None, images=60)
    [verdict] = run.results()["verdicts"]
    assert verdict["scores"]["the guard guard"]["last"] == 100
    assert not verdict["accepted"]
    assert "on the guard guard" in verdict["reason"]
    with pytest.raises(UserError, match=r"data\.guard"):
        months("whiten", "data.guard=[nowhere]", name="other")


def embedded(task, space=None, out="out.npz", source=None):
    return dict(np.load(embed(Path("run"), source, Path(out), task, own_process=False, space=space)))


def test_after_whiten_both_ways_between_spaces_are_exact(months, tiny_root):
    with always("map"):
        months("whiten")
    own = {task: embedded(task, out=f"{task}.npz", source=tiny_root / "test") for task in ("untrained", "0", "2")}
    assert not np.allclose(own["0"]["features"], own["2"]["features"], atol=0.1)
    for task in ("untrained", "0"):
        converted = dict(np.load(convert(Path("run"), Path(f"{task}.npz"), Path("converted.npz"))))
        for mapped, real in ((embedded("2", task, source=tiny_root / "test"), own[task]), (converted, own["2"])):
            np.testing.assert_allclose(mapped["features"], real["features"], atol=1e-4 * np.ptp(real["features"]))
            assert changed(real, mapped) <= {"features"}


def test_after_training_the_maps_come_close(months):
    with always("trained"), patch.object(index_maps, "RIDGE", 1e-3):  # for so few images
        run = months(*ADAPT, names=MONTHS[:2], images=20)
    images = Path("photos-run/2026-02")
    old, new = (embedded(task, out=f"{task}.npz", source=images)["features"] for task in ("0", "1"))
    back = embedded("1", "0", source=images)["features"]
    forth = np.load(convert(run.path, Path("0.npz"), Path("0.npz")))["features"]
    assert max(np.linalg.norm(back - old), np.linalg.norm(forth - new)) < 0.5 * np.linalg.norm(new - old)
    assert run.results()["verdicts"][1]["index"]["exact"] is False


def test_a_regression_finds_an_affine_map():
    x, matrix = torch.randn(2, 50_000, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    torch.testing.assert_close(Affine.fitted(x, x @ matrix[:6] + 2)(x), x @ matrix[:6] + 2, atol=0.05, rtol=0)


def test_convert_takes_bounded_memory_and_only_the_runs_own_embeddings(months, tiny_root):
    with always("map"):
        run = months("whiten", names=MONTHS[:2])
    old = embedded("0", source=tiny_root / "test")
    np.savez_compressed("large.npz", **{**old, "features": np.tile(old["features"], (30_000, 1))})
    tracemalloc.start()
    convert(run.path, Path("large.npz"), Path("new.npz"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    features = np.load("new.npz")["features"]
    assert peak < features.nbytes / 5
    np.testing.assert_allclose(features[-18:], features[:18], atol=1e-5)

    np.savez("foreign.npz", **{**old, "checksum": "0" * 64})
    np.savez("bare.npz", features=old["features"])
    Path("cut.npz").write_bytes(Path("large.npz").read_bytes()[:999])
    for name, words in (("foreign", "No encoder of"), ("bare", "needs `features` and"), ("cut", "is damaged")):
        with pytest.raises(UserError, match=words):
            convert(run.path, Path(f"{name}.npz"), Path("never.npz"))
    assert not Path("never.npz").exists()


def test_an_index_of_an_undone_month_converts_after_any_number_of_undos(months, tiny_root):
    with always("map"):
        run = months("whiten")
        ucl_dist.embed(run.path, tiny_root / "test", "index.npz")
        for after in (1, 0):
            ucl_dist.continue_run(run.path, f"views.area=[0.{after + 2},1]", after=after)
    fresh = np.load(ucl_dist.embed(run.path, tiny_root / "test", "fresh.npz"))["features"]
    assert np.abs(np.load("index.npz")["features"] - fresh).max() > 0.01 * np.abs(fresh).max()
    converted = np.load(convert(run.path, Path("index.npz"), Path("index.npz")))["features"]
    np.testing.assert_allclose(converted, fresh, atol=1e-3 * np.abs(fresh).max())


def test_another_recipe_keeps_no_photos_of_the_last_and_can_be_undone(months):
    with always("map"):
        run = months(*ADAPT, names=MONTHS[:1])
        months.arrive(MONTHS[1:2], "photos-run")
        ucl_dist.continue_run(run.path, "whiten")
        assert not run.memory_pixels.exists()
        keys = ["data.tasks=null", "stream.batch=5", "views.count=2", "optimizer.lr=0.002"]
        ucl_dist.continue_run(run.path, *ADAPT, *keys, after=0)
        assert (
            final_state(run)["memory/ids"].tolist()
            == final_state(months(*ADAPT, names=MONTHS[:2], name="whole"))["memory/ids"].tolist()
        )


def test_an_update_never_takes_a_student_for_the_teacher_that_was_shipped(months):
    run = months("dino", "views.groups.local.size=8", names=MONTHS[:1])
    months.arrive(MONTHS[1:2], "photos-run")
    with pytest.raises(UserError, match="student in place of its teacher"):
        ucl_dist.continue_run(run.path, "whiten")


def test_labels_can_come_to_a_run_whose_strategies_have_not_started(months, tiny_root):
    run = months("folder_split", *ADAPT, "merge", names=MONTHS[:2], labelled=None)
    months.arrive(MONTHS[2:], "photos-run")
    ucl_dist.continue_run(run.path, f"data.labelled={tiny_root}")
    assert run.metrics()[0]["task"] == 2


def test_a_run_without_updates_has_no_maps(tiny):
    tiny.train("stream.repeats=1")
    with pytest.raises(UserError, match="has no map between"):
        embedded("2", "0", source=tiny.root / "test")


def test_one_bad_file_costs_none_of_the_others(tiny):
    tiny.train("train.stop_after=0")
    write_classes(Path("new"), "ab", [("all", 3)])
    Path("new/all/b/bad.png").write_bytes(b"half")
    with pytest.raises(UserError, match=r"bad\.png cannot be read"):
        embedded("untrained", source=Path("new"))
    written = np.load("out.incomplete.npz")
    assert (len(written["features"]), written["skipped"].tolist()) == (6, ["new/all/b/bad.png"])
