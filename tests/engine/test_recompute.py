"""Recomputation within a BatchNorm group, against the plain network on all rows."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from tests.tiny import PRECISE, assert_same_run
from ucl_dist.data.shards.size_estimate import of_public
from ucl_dist.engine.crops import lay_out
from ucl_dist.engine.dry_run import DryRun
from ucl_dist.engine.encoding import Batch, Encoding
from ucl_dist.engine.learner import Learner, place
from ucl_dist.engine.ranks import Ranks
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.registry import Registry

OURS = ("model.stem=imagenet", "model.width=3")
BACKBONES = [
    OURS,
    ("model.stem=cifar", "model.width=3"),
    *((f"model.backbone=torchvision/{name}",) for name in ("resnet18", "mobilenet_v3_small", "squeezenet1_1")),
]


def largest_error(keys, micro_batch, images=3, views=4, bn_views=None, build=None):
    """Of features, gradients and running statistics, relative to the largest of their kind."""
    config = load_config(["quickstart"], [*keys, "data.size=40", "train.precision=fp64", "train.device=cpu"])
    ranks = Ranks(config.train)
    torch.manual_seed(0)
    ours = build() if build else Learner(config, Registry(), 2, 1).backbone
    for layer in ours.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.normal_(layer.weight)  # a negative scale turns a maximum into a minimum
            nn.init.normal_(layer.bias)
    oracle = copy.deepcopy(ours).double()
    place(ours, ranks.device, torch.float64)
    crops = torch.randn(images, views, 3, 40, 40, dtype=torch.float64) + 1

    groups = crops.split(bn_views or views, dim=1)
    expected = torch.cat([oracle(group.flatten(0, 1)).unflatten(0, (images, -1)) for group in groups], dim=1)
    expected.sin().sum().backward()

    layout = lay_out(((images, views),), bn_views, micro_batch, ranks.rank, ranks.size)
    pixels = [crops.flatten(0, 1)[one.rows if len(one.rows) else [0]] for one in layout.passes]
    batch = Batch(((images, views),), layout, pixels, np.arange(images))
    [features] = Encoding(config, None, ranks).features(batch, ours, track=True)
    features.sin().sum().backward()
    assert layout.part == micro_batch

    def flat(tensors):
        return torch.cat([tensor.detach().flatten() for tensor in tensors])

    def running(network):
        return flat([expected[0], *(value for name, value in network.named_buffers() if "running" in name)])

    gradients = ranks.sum_(flat(parameter.grad for parameter in ours.parameters())) / ranks.size
    pairs = [(flat([features]), flat([expected])), (running(ours), running(oracle))]
    pairs += [(gradients, flat(parameter.grad for parameter in oracle.parameters()))]
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("keys", BACKBONES, ids=lambda keys: keys[0])
def test_gradients_and_running_statistics_are_unchanged(pool, keys):
    assert largest_error(keys, 5) < 1e-10
    assert max(pool(3).run(largest_error, keys, 3)) < 1e-10


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("shape", [(3, 4, 2), (5, 2, 1), (2, 4, 2)], ids=["groups", "uneven", "a rank lacks a group"])
def test_that_holds_for_several_groups_a_row_at_a_time(pool, shape):
    assert largest_error(OURS, 1, *shape) < 1e-10
    assert max(pool(3).run(largest_error, OURS, 1, *shape)) < 1e-10


def test_stages_may_take_a_growing_list_or_overwrite_their_input():
    from torchvision.models import DenseNet

    def in_place():
        stages = [nn.Sequential(nn.LeakyReLU(inplace=True), nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)) for _ in range(4)]
        return nn.Sequential(nn.Conv2d(3, 3, 3), *stages, nn.Flatten())

    assert largest_error((), 2, build=lambda: DenseNet(2, (3, 3), 4, num_classes=5)) < 1e-10
    assert largest_error((), 2, build=in_place) < 1e-10


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "method",
    [
        ("mcc", "stream.per_task=7"),
        ("scale", "memory.capacity=8", "stream.per_task=7"),
        ("folder_split", "der", "cassle", "atd", "agem", "stream.per_task=7"),
        ("folder_split", "pnn", "stream.per_task=5"),
        ("folder_split", "supervised", "gss", "memory.capacity=4", "stream.per_task=4"),
    ],
    ids=" ".join,
)
def test_a_whole_run_is_unchanged(tiny, pool, method):
    words = [*method, *PRECISE, "stream.epochs=1", "model.stem=imagenet", "data.size=40"]
    whole = tiny.train(*words)
    assert_same_run(whole, tiny.train(*words, "train.micro_batch=3", name="parts"), exact=False)
    if method[0] in ("mcc", "scale"):  # the others' many passes take long between ranks
        assert_same_run(whole, tiny.train(*words, "train.micro_batch=2", name="spread", on=pool(3)), exact=False)


@pytest.mark.parametrize(("backbone", "share"), [("resnet18", 0.35), ("torchvision/mobilenet_v2", 0.5)])
def test_it_takes_a_share_of_the_memory_for_less_than_half_more_arithmetic(backbone, share):
    config = load_config(["imagenet100_seq"], [f"model.backbone={backbone}"])
    dry_run = DryRun(config, Registry(), of_public(config.data).manifest, "cuda", "bf16")
    whole, recomputed = dry_run.step_cost(1, None), dry_run.step_cost(1, 1000)
    assert recomputed.peak < share * whole.peak
    assert whole.flops < recomputed.flops < 1.5 * whole.flops


def test_without_batch_norm_no_more_rows_than_asked_for_go_through_at_once(tiny):
    with tiny.trainer("model.backbone=torchvision/squeezenet1_1", "data.size=32", "train.micro_batch=7") as run:
        rows = []
        run.learner.backbone.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        run.run()
    assert sorted(rows) == [6, 6, 7, 7, 7, 7]  # 20 crops, each once more for the backward pass
