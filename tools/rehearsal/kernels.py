"""Each CUDA kernel of the simulated GPU, as the CPU's on the same memory."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from rehearsal import graphs, rules
from rehearsal.memory import CPU, mapped, on_host, tensors
from rehearsal.stand_ins import STAND_INS


def kernel(operator: OpOverload, *args: Any, **kwargs: Any) -> Any:
    name = operator._schema.name.removeprefix("aten::")
    rules.check(operator, name, args, kwargs)
    originals: dict[int, tuple[Tensor, Tensor]] = {}

    def to_host(tensor: Tensor) -> Tensor:
        alias = (
            on_host(tensor)
            if tensor.numel()
            else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
        )
        originals[id(alias)] = tensor, alias
        return alias

    def to_device(result: Tensor) -> Tensor:
        if id(result) in originals:
            tensor = originals[id(result)][0]
            if tensor.shape == result.shape:
                return tensor
            tensor.resize_(result.numel()).as_strided_(result.shape, result.stride())  # it was an empty `out`
        else:
            tensor = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device="cuda")
        on_host(tensor).copy_(result)
        return tensor

    host_args, host_kwargs = mapped(to_host, (args, kwargs))
    if name.startswith("bitwise") and operator._overloadname == "Tensor":  # a number arrives here unwrapped
        host_args = [torch.as_tensor(arg) for arg in host_args]
    if "device" in kwargs:
        host_kwargs["device"] = CPU
    compute = partial(STAND_INS.get(operator, operator), *host_args, **host_kwargs)
    if not graphs.is_capturing():
        return mapped(to_device, compute())

    graphs.remember(tensors((host_args, host_kwargs)))
    results = mapped(to_device, compute())
    places = [on_host(result) for result in tensors(results)]
    graphs.record(lambda: [place.copy_(value) for place, value in zip(places, tensors(compute()), strict=True)])
    return results


def copy(target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
    source = torch.as_tensor(source)
    host = source if target.is_cuda else target
    if target.is_cuda != source.is_cuda and not (non_blocking and host.is_pinned()):
        rules.wait()
    compute = partial(on_host(target).copy_, on_host(source))
    if graphs.is_capturing():
        graphs.remember([on_host(target)])
        graphs.record(compute)
    compute()
    return target
