"""Losses and their gradients against what the authors' code gave for the same inputs, in fp64.

Networks are fixed maps here, so a figure is of the method's own arithmetic.
"""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ucl_dist
from ucl_dist.engine.crops import Crops
from ucl_dist.engine.learner import Learner
from ucl_dist.engine.memory import Memory
from ucl_dist.experiments.registry import Registry
from ucl_dist.strategies.centroids import Clusters

IMAGES, STORED, DIM = 6, 4, 8


def normal(seed, *shape):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


class Fixed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.matrix = normal(seed, DIM, DIM) / 3

    def forward(self, x):
        return (x @ self.matrix).tanh()


# By the name that a network has here.
SEEDS = {"projector": 1, "predictor": 2, "old_projector": 3, "slow_projector": 3, "head": 4, "aligner": 5}
TEACHER = Fixed(6)


def inputs(views=2):
    """Features of the arriving images and of the stored ones."""
    return normal(10, IMAGES, views, DIM).requires_grad_(), normal(11, STORED, views, DIM).requires_grad_()


def summary(loss, *features):
    gradients = torch.autograd.grad(loss, features, materialize_grads=True)
    return [loss.item(), *(float((g * normal(12, *g.shape)).sum()) for g in gradients)]


def ours(*words):
    """The loss, and its gradient in one direction, for either kind of features."""
    sizes = ["model.width=1", f"model.projector_dim={DIM}", "train.device=cpu"]
    config = ucl_dist.load_config(*words, *sizes)
    learner = Learner(config, Registry(), 2, 2).double()
    learner.start_task(1)
    for hooks in learner.hooks:
        for name in SEEDS.keys() & dict(hooks.named_children()):
            setattr(hooks, name, Fixed(SEEDS[name]))
    new, stored = inputs(config.views.count)
    main = torch.cat([new, stored]) if any(getattr(hooks, "replays", False) for hooks in learner.hooks) else new
    features = {"main": main, "osiris": stored, "cromo": 0.7 * new[:STORED] + 0.3 * stored, "stored": stored}
    memory = Memory(config, learner.policy)
    memory.arrive(np.arange(STORED + IMAGES), None)
    memory.fresh = IMAGES
    memory.fields["cla"] = normal(13, STORED + IMAGES, DIM)
    step = SimpleNamespace(
        **{"learner": learner, "task": 1, "memory": memory, "features": features, "arrivals": np.arange(IMAGES)},
        recalled=SimpleNamespace(ids=np.arange(STORED), slots=np.arange(STORED)),
        crops={"main": Crops(np.arange(IMAGES), config.views)},
        notes={},
        embeddings=learner.objective.projector(main),
        encode=lambda _, names, **__: {name: TEACHER(features[name]).detach() for name in names},
    )
    if config.objective.name == "dino":
        dino = learner.objective
        dino.teacher[1] = Fixed(3)
        dino.prototypes.weight.data, dino.teacher[2].weight.data = normal(14, 2, DIM**2, DIM)
        dino.centre = normal(15, DIM**2) / 10
    for hooks in learner.hooks:
        hooks.plan(step)
    terms = [term for hooks in learner.hooks for term in hooks.loss(step).values()]
    return summary(sum(terms), new, stored)


EXPECTED = {
    "cifar100_seq cmp": [-25.627333279701197, -6.565462592345094, 0.0],
    "cifar100_seq byol cmp": [1433.2832290873441, -52.73451392539544, 0.0],
    "cifar100_budget cla_e": [3.386552767729729, -0.019753232839713905, 0.06998429431908113],
    "cifar100_budget cla_r": [3.735092700898316, -0.019753232839713905, -0.11888255039510842],
    "cifar100_split osiris_r": [17.135684149641108, -1.3128764777795727, -0.7738662506613414],
    "cifar100_split osiris_d": [17.305409994386814, -1.5457797720428534, -0.4222657658690536],
    "cifar100_cassle barlow cassle": [2.080010934606536, 0.25807425991704935, 0.0],
    "cifar100_cassle byol cassle": [5.656204683330846, 0.24048492661351573, 0.0],
    "cifar100_cassle vicreg cassle": [49.55271473167656, -1.7501339971019787, 0.0],
    "cifar100_cassle simclr cassle": [8.702447805599665, -1.014515973101857, 0.0],
    "cifar100_cassle barlow pfr": [-0.8523260979908316, -4.978267714884863, 0.0],
    "cifar100_cassle barlow pnr": [1.0926288867352043, 0.17767287570872592, 0.0],
    "cifar100_cassle byol pnr": [4.668822635459514, 0.16008354240519213, 0.0],
    "cifar100_cassle vicreg pnr": [42.96488282120968, -2.488424311897915, 0.0],
    "cifar100_cassle simclr pnr": [9.75431719362983, -0.48559636074637325, 0.0],
    "cifar100_cassle barlow cromo": [2.3624006564543043, 0.13541620917977756, -0.036663792066726444],
    "cifar100_split dino": [7.842280578332737, 0.029596716244882137, 0.0],
}


@pytest.mark.parametrize("method", EXPECTED)
def test_a_loss_and_its_gradient_are_the_authors(method):
    assert ours(*method.split()) == pytest.approx(EXPECTED[method], rel=1e-11, abs=1e-13)


def drifting(count=900):
    rng = np.random.default_rng(0)
    return rng.normal(size=(30, DIM))[np.arange(count) // 40 + rng.integers(0, 4, count)] + rng.normal(
        0, 0.5, (count, DIM)
    )


def test_climbs_memory_takes_its_authors_decisions():
    """Theirs had the same random numbers, and the corrections that the methods page lists."""
    embeddings, rng = drifting(), np.random.default_rng(1)
    clusters = Clusters(most_short=6, most_long=5, size=4)
    for slot, embedding in enumerate(embeddings):
        clusters.offer(slot, embedding, rng)
        if slot % 200 == 199:
            clusters.consolidate(embeddings)
    assert [cluster.slots for cluster in clusters.all] == [
        [882, 891, 893],
        [885, 892, 897, 898],
        [810, 884, 894, 895],
        [848, 889],
        [724, 857, 879],
        [863, 872],
        [748, 600, 706, 747],
        [886, 846, 841, 888],
        [865, 861, 873, 844],
        [601, 618, 604, 496],
        [864, 883, 856, 854],
    ]
