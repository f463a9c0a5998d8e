"""The report: one row for each matrix product, saying what fused or why nothing did."""

from __future__ import annotations

import os
import re
from typing import Any, TypedDict

import torch
from tabulate import tabulate
from torch.fx import Node

from fusepass.engine.nodes import is_tensor, op_name, shape, short_dtype, val

_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*(?:\n {2,}(?!File ")(\S.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODULE_PATH = re.compile(r"\._modules\[['\"](.+?)['\"]\]")


class Row(TypedDict):
    graph: str  # "forward" or "backward", with the subgraph's name if it is in one
    module: str | None
    source: str | None  # "path:line" of the innermost frame outside PyTorch
    code: str | None
    shapes: list[list[int | str]]  # of a and b in a @ b; a dynamic size is a string
    dtype: str | None
    fused: str | None  # the label of the fused node
    reason: str | None  # why not, if `fused` is None


class Report(list[Row]):
    """A list of plain dicts that prints as a table."""

    def __str__(self) -> str:
        summary = f"{sum(row['fused'] is not None for row in self)} of {len(self)} matrix products fused"
        return f"{self._table()}\n\n{summary}" if self else "no matrix products"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self._table("html")

    def _table(self, style: str = "simple") -> str:
        headers = ["graph", "module", "source", "shapes", "dtype", "result"]
        return tabulate(list(map(cells, self)), headers, style, disable_numparse=True, missingval="")


def cells(row: Row) -> list[str | None]:
    source = row["source"] and f"{os.path.basename(row['source'])}  {_shortened(row['code'] or '')}".strip()
    shapes = " @ ".join("x".join(map(str, each)) for each in row["shapes"])
    result = row["fused"] or f"not fused: {row['reason']}"
    return [row["graph"], row["module"], source, shapes, row["dtype"], result]


def _shortened(code: str) -> str:
    return code if len(code) <= 48 else code[:45] + "..."


def new_row(node: Node, graph: str, operands: list[Node]) -> Row:
    """A row for this node, with no outcome yet."""
    source, code = _users_frame(node.meta.get("stack_trace") or "")
    return Row(
        graph=graph,
        module=_module(node.meta),
        source=source,
        code=code,
        shapes=_shapes(node, operands),
        dtype=next((short_dtype(val(each).dtype) for each in (node, *operands) if is_tensor(each)), None),
        fused=None,
        reason=None,
    )


def _shapes(node: Node, operands: list[Node]) -> list[list[int | str]]:
    sizes = [shape(each) for each in operands if is_tensor(each) and not val(each).is_nested]
    if op_name(node) == "aten.linear":
        sizes[1:] = [each[::-1] for each in sizes[1:]]
    return [[size if isinstance(size, int) else str(size) for size in each] for each in sizes]


def _users_frame(trace: str) -> tuple[str | None, str | None]:
    frames = [frame for frame in _FRAME.findall(trace) if not frame[0].startswith(_TORCH)]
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
    return (
        re.sub(r"^[LG]\['(\w+)'\]", r"\1", path).removeprefix("self").removeprefix("fn.").lstrip(".") or None
    )
