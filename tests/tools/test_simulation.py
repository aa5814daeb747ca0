"""The simulated GPU is as strict as a real one. On a real one, these show that it is no stricter."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(2),
        lambda x: x.numpy(),
        lambda x: x.long()[None] @ x.long()[:, None],
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x.new_empty(2**40),
    ],
)
def test_what_cuda_refuses_is_refused(mistake):
    with pytest.raises((RuntimeError, TypeError)):
        mistake(torch.ones(2, device="cuda"))


def errors_of_pytorchs_own_layer():
    ranks = Ranks(Train(device="cuda"))
    torch.manual_seed(0)
    x, upstream = torch.randn(2, 7, 3, 4, 4, dtype=torch.float64) * 2 + 1
    oracle = nn.BatchNorm2d(3).double()
    for parameter in oracle.parameters():
        nn.init.normal_(parameter)
    state = [tensor.detach().cuda() for tensor in (oracle.weight, oracle.bias, oracle.running_mean, oracle.running_var)]
    expected = oracle(x.requires_grad_())
    expected.backward(upstream)

    rows = np.array_split(np.arange(7), ranks.size)[ranks.rank]
    own, weight, bias = (tensor.requires_grad_() for tensor in (x.detach()[rows].cuda(), *state[:2]))
    output = SyncBatchNorm.apply(own, *state, oracle.eps, oracle.momentum, dist.group.WORLD, ranks.size)
    output.backward(upstream[rows].cuda())
    pairs = [(output, expected[rows]), (own.grad, x.grad[rows]), (state[3], oracle.running_var)]
    pairs += [(ranks.sum_(weight.grad), oracle.weight.grad), (ranks.sum_(bias.grad), oracle.bias.grad)]
    return [float((a.detach().cpu() - b.detach()).abs().max()) for a, b in pairs]


@pytest.mark.xdist_group("pool")
def test_the_fused_batch_norm_kernels_mean_what_pytorchs_own_layer_takes_them_to(pool):
    assert np.max(pool(3).run(errors_of_pytorchs_own_layer)) < 1e-9
