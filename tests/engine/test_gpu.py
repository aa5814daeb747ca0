"""`make gpu-check` runs these on a real GPU, and `make rehearse` on the simulated one."""

import gc
import re
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.engine.test_invariants import METHODS
from tests.tiny import PRECISE, assert_same_run, final_state, is_simulated, losses
from ucl_dist.config.schema import Model, Train
from ucl_dist.data.views import pixels
from ucl_dist.engine import batchnorm_kernels
from ucl_dist.engine.learner import place
from ucl_dist.engine.ranks import Ranks
from ucl_dist.engine.readback import Readback
from ucl_dist.models.resnet import ResNet
from ucl_dist.policies import similarity
from ucl_dist.runtime.errors import UserError

pytestmark = pytest.mark.gpu
GPU = "train.device=cuda"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS, ids=" ".join)
def test_mixed_precision_trains_and_resumes(tiny, method, precision):
    words = [*method, GPU, f"train.precision={precision}", "stream.epochs=1", "stream.per_task=10"]
    tiny.train(*words, "train.stop_after=3")
    run = tiny.train(*words)
    assert np.isfinite(losses(run)).all()
    assert not all(line.get("overflowed") for line in run.metrics())


@pytest.mark.xdist_group("pool")
@pytest.mark.parametrize(
    "method",
    [
        ("mcc", "model.bn_views=2", "train.micro_batch=8"),
        ("mcc", "model.stem=imagenet", "train.micro_batch=4"),
        ("folder_split", "cassle", "atd"),
    ],
    ids=" ".join,
)
def test_three_ranks_give_the_run_of_one(tiny, pool, method):
    words = [*method, *PRECISE, "stream.epochs=1", "stream.per_task=10"]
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


@pytest.mark.parametrize("method", [("mcc", "memory.capacity=8"), ("folder_split", "lump")], ids=" ".join)
def test_the_host_never_waits_for_the_device_to_run_dry(tiny, method):
    with tiny.trainer(*method, GPU) as run, warnings.catch_warnings(record=True) as caught:
        run.run(7 if "mcc" in method else 3)
        warnings.simplefilter("always")
        caught.clear()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run.run(2)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not [one for one in caught if "called a synchronizing" in str(one.message)]


def test_the_device_has_the_backward_pass_to_do_while_the_host_evicts(tiny):
    order = []
    with (
        tiny.trainer("mcc", "memory.capacity=8", GPU) as run,
        patch.object(similarity, "Readback", lambda tensor: (order.append("search"), Readback(tensor))[1]),
    ):
        run.run(7)
        order.clear()
        run.learner.backbone.conv1.weight.register_hook(lambda _: order.append("backward"))
        run.run()
    assert (order, len(run.memory)) == (["search", "backward"], 8)


@pytest.mark.parametrize("keys", [(), ("model.bn_views=2", "train.micro_batch=20")], ids=str)
def test_compiling_changes_nothing(tiny, keys):
    torch.compiler.reset()
    words = [GPU, *PRECISE, *keys]
    assert_same_run(tiny.train(*words), tiny.train(*words, "train.compile=true", name="compiled"), exact=False)


@pytest.mark.parametrize("keys", [(), ("model.bn_views=2",), ("train.micro_batch=12",)], ids=str)
def test_batch_norm_in_parts_for_32_bit_kernels_changes_nothing(tiny, keys):
    words = [*PRECISE, *keys, "stream.epochs=1", "stream.per_task=5"]
    with patch.object(batchnorm_kernels, "MOST_VALUES", 3000):  # five crops of the stem's output
        assert_same_run(tiny.train(*words), tiny.train(*words, GPU, name="parts"), exact=False)


def test_the_last_crops_of_a_huge_step_fare_as_the_first():
    """The stem's output has more than 2**31 elements here, as in Seq-ImageNet-100's step."""
    if is_simulated() or torch.cuda.mem_get_info()[0] < 45e9:
        pytest.skip("needs a real GPU, with 45 GB free")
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


@pytest.fixture
def memory_of():
    """Limits this process to that many more MiB."""

    def limit(mib):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + mib * 2**20) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


LARGE = (GPU, "data.size=64", "model.width=8", "views.count=20", "train.precision=fp32", "train.stop_after=3")


def test_a_run_recomputes_by_itself_only_if_it_must_and_the_result_stays(tiny, memory_of, messages):
    whole = tiny.train(*LARGE, name="whole")
    assert "recomputes activations" not in messages.text
    memory_of(255)
    fitted = tiny.train(*LARGE)
    assert "so it recomputes activations: train.micro_batch=" in messages.text
    np.testing.assert_allclose(losses(fitted), losses(whole), rtol=2e-2)  # a real GPU's fp32 is TF32


def test_a_step_that_cannot_fit_is_refused_before_the_dataset_is_read(tiny, memory_of):
    memory_of(64)
    with pytest.raises(UserError, match=r"200 crops .* does not fit: .* even with recomputation"):
        tiny.train(*LARGE)
    assert not (tiny.folder / "shards").exists()
    assert not (tiny.folder / "run").exists()


def test_running_out_of_memory_all_the_same_names_a_key_that_fits(tiny, memory_of):
    memory_of(255)
    with patch("ucl_dist.workflows.assembly.memory_bytes", return_value=2**40), pytest.raises(UserError) as caught:
        tiny.train(*LARGE)
    [key] = re.findall(r"train.micro_batch=\d+", str(caught.value))
    del caught
    memory_of(255)
    assert "learner/backbone.conv1.weight" in final_state(tiny.train(*LARGE, key))


def test_a_deterministic_run_repeats_bit_for_bit_and_the_next_is_fast_again(tiny):
    words = [GPU, "train.deterministic=true", "model.stem=imagenet"]
    assert_same_run(tiny.train(*words), tiny.train(*words, name="again"), exact=True)
    assert torch.are_deterministic_algorithms_enabled()
    assert not torch.backends.cudnn.benchmark
    Ranks(Train())
    assert not torch.are_deterministic_algorithms_enabled()
    assert torch.backends.cudnn.benchmark


def test_an_operator_that_cannot_be_repeated_is_named(tiny):
    (tiny.folder / "mine.py").write_text(
        "from torch import nn\n"
        "BACKBONES = {'mine': lambda _: nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(3), nn.Flatten())}"
    )
    with pytest.raises(UserError, match="no repeatable form of adaptive_avg_pool2d_backward"):
        tiny.train(GPU, "train.deterministic=true", "plugins=[mine.py]", "model.backbone=mine")


def test_a_job_of_one_task_starts_no_process_group(tiny, monkeypatch):
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with tiny.trainer(GPU) as run:
        run.run()
    assert not dist.is_initialized()
