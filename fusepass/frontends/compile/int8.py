"""Gives a kernel the work before an int8 product: quantising its rows, and rounding its scales."""

import dataclasses
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import size_key
from fusepass.engine.nodes import CAST_OPS, op_name, shape, val
from fusepass.engine.pattern import Context
from fusepass.engine.rewrite import erase_unused, origin
from fusepass.epilogue.bind import is_narrowed
from fusepass.epilogue.expr import Expr, call, inputs_of, side, walk
from fusepass.epilogue.int8 import ELEMENT, MAX_PROLOGUE_STEPS, MAX_ROW_VALUES, Int8, row_value
from fusepass.epilogue.kinds import COLUMN, ROW, SCALAR
from fusepass.epilogue.primitives import CAST_TO
from fusepass.epilogue.text import to_text
from fusepass.frontends.compile.fused_nodes import rewrite
from fusepass.frontends.compile.links import is_overwritten
from fusepass.ops.calls import FusedCall, call_of
from fusepass.ops.gemm import is_fused
from fusepass.patterns.aten.quantisers import Quantiser, Unreadable
from fusepass.patterns.aten.views import views_before
from fusepass.runtime.dispatch.decisions import algo_of
from fusepass.runtime.target import target_for


def round_scales_in_kernels(graph: Graph) -> None:
    """torchao casts a weight's scales to 16 bits at each call, which takes a kernel for each layer."""
    for node in [x for x in graph.nodes if is_fused(x) and call_of(x).epilogue.int8]:
        old = call_of(node)
        sides, names = list(old.sides), {}
        for at in old.epilogue.sides_of(ROW):
            cast = views_before(sides[at])[-1]
            wide = cast.all_input_nodes[0] if op_name(cast) in CAST_OPS else cast
            if (
                wide.op == "placeholder"
                and is_narrowed(val(cast).dtype, val(wide).dtype)
                and _is_steady(wide, cast)
            ):
                sides[at] = _reshaped(wide, [-1], node)
                names[side(at)] = _typed(side(at), val(cast).dtype)
        if names:
            rewrite(node, sides, outputs=old.epilogue.outputs_with(names))
            erase_unused(list(old.sides))


def _is_steady(source: Node, cast: Node) -> bool:
    return val(source).device == val(cast).device and not is_overwritten(source)


def _reshaped(x: Node, sizes: list[int], reader: Node) -> Node:
    with reader.graph.inserting_before(reader):
        new = reader.graph.call_function(torch.ops.aten.reshape.default, (x, sizes))
    new.meta = origin(reader) | {"val": val(x).reshape(sizes)}
    return new


def quantise_in_kernels(graph: Graph) -> None:
    """Gives a product of int8 the floats that its rows are made from, and those steps as a prologue."""
    calls = {node: call_of(node) for node in graph.nodes if is_fused(node)}
    nodes = [node for node, each in calls.items() if each.epilogue.int8 == Int8(is_integer=True)]
    nodes = [node for node in nodes if target_for(val(calls[node].a).device).quantises_rows]
    if not nodes:
        return
    _ask_sizes_once(graph)
    context = Context(graph, (), compiled=True, only_faster=False)
    for node in nodes:
        old = call_of(node)
        if new := _with_prologue(node, context):
            problem = new.foreseen()
            if problem and not algo_of(problem).is_library:
                node.args = new.args
            erase_unused([*old.tensors, new.a])


def _ask_sizes_once(graph: Graph) -> None:
    """A node that asks the integers for a size would keep them, and all that makes them, in the graph."""
    first: dict[Any, Node] = {}
    for node in [x for x in graph.nodes if isinstance(x.meta.get("val"), torch.SymInt)]:
        same = first.setdefault(size_key(node.meta["val"]), node)
        if same is not node and op_name(node) == "aten.sym_size":
            node.replace_all_uses_with(same)
            graph.erase_node(node)


def _with_prologue(node: Node, context: Context) -> FusedCall | None:
    old = call_of(node)
    try:
        quantiser = Quantiser(old.a)
        integers = quantiser.read(old.a)
    except Unreadable:  # Inductor then writes the integers, and the kernel reads them
        return None
    found = _row_values(old, quantiser)
    prologue, depth = (*integers.args, *dict.fromkeys(found.values())), shape(old.a)[-1]
    fits = len(prologue) <= 1 + MAX_ROW_VALUES and len(walk(prologue)) <= MAX_PROLOGUE_STEPS
    if not (fits and ELEMENT in inputs_of(integers) and isinstance(depth, int) and val(old.a).dim() == 2):
        return None
    if any(context.barrier_between(each, node) for each in quantiser.values.keys() & context.barrier.keys()):
        return None
    names = {
        side(at): _typed(row_value(prologue.index(value) - 1), val(old.sides[at]).dtype)
        for at, value in found.items()
    }
    outputs = old.epilogue.outputs_with(names)
    epilogue = dataclasses.replace(
        old.epilogue, outputs=outputs, autocast=False, int8=Int8(True, prologue=prologue)
    )
    kept = [at for at in range(len(old.sides)) if at not in found]
    a = _reshaped(quantiser.floats, [-1, depth], node)
    return FusedCall(a, old.weights, [old.sides[at] for at in kept], to_text(epilogue.reading(kept)))


def _row_values(fused: FusedCall, quantiser: Quantiser) -> dict[int, Expr]:
    """The side inputs that follow from the extremes of the rows. That of a single row counts as a scalar."""
    found = {}
    for at in fused.epilogue.sides_of(COLUMN, SCALAR):
        try:
            value = quantiser.read(fused.sides[at])
        except Unreadable:  # it stays a side input
            continue
        if ELEMENT not in inputs_of(value) and shape(fused.sides[at]):
            found[at] = value
    return found


def _typed(value: Expr, dtype: torch.dtype) -> Expr:
    return value if dtype == torch.float32 else call(CAST_TO[dtype], value)
