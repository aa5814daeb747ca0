"""Dropout and stochastic depth whose masks are a function of the row, wherever it is encoded and with whichever others.

Each call takes one number from PyTorch's generator on the host, which the engine seeds before a pass and a checkpoint
restores. A mask is a hash of that number, the row and the place in it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ucl_dist.data.views.draws import mixed

# How many of an input's leading dimensions have masks of their own.
DROPOUTS: dict[Callable[..., Tensor], int | None] = {F.dropout: None, F.dropout1d: 2, F.dropout2d: 2, F.dropout3d: 2}


@dataclass(frozen=True)
class Dropping:
    """What decides the masks of one pass."""

    seed: int
    rows: Tensor | None

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """Enclose a whole forward pass of the network. Later draws from the generator do not notice it."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            yield


class KeyedDropout(TorchFunctionMode):
    """`rows` holds the number of each crop in the pass. Without them nothing is dropped, as in evaluation."""

    def __init__(self, rows: Tensor | None) -> None:
        super().__init__()
        self._rows = rows
        self.calls = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in DROPOUTS:
            return self._dropout(DROPOUTS[func], *args, **(kwargs or {}))
        # timm's and torchvision's stochastic depth fill a tensor with this, and divide it by the chance.
        if func is Tensor.bernoulli_ and len(args) == 2 and not isinstance(args[1], Tensor):
            self.calls += 1
            mask, chance = args
            return mask.fill_(chance) if self._rows is None else mask.copy_(self._uniform(mask.shape) < chance)
        return func(*args, **(kwargs or {}))

    def _dropout(self, dims: int | None, input: Tensor, p: float = 0.5, training: bool = True, **_: bool) -> Tensor:
        if not training or p == 0:
            return input
        self.calls += 1
        if self._rows is None:
            return input
        kept = self._uniform(input.shape[:dims]) >= p
        return input * kept.view(*kept.shape, *[1] * (input.ndim - kept.ndim)) * (1 / (1 - p) if p < 1 else 0)

    def _uniform(self, shape: torch.Size) -> Tensor:
        """A crop may have several of the first dimension's entries, such as its windows."""
        assert self._rows is not None
        call = int(torch.randint(2**62, ()))
        places = torch.arange(shape.numel() // len(self._rows), device=self._rows.device)
        bits = mixed(mixed(self._rows + call)[:, None] + places)
        return ((bits >> 20) & (2**24 - 1)).view(shape) / 2**24
