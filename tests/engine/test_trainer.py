import os
import re
import sys
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from tests.tiny import PRECISE, assert_same_run, losses
from ucl_dist.config import load_config
from ucl_dist.config.schema import Train
from ucl_dist.engine import ranks
from ucl_dist.engine.footprint import bytes_per_crop, out_of_memory, repays_compiling
from ucl_dist.engine.learner import Learner
from ucl_dist.errors import UserError
from ucl_dist.registry import Registry


def forward_rows(run):
    rows = []
    run.learner.backbone.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0]))
    return rows


@pytest.mark.parametrize(
    ("method", "crops"), [(("mcc",), 40), (("folder_split", "der"), 15), (("folder_split", "replay"), 20)], ids=str
)
def test_stream_and_replay_go_through_one_channels_last_pass(tiny, method, crops):
    with tiny.trainer(*method) as run:
        run.run(3)
        passes = forward_rows(run)
        run.run()
        assert [len(rows) for rows in passes] == [crops] == [run.outcomes[-1].crops]
        assert passes[0].is_contiguous(memory_format=torch.channels_last)


def test_rehearsal_repeats_a_batch_with_fresh_views_and_fresh_draws(tiny):
    with tiny.trainer("stream.repeats=3") as run:
        run.run(12)
        passes = forward_rows(run)
        run.run(3)
    steps = run.steps[-3:]
    assert len({tuple(step.crops["main"].ids[:5]) for step in steps}) == 1
    assert len({tuple(step.crops["main"].ids[5:]) for step in steps}) == 3
    assert not any(set(step.crops["main"].ids[5:]) & set(step.arrivals) for step in steps)
    assert len(torch.cat(passes).flatten(1).unique(dim=0)) == 3 * 40
    assert len(run.steps[0].crops["main"].ids) == 5


def test_the_steps_are_the_plans_whatever_the_memory(tiny):
    for capacity in (2, 1000):
        results = tiny.train(f"memory.capacity={capacity}", name=str(capacity)).results()
        assert results["steps"] == 9 * 2


def test_bf16_runs_the_backbone_low_and_the_loss_in_fp32(tiny):
    with tiny.trainer("train.precision=bf16") as run:
        seen = []
        run.learner.backbone.layer1.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
        step = run.run(3)
        assert set(seen) == {torch.bfloat16}
        assert step.embeddings.dtype == run.outcomes[-1].values["loss.tcr"].dtype == torch.float32
    assert float(run.outcomes[0].values["loss"]) == pytest.approx(losses(tiny.train())[0], rel=0.1)


@pytest.mark.xdist_group("pool")
def test_bf16_on_two_ranks_starts_as_on_one(tiny, pool):
    words = ["train.precision=bf16", "stream.per_task=2", "optimizer.lr=1e-6"]
    np.testing.assert_allclose(losses(tiny.train(*words, on=pool(2))), losses(tiny.train(*words, name="one")), rtol=0.1)


def agreed_precision():
    newer = os.environ["RANK"] == "0"
    with (
        patch.multiple(torch.cuda, is_available=lambda: True, is_bf16_supported=lambda **_: newer),
        patch.multiple(ranks, _join=lambda _, join=ranks._join: join(False), check_cuda_p2p_ib_support=lambda: True),
        patch.object(ranks, "Accelerator", side_effect=lambda **options: sys.exit(options["mixed_precision"])),
        pytest.raises(SystemExit) as chosen,
    ):
        ranks.Ranks(Train())
    return chosen.value.code


@pytest.mark.xdist_group("pool")
def test_ranks_with_different_gpus_take_one_precision(pool):
    assert pool(2).run(agreed_precision) == ["fp16", "fp16"]


def test_fp16_on_a_cpu_is_refused(tiny):
    with pytest.raises(UserError, match="needs a GPU"):
        tiny.train("train.precision=fp16")


def test_accelerates_variables_do_not_scale_the_gradient(tiny, monkeypatch):
    plain = losses(tiny.train("folder_split"))
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "4")
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert losses(tiny.train("folder_split", name="other")) == plain


def test_the_gradient_cosine_is_that_of_consecutive_steps(tiny):
    with tiny.trainer("train.gradient_cosine=true") as run:
        seen = []
        run.learner.objective.adjust_gradients = lambda step: seen.append(
            torch.cat([p.grad.flatten() for p in step.learner.backbone.parameters()])
        )
        run.run(2)
    assert "gradient_cosine" not in run.outcomes[0].values
    torch.testing.assert_close(run.outcomes[1].values["gradient_cosine"], torch.cosine_similarity(*seen, dim=0))


