"""Reading the nodes of Dynamo's graph, which call torch functions and tensor methods."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from fusepass._compat._torch import OpOverload, OpOverloadPacket, set_grad_enabled

_MODULES = {
    *("torch", "torch.functional", "torch.nn.functional", "_operator", "builtins"),
    *("torch._C._nn", "torch._C._linalg", "torch._C._special"),
}


def value(node: Node) -> Any:
    return node.meta.get("example_value")


def tensors(node: Node, among: Collection[Node] | None = None) -> list[torch.Tensor]:
    """The values of the call's tensor arguments."""
    values = (value(each) for each in node.all_input_nodes if among is None or each in among)
    return [x for x in values if isinstance(x, torch.Tensor)]


def is_without_grad(node: Node) -> bool:
    """Whether it lies in a `no_grad` region, in a graph that has both modes."""
    changes = node.graph.find_nodes(op="call_function", target=set_grad_enabled)
    if before := [each for each in changes if each < node]:
        return not max(before).args[0]
    return bool(changes and min(changes).args[0])  # Dynamo notes only what changes the mode


def called(node: Node) -> str:
    """For a reason in the report."""
    return getattr(node.target, "__name__", str(node.target))


def name(node: Node) -> str:
    """The function's or method's name, if it is one of PyTorch's, Python's or our own. Otherwise empty."""
    target = node.target
    if node.op == "call_method":
        return str(target)
    if isinstance(target, OpOverload | OpOverloadPacket):
        namespace, op, *_ = str(target).split(".")
        return op.lstrip("_") if namespace in ("aten", "fusepass") else ""
    return getattr(target, "__name__", "") if getattr(target, "__module__", None) in _MODULES else ""
