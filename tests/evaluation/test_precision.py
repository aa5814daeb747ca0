"""The precision that images are scored and embedded in."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import ucl_dist
from tests.tiny import rescore
from ucl_dist.cli import main
from ucl_dist.engine import checkpoints
from ucl_dist.engine.cpu import LinearAsConvolution

VIT = ["model.backbone=timm/vit_tiny_patch16_224", "model.args={depth: 1, embed_dim: 24}", "stream.per_task=5"]


@contextmanager
def products():
    """How each linear layer in evaluation mode has computed: its type, and whether TF32 was allowed."""
    seen = set()

    def note(module, _, output):
        if isinstance(module, nn.Linear) and not module.training and output.is_cuda:
            seen.add((output.dtype, torch.backends.cuda.matmul.fp32_precision == "tf32"))

    with nn.modules.module.register_module_forward_hook(note):
        yield seen


def embedded(run, source, *keys):
    return dict(np.load(ucl_dist.embed(run.path, source, "out.npz", *keys, task="last")))


def distance(one, other):
    return np.linalg.norm(one["features"] - other["features"]) / np.linalg.norm(other["features"])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_gpu_scores_and_embeds_a_vit_on_its_tensor_cores(tiny, precision):
    pytest.importorskip("timm")
    before = torch.backends.cuda.matmul.fp32_precision
    with products() as seen:
        run = tiny.train(*VIT, "train.device=cuda", f"train.precision={precision}")
        again = rescore(run.path)
        found = embedded(run, tiny.root / "test")
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[run.results()["precision"]]
    assert seen == {(dtype, True)}
    assert torch.backends.cuda.matmul.fp32_precision == before  # losses and kNN keep all their bits
    assert again["knn"]["all_classes"]["accuracy"] == run.results()["knn"]["all_classes"]["accuracy"]
    assert distance(found, embedded(run, tiny.root / "test", "train.device=cpu")) < 0.03


def test_a_cpu_scores_and_embeds_in_fp32_unless_embed_is_told_otherwise(tiny):
    outputs = set()

    def note(module, _, output):
        if isinstance(module, nn.Conv2d) and not module.training:
            outputs.add(output.dtype)

    with nn.modules.module.register_module_forward_hook(note):
        run = tiny.train("train.precision=bf16", "stream.per_task=5")
        usual = embedded(run, tiny.root / "test", "train.device=cpu")
    assert outputs == {torch.float32}
    half = embedded(run, tiny.root / "test", "train.device=cpu", "train.precision=bf16")
    assert (usual["precision"], half["precision"], half["features"].dtype) == ("fp32", "bf16", np.float32)
    assert 1e-4 < distance(half, usual) < 0.05


def test_embed_writes_no_features_that_are_not_finite(tiny, capsys):
    run = tiny.train("stream.per_task=5")
    file = run.encoder(run.encoder_name("last"))
    weights, state = checkpoints.read(file)
    checkpoints.write_encoder(file, {name: 1e30 * weight for name, weight in weights.items()}, state)
    assert main(["embed", str(run.path), str(tiny.root / "test"), "--out", "out.npz"]) == 2
    assert "are not finite" in "".join(capsys.readouterr())
    assert not (tiny.folder / "out.npz").exists()


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    leading=st.lists(st.sampled_from([0, 1, 2, 5, 17]), max_size=3),
    inputs=st.sampled_from([1, 3, 24, 100]),
    outputs=st.sampled_from([1, 7, 96]),
    has_bias=st.booleans(),
    is_transposed=st.booleans(),
)
def test_a_linear_layer_as_a_convolution_gives_numpys_product(leading, inputs, outputs, has_bias, is_transposed):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((*leading, inputs), np.float32)
    x = np.asfortranarray(x) if is_transposed else x
    weight = rng.standard_normal((outputs, inputs), np.float32)
    bias = rng.standard_normal(outputs, np.float32) * has_bias
    with LinearAsConvolution():
        found = F.linear(torch.from_numpy(x), torch.tensor(weight), bias=torch.tensor(bias) if has_bias else None)
    np.testing.assert_allclose(found, x.astype(float) @ weight.T + bias, atol=1e-4)
    assert found.is_contiguous()  # a network may take a view of it


def test_a_cpu_embeds_a_vit_by_convolutions_and_gives_the_plain_networks_features(tiny):
    pytest.importorskip("timm")
    run = tiny.train(*VIT, "train.device=cpu")
    with FlopCounterMode(display=False) as counter:
        found = embedded(run, tiny.root / "test", "train.device=cpu")
    assert torch.ops.aten.addmm not in counter.get_flop_counts()["Global"]
    encoder = ucl_dist.load_encoder(run.path, task="last")
    with torch.no_grad():
        plain = encoder(encoder.preprocess([tiny.root / "test" / path for path in found["paths"]]))
    np.testing.assert_allclose(found["features"], plain, atol=1e-4)
