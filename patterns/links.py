"""Fused products that gain from running as one call: siblings such as q, k and v, and the two of an MLP.

These patterns run on what the others have made, and only where code is generated.
"""

from collections.abc import Sequence

from torch.fx import Node

from fusepass.engine.effects import has_one_reader
from fusepass.engine.nodes import shape, val
from fusepass.engine.pattern import Context, Emit, Match, Pattern
from fusepass.engine.search import reached
from fusepass.epilogue.kinds import STORE
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused
from fusepass.ops.linked import LINKED
from fusepass.patterns.aten.views import MOST_VIEWS, same_order, views_before
from fusepass.patterns.region.replacement import emit_items
from fusepass.runtime.links import MOST_LINKED
from fusepass.runtime.target import target_for


def _can_link(node: Node) -> bool:
    if not (is_fused(node) and node.users and all("val" in x.meta for x in node.all_input_nodes)):
        return False
    call = call_of(node)
    is_plain = call.epilogue.is_plain and [output.kind for output in call.epilogue.outputs] == [STORE]
    return is_plain and val(call.weights[0]).dim() == 2 and target_for(val(node).device).links_products


def _reads_alike(first: Node, second: Node) -> bool:
    """One kernel is compiled for one dtype of the weights, and to multiply either integers or floats."""
    return len({(val(x.weights[0]).dtype, x.epilogue.is_integer) for x in map(call_of, (first, second))}) == 1


def match_chain(node: Node, context: Context) -> Match | None:
    *views, first = views_before(a := call_of(node).a)
    if not _can_link(first) or shape(first) != shape(a) or val(first).dtype != val(call_of(first).a).dtype:
        return None
    is_private = all(map(has_one_reader, (*views, first))) and a not in call_of(node).tensors[1:]
    return (
        _match("chained", [first, node], views, is_chain=True)
        if is_private and _reads_alike(first, node)
        else None
    )


def match_siblings(node: Node, context: Context) -> Match | None:
    """Each must have only weights and side inputs that need none of the others."""
    a = call_of(node).a
    views = reached(
        views_before(a)[-1:], lambda each: [x for x in each.users if same_order(x) is each], MOST_VIEWS
    )
    readers = {
        x
        for view in views
        if shape(view) == shape(a)
        for x in view.users
        if _can_link(x)
        and call_of(x).a is view
        and _reads_alike(x, node)
        and call_of(x).epilogue.prologue == call_of(node).epilogue.prologue
    }
    found = sorted(
        x for x in readers if x >= node and all(_is_ready(each, node) for each in call_of(x).tensors[1:])
    )
    found = found[:MOST_LINKED]
    if len(found) < 2 or found[0] is not node:
        return None
    return _match(f"with {len(found) - 1} more on the same rows", found, [], is_chain=False)


def _is_ready(node: Node, first: Node) -> bool:
    """Whether it could be computed before `first`. If not, waiting for it would keep a result alive."""
    before = reached([node], lambda each: each.all_input_nodes if each > first else [], MOST_VIEWS)
    return len(before) < MOST_VIEWS and not any(is_fused(each) and each >= first for each in before)


def _match(label: str, nodes: list[Node], views: list[Node], is_chain: bool) -> Match:
    calls, outputs = list(map(call_of, nodes)), nodes[is_chain:]
    tensors = [calls[0].a, *(each for call in calls for each in call.tensors[1:])]

    def build(emit: Emit) -> Sequence[Node]:
        texts = [call.text for call in calls]
        return emit_items(emit(LINKED, tensors, texts, is_chain, val=list(map(val, outputs))), emit)

    return Match(label, [*nodes, *views], nodes, tensors, outputs, build)


def _roots(context: Context) -> list[Node]:
    return list(filter(_can_link, context.graph.nodes))


LINKS = Pattern("chain", match_chain, roots=_roots), Pattern("siblings", match_siblings, roots=_roots)
