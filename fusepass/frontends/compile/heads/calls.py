"""Finds, among the calls of Dynamo's graph, those that make up a head."""

import contextlib
import heapq
import math
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import pytree, size_hint, size_key
from fusepass.engine.search import reached
from fusepass.frontends.compile.heads.indexing import (
    may_slice_classes,
    pick_by_numbers,
    picks_by_index,
    picks_rows,
)
from fusepass.frontends.compile.heads.nodes import name, tensors, value
from fusepass.frontends.compile.heads.obstacles import (
    only_computes,
    selects_by_data,
    why_not_move,
    why_not_pass,
    why_not_replace,
)

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum", "bmm", "baddbmm"}
_NORMALISERS = {"softmax", "log_softmax", "logsumexp", "cross_entropy", "cross_entropy_loss", "argmax"}
_LOSSES = {"nll_loss", "nll_loss_nd", "gather", "take_along_dim", "kl_div"}
# A softmax that is written out starts with one of the first. It, or a loss, may end in one of the second.
_MAXIMA = {"max", "amax"}
_LAST_STEPS = {"sub", "div", "truediv", "sum", "mean", "add", "max", "amax"}
# What may lie between each row's loss and the sum of those.
_AFTER_LOSSES = {
    *_LAST_STEPS,
    *("neg", "mul", "imul", "where", "masked_fill", "masked_fill_", "float", "to", "clone", "contiguous"),
    *("getitem", "squeeze", "unsqueeze", "view", "view_as", "reshape", "flatten", "stack", "cat", "log"),
}
_PUT_OFF = {*_AFTER_LOSSES, "exp", "clamp", "min", "minimum", "maximum", "detach", "size", "sym_size"}
# How many calls the search from a softmax back to its product may visit, and that from there to its losses.
_REACH, _LARGEST_HEAD = 32, 4096


class LeftWhole(Exception):
    """A head is not fused. The message is the reason that the report gives."""


class Head(NamedTuple):
    calls: list[Node]  # a product first
    inputs: list[Node]
    outputs: list[Node]  # the calls that something else reads


def is_product(node: Node) -> bool:
    return name(node) in _PRODUCTS


def computes_in_one_dtype(node: Node) -> bool:
    """Whether autocast, if it is on, casts all of this call's inputs to the dtype of its result."""
    return name(node) in _PRODUCTS | (_NORMALISERS | _LOSSES) - {"argmax"}


def head_products(graph: Graph) -> list[Node]:
    """The products with one weight that lead to a softmax or a loss."""
    found: set[Node] = set()
    for node in graph.nodes:
        if name(node) in _NORMALISERS | _MAXIMA:
            found.update(filter(_has_one_weight, reached(node.all_input_nodes[:1], _logits_read, _REACH)))
    return sorted(found)


def _has_one_weight(node: Node) -> bool:
    return name(node) in _PRODUCTS and any(x.dim() <= 2 for x in tensors(node)[-1:])


def _logits_read(node: Node) -> list[Node]:
    if name(node) in _PRODUCTS:
        return []
    if may_slice_classes(node):
        return node.all_input_nodes[:1]
    return [each for each in node.all_input_nodes if _is_like(each, node)]


def _is_like(node: Node, other: Node) -> bool:
    """Whether both could hold the same logits, perhaps with their last two dimensions swapped."""
    x, y = (
        next(iter(pytree.tree_leaves(value(each))), None) for each in (node, other)
    )  # of segments, the first
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) and x.is_floating_point()):
        return False
    return not x.is_nested and not y.is_nested and not _last_sizes(x).isdisjoint(_last_sizes(y))


def _last_sizes(tensor: torch.Tensor) -> set[Any]:
    return set(map(size_key, tensor.shape[-2:]))


def head_of(product: Node) -> Head | None:
    """The product and all that follows from it, up to the last softmax or sum that it can wait for."""
    logits, ends = _logits_and_ends([product])
    if not ends:
        return None
    others = _other_products(product, logits.union(ends))
    if masked := sorted(filter(picks_rows, _logits_and_ends([product, *others])[0] if others else logits)):
        for node in masked:
            pick_by_numbers(node)
        return head_of(product)
    _put_off_selections(product, logits, ends[-1])
    if others:
        with contextlib.suppress(LeftWhole):  # their results may still be read from memory
            return _head([product, *others], *_logits_and_ends([product, *others]))
    return _head([product], logits, ends)


