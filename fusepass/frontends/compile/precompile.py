"""Starts compiling a graph's kernels as soon as it is fused, so that they overlap each other and Inductor.

A call is foreseen from the example's sizes and strides. If the real one differs, it compiles its own kernel.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._compat import _inductor, _torch
from fusepass.engine.nodes import val
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused
from fusepass.runtime import launch

Layout = tuple[torch.dtype, tuple[Any, ...], tuple[Any, ...], Any]  # with shape, strides and offset


def precompile(graph: Graph) -> None:
    if (threads := _inductor.compile_threads()) <= 1:
        return
    for text, device, count, layouts in dict.fromkeys(map(_call, filter(_has_examples, graph.nodes))):
        known = all(None not in (*shape, *strides, offset) for _, shape, strides, offset in layouts)
        if known:
            if device.type == "cuda":
                _inductor.choose_triton_cache(device)
            with _torch.outside_tracing():
                tensors = [_stand_in(*layout) for layout in layouts]
                launch.foresee(tensors[:count], tensors[count:], text, device, threads)


def _has_examples(node: Node) -> bool:
    """A user's pass may add nodes without any."""
    return is_fused(node) and all("val" in each.meta for each in node.all_input_nodes)


def _call(node: Node) -> tuple[str, torch.device, int, tuple[Layout, ...]]:
    """The epilogue, the device, how many of the tensors are operands, and each one's layout."""
    call = call_of(node)
    return call.text, val(call.a).device, len(call.operands), tuple(_layout(val(x)) for x in call.tensors)


def _layout(x: torch.Tensor) -> Layout:
    shape, strides = (tuple(map(_torch.size_hint, sizes)) for sizes in (x.shape, x.stride()))
    return x.dtype, shape, strides, _torch.size_hint(x.storage_offset())


def _stand_in(dtype: torch.dtype, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    """It has no memory. Its address is its offset, which is aligned where the real tensor's is."""
    return torch.empty(0, dtype=dtype, device="meta").as_strided(shape, strides, offset)
