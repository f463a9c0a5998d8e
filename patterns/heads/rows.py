"""Carries a value for each row between the product and a loss that reads only some rows, or in another order.

The fused op has every row of the product. So nothing as large as the logits is sliced or copied.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass.engine.nodes import arguments, op_name, shape, val
from fusepass.engine.pattern import Emit
from fusepass.patterns.aten.sizes import Sizes

aten = torch.ops.aten

# On a node of row numbers: that none of them occurs twice.
DISTINCT = "fusepass_distinct"

_SPLITS = ("aten.split", "aten.split_with_sizes", "aten.chunk", "aten.unbind")


@dataclass(frozen=True)
class Move:
    """An op that drops or reorders rows, and leaves each row whole. Equal moves choose the same rows."""

    op: Any
    args: tuple[Any, ...]  # after the tensor. Dimensions count from the front.
    leading: tuple[Any, ...]  # the sizes of that tensor but its last
    source: Node = field(compare=False)

    @property
    def drops_rows(self) -> bool:
        return self.op is not aten.permute.default

    @property
    def span(self) -> range | None:
        """The indices that it takes along its dimension, if they are known and next to each other."""
        ends: Any
        if self.op is aten.select.int:
            ends = self.args[1], self.args[1] + 1 if isinstance(self.args[1], int) else None
        else:
            ends = self.args[1:3] if self.op is aten.slice.Tensor and self.args[3] == 1 else (None, None)
        return range(*ends) if all(isinstance(end, int) and end >= 0 for end in ends) else None


Moves = tuple[Move, ...]


def read_move(node: Node) -> Move | None:
    if node.target is operator.getitem:
        return _segment(*node.args)
    if node.target not in (aten.slice.Tensor, aten.select.int, aten.index_select.default, *_PERMUTES):
        return None
    source, *args = arguments(node)
    rank = len(shape(source))
    if node.target in _PERMUTES:
        order = [dim % rank for dim in _PERMUTES[node.target](rank, *args)]
        return _move(aten.permute.default, source, tuple(order)) if order[-1] == rank - 1 else None
    if args[0] % rank == rank - 1 or (
        node.target is aten.index_select.default and DISTINCT not in args[1].meta
    ):
        return None
    return _move(node.target, source, args[0] % rank, *args[1:])


def _swapped(rank: int, first: int, second: int) -> list[int]:
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return order


_PERMUTES: dict[Any, Any] = {aten.transpose.int: _swapped, aten.permute.default: lambda rank, order: order}


def _segment(split: Any, index: Any) -> Move | None:
    """One of the segments that a loop over the logits takes."""
    if op_name(split) not in _SPLITS:
        return None
    source, *_, dim = arguments(split)
    dim %= len(shape(source))
    if dim == len(shape(source)) - 1:
        return None
    if op_name(split) == "aten.unbind":
        return _move(aten.select.int, source, dim, index)
    *before, own = (segment.shape[dim] for segment in split.meta["val"][: index + 1])
    if not all(isinstance(size, int) for size in before):
        return None
    if not isinstance(own, int) and index + 1 < len(split.meta["val"]):
        return None
    stop = sum(before) + own if isinstance(own, int) else torch.iinfo(torch.int64).max
    return _move(aten.slice.Tensor, source, dim, sum(before), stop, 1)


def _move(op: Any, source: Node, *args: Any) -> Move:
    return Move(op, args, shape(source)[:-1], source)


def are_apart(these: Moves, those: Moves) -> bool:
    """Whether both are segments of one tensor that share no row."""
    if not these or not those or these[:-1] != those[:-1]:
        return False
    one, other = these[-1], those[-1]
    if one.span is None or other.span is None or (one.leading, one.args[0]) != (other.leading, other.args[0]):
        return False
    return one.span.stop <= other.span.start or other.span.stop <= one.span.start


def make_up_whole(segments: Sequence[Moves]) -> bool:
    """Whether segments that are apart leave out no row of the tensor that they were cut from."""
    last = segments[0][-1]
    size = last.leading[last.args[0]] if last.span else None
    spans = filter(None, (moves[-1].span for moves in segments))
    return isinstance(size, int) and sum(len(range(size)[span.start : span.stop]) for span in spans) == size


def emit_moved(column: Node, moves: Moves, sizes: Sizes, emit: Emit) -> Node:
    """The loss's rows, from the product's."""
    for move in moves:
        if shape(column) != (*move.leading, 1):
            wanted = [*(sizes.emit(size, emit) for size in move.leading), 1]
            like = val(column).new_empty((*val(move.source).shape[:-1], 1))
            column = emit(aten.reshape.default, column, wanted, val=like)
        args = [list(arg) if isinstance(arg, tuple) else arg for arg in move.args]
        column = emit(move.op, column, *args, val=move.op(*map_arg((column, *args), val)))
    return column
