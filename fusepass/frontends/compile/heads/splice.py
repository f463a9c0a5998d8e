"""Runs the patterns on each head of Dynamo's graph, and puts what they fuse in the place of its calls."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from fusepass._compat._torch import enter_autocast, exit_autocast, pytree, set_grad_enabled
from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.nodes import graph_modules, leave_note
from fusepass.engine.pattern import Pattern
from fusepass.engine.rewrite import origin
from fusepass.engine.run import WHY_NOT_MORE, run_patterns
from fusepass.epilogue.kinds import STORE
from fusepass.epilogue.text import to_text
from fusepass.frontends.compile.heads.calls import Head, LeftWhole, head_of, head_products, is_product
from fusepass.frontends.compile.heads.choice import Preference
from fusepass.frontends.compile.heads.distributed import OnDTensors, check_results, is_distributed
from fusepass.frontends.compile.heads.forward_gradients import ForwardGradients
from fusepass.frontends.compile.heads.gradient_flow import following, passes_gradients
from fusepass.frontends.compile.heads.lowering import becomes_tensor, is_plain, lower
from fusepass.frontends.compile.heads.nodes import is_without_grad, name, value
from fusepass.frontends.compile.heads.obstacles import has_special_autograd
from fusepass.frontends.compile.heads.returned_logits import ReturnedLogits
from fusepass.frontends.compile.narrowed_weights import narrow_head
from fusepass.ops.calls import call_of, read_call
from fusepass.ops.gemm import is_fused
from fusepass.ops.loss.forward_gradients import LOSS
from fusepass.patterns.aten.views import is_view
from fusepass.patterns.heads.matching import HEADS, LEFT_WHOLE

# On a node that took a call's place: its example does not say whether it needs a gradient.
_SPLICED = "fusepass_spliced"


def fuse_heads(
    module: GraphModule, patterns: Sequence[Pattern], only_faster: bool, for_memory: bool = False
) -> Callable[[Any], Any]:
    """Rewrites the module in place. What it is compiled to must go through the returned function.

    A head that is left here with no reason is one that the pass can still fuse or explain.
    """
    modules, returned = [each for _, each in graph_modules(module)], ReturnedLogits(module)
    if not any(each in HEADS for each in patterns) or any(has_special_autograd(m.graph) for m in modules):
        return returned.around
    for each in modules:
        products = head_products(each.graph)
        for product in products:
            try:
                # One with no users was a part of an earlier head.
                head = head_of(product) if product.users else None
                if head and head.outputs and is_plain(head):
                    _fuse(
                        head,
                        patterns,
                        Preference(only_faster, for_memory),
                        returned if each is module else None,
                    )
            except LeftWhole as reason:
                leave_note(product, LEFT_WHOLE, str(reason))
        if products:
            each.recompile()
    return returned.around


def _fuse(
    head: Head, patterns: Sequence[Pattern], preference: Preference, returned: ReturnedLogits | None
) -> None:
    """A subgraph has no `returned`."""
    graph = lower(head)
    outcomes = run_patterns(graph, patterns).values()
    nodes = list(filter(is_fused, graph.nodes))
    # Any other fusion is better made later, with the whole graph in view.
    if len(nodes) != 1 or not call_of(nodes[0]).epilogue.needs_whole_rows:
        if reason := next((each.reason for each in outcomes if each.reason and each.is_miss), None):
            raise LeftWhole(reason)
        return
    if is_distributed(head):
        check_results(head)
    traced: Any = graph.output_node().args[0]
    (node,), results = nodes, dict(zip(head.outputs, traced, strict=True))
    trained = [old for old in head.outputs if _gets_gradient(old, head)]
    logits = _only_returned(node, {old: results[old] for old in trained}, head, returned)
    gradients = None
    why_repeated: str | None = "it is inside a checkpoint or another nested graph"  # which may run twice
    if is_distributed(head):
        why_repeated = "its logits are a DTensor"
    elif trained and returned and call_of(node).epilogue.reduces_rows:
        placeholders = zip(graph.find_nodes(op="placeholder"), head.inputs, strict=True)
        sources = [new for new, old in placeholders if _needs_gradient(old)]
        gradients = ForwardGradients(node, [results[old] for old in trained if old is not logits], sources)
        why_repeated = gradients.why_not()
    if reason := preference.why_not(node, bool(trained), why_repeated):
        raise LeftWhole(reason)
    if returned and logits:
        returned.detach(logits, head)
        _detach(results[logits])
    if gradients and not why_repeated and preference.allows_forward_gradients(node):
        narrow_head(gradients.apply(preference.for_memory))
    _splice(graph, head)


def _gets_gradient(output: Node, head: Head) -> bool:
    """A loss that is only logged gets none."""
    users = (user for user in output.users if user not in head.calls)
    return _needs_gradient(output) and not is_without_grad(output) and not all(map(_ends_gradient, users))


def _needs_gradient(node: Node) -> bool:
    floats = (x for x in pytree.tree_leaves(value(node)) if torch.is_tensor(x) and x.is_floating_point())
    return any(x.requires_grad or node.meta.get(_SPLICED) for x in floats)


def _ends_gradient(user: Node) -> bool:
    return name(user) in ("item", "tolist") or (torch.is_tensor(value(user)) and not _needs_gradient(user))


def _only_returned(
    node: Node, trained: dict[Node, Any], head: Head, returned: ReturnedLogits | None
) -> Node | None:
    """The logits, if only the graph's caller could give them a gradient, and a loss beside them gets one."""
    epilogue = call_of(node).epilogue
    if not returned or not epilogue.reduces_rows or len(trained) < 2:
        return None
    stores = [item for item in node.users if item.args[1] in epilogue.positions(STORE)]
    views, read = following(stores, is_view), following(stores, passes_gradients)
    found = [old for old, new in trained.items() if not read.isdisjoint(pytree.tree_leaves(new))]
    fits = len(found) == 1 and isinstance(trained[found[0]], Node) and trained[found[0]] in views
    return found[0] if fits and returned.can_detach(found[0], head) else None