def _put_off_selections(product: Node, logits: set[Node], last: Node) -> None:
    """Moves `losses[mask].mean()` and the like behind the head, which may have more results after them."""

    def users(node: Node) -> list[Node]:
        return [user for user in node.users if user <= last]

    selections = filter(selects_by_data, reached([product], users, _LARGEST_HEAD))
    late = sorted(reached((each for each in selections if logits.isdisjoint(each.all_input_nodes)), users))
    on_tensors = (each for each in late if tensors(each) or torch.is_tensor(value(each)))
    if not late or late[-1] is last or any(name(each) not in _PUT_OFF for each in on_tensors):
        return
    between = reached([late[0]], lambda node: [node.next] * (node is not last))
    if all(map(only_computes, between)):
        for node in reversed(late):
            last.append(node)


def _other_products(product: Node, followers: set[Node]) -> list[Node]:
    """Those of the same shape that meet these logits: a teacher's head, or an adapter."""
    met = [each for node in followers for each in _logits_read(node) if each not in followers]
    met += [
        each for node in followers if name(node) in _NORMALISERS | _LOSSES for each in node.all_input_nodes
    ]
    found = set(
        filter(_has_one_weight, (node for each in met for node in reached([each], _logits_read, _REACH)))
    ) - {product}
    return [node for node in sorted(found) if _sizes(node) == _sizes(product)]


def _sizes(node: Node) -> list[Any]:
    return [*map(size_key, value(node).shape)]


def _head(products: list[Node], logits: set[Node], ends: list[Node]) -> Head | None:
    if not ends:
        return None
    calls = _movable_calls(products, ends)
    inputs = [*dict.fromkeys(each for node in calls for each in node.all_input_nodes if each not in calls)]
    if reason := why_not_replace(list(calls), inputs, logits.intersection(calls) - set(ends)):
        raise LeftWhole(reason)
    return Head(
        list(calls), inputs, [node for node in calls if any(user not in calls for user in node.users)]
    )


def _logits_and_ends(products: list[Node]) -> tuple[set[Node], list[Node]]:
    """The nodes that still have every class, and the calls on those in which a head could end."""
    classes = {size_key(value(products[0]).shape[-1])}
    logits, ends, seen = set(products), list[Node](), set[str]()
    pending = sorted({user for each in products for user in each.users})
    visited = set(pending)
    while pending and len(visited) < _LARGEST_HEAD:
        node = heapq.heappop(pending)
        word, reads_logits = name(node), not logits.isdisjoint(node.all_input_nodes)
        if word in _PRODUCTS and reads_logits and seen & {"softmax", *_MAXIMA}:
            return logits, []  # attention, which the pass will say
        may_end = word in _LAST_STEPS | _LOSSES or picks_by_index(node)
        if word in _NORMALISERS or (may_end and seen & (_NORMALISERS | _MAXIMA)):
            ends += [node] * (reads_logits or word in _LAST_STEPS)
        seen.add(word)
        values = [x for x in pytree.tree_leaves(value(node)) if torch.is_tensor(x) and not x.is_nested]
        if word in _PRODUCTS or not values or (selects_by_data(node) and not reads_logits):
            continue
        if reads_logits and may_slice_classes(node):
            classes.add(size_key(values[0].shape[-1]))
        if reads_logits and not classes.isdisjoint(_last_sizes(values[0])):
            logits.add(node)
        elif not reads_logits and (word not in _AFTER_LOSSES or _is_larger(values[0], value(products[0]))):
            continue
        for user in node.users.keys() - visited:
            visited.add(user)
            heapq.heappush(pending, user)
    return logits, ends


def _is_larger(x: torch.Tensor, logits: torch.Tensor) -> bool:
    """Whether it has more than a number for each row."""
    return (size_hint(x.numel()) or 0) > (size_hint(math.prod(logits.shape[:-1])) or math.inf)


def _movable_calls(products: list[Node], ends: list[Node]) -> dict[Node, None]:
    node = min(products)
    calls, read = {node: None}, tensors(node)
    while node is not ends[-1]:
        node = node.next
        follows = node in products or any(each in calls for each in node.all_input_nodes)
        if obstacle := why_not_move(node) if follows else why_not_pass(node, read):
            if not any(max(products) < end < node for end in ends):
                raise LeftWhole(obstacle)
            last = max(end for end in ends if end < node)
            return {call: None for call in calls if call <= last}
        if follows:
            calls[node] = None
            read += tensors(node)
    return calls
