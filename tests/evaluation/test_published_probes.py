"""The protocols that published figures need, against scikit-learn and against their authors' code."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression

from tests.evaluation.test_protocols import features
from tests.tiny import PRECISE, rescore
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks
from ucl_dist.evaluation import logistic
from ucl_dist.evaluation.features import Features
from ucl_dist.evaluation.knn import Bank
from ucl_dist.evaluation.protocols import adam_linear, tuned_linear
from ucl_dist.runtime.errors import UserError

ALL = ["adam_linear", "multi_view", "few_shot", "tuned_linear"]


def raw(bank, labels, queries, c=1.0):
    return LogisticRegression(C=c, tol=1e-10, max_iter=20_000).fit(bank, labels).predict(queries)


@pytest.mark.parametrize(("classes", "c", "scale"), [(2, 0.03, 1), (7, 1, 0.05), (7, 0.001, 20), (7, 30, 0.1)])
def test_the_probe_on_raw_features_is_scikit_learns_at_any_c(classes, c, scale):
    rng = np.random.default_rng(classes)
    labels = np.arange(2150) % classes
    rows = rng.normal(size=(classes, 9))[labels] + 2 * rng.normal(size=(2150, 9)) + 3
    rows *= scale * np.geomspace(0.1, 3, 9)
    bank = Bank(torch.tensor(rows[:150]), np.arange(150))
    ranks = Ranks(Train(device="cpu"))
    ours = logistic.predict(torch.tensor(rows[150:]), bank, labels, ranks, c=c, standardise=False)
    assert (ours == raw(rows[:150], labels[:150], rows[150:], c)).mean() > 0.998
    assert (ours == raw(rows[:150], labels[:150], rows[150:], c / 10)).mean() < 0.99


def test_the_adam_probe_ends_at_the_weights_of_cmps_code():
    """The figures are from giacomo-cgn/cmp at 4a9d7ac, in fp64, on these features and from these weights."""
    rng = np.random.default_rng(0)
    labels = torch.tensor(np.arange(1000) % 5)
    rows = F.normalize(torch.tensor(rng.normal(size=(5, 12))[labels] + 2 * rng.normal(size=(1000, 12))), dim=1)
    start = torch.tensor(rng.uniform(-0.3, 0.3, (5, 13)))
    batches = [(rows[i : i + 256], labels[i : i + 256]) for i in (0, 256, 512)]
    with patch.object(F, "cross_entropy", wraps=F.cross_entropy) as loss:
        weights = adam_linear.fit(start, batches, rows[800:], labels[800:])
    theirs = [0.19876881249841855, -0.7324303543625571, 1.155192509704141, 0.22597672106281186]
    np.testing.assert_allclose(weights[0, [0, 1, 2, -1]], theirs, rtol=1e-12)
    assert loss.call_count == 3 * 39


def test_few_shots_and_the_tuned_probe_are_scikit_learns(tiny):
    run = tiny.train(*PRECISE, "optimizer.lr=0.01")
    (bank, labels), (test, truth) = (features(run, "last", tiny.root, split) for split in ("train", "test"))

    def scored(*keys):
        with patch.object(Features, "probe", autospec=True, side_effect=Features.probe) as probe:
            scores = rescore(run.path, overrides=keys)
        return scores, [call.args[2:] for call in probe.call_args_list if call.args[0].seen]

    scores, calls = scored("eval.options.few_shot={shots: 2, draws: 3}")
    draws = [chosen.ids for (chosen,) in calls]
    assert [np.bincount(labels[ids]).tolist() for ids in draws] == [[2] * 6] * 3
    assert len(set(np.concatenate(draws))) == 36
    right = [raw(bank[ids], labels[ids], test) == truth for ids in draws]
    assert scores["few_shot"]["accuracy"] == pytest.approx(100 * np.mean(right))

    scores, (*trials, (whole, chosen)) = scored("eval.protocols=[tuned_linear]")
    [fitted] = {tuple(part.ids) for part, _ in trials}
    fitted, held = list(fitted), np.setdiff1d(whole.ids, fitted)
    assert (len(whole.ids), labels[held].tolist()) == (42, list(range(6)))
    right = {c: (raw(bank[fitted], labels[fitted], bank[held], c) == labels[held]).sum() for _, c in trials}
    assert right[chosen] == max(right.values()) > min(right.values())
    assert min(right) < chosen < max(right)
    assert scores["tuned_linear"]["accuracy"] == pytest.approx(100 * np.mean(raw(bank, labels, test, chosen) == truth))


def test_a_mean_over_views_is_of_the_training_views(tiny):
    """Where those are only the image and its mirror image, it lies between the features of the two."""
    views = ("views.area=[1,1]", "views.ratio=[1,1]", "views.jitter=0", "views.grayscale=0", "views.blur=0")
    run = tiny.train(*PRECISE, *views, "views.solarise=0", "eval.crop=1")
    seen = []

    def keep(self, features, bank, test):
        network = features.network.eval()
        ids = features.samples.test[::3]  # which are square
        plain = features.encoding.embed(network, ids)
        mirrored = features.encoding.embed(lambda_module(lambda x: network(x.flip(3))), ids)
        seen.append((test[::3], plain, mirrored))
        return features.test_labels == 0

    with patch.object(adam_linear.MultiView, "_are_right", keep):
        rescore(run.path, overrides=["eval.options.multi_view.views=10"])
    mean, plain, mirrored = seen[-1]
    shares = ((mean - plain) * (mirrored - plain)).sum(1) / (mirrored - plain).square().sum(1)
    torch.testing.assert_close(mean, torch.lerp(plain, mirrored, shares[:, None].round(decimals=1)), atol=1e-5, rtol=0)
    assert 0 < shares.min() < shares.max() < 1


def lambda_module(function):
    module = torch.nn.Module()
    module.forward = function
    return module


def test_a_bank_with_nothing_to_hold_out_is_refused(tiny):
    with pytest.raises(UserError, match="holds out 10% of each class"):
        tiny.train("eval.protocols=[adam_linear]", "eval.bank_per_class=4")


@pytest.mark.xdist_group("pool")
def test_they_give_the_same_on_three_ranks(tiny, pool):
    run = tiny.train(*PRECISE)
    one, three = _scores(run.path), pool(3).run(_scores, run.path)[0]
    assert three == one


def _scores(path):
    keys = [f"eval.protocols=[{','.join(ALL)}]", "eval.options.few_shot={shots: 2, draws: 2}"]
    with patch.object(tuned_linear, "MOST_STEPS", 1):
        scores = rescore(path, "untrained", overrides=keys)
    return [scores[name]["by_task"] for name in ALL]
