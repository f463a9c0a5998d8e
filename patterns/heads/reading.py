"""Follows a loss's input back to the product: through softmaxes, slices and the steps after those."""

import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fusepass.engine.nodes import (
    arguments,
    describe,
    is_dense,
    op_name,
    shape,
    val,
    without_leading_ones,
)
from fusepass.engine.pattern import Blocked
from fusepass.engine.search import reached
from fusepass.epilogue.dtypes import FLOATS, dtype_name
from fusepass.epilogue.expr import Expr, call, const, inputs_of, leaf, substitute
from fusepass.epilogue.kinds import COLUMN, LABELS, LEFT, ROW, SCALAR
from fusepass.epilogue.primitives import CAST_TO, COMPARISONS, LOGIC, where
from fusepass.epilogue.program import PADDING
from fusepass.patterns.aten.pointwise import nodes_read
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.products import USE_FLOATS
from fusepass.patterns.aten.softmaxes import read_logsumexp, read_softmax
from fusepass.patterns.aten.views import broadcast_source, is_view, same_matrices, same_order
from fusepass.patterns.heads.rows import Move, Moves, read_move
from fusepass.patterns.heads.sides import LabelsInRange, PerClass, PerRow
from fusepass.patterns.heads.steps import read_head_step
from fusepass.patterns.heads.values import Place, Value, among, is_reduced, normalised, without_row_mask
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.selection import with_ancestors
from fusepass.patterns.region.side_products import Multiplied
from fusepass.patterns.region.sides import side_kind
from fusepass.patterns.region.steps import RegionStep

OTHER_DIMENSION = "the softmax or loss is not over the product's last dimension; put the classes there"

_DEEPEST = 96


