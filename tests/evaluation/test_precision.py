"""The precision that images are scored and embedded in."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import ucl_dist
from tests.tiny import rescore
from ucl_dist.cli import main
from ucl_dist.engine import checkpoints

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
