"""Whether a run compiles, and how."""

import logging
import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn
from torch._inductor import config as inductor

from ucl_dist.engine.ranks import Ranks
from ucl_dist.errors import UserError

log = logging.getLogger(__name__)

# Bytes of one rank's activations over a run. By an estimate that is two minutes of an H100, which repay compiling.
COMPILE_FROM = 2e13


def compiles(setting: str, ranks: Ranks, activation_bytes: float) -> bool:
    """The same answer on every rank. `activation_bytes` are those of all ranks over the whole run."""
    repays = ranks.device.type == "cuda" and activation_bytes / ranks.size > COMPILE_FROM
    if setting == "false" or (setting == "auto" and not repays):
        return False
    obstacle = _obstacle(ranks.device)
    [failed] = ranks.highest([int(obstacle is not None)])
    if not failed:
        return True
    cause = obstacle or "the compiler does not start on another rank's node"
    if setting == "true":
        raise UserError(f"train.compile=true, and PyTorch cannot compile here: {cause}\nSet train.compile=auto.")
    log.warning("PyTorch cannot compile here, so the run is eager: %s", cause)
    return False


@cache
def _obstacle(device: torch.device) -> str | None:
    """Compile a small function from nothing. A cache from another node would hide that this one has no compiler."""
    try:
        with inductor.patch(force_disable_caches=True), warnings.catch_warnings(action="ignore"):
            torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception as error:  # Triton and the C compiler fail in many ways
        return str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
    return None


def compiled(backbone: nn.Module, strict: bool) -> Callable[[Tensor], Tensor]:
    """Unless `strict`, whatever part of the backbone the compiler fails on runs eagerly."""
    graph = torch.compile(backbone, dynamic=False)

    def call(crops: Tensor) -> Tensor:
        # Dynamo would cut the graph at DDP's buckets to overlap them. The largest, the projector's, overlap anyway.
        with torch._dynamo.config.patch(optimize_ddp=False, suppress_errors=not strict):
            return graph(crops)

    return call
