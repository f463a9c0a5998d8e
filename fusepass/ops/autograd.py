"""Training through a fused op. The forward stores slopes, so the backward never repeats the product."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat import _dtensor, _torch
from fusepass.epilogue.bind import bind, bind_types
from fusepass.epilogue.derivative import Backward, Source, plan_backward, plan_forward
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import evaluate, evaluate_product, half_of
from fusepass.epilogue.kinds import DEPTH_ENDS, GATHER, INDICES, LEFT, OF_WEIGHTS, ROW_ENDS, SOFTMAXES
from fusepass.epilogue.products import product_dtype, product_shape
from fusepass.epilogue.program import MAX_OUTPUTS, MAX_STEPS, Epilogue
from fusepass.epilogue.text import parse, to_text
from fusepass.ops import second_order
from fusepass.ops.calls import FusedCall, read_call
from fusepass.ops.gemm import LIBRARY, OVERLOADS, as_returned, in_aten, on_target, run_fused
from fusepass.ops.gradients import savable
from fusepass.ops.loss.repeated_product import recomputed
from fusepass.ops.operand_gradients import (
    input_gradient,
    kernels_may_read,
    through_int8_weights,
    weight_gradient,
)
from fusepass.runtime import plans
from fusepass.runtime.problem import Optionals, Tensors

_SUBCLASS = torch.DispatchKey.Python


class FusedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, text: str, a: torch.Tensor, b: torch.Tensor, c: Any, *sides: torch.Tensor
    ) -> Tensors:
        _, wants_a, wants_b, wants_c, *wants_side = ctx.needs_input_grad
        ctx.epilogue = parse(text)
        factors = _read_by_products(ctx.epilogue, sides, wants_side)
        for index in ctx.epilogue.sides_of(LEFT):
            wants_side[index] |= wants_side[index + 1]
        ctx.wanted = (wants_a or wants_b, wants_a or wants_c, *wants_side)
        ctx.dtype = product_dtype(ctx.epilogue, a)
        plan = plan_forward(ctx.epilogue, ctx.wanted, ctx.dtype)
        if (extended := _as_text(plan.epilogue)) is not None:
            results = run_fused((a, b) if c is None else (a, b, c), sides, extended)
        else:
            results = evaluate_product(bind(plan.epilogue, a, b, sides, c), a, b, sides, c)

        places = _places(plan.epilogue)
        saved = [sides[at] if kind == "side" else results[places[at][0]] for kind, at in plan.saved]
        saved = [
            x.clone() if source in plan.copied else x for source, x in zip(plan.saved, saved, strict=True)
        ]
        saved += [results[index] for index in ctx.epilogue.positions(*SOFTMAXES)]
        operands = a if wants_b or wants_c else None, *((b, c) if wants_a else (None, None))
        ctx.save_for_backward(*map(savable, (*operands, *factors, *saved)))
        ctx.plan, ctx.shape = plan, product_shape(ctx.epilogue, a, b, sides)
        ctx.a_shape = a.shape
        ctx.batched, ctx.side_shapes = b.dim() > 2, [side.shape for side in sides]
        ctx.side_types = tuple(map(type_of, sides))
        second_order.set_aside(ctx, (a, b, c, *sides), operands)
        ctx.set_materialize_grads(False)
        returned = list(zip(results, ctx.epilogue.results, strict=False))
        ctx.mark_non_differentiable(
            *(y for y, parts in returned if not any(plan.differentiable[i] for i in parts))
        )
        return results[: len(returned)]

    @staticmethod
    @_torch.disable_dynamo  # compiled autograd would trace the planning of the kernel
    def backward(ctx: Any, *result_grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        a, b, c, *saved = ctx.saved_tensors
        factors, saved = saved[: len(ctx.side_shapes)], saved[len(ctx.side_shapes) :]
        if torch.is_grad_enabled():
            places = [result for result, _ in _places(ctx.plan.epilogue)]
            saved = second_order.attached(ctx, (a, b, c), saved, places)
        grads = _through_epilogue(ctx, saved, result_grads)
        # Eager has freed what its activation saved by the time that the products allocate.
        del saved
        _torch.release_saved_tensors(ctx)
        second_order.release(ctx)
        return (
            None,
            *_operand_gradients(ctx, grads[:2], a, (b, c), factors),
            *_side_gradients(ctx, grads[2:], factors),
        )


def _read_by_products(epilogue: Epilogue, sides: Tensors, wanted: Sequence[bool]) -> Optionals:
    """The side inputs that the backward's products take, and None for the others."""
    read = epilogue.sides_of(*INDICES, *OF_WEIGHTS)
    for left in epilogue.sides_of(LEFT):
        read += [left] * wanted[left + 1] + [left + 1] * wanted[left]
    # Eager saves the gathered rows, and their numbers only for the gradient of `a`.
    sides = tuple(x.clone() if kind is GATHER else x for x, kind in zip(sides, epilogue.sides, strict=False))
    return [x if index in read else None for index, x in enumerate(sides)]


