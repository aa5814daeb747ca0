"""Capturing kernels as CUDA graphs, with every collective left out of them."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch

_under_way: list["Recording"] = []


class Recording:
    """Graphs and the calls between them, in the order in which they are replayed. All share one memory `pool`."""

    def __init__(self, pool: Any) -> None:
        self.parts: list[Callable[[], object]] = []
        self._pool = pool

    def replay(self) -> None:
        for part in self.parts:
            part()

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """The kernels within the block are recorded, and none of them runs. It must be on the `side_stream`."""
        with ExitStack() as stack:
            # PyTorch warns of a graph without kernels, and of the mode below.
            stack.enter_context(warnings.catch_warnings(action="ignore", category=UserWarning))
            # A wait would spoil the capture for CUDA. In this mode PyTorch refuses it first.
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
            if gc.isenabled():  # a collection could destroy an earlier graph, which a capture forbids
                stack.callback(gc.enable)
                gc.disable()
            self._begin()
            try:
                yield
            finally:
                self._end()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads go on using CUDA: those that read images, and NCCL's watchdog.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")
        _under_way.append(self)

    def _end(self) -> None:
        _under_way.clear()
        try:
            self._graph.capture_end()
        except RuntimeError:
            self._recover()
            raise
        self.parts.append(self._graph.replay)

    def _recover(self) -> None:
        """After a spoilt capture, PyTorch 2.11 leaves its allocator and its generator as they are during one."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        empty = torch.cuda.CUDAGraph()
        empty.capture_begin(capture_error_mode="thread_local")
        empty.capture_end()


def between_graphs(collective: Callable[[], object]) -> None:
    """Call a collective that works in place. A capture ends its graph instead, and replays will call it there.

    A collective inside a graph can hang, and nothing recovers from that.
    """
    if not _under_way:
        collective()
        return
    [recording] = _under_way
    recording._end()
    recording.parts.append(collective)
    recording._begin()


@contextmanager
def side_stream() -> Iterator[None]:
    """The default stream cannot be captured. A backward pass stays in this thread, since a capture must end in it."""
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(_stream()), torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch.cuda.synchronize()
        # Each capture must take cuBLAS's workspace from its own pool. PyTorch frees a shared one with any graph.
        torch._C._cuda_clearCublasWorkspaces()


@cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()
