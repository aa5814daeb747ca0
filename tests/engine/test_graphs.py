"""On the simulated GPU a graph is a recording of operators and addresses. Like a real one, it knows no Python."""

import gc
import logging
import re
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.test_invariants import METHODS
from tests.tiny import PRECISE, assert_same_run, is_simulated, losses
from ucl_dist.config.schema import Train
from ucl_dist.engine.graphs import library
from ucl_dist.engine.graphs.captured import Captured
from ucl_dist.engine.graphs.library import Graphs
from ucl_dist.engine.ranks import Ranks
from ucl_dist.models.heads import Head
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.gpu
# A task has five full batches and a short one, so its graphs are captured, proved and used.
WORDS = ["train.device=cuda", "data.tasks=2", "stream.batch=4", "stream.epochs=1", "stream.repeats=1"]


def with_graphs(tiny, words):
    """The run, what it said, and how often a graph stood for a call."""
    said = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: said.append(record.getMessage())
    library.log.addHandler(handler)
    with (
        patch.object(library, "EAGER_CALLS", 1),
        patch.object(Captured, "forward", autospec=True, side_effect=Captured.forward) as replays,
    ):
        run = tiny.train(*words, "train.graphs=true", name="graphs")
    library.log.removeHandler(handler)
    return run, "\n".join(said), replays.call_count


def without(tiny, words):
    return tiny.train(*words, "train.graphs=false")


@pytest.mark.parametrize("method", METHODS, ids=" ".join)
def test_a_gpu_with_graphs_gives_the_run_of_a_cpu(tiny, method):
    words = [*WORDS, *method, *PRECISE]
    run, said, replays = with_graphs(tiny, words)
    assert (said, replays > 0) == ("", not run.identity()["model.whitening"])  # a hook applies the map
    assert_same_run(run, tiny.train(*words, "train.device=cpu"), exact=False)


@pytest.mark.parametrize(
    "keys",
    [
        ("train.precision=bf16",),
        ("train.precision=fp16", "folder_split", "atd"),
        ("train.precision=bf16", "train.compile=true"),
        ("train.precision=fp32", "optimizer.name=muon", "optimizer.schedule=cosine", "strategies.average.window=0.5"),
        ("train.precision=fp32", "optimizer.name=adamw", "optimizer.schedule=cosine", "optimizer.clip=0.1"),
    ],
    ids=" ".join,
)
def test_a_run_with_graphs_is_the_run_without(tiny, keys):
    torch.compiler.reset()
    run, said, replays = with_graphs(tiny, [*WORDS, *keys])
    assert (said, replays > 0) == ("", True)
    np.testing.assert_allclose(
        losses(run), losses(without(tiny, [*WORDS, *keys])), rtol=1e-5 if is_simulated() else 0.1
    )


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "method",
    [("mcc", "model.bn_views=2"), ("folder_split", "supervised", "gss", "atd", "memory.capacity=2")],
    ids=" ".join,
)
def test_three_ranks_replay_graphs_between_their_collectives(tiny, pool, method):
    """The simulated GPU ends a process that captures a collective."""
    words = [*WORDS, *method, *PRECISE, "stream.per_task=16"]
    for run, said, replays in pool(3).run(with_graphs, tiny, words):  # noqa: B007
        assert (said, replays > 0) == ("", True)
    assert_same_run(run, without(tiny, words), exact=False)


PLUGIN = """
import os, torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Faulty(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, crops):
        maps = self.layers(crops)
        if self.training and torch.is_grad_enabled() and maps.is_cuda and os.environ.get("RANK", "1") == "1":
            maps = {}
        return maps.mean((2, 3))

BACKBONES = dict(faulty=Faulty)
"""
FAULTS = {
    # The step's seed is a Python number, so the graph keeps the one that it was captured with.
    "stale": ("maps * (2 + torch.initial_seed() % 997 / 997)", "gives another result than its eager form"),
    "waits": ("maps * (1 + 0 * float(maps.detach().sum()))", "cannot be captured: called a synchronizing"),
    "spoils": ("(torch.cuda.synchronize(), maps)[1]", "cannot be captured: "),
}


