"""The work of a run's evaluations, most of which is to encode images."""

from dataclasses import dataclass

import torch
from torch import nn

from ucl_dist.engine.dry_run import DryRun
from ucl_dist.engine.meter import Meter
from ucl_dist.evaluation import unlabelled
from ucl_dist.workflows import guards, update


@dataclass(frozen=True)
class ImageCost:
    """Of encoding one image, as its share of a batch."""

    flops: float
    traffic: float  # bytes
    operators: float


def images_encoded(dry_run: DryRun, steps: int) -> int:
    """Count those of all evaluations: at the start, after each task, and at `eval.every_steps`."""
    samples = dry_run.samples
    stream = dry_run.stream
    every = dry_run.config.eval.every_steps
    evaluations = 1 + stream.rows_due(stream.iterations) + (steps // every if every else 0)
    if samples.classes:
        return evaluations * (len(samples.bank) + len(samples.test)) + _images_of_updates(dry_run)
    # Without labels, some of a task's images go through the encoder and through the starting one.
    return evaluations * 2 * min(unlabelled.IMAGES, max(map(len, samples.train))) + _images_of_updates(dry_run)


def _images_of_updates(dry_run: DryRun) -> int:
    """Count those that fit the maps and judge the candidates, apart from any guard's."""
    if not dry_run.config.update.enabled:
        return 0
    stream = dry_run.stream
    judged = min(len(dry_run.samples.bank), guards.MOST_IMAGES)
    alone = [2 * size + judged for size in stream.sizes]
    trained = [2 * update.refitted(size) + judged for task, size in enumerate(stream.sizes) if stream.has_steps(task)]
    return sum(alone) + sum(trained)


def image_cost(encoder: nn.Module, size: int, batch: int, precision: str) -> ImageCost:
    """Take the cost from a forward pass on shapes alone."""
    meter = Meter()
    mixed = torch.autocast("cpu", torch.bfloat16, enabled=precision in ("bf16", "fp16"), cache_enabled=False)
    dtype = torch.float64 if precision == "fp64" else torch.float32
    with meter.running(), mixed, torch.no_grad():
        encoder(torch.empty(batch, 3, size, size, dtype=dtype))
    return ImageCost(*(meter.work / batch).tolist())