@pytest.mark.parametrize("method", [("mcc",), ("folder_split", "lump", "cassle")], ids=" ".join)
def test_one_graph_of_the_backbone_and_two_of_the_views_serve_all_steps_and_tasks(tiny, method):
    graphs = []
    torch.compiler.reset()

    def count(graph, _):
        graphs.append(graph)
        return graph

    with torch.compiler.set_stance(force_backend=count):
        compiled = tiny.train(*method, *PRECISE, "train.compile=true")
    assert len(graphs) == 3
    assert_same_run(compiled, tiny.train(*method, *PRECISE, name="eager"), exact=False)


@pytest.mark.parametrize(
    ("presets", "images", "expected"),
    [
        (["cifar10_seq"], 50_000, False),
        (["cifar10_split"], 200 * 50_000, True),
        (["cifar10_split", "small"], 200 * 50_000, False),
        (["core50_seq"], 120_000, True),
    ],
    ids=str,
)
def test_compiling_is_for_runs_with_much_work_whatever_their_images_size(presets, images, expected):
    assert repays_compiling(Learner(load_config(presets), Registry(), classes=2, tasks=1), images) == expected


def train_traced(tiny, words):
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend="aot_eager"):
        return tiny.train(*words, "train.compile=true", name="compiled")


@pytest.mark.xdist_group("pool")
def test_a_compiled_backbone_still_normalises_across_ranks(tiny, pool):
    words = ["model.bn_views=2", *PRECISE]
    assert_same_run(pool(2).run(train_traced, tiny, words)[0], tiny.train(*words), exact=False)


def collectives_of_a_step(tiny):
    with tiny.trainer("memory.policy=reservoir", "model.bn_views=2") as run:
        run.run(4)
        calls, originals = Counter(), {name: getattr(dist, name) for name in ("all_reduce", "all_gather", "broadcast")}

        def counted(name):
            return lambda *arguments, **options: (calls.update([name]), originals[name](*arguments, **options))[1]

        with patch.multiple(dist, **{name: counted(name) for name in originals}):
            run.run()
        layers = [m for m in run.learner.modules() if isinstance(m, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d)]
        return dict(calls), len(layers)


@pytest.mark.xdist_group("pool")
def test_a_step_has_two_collectives_a_layer_and_four_more(tiny, pool):
    calls, layers = pool(2).run(collectives_of_a_step, tiny)[0]
    # Features and embeddings are gathered, and on a CPU the weights' gradients. The features' gradient is reduced.
    assert calls == {"all_reduce": 2 * layers + 1, "all_gather": 3}


def host_reads(tiny, method):
    """For each step, the calls that would wait for a GPU."""
    waiting = {"item", "tolist", "cpu", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
    counts = []

    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            counts[-1] += func.__name__ in waiting
            return func(*args, **(kwargs or {}))

    with tiny.trainer(*method) as run:
        run.run(4)
        for _ in range(4):
            counts.append(0)
            with Counting():
                run.run()
    return counts


@pytest.mark.parametrize(
    ("method", "counts"),
    [(("mcc", "memory.capacity=8"), [0, 1, 0, 1]), (("folder_split", "lump", "atd", "cassle", "si"), [0] * 4)],
    ids=str,
)
def test_only_an_eviction_makes_a_step_wait_for_the_device(tiny, method, counts):
    assert host_reads(tiny, method) == counts


def test_micro_batches_hold_the_activations_of_one_group(tiny):
    def stored_bytes(*keys):
        kept = []
        with tiny.trainer("model.bn_views=1", "data.size=32", *keys) as run:
            with torch.autograd.graph.saved_tensors_hooks(lambda x: (kept.append(x.nbytes), x)[1], lambda x: x):
                run.run()
            return sum(kept), bytes_per_crop(run.learner, 4)

    whole, estimate = stored_bytes()
    assert whole > 20 * estimate
    assert stored_bytes("train.micro_batch=5")[0] < whole / 4


def test_the_advice_on_running_out_of_memory_is_a_config_that_runs(tiny):
    with tiny.trainer() as run:
        advice = str(out_of_memory(run.learner, run.trainer.encoding, 40 * bytes_per_crop(run.learner, 4)))
    keys = re.findall(r"[\w.]+=\d+", advice)
    assert keys == ["model.bn_views=2", "train.micro_batch=20"]
    assert tiny.train(*keys).finished
