"""All that a graph takes for granted about the Python objects that it was captured from."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from ucl_dist.engine import cpu

# Their layers' passes depend only on their inputs and their attributes.
LIBRARIES = {"torch", "torchvision", "timm", "ucl_dist"}
HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_requires_grad = attrgetter("requires_grad")


class Snapshot:
    """Of a network: its layers' attributes and hooks, and the places of its tensors. It holds none of their values."""

    def __init__(self, network: nn.Module) -> None:
        self._layers = list(network.modules())
        contents = ("_parameters", "_buffers", "_modules", *HOOKS)
        self._dicts: list[dict[Any, Any]] = [
            one for layer in self._layers for one in (vars(layer), *(vars(layer)[name] for name in contents))
        ]
        self._copies = [dict(one) for one in self._dicts]
        places = [(one, name) for one in self._dicts for name, value in one.items() if isinstance(value, Tensor)]
        self._owners = [owner for owner, _ in places]
        self._names = [name for _, name in places]
        self._tensors = [owner[name] for owner, name in places]
        self._facts = self._read_facts()
        # Holding their memory keeps a later tensor from getting one of these addresses, on some ranks and not others.
        self._memory = [tensor.detach() for tensor in self._tensors]
        self.weights = [weight for weight in network.parameters() if weight.requires_grad]
        self.buffers = list(network.buffers())

    def _read_facts(self) -> list[object]:
        return [*map(Tensor.data_ptr, self._tensors), *map(_requires_grad, self._tensors)]

    def holds(self) -> bool:
        """Return whether nothing has changed. This runs before every replay, so its loops are the interpreter's own."""
        # The tensors come first, since dicts that hold different ones would compare their values.
        has_same_tensors = all(map(is_, map(dict.get, self._owners, self._names), self._tensors))
        try:
            return has_same_tensors and self._read_facts() == self._facts and self._copies == self._dicts
        except (RuntimeError, ValueError):  # an attribute has become another array, or a list of other tensors
            return False

    def is_hooked(self) -> bool:
        """Return whether a method has added code to some layer's pass. A replay would leave that out."""
        hooks = [hook for layer in self._layers for name in HOOKS for hook in vars(layer)[name].values()]
        is_foreign = any(getattr(hook, "__module__", None) != cpu.__name__ for hook in hooks)
        return is_foreign or any("forward" in vars(layer) for layer in self._layers)

    def has_unknown_layers(self) -> bool:
        """Return whether some layer is a plug-in's. Its pass may depend on something that no snapshot sees."""
        return any(type(layer).__module__.partition(".")[0] not in LIBRARIES for layer in self._layers)

    @contextmanager
    def standing_in(self, stand_in: Callable[[Tensor], Tensor]) -> Iterator[Sequence[Tensor]]:
        """Give the network a stand-in for each weight, and yield those. A backward pass to them stops there."""
        leaves: dict[Tensor, Tensor] = {weight: stand_in(weight) for weight in self.weights}
        self._put([leaves.get(tensor, tensor) for tensor in self._tensors])
        try:
            yield list(leaves.values())
        finally:
            self._put(self._tensors)

    def _put(self, tensors: list[Tensor]) -> None:
        for owner, name, tensor in zip(self._owners, self._names, tensors, strict=True):
            owner[name] = tensor
