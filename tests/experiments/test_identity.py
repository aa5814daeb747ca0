"""A run is what can change its weights."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from tests.images import write_classes, write_image
from tests.tiny import Tiny, assert_same_run
from ucl_dist.cli import main
from ucl_dist.engine.ranks import Ranks
from ucl_dist.engine.trainer import Trainer
from ucl_dist.experiments.lookup import find
from ucl_dist.experiments.runs import Run, find_runs
from ucl_dist.reporting.comparison import compare
from ucl_dist.runtime.errors import UserError
from ucl_dist.strategies.lump import LUMP
from ucl_dist.workflows.assembly import Assembly

pytestmark = pytest.mark.usefixtures("without_reports")
NO_STEP = patch.object(Trainer, "step", side_effect=AssertionError("it trains again"))


@pytest.fixture
def own(tmp_path):
    """With images that a test may change."""
    return Tiny(write_classes(tmp_path / "set"), tmp_path)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("method", [(), ("folder_split", "pnn")], ids=str)
def test_another_scoring_rescores_the_saved_encoders_and_both_are_kept(tiny, method):
    other = ["eval.k=1", "eval.crop=0.5"]
    run = tiny.train(*method, name=None)
    first, expected = run.results(), tiny.train(*method, *other, name="afresh").results()
    assert first["knn"] != expected["knn"]
    with NO_STEP:
        assert tiny.train(*method, *other, name=None) == run
        assert run.results()["evaluations"] == expected["evaluations"]
        assert [group.scores[0]["k"] for group in compare([run])] == [1, 3]
        with patch("ucl_dist.evaluation.scorer.Scorer.score", side_effect=AssertionError):
            assert tiny.train(*method, name=None).results() == first


def test_a_run_that_changes_its_scoring_midway_has_one_scoring_throughout(tiny):
    tiny.train("train.stop_after=8")
    run, unbroken = tiny.train("eval.k=1"), tiny.train("eval.k=1", name="unbroken")
    assert_same_run(run, unbroken, exact=True)
    assert len(list((run.path / "scores" / "unfinished").iterdir())) == 1


def test_new_test_images_are_a_new_score_of_the_same_run(own, messages):
    run = own.train(name=None)
    write_image(own.root / "test" / "a" / "new.png", 99)
    with NO_STEP:
        assert own.train(name=None).results()["images"]["test"] == 19
    assert "the images that are scored have changed" in messages.text
    assert [results["images"]["test"] for results in run.all_results()] == [19, 18]


def test_how_evaluation_crops_is_part_of_a_run_whose_memory_embeds_images(tiny):
    runs = {tiny.train("scale", f"eval.crop={crop}", "train.stop_after=0", name=None) for crop in (0.5, 1)}
    assert len(runs) == 2


def test_a_new_option_with_a_default_orphans_nothing(tiny):
    class Options(LUMP.Options):
        later: int = 1

    run = tiny.train("lump", "train.stop_after=2", name=None)
    with patch.object(LUMP, "Options", Options):
        assert tiny.train("lump", "train.stop_after=3", "train.gradient_cosine=true", name=None) == run
        assert tiny.train("lump", "strategies.lump.later=2", "train.stop_after=0", name=None) != run


def test_a_sweep_finds_its_runs_after_the_dataset_has_moved(own):
    assert main(["train", *own.arguments("train.stop_after=2"), "--seeds", "0", "1"]) == 0
    moved = Tiny(own.root.rename(own.folder / "moved"), own.folder)
    assert main(["train", *moved.arguments("train.stop_after=3"), "--seeds", "0", "1"]) == 0
    assert [len(run.record()["starts"]) for run in find_runs([own.folder / "run"])] == [2, 2]


@pytest.mark.parametrize("name", [None, "run"])
def test_a_moved_folder_goes_on_from_its_own_config(tiny, name):
    moved = Run(tiny.train("train.stop_after=2", name=name).path.rename(tiny.folder / "moved"))
    assert main(["train", "-c", "moved/config.yaml"]) == 0
    assert find_runs([tiny.folder]) == [moved]
    assert_same_run(moved, tiny.train(name="unbroken"), exact=True)


def test_what_differs_is_said_in_words_and_a_refusal_touches_nothing(own, messages):
    pytest.importorskip("ffcv")
    words = ["data.loader=ffcv", "train.stop_after=2"]
    run = own.train(*words, name=None)
    for i in range(3):
        write_image(own.root / "train" / "e" / f"new{i}.png", i)
    shutil.rmtree(own.root / "train" / "a")
    write_image(own.root / "train" / "a" / "only.png", 9)
    before = files(run.path) | files(own.folder / "shards")
    with pytest.raises(UserError, match="6 images were removed from task 0, 3 images were added to task 2"):
        own.train(*words, f"run_dir={run.path}")
    assert all(path.read_bytes() == content for path, content in before.items())

    assert own.train(*words, name=None) != run
    assert f"This is a new run. It differs from {run.path}:\n  6 images were removed" in messages.text


@pytest.mark.parametrize(("steps", "emptied"), [(2, False), (9, True)])
def test_a_run_whose_checkpoints_have_gone_is_refused_with_its_log_intact(tiny, steps, emptied):
    run = tiny.train(f"train.stop_after={steps}")
    shutil.rmtree(run.path / "checkpoints")
    if emptied:
        (run.path / "checkpoints").mkdir()
    with pytest.raises(UserError, match="checkpoints are missing"):
        tiny.train()
    assert len(run.metrics()) == steps


def test_auto_precision_finds_a_run_that_began_on_another_kind_of_gpu(tiny):
    run = tiny.train("train.precision=bf16", "train.stop_after=0", name=None)
    config, record = tiny.config(name=None), run.record()
    on_a_v100 = {**record["identity"], "train.precision": "fp16"}
    found = find(config, on_a_v100, record["scoring"], config.train.possible_precisions(gpu=True))
    assert (found.run, found.precision) == (run, "bf16")


@pytest.mark.gpu
def test_it_then_goes_on_in_that_precision(tiny):
    with patch("torch.cuda.is_bf16_supported", lambda including_emulation=True: including_emulation):
        run = tiny.train("train.device=cuda", "train.stop_after=2", name=None)
    assert tiny.train("train.device=cuda", name=None) == run
    assert run.results()["precision"] == "fp16"


def test_a_corrected_methods_runs_still_open_marked_and_are_neither_resumed_nor_averaged(tiny, messages):
    old = tiny.train("lump", name=None)
    with patch.object(LUMP, "revision", 2):
        with pytest.raises(UserError, match="the strategy lump has changed: revision 1 there, revision 2 now"):
            tiny.train("lump", f"run_dir={old.path}")
        new = tiny.train("lump", "seed=1", name=None)
        assert [(group.method.partition(" (")[0], group.seeds) for group in compare([old, new])] == [
            ("mcc+lump+replay", [1]),
            ("mcc+lump+replay [superseded: lump at revision 1]", [0]),
        ]
        for command in ("eval", "export"):
            messages.clear()
            with patch("ucl_dist.runtime.processes.show_messages"):
                assert main([command, str(old.path)]) == 0
            assert "lump at revision 1" in messages.text


def test_a_class_draws_the_same_subsets_whatever_the_other_classes(tmp_path):
    def drawn(classes, folder):
        keys = ["data.tasks=null", "data.per_class=6", "data.validation=0.4", "eval.bank_per_class=2"]
        config = Tiny(write_classes(tmp_path / folder, classes), tmp_path / f"for-{folder}").config(*keys)
        samples = Assembly(config, Ranks(config.train)).samples
        first = 7 * samples.classes.index("c")
        parts = (np.concatenate(samples.train), samples.bank, samples.test)
        return [(ids[(ids >= first) & (ids < first + 7)] - first).tolist() for ids in parts]

    assert drawn("cd", "few") == drawn("abcde", "more")
    assert [len(ids) for ids in drawn("cd", "again")] == [4, 2, 2]


def test_a_renamed_class_is_another_run_where_names_decide_the_draw(own):
    run = own.train("data.validation=0.3")
    for split in ("train", "test"):
        (own.root / split / "f").rename(own.root / split / "ff")
    with pytest.raises(UserError, match="classes were renamed"):
        own.train("data.validation=0.3")
    assert main(["eval", str(run.path)]) == 2


def test_a_run_is_found_in_a_folder_of_runs_and_past_a_file_that_is_not_ours(tiny):
    run = tiny.train("train.stop_after=1", name=None)
    Path("runs/archive").mkdir()
    Path("runs/archive/run.json").write_text('{"format": 2, "identity": {}}')
    moved = run.path.rename(Path("runs/archive/mine").absolute())
    assert tiny.train("train.stop_after=2", name=None).path == moved