def _operand_gradients(ctx: Any, grads: Optionals, a: Any, weights: Optionals, sides: Any) -> Optionals:
    grads = [None if grad is None else grad.to(ctx.dtype) for grad in grads]
    if ctx.epilogue.int8:
        return through_int8_weights(ctx.epilogue, grads, weights, sides), None, None
    ends, index = (ctx.epilogue.find(kind, sides) for kind in (ROW_ENDS, GATHER))
    grad_a = input_gradient(grads, weights, ends)
    if index is not None:
        a = None if a is None else a[index]
        grad_a = None if grad_a is None else grad_a.new_zeros(ctx.a_shape).index_put((index,), grad_a, True)
    return grad_a, *(
        weight_gradient(grad, a, ctx.batched, ends) if wanted and grad is not None else None
        for grad, wanted in zip(grads, ctx.needs_input_grad[2:4], strict=True)
    )


def _side_gradients(ctx: Any, terms: Optionals, factors: Optionals) -> Optionals:
    grads: list[torch.Tensor | None] = [None] * len(terms)
    for at, (grad, kind, shape) in enumerate(zip(terms, ctx.epilogue.sides, ctx.side_shapes, strict=True)):
        if grad is not None and kind is LEFT:
            grad, (left, right) = grad.to(ctx.side_types[at].dtype), factors[at : at + 2]
            grads[at] = input_gradient([grad.reshape(*shape[:-1], grad.shape[-1])], [right])
            grads[at + 1] = None if left is None else weight_gradient(grad, left)
        elif grad is not None:
            grads[at] = kind.gradient(grad, shape)
    return grads


@functools.lru_cache(maxsize=256)
def _as_text(epilogue: Epilogue) -> str | None:
    """None if what the backward needs has made the epilogue larger than any overload takes."""
    fits = len(epilogue.outputs) <= MAX_OUTPUTS and len(epilogue.steps) <= MAX_STEPS
    return to_text(epilogue) if fits else None


@functools.lru_cache(maxsize=256)
def _places(epilogue: Epilogue) -> list[tuple[int, int | None]]:
    """For each output: the result that holds it, and which half of that it is, if it is one."""
    return [
        (at, half if len(parts) == 2 else None)
        for at, parts in enumerate(epilogue.results)
        for half in range(len(parts))
    ]


def _through_epilogue(ctx: Any, saved: Sequence[torch.Tensor], result_grads: Optionals) -> Optionals:
    """The gradients of both products, then of each side input."""
    count = len(ctx.plan.saved)
    logit_grads = _through_softmaxes(ctx.epilogue, result_grads, saved[count:])
    tensors, given = _backward_inputs(ctx, saved[:count], logit_grads)
    plan = plan_backward(ctx.epilogue, ctx.wanted, given, ctx.dtype, ctx.side_types)
    return _pointwise_backward(plan, tensors)


def _through_softmaxes(epilogue: Epilogue, grads: Optionals, results: Sequence[torch.Tensor]) -> Optionals:
    """Gives each softmax's logits their gradient. From there on it is as if they had been stored."""
    through = list(grads)
    for index, y in zip(epilogue.positions(*SOFTMAXES), results, strict=True):
        if (grad := grads[index]) is not None:
            through[index] = _torch.SOFTMAX_BACKWARD[epilogue.outputs[index].kind.name](grad, y, -1, y.dtype)
    return through


