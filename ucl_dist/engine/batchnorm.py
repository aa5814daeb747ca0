"""BatchNorm over groups of rows that are spread across ranks, on any device and for any backbone.

Every BatchNorm layer ends in `F.batch_norm`, so this takes over that call and leaves the modules alone.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ucl_dist.engine.ranks import Ranks


class GroupedBatchNorm(TorchFunctionMode):
    """This rank's rows come group by group, `local[g]` of the `total[g]` in group g.

    A rank with none passes one row of padding through the network, which counts for nothing.
    """

    def __init__(self, local: Sequence[int], total: Sequence[int], ranks: Ranks) -> None:
        super().__init__()
        self.local, self.total, self.ranks = list(local), list(total), ranks

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        # Not `F.batch_norm` again: a compiled graph would hold that call, and be split into groups twice.
        rest = (weight, bias, running_mean, running_var, training, momentum, eps, torch.backends.cudnn.enabled)
        if not training:
            return torch.batch_norm(input, *rest)
        if self.ranks.size == 1:
            return _joined([torch.batch_norm(group, *rest) for group in input.split(self.local)])
        return _AcrossRanks.apply(input, weight, bias, running_mean, running_var, momentum, eps, self)


@contextmanager
def statistics_frozen(network: nn.Module) -> Iterator[None]:
    """In training mode, layers still normalise by batch, and leave their running statistics as they are."""
    momenta = {layer: layer.momentum for layer in network.modules() if isinstance(layer, _BatchNorm)}
    for layer in momenta:
        layer.momentum = 0.0
    try:
        yield
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum


def _joined(groups: list[Tensor]) -> Tensor:
    return groups[0] if len(groups) == 1 else torch.cat(groups)


class _AcrossRanks(torch.autograd.Function):
    """One all-reduce each way for all groups, built from PyTorch's fused kernels, with no wait for the host."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        momentum: float,
        eps: float,
        groups: GroupedBatchNorm,
    ) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        counts = [rows * x[0, 0].numel() for rows in groups.total]
        pieces = _pieces(x, groups)
        # Sums in fp64 lose nothing when the squared mean is taken off again.
        sums = x.new_zeros(len(counts), 2, x.shape[1], dtype=torch.float64)
        for g, piece in pieces.items():
            exact = piece if piece.is_cuda else piece.to(dtype)  # the CPU kernel answers in its input's type
            mean, var = (value.double() for value in torch.batch_norm_update_stats(exact, None, None, 0.0))
            sums[g] = torch.stack([mean, var + mean * mean]) * (piece[:, 0].numel() / counts[g])
        means, squares = groups.ranks.sum_(sums).unbind(1)
        means, variances = means.to(dtype), (squares - means * means).clamp_(min=0).to(dtype)
        if running_mean is not None and running_var is not None:
            for mean, var, count in zip(means, variances, counts, strict=True):
                running_mean.lerp_(mean, momentum)
                running_var.lerp_(var * (count / (count - 1)), momentum)

        scale = torch.ones_like(means[0]) if weight is None else weight
        ctx.save_for_backward(x, scale, means, variances)
        ctx.groups, ctx.counts, ctx.eps = groups, counts, eps
        ctx.affine = weight is not None, bias is not None
        outputs = [F.batch_norm(piece, means[g], variances[g], weight, bias, eps=eps) for g, piece in pieces.items()]
        return _joined(outputs) if pieces else torch.zeros_like(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, means, variances = ctx.saved_tensors
        pieces, upstream = _pieces(x, ctx.groups), _pieces(gradient, ctx.groups)
        inverse = (variances + ctx.eps).rsqrt()
        # First as if the statistics were constants. That also gives sum(dy * normalised x) and sum(dy).
        direct, sums = {}, means.new_zeros(len(means), 2, x.shape[1])
        for g, piece in pieces.items():
            direct[g], sums[g, 0], sums[g, 1] = torch.ops.aten.native_batch_norm_backward(
                upstream[g],
                piece,
                scale,
                means[g],
                variances[g],
                means[g],
                inverse[g],
                False,
                ctx.eps,
                [True] * 3,
            )
        own = sums.sum(0)
        ctx.groups.ranks.sum_(sums)
        for g, piece in pieces.items():
            slope, offset = sums[g] * (scale * inverse[g] / ctx.counts[g])
            direct[g] -= F.batch_norm(piece, means[g], variances[g], slope, offset, eps=ctx.eps)
        affine = [value if present else None for value, present in zip(own, ctx.affine, strict=True)]
        return _joined([*direct.values()]) if pieces else torch.zeros_like(x), *affine, *[None] * 5


def _pieces(x: Tensor, groups: GroupedBatchNorm) -> dict[int, Tensor]:
    return {g: piece for g, piece in enumerate(x[: sum(groups.local)].split(groups.local)) if len(piece)}
