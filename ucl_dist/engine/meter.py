"""The memory and the work of tensor code that runs on shapes alone."""

import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
MOST_READS = 1000
# What each call has returned. PyTorch takes up to a millisecond to work that out, and steps repeat.
_results: dict[Hashable, Any] = {}


class Meter(TorchDispatchMode):
    """Tensors that are made within `running` have no values, and take no memory.

    Code that asks for a value gets 1, or False: that ends a loop that runs while an error is large.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held = 0
        self.restart()

    def restart(self) -> None:
        self.peak = self._held
        self._reads = 0
        self.work = np.zeros(3, np.int64)  # floating-point operations, bytes moved, and operators

    @contextmanager
    def running(self) -> Iterator[None]:
        with FakeTensorMode(allow_non_fake_inputs=True) as self._fakes, self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].fake_device
        if func is aten._local_scalar_dense.default:
            self._reads += 1
            if self._reads > MOST_READS:
                raise RuntimeError("This may be a loop that waits for a value to change.")
            return False if args[0].dtype == torch.bool else 1
        if func.is_view or func is aten._unsafe_view.default or func.namespace == "prim":
            return func(*args, **kwargs)

        result = self._result(func, args, kwargs)
        outputs = _tensors(result)
        formula = flop_registry.get(func.overloadpacket)
        flops = formula(*args, **kwargs, out_val=result) if formula else 0
        self.work += flops, sum(tensor.nbytes for tensor in (*_tensors(args), *outputs)), 1
        if not func._schema.is_mutable:
            for storage in (tensor.untyped_storage() for tensor in outputs):
                self._held += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
            self.peak = max(self.peak, self._held)
        return result

    def _result(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is aten.batch_norm_update_stats.default:  # which has no shape function
            return args[0].new_empty(args[0].shape[1]), args[0].new_empty(args[0].shape[1])
        schema = func._schema
        if func.namespace != "aten" or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if schema.is_mutable and schema.name.endswith("_"):  # it changes values alone
            return args[0] if schema.returns else None
        if schema.is_mutable:
            return func(*args, **kwargs)
        call = func, repr(_mapped(_description, (args, *kwargs.items())))
        if call not in _results:
            result = func(*args, **kwargs)
            _results[call] = _mapped(_description, result)
            return result
        with no_dispatch():
            return _mapped(self._new, _results[call], TensorShape)

    def _new(self, description: "TensorShape") -> Tensor:
        empty = torch.empty_strided(description.shape, description.stride, dtype=description.dtype, device="meta")
        return FakeTensor(self._fakes, empty, torch.device("cpu"))

    def _free(self, size: int) -> None:
        self._held -= size


@dataclass(frozen=True)
class TensorShape:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


def _description(tensor: Tensor) -> TensorShape:
    return TensorShape(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def _mapped(function: Callable[[Any], Any], tree: Any, kind: type = Tensor) -> Any:
    """Map an operator's arguments or results. PyTorch's general pytrees would take longer than all the rest."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, list | tuple):
        items = [_mapped(function, item, kind) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return tree


def _tensors(tree: Any) -> list[Tensor]:
    found = list[Tensor]()
    _mapped(found.append, tree)
    return found
