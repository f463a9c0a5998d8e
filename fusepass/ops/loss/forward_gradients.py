"""Training a loss with no more products than unfused code has: its gradients are taken in the forward.

    gemm_epilogue.with_grads(a, b, side, factors, wanted, epilogue, *, for_memory, only_counted)
    gemm_epilogue.loss(a, b, side, factors, counted, epilogue, *, for_memory, only_counted, per_row)

That takes a loss whose derivative by each row reduction is known beforehand, as a mean cross-entropy's is.
`factors` holds those derivatives, a column or None for each result; for a `rowsumexp`, by its logarithm.
A `rowmax` has none, and in its place may stand a mask of the rows that the loss reads.

Both ops return the epilogue's results, which have no gradient. `with_grads` goes on with the loss's gradients
for the `wanted` ones of a, b and the side inputs. With `only_counted`, rows whose factors are all zero may
get any finite results. With `for_memory` it repeats the product where that takes less memory.

`loss` calls it, and ends with a zero that has those gradients: add that to the loss. `counted` is the mask of
the rows that an infinite gradient would reach. With `per_row` the loss and the zero are columns, which works
if all that wants a gradient has rows of its own.

A traced step may be saved with `with_grads` in it, so that schema is part of the stored format.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat._torch import in_memory, untraced
from fusepass.epilogue.bind import Bound, bind
from fusepass.epilogue.evaluate import check_indices, evaluate_product
from fusepass.epilogue.kinds import COLSUM
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.ops.calls import FusedCall
from fusepass.ops.gemm import LIBRARY, TAGS, allocate
from fusepass.ops.loss import scaling
from fusepass.runtime.loss import ways
from fusepass.runtime.loss.gradients import Differential, empty_gradients
from fusepass.runtime.problem import Optionals, Tensors

_FIRST = "Tensor a, Tensor b, Tensor[] side, Tensor?[] factors"
_LAST = "str epilogue, *, bool for_memory=False, bool only_counted=False"
LIBRARY.define(
    f"gemm_epilogue.loss({_FIRST}, Tensor counted, {_LAST}, bool per_row=False) -> Tensor[]", tags=TAGS
)
LIBRARY.define(f"gemm_epilogue.with_grads({_FIRST}, bool[] wanted, {_LAST}) -> Tensor[]", tags=TAGS)
LOSS, WITH_GRADS = torch.ops.fusepass.gemm_epilogue.loss, torch.ops.fusepass.gemm_epilogue.with_grads


class LossWithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        text: str,
        options: dict[str, bool],
        factors: Optionals,
        counted: torch.Tensor,
        *inputs: torch.Tensor,
    ) -> Tensors:
        (a, b, *sides), per_row, ctx.epilogue = inputs, options.pop("per_row", False), parse(text)
        found = WITH_GRADS(a, b, sides, factors, list(ctx.needs_input_grad[4:]), text, **options)
        results, grads = found[: len(factors)], found[len(factors) :]
        ctx.save_for_backward(
            counted, *scaling.where_inf_stays(ctx.epilogue, factors, counted, inputs), *grads
        )
        ctx.mark_non_differentiable(*results)
        ctx.set_materialize_grads(False)
        return *results, a.new_zeros(counted.shape if per_row else (), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a loss that took its gradients in the forward has no second derivative")
        if grads[-1] is None:
            return (None,) * len(ctx.needs_input_grad)
        return (
            None,
            None,
            None,
            None,
            *scaling.scaled(ctx.epilogue, ctx.needs_input_grad[4:], grads[-1], *ctx.saved_tensors),
        )


@untraced
def _loss(
    a: torch.Tensor, b: torch.Tensor, sides: Tensors, *rest: Any, **options: bool
) -> list[torch.Tensor]:
    factors, counted, text = rest
    return list(LossWithGradients.apply(text, options, factors, counted, a, b, *sides))


@untraced
def _on_target(
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Tensors,
    factors: Optionals,
    wanted: Sequence[bool],
    text: str,
    *,
    for_memory: bool = False,
    only_counted: bool = False,
) -> list[torch.Tensor]:
    _bind(a, b, sides, factors, text)
    differential = Differential(parse(text), a.dtype, factors, wanted, logarithmic=True)
    return ways.with_gradients(
        differential, (a, b, *sides), [*map(in_memory, factors)], for_memory, only_counted
    )


def with_grads_in_aten(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    """Takes the op's arguments."""
    sides, factors, wanted, text, *_ = rest
    bound = _bind(a, b, sides, factors, text)
    check_indices(bound.epilogue, sides, b.shape[1])
    results = evaluate_product(bound, a, b, sides)
    differential = Differential(parse(text), a.dtype, factors, wanted, logarithmic=True)
    return [*results, *differential.at_once(a, b, sides, results, factors)]


def _bind(a: torch.Tensor, b: torch.Tensor, sides: Tensors, factors: Optionals, text: str) -> Bound:
    epilogue = parse(text)
    fits = len(factors) == len(epilogue.outputs) and epilogue.reduces_rows and not epilogue.positions(COLSUM)
    if not fits or any(
        x is not None and kind.has_columns for x, (kind, _) in zip(factors, epilogue.outputs, strict=True)
    ):
        raise EpilogueError(
            "gradients in the forward take a factor or None for each row reduction, None for each store, "
            "and no other output"
        )
    return bind(epilogue, a, b, sides)


def _allocate(a: torch.Tensor, b: torch.Tensor, *rest: Any, **_: bool) -> list[torch.Tensor]:
    sides, factors, wanted, text = rest
    _bind(a, b, sides, factors, text)
    return [*allocate(FusedCall(a, [b], sides, text)), *empty_gradients(parse(text), (a, b, *sides), wanted)]


LIBRARY.impl(LOSS, _loss, "CompositeImplicitAutograd")
LIBRARY.impl(WITH_GRADS, _on_target, "CompositeExplicitAutograd")
torch.library.register_fake(WITH_GRADS, _allocate, lib=LIBRARY)
