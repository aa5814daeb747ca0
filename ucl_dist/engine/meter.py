"""The memory and the work of tensor code that runs on shapes alone."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

aten = torch.ops.aten
MOST_READS = 1000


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
        with FakeTensorMode(allow_non_fake_inputs=True), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten._local_scalar_dense.default:
            self._reads += 1
            if self._reads > MOST_READS:
                raise RuntimeError("This may be a loop that waits for a value to change.")
            return False if args[0].dtype == torch.bool else 1
        if func is aten.batch_norm_update_stats.default:  # which has no shape function
            result = args[0].new_empty(args[0].shape[1]), args[0].new_empty(args[0].shape[1])
        else:
            result = func(*args, **kwargs)
        if func.is_view or func is aten._unsafe_view.default or func.namespace == "prim":
            return result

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

    def _free(self, size: int) -> None:
        self._held -= size


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