def faulty(tiny, expression):
    (tiny.folder / "faulty.py").write_text(PLUGIN.format(expression))
    return [*WORDS, *PRECISE, f"plugins=[{tiny.folder / 'faulty.py'}]", "model.backbone=faulty"]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_graph_that_fails_is_named_and_nothing_is_lost(tiny, fault):
    expression, message = FAULTS[fault]
    words = faulty(tiny, expression)
    run, said, replays = with_graphs(tiny, words)
    assert re.findall(r"graph of (.*)\n", said)[0].startswith(f"a backbone {message}")
    assert (said.count("CUDA graph"), replays > 0) == (1, True)  # the head and the update keep theirs
    assert_same_run(run, without(tiny, words), exact=False)


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize("fault", ["stale", "waits"])
def test_a_graph_that_fails_on_one_rank_is_dropped_by_all(tiny, pool, fault):
    words = faulty(tiny, FAULTS[fault][0])
    results = pool(3).run(with_graphs, tiny, words)
    assert all("graph of a backbone" in said for _, said, _ in results)
    assert_same_run(results[0][0], tiny.train(*words, "train.graphs=false", on=pool(3)), exact=False)


def test_by_default_graphs_take_in_no_layer_of_a_plug_in(tiny, messages):
    messages.set_level(logging.DEBUG, "ucl_dist")
    with patch("ucl_dist.engine.graphs.choice.FEWEST_STEPS", 0):
        tiny.train(*faulty(tiny, "maps"))
    assert set(re.findall(r"graph of (.*) is proved", messages.text)) == {"a head", "the update"}


@pytest.fixture
def head():
    """A head whose graph has been proved, and a count of its replays."""
    graphs = Graphs(Ranks(Train(device="cuda", precision="fp64")), memory=2**30)
    head = Head([4, 6, 3], None).to("cuda", torch.float64)
    with (
        graphs.serving(True),
        patch.object(Captured, "forward", autospec=True, side_effect=Captured.forward) as replays,
    ):
        for _ in range(library.EAGER_CALLS + 2):
            head(features()).sum().backward()
        assert replays.call_count == 1
        yield head


def features():
    return torch.randn(5, 2, 4, dtype=torch.float64, device="cuda", requires_grad=True)


def two_calls(head, run, x):
    return torch.autograd.grad((run(x) * run(2 * x).cos()).sum(), [x, *head.parameters()])


def two_backward_passes(head, run, x):
    output = run(x)
    first = torch.autograd.grad(output.square().sum(), head.parameters(), retain_graph=True)
    run(3 * x.cos()).sum().backward()
    return first + torch.autograd.grad(output.sin().sum(), head.parameters())


def a_penalty_on_the_gradient(head, run, x):
    [slope] = torch.autograd.grad(run(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), head.parameters())


def results_that_are_kept(head, run, x):
    kept = []
    for scale in (1, 2):
        output = run(x.sin() * scale + x)
        kept += [output, *torch.autograd.grad(output.cos().sum(), [x, *head.parameters()])]
    return kept


def checkpoints(head, run, x):
    losses = (checkpoint(run, x * scale, use_reentrant=False).cos().sum() for scale in range(1, 7))
    return [gradient for loss in losses for gradient in torch.autograd.grad(loss, head.parameters())]


def a_hook_on_a_weight(head, run, x):
    with head.layers[0].weight.register_hook(lambda gradient: gradient / 2):
        return two_backward_passes(head, run, x)


@pytest.mark.parametrize(
    "use",
    [two_calls, two_backward_passes, a_penalty_on_the_gradient, results_that_are_kept, checkpoints, a_hook_on_a_weight],
)
def test_a_method_may_use_a_captured_network_as_any_other(head, use):
    x = features()
    statistics = [buffer.clone() for buffer in head.buffers()]
    replayed = [*use(head, head, x), *map(torch.clone, head.buffers())]
    for buffer, contents in zip(head.buffers(), statistics, strict=True):
        buffer.copy_(contents)
    torch.testing.assert_close(replayed, [*use(head, head.compute, x), *head.buffers()])


