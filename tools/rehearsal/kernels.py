"""Each CUDA kernel as the CPU's on the same memory or, while counting, as its shapes alone."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils.flop_counter import flop_registry

from rehearsal import rules, tally
from rehearsal.memory import CPU, alike, mapped, on_host, tensors
from rehearsal.stand_ins import STAND_INS
from rehearsal.tally import COUNTING

HOST = torch.device("meta") if COUNTING else CPU
GATHERING = {"index", "index_select", "gather"}  # they touch only the rows that they name
SMALL = 2**16  # bytes


def kernel(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = operator._schema.name.removeprefix("aten::")
    rules.check(operator, name, args, kwargs)
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(tensor: Tensor) -> Tensor:
        if COUNTING or not tensor.numel():
            alias = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=HOST)
        else:
            alias = on_host(tensor)
        originals[id(alias)] = tensor, alias
        return alias

    def to_device(result: Tensor) -> Tensor:
        if id(result) in originals:
            tensor = originals[id(result)][0]
            if tensor.shape == result.shape:
                return tensor
            tensor.resize_(result.numel()).as_strided_(result.shape, result.stride())  # it was an empty `out`
        elif COUNTING and result.ndim == 4 and result.shape[2] > 1 and name.startswith(("convolution", "max_pool")):
            # Their shape functions do not know that cuDNN keeps the layout.
            tensor = torch.empty(result.shape, dtype=result.dtype, device="cuda", memory_format=torch.channels_last)
        else:
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cuda")
        if not COUNTING:
            on_host(tensor).copy_(result)
        return tensor

    host_args, host_kwargs = mapped(to_host, (args, kwargs))
    if name.startswith("bitwise") and operator._overloadname == "Tensor":  # a number arrives here unwrapped
        host_args = [torch.as_tensor(arg) for arg in host_args]
    if "device" in kwargs:
        host_kwargs["device"] = HOST
    if COUNTING and not operator._schema.returns:
        result = None
    elif COUNTING and name == "_local_scalar_dense":
        result = 1
    else:
        result = mapped(to_device, STAND_INS.get(operator, operator)(*host_args, **host_kwargs))
    if COUNTING:
        _count(operator, name, args, kwargs, result)
    return result


def _count(operator: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    lists = [group for group in args if isinstance(group, list) and tensors(group)]
    one_by_one = name.startswith("_foreach") and not alike(lists)
    tally.add("operators", len(lists[0]) if one_by_one else 1)
    formula = flop_registry.get(operator.overloadpacket)
    flops = formula(*args, **kwargs, out_val=result) if formula else 0
    tally.add("arithmetic, GFLOP", flops / 1e9)
    tally.add("traffic of products, MB" if flops else "traffic outside products, MB", _moved(name, args, result) / 1e6)


def _moved(name: str, args: tuple[Any, ...], result: Any) -> int:
    """The bytes that a kernel reads and writes: each operand once, unless it is known to do otherwise."""
    if name in GATHERING:
        return 2 * result.nbytes
    if name == "_index_put_impl_":
        return 2 * args[2].nbytes
    if name in ("fill_", "zero_"):
        return result.nbytes
    operands = [tensor for tensor in tensors((args, result)) if tensor.is_cuda]
    moved = sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in operands)
    if name == "native_batch_norm" and args[5]:
        return moved + args[0].nbytes  # a pass for the statistics
    if name == "native_batch_norm_backward":
        return moved + args[0].nbytes * (2 if args[7] else 1)  # a pass for the sums
    return moved


def copy(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    source = torch.as_tensor(source)
    if target.is_cuda == source.is_cuda:
        tally.add("operators")
        tally.add("traffic outside products, MB", target.numel() * (target.itemsize + source.itemsize) / 1e6)
    else:
        way, host = ("to device", source) if target.is_cuda else ("to host", target)
        tally.add(f"copies {way}")
        tally.add(f"copies {way}, MB", source.nbytes / 1e6)
        if not (non_blocking and host.is_pinned()):
            rules.wait()

    # A count needs the values of small tables too: DDP sends itself some.
    is_table = not target.is_floating_point() and all(t.untyped_storage().nbytes() < SMALL for t in (target, source))
    if is_table or not COUNTING:
        on_host(target).copy_(on_host(source))
    elif not target.is_cuda:
        target.copy_(-1 - torch.rand(target.shape))  # finite, and no valid index: evictions become random
    return target
