"""A forward pass that keeps few activations, for a BatchNorm group that does not fit the device.

BatchNorm needs all of a group's rows at each layer, so the rows cannot simply take turns. Instead each stage
keeps only its input, and runs again for its backward pass. A ResNet's stem is too large even for that, and
goes through its rows in parts. A network that does not normalise by batch goes in parts as a whole.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

from ucl_dist.engine.batchnorm import Groups, joined
from ucl_dist.engine.crop_pass import CropPass
from ucl_dist.engine.stem import Stem, has_plain_stem
from ucl_dist.models.dropout import Dropping, KeyedDropout


@dataclass(frozen=True)
class Recomputation:
    """How one pass is recomputed."""

    groups: Groups
    part: int  # the most rows that go through the stem at a time
    replaying: Callable[[], AbstractContextManager[None]]  # the pass's precision and groups, with statistics frozen
    dropping: Dropping | None = None

    def forward(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """`network(*inputs)`, with the same gradients and running statistics."""
        if not _normalises_by_batch(network):
            parts = [slice(start, start + self.part) for start in range(0, len(inputs[0]), self.part)]
            return joined(
                [self._recomputed(partial(self._whole, network, rows), *(x[rows] for x in inputs)) for rows in parts]
            )
        forwards: dict[nn.Module, Callable[..., Any]] = {}
        for stage in stages(network.backbone if isinstance(network, CropPass) else network):
            forwards[stage] = partial(self._recomputed, stage.forward)
        for net in filter(has_plain_stem, network.modules()):
            # It applies these four in a row, so the first can do the work of all.
            forwards[net.get_submodule("conv1")] = Stem(net, self.groups, self.part, self.replaying)
            for name in ("bn1", "relu", "maxpool"):
                forwards[net.get_submodule(name)] = lambda x: x
        with _replacing(forwards):
            return network(*inputs)

    def _whole(self, network: nn.Module, rows: slice, *inputs: Tensor) -> Tensor:
        """Run the network on some of the pass's rows."""
        if self.dropping is None or self.dropping.rows is None:
            return network(*inputs)
        with self.dropping.seeded(), KeyedDropout(self.dropping.rows[rows]):
            return network(*inputs)

    def _recomputed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        # Taken apart, since a caller may add to a list of inputs before the backward pass: DenseNet does.
        leaves, structure = tree_flatten((args, kwargs))

        def call(*leaves: Any) -> Any:
            args, kwargs = tree_unflatten(leaves, structure)
            return function(*args, **kwargs)

        def contexts() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
            return nullcontext(), _Reusable(self.replaying)

        is_random = self.dropping is not None
        return checkpoint(call, *leaves, use_reentrant=False, preserve_rng_state=is_random, context_fn=contexts)


def stages(network: nn.Module) -> list[nn.Module]:
    """Return the network's blocks: what its stacks hold, and other modules with at most a third of its layers."""
    most = len(_layers(network)) / 3

    def within(module: nn.Module) -> Iterator[nn.Module]:
        for child in filter(_has_children, module.children()):
            is_stack = isinstance(child, nn.Sequential | nn.ModuleList) and any(map(_has_children, child.children()))
            layers = _layers(child)
            if is_stack or len(layers) > most:
                yield from within(child)
            elif not getattr(layers[0], "inplace", False):  # it would overwrite the input that it is rerun from
                yield child

    return list(within(network))


def _has_children(module: nn.Module) -> bool:
    return any(True for _ in module.children())


def _layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if not _has_children(layer)]


def _normalises_by_batch(network: nn.Module) -> bool:
    return any(isinstance(layer, _BatchNorm) and layer.training for layer in network.modules())


@contextmanager
def _replacing(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """The modules themselves stay as they are, so their weights keep their names."""
    own = {module: vars(module)["forward"] for module in forwards if "forward" in vars(module)}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            del module.forward
        for module, forward in own.items():
            module.forward = forward


class _Reusable(AbstractContextManager[None]):
    """A checkpoint enters its context for each backward pass, and a plug-in may take several."""

    def __init__(self, make: Callable[[], AbstractContextManager[None]]) -> None:
        self._make = make

    def __enter__(self) -> None:
        self._entered = self._make()
        self._entered.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._entered.__exit__(*error)
