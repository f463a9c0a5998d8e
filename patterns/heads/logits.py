"""Follows a loss's or a softmax's input back to a region, through what a region itself cannot hold."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.fx import Node

from fusepass.engine.nodes import describe, is_dense, op_name, shape, short_dtype, val
from fusepass.engine.pattern import Blocked
from fusepass.epilogue.derivative import gradients
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.expr import Expr, inputs, leaf, substitute
from fusepass.epilogue.kinds import COLUMN, ROW
from fusepass.epilogue.primitives import CASTS, where
from fusepass.patterns.aten.pointwise import nodes_read
from fusepass.patterns.aten.softmaxes import Softmax, read_softmax
from fusepass.patterns.aten.views import is_view, same_matrices, same_order
from fusepass.patterns.heads.row_order import drops_rows, moves_rows
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.sides import RowsRead, side_kind
from fusepass.patterns.region.steps import Step

OTHER_DIMENSION = "the softmax is over another dimension than the product's columns"

_MAX_NODES = 64


class Logits(NamedTuple):
    member: Node
    value: Expr
    nodes: tuple[Node, ...] = ()  # all that lie after the member
    moves: tuple[Node, ...] = ()  # those that drop or reorder rows, as a language model's shift does
    softmax: tuple[Node, ...] = ()  # the nodes of a log-softmax on the way
    weight: Node | None = None  # a factor for each class, after that

    def through(self, *nodes: Node) -> Logits:
        return self._replace(nodes=(*self.nodes, *nodes))


def read_logits(node: Node, dim: int, region: Region, budget: int = _MAX_NODES) -> Logits:
    """`dim` is the node's dimension of classes, counted from the end."""
    if is_dense(node) and val(node).dtype not in FLOATS:
        raise Blocked(f"{describe(node)} gives {short_dtype(val(node).dtype)} before the softmax")
    member = region.members.get(node)
    if member and member.role != "colsum":
        if dim != -1 or shape(node)[-1:] != (region.columns,) or len(member.values) != 1:
            raise Blocked(OTHER_DIMENSION)
        return Logits(node, member.values[0])
    if not budget or not is_dense(node):
        raise _no_way(node, region)

    def before(source: Node, dim: int = dim) -> Logits:
        return read_logits(source, dim, region, budget - 1).through(node)

    if softmax := read_softmax(node):
        return _normalised(before(softmax.source), node, softmax, dim)
    if is_view(node):
        source = node.all_input_nodes[0]
        takes_all = op_name(node) == "aten.slice" and shape(node) == shape(source)  # [..., :]
        if (takes_all or same_order(node)) and (same := _same_dim(node, dim, source)):
            return before(source, same)
        # cross_entropy wants [batch, classes, sequence].
        if dim == -2 and same_matrices(node) == (source, True):
            return before(source, -1)
        if dim == -1 and moves_rows(node):
            logits = before(source)
            return logits._replace(moves=(*logits.moves, node))
        raise Blocked(
            f"{describe(node)} splits the logits, or drops or rearranges columns, before the softmax"
        )
    step = region.steps.step(node)
    tiles = [each for each in nodes_read(step.expr) if shape(each) == shape(node)] if step else []
    if step is None or not tiles:
        raise _no_way(node, region)
    return _after_step(before(tiles[0]), node, step, tiles[0], dim, region)


def _same_dim(view: Node, dim: int, source: Node) -> int | None:
    """The source's dimension that a view keeps as `dim`, if it does."""

    def from_there(node: Node, dim: int) -> list[Any]:
        first, *rest = shape(node)[dim:] or (None,)
        return [first, *(size for size in rest if size != 1)]

    dims = range(-1, -len(shape(source)) - 1, -1)
    return next((each for each in dims if from_there(source, each) == from_there(view, dim)), None)


def _normalised(logits: Logits, node: Node, softmax: Softmax, dim: int) -> Logits:
    if softmax.dim != dim:
        raise Blocked(OTHER_DIMENSION)
    if softmax.kind != "log_softmax" or logits.softmax:
        raise Blocked(f"the loss reads {describe(node)}, not the logits or their log-softmax")
    if val(node).dtype.itemsize < val(softmax.source).dtype.itemsize:
        raise Blocked(f"{describe(node)} rounds its input first")
    return logits.through(*softmax.interior)._replace(softmax=(node, *softmax.interior))


def _after_step(logits: Logits, node: Node, step: Step, source: Node, dim: int, region: Region) -> Logits:
    others = [each for each in nodes_read(step.expr) if each is not source]
    logits = logits.through(*step.absorbed)
    if logits.softmax and step.expr.op in CASTS:
        return logits
    if logits.softmax and not logits.weight and len(others) == 1 and dim == -1:
        multiplies = set(step.expr.args) == {leaf(source), leaf(others[0])} and step.expr.op == "mul"
        if multiplies and side_kind(others[0], node) is ROW:  # as a weighted loss is decomposed
            return logits._replace(weight=others[0])
    if logits.softmax or others or (step.activation and step.activation not in region.steps.enabled):
        raise _no_way(node, region)
    x = _without_dropped_rows(logits, region) if _slope_varies(step.expr, leaf(source)) else logits.value
    value = region.sides.typed(substitute(step.expr, {leaf(source): x}), node)
    assert value is not None
    return logits._replace(value=value)


def _slope_varies(value: Expr, x: Expr) -> bool:
    return x in inputs(filter(None, gradients([(value, leaf("seed"))], [x])))


def _without_dropped_rows(logits: Logits, region: Region) -> Expr:
    """The fused op computes those rows too, and a NaN in a later slope would spoil their zero gradient."""
    read = RowsRead(logits.moves)
    if not drops_rows(logits.moves) or leaf(read) in inputs([logits.value]):
        return logits.value
    return where(region.sides.add(read, COLUMN), logits.value, 0)


def _no_way(node: Node, region: Region) -> Blocked:
    own = f"{describe(node)} stands between the product and the loss, and cannot be computed there"
    return Blocked(next((stop for stop in region.stops if describe(node) in stop), own))
