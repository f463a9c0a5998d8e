"""Finds nodes for dynamic sizes, to view a fused result in the shape that its readers expect."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import size_key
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
        return self._numbers.get(size, -1)
