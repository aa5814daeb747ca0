"""A ResNet's stem, a part of the rows at a time, with BatchNorm over the whole group.

Its convolution runs four times: for the statistics, for the output, for the gradient's sums over the group, and
for the gradient itself. That pays, since it is a fifteenth of ResNet-18's arithmetic and a third of its memory.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ucl_dist.engine import batchnorm_kernels as kernels
from ucl_dist.engine.batchnorm import Groups, added, joined
from ucl_dist.models.resnet import ResNet


def has_plain_stem(net: Any) -> bool:
    """Return whether this is our ResNet or torchvision's, with a stem that no plug-in has changed or frozen."""
    return (
        type(net) in (ResNet, torchvision.models.ResNet)
        and (type(net.conv1), type(net.bn1), type(net.relu)) == (nn.Conv2d, nn.BatchNorm2d, nn.ReLU)
        and type(net.maxpool) in (nn.MaxPool2d, nn.Identity)
        and net.conv1.bias is None
        and net.bn1.affine
        and net.bn1.training
    )


class Stem:
    """From crops to the pooled and rectified maps. `replaying` restores the pass's precision for the backward pass."""

    def __init__(
        self, net: Any, groups: Groups, part: int, replaying: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.groups = groups
        self.replaying = replaying
        self.kernel = net.conv1.weight
        self._part = part
        self._norm = net.bn1
        # The layers' own methods, before this takes their place.
        self._convolve = net.conv1.forward
        self._normalise = net.bn1.forward
        self._pool = net.maxpool.forward

    def __call__(self, crops: Tensor) -> Tensor:
        # The plain layers join the same collectives. They serve a row of padding, and an input that is itself learned.
        if crops.requires_grad or not sum(self.groups.local):
            return self.finish(self._normalise(self._convolve(crops)))
        norm = self._norm
        with torch.no_grad():
            pieces = ((group, self.convolve(part)) for group, part in self.parts(crops))
            like = self.convolve(crops[:1])
            running = norm.running_mean, norm.running_var
            means, invstds, _ = self.groups.statistics(pieces, like, running, norm.momentum, norm.eps)
        return _InParts.apply(crops, self.kernel, norm.weight, norm.bias, means, invstds, self)

    def parts(self, rows: Tensor) -> list[tuple[int, Tensor]]:
        """Return each part with its group."""
        return self.groups.split(rows, self._part)

    def convolve(self, part: Tensor) -> Tensor:
        x = self._convolve(part)
        return kernels.dense(x, x)

    def finish(self, normalised: Tensor) -> Tensor:
        return self._pool(normalised).relu()


class _InParts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, crops: Tensor, _: Tensor, weight: Tensor, bias: Tensor, means: Tensor, invstds: Tensor, stem: Stem
    ) -> Tensor:
        ctx.save_for_backward(crops, weight, bias, means, invstds)
        ctx.stem = stem
        outputs = []
        for group, part in stem.parts(crops):
            statistics = means[group], invstds[group]
            outputs.append(stem.finish(kernels.normalised(stem.convolve(part), *statistics, weight, bias)))
        return joined(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        crops, weight, bias, means, invstds = ctx.saved_tensors
        stem: Stem = ctx.stem
        pairs = zip(stem.parts(crops.detach()), stem.parts(gradient), strict=True)
        parts = [(group, part, upstream) for (group, part), (_, upstream) in pairs]

        def operands(group: int, x: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
            """Feed BatchNorm's backward kernels, given its input and the gradient of the stem's output."""
            normalised = kernels.normalised(x, means[group], invstds[group], weight, bias).requires_grad_()
            with torch.enable_grad():
                [dy] = torch.autograd.grad(stem.finish(normalised), normalised, upstream)
            return kernels.dense(dy, x), x, means[group], invstds[group], weight

        def convolved(part: Tensor) -> Tensor:
            with stem.replaying():
                return stem.convolve(part)

        def kernel_gradient(group: int, part: Tensor, upstream: Tensor) -> Tensor:
            with torch.enable_grad():
                x = convolved(part)
            dx = kernels.input_gradient(
                *operands(group, x.detach(), upstream), totals[group], stem.groups.counts(x)[group]
            )
            return torch.autograd.grad(x, stem.kernel, dx)[0]

        sums = [(g, kernels.gradient_sums(*operands(g, convolved(part), upstream))) for g, part, upstream in parts]
        totals, _ = stem.groups.gradient_totals(sums, convolved(crops[:1]))
        to_kernel = added([kernel_gradient(*part) for part in parts]) if ctx.needs_input_grad[1] else None
        to_weight = added([own.weight for _, own in sums])
        to_bias = added([own.bias for _, own in sums])
        return None, to_kernel, to_weight, to_bias, None, None, None
