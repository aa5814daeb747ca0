"""Whether a run compiles, and how."""

import logging
import warnings
from functools import cache

import torch
from torch import Tensor, nn
from torch._functorch import config as autograd
from torch._inductor import config as inductor

from ucl_dist.engine.ranks import Ranks
from ucl_dist.runtime.causes import first_line
from ucl_dist.runtime.console import watchdog
from ucl_dist.runtime.errors import RunError, UserError

log = logging.getLogger(__name__)

# Bytes of one rank's activations over a run. Compiling takes about 90 s, and spares the device two bytes of traffic for
# each of those. By an estimate, an H100 moves this much in that time.
COMPILE_FROM = 1e14
SIZES = 8


def compiles(setting: str, ranks: Ranks, activation_bytes: float) -> bool:
    """Decide alike on every rank. `activation_bytes` are those of all ranks over the whole run."""
    repays = ranks.device.type == "cuda" and activation_bytes / ranks.size > COMPILE_FROM
    if setting == "false" or (setting == "auto" and not repays):
        return False
    with watchdog(lambda: f"rank {ranks.rank} tries the compiler, or waits for the others to."):
        obstacle = _obstacle(ranks.device)
        [failed] = ranks.all_max([int(obstacle is not None)])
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
        return first_line(error)
    return None


class CompiledBackbone:
    """All ranks run a step compiled, or none does: the two orders of DDP's collectives among BatchNorm's differ."""

    def __init__(self, backbone: nn.Module, may_fall_back: bool) -> None:
        """With `may_fall_back`, which is for a single rank, whatever the compiler fails on runs eagerly."""
        self.backbone = backbone
        _keep_max_pool_whole()
        self._graph = torch.compile(backbone, dynamic=False)
        self._may_fall_back = may_fall_back
        self._sizes: set[int] = set()

    def serves(self, crops: int) -> bool:
        """Return whether to compile a step of that many crops.

        Each size takes a graph, so only the first few get one.
        """
        if len(self._sizes) < SIZES:
            self._sizes.add(crops)
        return crops in self._sizes

    def __call__(self, crops: Tensor) -> Tensor:
        # Dynamo would cut the graph at DDP's buckets to overlap them. The largest, the projector's, overlap anyway.
        settings = {"optimize_ddp": False, "suppress_errors": self._may_fall_back, "recompile_limit": 256}
        try:
            with (
                torch._dynamo.config.patch(settings),
                autograd.patch(force_non_lazy_backward_lowering=True),  # here, where a failure can fall back
                inductor.patch(
                    {"triton.autotune_pointwise": False}
                ),  # which would pin the host's copies of huge tensors
            ):
                return self._graph(crops)
        except torch._dynamo.exc.TorchDynamoException as error:
            raise RunError(
                f"Compiling the backbone failed: {first_line(error)}\nRepeat with train.compile=false."
            ) from error


def _keep_max_pool_whole() -> None:
    """PyTorch 2.14 would compile its backward pass to atomic additions, which move many times the bytes."""
    from torch._inductor.decomposition import decompositions, fast_random_decomps

    decompositions.pop(torch.ops.aten.max_pool2d_with_indices_backward.default, None)
    fast_random_decomps.cache_clear()  # a copy of that table
