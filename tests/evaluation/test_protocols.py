"""One scorer and one store, for protocols of the package and of plug-ins."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from sklearn.metrics.pairwise import linear_kernel
from sklearn.neighbors import NearestCentroid
from sklearn.preprocessing import KernelCenterer

import ucl_dist
from tests.evaluation.test_probes import oracle
from tests.images import write_classes
from tests.reporting.test_reports import rows
from tests.tiny import PRECISE
from ucl_dist.cli import main
from ucl_dist.engine.embedder import Embedder
from ucl_dist.evaluation import logistic
from ucl_dist.evaluation.protocols.clustering import KMeans, matched
from ucl_dist.runtime.errors import UserError

PLUGIN = '''
import torch
from ucl_dist.config import Options
from ucl_dist.evaluation.protocols.protocol import Protocol

class MeansOptions(Options):
    power: float = 2

class Means(Protocol):
    """The nearest class mean in the L{power} norm."""
    Options = MeansOptions

    def score(self, features):
        bank, labels = features.bank, features.bank_labels
        means = torch.stack([bank[labels == label].mean(0) for label in range(labels.max() + 1)])
        return torch.cdist(features.test, means, self.options.power).argmin(1).cpu().numpy() == features.test_labels

class Length(Protocol):
    measure = "length"

    def score(self, features):
        return features.test.norm(dim=1).mean()

PROTOCOLS = {"means": Means, "length": Length}
'''
ALL = "eval.protocols=[cka,few_labels,linear,means,length]"


@pytest.fixture
def plugin():
    Path("mine.py").write_text(PLUGIN)
    return f"plugins=[{Path('mine.py').absolute()}]"


def features(run, task, root, split):
    files = sorted((root / split).glob("*/*.png"))
    encoder = ucl_dist.load_encoder(run.path, task)
    return encoder(encoder.preprocess(files)).numpy(), np.unique(
        [file.parent.name for file in files], return_inverse=True
    )[1]


@pytest.fixture
def encoded():
    """The number of images that have been encoded for scoring since the last look."""
    with patch.object(Embedder, "embed_share", autospec=True, side_effect=Embedder.embed_share) as spy:

        def since():
            count = sum(len(call.args[2]) for call in spy.call_args_list)
            spy.reset_mock()
            return count

        yield since


@pytest.mark.filterwarnings("ignore:self.within_class_std_dev_")
def test_they_are_scikit_learns_figures_and_each_image_is_encoded_once(tiny, plugin, encoded):
    with patch.object(logistic, "predict", wraps=logistic.predict) as probe:
        run = tiny.train(*PRECISE, "optimizer.lr=0.01", plugin, ALL, "eval.options.few_labels.share=0.4")
    assert encoded() == 4 * (42 + 18)
    results = run.results()
    (bank, labels), (test, truth) = (features(run, "last", tiny.root, split) for split in ("train", "test"))
    start, _ = features(run, "untrained", tiny.root, "test")

    def by_task(right):
        return 100 * right.reshape(3, -1).mean(1)

    def alignment(x, y):  # of centred Gram matrices, as the paper defines it
        a, b = (KernelCenterer().fit_transform(linear_kernel(rows)) for rows in (x, y))
        return 100 * (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)

    expected = [alignment(x, y) for x, y in zip(np.split(test, 3), np.split(start, 3), strict=True)]
    np.testing.assert_allclose(results["cka"]["matrix"][-1], expected, atol=1e-3)
    assert max(expected) < 99.9
    assert (results["cka"]["untrained"], results["cka"]["forgetting"]) == (pytest.approx(100), None)
    np.testing.assert_allclose(
        results["means"]["matrix"][-1], by_task(NearestCentroid().fit(bank, labels).predict(test) == truth)
    )
    assert results["length"]["matrix"][-1] == [pytest.approx(np.linalg.norm(test, axis=1).mean(), rel=1e-4)]

    drawn = {tuple(call.args[1].ids) for call in probe.call_args_list if len(call.args[1].ids) == 18}
    [chosen] = map(list, drawn)  # the same at every evaluation: 3 of each class's 7
    assert np.bincount(labels[chosen]).tolist() == [3] * 6
    predicted = oracle(bank[chosen], labels[chosen], test, tol=1e-10)
    np.testing.assert_allclose(results["few_labels"]["matrix"][-1], by_task(predicted == truth))


@pytest.mark.xdist_group("pool")
def test_they_give_the_same_on_three_ranks(tiny, plugin, pool):
    one, three = (
        tiny.train(*PRECISE, plugin, ALL, name=str(n), on=on).results() for n, on in enumerate([None, pool(3)])
    )
    for name in one["protocols"]:
        np.testing.assert_allclose(three[name]["matrix"], one[name]["matrix"], atol=1e-6)


def test_the_loop_rescoring_and_eval_share_one_store(tiny, plugin, encoded, without_reports):
    run = tiny.train(plugin)
    encoded()
    assert ucl_dist.evaluate(run.path, task=1, plugins=["mine.py"])["knn"]["all_classes"]["accuracy"] is not None
    assert encoded() == 0
    ucl_dist.evaluate(run.path, protocols=["means"], plugins=["mine.py"])
    assert encoded() == 2 * 60
    first = tiny.train(plugin, "eval.protocols=[means]").results()["means"]
    assert encoded() == 2 * 60  # the two encoders that `eval` had not scored
    tiny.train(plugin, "eval.protocols=[means]", "eval.k=1")
    assert encoded() == 4 * 60
    Path("mine.py").write_text(PLUGIN.replace("argmin", "argmax"))
    assert tiny.train(plugin, "eval.protocols=[means]").results()["means"]["matrix"] != first["matrix"]


def test_a_plug_ins_protocol_is_in_tables_figures_pages_and_trackers(tiny, plugin, capsys):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    keys = [plugin, "eval.protocols=[means,length]", "eval.headline=means", "train.trackers=[tensorboard]"]
    run = Path(ucl_dist.train(tiny.config(*keys)))
    results = ucl_dist.read_results(run)
    Path("mine.py").unlink()
    [row] = rows(capsys, "run", "--plots", "figure.pdf")
    assert float(row["accuracy"]) == results["means"]["accuracy"] == results["tasks"][-1]["accuracy"]
    assert row["protocol"] == "means on the test images, the nearest class mean in the L2 norm, mean over tasks"
    assert main(["report", "run", "--protocol", "length", "--format", "markdown", "--plots", "length.pdf"]) == 0
    assert "| length |" in capsys.readouterr().out
    assert "<td>length</td>" in (run / "report.html").read_text()
    curve = events.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("means")
    assert curve[-1].value == pytest.approx(results["means"]["accuracy"])
    assert main(["eval", "run"]) == 0  # without the plug-in, and so without its protocols
    assert main(["report", "run", "--protocol", "maens"]) == 2


def test_scores_with_other_options_never_share_a_column(tiny, capsys, without_reports):
    for name, share in ("runs/a", 0.2), ("runs/b", 0.5):
        tiny.train(*["finetune"] * (share == 0.5), f"eval.options.few_labels.share={share}", name=name)
    assert sorted(bool(row["accuracy"]) for row in rows(capsys, "runs", "--protocol", "few_labels")) == [False, True]
    assert main(["eval", "runs", "eval.options.few_labels.share=0.2"]) == 0
    assert all("share of 0.2" in row["protocol"] for row in rows(capsys, "runs", "--protocol", "few_labels"))


def test_a_mistake_is_named(tiny, plugin):
    for key, reason in [
        ("eval.protocols=[ckaa]", "Did you mean 'cka'"),
        ("eval.options.few_labels.share=2", "eval.options.few_labels.share=2"),
        ("eval.headline=cka", r"needs eval.protocols=\[cka\]"),
    ]:
        with pytest.raises(UserError, match=reason):
            tiny.config(key)
    Path("mine.py").write_text(PLUGIN.replace(".mean()", ""))
    with pytest.raises(UserError, match="The protocol length must give a finite number"):
        tiny.train(plugin, "eval.protocols=[length]")


def test_eval_scores_a_backbone_that_has_no_run(tiny, without_reports):
    run = tiny.train()
    export = ucl_dist.export(run.path, "exported", task="last")
    words = [f"model.weights={export}", "eval.k=3", "data.loader=direct"]
    other = Path("other")
    write_classes(other, "xyz", (("train", 9), ("test", 8)), 20)
    assert main(["eval", *words, "--on", "other", "--protocol", "linear"]) == 0
    alone = ucl_dist.evaluate(None, *words, on=other)
    of_run = ucl_dist.evaluate(run.path, "eval.k=3", on=other)
    assert alone["knn"]["all_classes"]["by_task"] == of_run["knn"]["all_classes"]["by_task"]
    assert (alone["baseline"], len(list(Path("runs/evaluations").iterdir()))) == ("pretrained", 2)
    assert main(["eval", "--on", "other"]) == 2


def test_clustering_finds_separate_classes_and_matches_one_to_one():
    labels = np.arange(90) % 3
    rows = np.eye(3)[labels] + np.random.default_rng(0).normal(0, 0.05, (90, 3))
    for protocol in KMeans.__base__.__subclasses__():
        assert matched(labels, protocol(None, None).cluster(rows, 3)).all()
    assert matched(np.array([0, 0, 0, 0, 1]), np.array([5, 5, 7, 7, 7])).tolist() == [1, 1, 0, 0, 1]
