"""Runs the patterns on each head of Dynamo's graph, and puts what they fuse in the place of its calls."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from fusepass._compat._torch import enter_autocast, exit_autocast, pytree, size_hint
from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.nodes import graph_modules, val
from fusepass.engine.pattern import Pattern
from fusepass.engine.rewrite import origin
from fusepass.engine.run import run_patterns
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.text import to_text
from fusepass.frontends.compile.heads.calls import Head, LeftWhole, head_of, head_products
from fusepass.frontends.compile.heads.lowering import becomes_tensor, is_plain, lower
from fusepass.frontends.compile.heads.nodes import name, value
from fusepass.frontends.compile.heads.obstacles import has_special_autograd
from fusepass.ops.calls import call_of, read_call
from fusepass.ops.gemm import is_fused
from fusepass.ops.loss.forward_gradients import LOSS
from fusepass.patterns.aten.products import is_product
from fusepass.patterns.heads.forward_gradients import rows_and_depth
from fusepass.patterns.heads.matching import CROSS_ENTROPY, CROSS_ENTROPY_AHEAD, HEADS, LEFT_WHOLE
from fusepass.runtime.loss.row_chunks import why_not_repeat
from fusepass.runtime.target import target_for

_FEW_LOGITS = 2**20


def fuse_heads(
    module: GraphModule, patterns: Sequence[Pattern], only_faster: bool, for_memory: bool = False
) -> None:
    """A head that is left here with no reason is one that the pass can still fuse or explain."""
    modules = [each for _, each in graph_modules(module)]
    if not any(each in HEADS for each in patterns) or any(has_special_autograd(m.graph) for m in modules):
        return
    for each in modules:
        # A subgraph may be checkpointed, and would then take its gradients twice.
        ahead = [CROSS_ENTROPY_AHEAD] if each is module and CROSS_ENTROPY in patterns else []
        products = head_products(each.graph)
        for product in products:
            try:
                # One with no users was a part of an earlier head.
                head = head_of(product) if product.users else None
                if head and head.outputs and is_plain(head):
                    by_speed = only_faster and not (for_memory and _is_large(product))
                    _fuse(head, [*ahead, *patterns] if _trains(head) else patterns, by_speed)
            except LeftWhole as reason:
                product.meta["custom"] = {**product.meta.get("custom", {}), LEFT_WHOLE: str(reason)}
        if products:
            each.recompile()


def _is_large(product: Node) -> bool:
    """A dynamic size may grow, so the example's says nothing."""
    return not statically_known_true(value(product).numel() < _FEW_LOGITS)


def _trains(head: Head) -> bool:
    """Whether a gradient can come back to the head. A loss that is only logged gets none."""
    outputs = [node for node in head.outputs if _needs_gradient(value(node))]
    return any(not _ends_gradient(user) for node in outputs for user in node.users if user not in head.calls)


def _needs_gradient(x: Any) -> bool:
    return any(torch.is_tensor(each) and each.requires_grad for each in pytree.tree_leaves(x))


def _ends_gradient(user: Node) -> bool:
    return name(user) in ("item", "tolist") or (
        torch.is_tensor(value(user)) and not value(user).requires_grad
    )


def _fuse(head: Head, patterns: Sequence[Pattern], only_faster: bool) -> None:
    graph = lower(head)
    root = next(filter(is_product, graph.nodes))
    outcome = run_patterns(graph, patterns, only_faster=only_faster).get(root)
    if outcome and outcome.reason and outcome.is_miss:
        raise LeftWhole(outcome.reason)
    # Any other fusion is better made later, with the whole graph in view.
    nodes = [node for node in graph.nodes if is_fused(node) or node.target is LOSS]
    if len(nodes) != 1 or not _epilogue(nodes[0]).needs_whole_rows:
        return
    if only_faster and _trains(head) and is_fused(nodes[0]) and _epilogue(nodes[0]).reduces_rows:
        a = call_of(nodes[0]).a
        target, dtype = target_for(val(a).device), val(a).dtype
        if reason := why_not_repeat(target, _epilogue(nodes[0]), dtype, *rows_and_depth(a)):
            raise LeftWhole(_with_bytes_at_stake(reason, head.calls[0]))
    _splice(graph, head)


def _with_bytes_at_stake(reason: str, product: Node) -> str:
    size = (size_hint(value(product).numel()) or 0) * value(product).dtype.itemsize
    return f'{reason}; the option "fusepass.prefer": "memory" saves its {size / 2**20:,.0f} MiB of logits'


def _epilogue(node: Node) -> Epilogue:
    return call_of(node).epilogue


def _splice(traced: Graph, head: Head) -> None:
    graph, product = head.calls[0].graph, head.calls[0]
    device, made = value(product).device, dict[Node, Node]()

    def add(target: Any, args: Any, kwargs: Any, like: Node) -> Node:
        node = graph.call_function(target, args, kwargs)
        node.meta = origin(product) | {"example_value": like.meta.get("val")}
        return node

    with graph.inserting_before(head.calls[-1].next):
        # The traced graph already has the casts that autocast made.
        region = graph.call_function(enter_autocast, (device.type, None, False, None))
        for placeholder, node in zip(traced.find_nodes(op="placeholder"), head.inputs, strict=True):
            if becomes_tensor(node, head):  # by a product: `torch.tensor` would fix its value
                one = add(torch.ones, ((),), {"dtype": torch.float32, "device": device}, placeholder)
                node = add(operator.mul, (one, node), {}, placeholder)
            made[placeholder] = node
        for node in traced.nodes:
            if node.op == "call_function" and (node.users or not reads_metadata_only(node)):
                args, kwargs = map_arg((node.args, node.kwargs), made.__getitem__)
                if is_fused(node):
                    text = to_text(dataclasses.replace(_epilogue(node), autocast=False))
                    args = read_call(args)._replace(text=text).args
                made[node] = add(node.target, args, kwargs, node)
                if node.target is LOSS:  # under a memory budget, its three products would be repeated
                    made[node].meta["recompute"] = CheckpointPolicy.MUST_SAVE
        graph.call_function(exit_autocast, (region,))
    results: Any = map_arg(traced.output_node().args[0], made.__getitem__)
    for old, new in zip(head.outputs, results, strict=True):
        if isinstance(new, Node):  # and not the sizes of the logits
            new.meta["example_value"] = value(old)  # a nested region reads from it whether a gradient flows
        old.replace_all_uses_with(new)
    for node in reversed(head.calls):
        graph.erase_node(node)
