"""What follows from the size of a backbone's activations: whether to compile it, and which step would fit."""

import copy

import torch
from torch import Tensor

from ucl_dist.engine.encoding import Encoding
from ucl_dist.engine.learner import Learner
from ucl_dist.errors import UserError

HEADROOM = 0.7  # of a device's memory, for stored activations: gradients and workspaces need the rest
# Bytes of activations over a run. By an estimate that is two minutes of an H100, of which compiling saves its own time.
COMPILE_FROM = 2e13


def bytes_per_crop(learner: Learner, value_bytes: int) -> int:
    """The activations that the backbone keeps for its backward pass, measured on the CPU."""
    backbone, size = copy.deepcopy(learner.backbone).to("cpu", torch.float32), learner.config.data.size
    weights = {parameter.data_ptr() for parameter in backbone.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            kept[tensor.data_ptr()] = tensor.numel() * (value_bytes if tensor.is_floating_point() else 8)
        return tensor

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        backbone(torch.zeros(2, 3, size, size))
    return sum(kept.values()) // 2


def repays_compiling(learner: Learner, stream_images: int) -> bool:
    config = learner.config
    crops = stream_images * config.stream.repeats * config.views.count * (2 if "replay" in config.strategies else 1)
    return crops * bytes_per_crop(learner, 2) > COMPILE_FROM


def out_of_memory(learner: Learner, encoding: Encoding, device_bytes: int) -> UserError:
    config, ranks = learner.config, encoding.ranks
    images = config.stream.batch * (1 if config.memory.policy == "none" else 2)
    views, width = config.views.count, ranks.compute_dtype.itemsize
    inputs = images * views * 3 * config.data.size**2 * width // ranks.size
    fits = int((HEADROOM * device_bytes - inputs) // bytes_per_crop(learner, width))
    fits = min(fits, (config.train.micro_batch or images * views) - 1)
    current = config.model.bn_views or views
    lines = [
        f"The device ran out of memory, at up to {-(-images * views // ranks.size):,} crops a step for each process."
    ]
    for group in (n for n in range(current, 0, -1) if views % n == 0):
        if (crops := -(-images * group // ranks.size) + (group if ranks.size > 1 else 0)) <= fits:
            keys = f"train.micro_batch={crops}"
            if group == current:
                lines.append(f"By an estimate, {keys} fits. It does not change the result.")
            else:
                lines.append(f"By an estimate, model.bn_views={group} {keys} fits. bn_views is part of the experiment;")
                lines.append(f"to keep it, use {-(-images * current // fits)} processes or more.")
            break
    else:
        lines.append("Use more processes, or lower stream.batch or data.size.")
    return UserError("\n".join([*lines, "If it happened during evaluation, lower eval.batch."]))
