"""A model of Seq-ImageNet-100's efficiency on many GPUs, from what can be measured on one device.

One rank's share of a step is run for real, with collectives that are counted and return at once.
Their time is then added from the assumptions below, with no overlap.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.looping import looping
from benchmarks.steps import release, warm_up
from benchmarks.timing import seconds
from benchmarks.workloads import Workload
from ucl_dist.config import Config
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import MOST_RANKS_IN_BF16, Ranks

# GPUs: the assumed latency of a collective in seconds, and its bus bandwidth in bytes a second.
# Eight share NVLink; more are joined by one 400 Gb/s link each.
NETWORK = {8: (20e-6, 300e9), 32: (50e-6, 45e9), 128: (100e-6, 45e9)}
BUCKET_BYTES = 25 * 2**20  # DDP's
ASSUMED_STEP = 0.25  # seconds on one GPU, where none has been timed: the target of 16,000 crops a second


class OneOfMany(Ranks):
    """Rank 0 of `size`, as if every other rank had the same numbers."""

    def __init__(self, train: Train, size: int) -> None:
        super().__init__(train)
        self.size = size
        self.reduced = list[int]()
        self.gathered = list[int]()

    def on_main(self, work: Any) -> Any:
        return work()

    def all_max(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def sum_(self, tensor: Tensor) -> Tensor:
        self.reduced.append(tensor.nbytes)
        return tensor.mul_(self.size)

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        gathered = torch.cat([rows, rows.detach().repeat(self.size - 1, 1)])[: sum(counts)]
        self.gathered.append(gathered.nbytes)
        return gathered


def _counted(config: Config, size: int) -> tuple[int, dict[str, int]]:
    """The arithmetic and the collectives of one rank of `size`, in the first step."""
    ranks = OneOfMany(config.train, size)
    with looping(config, ranks) as (loop, _), FlopCounterMode(display=False) as flops:
        loop.advance()
        gradients = sum(parameter.nbytes for parameter in loop.trainer.learner.trainable())
    return flops.get_total_flops(), {
        "reductions": len(ranks.reduced),
        "reduced_bytes": sum(ranks.reduced),
        "gathers": len(ranks.gathered),
        "gathered_bytes": sum(ranks.gathered),
        "gradient_buckets": -(-gradients // BUCKET_BYTES),
        "gradient_bytes": gradients,
    }


def _rank_seconds(config: Config, size: int) -> float:
    release()
    with looping(config, OneOfMany(config.train, size)) as (loop, _):
        warm_up(loop)
        return seconds(loop.advance, 12)


def scale_out(workload: Workload, work: Path, one_gpu: float | None) -> dict[str, Any]:
    """`one_gpu` is the measured seconds of a whole step.

    Without it, a rank's time follows its products and convolutions alone, which flatters a rank with few rows.
    """
    # The first step has nothing to replay, so this batch gives it the usual 4,000 crops.
    first = workload.config(work, "stream.batch=200", "train.compile=false", "train.precision=bf16")
    # One of n ranks does shared / n + repeated.
    of_200, counts = _counted(first, 200)
    of_400, _ = _counted(first, 400)
    shared = 400 * (of_200 - of_400)
    repeated = 2 * of_400 - of_200
    share = repeated / (shared + repeated)
    calls = counts["reductions"] + counts["gathers"] + counts["gradient_buckets"]

    timed = one_gpu is not None
    step = one_gpu or ASSUMED_STEP
    usual = workload.config(work, "stream.batch=100", "train.compile=false")
    result: dict[str, Any] = {**counts, "repeated_share": share, "timed": timed}
    for size, (latency, bandwidth) in NETWORK.items():
        compute = _rank_seconds(usual, size) if timed else step * (share + (1 - share) / size)
        gradients = counts["gradient_bytes"] / (2 if size <= MOST_RANKS_IN_BF16 else 1)
        moved = 2 * (gradients + counts["reduced_bytes"]) + counts["gathered_bytes"]
        network = calls * latency + moved / bandwidth
        efficiency = step / (size * (compute + network))
        result[f"{size}_gpus"] = {"rank_ms": 1e3 * compute, "network_ms": 1e3 * network, "efficiency": efficiency}
    return result