@pytest.mark.parametrize(
    "change",
    [
        lambda layers: layers[1].eval(),
        lambda layers: setattr(layers[1], "eps", 1.0),
        lambda layers: setattr(layers[0].weight, "data", layers[0].weight.data.cos()),
        lambda layers: setattr(layers[0], "weight", nn.Parameter(layers[0].weight.data.cos())),
        lambda layers: layers.add_module("2", nn.Tanh()),
        lambda layers: layers[3].register_forward_hook(lambda _, __, output: output + torch.initial_seed() % 97),
    ],
)
def test_a_network_that_changes_after_the_proof_leaves_its_graph(head, change):
    change(head.layers)
    for step in range(library.EAGER_CALLS + 4):
        torch.manual_seed(step + 1 if step > library.EAGER_CALLS + 1 else 0)  # a proof would see nothing move
        x = features()
        output = head(x)
        output.sum().backward()
        torch.testing.assert_close(output, head.compute(x))


def test_a_second_backward_pass_through_a_network_that_has_changed_is_refused(head):
    loss = head(features()).sum()
    loss.backward(retain_graph=True)
    head.eval()
    with pytest.raises(UserError, match=r"train\.graphs=false"):
        loss.backward()


def test_a_network_that_draws_random_numbers_stays_eager_and_its_draws_stay(head):
    head.layers.add_module("2", nn.RReLU())
    for step in range(library.EAGER_CALLS + 3):
        x = features()
        outputs = []
        for run in (head, head.compute):
            torch.manual_seed(step)
            with patch("torch.nn.functional.rrelu", lambda x, *_: x * (1 + torch.rand(()).item())):
                outputs.append(run(x))
            outputs[-1].sum().backward()
        torch.testing.assert_close(*outputs)


def steps(network, count, memory=2**30, before=lambda: None):
    """The gradients of so many steps, and the graphs that served them."""
    graphs = Graphs(Ranks(Train(device="cuda", precision="fp64")), memory, any_layers=True)
    network.to("cuda", torch.float64)
    gradients = []
    for step in range(count):
        x = torch.linspace(0, 1 + step, 12, dtype=torch.float64, device="cuda").view(3, 4)
        with graphs.serving(True):
            before()
            output = graphs.run_pass("a network", network, None, network, x)
        gradients.append(torch.autograd.grad(output.sin().sum(), network.parameters(), allow_unused=True))
    return gradients, graphs


class Unusual(nn.Linear):
    """It reaches its bias through a list, and may keep a list of its outputs."""

    def __init__(self, keeps):
        super().__init__(4, 2)
        self.listed, self.keeps = [self.bias], keeps

    def forward(self, x):
        output = x @ self.weight.T + self.listed[0]
        if self.keeps:
            self.kept = [output]
        return output


@pytest.mark.parametrize("keeps", [False, True])
def test_a_layer_that_keeps_tensors_in_lists_loses_no_gradient(keeps):
    network = Unusual(keeps)
    torch.testing.assert_close(steps(network, 7)[0], steps(network, 7, memory=0)[0])


def test_a_weight_that_moves_never_comes_back_to_a_graphs_address():
    """The allocator hands an address out again on some ranks and not on others, and those would then capture alone."""
    network = nn.Linear(4, 2)
    with patch.object(Captured, "rehearse") as rehearse:
        steps(network, 20, before=lambda: setattr(network.weight, "data", network.weight.data * 0.9))
    assert not rehearse.called


def test_a_network_that_is_no_longer_called_is_let_go():
    network = nn.Linear(4, 2)
    _, graphs = steps(network, 7)
    alive = weakref.ref(network)
    del network
    for _ in range(2):
        assert alive()
        with graphs.serving(True):
            pass
    gc.collect()
    assert not alive()


def test_a_graph_that_would_take_the_memory_of_eager_steps_is_dropped(messages):
    steps(nn.Linear(4, 2), 5, memory=1)
    assert "which eager steps may need" in messages.text
