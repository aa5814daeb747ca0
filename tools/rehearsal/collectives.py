"""NCCL, as gloo under NCCL's rule that tensors are dense and on the device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload

from rehearsal.memory import mapped, on_host, tensors

OPERATORS = {
    "allreduce_": "all_reduce",
    "allgather_": "all_gather",
    "_allgather_base_": "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor",
    "broadcast_": "broadcast",
}


def collective(operator: OpOverload, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """The CUDA kernel of a collective, also of those that DDP calls from C++."""
    if not all(tensor.is_cuda and torch.ops.aten.is_non_overlapping_and_dense(tensor) for tensor in tensors(args)):
        raise ValueError("Tensors must be CUDA and dense")
    if torch.cuda.is_current_stream_capturing():
        raise SystemExit("A collective was captured in a graph, where it can hang.")
    results = tensors(args[0])
    _, work = operator(*mapped(on_host, args), **kwargs)
    dist.Work.unbox(work).wait()
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result(results)
    return args[0], torch._C._distributed_c10d._create_work_from_future(done).boxed()


def replace_nccl() -> None:
    start = dist.init_process_group

    def init_process_group(backend: str | None = None, **options: Any) -> None:
        if backend == "nccl":
            for name in OPERATORS.values():
                setattr(dist, name, _refusing_host_tensors(getattr(dist, name)))
            dist.get_backend = lambda group=None: dist.Backend("gloo" if group else "nccl")
        start("gloo" if backend == "nccl" else backend, **options)

    dist.init_process_group = init_process_group  # type: ignore[assignment]


def _refusing_host_tensors(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("group") is None and not all(tensor.is_cuda for tensor in tensors(args)):
            raise RuntimeError("No backend type associated with device type cpu")
        return function(*args, **kwargs)

    return checked
