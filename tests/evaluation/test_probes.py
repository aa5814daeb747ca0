import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ucl_dist
from tests.reporting.test_reports import rows
from tests.tiny import PRECISE, rescore
from ucl_dist.cli import main
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation import logistic as linear
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.protocols import cassle_linear as cassle_probe

CPU = ["train.device=cpu"]


def oracle(bank, labels, queries, **options):
    return (
        make_pipeline(StandardScaler(), LogisticRegression(max_iter=5000, **options)).fit(bank, labels).predict(queries)
    )


def probed(bank, labels, queries, device="cpu"):
    ranks = Ranks(Train(device=device, precision="fp32"))
    ids = np.arange(ranks.rank, len(bank), ranks.size)
    share = Bank(torch.tensor(bank[ids], device=ranks.device), ids)
    return linear.predict(torch.tensor(queries, device=ranks.device), share, labels, ranks)


def awkward(seed, classes, count=90):
    """Correlated features of unlike scales, far from zero, with a constant one. Classes differ in size."""
    rng = np.random.default_rng(seed)
    labels = np.append(np.arange(classes), rng.integers(0, classes, count + 200) % rng.integers(1, 9, count + 200))
    features = (rng.normal(size=(classes, 12))[labels] + 2 * rng.normal(size=(len(labels), 12))) @ rng.normal(
        size=(12, 20)
    )
    features = (features + 30) * 10.0 ** rng.integers(-4, 4, 20)
    features[:, 3] = 0.1
    return features[:count], 2 * labels[:count], features[count:]


@settings(max_examples=12)
@given(st.integers(0, 1000), st.integers(2, 6))
def test_the_linear_probe_predicts_as_scikit_learn_does(seed, classes):
    problem = awkward(seed, classes)
    np.testing.assert_array_equal(probed(*problem), oracle(*problem, tol=1e-10))


@pytest.mark.parametrize("count", [2, 400], ids=["a rank without images", "many"])
def test_it_predicts_the_same_on_any_number_of_ranks_in_fp32(pool, count):
    bank, labels, queries = awkward(0, 2 if count == 2 else 6, count)
    problem = bank.astype(np.float32), labels, queries.astype(np.float32)
    for found in pool(3).run(probed, *problem):
        np.testing.assert_array_equal(found, probed(*problem))


@pytest.mark.gpu
def test_on_a_gpu_it_predicts_the_same_and_never_copies_a_large_bank(monkeypatch):
    bank, labels, queries = awkward(0, 4, 40_000)
    problem = bank.astype(np.float32), labels, queries.astype(np.float32)
    expected = probed(*problem)
    monkeypatch.setattr(linear, "ROWS", 4096)
    monkeypatch.setattr(linear, "KEPT_BYTES", 0)
    probed(*awkward(0, 2), "cuda")  # so that the libraries have their workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    np.testing.assert_array_equal(probed(*problem, "cuda"), expected)
    assert torch.cuda.max_memory_allocated() - before < 1.9 * problem[0].nbytes


def test_a_run_has_its_matrices_and_they_are_scikit_learns_on_real_images(real, tiny):
    root = real("cifar10")
    names = ["airplane", "cat", "frog", "ship"]
    for split, count in ("train", 100), ("test", 250):
        for name in names:
            Path("set", split, name).mkdir(parents=True)
            for file in sorted((root / split / name).iterdir())[:count]:
                Path("set", split, name, file.name).symlink_to(file)
    run = tiny.train("data.root=set", "data.tasks=2", "data.size=8", "eval.linear=true", "eval.headline=linear")

    def expected(task, classes):
        encoder = ucl_dist.load_encoder(run.path, task)
        splits = [
            [file for name in names[:classes] for file in Path("set", split, name).iterdir()]
            for split in ("train", "test")
        ]
        bank, test = (encoder(encoder.preprocess(files)).numpy() for files in splits)
        right = oracle(bank, np.arange(classes).repeat(100), test) == np.arange(classes).repeat(250)
        return 100 * right.reshape(-1, 500).mean(1)

    scores = run.results()["linear"]
    matrix = np.array([expected(0, 4), expected(1, 4)])
    np.testing.assert_allclose(scores["matrix"], matrix, atol=0.5)
    assert scores["accuracy"] == pytest.approx(matrix[1].mean(), abs=0.3)
    assert scores["untrained"] == pytest.approx(expected("untrained", 4).mean(), abs=0.3)
    assert scores["forgetting"] == pytest.approx(matrix[:, 0].max() - matrix[1, 0], abs=0.5)
    assert scores["seen_average_accuracy"] == pytest.approx((expected(0, 2)[0] + matrix[1].mean()) / 2, abs=0.3)
    assert run.results()["tasks"][-1]["accuracy"] == scores["accuracy"]


