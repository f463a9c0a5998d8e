"""Compiles the kernels of fused graphs side by side, where their first calls would take them one at a time.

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
from fusepass.runtime.problem import Problem
from fusepass.runtime.target import Route, target_for

Layout = tuple[torch.dtype, tuple[Any, ...], tuple[Any, ...], Any]  # with shape, strides and offset


def precompile(*graphs: Graph) -> None:
    if (threads := _inductor.compile_threads()) <= 1:
        return
    jobs: dict[torch.device, list[tuple[Problem, Route]]] = {}
    nodes = (node for graph in graphs for node in graph.nodes if _has_examples(node))
    with _torch.outside_tracing():
        for text, device, count, layouts in dict.fromkeys(map(_call, nodes)):
            if all(None not in (*shape, *strides, offset) for _, shape, strides, offset in layouts):
                tensors = [_stand_in(*layout) for layout in layouts]
                problem, route = launch.foresee(tensors[:count], tensors[count:], text, device)
                if not route.is_library:
                    jobs.setdefault(device, []).append((problem, route))
        for device, own in jobs.items():
            if device.type == "cuda":
                _inductor.choose_triton_cache(device)
            target_for(device).compile_together(own, threads)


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
