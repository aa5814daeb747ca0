"""A linear map after the backbone, which shrinks the directions along which one image's features move.

It is the within-class whitening of retrieval and of speaker recognition, with each image as its own class:

    (feature - mean) (W + s I)^(-1/2),    s = (0.1 + d / 2n) x W's mean eigenvalue

W is the mean outer product of the difference between the features of an image and of an augmented view of it, over n
images with features of width d.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from ucl_dist.models.description import Network
from ucl_dist.models.weights import read_tensors

NAME = "whitening"  # of the backbone's submodule
SHRINKAGE = 0.1


class Whitening(nn.Identity):
    """The map, which starts as the identity, and the sums that it is fitted from.

    A hook on the backbone applies it, so the backbone's own weights keep their names. Calling the module changes
    nothing, because a backbone that is an `nn.Sequential` calls all its submodules.
    """

    mean: Tensor
    matrix: Tensor
    count: Tensor
    total: Tensor
    scatter: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.is_on = True
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("matrix", torch.eye(width))
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("total", torch.zeros(width))
        self.register_buffer("scatter", torch.zeros(width, width))

    def map(self, features: Tensor) -> Tensor:
        """Map [images, width], in the precision of the weights whatever that of the pass."""
        with torch.autocast(features.device.type, enabled=False):
            return (features.to(self.matrix.dtype) - self.mean) @ self.matrix

    def add(self, batches: Iterable[Tensor]) -> None:
        """Add unmapped features to the sums. Each batch is [images, 2, width]: an image, and an augmented view."""
        count = int(self.count)
        total = self.total.to(torch.float64, copy=True)
        scatter = self.scatter.to(torch.float64, copy=True)
        for batch in batches:
            plain, moved = batch.double().unbind(1)
            count += len(batch)
            total += plain.sum(0)
            scatter += (plain - moved).T @ (plain - moved)
        self.count.fill_(count)
        self.total.copy_(total)
        self.scatter.copy_(scatter)

    def fit(self) -> None:
        """Work out the map from the sums. It stays as it is if no feature has moved."""
        if not self.scatter.trace() > 0:
            return
        count = int(self.count)
        values, vectors = torch.linalg.eigh(self.scatter.double() / count)
        shrunk = values.clamp(min=0) + (SHRINKAGE + len(values) / (2 * count)) * values.mean()
        self.mean.copy_(self.total / count)
        self.matrix.copy_(vectors / shrunk.sqrt() @ vectors.T)


def whitening_of(network: nn.Module) -> Whitening:
    return cast(Whitening, network.get_submodule(NAME))


def _apply(network: nn.Module, _: Any, features: Tensor) -> Tensor:
    whitening = cast(Whitening, getattr(network, NAME))
    return whitening.map(features) if whitening.is_on else features


def attach(backbone: nn.Module, network: Network, width: int) -> None:
    """Give the backbone a map: that of its starting weights, if they have one."""
    whitening = Whitening(width)
    tensors = read_tensors(network.model.weights) if network.model.weights else {}
    key = next((key for key in tensors if key.endswith(f"{NAME}.matrix")), None)
    if key:
        whitening.load_state_dict({name: tensors[key.removesuffix("matrix") + name] for name in whitening.state_dict()})
    backbone.add_module(NAME, whitening)
    backbone.register_forward_hook(_apply)


@contextmanager
def unmapped(network: nn.Module) -> Iterator[None]:
    """Let the network give its features as they are before the map."""
    whitening = whitening_of(network)
    whitening.is_on = False
    try:
        yield
    finally:
        whitening.is_on = True
