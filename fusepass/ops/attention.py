"""Attention as an op of compiled graphs. No stored program holds it, and Inductor's code calls its kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass.ops.gemm import LIBRARY, TAGS
from fusepass.runtime import attention
from fusepass.runtime.attention import Call, Form
from fusepass.runtime.problem import Tensors

_INPUTS = "str form, Tensor q, Tensor k, Tensor[] sides, Tensor v, Tensor? seed"
LIBRARY.define(f"attention({_INPUTS}) -> (Tensor, Tensor)", tags=TAGS)
LIBRARY.define(f"attention_backward({_INPUTS}, Tensor[] saved) -> (Tensor, Tensor, Tensor)", tags=TAGS)
FORWARD, BACKWARD = torch.ops.fusepass.attention.default, torch.ops.fusepass.attention_backward.default


def read_call(form: str, *tensors: Any) -> Call:
    return Call(Form.parse(form), *tensors)


def as_pytorch(depth: int, mask: torch.dtype | None, is_causal: bool, scale: float | None) -> Form:
    """That of `scaled_dot_product_attention`, whose mask is the only side input."""
    scale = 1 / math.sqrt(depth) if scale is None else float(scale)
    masked = "where(s0, t0, -inf)" if mask == torch.bool else "add(t0, s0)"
    steps = f"t0 = mul(acc, {scale!r}); " + ("store t0" if mask is None else f"t1 = {masked}; store t1")
    return Form(f"v1; {'s0: tile; ' * (mask is not None)}{steps}", bool(is_causal), scale=scale)


def _allocate(*args: Any) -> Tensors:
    call = read_call(*args)
    return tuple(each.empty(call.q.device) for each in call.results())


def _in_aten(*args: Any) -> Tensors:
    results = zip(_allocate(*args), attention.in_aten(read_call(*args)), strict=True)
    return tuple(result.copy_(value) for result, value in results)


def _save(ctx: Any, inputs: Sequence[Any], output: Tensors) -> None:
    ctx.form, q, k, sides, v, seed = inputs
    ctx.save_for_backward(q, k, v, seed, *output, *sides)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    """Only the output may be used, and no side input may need a gradient."""
    q, k, v, seed, output, total, *sides = ctx.saved_tensors
    grad_q, *others = BACKWARD(ctx.form, q, k, sides, v, seed, [output, total, grad])
    grad_k, grad_v = (
        x if q.shape[1] == k.shape[1] else x.unflatten(1, (k.shape[1], -1)).sum(2) for x in others
    )
    return None, grad_q, grad_k, [None] * len(sides), grad_v, None


for _op in FORWARD, BACKWARD:
    LIBRARY.impl(_op, _in_aten, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _allocate, lib=LIBRARY)
torch.library.register_autograd(FORWARD, _backward, setup_context=_save, lib=LIBRARY)
