"""No number that misleads: the baseline, the alarms, what is undefined, and copies of training images."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import ucl_dist
from tests.images import write_classes, write_image
from tests.tiny import Tiny, rescore
from ucl_dist.cli import main
from ucl_dist.evaluation.change import lost_most, paired
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.usefixtures("without_reports")


def test_a_run_that_moves_no_weight_gains_nothing(real):
    keys = [f"data.root={real('cifar10')}", "data.per_class=200", "eval.test_per_class=200", "data.loader=direct"]
    keys += ["data.size=16", "stream.epochs=2", "stream.batch=50", "optimizer.lr=1e-12"]
    results = ucl_dist.read_results(ucl_dist.train(ucl_dist.load_config("cifar10_split", "small", *keys)))
    assert results["knn"]["within_task"]["accuracy"] == pytest.approx(
        results["knn"]["within_task"]["untrained"], abs=1.5
    )
    assert results["alarm"] is None


def test_the_baseline_has_the_starting_weights_and_the_statistics_of_training_views(tiny):
    run = tiny.train("train.stop_after=0")
    saved = ucl_dist.load_encoder(run.path, "untrained").backbone
    with tiny.trainer("stream.repeats=1") as stepper:
        start = stepper.learner.backbone
        assert all(torch.equal(a, b) for a, b in zip(saved.parameters(), start.parameters(), strict=True))
        assert start.bn1.running_var.eq(1).all()
        step = stepper.run()
        seen = saved.conv1(step.batch([step.crops["main"]]).pixels[0])
    torch.testing.assert_close(saved.bn1.running_var, seen.var((0, 2, 3)), rtol=0.5, atol=0)
    assert not torch.allclose(saved.bn1.running_var, torch.ones(2), rtol=0.5)


def test_a_collapse_is_told_when_it_happens_and_wherever_the_run_shows(tiny, messages, capsys):
    words = ["folder_split", "optimizer.weight_decay=5", "optimizer.lr=0.1", "stream.epochs=8"]
    run = tiny.train(*words, "train.stop_after=50")
    assert "the encoder has collapsed" in messages.text
    assert main(["status", str(run.path)]) == 0
    assert "COLLAPSED AFTER TASK 1" in capsys.readouterr().out
    results = tiny.train(*words).results()
    assert (results["alarm"], results["knn"]["all_classes"]["forgetting"]) == ("collapsed", None)
    for command in (["status"], *(["report", "--format", name] for name in ("table", "markdown", "csv", "latex"))):
        capsys.readouterr()
        assert main([*command, str(run.path)]) == 0
        assert "collapsed" in capsys.readouterr().out.lower()


def test_a_run_that_ends_clearly_below_its_start_says_so():
    words = ["quickstart", "stream.per_task=80", "stream.repeats=1"]
    good = ucl_dist.train(ucl_dist.load_config("quickstart", "stream.repeats=2", "views.count=4", "data.size=16"))
    ruined = ucl_dist.load_config(*words, f"model.weights={good}", "simsiam", "optimizer.lr=30", "data.size=16")
    assert ucl_dist.read_results(good)["alarm"] is None
    results = ucl_dist.read_results(ucl_dist.train(ruined))
    assert (results["alarm"], results["baseline"]) == ("below its start", "pretrained")
    assert results["knn"]["all_classes"]["untrained"] == ucl_dist.read_results(good)["knn"]["all_classes"]["accuracy"]


@given(st.lists(st.sampled_from([-1.0, 0.0, 1.0]), min_size=2, max_size=60))
def test_the_paired_interval_is_the_usual_one(gains):
    found = paired(np.array(gains), np.zeros(len(gains), int))
    margin = stats.norm.ppf(0.975) * 100 * stats.sem(gains)
    assert [found["low"], found["high"]] == pytest.approx(100 * np.mean(gains) + np.array([-margin, margin]), abs=0.01)


def test_the_interval_covers_the_truth_also_for_a_mean_over_unequal_tasks():
    rng, columns = np.random.default_rng(0), np.repeat([0, 1], [600, 60])
    draws = [paired(rng.choice([-1.0, 0, 1], 660, p=[0.1, 0.7, 0.2]), columns) for _ in range(1000)]
    assert 0.93 < np.mean([one["low"] < 10 < one["high"] for one in draws]) < 0.97
    assert lost_most(np.array([-1.0, 0, 1, -1]), np.array([0, 0, 1, 2]), list("abc")) == {"c": -100, "a": -50}


def test_rows_that_share_an_encoder_have_no_forgetting(tiny):
    knn = tiny.train("stream.batch=40").results()["knn"]["all_classes"]
    assert [knn[key] for key in ("forgetting", "backward_transfer", "forward_transfer")] == [None] * 3
    assert "share an encoder" in knn["undefined"]["forgetting"]


def test_seen_classes_has_the_forgetting_of_frozen_weights_beside_it(tiny):
    start = tiny.train("train.stop_after=0", name="start").encoder("untrained")
    frozen = ["mcc", f"model.weights={start}", "model.frozen_statistics=true", "optimizer.lr=1e-12"]
    knn = tiny.train(*frozen).results()["knn"]
    assert knn["seen_classes"]["forgetting"] == knn["seen_classes"]["untrained_forgetting"] > 0
    assert knn["all_classes"]["forgetting"] == 0


def test_k_is_the_neighbours_that_there_are_and_probes_average_as_knn_does(tmp_path):
    root = write_classes(tmp_path / "set", "abc", (("train", 4), ("test", 1)))
    for i in range(30):  # plain red, which every classifier gets right
        Image.new("RGB", (12, 12), (255 - i, 0, 0)).save(root / ("train", "test")[i > 9] / "a" / f"red{i}.png")
    run = Tiny(root, tmp_path).train("eval.k=1000000")
    assert run.results()["knn"]["all_classes"]["k"] == 22
    scores = rescore(run.path, protocols=["linear"])
    assert scores["knn"]["all_classes"]["mean_over"] == "tasks"
    by_task = [100 * (a / 21 + b) / 3 for a in (20, 21) for b in (0, 1, 2)]
    assert min(abs(scores["linear"]["accuracy"] - one) for one in by_task) < 1e-9


def test_copies_across_a_users_splits_are_not_scored_whatever_their_format(tiny, tmp_path, messages):
    root = Path(shutil.copytree(tiny.root, "set")).absolute()
    shutil.copy(root / "train/a/0.png", root / "test/a/copy.png")
    Image.open(root / "train/b/1.png").save(root / "test/c/saved again.bmp")
    results = Tiny(root, tmp_path / "copies").train().results()
    assert (results["images"]["test"], results["images"]["left_out"]) == (18, 2)
    assert results["knn"] == tiny.train().results()["knn"]
    assert "2 images are not scored" in messages.text


def test_validation_images_with_a_copy_in_training_are_not_scored(tmp_path):
    root = write_classes(tmp_path / "set", "abc")
    for i in range(7):
        write_image(root / "train" / "a" / f"{i}.png", 0)
    assert Tiny(root, tmp_path).train("data.validation=0.3").results()["images"]["left_out"] == 2


def test_nothing_left_to_score_is_an_error(tiny, tmp_path):
    linked = write_classes(tmp_path / "linked", splits=[("train", 4)])
    (linked / "test").symlink_to("train")
    with pytest.raises(UserError, match="Nothing is left to score"):
        Tiny(linked, tmp_path).train()


def test_eval_on_another_folder_leaves_out_what_the_run_trained_on_though_that_has_gone(tmp_path):
    root = write_classes(tmp_path / "set", "abc", [("train", 10)])
    run = Tiny(root / "train", tmp_path).train("data.split_seed=1")
    moved = root.rename(tmp_path / "moved")
    shutil.rmtree(tmp_path / "shards")
    images = rescore(run.path, on=str(moved), overrides=["data.hold_out=0.9"])["images"]
    assert images["test"] + images["left_out"] == 27
    assert 0 < images["test"] <= 6


def test_what_the_starting_weights_were_trained_on_is_not_scored_also_when_their_run_has_gone(tmp_path):
    tiny = Tiny(write_classes(tmp_path / "set", "abc", [("train", 10)]) / "train", tmp_path)
    parent = tiny.train(name="parent")
    child = tiny.train("model.weights=parent", "data.hold_out=0.9", "data.shards=other", "train.stop_after=1")
    shutil.rmtree(parent.path)
    assert main(["train", "-c", "run/config.yaml"]) == 0
    assert child.results()["images"] == {**rescore(child.path)["images"], "stream": [1, 1, 1]}
    assert child.results()["images"]["test"] == 6


def test_a_public_dataset_keeps_its_official_split(tmp_path):
    root = write_classes(tmp_path / "cifar10", "0123456789", (("train", 2), ("test", 1)))
    shutil.copy(root / "train/0/0.png", root / "test/0/0.png")
    run = ucl_dist.train(ucl_dist.load_config("cifar10_split", "debug", f"data.root={root}", "data.loader=direct"))
    assert ucl_dist.read_results(run)["images"]["test"] == 10


@pytest.mark.parametrize("method", ["mcc", "folder_split"])
def test_classes_and_whole_tasks_may_lack_test_images(tmp_path, method):
    root = write_classes(tmp_path / "set")
    for name in "acd":
        shutil.rmtree(root / "test" / name)
    results = Tiny(root, tmp_path).train(method).results()
    assert results["classes"] == list("abcdef")
    for knn in results["knn"].values():
        first, lacking, last = knn["matrix"][-1]
        assert (lacking, knn["accuracy"]) == (None, (first + last) / 2)
