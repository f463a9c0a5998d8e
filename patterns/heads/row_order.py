"""Carries a value for each row between the product and a loss that reads only some rows, or in another order.

The fused op computes every row, as the product did. So nothing as large as the logits is sliced or copied.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass.engine.nodes import arguments, shape, val
from fusepass.engine.pattern import Emit
from fusepass.patterns.aten.sizes import Sizes

aten = torch.ops.aten

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


def moves_rows(node: Node) -> bool:
    """Whether this view drops or reorders rows, and leaves each row whole."""
    if node.target not in (*_SCATTERS, aten.transpose.int, aten.permute.default):
        return False
    source, *rest = arguments(node)
    last = len(shape(source)) - 1
    if node.target is aten.permute.default:
        return rest[0][-1] in (-1, last)
    return {-1, last}.isdisjoint(rest if node.target is aten.transpose.int else rest[:1])


def drops_rows(moves: Sequence[Node]) -> bool:
    return any(move.target in _SCATTERS for move in moves)


class RowOrder:
    def __init__(self, moves: Sequence[Node], sizes: Sizes, emit: Emit) -> None:
        self._moves, self._sizes, self._emit = moves, sizes, emit

    def forward(self, column: Node) -> Node:
        """The loss's rows, from the product's."""
        return self._stages(column)[-1]

    def back(self, column: Node, blank: Node) -> Node:
        """The product's rows, from the loss's. Those that the loss does not read come from `blank`."""
        for move, before in reversed(list(zip(self._moves, self._stages(blank, last=False), strict=True))):
            column, rest = self._like(move, column), arguments(move)[1:]
            if move.target in _SCATTERS:
                column = self._emit(_SCATTERS[move.target], before, column, *rest, val=val(before).clone())
            elif move.target is aten.permute.default:
                order = [dim % len(rest[0]) for dim in rest[0]]
                column = self._call(move.target, column, sorted(range(len(order)), key=order.__getitem__))
            else:
                column = self._call(move.target, column, *rest)
        return column

    def _stages(self, column: Node, last: bool = True) -> list[Node]:
        """The input of each move, and with `last` the result of them all."""
        stages = []
        for move in self._moves:
            stages.append(self._like(move.all_input_nodes[0], column))
            if last or move is not self._moves[-1]:
                column = self._call(move.target, stages[-1], *arguments(move)[1:])
        return [*stages, column] if last else stages

    def _like(self, tile: Node, column: Node) -> Node:
        wanted = (*shape(tile)[:-1], 1)
        if shape(column) == wanted:
            return column
        sizes = [self._sizes.emit(size, self._emit) for size in wanted]
        like = val(column).new_empty((*val(tile).shape[:-1], 1))
        return self._emit(aten.reshape.default, column, sizes, val=like)

    def _call(self, op: Callable[..., Any] | str, *args: Any) -> Node:
        assert callable(op)
        return self._emit(op, *args, val=op(*map_arg(args, val)))
