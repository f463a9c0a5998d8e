"""Follows a product's operands back to the int8 that they are made from.

Each reader takes a form only if a kernel's way to load it gives the very same numbers.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass.engine.effects import has_one_reader, reads_metadata_only
from fusepass.engine.nodes import CAST_OPS, arguments, is_dense, op_name, overload_name, shape, val
from fusepass.engine.pattern import Context
from fusepass.engine.rewrite import OVERWRITTEN
from fusepass.engine.search import reached
from fusepass.epilogue.dtypes import FLOATS, dtype_name
from fusepass.epilogue.int8 import Int8
from fusepass.patterns.aten.product_forms import Product
from fusepass.patterns.aten.views import is_transpose, is_view, same_order

_HOLD_INT8 = *FLOATS, torch.int8, torch.int16, torch.int32, torch.int64
_DEQUANTISE = "torchao.dequantize_affine"
_UNPACKING = {f"aten.{name}" for name in ("mul", "div", "add", "sub", "cat", "stack", "repeat_interleave")}
_REACH = 24


class _Scaled(NamedTuple):
    weight: Node
    block: tuple[int, ...] = (0, 0)  # of the matrix as it is stored
    scales: tuple[Node, ...] = ()  # the scale, and any zero point


def as_integer(product: Product, node: Node) -> Product | None:
    """For `_int_mm`. On a CPU with VNNI, torchao adds 128 to `a` and takes that out of the result again."""
    product = dataclasses.replace(product, int8=Int8(is_integer=True))
    if val(product.a).dtype == torch.int8:
        return product
    shifted, readers = _cast_source(product.a), [x for x in node.users if not reads_metadata_only(x)]
    wide = shifted and _first_argument(shifted, "aten.add.Tensor", 128, 1)
    a = wide and val(wide).dtype == torch.int32 and _cast_source(wide)
    if not (a and val(a).dtype == torch.int8 and has_one_reader(node)):
        return None
    if overload_name(readers[0]) not in ("aten.sub.Tensor", "aten.sub_.Tensor"):
        return None
    first, term, alpha = arguments(readers[0])
    total = _first_argument(term, "aten.mul.Tensor", 128) if first is node and alpha == 1 else None
    if (
        not total
        or _first_argument(total, "aten.sum.dim_IntList", [0], True, torch.int32) is not product.weight
    ):
        return None
    loads = frozenset[Any]((product.a, shifted, wide, term, total))
    return dataclasses.replace(product, a=a, loads=loads, unshifted=readers[0])


def _first_argument(node: Any, overload: str, *others: Any) -> Node | None:
    """If the node is this op, and these are its other arguments."""
    if not isinstance(node, Node) or overload_name(node) != overload:
        return None
    first, *rest = arguments(node)
    return first if is_dense(first) and repr(rest) == repr(list(others)) else None


def _cast_source(node: Node) -> Node | None:
    source: Any = node.args[0] if op_name(node) in CAST_OPS else None
    return source if is_dense(source) and val(source).device == val(node).device else None


def with_int8_weight(product: Product, node: Node, context: Context) -> Product:
    """For a product of floats. Its weight stays as it is unless a kernel can widen that from int8."""
    weight, transposed = product.weight, product.transposed
    matrix, dtype = shape(weight), val(product.a).dtype
    if product.batched or len(matrix) != 2 or val(weight).dtype != dtype:
        return product
    loads = list[Node]()
    # A value is rounded at most once on this way, and to the product's dtype.
    while val(weight).dtype in (dtype, torch.float32):
        if is_transpose(weight) and shape(weight) == matrix:
            source, transposed, matrix = weight.all_input_nodes[0], not transposed, matrix[::-1]
        elif not (source := same_order(weight) or _cast_source(weight)):  # type: ignore[assignment]
            break
        loads.append(weight)
        weight = source
    found = _read_scaled(weight, matrix, dtype, loads) if is_dense(weight) else None
    is_static = all(isinstance(size, int) for size in matrix)
    if not found or not (is_static or (shape(found.weight) == matrix and not found.scales)):
        return dataclasses.replace(product, why_floats=_why_floats(product.weight))
    # The backward reads the int8 and its scales again, where eager's reads the floats made from them.
    bases, writes = map(_base, (found.weight, *found.scales)), context.analysis(_last_writes)
    is_overwritten = any(OVERWRITTEN in x.meta or writes.get(x, node) > node for x in bases)
    if is_overwritten or any(context.barrier_between(each, node) for each in loads):
        return product
    form = Int8(block=found.block[::-1] if transposed else found.block)  # type: ignore[arg-type]
    return dataclasses.replace(
        product,
        weight=found.weight,
        transposed=transposed,
        int8=form,
        matrix=matrix,
        scales=found.scales,
        loads=frozenset(loads),
    )


def _last_writes(context: Context) -> dict[Node, Node]:
    barriers = (node for node, last in context.barrier.items() if node is last)
    return {_base(x): node for node in barriers for x in node.all_input_nodes[:1]}


def _base(node: Node) -> Node:
    while is_view(node) or op_name(node).endswith("_"):
        node = node.all_input_nodes[0]
    return node


def _read_scaled(node: Node, matrix: Sequence[Any], dtype: torch.dtype, loads: list[Node]) -> _Scaled | None:
    """The node holds the elements of such a matrix, in their order."""
    if val(node).dtype == torch.int8:
        return _Scaled(node)
    if val(node).dtype not in (dtype, torch.float32):
        return None
    loads.append(node)
    if op_name(node) == _DEQUANTISE:
        weight, block, scale, zero = arguments(node)[:4]
        if shape(weight) != matrix or not all(isinstance(size, int) for size in block):
            return None
        own = tuple(0 if size == whole else size for size, whole in zip(block, matrix, strict=True))
        return _checked(_Scaled(weight, own, (scale, *filter(None, [zero]))), node)
    if overload_name(node) != "aten.mul.Tensor" or not all(map(is_dense, node.args)):
        return None
    # Only the scale is smaller than the result.
    centred, scale = sorted(arguments(node), key=lambda x: shape(x) != shape(node))
    block = _block(shape(node), shape(scale), matrix) if shape(centred) == shape(node) else None
    weight, zeros = _widened_from(centred, loads), list[Node]()
    # A difference in int8 would wrap around.
    if overload_name(weight) == "aten.sub.Tensor" and val(weight).dtype != torch.int8:
        left, right, alpha = arguments(weight)
        if alpha != 1 or not is_dense(right) or (shape(weight), shape(left)) != (shape(node),) * 2:
            return None
        loads.append(weight)
        weight, zeros = _widened_from(left, loads), [_widened_from(right, loads)]
        block = block if shape(right) == shape(scale) else None
    return _checked(_Scaled(weight, block, (scale, *zeros)), node) if block else None


def _checked(found: _Scaled, result: Node) -> _Scaled | None:
    tensors = found.weight, *found.scales
    if not all(is_dense(x) and val(x).device == val(result).device for x in tensors) or found.block == (1, 1):
        return None
    weight, scale, *zeros = (val(x).dtype for x in tensors)
    # With a scale of another dtype, a product in 16 bits might round that scale first.
    is_exact = val(result).dtype in (scale, torch.float32) or op_name(result) == _DEQUANTISE
    return found if {weight, *zeros} == {torch.int8} and scale in FLOATS and is_exact else None


def _widened_from(node: Node, loads: list[Node]) -> Node:
    """Every dtype on this way holds the difference of two int8, except int8 itself, where the casts end."""
    while val(node).dtype in _HOLD_INT8:
        source = same_order(node) or (val(node).dtype != torch.int8 and _cast_source(node))
        if not source or val(source).dtype not in _HOLD_INT8:
            break
        loads.append(node)
        node = source
    return node


def _block(whole: Sequence[Any], scale: Sequence[Any], matrix: Sequence[Any]) -> tuple[int, ...] | None:
    """How many rows and columns of the matrix share a scale, if it is viewed as `whole` and so multiplied."""
    padded = (1,) * (len(whole) - len(scale)) + tuple(scale)
    dims = [(size, own != 1) for size, own in zip(whole, padded, strict=True) if size != 1]
    cuts = [at for at in range(len(dims) + 1) if math.prod(size for size, _ in dims[:at]) == matrix[0]]
    if not cuts:
        return None
    block = []
    for part in dims[: cuts[0]], dims[cuts[0] :]:
        varies = [flag for _, flag in part]
        if varies != sorted(varies, reverse=True):  # the places that share one would not be neighbours
            return None
        block.append(math.prod(size for size, flag in part if not flag) if any(varies) else 0)
    return tuple(block)


def _why_floats(weight: Node) -> str | None:
    """If the weight is made from a quantised tensor in a way that no kernel follows."""

    def sources(node: Node) -> list[Node]:
        name = op_name(node)
        passes = is_view(node) or name in CAST_OPS or name in _UNPACKING or ".dequantize" in name
        return node.all_input_nodes if passes else []

    dtypes = {val(x).dtype for x in reached([weight], sources, _REACH) if is_dense(x)} - {torch.bool}
    narrow = sorted(dtype_name(dtype) for dtype in dtypes if dtype.itemsize == 1)
    if narrow == ["int8"]:
        return (
            "its int8 weight is written out as floats; to be widened in the kernel it must be "
            "`(w - zero) * scale`, with tensors that broadcast as the scale and as an optional int8 zero"
        )
    others = [name for name in narrow if name != "int8"]
    reason = "its weight is written out as floats from {}; kernels read int8, not fp8 or packed 4-bit formats"
    return reason.format(others[0]) if others else None