class Reader:
    """`follows` has the nodes that depend on the head. Any other is a side input.

    `others` are further heads, such as a teacher's.
    """

    def __init__(
        self,
        region: Region,
        follows: Collection[Node],
        read_loss: Callable[[Any, Node], Value | None],
        others: Mapping[Node, Product],
    ) -> None:
        self._others = others
        self.region, self.follows, self._read_loss = region, follows, read_loss
        self.interiors: set[Node] = set()  # of the softmaxes that are written out
        self._values: dict[Node, Value | Blocked] = {}
        self._parts: dict[Node, list[Node]] = {}  # the nodes that each was read from
        self._path: list[Node] = []

    def value(self, node: Node) -> Value:
        if self._path:
            self.absorb([node])
        if node not in self._values:
            self._parts[node] = []
            self._path.append(node)
            try:
                self._values[node] = self._read(node)
            except Blocked as stop:
                self._values[node] = stop
            self._path.pop()
        found = self._values[node]
        if isinstance(found, Blocked):
            raise found
        return found

    def tile(self, node: Node, dim: int | None = None) -> Value:
        """`dim` must be its dimension of classes."""
        value = self.value(node)
        if not value.is_tile or dim not in (None, value.place.dim):
            raise Blocked(OTHER_DIMENSION)
        if val(node).dtype not in FLOATS:
            raise Blocked(f"{describe(node)} gives {dtype_name(val(node).dtype)}; {USE_FLOATS}")
        return value

    def absorb(self, nodes: Collection[Node]) -> None:
        """The node that is being read does their work too."""
        self._parts[self._path[-1]] += nodes

    def nodes_under(self, roots: Sequence[Node]) -> list[Node]:
        """All that the roots were read from, down to the product."""
        return sorted(reached(roots, lambda node: self._parts.get(node, ())))

    def known(self, node: Node) -> Value | None:
        found = self._values.get(node)
        return found if isinstance(found, Value) else None

    def classes(self, place: Place) -> Expr | None:
        """The mask of the columns that are left, if a slice has dropped some."""
        return self.region.sides.add(PerClass("mask", place.classes), ROW) if place.classes else None

    def count(self, place: Place) -> Expr:
        """Of the classes."""
        count = len(place.classes) if place.classes else self.region.columns
        return const(count) if isinstance(count, int) else self.region.sides.add(PerClass("count"), SCALAR)

    def labels(self, node: Node, place: Place, ignored: int | None = None, on_vector: Any = None) -> Expr:
        """`on_vector` is that of a `Pick`."""
        self.check_device(node)
        return self.region.sides.add(
            PerRow(((place.moves, node),), LabelsInRange(ignored, place.classes, on_vector)), LABELS
        )

    def check_device(self, node: Node) -> None:
        if not is_dense(node) or val(node).device != val(self.region.root).device:
            raise Blocked(
                "the loss's labels or weights are not plain tensors on the product's device; move them"
            )

    def _read(self, node: Node) -> Value:
        member = self.region.members.get(node)
        if member and member.role != "colsum" and shape(node)[-1:] == (self.region.columns,):
            self.absorb(with_ancestors([node], self.region) - {node})
            return Value(member.values[0], Place())
        if node in self._others:
            return Value(self._multiplied(node, self._others[node]), Place())
        if len(self._path) > _DEEPEST or not is_dense(node) or node not in self.follows:
            raise self._no_way(node)
        if val(node).dtype == torch.float64:
            raise Blocked(f"{describe(node)} gives float64; {USE_FLOATS}")
        if softmax := read_softmax(node):
            x = self.tile(softmax.source, softmax.dim)
            self.absorb(softmax.interior)
            self.interiors.update(softmax.interior)
            narrows = val(node).dtype.itemsize < val(softmax.source).dtype.itemsize
            logits = call(CAST_TO[val(node).dtype], x.expr) if narrows else x.expr
            return dataclasses.replace(x, expr=normalised(softmax.kind, logits, self.classes(x.place)))
        if step := read_head_step(node) or (None if read_logsumexp(node) else self.region.steps.step(node)):
            return self._step(node, step)
        if (source := broadcast_source(node)) and shape(source) == shape(node):
            self.absorb(node.all_input_nodes)
            return self._plain(source)
        if move := read_move(node):
            return self._moved(node, move)
        if loss := self._read_loss(self, node):
            return loss
        if is_view(node) and node.target is not operator.getitem:
            return self._viewed(node, self._plain(node.all_input_nodes[0]))
        raise self._no_way(node)

    def _multiplied(self, node: Node, product: Product) -> Expr:
        if problem := self.region.sides.why_late(product.a) or self.region.sides.why_late(product.weight):
            raise Blocked(f"the second head reads a tensor that {problem}")
        found = self.region.sides.add(Multiplied(node, product), LEFT)
        return (
            call("bias", found, self.side(product.bias, node, Place(), describe(node)))
            if product.bias
            else found
        )

    def _plain(self, node: Node) -> Value:
        """One that the steps can read."""
        value = self.value(node)
        if value.finish:
            raise self._no_way(node)
        return value

    def _viewed(self, node: Node, x: Value) -> Value:
        source, dim = node.all_input_nodes[0], x.place.dim
        if op_name(node) == "aten.detach":
            return dataclasses.replace(x, detached=True)
        is_slice = op_name(node) == "aten.slice"
        if same_order(node) or (is_slice and shape(node) == shape(source)):
            same = _same_dim(source, dim, node) if x.is_tile else dim
            if same is not None:
                return dataclasses.replace(x, place=x.place._replace(dim=same))
        # cross_entropy wants [batch, classes, sequence].
        if x.is_tile and dim in (-1, -2) and same_matrices(node) == (source, True):
            return dataclasses.replace(x, place=x.place._replace(dim=-3 - dim))
        if x.is_tile and dim == -1 and is_slice and (classes := _classes_taken(node, x.place.classes)):
            return dataclasses.replace(x, place=x.place._replace(classes=classes))
        raise Blocked(
            f"{describe(node)} rearranges the classes before the loss; keep them in one dimension, "
            "and slice it only with constants"
        )

    def _moved(self, node: Node, move: Move) -> Value:
        x = self.tile(move.source, -1)
        self.absorb(node.all_input_nodes[: node.target is operator.getitem])
        if shape(node) == shape(move.source) and move.op is torch.ops.aten.slice.Tensor:
            return x
        place = x.place._replace(moves=(*x.place.moves, move))
        return dataclasses.replace(
            x, expr=self.in_rows(x.expr, place.moves) if move.drops_rows else x.expr, place=place
        )

    def in_rows(self, x: Expr, moves: Moves) -> Expr:
        """The fused op computes the dropped rows too. Whatever they hold must not reach a gradient."""
        if not any(move.drops_rows for move in moves):
            return x
        return where(self.region.sides.add(PerRow(((moves, None),)), COLUMN), without_row_mask(x), PADDING)

    def _step(self, node: Node, step: RegionStep) -> Value:
        if step.activation and step.activation not in self.region.steps.enabled:
            raise Blocked(f"{step.activation} is not among the patterns that you passed; add it")
        self.absorb(step.absorbed)
        return self.computed(node, step.expr)

    def computed(self, node: Node, expr: Expr, like: Node | None = None) -> Value:
        """The value of an expression over nodes. It has the shape of `like`, or else the node's own."""
        own = {each: self._plain(each) for each in nodes_read(expr) if each in self.follows}
        others = [each for each in nodes_read(expr) if each not in own]
        tiles = [x for x in own.values() if x.is_tile]
        is_number = val(node).dtype in FLOATS or expr.op in (*COMPARISONS, *LOGIC)
        if not own or (others and not tiles) or not is_number:
            raise self._no_way(node)
        first, like = (tiles or list(own.values()))[0], like or node
        for each, x in own.items():
            if not _lines_up(each, x, like, first):
                raise Blocked(f"{describe(node)} combines different rows or classes of the logits")
        # A float side input may want a gradient, even beside logits that are detached.
        is_cut = (val(each).dtype == torch.bool or op_name(each) == "aten.detach" for each in others)
        detached = all(x.detached for x in own.values()) and all(is_cut)
        known = {
            leaf(each): self._operand(each, x, detached, expr.op in COMPARISONS) for each, x in own.items()
        }
        known |= {leaf(each): self.side(each, like, first.place, describe(node)) for each in others}
        found = substitute(expr, known)
        if like is node and not is_reduced(found):
            found = self.region.sides.typed(found, node) or found
        return Value(found, first.place, bool(tiles), detached)

    def _operand(self, node: Node, x: Value, detached: bool, is_compared: bool) -> Expr:
        dtype, expr = val(node).dtype, x.expr
        if dtype == torch.bool:
            return expr
        if is_compared and dtype.itemsize == 2:  # a comparison jumps, so it must see what eager's does
            expr = call(CAST_TO[dtype], expr)
        expr = call("detach", expr) if x.detached and not detached else expr
        return among(self.classes(x.place), expr, PADDING) if x.is_tile else expr

    def side(self, node: Node, reader: Node, place: Place, name: str) -> Expr:
        """A tensor that does not depend on the head, as the product's own rows and columns see it."""
        kind, sides, absorbed = side_kind(node, reader), self.region.sides, set[Node]()
        if kind is not SCALAR and place.dim != -1:
            raise Blocked(
                f"{name} reads another tensor after the classes are transposed; transpose them last"
            )
        if kind and kind.fills_tile and (place.moves or place.classes):
            raise Blocked(
                f"{name} reads a tensor as large as the logits after they are sliced; "
                "slice the hidden states or the weight instead"
            )
        value = sides.read(node, reader, name, absorbed)
        self.absorb(absorbed)
        placed: dict[Expr, Expr] = {}
        for each in inputs_of(value):
            if kind is COLUMN and place.moves:
                placed[each] = sides.add(PerRow(((place.moves, each.value),)), COLUMN)
            elif kind is ROW and place.classes:
                placed[each] = sides.add(PerClass(each.value, place.classes), ROW)
        return substitute(value, placed)

    def _no_way(self, node: Node) -> Blocked:
        if node not in self.follows and op_name(reader := self._path[-2:][0]).endswith("_as"):
            return Blocked(f"{describe(reader)} takes its shape from the logits; pass the sizes instead")
        stops = (stop for stop in self.region.stops if describe(node) in stop)
        return Blocked(next(stops, stands_between(node)))


