"""Traces a function on the metadata of a graph's nodes, dynamic sizes included."""

import collections
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from fusepass._compat._torch import (
    FakeTensorMode,
    core_decompositions,
    enable_python_dispatcher,
    outside_tracing,
    size_key,
)
from fusepass.engine.nodes import val
from fusepass.engine.pattern import Emit


def trace_on(function: Callable[..., Any], vals: Sequence[Any], **options: Any) -> Graph:
    """`options` go to make_fx."""
    modes = {getattr(each, "fake_mode", None) for each in vals if isinstance(each, torch.Tensor)}
    # make_fx, run on real tensors, gives each value a fake mode of its own.
    mode = (modes.pop() if len(modes) == 1 else None) or FakeTensorMode()
    # Working out a view's strides guards against sizes such as 1, for which the traced ops hold as well.
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    # The C++ forms of some composite ops would fix a dynamic size at the example's.
    with mode, unguarded, torch.no_grad(), enable_python_dispatcher():
        examples = [_like(x) if isinstance(x, torch.Tensor) else x for x in vals]
        graph = make_fx(lambda *tensors: function(*tensors), **options)(*examples).graph
    graph.eliminate_dead_code()
    return graph


def _like(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)


def trace_at(function: Callable[..., Any], vals: Sequence[torch.Tensor], level: str) -> Graph:
    """A graph holds a function in one of four forms: "export", "aten", "core" and "inductor"."""
    options: dict[str, Any] = {"pre_dispatch": level == "export"}
    if level == "inductor":
        from fusepass._compat._inductor import select_decomp_table

        options["decomposition_table"] = select_decomp_table()
    if level == "core":
        options["decomposition_table"] = core_decompositions()
    with outside_tracing():
        return trace_on(function, vals, **options)


def emit_graph(traced: Graph, inputs: Sequence[Node], emit: Emit) -> Any:
    """Adds the nodes of a traced function, and returns those of its results."""
    made = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    for node in traced.nodes:
        if node.op == "call_function":
            args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
            made[node] = emit(node.target, *args, val=node.meta.get("val"), kwargs=kwargs)
    return map_arg(traced.output_node().args[0], made.__getitem__)


def emit_traced(function: Callable[..., Any], inputs: Sequence[Node], emit: Emit, level: str) -> Node:
    return emit_graph(trace_at(function, [val(each) for each in inputs], level), inputs, emit)


def stand_ins(vals: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Tensors like these for users' code. Branching on a dynamic size raises, where it would add a guard."""
    mode = FakeTensorMode(shape_env=ShapeEnv())
    assert mode.shape_env is not None
    unknown: dict[Any, Any] = collections.defaultdict(mode.shape_env.create_unbacked_symint)

    def hidden(sizes: Sequence[int]) -> list[int]:
        return [key if isinstance(key, int) else unknown[key] for key in map(size_key, sizes)]

    with mode:
        return [
            torch.empty_strided(hidden(x.shape), hidden(x.stride()), dtype=x.dtype, device=x.device)
            for x in vals
        ]
