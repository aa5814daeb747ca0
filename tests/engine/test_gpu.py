"""`make gpu-check` runs these."""

import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch

from tests.engine.test_invariants import METHODS
from tests.tiny import PRECISE, assert_same_run, final_state, losses
from ucl_dist.config.schema import Model
from ucl_dist.data import pixels
from ucl_dist.engine.learner import place
from ucl_dist.errors import UserError
from ucl_dist.models.resnet import ResNet

pytestmark = pytest.mark.gpu
GPU = "train.device=cuda"


@pytest.mark.parametrize("method", METHODS, ids=" ".join)
def test_a_gpu_gives_the_run_of_a_cpu(tiny, method):
    words = [*method, *PRECISE, "stream.epochs=1"]
    assert_same_run(tiny.train(*words), tiny.train(*words, GPU, name="gpu"), exact=False)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS, ids=" ".join)
def test_mixed_precision_trains_and_resumes(tiny, method, precision):
    words = [*method, GPU, f"train.precision={precision}"]
    tiny.train(*words, "train.stop_after=7")
    run = tiny.train(*words)
    assert np.isfinite(losses(run)).all()
    assert not all(line.get("overflowed") for line in run.metrics())


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "method", [("mcc", "model.bn_views=2", "train.micro_batch=8"), ("folder_split", "cassle", "atd")], ids=" ".join
)
def test_three_ranks_give_the_run_of_one(tiny, pool, method):
    words = [*method, *PRECISE]
    alone = tiny.train(*words, "train.micro_batch=null")
    assert_same_run(alone, tiny.train(*words, GPU, name="three", on=pool(3)), exact=False)


def test_an_overflow_skips_every_update_of_its_step(tiny):
    with tiny.trainer("folder_split", "byol", "atd", "si", GPU, "train.precision=fp16") as run:
        run.run(8)
        scaler = run.trainer.ranks.accelerator.scaler
        scaler.update(2.0**100)
        before = {name: value.clone() for name, value in run.trainer.state_dict().items()}
        run.run()
        changed = {name for name, value in run.trainer.state_dict().items() if not torch.equal(value, before[name])}
        assert run.outcomes[-1].overflowed
        assert scaler.get_scale() == 2.0**99
        assert {name for name in changed if "running_" not in name} == {"trainer/scaler"}


def test_fp16_gradients_reach_strategies_unscaled(tiny):
    norms = [
        tiny.train("folder_split", GPU, f"train.precision={p}", name=p).metrics()[0]["gradient_norm"]
        for p in ("fp16", "fp32")
    ]
    assert norms[0] == pytest.approx(norms[1], rel=0.2)


def test_pixels_from_the_host_are_those_that_stay_on_the_device(tiny):
    resident = tiny.train(GPU, *PRECISE)
    with patch.object(pixels, "RESIDENT_BYTES", 0):
        assert_same_run(resident, tiny.train(GPU, *PRECISE, name="streamed"), exact=False)


@pytest.mark.parametrize(("method", "expected"), [(("mcc", "memory.capacity=8"), 1), (("folder_split", "lump"), 0)])
def test_the_host_waits_for_the_device_only_to_evict(tiny, method, expected):
    with tiny.trainer(*method, GPU) as run, warnings.catch_warnings(record=True) as caught:
        run.run(7 if expected else 3)
        warnings.simplefilter("always")
        caught.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run.run(2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert len([one for one in caught if "called a synchronizing" in str(one.message)]) == expected


@pytest.mark.parametrize("keys", [(), ("model.bn_views=2",), ("model.bn_views=2", "train.micro_batch=20")], ids=str)
def test_compiling_changes_nothing(tiny, keys):
    torch.compiler.reset()
    words = [GPU, *PRECISE, *keys]
    assert_same_run(tiny.train(*words), tiny.train(*words, "train.compile=true", name="compiled"), exact=False)


def test_the_last_crops_of_a_huge_step_fare_as_the_first():
    """The stem's output has more than 2**31 elements here, as in Seq-ImageNet-100's step."""
    if torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs 45 GB of free GPU memory")
    torch.compiler.reset()
    network = ResNet(Model(stem="imagenet", blocks=1))
    place(network, torch.device("cuda"), torch.float32)
    for call in (network, torch.compile(network, dynamic=False)):
        tile = torch.randn(100, 3, 224, 224, device="cuda", dtype=torch.bfloat16)
        crops = tile.repeat(28, 1, 1, 1).contiguous(memory_format=torch.channels_last).requires_grad_()
        with torch.autocast("cuda", torch.bfloat16), torch.backends.cudnn.flags(enabled=True, benchmark=False):
            features = call(crops).float()
            (features * torch.randn_like(features[:100]).repeat(28, 1)).sum().backward()
        for values in (features.detach(), crops.grad):
            first, last = values[:100].float(), values[-100:].float()
            assert (first - last).norm() < 0.2 * first.norm()
    torch.cuda.empty_cache()


def test_running_out_of_memory_names_keys_that_fit(tiny):
    words = [GPU, "data.size=128", "model.width=64", "stream.batch=20", "views.count=20", "train.stop_after=4"]
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(6e9 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(UserError, match="ran out of memory") as caught:
            tiny.train(*words)
        keys = [word for word in str(caught.value).split() if "=" in word]
        del caught
        assert "learner/backbone.conv1.weight" in final_state(tiny.train(*words, *keys, name="smaller"))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
