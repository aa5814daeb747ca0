from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

import ucl_dist
from tests.images import write_image
from tests.tiny import Tiny
from ucl_dist.config.schema import Train
from ucl_dist.data.sources.folders import class_images
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation import knn, metrics
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.protocols.knn import Neighbours
from ucl_dist.evaluation.unlabelled import effective_rank


def oracle(bank, labels, queries, k, temperature):
    weights = lambda distance: np.exp((1 - distance) / temperature)  # noqa: E731
    return KNeighborsClassifier(min(k, len(bank)), weights=weights, metric="cosine").fit(bank, labels).predict(queries)


def predictions(bank, labels, queries, k, temperature=0.1):
    ranks = Ranks(Train(device="cpu"))
    ids = np.arange(len(bank))[ranks.rank :: ranks.size]
    share = knn.Bank(F.normalize(torch.tensor(bank[ids])), ids)
    with patch.multiple(knn, QUERIES=16, BANK_ROWS=23):
        return knn.predict(F.normalize(torch.tensor(queries)), share, labels, k, temperature, ranks)


def sample(seed, size):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(size, 6)), rng.integers(0, 5, size), rng.normal(size=(101, 6))


@given(st.integers(0, 99), st.integers(1, 90), st.integers(1, 100), st.sampled_from([0.01, 0.07, 1.0]))
@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_predictions_are_scikit_learns(seed, size, k, temperature):
    data = sample(seed, size)
    assert predictions(*data, k, temperature).tolist() == oracle(*data, k, temperature).tolist()


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(("size", "k"), [(101, 7), (101, 500), (2, 5), (1, 1)])
def test_a_bank_split_across_ranks_gives_the_same(pool, ranks, size, k):
    data = sample(0, size)
    for guesses in pool(ranks).run(predictions, *data, k):
        assert guesses.tolist() == oracle(*data, k, 0.1).tolist()


@pytest.mark.xdist_group("pool")
def test_ties_go_to_the_first_images_on_any_number_of_ranks(pool):
    data = np.ones((200, 4)), np.array([3, 3, 1] + [0] * 197), np.ones((5, 4))
    assert [guesses.tolist() for guesses in (predictions(*data, 3), *pool(3).run(predictions, *data, 3))] == [
        [3] * 5
    ] * 4


def test_room_for_similarities_is_allocated_once():
    bank, queries = knn.Bank(F.normalize(torch.randn(40_000, 6)), np.arange(40_000)), F.normalize(torch.randn(200, 6))
    with patch.multiple(knn, QUERIES=100, BANK_ROWS=4000), torch.profiler.profile(profile_memory=True) as profile:
        knn.predict(queries, bank, bank.ids % 5, 3, 0.1, Ranks(Train(device="cpu")))
    assert len([event for event in profile.events() if event.self_cpu_memory_usage >= 100 * 4000 * 4]) == 1


def test_a_runs_matrices_are_those_of_scikit_learn_on_its_saved_encoders(tiny):
    run = tiny.train("train.precision=fp64")
    results, files = run.results()["knn"], {split: class_images(tiny.root / split) for split in ("train", "test")}
    for row in ("untrained", 0, 1, 2):
        encoder = ucl_dist.load_encoder(run.path, row)
        features = {
            split: np.stack([encoder(encoder.preprocess(paths)) for paths in files[split].values()]) for split in files
        }

        def accuracy(task, voters, features=features):
            bank, labels = np.concatenate(features["train"][voters]), np.repeat(voters, 7)
            guesses = oracle(bank, labels, np.concatenate(features["test"][2 * task : 2 * task + 2]), 3, 0.07)
            return 100 * np.mean(guesses == np.repeat([2 * task, 2 * task + 1], 3))

        def ours(name, row=row):
            return results[name]["untrained_row"] if row == "untrained" else results[name]["matrix"][row]

        assert ours("all_classes") == pytest.approx([accuracy(j, list(range(6))) for j in range(3)])
        assert ours("within_task") == pytest.approx([accuracy(j, [2 * j, 2 * j + 1]) for j in range(3)])
        if row != "untrained":
            so_far = list(range(2 * row + 2))
            assert ours("seen_classes") == pytest.approx([accuracy(j, so_far) if j <= row else None for j in range(3)])


