"""The simulated GPU: the CPU's kernels in the place of CUDA's, so that there are values."""

import os
import warnings
from functools import partial

import torch
import torch.utils._triton

from rehearsal import collectives, graphs, kernels

# These launch nothing, so PyTorch's own can run.
UNTOUCHED = {"empty", "empty_strided", "set_", "resize_", "record_stream", "is_set_to", "_efficientzerotensor"}
# A library's kernels last as long as it does.
LIBRARIES = {space: torch.library.Library(space, "IMPL") for space in ("aten", "c10d")}


def install() -> None:
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    names = torch._C._dispatch_get_all_op_names()
    on_cuda = {name for name in names if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")}
    for full_name in (on_cuda | {"aten::convolution"}) - {"aten::copy_"}:
        _replace(full_name)
    LIBRARIES["aten"].impl("copy_", kernels.copy, "CUDA")
    collectives.replace_nccl()
    for fused_attention in ("cudnn", "flash", "mem_efficient"):  # the CPU has none of these kernels
        getattr(torch.backends.cuda, f"enable_{fused_attention}_sdp")(False)
    torch.cuda.CUDAGraph = graphs.Graph  # type: ignore[misc]
    torch.compile = partial(torch.compile, backend="aot_eager")  # Dynamo and AOTAutograd, and no Inductor
    # Triton's interpreter is slow, so a run finds Triton only if that is asked for.
    os.environ["TRITON_INTERPRET"] = "1"
    torch.utils._triton.has_triton = lambda: "SIM_TRITON" in os.environ  # type: ignore[assignment]


def _replace(full_name: str) -> None:
    space, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    if (space == "aten" and name not in UNTOUCHED) or (space == "c10d" and name in collectives.OPERATORS):
        operator = getattr(getattr(getattr(torch.ops, space), name), overload or "default")
        stand_in = kernels.kernel if space == "aten" else collectives.collective
        if not operator.is_view:
            LIBRARIES[space].impl(operator, partial(stand_in, operator), "CUDA")
