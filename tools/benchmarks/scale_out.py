"""A model of Seq-ImageNet-100's efficiency on many GPUs, from what can be measured on one.

One rank's share of a step is timed for real, with collectives that are counted and return at once.
Their time is then added from the assumptions below, with no overlap.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.steps import release, running
from benchmarks.timing import GPU, seconds
from benchmarks.workloads import Workload
from ucl_dist.config.schema import Train
from ucl_dist.engine.ranks import Ranks

# GPUs: the assumed latency of a collective in seconds, and its bus bandwidth in bytes a second.
# Eight share NVLink; more are joined by one 400 Gb/s link each.
NETWORK = {8: (20e-6, 300e9), 32: (50e-6, 45e9), 128: (100e-6, 45e9)}
BUCKET_BYTES = 25 * 2**20  # DDP's


class OneOfMany(Ranks):
    """Rank 0 of `size`, as if every other rank had the same numbers."""

    def __init__(self, train: Train, size: int) -> None:
        super().__init__(train)
        self.size, self.reduced, self.gathered = size, list[int](), list[int]()

    def once(self, work: Any) -> Any:
        return work()

    def highest(self, values: Sequence[int]) -> list[int]:
        return list(values)

    def sum_(self, tensor: Tensor) -> Tensor:
        self.reduced.append(tensor.nbytes)
        return tensor.mul_(self.size)

    def gather(self, rows: Tensor, counts: Sequence[int]) -> Tensor:
        gathered = torch.cat([rows, rows.detach().repeat(self.size - 1, 1)])[: sum(counts)]
        self.gathered.append(gathered.nbytes)
        return gathered


def scale_out(workload: Workload, work: Path, one_gpu: float | None) -> dict[str, Any]:
    """`one_gpu` is the measured seconds of a whole step. Without it, there are only the counts."""
    config = workload.config(work, "stream.batch=100", "train.compile=false", f"run_dir={work / 'scale-out'}")
    if not GPU:  # the counts do not depend on the size of the crops
        config = config.model_copy(update={"data": config.data.model_copy(update={"size": 16})})
    result: dict[str, Any] = {}
    for size, (latency, bandwidth) in NETWORK.items():
        ranks = OneOfMany(config.train, size)
        with running(config, ranks) as (loop, _):
            ranks.reduced.clear()
            ranks.gathered.clear()
            steps = 12 if GPU else 1
            compute = seconds(loop.advance, steps)
            gradients = sum(parameter.nbytes for parameter in loop.trainer.learner.trainable())
        counts = {
            "batch_norm_reductions": len(ranks.reduced) // steps,
            "batch_norm_bytes": sum(ranks.reduced) // steps,
            "gathers": len(ranks.gathered) // steps,
            "gather_bytes": sum(ranks.gathered) // steps,
            "gradient_reductions": -(-gradients // BUCKET_BYTES),
            "gradient_bytes": gradients,
        }
        result.update(counts)
        if one_gpu is None or not GPU:
            break
        calls = counts["batch_norm_reductions"] + counts["gathers"] + counts["gradient_reductions"]
        network = calls * latency + (2 * (gradients + counts["batch_norm_bytes"]) + counts["gather_bytes"]) / bandwidth
        efficiency = one_gpu / (size * (compute + network))
        result[f"{size}_gpus"] = {"rank_ms": 1e3 * compute, "network_ms": 1e3 * network, "efficiency": efficiency}
        del loop
        release()
    return result
