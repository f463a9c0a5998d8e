"""Training through row reductions, whose backward computes the product again in chunks:

    gemm_epilogue_backward(a, b, side, maxima, grads, wanted, epilogue)

It is an op of its own so that a compiler keeps its chunks in turn. The first three arguments and the last are
the forward's. `maxima` are its `rowmax` results, `grads` has one entry for each of its results, and `wanted`
one for a, b and each side input. It returns the wanted gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound, bind, bind_types
from fusepass.epilogue.derivative import Source
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.recompute import plan_recompute
from fusepass.epilogue.text import parse
from fusepass.ops.gemm import LIBRARY, Tensors, run_fused
from fusepass.ops.gradients import Optionals, refuse_second_derivative, side_gradient
from fusepass.triton_kernels import chunks, launch
from fusepass.triton_kernels.routes import CUBLAS

LIBRARY.define(
    "gemm_epilogue_backward(Tensor a, Tensor b, Tensor[] side, Tensor[] maxima, Tensor?[] grads, "
    "bool[] wanted, str epilogue) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
BACKWARD = torch.ops.fusepass.gemm_epilogue_backward.default


class RecomputedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Tensors:
        epilogue, results = parse(text), run_fused((a, b), sides, text)
        maxima = [results[index] for index in epilogue.positions("rowmax")]
        # Eager would not keep these, so the program is free to overwrite them. A tile is too large to copy.
        kept = [x if kind == "tile" else x.clone() for kind, x in zip(epilogue.sides, sides, strict=True)]
        ctx.save_for_backward(a if ctx.needs_input_grad[2] else a.clone(), b, *kept, *maxima)
        ctx.text = text
        ctx.set_materialize_grads(False)
        wanted = (any(ctx.needs_input_grad[1:3]), *ctx.needs_input_grad[3:])
        flows = plan_recompute(epilogue, wanted, (True,) * len(results), a.dtype).epilogue.outputs
        ctx.mark_non_differentiable(*maxima, *(y for y in results if y.dtype == torch.bool or not flows))
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        refuse_second_derivative()
        (a, b, *rest), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        sides, maxima = rest[: len(wanted) - 2], rest[len(wanted) - 2 :]
        found = iter(BACKWARD(a, b, sides, maxima, list(grads), list(wanted), ctx.text))
        return None, *(next(found) if flag else None for flag in wanted)


def _backward(
    multiply: Callable[..., Optionals],
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    maxima: Sequence[torch.Tensor],
    grads: Optionals,
    wanted: Sequence[bool],
    text: str,
) -> list[torch.Tensor]:
    forward, given = parse(text), tuple(grad is not None for grad in grads)
    plan = plan_recompute(forward, (wanted[0] or wanted[1], *wanted[2:]), given, a.dtype)
    known = {Source("output", index): x for index, x in zip(forward.positions("rowmax"), maxima, strict=True)}
    known |= {Source("side", index): x for index, x in enumerate(sides)}
    known |= {Source("grad", index): x for index, x in enumerate(grads) if x is not None}
    read = [known[source] for source in plan.sources]

    bound = bind_types(plan.epilogue, a.dtype, tuple(map(type_of, read)))
    has_gradient = plan.results[0] is not None
    operands = wanted[0] and has_gradient, wanted[1] and has_gradient
    with torch.autocast(a.device.type, enabled=False):
        grad_a, grad_b, *others = multiply(bind(forward, a, b, sides), sides, bound, operands, a, b, *read)
    found = [grad_a, grad_b]
    for at, kind, x in zip(plan.results[1:], forward.sides, sides, strict=True):
        found.append(None if at is None else side_gradient(others[at - has_gradient], kind, x.shape))
    return [
        _like(x, index).zero_() if grad is None else grad.view(x.shape).to(x.dtype)
        for index, (grad, x) in enumerate(zip(found, (a, b, *sides), strict=True))
        if wanted[index]
    ]


def _in_chunks(
    forward: Bound, sides: Tensors, bound: Bound, wanted: tuple[bool, bool], *tensors: torch.Tensor
) -> Optionals:
    # On the forward's route, and in its chunks if it had any, the product comes out bit for bit the same.
    route = launch.route_of(forward, tensors[0], tensors[1], sides)
    parts = chunks.PARTS_UNFUSED if route in (None, CUBLAS) else chunks.PARTS
    run = functools.partial(launch.on_route, bound, route)
    return chunks.backward(run, bound.epilogue, parts, wanted, *tensors)


def _at_once(
    forward: Bound, sides: Tensors, bound: Bound, wanted: tuple[bool, bool], *tensors: torch.Tensor
) -> Optionals:
    a, b, *read = tensors
    flat = a.reshape(-1, a.shape[-1])
    results = evaluate_product(bound, flat, b, read)
    grad_a, grad_b = (
        results[0] @ b.t() if wanted[0] else None,
        (results[0].t() @ flat).t() if wanted[1] else None,
    )
    return [grad_a, grad_b, *results[any(wanted) :]]


# Takes the op's arguments. It holds the whole gradient of the logits, and can be traced.
backward_in_aten = functools.partial(_backward, _at_once)


def _like(x: torch.Tensor, index: int) -> torch.Tensor:
    """The weight's gradient is transposed like Linear's weight, so that autograd need not copy it."""
    return x.new_empty(x.shape[::-1]).t() if index == 1 else x.new_empty(x.shape)


def _allocate(
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Tensors,
    maxima: Tensors,
    grads: Optionals,
    wanted: Sequence[bool],
    text: str,
) -> list[torch.Tensor]:
    return [_like(x, index) for index, x in enumerate((a, b, *sides)) if wanted[index]]


LIBRARY.impl(BACKWARD, functools.partial(_backward, _in_chunks), "CompositeExplicitAutograd")
torch.library.register_fake(BACKWARD, _allocate, lib=LIBRARY)
