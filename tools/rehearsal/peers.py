"""One rank of a job on the null device, whose other ranks are imagined."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from ucl_dist.engine import ranks

_all_reduce = dist.all_reduce


@contextmanager
def one_of(size: int, rank: int = 0) -> Iterator[None]:
    """Within the block, collectives return at once, and this rank does the main one's work too."""
    with ExitStack() as stack:
        if size > 1:
            dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
            stack.callback(dist.destroy_process_group)
            for change in (
                patch.dict(os.environ, WORLD_SIZE=str(size), RANK=str(rank), LOCAL_RANK="0"),
                patch.object(ranks, "_hosts", dist.group.WORLD),
                patch.object(ranks.Ranks, "on_main", lambda _, work: work()),
                patch("torch.nn.parallel.distributed._verify_param_shape_across_processes"),
                # The imagined group's futures have no value, which DDP's own sum needs. Ours, in Python, gets one.
                patch.object(ranks, "MOST_RANKS_IN_BF16", size),
                patch.object(dist, "all_reduce", _all_reduce_with_a_value),
            ):
                stack.enter_context(change)
        yield


def _all_reduce_with_a_value(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    work = _all_reduce(tensor, *args, **kwargs)
    return work and SimpleNamespace(get_future=lambda: work.get_future().then(lambda _: [tensor]))
