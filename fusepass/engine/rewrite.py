"""Checks a match against the rest of the graph, and puts its replacement in."""

from collections.abc import Callable, Collection
from typing import Any

from torch.fx import Node

from fusepass.engine.effects import is_movable, is_private_write, reads_metadata_only
from fusepass.engine.nodes import describe
from fusepass.engine.pattern import Context, Match
from fusepass.engine.search import SEARCH_LIMIT, reached, users_up_to

# Marks a node that something outside the graph refers to by name.
BOUNDARY = "fusepass_boundary"
# Marks an input for which a functional program returns a new value.
OVERWRITTEN = "fusepass_overwritten"
# Holds the name of the user's pattern whose result a node is. A fused op needs none: its text says it all.
LABEL = "fusepass_label"
# On a gated node: where its second product came from.
PARTNER = "fusepass_partner"
SIDE_GEMM = "fusepass_side_gemm"  # likewise, for each of its side products

# Metadata about a node's own value, which no other node may inherit.
_VALUE_KEYS = (
    "val",
    "tensor_meta",
    "example_value",
    "unbacked_bindings",
    "eager_input_vals",
    BOUNDARY,
    LABEL,
    PARTNER,
    SIDE_GEMM,
)


def why_unsafe(root: Node, match: Match, context: Context) -> str | None:
    anchor = _anchor(root, match)
    for node in (*match.nodes, anchor):
        if barrier := context.barrier_between(root, node):
            return in_the_way(barrier)
    for node in match.nodes:
        if not is_movable(node):
            return f"{describe(node)} is random or has a side effect, so it cannot be replaced"
    for node in match.nodes:
        if node.meta.get(BOUNDARY) and (
            node not in match.outputs or not node.users.keys().isdisjoint(match.nodes)
        ):
            return "the ops cross the edge of a module in preserve_module_call_signature; remove it there"
    gone = _replaced(match)
    for node in set(match.nodes) - gone:
        if is_private_write(node) and node.args[0] in match.inputs:
            return (
                f"{describe(node)} writes in place to a tensor that the fused op reads; write it out of place"
            )
    for node in match.costly:
        if node not in gone:
            user = _outside_user(node, match, gone)
            return (
                f"the result of {describe(node)} is also used outside the ops that would fuse, "
                f"by {describe(user)}, so fusing would compute it twice"
            )
    early = _early_users(match, anchor)
    if len(early) > SEARCH_LIMIT or not early.isdisjoint(match.inputs):
        return "the fused op would need a tensor that is computed from one of its results"
    for node in early - gone:
        if not is_movable(node) and not reads_metadata_only(node):
            return (
                f"{describe(node)} cannot be moved, and reads a result before all inputs of the fused op "
                "exist; compute those inputs first"
            )
    return None


def _outside_user(node: Node, match: Match, gone: set[Node]) -> Node:
    kept = reached([node], lambda each: each.users.keys() - gone if each in match.nodes else ())
    return min((each for each in kept if each not in match.nodes), default=node)


def in_the_way(barrier: Node) -> str:
    return f"{describe(barrier)} may change a tensor between the ops that would fuse; move it out of there"


def _replaced(match: Match) -> set[Node]:
    """A node may be computed again inside the replacement, and be one of its inputs as well."""
    return erasable(set(match.nodes).difference(match.inputs), match.outputs)


def erasable(nodes: Collection[Node], outputs: Collection[Node]) -> set[Node]:
    """Those of `nodes` that nothing reads once the outputs have been replaced."""
    gone = set(outputs)
    for node in sorted(nodes, reverse=True):
        if all(user in gone or _is_assertion(user) for user in node.users):
            gone.add(node)
    return gone


def apply(root: Node, match: Match, context: Context) -> list[Node]:
    """Returns the new nodes."""
    graph, anchor, made = context.graph, _anchor(root, match), []
    gone = _replaced(match)
    early = _early_users(match, anchor)
    feeders = [feeder for node in gone for feeder in node.all_input_nodes if feeder not in gone]
    end = anchor.next
    while end.op == "placeholder":
        end = end.next

    def emit(target: Callable[..., Any], *args: Any, val: Any, kwargs: Any = None) -> Node:
        node = graph.call_function(target, args, kwargs)
        node.meta = origin(root) | {"val": val}
        context.barrier[node] = context.barrier[anchor]
        made.append(node)
        return node

    with graph.inserting_before(end):
        results = match.build(emit)
    for node in sorted(early):
        end.prepend(node)
    for old, new in zip(match.outputs, results, strict=True):
        replace(old, new)
        context.replaced[old] = new
    for node in sorted(gone, reverse=True):
        for assertion in list(node.users):
            graph.erase_node(assertion)
        graph.erase_node(node)
    erase_unused(feeders)
    return made


def origin(node: Node) -> dict[str, Any]:
    """The metadata that says where a node came from: source line, module stack, checkpoint tags."""
    return {key: value for key, value in node.meta.items() if key not in _VALUE_KEYS}


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    if BOUNDARY in old.meta:
        new.meta[BOUNDARY] = old.meta[BOUNDARY]


def _anchor(root: Node, match: Match) -> Node:
    """The replacement goes right after this node: as early as its inputs allow."""
    return max([root, *match.inputs])


def _early_users(match: Match, anchor: Node) -> set[Node]:
    """The nodes that need a result but stand before the replacement. They move behind it, in their order."""
    return users_up_to(match.outputs, anchor)


def _is_assertion(node: Node) -> bool:
    # Export asserts the dtype of every tensor that is cast. With the tensor gone there is nothing to assert.
    return reads_metadata_only(node) and not node.users


def erase_unused(nodes: list[Node]) -> None:
    """Erases what only the replaced nodes read. Code that was dead before stays as it was."""
    erased = set()
    while nodes:
        node = nodes.pop()
        if node not in erased and all(map(_is_assertion, node.users)) and is_movable(node):
            nodes += node.all_input_nodes
            for each in *node.users, node:
                node.graph.erase_node(each)
                erased.add(each)