def _backward_inputs(
    ctx: Any, saved: Sequence[torch.Tensor], grads: Optionals
) -> tuple[dict[Source, torch.Tensor], tuple[bool, ...]]:
    """The tensors that the pointwise backward may read, and for each output whether it has a gradient."""
    places = _places(ctx.plan.epilogue)

    def part(result: torch.Tensor, output: int) -> torch.Tensor:
        half = places[output][1]
        return result if half is None else half_of(result, half, ctx.epilogue.interleaved)

    tensors = {
        source: x if source.kind == "side" else part(x, source.position)
        for source, x in zip(ctx.plan.saved, saved, strict=True)
    }
    outputs = range(len(ctx.epilogue.outputs))
    for output in outputs:
        if (grad := grads[places[output][0]]) is not None:
            # The gradient of a column sum is the same for every row.
            tensors[Source("grad", output)] = part(grad, output).expand(ctx.shape)
    return tensors, tuple(Source("grad", output) in tensors for output in outputs)


def _pointwise_backward(plan: Backward, tensors: dict[Source, torch.Tensor]) -> Optionals:
    outputs: Tensors = ()
    if plan.sources:
        first, *sides = (tensors[source] for source in plan.sources)
        if kernels_may_read(first, *sides):
            outputs = plans.pointwise(first, sides, plan.epilogue)
        else:
            # If a compiler is tracing, it can fuse these ATen ops into the product before them.
            outputs = evaluate(
                bind_types(plan.epilogue, first.dtype, tuple(map(type_of, sides))), first, sides
            )
    return [outputs[at] if isinstance(at, int) else at and tensors[at] for at in plan.results]


def _as_eager_reads(call: FusedCall) -> list[torch.Tensor]:
    """The call's tensors. Where eager's product saves a copy, the program may overwrite the original."""
    a, weights, sides, _ = call
    if GATHER in call.epilogue.sides and any(x.requires_grad for x in weights):
        a = a.clone()
    # Autograd would not even notice a write to the int8 inside a tensor subclass.
    if call.epilogue.int8 and a.requires_grad:
        weights = [x.clone() for x in weights]
        sides = [
            x.clone() if kind in OF_WEIGHTS else x
            for x, kind in zip(sides, call.epilogue.sides, strict=False)
        ]
    lefts, kept = call.epilogue.sides_of(LEFT), 2 if weights[0].dim() > 2 else 1
    return [
        *(_flattenable(x, kept) for x in (a, *weights)),
        *(_flattenable(x, 1) if at in lefts else x for at, x in enumerate(sides)),
    ]


def _flattenable(x: torch.Tensor, kept: int) -> torch.Tensor:
    """Eager flattens all but the last dimensions, and a kernel would have to make the same copy."""
    return x if x.dim() <= kept + 1 or x.is_contiguous() else x.flatten(0, -kept - 1).view(x.shape)


@_torch.untraced
def _autograd(op: _torch.OpOverload, keys: _torch.KeySet, *args: Any) -> torch.Tensor | Tensors:
    tensors = (*args[:-2], *args[-2])
    if _torch.is_transformed(tensors):
        return in_aten(op, *args)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _trained(op, keys, *args)
    if not _torch.only_kernel_follows(keys):
        return _torch.redispatch(op, keys, *args)
    with _torch.below_autograd():  # saves a second trip through C++
        return on_target(op, *args)


def _trained(op: _torch.OpOverload, keys: _torch.KeySet, *args: Any) -> torch.Tensor | Tensors:
    call = read_call(args)
    if DEPTH_ENDS in call.epilogue.sides:  # it is a gradient itself, so only a second derivative gets here
        return in_aten(op, *args)
    if any(call.sides[at].requires_grad for at in call.epilogue.sides_of(*OF_WEIGHTS)):
        return in_aten(op, *args)  # a scale's gradient is a sum over that of the whole weight
    if keys.has(_SUBCLASS) and _dtensor.is_among(call.tensors):
        from fusepass.ops.dtensor.sharding import on_shards  # imports DTensor

        return on_shards(op, *args)
    (a, b, *rest), text = _as_eager_reads(call), call.text
    if call.epilogue.reduces_rows:
        return as_returned(op, text, recomputed(text, a, b, tuple(rest[len(call.weights) - 1 :])))
    return as_returned(op, text, FusedProduct.apply(text, a, b, *[None] * (2 - len(call.weights)), *rest))


for _op in OVERLOADS:
    LIBRARY.impl(_op, functools.partial(_autograd, _op), "Autograd", with_keyset=True)
