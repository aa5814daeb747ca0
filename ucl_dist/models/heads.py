"""Projectors and predictors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from itertools import pairwise

import torch
from torch import Tensor, nn


class Head(nn.Module):
    """An MLP from [images, views, widths[0]] to [images, views, widths[-1]].

    Its BatchNorm layers take `bn_views` views together, as the backbone's do.
    """

    def __init__(
        self,
        widths: Sequence[int],
        bn_views: int | None,
        norm: bool = True,
        bias: bool = True,
        last: nn.Module | None = None,
        activation: type[nn.Module] = nn.ReLU,
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            layers += [
                nn.Linear(inputs, outputs, bias),
                *([nn.BatchNorm1d(outputs)] if norm else []),
                activation(),
            ]
        layers.append(nn.Linear(widths[-2], widths[-1], bias or last is None))
        self.layers = nn.Sequential(*layers, *([last] if last else []))
        self.bn_views = bn_views
        self.width = widths[-1]

    def forward(self, features: Tensor) -> Tensor:
        return self.compute(features) if torch.compiler.is_compiling() else RUNNER.get()(self, features)

    def compute(self, features: Tensor) -> Tensor:
        groups = features.split(self.bn_views or features.shape[1], dim=1)
        return torch.cat([self.layers(group.flatten(0, 1)).unflatten(0, group.shape[:2]) for group in groups], 1)


# During a step the engine puts its own here, which replays a CUDA graph of `compute` where it has one.
RUNNER = ContextVar[Callable[[Head, Tensor], Tensor]]("runner", default=Head.compute)
