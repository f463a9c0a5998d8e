"""PyTorch's fused attention for CPUs, forward or backward. Ours has the same logsumexp, so one may stay."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import cast

import torch
from torch.fx import Node

from fusepass.engine.nodes import arguments, is_dense, op_name, shape, val
from fusepass.engine.pattern import Context, Emit, Match, Pattern, Refusal, Turn
from fusepass.epilogue.expr import const
from fusepass.ops.attention import as_pytorch
from fusepass.patterns.aten.pointwise import constant_of
from fusepass.patterns.attention import common
from fusepass.runtime.attention import Call
from fusepass.runtime.problem import known

aten = torch.ops.aten

_FORWARD = "aten._scaled_dot_product_flash_attention_for_cpu"
_BACKWARD = f"{_FORWARD}_backward"
_ORDERS = [(*order, 3) for order in itertools.permutations(range(3))]


def match_native(node: Node, context: Context) -> Match | Refusal | None:
    if op_name(node) == _FORWARD:
        q, k, v, dropout, is_causal, mask, scale = arguments(node)
        saved = []
    else:
        grad, q, k, v, output, total, dropout, is_causal, mask, scale = arguments(node)
        saved = [output, total, grad]
    if not (isinstance(shape(q)[-1], int) or scale) or not isinstance(scale, float | None) or dropout:
        return Refusal("its scale is not a constant; pass a number", is_miss=False)
    if saved and shape(k)[1] != shape(q)[1] and not isinstance(shape(k)[1], int):
        return Refusal("the number of its heads is dynamic", is_miss=False)
    is_grouped = shape(k)[1] != shape(q)[1]
    k, v, passed = (k, v, []) if is_grouped else common.without_repeats(k, v)
    sides = _mask(mask, passed) if mask else []
    form = as_pytorch(shape(q)[-1], val(sides[0]).dtype if sides else None, is_causal, scale)
    orders = (x for x in _ORDERS if _lies_so(val(node)[0], x))
    if not saved and (form := form._replace(order=next(orders, ()))).order == ():
        return Refusal("the last dimension of its queries is not contiguous", is_miss=False)
    call, items = Call(form, q, k, sides, v, None, saved), list(node.users)
    if (decision := common.decide(call, context, has_rival=True)).reason:
        return Refusal(decision.reason, is_miss=False)

    def build(emit: Emit) -> Sequence[Node]:
        results = common.emit_call(call, emit)
        if saved and is_grouped:
            results[1:] = (_summed(each, k, emit) for each in results[1:])
        return [results[cast(int, each.args[1])] for each in items]

    nodes = [node, *items, *passed]
    return Match(common.label_of(call), nodes, [node], call.tensors, items, build, lambda: decision)


def _mask(mask: Node, passed: list[Node]) -> list[Node]:
    """PyTorch makes a bool mask into zeros and -inf. The kernel reads the bool one, which is smaller."""
    if op_name(mask) == "aten.where" and all(map(is_dense, mask.args)):
        condition, *values = mask.args
        if list(map(constant_of, values)) == [const(0), const(-math.inf)]:  # type: ignore[arg-type]
            passed.append(mask)
            return [condition]  # type: ignore[list-item]
    return [mask]


def _lies_so(x: torch.Tensor, order: Sequence[int]) -> bool:
    step = 1
    for dim in reversed(order):
        if not (known(x.shape[dim] == 1) or known(x.stride(dim) == step)):
            return False
        step *= x.shape[dim]
    return True


def _summed(x: Node, k: Node, emit: Emit) -> Node:
    """Over each group of heads. The result has its heads inside, as PyTorch's has."""
    inside = emit(aten.permute.default, x, [0, 2, 1, 3], val=val(x).transpose(1, 2))
    sizes = [
        emit(aten.sym_size.int, inside, at, val=size) if not isinstance(size, int) else size
        for at, size in enumerate(val(inside).shape)
    ]
    sizes[2:3] = shape(k)[1], -1
    groups = emit(aten.view.default, inside, sizes, val=val(inside).unflatten(2, (shape(k)[1], -1)))
    total = emit(aten.sum.dim_IntList, groups, [3], val=val(groups).sum(3))
    return emit(aten.permute.default, total, [0, 2, 1, 3], val=val(total).transpose(1, 2))


def _roots(context: Context) -> list[Node]:
    found = (node for node in context.graph.nodes if op_name(node) in (_FORWARD, _BACKWARD))
    return [node for node in found if all(user.target is operator.getitem for user in node.users)]


NATIVE = Pattern("attention", match_native, turn=Turn.BARE_PRODUCTS, roots=_roots)
