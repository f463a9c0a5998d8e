"""The tensors that an epilogue reads besides the product."""

from __future__ import annotations

import torch
from torch.fx import Node

from fusepass.engine.nodes import shape, short_dtype, val, why_not_dense, without_leading_ones
from fusepass.engine.pattern import Context
from fusepass.epilogue.dtypes import FLOATS, infer, type_of
from fusepass.epilogue.expr import Expr, call, inputs, leaf, substitute, walk
from fusepass.epilogue.primitives import CAST_TO
from fusepass.epilogue.program import SideKind
from fusepass.patterns.pointwise import is_widening, nodes_read
from fusepass.patterns.products import is_product
from fusepass.patterns.steps import reaches_memory, steps_of
from fusepass.patterns.views import same_rows

# How many upstream nodes one side input may pull into the epilogue.
_MAX_PULLED = 24


class Blocked(Exception):
    """A node cannot join the region. The message is the reason that the report gives."""


def side_kind(node: Node, reader: Node) -> SideKind | None:
    """How `node` lines up with the matrix that `reader` computes; None if it spans only some of the rows."""
    *rows, columns = shape(node) or (1,)
    if not without_leading_ones(rows):
        return "scalar" if columns == 1 else "row"
    if without_leading_ones(rows) != without_leading_ones(shape(reader)[:-1]):
        return None
    return "tile" if columns == shape(reader)[-1] else "column"


class Sides:
    def __init__(self, root: Node, context: Context) -> None:
        self._root, self._context = root, context
        self._steps = context.analysis(steps_of)
        self.kinds: dict[Expr, SideKind] = {}

    def add(self, node: Node, kind: SideKind) -> Expr:
        self.kinds[leaf(node)] = kind
        return leaf(node)

    def read(self, node: Node, reader: Node, name: str, absorbed: set[Node]) -> Expr:
        """The value of `node` inside the epilogue. Upstream nodes that it takes over go into `absorbed`."""
        kind = side_kind(node, reader)
        if kind is None:
            raise Blocked(
                f"{name} broadcasts {list(shape(node))} over only part of the rows {list(shape(reader))}"
            )
        value, pulled = self._pull(node, kind, _MAX_PULLED)
        for each in inputs([value]):
            if problem := self._why_unreadable(each.value):
                raise Blocked(f"an input of {name} {problem}")
        absorbed |= pulled
        return value

    def _why_unreadable(self, node: Node) -> str | None:
        if problem := why_not_dense(node):
            return problem
        if val(node).dtype not in (*FLOATS, torch.bool):
            return f"is {short_dtype(val(node).dtype)}"
        if val(node).device != val(self._root).device:
            return f"is on {val(node).device}, not with the product"
        return self._context.why_not_wait(self._root, node)

    def _pull(self, node: Node, kind: SideKind, budget: int) -> tuple[Expr, set[Node]]:
        """Computes a pointwise input in the epilogue too, where that saves writing or reading a tile."""
        as_it_is = self.add(node, kind), set[Node]()
        if budget <= 0 or self._context.barrier_between(node, self._root):
            return as_it_is
        if (source := same_rows(node)) is not None:
            value, pulled = self._pull(source, kind, budget - 1)
            return (value, pulled | {node}) if value.args else as_it_is
        step = self._steps.step(node)
        if step is None or not (kind == "tile" or is_widening(node, step.expr)) or reaches_memory(node):
            return as_it_is
        values, pulled = {}, {node, *step.absorbed}
        for each in nodes_read(step.expr):
            each_kind = side_kind(each, node) if kind == "tile" else kind
            if each_kind is None:
                return as_it_is
            values[leaf(each)], more = self._pull(each, each_kind, budget - len(pulled))
            pulled |= more
        typed = self._typed(substitute(step.expr, values), node)
        return (typed, pulled) if typed and self._pays(node, typed, pulled) else as_it_is

    def _typed(self, value: Expr, node: Node) -> Expr | None:
        dtype = val(node).dtype
        types = infer([value], {each: type_of(val(each.value)) for each in inputs([value])})
        if types[value].dtype == dtype:
            return value
        return call(CAST_TO[dtype], value) if dtype in CAST_TO else None

    def _pays(self, node: Node, value: Expr, pulled: set[Node]) -> bool:
        sources = [each.value for each in inputs([value])]
        if any(self._why_unreadable(source) for source in sources):
            return False
        if any(self._context.barrier_between(each, self._root) for each in pulled):
            return False
        tiles = [source for source in sources if self.kinds[leaf(source)] == "tile"]
        if len(walk([value])) > 2 * _MAX_PULLED or any(map(_is_product_result, tiles)):
            return False  # that product's own epilogue is the place for it
        only_reader = len(self._steps.readers(node)) == 1 and len(tiles) <= 2
        return only_reader or sum(val(tile).dtype.itemsize for tile in tiles) <= val(node).dtype.itemsize


def _is_product_result(node: Node) -> bool:
    while (source := same_rows(node)) is not None:
        node = source
    return is_product(node)
