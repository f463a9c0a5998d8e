"""The report: one row for each matrix product, saying what fused or why nothing did."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from tabulate import tabulate
from torch.fx import Node

from fusepass.engine.nodes import is_tensor, op_name, shape, short_dtype, val
from fusepass.ops.gemm import is_fused

if TYPE_CHECKING:
    from fusepass.report.drawing.sketch import Sketch

_FRAME = re.compile(r'File "(.+?)", line (\d+), in .*(?:\n {2,}(?!File ")(\S.*))?')
_TORCH = os.path.dirname(torch.__file__) + os.sep
_MODULE_PATH = re.compile(r"\._modules\[['\"](.+?)['\"]\]")
# The model is `self`, or an argument or the function of a wrapper around it.
_MODEL_ITSELF = re.compile(r"^(self|fn|args\[0\])(\.|$)")


class Row(TypedDict):
    graph: str  # "forward" or "backward", with the subgraph's name if it is in one
    module: str | None
    source: str | None  # "path:line" of the innermost frame outside PyTorch
    code: str | None
    shapes: list[list[int | str]]  # of a and b in a @ b; a dynamic size is a string
    dtype: str | None
    fused: str | None  # the label of the fused node
    reason: str | None  # why nothing fused. With a label too, the bare product runs on a faster kernel.


class Report(list[Row]):
    """A list of plain dicts that prints as a table."""

    _sketches: Sequence[Sketch] | None = None

    def draw(self, path: str | os.PathLike[str] | None = None) -> str:
        """The graphs before and after, as SVG text that a notebook shows as a picture.

        With a `path` that ends in .svg or .html, also writes that file. Needs the `draw` extra.
        """
        if self._sketches is None:
            raise ValueError("this report keeps no graphs: draw the one that fusepass.explain returns")
        from fusepass.report.drawing import svg

        drawing = svg.draw([sketch for sketch in self._sketches if sketch.before])
        if path is not None:
            svg.save(drawing, self._table("html"), Path(path))
        return drawing

    def __str__(self) -> str:
        return f"{self._table()}\n\n{summary(self)}" if self else "no matrix products"

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return self._table("html")

    def _table(self, style: str = "simple") -> str:
        headers = ["graph", "module", "source", "shapes", "dtype", "result"]
        return tabulate(list(map(cells, self)), headers, style, disable_numparse=True, missingval="")


def report_of(sketches: Sequence[Sketch]) -> Report:
    """A report that can be drawn."""
    report = Report(product.row for sketch in sketches for product in sketch.products)
    report._sketches = sketches
    return report


def summary(report: Report) -> str:
    replaced = [row for row in report if row["fused"]]
    bare = sum(row["reason"] is not None for row in replaced)
    faster = f"; {bare} more run unfused, on a product that is faster than PyTorch's here" if bare else ""
    return f"{len(replaced) - bare} of {len(report)} matrix products fused{faster}"


def cells(row: Row) -> list[str | None]:
    source = row["source"] and f"{os.path.basename(row['source'])}  {_shortened(row['code'] or '')}".strip()
    shapes = " @ ".join(
        "x".join(str(n) if isinstance(n, int) else f"({n})" for n in each) for each in row["shapes"]
    )
    unfused = "faster product, not fused" if row["fused"] else "not fused"
    result = f"{unfused}: {row['reason']}" if row["reason"] else row["fused"]
    texts = [row["graph"], row["module"], source, shapes, row["dtype"], result]
    return [text and printable(text) for text in texts]


def printable(text: str) -> str:
    """Escapes control characters. A terminal would obey those in a name, and SVG may hold none."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _shortened(code: str) -> str:
    return code if len(code) <= 48 else code[:45] + "..."


def new_row(node: Node, graph: str, operands: list[Node]) -> Row:
    """A row for this node, with no outcome yet."""
    typed = operands if is_fused(node) else (node, *operands)  # an epilogue may widen its result
    row = Row(
        graph=graph,
        module=None,
        source=None,
        code=None,
        shapes=_shapes(node, operands),
        dtype=next((short_dtype(val(each).dtype) for each in typed if is_tensor(each)), None),
        fused=None,
        reason=None,
    )
    return with_origin(row, node.meta)


def with_origin(row: Row, meta: dict[str, Any]) -> Row:
    source, code = _users_frame(meta.get("stack_trace") or "")
    return {**row, "module": _module(meta), "source": source, "code": code}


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
    path = re.sub(r"^[LG]\['(\w+)'\]", r"\1", path)
    return _MODEL_ITSELF.sub("", path) or None
