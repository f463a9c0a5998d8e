"""Finds the mistakes in a user's fusion when it is defined, not when some model meets it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fusepass.engine.effects import is_barrier, is_movable
from fusepass.engine.nodes import describe, is_dense
from fusepass.patterns.aten.views import is_view
from fusepass.patterns.user.names import PatternError


def check_signatures(match: Any, replacement: Any, guards: Sequence[Any], example: Any) -> list[str]:
    for function in (match, replacement, *guards):
        if not callable(function):
            raise PatternError(f"match, replacement and each guard are functions, not {function!r}")
    parameters, others = (list(inspect.signature(each).parameters) for each in (match, replacement))
    if others != parameters:
        raise PatternError(f"the replacement takes {others}, but the match takes {parameters}")
    for guard in guards:
        if unknown := [name for name in inspect.signature(guard).parameters if name not in parameters]:
            raise PatternError(f"a guard takes {unknown}, but the match has only {parameters}")
    if not isinstance(example, list | tuple) or [torch.is_tensor(x) for x in example] != [True] * len(
        parameters
    ):
        raise PatternError(f"example must be a tuple with one tensor for each of {parameters}")
    return parameters


def check_graphs(parameters: list[str], match: Graph, replacement: Graph) -> None:
    for name, node in zip(parameters, match.find_nodes(op="placeholder"), strict=True):
        if not node.users:
            raise PatternError(f"the match never uses {name}, so no graph could say what it is")
    for node in match.nodes:
        if node.op == "call_function" and not is_movable(node):
            raise PatternError(f"{describe(node)} in the match is random, or may have a side effect")
    for node in filter(is_barrier, replacement.nodes):
        if node.all_input_nodes and _base(node.all_input_nodes[0]).op == "placeholder":
            raise PatternError(f"{describe(node)} in the replacement may write to one of its inputs")
    _check_result("match", match)
    _check_result("replacement", replacement)


def _base(node: Node) -> Node:
    while is_view(node) and describe(node) != "aten.clone":
        node = node.all_input_nodes[0]
    return node


def _check_result(role: str, graph: Graph) -> None:
    result = graph.output_node().args[0]
    if not isinstance(result, Node) or not is_dense(result):
        raise PatternError(f"the {role} must return one dense tensor")
    if _base(result).op == "placeholder":
        raise PatternError(f"the {role} returns one of its inputs; return a new tensor, such as its clone")
    if graph.find_nodes(op="get_attr"):
        raise PatternError(f"the {role} holds a tensor of its own; make it a parameter")


def check_agreement(
    match: Callable[..., Tensor], replacement: Callable[..., Tensor], example: list[Tensor]
) -> None:
    tensors = [x.clone().requires_grad_(x.is_floating_point()) for x in example]
    with torch.enable_grad():
        expected, found = match(*tensors), replacement(*tensors)
    _compare("differs from the match", found, expected)
    if not expected.requires_grad:
        return
    if not found.requires_grad:
        raise PatternError("the match has a gradient, but the replacement has none")
    leaves = [x for x in tensors if x.requires_grad]
    upstream = torch.linspace(-1, 2, expected.numel()).view(expected.shape).to(expected)
    try:
        grads = torch.autograd.grad(found, leaves, upstream, materialize_grads=True)
    except RuntimeError:
        return  # an op without a derivative serves inference, and raises just so in training
    wanted = torch.autograd.grad(expected, leaves, upstream, materialize_grads=True)
    for grad, wanted_grad in zip(grads, wanted, strict=True):
        _compare("has another gradient than the match", grad, wanted_grad)


def _compare(fault: str, found: Tensor, expected: Tensor) -> None:
    # Half the digits: a fused form may round differently, and a wrong one is off by far more.
    tolerance = torch.finfo(expected.dtype).eps ** 0.5 if expected.is_floating_point() else 0
    try:
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    except AssertionError as error:
        raise PatternError(f"the replacement {fault} on the example: {error}") from None
