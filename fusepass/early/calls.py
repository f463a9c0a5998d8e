"""Finds, among the torch calls of Dynamo's graph, those that make up a head."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._torch import OpOverload, OpOverloadPacket, enter_autocast, exit_autocast, is_alias_of, size_key
from fusepass.engine.pattern import SEARCH_LIMIT, reached

_PRODUCTS = {"linear", "matmul", "mm", "addmm", "einsum"}
_NORMALISERS = {"softmax", "log_softmax", "logsumexp", "cross_entropy", "cross_entropy_loss"}
_LOSSES = {"nll_loss", "nll_loss_nd", "gather"}
# A softmax that is written out starts with one of the first. It, or a loss, may end in one of the second.
_MAXIMA = {"max", "amax"}
_LAST_STEPS = {"sub", "div", "truediv", "sum", "mean"}
# Tensor methods and Python operators that only compute a value, though no ATen op has their name.
_PURE = {
    *("float", "half", "bfloat16", "long", "int", "bool", "type", "getattr", "getitem", "ndimension"),
    *("truediv", "floordiv", "mod", "and_", "or_", "invert", "cross_entropy"),
}
_MODULES = {"torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "_operator", "builtins"}
_IN_PLACE_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "iand", "ior"}
_AUTOGRAD_STATE = {"retain_grad", "backward", "requires_grad_", "detach_", "record_stream", "set_"}
# How many calls a search between a product and its softmax may visit.
_REACH = 32


class Immovable(Exception):
    """The calls of a head cannot be brought together. The message says why."""


def value(node: Node) -> Any:
    return node.meta.get("example_value")


def name(node: Node) -> str:
    """The function's or method's name, if it is one of PyTorch's or Python's own."""
    target = node.target
    if node.op == "call_method":
        return str(target)
    if isinstance(target, OpOverload | OpOverloadPacket):
        namespace, op, *_ = str(target).split(".")
        return op.lstrip("_") if namespace == "aten" else ""
    module = getattr(target, "__module__", None) or ""
    return getattr(target, "__name__", "") if module in _MODULES else ""


def computes_in_one_dtype(node: Node) -> bool:
    """Whether autocast, if it is on, casts all of this call's inputs to the dtype of its result."""
    return name(node) in _PRODUCTS | _NORMALISERS | _LOSSES


def heads(graph: Graph) -> list[Node]:
    """The products with one weight that lead to a softmax or a loss, but not to attention's."""
    found: set[Node] = set()
    for node in graph.nodes:
        if name(node) in _NORMALISERS | _MAXIMA:
            before = reached(node.all_input_nodes[:1], _sources, _REACH)
            found.update(each for each in before if _has_one_weight(each))
    return sorted(found)


def _has_one_weight(node: Node) -> bool:
    return name(node) in _PRODUCTS and any(x.dim() <= 2 for x in _tensors(node)[-1:])


def _sources(node: Node) -> list[Node]:
    if not name(node) or name(node) in _PRODUCTS:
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


def _tensors(node: Node) -> list[torch.Tensor]:
    return [x for x in map(value, node.all_input_nodes) if isinstance(x, torch.Tensor)]


def calls_of(product: Node) -> list[Node]:
    """The product and all that follows from it, up to the last softmax or loss that it can wait for."""
    calls, tiles, read = [product], {product}, _tensors(product)
    count, node, obstacle = 0, product, None
    for _ in range(SEARCH_LIMIT):
        node = node.next
        if node.op == "output":
            break
        follows = any(each in calls for each in node.all_input_nodes)
        obstacle = obstacle or _obstacle(node, follows, read)
        if follows:
            calls.append(node)
            read += _tensors(node)
        if tiles.isdisjoint(node.all_input_nodes):
            continue
        if name(node) in _PRODUCTS:
            if any(name(each) in ("softmax", *_MAXIMA) for each in calls):
                return []  # attention, which the pass will say
            continue
        if _is_like(node, product):
            tiles.add(node)
        if obstacle and name(node) in _NORMALISERS and not count:
            raise Immovable(obstacle)
        if not obstacle and _may_end(node, calls):
            count = len(calls)
    return calls[:count]


def _may_end(node: Node, calls: list[Node]) -> bool:
    if name(node) in _LAST_STEPS | _LOSSES:
        return any(name(each) in _NORMALISERS | _MAXIMA for each in calls)
    return name(node) in _NORMALISERS


def _obstacle(node: Node, follows: bool, read: list[torch.Tensor]) -> str | None:
    """`read` holds the inputs of the calls that would have to move past this one."""
    if follows:
        movable = _is_known(node) and not node.meta.get("unbacked_bindings")
        return (
            None if movable else f"{_called(node)} reads the logits before the loss does, and cannot be moved"
        )
    if not node.op.startswith("call") or node.target in (enter_autocast, exit_autocast):
        return None
    if _is_known(node) and not any(is_alias_of(x, y) for x in _written(node) for y in read):
        return None
    return f"{_called(node)} may change a tensor or a mode between the product and the loss"


def _called(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _is_known(node: Node) -> bool:
    called = name(node)
    if called in _AUTOGRAD_STATE or node.kwargs.get("out") is not None:
        return False
    is_aten = isinstance(node.target, OpOverload | OpOverloadPacket) or hasattr(torch.ops.aten, called)
    return bool(called) and (is_aten or called in _PURE | _IN_PLACE_OPERATORS or called.startswith("sym_"))


def _written(node: Node) -> list[torch.Tensor]:
    called = name(node)
    by_name = called in _IN_PLACE_OPERATORS or (called.endswith("_") and called not in _PURE)
    # The flag of F.relu(x, True) has no name here.
    flagged = getattr(node.target, "__module__", "") == "torch.nn.functional" and any(
        each is True for each in (*node.args, *node.kwargs.values())
    )
    writes_any = called.startswith("_") or "_norm" in called  # _foreach_add_, and running statistics
    return _tensors(node)[: None if writes_any else by_name or flagged]
