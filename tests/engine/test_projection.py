import copy

import numpy as np
import pytest
import torch

from tests.tiny import PRECISE, assert_same_run
from ucl_dist.config.schema import Train
from ucl_dist.engine.graphs.library import Graphs
from ucl_dist.engine.projection import project
from ucl_dist.engine.ranks import Ranks
from ucl_dist.models.heads import Head

pytestmark = pytest.mark.xdist_group("pool")

PLUGIN = """
import torch
from ucl_dist.strategies.strategy import Strategy

class Penalties(Strategy):
    def loss(self, step):
        wrt = [step.features["main"], step.learner.objective.projector.layers[0].weight]
        gradients = torch.autograd.grad(step.embeddings.sin().sum(), wrt, create_graph=True)
        return {"penalties": sum(gradient.norm() for gradient in gradients)}

STRATEGIES = {"penalties": Penalties}
"""


def split_and_whole(images, views, bn_views):
    ranks, rows = Ranks(Train(device="cpu", precision="fp64")), []
    torch.manual_seed(0)
    head, features = Head([5, 6, 4], bn_views).double(), torch.randn(images, views, 5).double().requires_grad_()
    whole = copy.deepcopy(head)
    head.layers.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))

    def outcome(module, embeddings):
        to_features, *to_weights = torch.autograd.grad(embeddings.sin().sum(), [features, *module.parameters()])
        means = [ranks.sum_(gradient.contiguous()) / ranks.size for gradient in to_weights]  # as DDP takes them
        parts = [embeddings, to_features, *means, module.layers[1].running_mean, module.layers[1].running_var]
        return np.concatenate([part.detach().flatten().numpy() for part in parts])

    return rows, outcome(head, project(head, features, ranks, Graphs(ranks))), outcome(whole, whole(features))


@pytest.mark.parametrize(
    ("shape", "shares"), [((5, 4, None), [7, 7, 6]), ((4, 4, 2), [6, 5, 5]), ((2, 1, 1), [1, 1, 1])], ids=str
)
def test_ranks_share_the_projectors_rows_and_get_the_whole_result(pool, shape, shares):
    for (rows, split, whole), share in zip(pool(3).run(split_and_whole, *shape), shares, strict=True):
        assert rows == [share]  # a rank without any takes one of padding
        np.testing.assert_allclose(split, whole, atol=1e-10)


def test_a_plug_in_may_differentiate_through_the_projector(tiny, pool):
    (tiny.folder / "mine.py").write_text(PLUGIN)
    words = [f"plugins=[{tiny.folder / 'mine.py'}]", "strategies.penalties={}", "stream.per_task=2", *PRECISE]
    assert_same_run(tiny.train(*words), tiny.train(*words, name="three", on=pool(3)), exact=False)
