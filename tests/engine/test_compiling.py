from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from tests.tiny import PRECISE, assert_same_run
from ucl_dist.engine import compiling
from ucl_dist.engine.footprint import bytes_per_crop, crops_per_arrival
from ucl_dist.engine.learner import Learner
from ucl_dist.experiments.loading import load_config
from ucl_dist.experiments.registry import Registry
from ucl_dist.runtime.errors import UserError

FORKED = """
from torch import nn

class Forked(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)) for _ in range(2))

    def forward(self, crops):
        return (self.left(crops).relu() * self.right(crops)).mean((2, 3))

BACKBONES = {"forked": Forked}
"""


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    compiling._obstacle.cache_clear()
    yield
    compiling._obstacle.cache_clear()


def traced(tiny, words):
    """The run, and its graphs after the one that tries the compiler."""
    torch.compiler.reset()
    compiling._obstacle.cache_clear()
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(False))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=backend):
        return tiny.train(*words, "train.compile=true", name="compiled"), graphs[1:]


@pytest.mark.parametrize("method", [("mcc",), ("folder_split", "lump", "cassle")], ids=" ".join)
def test_one_graph_of_the_backbone_serves_all_steps_and_tasks(tiny, method):
    run, graphs = traced(tiny, [*method, *PRECISE])
    assert len(graphs) == 1
    assert_same_run(run, tiny.train(*method, *PRECISE), exact=False)


@pytest.mark.xdist_group("pool")
def test_on_several_ranks_the_backbone_is_still_one_graph_and_normalises_across_them(tiny, pool):
    # Two branches with layers of one width: nothing but their order tells the branches' collectives apart.
    (tiny.folder / "forked.py").write_text(FORKED)
    words = [f"plugins=[{tiny.folder / 'forked.py'}]", "model.backbone=forked", "model.bn_views=2", *PRECISE]
    for run, graphs in pool(3).run(traced, tiny, words):  # noqa: B007
        [backbone] = [graph for graph in graphs if "conv2d" in graph]
        assert backbone.count("ucl_dist.sum_in_turn") == 2 * 2  # each layer's, forward and backward
    assert_same_run(run, tiny.train(*words), exact=False)


@pytest.mark.xdist_group("pool")
def test_a_step_that_leaves_a_rank_without_rows_is_eager_on_all(tiny, pool):
    words = ["folder_split", "supervised", "stream.batch=2", "stream.epochs=1", "stream.per_task=4"]
    for _, graphs in pool(3).run(traced, tiny, words):
        assert not [graph for graph in graphs if "conv2d" in graph]


def on_gpus(size):
    return SimpleNamespace(device=torch.device("cuda"), size=size, rank=0, all_max=lambda values: values)


@pytest.mark.parametrize(
    ("presets", "images", "ranks", "expected"),
    [
        (["cifar10_seq"], 50_000, 1, False),
        (["cifar10_split"], 200 * 50_000, 1, False),
        (["cifar10_split", "small"], 200 * 50_000, 1, False),
        (["core50_seq"], 120_000, 1, False),
        (["imagenet100_seq"], 120_000, 1, True),
        (["imagenet100_seq"], 120_000, 4, False),
    ],
    ids=str,
)
def test_auto_compiles_where_each_rank_has_much_work(presets, images, ranks, expected):
    config = load_config(presets)
    learner = Learner(config, Registry(), classes=2, tasks=1)
    activations = images * config.stream.repeats * crops_per_arrival(learner) * bytes_per_crop(learner, 2)
    with patch.object(compiling, "_obstacle", return_value=None):
        assert compiling.compiles("auto", on_gpus(ranks), activations) == expected


def test_without_a_c_compiler_the_cause_is_named(tiny):
    missing = torch._inductor.config.patch({"cpp.cxx": ("/no/such/compiler",)})
    with missing, pytest.raises(UserError, match=r"cannot compile here: .*C\+\+ compiler"):
        tiny.train("train.compile=true")


def test_a_backward_pass_that_does_not_compile_falls_back_too():
    def broken(*_):
        raise RuntimeError("No kernel for this.")

    layer = torch.nn.Linear(3, 1)
    backend = aot_autograd(fw_compiler=nop, bw_compiler=broken)
    with torch.compiler.set_stance(force_backend=backend):
        compiling.CompiledBackbone(torch.nn.Sequential(layer), may_fall_back=True)(torch.ones(2, 3)).sum().backward()
    assert layer.weight.grad.tolist() == [[2, 2, 2]]


def test_one_node_that_cannot_compile_makes_all_ranks_eager(messages):
    ranks = on_gpus(2)
    ranks.all_max = lambda _: [1]
    with patch.object(compiling, "_obstacle", return_value=None):
        assert not compiling.compiles("auto", ranks, 1e20)
    assert "another rank's node" in messages.text


@pytest.mark.gpu
def test_auto_trains_eagerly_where_the_compiler_does_not_start(tiny, messages):
    def broken(*_):
        raise RuntimeError("Failed to find C compiler.")

    with patch.object(compiling, "COMPILE_FROM", 0), torch.compiler.set_stance(force_backend=broken):
        assert tiny.train("train.device=cuda").finished
    assert "so the run is eager: Failed to find C compiler." in messages.text
