"""How Inductor's generated Python calls a fused op. All that this uses of Inductor is private."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.virtualized import V
from torch.fx import Graph

from fusepass.ops.gemm import DIRECT, is_fused

_IS_DIRECT = "fusepass_is_direct"


def call_directly(graph: Graph) -> None:
    """Makes the code for this graph skip the dispatcher."""
    for node in filter(is_fused, graph.nodes):
        node.meta[_IS_DIRECT] = True
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{node.target}"] = CustomCodegen(python=_write_call)


def _write_call(kernel: Any, writeline: Callable[[Any], None]) -> None:
    if _IS_DIRECT in kernel.fx_node.meta:
        kernel = copy.copy(kernel)  # a C++ wrapper may be written from the same node afterwards
        kernel.python_kernel_name += f".{DIRECT}"
    writeline(ExternKernelAllocLine(V.graph.wrapper_code, kernel))
