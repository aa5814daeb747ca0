"""CUDA graphs on the simulated GPU: a capture records kernels with their addresses, and a replay runs them again.

As on a real device, a replay knows nothing of Python. It reads whatever lies at those addresses by then, and repeats
every number that a kernel was given. A real capture computes nothing. This one must, to learn the shapes of its
results, so it puts back afterwards what it changed outside the graph's own memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rehearsal import runtime

_capturing: list["Graph"] = []


class Graph(torch.cuda.CUDAGraph):
    """PyTorch's own class keeps the memory pool and the checks."""

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        super().capture_begin(*args, **kwargs)
        self.kernels: list[Callable[[], object]] = []
        self.before: list[tuple[torch.UntypedStorage, torch.UntypedStorage]] = []
        _capturing.append(self)

    def capture_end(self) -> None:
        _capturing.clear()
        while self.before:
            storage, contents = self.before.pop()
            storage.copy_(contents)
        super().capture_end()

    def replay(self) -> None:
        super().replay()
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for kernel in self.kernels:
                kernel()


def is_capturing() -> bool:
    return bool(_capturing)


def remember(operands: list[Tensor]) -> None:
    """Keep the contents of these tensors, as the host sees them, before a kernel may change them."""
    for storage in map(Tensor.untyped_storage, operands):
        if storage.nbytes() and not runtime.belongs_to_a_graph(storage.data_ptr()):  # an empty `out` is about to grow
            _capturing[0].before.append((storage, storage.clone()))


def record(kernel: Callable[[], object]) -> None:
    _capturing[0].kernels.append(kernel)
