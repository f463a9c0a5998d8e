"""Finds the matrix products of a graph, and says which of them a kernel can run."""

import dataclasses

import torch
from torch.fx import Node

from fusepass._compat._torch import size_key
from fusepass.engine.effects import has_one_reader
from fusepass.engine.nodes import (
    arguments,
    is_contiguous,
    is_dense,
    is_tensor,
    op_name,
    overload_name,
    shape,
    val,
    why_not_dense,
    without_leading_ones,
)
from fusepass.engine.pattern import Context, Refusal
from fusepass.epilogue.dtypes import FLOATS, dtype_name
from fusepass.epilogue.kinds import ROW_ENDS
from fusepass.patterns.aten.int8_operands import as_integer, with_int8_weight
from fusepass.patterns.aten.product_forms import ALWAYS_PRODUCTS, Product, as_written
from fusepass.patterns.aten.views import ChannelsLast, same_matrices, same_rows

_OPAQUE = (
    "it is inside one PyTorch kernel for the whole layer; call torch.backends.mha.set_fastpath_enabled(False)"
)
USE_FLOATS = "fused kernels take float16, bfloat16 or float32"
_VECTOR = "it is a product with a vector, whose result is too small to gain from fusing"
_DECOMPOSE = "call run_decompositions() on the exported program"
_OTHER_GROUPS = "fused kernels take a grouped product only with a 2-D left operand, int32 offsets and no bias"
_NOT_PLAIN = "a softmax or a loss fuses only with a plain product, not with int8, experts or a convolution"
_OTHER_FORMATS = (
    "it multiplies fp8 or packed 4-bit numbers, and of quantised formats the kernels take only int8"
)
_INT8_ONLY = "fused kernels multiply int8 by int8; subtract 128 from a uint8 operand, and from its zero point"
_UNREAD = {
    "transformers.grouped_mm_fallback": _OTHER_GROUPS,
    **dict.fromkeys(("mv", "addmv", "dot"), _VECTOR),
    **dict.fromkeys(
        ("_sparse_mm", "_sparse_addmm", "hspmm", "sspaddmm"),
        "an operand is sparse, and fused kernels read only plain dense tensors",
    ),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2", "_dyn_quant_matmul_4bit"), _OTHER_FORMATS),
    **dict.fromkeys(("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), _OTHER_FORMATS),
    "_weight_int8pack_mm": "it is PyTorch's own kernel; write `linear(x, w.to(x.dtype)) * scale`",
    **dict.fromkeys(("_transformer_encoder_layer_fwd", "_native_multi_head_attention"), _OPAQUE),
    **dict.fromkeys(("einsum", "tensordot", "addbmm"), f"it is not yet a plain matrix product; {_DECOMPOSE}"),
    **dict.fromkeys(("addmm_", "baddbmm_"), f"it writes its result in place; {_DECOMPOSE}"),
    "_grouped_mm": _OTHER_GROUPS,
    "_addmm_activation": "PyTorch already runs it in one call with its activation",
}
_NOTHING_TO_GAIN = {_VECTOR, _UNREAD["_addmm_activation"]}
_PRODUCTS = ALWAYS_PRODUCTS | {f"aten.{name}" for name in _UNREAD}


def is_product(node: Node) -> bool:
    return op_name(node) in _PRODUCTS or as_written(node) is not None


def products_of(context: Context) -> list[Node]:
    """The roots of every built-in pattern. Only users' patterns, whose turn is first, add products."""
    return sorted(node for node in context.analysis(_products) if node.users)


def _products(context: Context) -> list[Node]:
    return list(filter(is_product, context.graph.nodes))


def read_product(node: Node, context: Context, any_form: bool = False) -> Product | Refusal:
    """Without `any_form` it takes only plain products of floats, as which an int8 weight then counts."""
    product = as_written(node)
    if product and op_name(node) == "aten._int_mm":
        return _read_integer(product, node) if any_form else Refusal(_NOT_PLAIN)
    if product is None:
        unknown = (
            f"fusepass does not read {overload_name(node)}; call the product without `out` or `out_dtype`"
        )
        return _refusal(_UNREAD.get(op_name(node).removeprefix("aten."), unknown))
    if product.bias and product.beta == 0 and (context.compiled or _is_blank(product.bias)):
        product = dataclasses.replace(product, bias=None)  # nothing reads it, and no gradient is owed to it
    if reason := _why_no_kernel(node, product):
        return _refusal(reason)
    if not product.is_plain:
        return _with_gather(product, node, context) if any_form else Refusal(_NOT_PLAIN)
    if reason := _why_invalid(product):
        return _refusal(reason)
    product = _with_one_matrix(product, node, context) or dataclasses.replace(product, batched=True)
    rows = shape(product.a)[:-1]
    if product.batched:
        batch = shape(product.weight)[:-2]
        if not rows or (rows[:-1] != batch and len(rows) > 1):
            return Refusal(
                "the operands' batches are broadcast against each other; expand both to the same batch first"
            )
        rows = (*batch, rows[-1])
    if without_leading_ones(shape(node)[:-1]) != without_leading_ones(rows):
        return Refusal("the left operand is broadcast to more rows than it has; expand it first")
    return with_int8_weight(product, node, context) if any_form else product


def _read_integer(product: Product, node: Node) -> Product | Refusal:
    if problem := why_not_dense(product.a) or why_not_dense(product.weight):
        return Refusal(f"an operand {problem}")
    if 0 in shape(product.weight):
        return Refusal("its weight is empty, so there is nothing to compute")
    return (val(product.weight).dtype == torch.int8 and as_integer(product, node)) or Refusal(_INT8_ONLY)


def _with_gather(product: Product, node: Node, context: Context) -> Product:
    """Experts get their tokens as `x[index]`. A kernel reads them from x if nothing else needs the copy."""
    chain = [product.a]
    while (source := same_rows(chain[0])) and shape(source) == shape(product.a):
        chain.insert(0, source)
    rows = chain[0]
    if not product.ends or product.ends[0] is not ROW_ENDS or overload_name(rows) != "aten.index.Tensor":
        return product
    x, (index, *others) = arguments(rows)
    fits = not others and is_dense(x) and is_dense(index) and val(index).dtype == torch.int64
    if not fits or (val(x).dim(), val(index).dim()) != (2, 1) or val(index).device != val(x).device:
        return product
    is_private = (
        all(map(has_one_reader, chain)) and not context.barrier_between(rows, node) and not product.backward
    )
    return dataclasses.replace(product, a=x, gather=tuple(chain)) if is_private else product


def _refusal(reason: str) -> Refusal:
    return Refusal(reason, is_miss=reason not in _NOTHING_TO_GAIN)


def _is_blank(node: Node) -> bool:
    return "empty" in op_name(node) or "zeros" in op_name(node)


def _why_no_kernel(node: Node, product: Product) -> str | None:
    parts = {"left operand": product.a, "right operand": product.weight, "bias": product.bias, "result": node}
    for role, part in parts.items():
        if part is None:
            continue
        if problem := why_not_dense(part):
            return f"the {role} {problem}"
        if val(part).dtype not in FLOATS:
            other = "" if val(part).is_floating_point() else ", and int8 through torch._int_mm"
            return f"the {role} is {dtype_name(val(part).dtype)}; {USE_FLOATS}{other}"
    if val(product.weight).dim() < 2:
        return _VECTOR
    if not all(isinstance(scale, int | float) for scale in (product.alpha, product.beta)):
        return "its alpha or beta is not a constant; pass a number, or multiply afterwards"
    if product.alpha == 0:
        return "its alpha is 0, so the product is not computed"
    if shape(node)[-1] == 0:
        return "its result has no columns, so there is nothing to compute"
    if product.channels_last:
        is_rows = is_contiguous(ChannelsLast(node))  # type: ignore[arg-type]
        return (
            None if is_rows else "the convolution is not channels-last; use memory_format=torch.channels_last"
        )
    if not is_contiguous(node):
        return "its result is not contiguous, and a fused kernel writes only contiguous ones"
    return None


def _why_invalid(product: Product) -> str | None:
    """Tracing lets some things through that eager rejects, or that only einsum would broadcast."""
    depth, columns = shape(product.weight)[-2:][:: -1 if product.transposed else 1]
    if (depth == 1) != (shape(product.a)[-1] == 1):
        return "the summed dimension is broadcast; expand the operand in which it has size 1"
    if product.bias is None:
        return None
    if val(product.bias).dtype not in (val(product.a).dtype, val(product.weight).dtype):
        return "the bias has another dtype than the operands; cast it to theirs"
    if (shape(product.bias) or (1,))[-1] not in (1, columns):
        return "the bias has more columns than the product; add it in a step of its own"
    return None


def _with_one_matrix(product: Product, node: Node, context: Context) -> Product | None:
    """Follows a broadcast batch of weights back to the single matrix, if there is one."""
    if val(product.weight).dim() == 2:
        return product
    weight, transposed = product.weight, product.transposed
    while any(size != 1 for size in shape(weight)[:-2]):
        step = same_matrices(weight)
        if step is None or context.barrier_between(weight, node):
            if context.compiled and _repeats_in_memory(weight):
                break
            return None
        weight, transposed = step[0], transposed != step[1]
    return dataclasses.replace(product, weight=weight, transposed=transposed)


def _repeats_in_memory(weight: Node) -> bool:
    """A backward graph may get the expanded weight as an input."""
    return 0 not in shape(weight) and all(size_key(stride) == 0 for stride in val(weight).stride()[:-2])


def operands(node: Node) -> list[Node]:
    """The two factors of any product, for reports."""
    if product := as_written(node):
        return [product.a, product.weight]
    return [each for each in node.all_input_nodes if is_tensor(each)][:2]
