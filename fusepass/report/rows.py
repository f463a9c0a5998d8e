"""The report's data: one row for each matrix product, saying what fused or why nothing did."""

import os
import re
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch.fx import Node

from fusepass._compat._torch import pytree, size_hint
from fusepass.engine.nodes import is_tensor, op_name, shape, val
from fusepass.epilogue.dtypes import dtype_name
from fusepass.ops.gemm import is_fused
from fusepass.runtime.dispatch.decisions import Decision
from fusepass.runtime.problem import Problem

_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*(?:\n {2,}(?!File ")(\S.*))?')
_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.join(Path(__file__).parents[1], "frontends"),
)
_MODULE_PATH = re.compile(r"\.(?:_modules|__dict__\['_modules'\])\[['\"](.+?)['\"]\]")
# The model is `self`, or an argument or the function of a wrapper around it, also after a graph break.
_MODEL_ITSELF = re.compile(r"^(self|fn|args\[0\]|__nested_frame_values(\[\d+\])+)(\.|$)")


class Row(TypedDict):
    graph: str  # "forward" or "backward", with the subgraph's name if it is in one
    module: str | None
    source: str | None  # "path:line" of the innermost frame outside PyTorch
    code: str | None
    shapes: list[list[int | str]]  # of a and b in a @ b; a dynamic size is a string
    dtype: str | None
    fused: str | None  # the label of the fused node
    reason: str | None  # why nothing fused. With a label too, the bare product runs on our kernel.
    why_not_more: str | None  # why a larger fusion than this one was not made
    bytes: int | None  # the memory traffic that a miss costs; 0 if it is no miss, and None if not known
    taken: bool | None  # from `explain`, for what can fuse: whether the backend would fuse it on this device
    why_not_taken: str | None  # and why not. From the backend: why a bare product stays PyTorch's.
    kernel: str | None  # the algorithm of the fused node, where the backend has chosen one
    linked: str | None  # from the backend: how it shares a call with other products, if it does
    microseconds: float | None  # of the fastest kernel
    rival: str | None  # what that was timed against
    rival_microseconds: float | None
    timed_at: str | None  # the size of both times; a large product is cut down for timing
    failure: str | None  # a kernel that failed, and the cause


_AT_RUN_TIME = "at run time"
_EMPTY: Any = dict.fromkeys(Row.__annotations__) | {"bytes": 0}


def is_fusion(row: Row) -> bool:
    return row["fused"] is not None and row["reason"] is None


def is_in_graph(row: Row) -> bool:
    return row["graph"] != _AT_RUN_TIME


def traffic(node: Node) -> int | None:
    """Unfused, a result is written once and read once more. A dynamic size counts as the example's."""
    result = next(iter(pytree.tree_leaves(node.meta.get("val"))), None)
    count = size_hint(result.numel()) if isinstance(result, torch.Tensor) else None
    return count and 2 * count * result.dtype.itemsize  # type: ignore[union-attr]


def new_row(node: Node, graph: str, operands: list[Node]) -> Row:
    """A row for this node, with no outcome yet."""
    # An epilogue may widen its result, and so does a product of integers.
    typed = (
        operands
        if is_fused(node)
        else operands[::-1]
        if op_name(node) == "aten._int_mm"
        else (node, *operands)
    )
    dtype = next((dtype_name(val(each).dtype) for each in typed if is_tensor(each)), None)
    return with_origin(
        _EMPTY | {"graph": graph, "shapes": _shapes(node, operands), "dtype": dtype}, node.meta
    )


def with_decision(row: Row, decision: Decision) -> Row:
    row = {**row, "failure": decision.failure}
    if row["fused"] and decision.algo is not None:
        row["kernel"] = str(decision.algo)
    if choice := decision.choice:
        row["microseconds"], row["timed_at"] = 1e6 * choice.seconds, choice.timed_at
    if choice and choice.rival:
        row["rival"], row["rival_microseconds"] = choice.rival, 1e6 * choice.rival_seconds
    return row


def failure_row(text: str, problem: Problem) -> Row:
    """For a kernel that failed when it was called, where no graph is known."""
    shapes = [[matrix.rows, matrix.columns] for matrix in problem.operands[:2]]
    known = {"shapes": shapes, "dtype": dtype_name(problem.bound.dtype), "reason": text, "failure": text}
    return _EMPTY | {"graph": _AT_RUN_TIME} | known


def with_origin(row: Row, meta: dict[str, Any]) -> Row:
    source, code = _users_frame(meta.get("stack_trace") or "")
    return {**row, "module": _module(meta), "source": source, "code": code}


def _shapes(node: Node, operands: list[Node]) -> list[list[int | str]]:
    sizes = [shape(each) for each in operands if is_tensor(each) and not val(each).is_nested]
    if op_name(node) == "aten.linear":
        sizes[1:] = [each[::-1] for each in sizes[1:]]
    return [[size if isinstance(size, int) else str(size) for size in each] for each in sizes]


def _users_frame(trace: str) -> tuple[str | None, str | None]:
    frames = [frame for frame in _FRAME.findall(trace) if not frame[0].startswith(_NOT_THE_USERS)]
    if not frames:
        return None, None
    path, line, code = frames[-1]
    return f"{path}:{line}", code or None


def _module(meta: dict[str, Any]) -> str | None:
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack")
    if not stack:
        return None
    # Dynamo names a module by the expression that reaches it: L['self']._modules['up'].
    path = _MODULE_PATH.sub(r".\1", list(stack.values())[-1][0])
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path)
    return _MODEL_ITSELF.sub("", path) or None
