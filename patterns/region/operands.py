"""Gives a fused op its operands and side inputs, as views of the graph's tensors."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass.engine.nodes import arguments, shape, val
from fusepass.engine.pattern import Emit
from fusepass.epilogue.kinds import DEPTH_ENDS, GATHER, OF_WEIGHTS, SideKind
from fusepass.patterns.aten.halves import Half, emit_halves
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.sizes import Sizes
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.side_products import Multiplied
from fusepass.patterns.region.sides import Derived

aten = torch.ops.aten


class RightFactor(NamedTuple):
    """Stands for that of a side product, or of half of one."""

    of: Multiplied | Half


class OfWeight(NamedTuple):
    """Stands for the scales or the zero points of a product's weight, or of one half of it."""

    node: Node
    root: Node  # of the product, because both of a gated op may have one weight
    half: int | None


def how_to_multiply(region: Region) -> dict[Any, SideKind]:
    """The side inputs that no step reads."""
    product, found = region.products[region.root], dict[Any, SideKind]()
    if product.gather:
        found[arguments(product.gather[0])[1][0]] = GATHER
    if product.ends:
        found[product.ends[1]] = product.ends[0]
    for (root, each), half in itertools.product(
        region.products.items(), (0, 1) if region.packed else (None,)
    ):
        found |= {OfWeight(x, root, half): kind for x, kind in zip(each.scales, OF_WEIGHTS, strict=False)}
    return found


def nodes_behind(value: Any) -> list[Node]:
    """Of a side input, or of a stand-in for one."""
    if isinstance(value, Multiplied):
        return [value.product.a, value.product.weight]
    if isinstance(value, Derived):
        return value.nodes
    return [value] if isinstance(value, Node) else nodes_behind(value.node) if hasattr(value, "node") else []


class Operands:
    def __init__(self, region: Region, sizes: Sizes, emit: Emit) -> None:
        self._region, self._product = region, region.products[region.root]
        self._sizes, self._emit = sizes, emit
        self._halves = functools.cache(lambda node: emit_halves(node, bool(region.interleaved), emit))
        self._matrix = functools.cache(self._weight)
        weights = [self._matrix(product) for product in region.products.values()]
        self.weights = self._halves(weights[0]) if region.packed else weights
        self.a = self._a()

    def side(self, value: Any) -> Node:
        if isinstance(value, RightFactor):
            if isinstance(value.of, Multiplied):
                return self._matrix(value.of.product)
            return self._halves(self.side(RightFactor(value.of.node)))[value.of.right]  # type: ignore[arg-type]
        if isinstance(value, OfWeight):
            return self._of_weight(*value)
        if isinstance(value, Multiplied):
            return value.product.a
        if isinstance(value, Half):
            return (
                self.side(value.node)
                if isinstance(value.node, Multiplied)
                else self._halves(value.node)[value.right]
            )
        is_image = self._product.channels_last and val(value).dim() > 1
        return self._channels_last(value) if is_image else value

    def _a(self) -> Node:
        a, weight = self._product.a, self.weights[0]
        if self._product.channels_last:
            return self._channels_last(a)
        is_batch = self._product.batched or DEPTH_ENDS in (self._product.ends or ())
        return self._expanded(a, weight, -2) if is_batch and val(a).dim() < val(weight).dim() else a

    def _of_weight(self, x: Node, root: Node, half: int | None) -> Node:
        product = self._region.products[root]
        assert product.int8 is not None
        order = -1 if product.transposed else 1
        x = self._reshaped(x, product.int8.scale_shape(*product.matrix[::order])[::order])
        x = permuted(x, [1, 0], self._emit) if product.transposed else x
        return self._halves(x)[half] if half is not None and product.int8.block[1] else x

    def _reshaped(self, x: Node, sizes: tuple[int, ...]) -> Node:
        return (
            x if shape(x) == sizes else self._emit(aten.reshape.default, x, sizes, val=val(x).reshape(sizes))
        )

    def _weight(self, product: Product) -> Node:
        b = self._reshaped(product.weight, product.matrix) if product.matrix else product.weight
        while val(b).dim() > 2 and not (product.batched or product.ends):
            dim = -1 if product.channels_last else 0
            b = self._emit(aten.select.int, b, dim, 0, val=val(b).select(dim, 0))
        if product.ends and product.ends[0] is DEPTH_ENDS:
            b = self._expanded(b, product.ends[1], 1)
        rank = val(b).dim()
        return permuted(b, [*range(rank - 2), rank - 1, rank - 2], self._emit) if product.transposed else b

    def _expanded(self, matrix: Node, like: Node, batch_end: int) -> Node:
        sizes = [self._sizes.emit(size, self._emit) for size in shape(like)[:batch_end]]
        expanded = val(matrix).expand(*val(like).shape[:batch_end], -1, -1)
        return self._emit(aten.expand.default, matrix, [*sizes, -1, -1], val=expanded)

    def _channels_last(self, x: Node) -> Node:
        while val(x).dim() < 4:
            x = self._emit(aten.unsqueeze.default, x, 0, val=val(x)[None])
        return permuted(x, [0, 2, 3, 1], self._emit)


def permuted(x: Node, dims: list[int], emit: Emit) -> Node:
    return emit(aten.permute.default, x, dims, val=val(x).permute(dims))
