"""Compiled graphs by Inductor's own count: it lowers and fuses them for CUDA, and stops short of writing Triton."""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx
from torch._inductor.debug import DebugContext
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import MultiOutput
from torch._inductor.scheduler import NopKernelSchedulerNode
from torch._inductor.virtualized import V
from torch.fx import GraphModule

from rehearsal import tally

TRAFFIC = "traffic outside products, MB"


def install() -> None:
    def backend(graph: GraphModule, inputs: list[Any], **_: Any) -> Any:
        return compile_fx.compile_fx(graph, inputs, inner_compile=_counted)

    torch.compile = partial(torch.compile, backend=backend)
    patch("torch._inductor.scheduler.has_triton", lambda: True).start()
    # These would time kernels, or hand back another process's graphs.
    torch._inductor.config.shape_padding = False
    torch.compiler.config.force_disable_caches = True


def _counted(graph: GraphModule, inputs: list[Any], is_backward: bool = False, **_: Any) -> Any:
    """A function that runs the graph for its shapes, and adds Inductor's kernels and bytes to the tally."""
    fake_mode = detect_fake_mode(inputs)
    assert fake_mode is not None
    with V.set_fake_mode(fake_mode), DebugContext():
        compile_fx._recursive_record_original_output_strides(graph)
        lowering = GraphLowering(graph, inputs, shape_env=fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            nodes = [node for node in lowering.scheduler.nodes if _is_launch(node)]
            moved = sum(node.get_read_write_buffers_sizes() for node in nodes if not _is_product(node))

    def run(arguments: list[Any]) -> Any:
        with tally.leaving_out("operators", TRAFFIC):
            outputs = torch.fx.Interpreter(graph).boxed_run(arguments)
        tally.add("operators", len(nodes))
        tally.add(TRAFFIC, moved / 1e6)
        return outputs

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _is_launch(node: Any) -> bool:
    return not isinstance(node, NopKernelSchedulerNode) and not isinstance(node.node, MultiOutput)


def _is_product(node: Any) -> bool:
    name = str(getattr(node.node, "op_overload", ""))
    return node.is_extern() and ("convolution" in name or "mm" in name)
