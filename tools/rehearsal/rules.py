"""What CUDA refuses and a CPU's kernel would accept, and which calls make the host wait."""

from typing import Any

import torch
from torch._ops import OpOverload

from rehearsal.memory import CPU, alike, tensors

WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "unique_dim", "repeat_interleave"}
INDEXING = {"index", "_index_put_impl_"}  # their indices may be on the host
# As all pointwise operators do, these take a host tensor without dimensions for a number.
TAKING_HOST_SCALARS = {"where", "lerp", "fill", "masked_fill", "index_fill"}
TAKING_HOST_SCALARS |= {"_foreach_mul", "_foreach_div", "_foreach_add"}
# Of the operators that refuse `torch.use_deterministic_algorithms` on CUDA, those that image networks use.
NOT_DETERMINISTIC = {"_adaptive_avg_pool2d_backward", "adaptive_max_pool2d_backward", "grid_sampler_2d_backward"}


def wait() -> None:
    torch.cuda.current_stream().synchronize()  # which PyTorch's sync debug mode hears


def check(operator: OpOverload, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    operands = tensors((args[:1], args[2:]) if name in INDEXING else (args, kwargs))
    takes_scalars = torch.Tag.pointwise in operator.tags or name.rstrip("_") in TAKING_HOST_SCALARS
    if any(not tensor.is_cuda and (tensor.ndim or not takes_scalars) for tensor in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {operator}")
    if any(isinstance(leaf, torch.Generator) and leaf.device == CPU for leaf in (*args, *kwargs.values())):
        raise RuntimeError(f"Expected a 'cuda' device type for generator but found 'cpu' in {operator}")
    if name in ("mm", "bmm", "addmm", "dot") and not args[0].is_floating_point():
        raise RuntimeError(f"{operator} is not implemented on CUDA for {args[0].dtype}")
    if name == "_fused_sgd_" and not alike([group for group in args[:3] if group]):
        raise RuntimeError("params, grads and momentum buffers must have same dtype, device, and layout")
    if name in NOT_DETERMINISTIC and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{name.lstrip('_')}_cuda does not have a deterministic implementation, but you set it.")

    indices = tensors(args[1]) if name in INDEXING else []
    if name in WAITING or any(not index.is_cuda or index.dtype == torch.bool for index in indices):
        wait()