def _detach(result: Node) -> None:
    output = result.graph.output_node()
    with result.graph.inserting_before(output):
        detached = result.graph.call_function(torch.ops.aten.detach.default, (result,))
    output.replace_input_with(result, detached)


def _own_product(head: Head) -> Node:
    """The one that the report names: that of a student, and not its teacher's."""
    return next(filter(_needs_gradient, filter(is_product, head.calls)), head.calls[0])


def _splice(traced: Graph, head: Head) -> None:
    graph, product = head.calls[0].graph, _own_product(head)
    device, made = value(product).device, dict[Node, Node]()

    def add(target: Any, args: Any, kwargs: Any, like: Node) -> Node:
        node = graph.call_function(target, args, kwargs)
        node.meta = origin(product) | {"example_value": like.meta.get("val"), _SPLICED: True}
        return node

    on_dtensors = OnDTensors(add, head.inputs) if is_distributed(head) else None
    ends_without_grad = is_without_grad(head.calls[-1]) and not all(map(is_without_grad, head.calls))
    with graph.inserting_before(head.calls[-1].next):
        if ends_without_grad:  # the traced graph detaches what ran so
            graph.call_function(set_grad_enabled, (True,))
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
                    text = to_text(dataclasses.replace(call_of(node).epilogue, autocast=False))
                    args = read_call(args)._replace(text=text).args
                made[node] = (on_dtensors.add if on_dtensors else add)(node.target, args, kwargs, node)
                if is_fused(node) and WHY_NOT_MORE in node.meta:
                    leave_note(made[node], WHY_NOT_MORE, node.meta[WHY_NOT_MORE])
                if node.target is LOSS:  # under a memory budget, its three products would be repeated
                    made[node].meta["recompute"] = CheckpointPolicy.MUST_SAVE
        results: Any = map_arg(
            traced.output_node().args[0], lambda x: on_dtensors.whole(made[x], x) if on_dtensors else made[x]
        )
        graph.call_function(exit_autocast, (region,))
        if ends_without_grad:
            graph.call_function(set_grad_enabled, (False,))
    for old, new in zip(head.outputs, results, strict=True):
        if isinstance(new, Node):  # and not the sizes of the logits
            # A nested region reads from it whether a gradient flows.
            new.meta |= {"example_value": value(old), _SPLICED: old.meta.get(_SPLICED)}
        old.replace_all_uses_with(new)
    for node in reversed(head.calls):
        graph.erase_node(node)
