"""How Inductor's generated Python calls a fused op. All that this uses of Inductor is private."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from torch._inductor import config, ir
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine, FreeLine
from torch._inductor.virtualized import V
from torch.fx import Graph

from fusepass.epilogue.text import parse
from fusepass.ops.gemm import DIRECT, is_fused

_MAY_OVERWRITE = "fusepass_may_overwrite"


def call_directly(graph: Graph) -> None:
    """Makes the code for this graph skip the dispatcher, and hand each op the tiles that it reads last."""
    # On another stream, an earlier reader may still be at work. Memory of a user's pool has to stay in it.
    shared = any(node.meta.get("custom", {}).keys() & {"stream", "mempool"} for node in graph.nodes)
    for node in filter(is_fused, graph.nodes):
        node.meta[_MAY_OVERWRITE] = not shared
        CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{node.target}"] = CustomCodegen(python=_write_call)


def _write_call(kernel: Any, writeline: Callable[[Any], None]) -> None:
    wrapper, meta, spent = V.graph.wrapper_code, kernel.fx_node.meta, {}
    if _MAY_OVERWRITE in meta:
        kernel = copy.copy(kernel)  # a C++ wrapper may be written from the same node afterwards
        kernel.python_kernel_name += f".{DIRECT}"
        if meta[_MAY_OVERWRITE] and _settings_allow_overwriting():
            spent = _spent_tiles(kernel)
    if spent:
        names = ", ".join(f"{index}: {buffer.get_name()}" for index, buffer in spent.items())
        keywords = [*kernel.codegen_kwargs(), f"spent={{{names}}}"]
        kernel.codegen_kwargs = lambda: keywords
    for buffer in spent.values():
        # A subgraph or a custom op may return a tensor that is held under another name too. Once this name
        # has a tensor of its own, every other holder shows in the storage's count, which the op checks.
        writeline(f"{buffer.get_name()} = {buffer.get_name()}.detach()")
    writeline(ExternKernelAllocLine(wrapper, kernel))
    for buffer in spent.values():
        # Left to Inductor, its memory would be given to a later buffer while a result lives there.
        wrapper.freed.add(buffer.get_name())
        writeline(FreeLine(wrapper, buffer))


def _settings_allow_overwriting() -> bool:
    # Memory planning carves buffers out of pools, by lifetimes that a result would not keep to.
    # An FX wrapper takes no line of Python, and calls the op itself.
    return config.inplace_buffers and not config.memory_planning and not V.graph.fx_wrapper


def _spent_tiles(kernel: Any) -> dict[int, Any]:
    """For each tile among the side inputs that nothing else reads from here on: its position and buffer."""
    (*operands, sides, text), _ = kernel.unflatten_args(kernel.inputs, kernel.constant_args)
    names, buffers = [tensor.get_name() for tensor in (*operands, *sides)], V.graph.scheduler.name_to_buf
    spent = {}
    for index, (kind, name) in enumerate(zip(parse(text).sides, names[len(operands) :], strict=True)):
        buffer = buffers.get(name) or V.graph.scheduler.name_to_donated_buffer.get(name)
        if kind == "tile" and names.count(name) == 1 and buffer and _is_spent(buffer):
            spent[index] = buffer.node
    return spent


def _is_spent(buffer: Any) -> bool:
    """The tests by which Inductor would give its memory to another buffer after this call."""
    call: Any = V.graph.scheduler.current_node
    return (
        buffer.get_name() in call.last_usage
        and buffer.can_free()
        and V.graph.wrapper_code.can_reuse(buffer.node)
        and type(buffer.node.get_output_spec()) is ir.FixedLayout  # a collective's memory has a subclass
    )
