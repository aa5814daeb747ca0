import os
import sys
from collections import Counter
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from tests.tiny import losses
from ucl_dist.config.schema import Train
from ucl_dist.engine import ranks
from ucl_dist.engine.cropping import Cropper
from ucl_dist.engine.footprint import bytes_per_crop
from ucl_dist.engine.readback import Readback
from ucl_dist.runtime.errors import UserError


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


def test_a_crop_that_several_sets_use_is_made_once_and_is_the_same(tiny):
    with tiny.trainer("folder_split", "lump", "atd", "train.precision=fp64") as run:
        run.run(4)
        with patch.object(Cropper, "render", autospec=True, side_effect=Cropper.render) as render:
            step = run.run()
        assert [len(call.args[1]) for call in render.call_args_list] == [20]
        main, stream, replay = (step.crops[name] for name in ("main", "atd_stream", "atd_replay"))
        make = partial(run.trainer.encoding.cropper.make, iteration=7, dtype=torch.float64, size=16)
        own, other = (make([crops], np.arange(10))[0] for crops in (stream, replay))
        share, rows = main.blend[1], np.random.default_rng(0).permutation(30)[:23]
        expected = torch.cat([share * own + (1 - share) * other, own, other])
        torch.testing.assert_close(make([main, stream, replay], rows)[0], expected[rows])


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
        patch.object(ranks, "_take_gpu", return_value="gloo"),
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


def collectives_of_a_step(tiny):
    with tiny.trainer("memory.policy=reservoir", "model.bn_views=2") as run:
        run.run(4)
        calls, originals = Counter(), {name: getattr(dist, name) for name in ("all_reduce", "all_gather", "broadcast")}
        gather = ranks._all_gather

        def counted(name):
            return lambda *arguments, **options: (calls.update([name]), originals[name](*arguments, **options))[1]

        with (
            patch.multiple(dist, **{name: counted(name) for name in originals}),
            patch.object(ranks, "_all_gather", side_effect=gather) as gathers,
        ):
            run.run()
        calls["all_gather"] += gathers.call_count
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
            with Counting(), patch.object(Readback, "wait", lambda readback: readback._copy.cpu()):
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
