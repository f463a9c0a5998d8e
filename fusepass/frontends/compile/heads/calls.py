"""Finds, among the calls of Dynamo's graph, those that make up a head."""

from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import size_key
from fusepass.engine.pattern import SEARCH_LIMIT, reached
from fusepass.frontends.compile.heads.nodes import name, tensors, value
from fusepass.frontends.compile.heads.obstacles import why_not_move, why_not_pass, why_not_replace

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum", "bmm", "baddbmm"}
_NORMALISERS = {"softmax", "log_softmax", "logsumexp", "cross_entropy", "cross_entropy_loss"}
_LOSSES = {"nll_loss", "nll_loss_nd", "gather"}
# A softmax that is written out starts with one of the first. It, or a loss, may end in one of the second.
_MAXIMA = {"max", "amax"}
_LAST_STEPS = {"sub", "div", "truediv", "sum", "mean"}
# How many calls the search from a softmax back to its product may visit.
_REACH = 32


class LeftWhole(Exception):
    """A head is not fused. The message is the reason that the report gives."""


class Head(NamedTuple):
    calls: list[Node]  # the product first
    inputs: list[Node]
    outputs: list[Node]  # the calls that something else reads


def computes_in_one_dtype(node: Node) -> bool:
    """Whether autocast, if it is on, casts all of this call's inputs to the dtype of its result."""
    return name(node) in _PRODUCTS | _NORMALISERS | _LOSSES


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
    return [each for each in node.all_input_nodes if _is_like(each, node)]


def _is_like(node: Node, other: Node) -> bool:
    """Whether both could hold the same logits, perhaps with their last two dimensions swapped."""
    x, y = value(node), value(other)
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor) and x.is_floating_point()):
        return False
    return not x.is_nested and not y.is_nested and not _last_sizes(x).isdisjoint(_last_sizes(y))


def _last_sizes(tensor: torch.Tensor) -> set[Any]:
    return set(map(size_key, tensor.shape[-2:]))


def head_of(product: Node) -> Head | None:
    """The product and all that follows from it, up to the last softmax or loss that it can wait for."""
    logits, ends = _logits_and_ends(product)
    if not ends:
        return None
    calls = _movable_calls(product, ends)
    inputs = [*dict.fromkeys(each for node in calls for each in node.all_input_nodes if each not in calls)]
    if reason := why_not_replace(calls, inputs, logits.intersection(calls) - set(ends)):
        raise LeftWhole(reason)
    return Head(calls, inputs, [node for node in calls if any(user not in calls for user in node.users)])


def _logits_and_ends(product: Node) -> tuple[set[Node], list[Node]]:
    """The nodes that still have every class, and the calls on those in which a head could end."""
    logits, ends, seen, node = {product}, [], set[str](), product
    for _ in range(SEARCH_LIMIT):
        node = node.next
        if node.op == "output":
            break
        if logits.isdisjoint(node.all_input_nodes):
            continue
        word = name(node)
        if word in _PRODUCTS and seen & {"softmax", *_MAXIMA}:
            return logits, []  # attention, which the pass will say
        if word in _NORMALISERS or (word in _LAST_STEPS | _LOSSES and seen & (_NORMALISERS | _MAXIMA)):
            ends.append(node)
        if word not in _PRODUCTS and _is_like(node, product):
            logits.add(node)
        seen.add(word)
    return logits, ends


def _movable_calls(product: Node, ends: list[Node]) -> list[Node]:
    calls, read, node = [product], tensors(product), product
    while node is not ends[-1]:
        node = node.next
        follows = any(each in calls for each in node.all_input_nodes)
        if obstacle := why_not_move(node) if follows else why_not_pass(node, read):
            if node <= ends[0]:
                raise LeftWhole(obstacle)
            last = max(end for end in ends if end < node)
            return [call for call in calls if call <= last]
        if follows:
            calls.append(node)
            read += tensors(node)
    return calls
