"""Collectives through NCCL itself, which the other tests' ranks avoid when they share a GPU."""

from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.pool import Pool
from tests.tiny import is_simulated, losses
from ucl_dist.config.schema import Train
from ucl_dist.engine import ranks

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("nccl")]


@pytest.fixture(scope="module")
def nccl():
    """Two ranks with a GPU each or, on one real GPU, the one rank that NCCL allows there."""
    pool = Pool(2, LOCAL_WORLD_SIZE="1") if is_simulated() else Pool(min(2, torch.cuda.device_count()))
    yield pool
    pool.close()


def each_collective():
    ranks._join(ranks._take_gpu(Train()), timedelta(minutes=2))
    rank, size = dist.get_rank(), dist.get_world_size()
    own = torch.full((1, 3), rank + 1.0, device="cuda")
    summed, _ = ranks._sum_in_turn(own.double(), own)
    gathered = ranks._Gather.apply(own.bfloat16(), [1] * size, rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(3, 1, bias=False).cuda())
    model.register_comm_hook(None, ranks._mean_in_bf16)
    model(own).backward()
    return dist.get_backend(), summed[0, 0].item(), gathered[:, 0].tolist(), model.module.weight.grad[0, 0].item()


def test_nccl_starts_and_carries_every_type_that_a_run_sends(nccl):
    results = nccl.run(each_collective)
    values = [rank + 1.0 for rank in range(len(results))]
    assert results == [("nccl", sum(values), values, np.mean(values))] * len(results)


def test_bf16_on_two_ranks_starts_as_on_one(tiny, nccl):
    words = ["train.device=cuda", "train.precision=bf16", "stream.per_task=4", "optimizer.lr=1e-6", "model.width=8"]
    # On one real GPU, two ranks go through gloo.
    pool = nccl if len(nccl.run(int)) == 2 else Pool(2)
    two, one = tiny.train(*words, on=pool), tiny.train(*words, name="one")
    if pool is not nccl:
        pool.close()
    assert two.results()["world_size"] == 2
    np.testing.assert_allclose(losses(two), losses(one), rtol=0.1)
    norms = [np.mean([line["gradient_norm"] for line in run.metrics()]) for run in (two, one)]
    assert norms[0] == pytest.approx(norms[1], rel=0.25)
