"""Traces a head's calls to ATen, runs the patterns on that, and puts the result into Dynamo's graph."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.node import map_arg

from fusepass._torch import (
    FakeTensor,
    enable_python_dispatcher,
    enter_autocast,
    exit_autocast,
    outside_tracing,
    pytree,
    size_hint,
    size_key,
)
from fusepass.early.calls import Immovable, calls_of, computes_in_one_dtype, heads, name, value
from fusepass.engine.effects import is_movable, reads_metadata_only
from fusepass.engine.nodes import describe, graph_modules, op_name, shape, val
from fusepass.engine.pattern import Pattern
from fusepass.engine.rewrite import origin
from fusepass.engine.run import run_patterns
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.text import parse, to_text
from fusepass.ops.gemm import is_fused
from fusepass.patterns.heads import HEADS, LEFT_WHOLE
from fusepass.patterns.products import is_product
from fusepass.triton_kernels.choice import why_not_repeat


def fuse_heads(module: GraphModule, patterns: Sequence[Pattern], only_faster: bool) -> None:
    if not any(pattern in HEADS for pattern in patterns):
        return
    for _, each in graph_modules(module):
        products = heads(each.graph)
        for product in products:
            # One with no users was a part of an earlier head.
            if product.users and (reason := _fuse_head(product, patterns, only_faster)):
                product.meta["custom"] = {**product.meta.get("custom", {}), LEFT_WHOLE: reason}
        if products:
            each.recompile()


def _fuse_head(product: Node, patterns: Sequence[Pattern], only_faster: bool) -> str | None:
    """Returns why the head stays as it is, unless the pass will find that out by itself."""
    try:
        calls = calls_of(product)
    except Immovable as obstacle:
        return str(obstacle)
    inputs = [*dict.fromkeys(each for node in calls for each in node.all_input_nodes if each not in calls)]
    outputs = [node for node in calls if any(user not in calls for user in node.users)]
    if not outputs or not all(map(_is_plain, pytree.tree_leaves([*map(value, (*inputs, *calls))]))):
        return None
    for node in calls:
        _equate_rows(node)
    graph = _trace(calls, inputs, outputs)
    if fixed := next(filter(_is_fixed, graph.nodes), None):
        return f"{describe(fixed)} is random, or has an effect, between the product and the loss"
    root = next(filter(is_product, graph.nodes))
    outcome = run_patterns(graph, patterns, only_faster=only_faster).get(root)
    # Any other fusion is better made later, with the whole graph in view.
    fused = [node for node in graph.nodes if is_fused(node)]
    if len(fused) != 1 or not (_epilogue(fused[0]).reduces_rows or _epilogue(fused[0]).has_softmax):
        return outcome.reason if outcome else None
    if only_faster and any(each.requires_grad for each in map(value, calls) if torch.is_tensor(each)):
        a = val(fused[0].all_input_nodes[0])
        if reason := why_not_repeat(_epilogue(fused[0]), size_hint(a.shape[-1]) or 0, a.device):
            return reason
    _splice(graph, calls, inputs, outputs)
    return None


def _epilogue(node: Node) -> Epilogue:
    return parse(str(node.args[-1]))


def _is_plain(x: Any) -> bool:
    """Tensor subclasses and torch.func's wrappers are unwrapped only later."""
    if isinstance(x, torch.Tensor):
        return type(x) is FakeTensor and x.layout == torch.strided and not (x.is_nested or x.is_meta)
    return isinstance(x, int | float | torch.SymInt | torch.SymFloat | torch.Size)


def _is_fixed(node: Node) -> bool:
    return node.op in ("call_function", "get_attr") and not is_movable(node) and not reads_metadata_only(node)


def _equate_rows(node: Node) -> None:
    """Unlike a loss's labels, gather's index may have fewer rows. Here a guard can rule that out."""
    if name(node) == "gather":
        x, index = [each for each in map(value, node.all_input_nodes) if torch.is_tensor(each)][:2]
        for size, own in zip(x.shape[:-1], index.shape[:-1], strict=False):
            guard_or_false(size == own)


def _trace(calls: list[Node], inputs: list[Node], outputs: list[Node]) -> Graph:
    def run(*given: Any) -> list[Any]:
        known = dict(zip(inputs, given, strict=True))
        for node in calls:
            known[node] = _call(node, *map_arg((node.args, node.kwargs), known.__getitem__))
        return [known[node] for node in outputs]

    mode = value(calls[0]).fake_mode
    with outside_tracing(), mode, torch.no_grad(), enable_python_dispatcher():
        graph = make_fx(run, pre_dispatch=True)(*(_fresh(value(node)) for node in inputs)).graph
    _size_from_inputs(graph)
    graph.eliminate_dead_code()
    return graph


def _fresh(x: Any) -> Any:
    is_tensor = isinstance(x, torch.Tensor)
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) if is_tensor else x


def _call(node: Node, args: Any, kwargs: Any) -> Any:
    """Runs with autocast off. The dtype that Dynamo saw tells which casts autocast would have made."""

    def call(args: Any, kwargs: Any) -> Any:
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def cast(x: torch.Tensor) -> torch.Tensor:
        return x.to(seen.dtype) if x.is_floating_point() and x.dtype != seen.dtype else x

    seen = value(node)
    if not isinstance(seen, torch.Tensor):
        return call(args, kwargs)
    if not computes_in_one_dtype(node) and (result := call(args, kwargs)).dtype == seen.dtype:
        return result
    return call(*pytree.tree_map_only(torch.Tensor, cast, (args, kwargs)))


def _size_from_inputs(graph: Graph) -> None:
    """Labels are often viewed with the logits' sizes, which must not make them wait for the logits."""
    tensors = [node for node in graph.find_nodes(op="placeholder") if torch.is_tensor(node.meta.get("val"))]
    dims = {size: (node, dim) for node in tensors for dim, size in enumerate(shape(node))}
    for node in graph.nodes:
        if op_name(node) == "aten.sym_size":
            node.args = dims.get(size_key(node.meta["val"]), node.args)


def _splice(traced: Graph, calls: list[Node], inputs: list[Node], outputs: list[Node]) -> None:
    graph, product = calls[0].graph, calls[0]
    made = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(calls[-1].next):
        region = graph.call_function(enter_autocast, (value(product).device.type, None, False, None))
        for node in traced.nodes:
            if node.op == "call_function" and (node.users or not reads_metadata_only(node)):
                args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
                if is_fused(node):
                    args = (*args[:-1], to_text(dataclasses.replace(_epilogue(node), autocast=False)))
                made[node] = graph.call_function(node.target, args, kwargs)
                made[node].meta = origin(product) | {"example_value": node.meta.get("val")}
        graph.call_function(exit_autocast, (region,))
    results: Any = map_arg(traced.output_node().args[0], made.__getitem__)
    for old, new in zip(outputs, results, strict=True):
        old.replace_all_uses_with(new)
    for node in reversed(calls):
        graph.erase_node(node)
