"""The tensors that an epilogue reads besides the product."""

import abc
import functools
from typing import Any

import torch
from torch.fx import Node

from fusepass.engine.effects import is_private_write
from fusepass.engine.nodes import (
    is_dense,
    op_name,
    shape,
    val,
    why_not_dense,
    without_leading_ones,
)
from fusepass.engine.pattern import Blocked, Context
from fusepass.engine.search import SEARCH_LIMIT
from fusepass.epilogue.dtypes import FLOATS, NUMBER, Type, dtype_name, step_type, type_of
from fusepass.epilogue.expr import ACCS, Expr, call, inputs_of, leaf, substitute, walk
from fusepass.epilogue.kinds import COLUMN, GROUPS, LEFT, MATRIX, ROW, SCALAR, SEED, SideKind
from fusepass.epilogue.primitives import CAST_TO, CASTS
from fusepass.patterns.aten.halves import Half
from fusepass.patterns.aten.pointwise import is_widening, nodes_read
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.products import is_product
from fusepass.patterns.aten.views import ChannelsLast, same_order, same_rows
from fusepass.patterns.region.steps import reaches_memory, steps_of

# How many upstream nodes one side input may pull into the epilogue.
_MAX_PULLED = 24


class Derived(abc.ABC):
    """A side input that a head computes for its fused op."""

    @property
    @abc.abstractmethod
    def nodes(self) -> list[Node]:
        """What it is computed from."""

    @property
    @abc.abstractmethod
    def type(self) -> Type: ...


def side_kind(node: Node, reader: Node) -> SideKind | None:
    """How `node` lines up with the matrix that `reader` computes; None if no kind of side input does."""
    *rows, columns = shape(node) or (1,)
    *all_rows, all_columns = shape(reader) or (1,)
    own, wanted = without_leading_ones(rows), without_leading_ones(all_rows)
    if not own:
        return SCALAR if columns == 1 else ROW
    if own == wanted:
        return MATRIX if columns == all_columns else COLUMN
    outer = without_leading_ones(own[::-1])[::-1]
    return (
        GROUPS
        if len(own) == len(wanted) and wanted[: len(outer)] == outer and columns == all_columns
        else None
    )