def test_results_carry_their_protocol_and_the_untrained_score(tiny):
    results = tiny.train().results()
    assert {key: results[key] for key in ("format", "steps", "crops", "world_size", "loader")} == {
        "format": 4,
        "steps": 18,
        "crops": 2 * 4 * (42 + 40),
        "world_size": 1,
        "loader": "direct",
    }
    for protocol in results["knn"].values():
        assert (protocol["k"], protocol["temperature"], np.shape(protocol["matrix"])) == (3, 0.07, (3, 3))
        assert protocol["untrained"] == pytest.approx(np.mean(protocol["untrained_row"]))
        assert protocol["accuracy"] == pytest.approx(np.mean(protocol["matrix"][-1]))


def test_what_is_undefined_is_null(tiny):
    assert tiny.train("data.tasks=6", "data.shards=null").results()["knn"]["within_task"] is None
    one_task = tiny.train("data.tasks=1", "data.shards=null", name="one").results()["knn"]
    assert one_task["all_classes"]["forgetting"] is None
    iid = tiny.train("stream.order=iid", name="iid").results()["knn"]
    assert (iid["all_classes"]["forgetting"], iid["seen_classes"]) == (None, None)


def test_unlabelled_tasks_are_scored_on_a_labelled_set(tiny, tmp_path):
    for day in range(4):
        for i in range(6):
            write_image(tmp_path / "days" / f"day {day}" / f"{i}.png", [9, day, i])
    results = Tiny(tmp_path / "days", tmp_path).train(f"data.labelled={tiny.root}", "data.tasks=null").results()
    assert np.shape(results["knn"]["all_classes"]["matrix"]) == (4, 1)
    assert results["knn"]["all_classes"]["forgetting"] is None
    assert results["images"] == {"stream": [6] * 4, "bank": 42, "test": 18, "left_out": 0}
    assert results["evaluations"][-1]["memory"] == [6] * 4


def test_validation_never_looks_at_the_test_split_and_is_not_trained_on(tiny):
    with tiny.trainer("data.validation=0.3") as run:
        samples = run.samples
    trained = set(np.concatenate(samples.train))
    assert samples.test.max() < 42
    assert np.bincount(samples.labels[samples.test]).tolist() == [2] * 6
    assert trained == set(samples.bank) == set(range(42)) - set(samples.test)
    assert tiny.train("data.validation=0.3").results()["split"] == "validation"


def test_evaluation_changes_nothing_and_does_not_depend_on_its_batch(tiny):
    scores = []
    for batch in (1, 256):
        with tiny.trainer(f"eval.batch={batch}", "train.precision=fp64") as run:
            run.run(3)
            before, state = {k: v.clone() for k, v in run.trainer.state_dict().items()}, torch.get_rng_state()
            features = Features(lambda run=run: run.learner.backbone, run.trainer.encoding, run.samples, seen=1)
            scores.append(Neighbours(None, None).entries("knn", features))
            assert all(torch.equal(value, before[name]) for name, value in run.trainer.state_dict().items())
            assert torch.equal(state, torch.get_rng_state())
            assert all(module.training for module in run.learner.modules())
    assert scores[0] == {**scores[1], "effective_rank": pytest.approx(scores[1]["effective_rank"])}


def test_the_summaries_of_a_matrix_with_a_late_peak():
    matrix = [[80.0, 91.0, 50.0], [85.0, 88.0, 60.0], [70.0, 84.0, 90.0]]
    summary = metrics.summarise(matrix, [40.0, 41.0, 42.0])
    assert summary["accuracy"] == pytest.approx(81.33333333333333)
    assert (summary["forgetting"], summary["backward_transfer"], summary["forward_transfer"]) == (11, -7, 34)
    assert summary["average_accuracy"] == pytest.approx(698 / 9)


def test_effective_rank_counts_the_directions_in_use():
    assert effective_rank(torch.eye(8)[:5]) == pytest.approx(5)
    assert effective_rank(torch.ones(20, 8)) == pytest.approx(1, abs=1e-4)
