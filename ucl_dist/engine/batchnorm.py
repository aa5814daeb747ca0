"""BatchNorm over groups of rows that are spread across ranks, on any device and for any backbone.

Every BatchNorm layer ends in `F.batch_norm`, so this takes over that call and leaves the modules alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from ucl_dist.engine import batchnorm_kernels as kernels
from ucl_dist.engine.batchnorm_kernels import GradientSums
from ucl_dist.engine.ranks import Ranks


class Groups:
    """This rank's rows come group by group, `local[g]` of the `total[g]` in group g.

    A rank with none passes one row of padding through the network, which counts for nothing.
    A layer takes one all-reduce each way for all groups, and never waits for the host.
    """

    def __init__(self, local: Sequence[int], total: Sequence[int], ranks: Ranks, tracked: int | None = None) -> None:
        """Only the first `tracked` groups move running statistics. By default all do."""
        self.local = list(local)
        self.total = list(total)
        self.ranks = ranks
        self.tracked = len(self.total) if tracked is None else tracked

    def of(self, rows: Tensor) -> "Groups":
        """This is for a layer that has several rows for each crop, such as its tokens or its windows."""
        each = len(rows) // max(1, sum(self.local))
        return Groups([n * each for n in self.local], [n * each for n in self.total], self.ranks, self.tracked)

    def split(self, rows: Tensor, most: int | None = None) -> list[tuple[int, Tensor]]:
        """Return each group that has rows here, with those rows, in parts of at `most` so many or as one kernel can
        take.
        """
        # A slice would cost the backward pass a copy, so only a rank that has padding takes one.
        pieces = (rows if len(rows) == sum(self.local) else rows[: sum(self.local)]).split(self.local)
        own = [(group, piece) for group, piece in enumerate(pieces) if self.local[group]]
        if most is None and kernels.is_too_large(rows):
            most = kernels.MOST_VALUES // rows[0].numel()
        return [(group, part) for group, piece in own for part in piece.split(most)] if most else own

    def statistics(
        self,
        pieces: Iterable[tuple[int, Tensor]],
        like: Tensor,
        running: tuple[Tensor | None, Tensor | None],
        momentum: float,
        eps: float,
        turn: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return each group's mean and inverse deviation, [groups, channels], and the next `turn` for
        `Ranks.sum_in_turn`.

        `pieces` are this rank's rows, cut anywhere within groups, and `like` is shaped as they are.
        """
        shares = []
        for group, piece in pieces:
            # Sums in fp64 lose nothing when the squared mean is taken off again.
            share = torch.stack(kernels.moments(piece)).double()
            share[1].addcmul_(share[0], share[0])
            shares.append((group, share.mul_(len(piece) / self.total[group])))
        sums, turn = self.ranks.sum_in_turn(self._by_group(shares, like, torch.float64), turn)
        sums[:, 1].addcmul_(sums[:, 0], sums[:, 0], value=-1)
        means, variances = sums.to(torch.promote_types(like.dtype, torch.float32)).unbind(1)

        running_mean, running_var = running
        if running_mean is not None and running_var is not None and momentum:
            for group, count in enumerate(self.counts(like)[: self.tracked]):
                unbiased = variances[group] * (count / (count - 1))
                torch._foreach_lerp_([running_mean, running_var], [means[group], unbiased], momentum)
        return means, (variances + eps).rsqrt_(), turn

    def gradient_totals(
        self, sums: list[tuple[int, GradientSums]], like: Tensor, turn: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Turn this rank's sums into those that `kernels.input_gradient` takes: [groups, 2, channels]."""
        shares = [(group, torch.stack([own.dy, own.dy_centred])) for group, own in sums]
        dtype = torch.promote_types(like.dtype, torch.float32)
        return self.ranks.sum_in_turn(self._by_group(shares, like, dtype), turn)

    def counts(self, like: Tensor) -> list[int]:
        """Return the values of one channel in each group."""
        return [rows * like[0, 0].numel() for rows in self.total]

    def _by_group(self, shares: list[tuple[int, Tensor]], like: Tensor, dtype: torch.dtype) -> Tensor:
        sums = []
        for group in range(len(self.total)):
            own = [share for owner, share in shares if owner == group]
            sums.append(added(own) if own else like.new_zeros(2, like.shape[1], dtype=dtype))
        return joined([one[None] for one in sums])


class GroupedBatchNorm(TorchFunctionMode):
    """Within it, layers in training mode normalise each of the `groups` by itself. It serves one forward pass."""

    def __init__(self, groups: Groups) -> None:
        super().__init__()
        self.groups = groups
        self.forward_turn: Tensor | None = None
        self.backward_turn: Tensor | None = None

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
        def plain(rows: Tensor, tracked: bool = True) -> Tensor:
            running = (running_mean, running_var) if tracked else (None, None)
            return torch.batch_norm(rows, weight, bias, *running, training, momentum, eps, torch.backends.cudnn.enabled)

        # A call without running statistics is no layer's: NFNet and BiT standardise their weights with it.
        if not training or running_mean is None:
            return plain(input)
        groups = self.groups.of(input)
        if groups.ranks.size == 1 and not kernels.is_too_large(input):
            return joined([plain(piece, group < groups.tracked) for group, piece in groups.split(input)])
        if torch.compiler.is_compiling() and self.forward_turn is None:
            self.forward_turn = input.new_zeros(1)
            self.backward_turn = input.new_zeros(1)
        x = kernels.dense(input, input)
        means, invstds, self.forward_turn = groups.statistics(
            groups.split(x.detach()), x, (running_mean, running_var), momentum, eps, self.forward_turn
        )
        scale = torch.ones_like(means[0]) if weight is None else weight
        output, self.backward_turn = _AcrossRanks.apply(x, scale, bias, self.backward_turn, means, invstds, groups)
        return output


class _AcrossRanks(torch.autograd.Function):
    """Normalises by the statistics of all ranks. Its backward pass includes their dependence on `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        turn: Tensor | None,
        means: Tensor,
        invstds: Tensor,
        groups: Groups,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(x, weight, means, invstds)
        ctx.groups = groups
        ctx.has_bias = bias is not None
        outputs = [kernels.normalised(piece, means[g], invstds[g], weight, bias) for g, piece in groups.split(x)]
        return joined(outputs) if outputs else torch.zeros_like(x), None if turn is None else turn.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, turn: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, means, invstds = ctx.saved_tensors
        groups: Groups = ctx.groups
        pairs = zip(groups.split(kernels.dense(gradient, x)), groups.split(x), strict=True)
        operands = [(g, (dy, piece, means[g], invstds[g], weight)) for (g, dy), (_, piece) in pairs]
        sums = [(g, kernels.gradient_sums(*own)) for g, own in operands]
        totals, turn = groups.gradient_totals(sums, x, turn)
        counts = groups.counts(x)
        if operands:
            to_x = joined([kernels.input_gradient(*own, totals[g], counts[g]) for g, own in operands])
            to_weight = added([own.weight for _, own in sums])
            to_bias = added([own.bias for _, own in sums])
        else:
            to_x, to_weight, to_bias = map(torch.zeros_like, (x, weight, weight))
        return to_x, to_weight, to_bias if ctx.has_bias else None, turn, None, None, None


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


def joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def added(terms: list[Tensor]) -> Tensor:
    return reduce(torch.add, terms)