class Sides:
    def __init__(self, products: dict[Node, Product], context: Context) -> None:
        self._products, self._root, self._context = products, next(iter(products)), context
        self._channels_last = products[self._root].channels_last
        self._steps = context.analysis(steps_of)
        self._not_worth_pulling = context.analysis(_not_worth_pulling)
        self.kinds: dict[Expr, SideKind] = {}
        dtype = val(self._root).dtype
        self._types = dict.fromkeys(ACCS, Type(torch.float32 if dtype == torch.int32 else dtype))

    def as_rows(self, node: Node) -> Any:
        """The node, or a stand-in for it, with the product's columns as its last dimension."""
        return ChannelsLast(node) if self._channels_last and is_dense(node) and val(node).dim() <= 4 else node

    def kind(self, node: Node, reader: Node) -> SideKind | None:
        is_like_bias = self._channels_last and len(shape(node)) == 1 and shape(node) != (1,)
        return None if is_like_bias else side_kind(self.as_rows(node), self.as_rows(reader))

    def tiles(self) -> list[Node]:
        return [each.value for each, kind in self.kinds.items() if kind is MATRIX]

    def parts(self, value: Expr, count: int) -> tuple[Expr, ...]:
        """A value of side inputs whole, or as the left and right halves of a packed product see it."""
        if count == 1:
            return (value,)
        wide = [each for each in inputs_of(value) if self.kinds[each].has_columns or self.kinds[each] is LEFT]
        return tuple(
            substitute(value, {each: self.add(Half(each.value, right), self.kinds[each]) for each in wide})
            for right in (False, True)
        )

    def typed(self, value: Expr, node: Node) -> Expr | None:
        """The value, cast if its steps alone would not give it the node's dtype. None if no cast can."""
        if value.op in CASTS and value.args[0].op == "to_f32":
            value = call(value.op, value.args[0].args[0])
        dtype = val(node).dtype
        if self.type_of(value).dtype == dtype:
            return value
        return call(CAST_TO[dtype], value) if dtype in CAST_TO else None

    def type_of(self, value: Expr) -> Type:
        """Each value is built on earlier ones, so only its last few steps are new."""
        if value not in self._types:
            if value.args:
                self._types[value] = _step_type(value.op, *map(self.type_of, value.args))
            elif isinstance(value.value, Derived):
                self._types[value] = value.value.type
            else:
                self._types[value] = type_of(val(value.value)) if value.op == "input" else NUMBER
        return self._types[value]

    def why_late(self, node: Node) -> str | None:
        return next(filter(None, (self._context.why_not_wait(each, node) for each in self._products)), None)

    def add(self, node: Any, kind: SideKind) -> Expr:
        value = leaf(node)
        self.kinds[value] = kind
        return value

    def uniform(self, seed: Node) -> Expr:
        """The random numbers that the kernel draws from this seed."""
        value = self.add(seed, SEED)
        self._types[value] = Type(torch.float32)
        return value

    def read(self, node: Node, reader: Node, name: str, absorbed: set[Node]) -> Expr:
        """The value of `node` inside the epilogue. Upstream nodes that it takes over go into `absorbed`."""
        kind = self.kind(node, reader)
        if kind is None:
            raise Blocked(
                f"{name} repeats a {list(shape(node))} tensor along only some dimensions of "
                f"{list(shape(reader))}; expand it to that shape first"
            )
        value, pulled = self._pull(node, kind, _MAX_PULLED)
        for each in inputs_of(value):
            if problem := self._why_unreadable(each.value) or self.why_late(each.value):
                raise Blocked(f"{name} reads a tensor that {problem}")
        absorbed |= pulled
        return value

    def _why_unreadable(self, node: Node) -> str | None:
        if problem := why_not_dense(node):
            return problem
        if val(node).dtype not in (*FLOATS, torch.bool):
            return f"is {dtype_name(val(node).dtype)}; cast it to the product's dtype first"
        if val(node).device != val(self._root).device:
            return f"is on {val(node).device}; move it to the product's device"
        return None

    def _pull(self, node: Node, kind: SideKind, budget: int) -> tuple[Expr, set[Node]]:
        """Computes a pointwise input in the epilogue too, where that saves writing or reading a tile."""
        as_it_is = self.add(node, kind), set[Node]()
        if budget <= 0 or node in self._not_worth_pulling or self._context.barrier_between(node, self._root):
            return as_it_is
        if (source := same_rows(node)) is not None and not self._channels_last:
            value, pulled = self._pull(source, kind, budget - 1)
            return (value, pulled | {node}) if value.args else as_it_is
        step = self._steps.step(node)
        if step is None or not (kind is MATRIX or is_widening(node, step.expr)) or reaches_memory(node):
            return as_it_is
        values, pulled = {}, {node, *step.absorbed}
        if any(map(is_private_write, pulled)):
            return as_it_is  # its input no longer holds the value that it read
        for each in nodes_read(step.expr):
            each_kind = self.kind(each, node) if kind is MATRIX else kind
            if each_kind is None:
                return as_it_is
            values[leaf(each)], more = self._pull(each, each_kind, budget - len(pulled))
            pulled |= more
        typed = self.typed(substitute(step.expr, values), node)
        if any(self._context.barrier_between(each, self._root) for each in step.absorbed):
            return as_it_is
        if typed and self._pays(node, typed):
            return typed, pulled
        self._not_worth_pulling.add(node)
        return as_it_is

    def _pays(self, node: Node, value: Expr) -> bool:
        sources = [each.value for each in inputs_of(value)]
        if any(self._why_unreadable(source) for source in sources):
            return False
        tiles = [source for source in sources if self.kinds[leaf(source)] is MATRIX]
        if len(walk([value])) > 2 * _MAX_PULLED or any(map(_is_better_placed, tiles)):
            return False
        few_users = len(node.users) <= SEARCH_LIMIT
        only_reader = few_users and len(self._steps.readers(node)) == 1 and len(tiles) <= 2
        return only_reader or sum(val(tile).dtype.itemsize for tile in tiles) <= val(node).dtype.itemsize


@functools.cache
def _step_type(op: str, *args: Type) -> Type:
    return step_type(op, list(args))


def _not_worth_pulling(context: Context) -> set[Node]:
    """Shared by all regions of a graph, so that they do not each climb the residual stream anew."""
    return set()


def _is_better_placed(tile: Node) -> bool:
    """Whether the work on this tile belongs in its own product's epilogue, or with the draw that makes it."""
    while (source := same_order(tile)) is not None:
        tile = source
    return is_product(tile) or "rand" in op_name(tile)