def test_the_probe_adds_scores_to_a_run_and_no_row_to_its_table(tiny, capsys):
    knn = tiny.train().results()["knn"]
    results = tiny.train("eval.linear=true").results()
    assert (results["knn"], results["headline"]) == (knn, "all_classes")
    [row] = rows(capsys, "run", "--protocol", "linear")
    assert (row["benchmark"], float(row["forgetting"])) == ("folder_seq", results["linear"]["forgetting"])


def test_eval_takes_folders_and_report_tabulates_its_probes(tiny, capsys, messages):
    runs = [tiny.train(f"seed={seed}", name=f"lr=1/{seed}") for seed in (0, 1)]
    tiny.train("seed=2", "train.stop_after=1", name="lr=1/2")
    assert main(["eval", str(runs[0].path), "--linear", *CPU]) == 0
    [row] = rows(capsys, "lr=1", "--protocol", "linear")
    assert (row["accuracy"], "eval --protocol linear" in row["protocol"]) == ("", True)

    assert main(["eval", "lr=1", *CPU, "--linear", "--cassle-epochs", "2"]) == 0
    assert "which has not finished" in capsys.readouterr().out
    found = [run.last_evaluations()[-1] for run in runs]
    for protocol in "linear", "cassle_linear":
        [row] = rows(capsys, "lr=1", "--protocol", protocol)
        assert float(row["accuracy"]) == np.mean([probes[protocol]["accuracy"] for probes in found])
        assert float(row["untrained"]) == np.mean([probes[protocol]["untrained"] for probes in found])
    assert "2 epochs of SGD at 0.3" in row["protocol"]
    assert main(["eval", str(runs[0].path), *CPU, "--cassle-epochs", "1"]) == 0
    assert rows(capsys, "lr=1", "--protocol", "cassle_linear") == [row]
    tiny.train("seed=0", "eval.linear=true", name="lr=1/0")  # now one seed has a matrix, and the other has none
    assert rows(capsys, "lr=1", "--protocol", "linear", "--plots", "a.pdf")[0]["forgetting"] == ""
    assert {path.suffix for path in runs[0].path.glob("evaluations/*")} == {".json"}


def spied(path, stop_at=None):
    """The scores, and each step's features, labels and rate with the last state."""
    steps = []
    keys = ["eval.options.cassle_linear.lr=0.5", "eval.options.cassle_linear.epochs=5"]
    step = cassle_probe._step

    def spy(state, features, labels, lr):
        if len(steps) == stop_at:
            raise TimeoutError
        step(state, features, labels, lr)
        steps.append((features.numpy(), labels.numpy(), lr, state[0].numpy().copy()))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cassle_probe, "_step", spy)
        patch.setattr(cassle_probe, "BATCH", 20)
        patch.setattr(cassle_probe.Pace, "SHARE", 1e9)
        return rescore(path, overrides=[*CPU, *keys], anew=False)["cassle_linear"], steps


def test_cassles_probe_is_torchs_sgd_on_fresh_views_on_any_ranks_and_goes_on_after_a_stop(tiny, pool):
    run = tiny.train(*PRECISE)
    scores, steps = spied(run.path)
    ours = steps[15:]  # 42 images are three batches
    assert len({row.tobytes() for features, *_ in ours for row in features}) > 4 * 42
    layer = torch.nn.Linear(ours[0][0].shape[1], 6).double()
    torch.nn.init.zeros_(layer.weight), torch.nn.init.zeros_(layer.bias)
    optimiser = torch.optim.SGD(layer.parameters(), 0.5, momentum=0.9)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, [3, 4])
    for number, (features, labels, _, _) in enumerate(ours, start=1):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(layer(torch.tensor(features)), torch.tensor(labels)).backward()
        optimiser.step()
        if number % 3 == 0:
            schedule.step()
    np.testing.assert_allclose(ours[-1][3][:-1].T, layer.weight.detach(), atol=1e-12)
    assert spied(run.path) == (scores, [])  # it is kept

    [kept] = run.path.glob("evaluations/*")
    assert json.loads(kept.read_text())["cassle_linear"] == scores
    shutil.rmtree(run.store)
    with pytest.raises(TimeoutError):
        spied(run.path, stop_at=7)
    resumed, later = pool(3).run(spied, run.path)[0]
    assert (resumed, len(later)) == (scores, 30 - 6)
    np.testing.assert_allclose(later[-1][3], ours[-1][3], atol=1e-9)
