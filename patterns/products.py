"""Reads every spelling of a matrix product into one description."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fusepass._torch import size_key
from fusepass.engine.nodes import (
    arguments,
    is_contiguous,
    is_tensor,
    op_name,
    overload_name,
    shape,
    short_dtype,
    val,
    why_not_dense,
    without_leading_ones,
)
from fusepass.engine.pattern import Context, Emit, Refusal
from fusepass.epilogue.dtypes import FLOATS
from fusepass.patterns.views import same_matrices

aten = torch.ops.aten


@dataclass(frozen=True)
class Product:
    """`alpha * (a @ b) + beta * bias`, where b is `weight` seen as one matrix."""

    a: Node
    weight: Node
    transposed: bool = False
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1

    def emit_b(self, emit: Emit) -> Node:
        b = self.weight
        while val(b).dim() > 2:
            b = emit(aten.select.int, b, 0, 0, val=val(b)[0])
        return emit(aten.permute.default, b, [1, 0], val=val(b).t()) if self.transposed else b


def _addmm(bias: Node, a: Node, b: Node, beta: Any, alpha: Any) -> Product:
    # With beta = 0 the addend is not read: a NaN in it must not spread.
    return Product(a, b, bias=None if beta == 0 else bias, alpha=alpha, beta=beta)


_READERS: dict[str, Callable[..., Product]] = {
    "aten.mm.default": Product,
    "aten.bmm.default": Product,
    "aten.matmul.default": Product,
    "aten.addmm.default": _addmm,
    "aten.baddbmm.default": _addmm,
    "aten.linear.default": lambda a, weight, bias: Product(a, weight, transposed=True, bias=bias),
}

_OPAQUE = "it is inside one opaque PyTorch kernel; torch.backends.mha.set_fastpath_enabled(False) opens it"
_NEVER = {
    **dict.fromkeys(("mv", "addmv", "dot"), "a product with a vector has no tiles to finish"),
    **dict.fromkeys(("_sparse_mm", "_sparse_addmm", "hspmm", "sspaddmm"), "an operand is sparse"),
    **dict.fromkeys(("_int_mm", "_scaled_mm"), "it is a quantised product"),
    **dict.fromkeys(("_transformer_encoder_layer_fwd", "_native_multi_head_attention"), _OPAQUE),
    **dict.fromkeys(
        ("einsum", "tensordot", "addbmm"), "run_decompositions() must first turn it into mm or bmm"
    ),
    **dict.fromkeys(("addmm_", "baddbmm_"), "it writes in place; run_decompositions({}) makes it functional"),
    "_addmm_activation": "cuBLASLt already finishes it",
}
_PRODUCTS = {name.rpartition(".")[0] for name in _READERS} | {f"aten.{name}" for name in _NEVER}


def is_product(node: Node) -> bool:
    return op_name(node) in _PRODUCTS


def read_product(node: Node, context: Context) -> Product | Refusal:
    if overload_name(node) not in _READERS:
        name = op_name(node).removeprefix("aten.")
        return Refusal(
            _NEVER.get(name, f"{overload_name(node)} is not a form of product that fusepass reads")
        )
    product = _READERS[overload_name(node)](*arguments(node))
    reason = _why_no_kernel(node, product)
    if reason:
        return Refusal(reason)
    weight, flipped = _one_matrix(product.weight, node, context)
    if weight is None:
        return Refusal("each matrix of the batch has its own right operand")
    return Product(
        product.a, weight, product.transposed != flipped, product.bias, product.alpha, product.beta
    )


def _why_no_kernel(node: Node, product: Product) -> str | None:
    parts = {"left operand": product.a, "right operand": product.weight, "bias": product.bias, "result": node}
    for role, part in parts.items():
        if part is None:
            continue
        if problem := why_not_dense(part):
            return f"the {role} {problem}"
        if val(part).dtype not in FLOATS:
            return (
                f"the {role} is {short_dtype(val(part).dtype)}; kernels serve float16, bfloat16 and float32"
            )
    if val(product.weight).dim() < 2:
        return _NEVER["mv"]
    if not all(isinstance(scale, int | float) for scale in (product.alpha, product.beta)):
        return "alpha or beta is not a constant"
    if product.alpha == 0:
        return "alpha is 0, so the product is not computed"
    if without_leading_ones(shape(node)[:-1]) != without_leading_ones(shape(product.a)[:-1]):
        return "the result has more rows than the left operand, which is broadcast"
    if product.bias is not None and (problem := _why_bad_bias(product.bias, product)):
        return problem
    if shape(node)[-1] == 0:
        return "the result has no columns"
    return None if is_contiguous(node) else "the result is not contiguous"


def _why_bad_bias(bias: Node, product: Product) -> str | None:
    """Tracing lets these through, but eager raises, and so must the fused program."""
    if val(bias).dtype not in (val(product.a).dtype, val(product.weight).dtype):
        return "the bias has another dtype than the operands"
    columns = shape(product.weight)[-2 if product.transposed else -1]
    return None if (shape(bias) or (1,))[-1] in (1, columns) else "the bias is wider than the product"


def _one_matrix(weight: Node, product: Node, context: Context) -> tuple[Node | None, bool]:
    """Follows a broadcast batch of matrices back to the single one, and says if that is transposed."""
    flipped = False
    while any(size != 1 for size in shape(weight)[:-2]):
        step = same_matrices(weight)
        if step is None or context.barrier_between(weight, product):
            return (weight if context.compiled and _repeats_in_memory(weight) else None), flipped
        weight, flipped = step[0], flipped != step[1]
    return weight, flipped


def _repeats_in_memory(weight: Node) -> bool:
    """A backward graph may get the expanded weight as an input."""
    return 0 not in shape(weight) and all(size_key(stride) == 0 for stride in val(weight).stride()[:-2])


def operands(node: Node) -> list[Node]:
    """The two factors of any product, for reports."""
    if overload_name(node) in _READERS:
        product = _READERS[overload_name(node)](*arguments(node))
        return [product.a, product.weight]
    return [each for each in node.all_input_nodes if is_tensor(each)][:2]
