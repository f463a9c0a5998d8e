"""Finds nodes for dynamic sizes, to view a fused result in the shape that its readers expect."""

import functools
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._compat._torch import size_key
from fusepass.engine.nodes import shape, val
from fusepass.engine.pattern import Emit

aten = torch.ops.aten


class Sizes:
    def __init__(self, tensors: Iterable[Node], numbers: Iterable[Node]) -> None:
        """Both outlive the rewrite: `tensors` are read by the fused op, `numbers` by the views it absorbs."""
        self._dims = {size: (node, dim) for node in tensors for dim, size in enumerate(shape(node))}
        self._numbers = {size_key(node.meta["val"]): node for node in numbers}

    def knows(self, size: Any) -> bool:
        return isinstance(size, int) or size in self._dims or size in self._numbers

    def can_view(self, sizes: Iterable[Any]) -> bool:
        return sum(not self.knows(size) for size in sizes) <= 1  # one may be written -1

    def nodes_for(self, sizes: Iterable[Any]) -> list[Node]:
        return [self._numbers[size] for size in sizes if size in self._numbers and size not in self._dims]

    def emit(self, size: Any, emit: Emit) -> int | Node:
        if isinstance(size, int):
            return size
        if size in self._dims:
            node, dim = self._dims[size]
            return emit(aten.sym_size.int, node, dim, val=val(node).shape[dim])
        if size not in self._numbers and self._follows_from_dims(size):  # an empty tensor cannot tell a -1
            op = operator.add if size.is_Add else operator.mul
            terms = (self.emit(_key(term), emit) for term in size.args)
            return functools.reduce(lambda *pair: emit(op, *pair, val=op(*map_arg(pair, val))), terms)
        return self._numbers.get(size, -1)

    def _follows_from_dims(self, size: Any) -> bool:
        if isinstance(size, int) or size in self._dims:
            return True
        return (size.is_Add or size.is_Mul) and all(self._follows_from_dims(_key(term)) for term in size.args)


def _key(term: Any) -> Any:
    return int(term) if term.is_Integer else term
