import copy

import pytest
import torch
from torch import nn

from ucl_dist.config.schema import Optimizer
from ucl_dist.engine.optimiser import Optimiser, learning_rate

LARS = Optimizer(name="lars", lr=0.01, eta=0.005, weight_decay=1e-4, momentum=0.9)


def test_lars_gives_the_known_weights():
    model = nn.ParameterList([torch.tensor([[1.0, -2.0], [0.5, 3.0]], dtype=torch.float64)])
    optimiser = Optimiser(LARS, model)
    gradients = [[[40.0, 10.0], [-20.0, 5.0]], [[0.1, 0.2], [-0.3, 0.05]]]
    weights = [
        [[0.9836222027707275, -2.004094357182439], [0.5081888576702456, 2.9979526576312177]],
        [[0.9678812016421795, -2.009777274552277], [0.5185583213846089, 2.995607051546656]],
    ]
    for gradient, weight in zip(gradients, weights, strict=True):
        model[0].grad = torch.tensor(gradient, dtype=torch.float64)
        optimiser.step(0.01)
        torch.testing.assert_close(model[0].data, torch.tensor(weight, dtype=torch.float64), rtol=1e-12, atol=0)


def test_lars_neither_scales_nor_decays_vectors_and_zero_norms():
    model = nn.ParameterList([torch.ones(2), torch.zeros(2, 2), torch.ones(2, 2)])
    for parameter, gradient in zip(model, (100.0, 100.0, 0.0), strict=True):
        parameter.grad = torch.full_like(parameter, gradient)
    Optimiser(LARS, model).step(0.01)
    assert [parameter.unique().item() for parameter in model] == pytest.approx([0, -1, 1], abs=1e-7)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_fused_updates_are_plain_sgds_for_any_layout_and_for_weights_that_join_late(momentum, device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 7, 1), nn.Linear(7, 2))
    plain = copy.deepcopy(model.to(device, torch.float64))
    optimiser = Optimiser(Optimizer(momentum=momentum, weight_decay=0.1), model.to(memory_format=torch.channels_last))
    oracle = torch.optim.SGD(plain.parameters(), 0.5, momentum, weight_decay=0.1, foreach=False)
    for count in (2, 4, 6, 3):
        for ours, theirs in [*zip(model.parameters(), plain.parameters(), strict=True)][:count]:
            theirs.grad = torch.randn_like(theirs)
            ours.grad = theirs.grad.clone()
        optimiser.step(0.5)
        oracle.step()
        oracle.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def test_the_rate_warms_up_then_follows_a_cosine():
    spec = Optimizer(lr=1, schedule="cosine", warmup=0.2)
    rates = [learning_rate(spec, done, 10) for done in range(10)]
    assert rates[:3] == [0.5, 1, 1]
    assert rates[6] == pytest.approx(0.5)
    assert 0 < rates[9] < 0.04


def test_offline_schedules_restart_with_each_task(tiny):
    rates = [line["lr"] for line in tiny.train("folder_split", "optimizer.schedule=cosine").metrics()]
    assert rates[:6] == rates[6:12] == rates[12:] == sorted(rates[:6], reverse=True)
    assert rates[5] < rates[0]


@pytest.mark.parametrize("key", ["clip", "clip_each"])
def test_gradients_are_clipped_as_torch_clips_them(key):
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).double()
    model.weight.grad, model.bias.grad = 5 * torch.ones(2, 3).double(), 0.1 * torch.ones(2).double()
    expected = copy.deepcopy(model)
    expected.weight.grad, expected.bias.grad = model.weight.grad.clone(), model.bias.grad.clone()
    for some in [expected.parameters()] if key == "clip" else expected.parameters():
        torch.nn.utils.clip_grad_norm_(some, 1)
    torch.optim.SGD(expected.parameters(), 0.5).step()
    Optimiser(Optimizer(weight_decay=0, **{key: 1}), model).step(0.5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_muon_is_pytorchs_on_the_matrices_and_adamw_on_the_rest():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(6, 20)).to(memory_format=torch.channels_last)
    spec = Optimizer(name="muon", momentum=0.95, weight_decay=0.5)
    optimiser = Optimiser(spec, model)
    start = [(weight.flatten(1) if weight.ndim > 1 else weight).detach().clone() for weight in model.parameters()]
    twins = [nn.Parameter(weight.clone()) for weight in start]
    oracles = [
        torch.optim.Muon(twins[::2], 0.1, weight_decay=0.5, momentum=0.95, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(twins[1::2], 0.1, (0.95, 0.999), weight_decay=0),
    ]
    for step in range(4):
        for weight, twin in zip(model.parameters(), twins, strict=True):
            weight.grad = torch.randn_like(weight)
            twin.grad = weight.grad.reshape(twin.shape).clone()
        optimiser.step(0.1)
        for oracle in oracles:
            oracle.step()
        if step == 1:
            state = optimiser.state_dict()
            optimiser = Optimiser(spec, model)
            optimiser.load_state_dict(state)
    for weight, twin, before in zip(model.parameters(), twins, start, strict=True):
        # PyTorch's works in bf16.
        assert (weight.reshape(twin.shape) - twin).norm() < (0.02 if twin.ndim > 1 else 1e-5) * (twin - before).norm()
