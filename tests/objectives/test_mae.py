"""An objective's own pass over crops, and MAE as its user."""

from pathlib import Path

import pytest
import torch

import ucl_dist
from tests.strategies.test_authors import normal
from tests.tiny import VIT, losses
from ucl_dist.data.views.draws import Draws
from ucl_dist.engine.learner import Learner
from ucl_dist.experiments.registry import Registry
from ucl_dist.models.tokens import Tokens
from ucl_dist.runtime.errors import UserError

pytest.importorskip("timm")


def filled(*words):
    """A small MAE whose weights are fixed numbers, with crops and their draws."""
    keys = ["data.size=16", "model.projector_hidden=64", "objective.depth=2", *VIT, "model.args.depth=2", *words]
    learner = Learner(ucl_dist.load_config("cifar10_split", "mae", *keys), Registry(), 2, 2).double()
    for seed, (_, weight) in enumerate(sorted(learner.named_parameters())):
        weight.data = normal(seed, *weight.shape) / 4
    return learner, normal(100, 3, 3, 16, 16).requires_grad_(), Draws(torch.arange(3), "test")


def summary(loss, crops, mask_token):
    gradients = torch.autograd.grad(loss, [crops, mask_token])
    return [loss.item(), *(float(g.flatten() @ normal(101, g.numel())) for g in gradients)]


# From github.com/facebookresearch/mae at efb2a8062c20, with these weights and masks, in fp64.
EXPECTED = {
    "objective.normalised=true": [1.8356736908208697, -0.028401570458380977, 0.012413489302113178],
    "objective.normalised=false": [1.828599644733578, 0.023044956078106478, 0.015034900237419407],
    "objective.masked=0.4": [1.9427965754202643, 0.004848347664683211, 0.03180650407330196],
}


@pytest.mark.parametrize("key", EXPECTED)
def test_the_loss_and_its_gradients_are_the_authors(key):
    learner, crops, draws = filled(key)
    _, values = learner.objective.encode(learner.backbone, crops, draws)
    assert summary(values["error"].mean(), crops, learner.objective.mask_token) == pytest.approx(EXPECTED[key], 1e-10)


def vit(library):
    if library == "torchvision":
        from torchvision.models import VisionTransformer

        network = VisionTransformer(16, 4, 1, 2, 8, 16)
        network.heads = torch.nn.Identity()
        return network
    if library == "timm":
        import timm

        sizes = {"img_size": 16, "patch_size": 4, "embed_dim": 6, "depth": 1, "reg_tokens": 2, "dynamic_img_size": True}
        return timm.create_model("vit_tiny_patch16_224", num_classes=0, **sizes)
    pytest.importorskip("transformers")
    from ucl_dist.models.transformers_features import Features

    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return Features(library, {**sizes, "intermediate_size": 8})


@pytest.mark.parametrize("library", ["timm", "torchvision", "ViTModel", "Dinov2Model", "Dinov2WithRegistersModel"])
def test_a_vit_sees_exactly_the_patches_that_are_kept(library):
    network, crops = vit(library).double(), normal(0, 2, 3, 16, 16).requires_grad_()
    tokens, keep = Tokens(network), torch.tensor([[9, 2, 4], [0, 15, 7]])
    features, last = tokens(crops, keep)
    [gradient] = torch.autograd.grad((features * normal(1, *features.shape)).sum(), crops)
    assert [row.nonzero().flatten().tolist() for row in tokens.patches(gradient).any(-1)] == keep.sort()[0].tolist()
    assert torch.equal(last[:, 0], features)
    order = torch.randperm(16).expand(2, -1)
    torch.testing.assert_close(tokens(crops, order)[1][:, -16:], tokens(crops)[1][:, -16:][:, order[0]])
    assert torch.equal(tokens(crops)[0], network(crops))


def test_each_crop_and_each_step_has_a_mask_of_its_own(tiny, monkeypatch):
    masks, call = [], Tokens.__call__
    with tiny.trainer("mae", "finetune", "views.count=2") as run:
        monkeypatch.setattr(
            Tokens, "__call__", lambda self, x, keep: (masks.extend(keep.tolist()), call(self, x, keep))[1]
        )
        run.run(2)
    assert len(set(map(tuple, masks))) == len(masks) == 20


def test_it_learns_to_predict_masked_patches(tiny):
    words = ["folder_split", "mae", "data.tasks=1", "stream.per_task=8", "stream.batch=8", "stream.epochs=150"]
    words += ["views.area=[1,1]", "views.ratio=[1,1]", "views.flip=0", "objective.masked=0.5", "optimizer.lr=0.01"]
    words += ["data.size=8", "model.args.patch_size=2"]
    errors = losses(tiny.train(*words))
    assert sum(errors[-5:]) / 5 < 0.85  # predicting zeros gives 11 / 12


CARELESS = """
import torch
from ucl_dist.objectives.objective import Objective

class Careless(Objective):
    def encode(self, backbone, crops, draws):
        return backbone({}), {{}}

OBJECTIVES = {{"careless": Careless}}
"""


@pytest.mark.parametrize(
    ("crops", "reason"), [("crops * torch.rand_like(crops)", "is random"), ("crops - crops.mean(0)", "mixes images")]
)
def test_a_pass_that_would_depend_on_the_ranks_is_refused(tiny, crops, reason):
    Path("mine.py").write_text(CARELESS.format(crops))
    with pytest.raises(UserError, match=f"as the objective careless encodes with it, {reason}"):
        tiny.train("folder_split", "careless", "plugins=[mine.py]")


def test_a_backbone_without_tokens_is_refused(tiny):
    with pytest.raises(UserError, match="no plain ViT"):
        tiny.train("mae", "model.backbone=timm/resnet10t", "model.args.patch_size=null")
