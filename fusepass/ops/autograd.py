"""Training through the fused op. The forward stores slopes, so the backward never repeats the product."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from fusepass import _torch
from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.derivative import Backward, Source, plan_backward, plan_forward
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import evaluate
from fusepass.epilogue.program import SideKind
from fusepass.epilogue.text import parse, to_text
from fusepass.ops.gemm import KERNELS, LIBRARY, OVERLOADS, Tensors, as_returned, gemm_epilogue, in_aten
from fusepass.triton_kernels import launch

_cached_text = functools.lru_cache(maxsize=256)(to_text)


class GemmEpilogue(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Tensors:
        _, wants_a, wants_b, *wants_side = ctx.needs_input_grad
        ctx.epilogue, ctx.wanted = parse(text), (wants_a or wants_b, *wants_side)
        plan = plan_forward(ctx.epilogue, ctx.wanted)
        outputs = gemm_epilogue(a, b, sides, _cached_text(plan.epilogue))

        tensors = {"output": outputs, "side": sides}
        saved = [tensors[source.kind][source.position] for source in plan.saved]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, *saved)
        ctx.sources, ctx.dtype, ctx.shape = plan.saved, a.dtype, (*a.shape[:-1], b.shape[1])
        ctx.side_shapes = [side.shape for side in sides]
        ctx.set_materialize_grads(False)
        outputs = outputs[: len(plan.differentiable)]
        ctx.mark_non_differentiable(
            *(y for y, flag in zip(outputs, plan.differentiable, strict=True) if not flag)
        )
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a fused product has no second derivative, so create_graph=True cannot pass through it; "
                "use torch.func, or the program from fusepass.unfuse"
            )
        a, b, *saved = ctx.saved_tensors
        tensors = dict(zip(ctx.sources, saved, strict=True))
        # The gradient of a column sum is the same for every row.
        tensors |= {Source("grad", i): g.expand(ctx.shape) for i, g in enumerate(grads) if g is not None}
        plan = plan_backward(ctx.epilogue, ctx.wanted, tuple(g is not None for g in grads), ctx.dtype)
        grad, *side_grads = _pointwise_backward(plan, tensors)
        return (
            None,
            *_product_backward(grad, a, b, ctx.dtype),
            *map(_reduce, side_grads, ctx.epilogue.sides, ctx.side_shapes),
        )


def _pointwise_backward(plan: Backward, tensors: dict[Source, torch.Tensor]) -> list[torch.Tensor | None]:
    outputs: Tensors = ()
    if plan.sources:
        first, *sides = (tensors[source] for source in plan.sources)
        if _torch.are_plain([first, *sides]):
            outputs = launch.pointwise(first, sides, plan.epilogue)
        else:
            # A compiler is tracing. Given ATen ops, it can fuse them into the product before them.
            outputs = evaluate(
                bind_types(plan.epilogue, first.dtype, tuple(map(type_of, sides))), first, sides
            )
    return [outputs[at] if isinstance(at, int) else at and tensors[at] for at in plan.results]


def _product_backward(
    grad: torch.Tensor | None, a: torch.Tensor | None, b: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """Each operand was saved only if the other one wants a gradient."""
    if grad is None:
        return None, None
    grad = grad.to(dtype)
    grad_a = None if b is None else grad @ b.t()
    # Transposed like Linear's weight, so that autograd can keep the result without copying it.
    grad_b = None if a is None else (_flat(grad).t() @ _flat(a)).t()
    return grad_a, grad_b


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _reduce(grad: torch.Tensor | None, kind: SideKind, shape: torch.Size) -> torch.Tensor | None:
    if grad is None:
        return None
    return (grad.sum(-1) if kind in ("column", "scalar") else grad).reshape(shape)


def _autograd(
    count: int,
    keys: _torch.KeySet,
    a: torch.Tensor,
    b: torch.Tensor,
    side: Sequence[torch.Tensor],
    epilogue: str,
) -> torch.Tensor | Tensors:
    tensors = (a, b, *side)
    if _torch.is_transformed(tensors):
        return as_returned(count, in_aten(a, b, side, epilogue))
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return as_returned(count, GemmEpilogue.apply(epilogue, *tensors))
    return _torch.redispatch(OVERLOADS[count], keys, KERNELS[count], a, b, side, epilogue)


for _count, _op in OVERLOADS.items():
    LIBRARY.impl(_op, functools.partial(_autograd, _count), "Autograd", with_keyset=True)