def stands_between(node: Node) -> str:
    return (
        f"{describe(node)} stands between the product and the loss, and a fused head cannot compute it; "
        "apply it to the hidden states or to each row's loss instead"
    )


def _same_dim(source: Node, dim: int, view: Node) -> int | None:
    """The dimension of a view that keeps the source's `dim` as it is, if one does."""

    def from_there(node: Node, dim: int) -> list[Any]:
        first, *rest = shape(node)[dim:] or (None,)
        return [first, *(size for size in rest if size != 1)]

    dims = range(-1, -len(shape(view)) - 1, -1)
    return next((each for each in dims if from_there(view, each) == from_there(source, dim)), None)


def _classes_taken(node: Node, before: range | None) -> range | None:
    source, dim, start, stop, step = arguments(node)
    size = shape(source)[-1]
    if step != 1 or not all(isinstance(each, int | None) for each in (size, start, stop)):
        return None
    return (before or range(size))[start:stop] if dim % len(shape(source)) == len(shape(source)) - 1 else None


def _lines_up(node: Node, x: Value, reader: Node, first: Value) -> bool:
    """Whether each value of an operand meets the reader's values of its own row and class."""
    sizes, dim = list(shape(reader)), first.place.dim
    if first.is_tile and not x.is_tile:
        sizes[dim] = 1
    is_placed = x.place == first.place if x.is_tile else x.place.moves == first.place.moves
    return is_placed and without_leading_ones(shape(node)) == without_leading_ones(sizes)
