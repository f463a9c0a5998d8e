"""Pointwise ops that only losses use, written as the epilogue's steps."""

import math
from collections.abc import Callable

from torch.fx import Node

from fusepass.engine.nodes import arguments, is_dense, op_name, overload_name
from fusepass.epilogue.expr import Expr, call, leaf
from fusepass.epilogue.primitives import exp, where
from fusepass.patterns.region.steps import RegionStep

NO_REDUCTION, MEAN = 0, 1  # ATen's codes for a loss's reduction


def _xlogy(x: Expr, y: Expr) -> Expr:
    is_singular = call("or", call("le", y, 0), call("eq", y, math.inf))
    return x * call("log", where(call("and", call("eq", x, 0), is_singular), 1, y))


def _entr(x: Expr) -> Expr:
    return where(call("lt", x, 0), -math.inf, -_xlogy(x, x))


def _logaddexp(x: Expr, y: Expr) -> Expr:
    top = call("detach", call("maximum", x, y))
    shift = where(call("eq", call("abs", top), math.inf), 0, top)
    return shift + call("log", exp(x - shift) + exp(y - shift))


def divergence(log_q: Expr, target: Expr, log_target: bool) -> Expr:
    """The terms of `kl_div`."""
    return exp(target) * (target - log_q) if log_target else _xlogy(target, target) - target * log_q


_OF_TENSORS: dict[str, Callable[..., Expr]] = {
    "aten.special_entr.default": _entr,
    "aten.xlogy.Tensor": _xlogy,
    "aten.special_xlogy.default": _xlogy,
    "aten.logaddexp.default": _logaddexp,
}


def read_head_step(node: Node) -> RegionStep | None:
    name, absorbed = overload_name(node), frozenset[Node]()
    if name in _OF_TENSORS:
        expr = _OF_TENSORS[name](*map(leaf, arguments(node)))
    elif name == "aten.kl_div.default" and arguments(node)[2] == NO_REDUCTION:
        log_q, target, _, log_target = arguments(node)
        expr = divergence(leaf(log_q), leaf(target), log_target)
    elif name == "aten.logsumexp.default" and (pair := _stacked_pair(*arguments(node))):
        expr, absorbed = _logaddexp(*map(leaf, pair)), frozenset(node.all_input_nodes)
    else:
        return None
    return RegionStep(expr, absorbed) if all(map(is_dense, node.all_input_nodes)) else None


def _stacked_pair(stack: Node, dims: list[int], keepdim: bool) -> list[Node] | None:
    """A Jensen-Shannon divergence often mixes its two distributions as `stack([p, q]).logsumexp(0)`."""
    if op_name(stack) != "aten.stack" or keepdim:
        return None
    pair, dim = arguments(stack)
    return pair if len(pair) == 2 and list(dims) == [dim] else None
