"""Adapters, and averaging weights with or without them."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import ucl_dist
from tests.objectives.test_mae import vit
from tests.strategies.test_authors import normal
from tests.tiny import final_state
from ucl_dist.engine import checkpoints
from ucl_dist.experiments.runs import Run
from ucl_dist.models import lora
from ucl_dist.runtime.errors import UserError

OFFLINE = ("folder_split", "train.precision=fp64", "stream.epochs=1", "stream.repeats=1", "stream.per_task=9")


def network():
    made = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Tanh(), nn.Flatten(), nn.Linear(16, 5)).double()
    for seed, weight in enumerate(made.parameters()):
        weight.data = normal(seed, *weight.shape) / 3
    return made


def adapted(made):
    for seed, layer in enumerate(made.modules()):
        if name := lora.weight_name(layer):
            lora.adapt(layer, name, 2, 1.5)
            layer.lora_a.data, layer.lora_b.data = (normal(seed, *x.shape) / 3 for x in (layer.lora_a, layer.lora_b))
    return made


def summary(made, adapters):
    loss = made(normal(20, 6, 3, 4, 4)).sin().sum()
    return [loss.item(), *(float(g.flatten() @ normal(21, g.numel())) for g in torch.autograd.grad(loss, adapters))]


def test_an_output_and_its_gradients_are_pefts():
    """These are from github.com/huggingface/peft at its release 0.22.0, with r=2 and lora_alpha=3, in fp64."""
    expected = [-0.9133396244108516, -11.813654880400964, -5.326880475507021, 6.9515871232684106, -6.517408942205815]
    made = adapted(network())
    adapters = [weight for name, weight in made.named_parameters() if "lora" in name]
    assert summary(made, adapters) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("library", ["timm", "torchvision", "ViTModel"])
def test_every_adapter_of_a_vit_learns_and_merges_into_the_plain_network(library):
    plain, crops = vit(library).double(), normal(0, 2, 3, 16, 16)
    made = adapted(copy.deepcopy(plain))
    adapters = [weight for name, weight in made.named_parameters() if "lora" in name]
    assert all(gradient.any() for gradient in torch.autograd.grad(made(crops).sin().sum(), adapters))
    assert not torch.allclose(plain(crops), made(crops))
    for state in lora.merged(made).state_dict(), lora.carried_over(made.state_dict(), plain.state_dict()):
        other = copy.deepcopy(plain)
        other.load_state_dict(state)
        torch.testing.assert_close(other(crops), made(crops))
    made.load_state_dict(made.state_dict())


@pytest.mark.parametrize("method", ["simsiam", "dino"])
def test_only_adapters_train_and_every_saved_encoder_is_the_plain_backbone(tiny, method):
    run = tiny.train(*OFFLINE, method, "lora", "strategies.lora.rank=2", "optimizer.lr=0.01")
    start, last = (checkpoints.read(run.encoder(name))[0] for name in ("untrained", "task-002"))
    assert start.keys() == last.keys()
    assert not [name for name in last if "lora" in name]
    assert torch.equal(start["bn1.weight"], last["bn1.weight"])
    change = (last["layer4.0.conv2.weight"] - start["layer4.0.conv2.weight"]).flatten(1)
    assert torch.linalg.matrix_rank(change, rtol=1e-6) == 2

    state, prefix = final_state(run), "learner/objective.teacher.0." if method == "dino" else "learner/backbone."
    base, a, b = (state[f"{prefix}conv1.{name}"] for name in ("weight", "lora_a", "lora_b"))
    encoder = ucl_dist.load_encoder(ucl_dist.export(run.path))
    assert encoder.description.methods is None
    np.testing.assert_allclose(encoder.backbone.conv1.weight, base + 4 * (b @ a).reshape(base.shape), 1e-6)


def test_only_the_named_layers_are_adapted(tiny):
    with tiny.trainer("lora", "strategies.lora.layers=4.*conv2") as run:
        trained = [name for name, weight in run.learner.backbone.named_parameters() if weight.requires_grad]
    assert trained == ["layer4.0.conv2.lora_a", "layer4.0.conv2.lora_b"]
    with pytest.raises(UserError, match="no trained linear layer"):
        tiny.train("lora", "strategies.lora.layers=qkv")


@pytest.mark.parametrize(
    ("first", "then"), [((), ("lora",)), (("lora",), ("finetune",)), (("lora",), ("strategies.lora.rank=3",))]
)
def test_a_branch_may_add_drop_or_change_adapters(tiny, first, then, without_reports):
    parent = tiny.train(*OFFLINE, "byol", *first, "optimizer.lr=0.01")
    config = ucl_dist.branch_config(parent.path, 0, *then, "optimizer.lr=1e-12")
    branch = Run(ucl_dist.train(config))
    before, after = (ucl_dist.load_encoder(*one).backbone.conv1.weight for one in ((parent.path, 0), (branch.path, 2)))
    torch.testing.assert_close(after, before, rtol=0, atol=1e-9)
    assert branch.metrics()[-4]["loss"] == pytest.approx(parent.metrics()[2]["loss"], rel=1e-9)


def test_an_update_judges_and_ships_the_merged_encoder(tiny):
    with tiny.trainer("folder_split", "adapt", "lora", "train.precision=fp64") as run:
        before, start = copy.deepcopy(run.trainer.state_dict()), run.learner.encoder.state_dict()
        run.run(2)
        assert not torch.equal(run.learner.encoder.layer4[0].conv2.weight, start["layer4.0.conv2.weight"])
        torch.testing.assert_close(run.learner.encoder_in(before).state_dict(), start, rtol=0, atol=0)
    assert len(tiny.train("folder_split", "adapt", "lora").results()["verdicts"]) == 3


@pytest.mark.parametrize("method", ["simsiam", "dino lora"])
def test_merge_ends_a_task_with_the_average_of_its_weights_and_the_last_tasks(tiny, method):
    def state():
        kept = lora.merged(run.learner).state_dict()
        return {name: x.clone() for name, x in kept.items() if name.startswith(("backbone.", "objective."))}

    with tiny.trainer(*OFFLINE, *method.split(), "merge", "strategies.merge.share=0.25") as run:
        trained = []
        run.learner.objective.end_task = lambda *_: trained.append(state())
        last = None
        for _ in range(3):
            run.finish_task()
            for name, value in state().items():
                is_kept = last is None or name in ("objective.centre", "objective.steps")
                expected = trained[-1][name] if is_kept else 0.25 * last[name] + 0.75 * trained[-1][name]
                torch.testing.assert_close(value, expected, rtol=0, atol=1e-14, msg=name)
            last = state()
        assert not torch.equal(last["backbone.conv1.weight"], trained[-1]["backbone.conv1.weight"])
