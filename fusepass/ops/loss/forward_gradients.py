"""Training a loss in three products, as unfused code does: its gradients are taken ahead, in the forward.

    gemm_epilogue.loss(a, b, side, factors, counted, epilogue)
    gemm_epilogue.with_grads(a, b, side, factors, wanted, epilogue)

That takes a loss whose derivative by each row reduction is known beforehand, as a mean cross-entropy's is.
`factors` holds those derivatives, a column or None for each result; for a `rowsumexp`, by its logarithm.
A `rowmax` has none, and in its place may stand a mask of the rows that the loss reads. `counted` is the mask
of those whose label is not ignored.

Both ops return the epilogue's results, which have no gradient. `with_grads` goes on with the loss's gradients
for the `wanted` ones of a, b and the side inputs. `loss` calls it, and ends with a zero that has those
gradients: add that to the loss.
"""

from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat._torch import in_memory, untraced
from fusepass.epilogue.bind import Bound, bind
from fusepass.epilogue.derivative import gradients
from fusepass.epilogue.evaluate import check_labels, evaluate_product
from fusepass.epilogue.expr import ACC, Expr, leaf, side, walk
from fusepass.epilogue.kinds import COLUMN, LABELS, ROW, ROWMAX, ROWSHIFTED, ROWSUMEXP, TILE, SideKind
from fusepass.epilogue.primitives import CASTS, expand
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.text import EpilogueError, parse
from fusepass.ops.calls import FusedCall
from fusepass.ops.gemm import LIBRARY, allocate
from fusepass.ops.loss.differential import Differential, empty_gradients
from fusepass.runtime.loss import row_chunks
from fusepass.runtime.problem import Optionals, Tensors

_ARGUMENTS = "Tensor a, Tensor b, Tensor[] side, Tensor?[] factors"
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout)
LIBRARY.define(f"gemm_epilogue.loss({_ARGUMENTS}, Tensor counted, str epilogue) -> Tensor[]", tags=_TAGS)
LIBRARY.define(f"gemm_epilogue.with_grads({_ARGUMENTS}, bool[] wanted, str epilogue) -> Tensor[]", tags=_TAGS)
LOSS, WITH_GRADS = torch.ops.fusepass.gemm_epilogue.loss, torch.ops.fusepass.gemm_epilogue.with_grads


class LossAhead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, text: str, factors: Optionals, counted: torch.Tensor, *inputs: torch.Tensor
    ) -> Tensors:
        a, b, *sides = inputs
        found = WITH_GRADS(a, b, sides, factors, list(ctx.needs_input_grad[3:]), text)
        results, grads = found[: len(factors)], found[len(factors) :]
        ctx.epilogue = parse(text)
        ctx.save_for_backward(counted, *_where_inf_stays(ctx.epilogue, factors, counted, *inputs), *grads)
        # The mask of the rows that the loss reads does not count: `counted` has none of the others.
        own = [side(index) for index, x in enumerate(sides) if any(x is factor for factor in factors)]
        ctx.cuts = _cuts_gradients(ctx.epilogue, own)
        ctx.mark_non_differentiable(*results)
        return *results, results[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("a loss that took its gradients in the forward has no second derivative")
        (counted, classes, features, *saved), upstream = ctx.saved_tensors, grads[-1]
        # In eager, inf or NaN from upstream reaches only the rows that count, and mostly ends as NaN.
        finite, taken, cuts = upstream.isfinite(), iter(saved), ctx.cuts
        for_rows, for_all = (
            torch.where(finite, upstream, torch.where(x, torch.nan, 0)) for x in (counted, counted.any())
        )

        def scaled(kind: SideKind | None, index: int) -> torch.Tensor:
            grad = next(taken)
            if kind is None:  # the weight's, which Inductor overwrites only if it goes in memory's order
                return _scaled(grad.t(), upstream.where(classes[:, None] & features, for_all), cuts).t()
            if kind is ROW and _is_added(ctx.epilogue, side(index)):
                return _scaled(grad, upstream.where(classes, for_all), cuts)
            if not kind.has_rows:
                return _scaled(grad, for_all, cuts)
            return _scaled(
                grad, for_rows.reshape(grad.shape if kind is COLUMN else (*grad.shape[:-1], 1)), cuts
            )

        kinds = enumerate(zip((TILE, None, *ctx.epilogue.sides), ctx.needs_input_grad[3:], strict=True), -2)
        return None, None, None, *(scaled(kind, index) if flag else None for index, (kind, flag) in kinds)


def _where_inf_stays(
    epilogue: Epilogue, factors: Any, counted: torch.Tensor, *inputs: torch.Tensor
) -> Tensors:
    """Masks of the classes and of the input's features. Elsewhere eager turns an infinite gradient into NaN.

    It takes inf from inf at each label, or with smoothing at each class, and then sums over the rows.
    """
    (a, b, *sides), counted = inputs, counted.flatten()
    (depth, columns), signs = b.shape, factors[epilogue.positions(ROWSUMEXP)[0]].reshape(-1, 1).sign()
    labels = sides[epilogue.sides.index(LABELS)].flatten().clamp(0, columns).where(counted, columns)
    classes = counted.new_full((columns + 1,), not epilogue.positions(ROWSHIFTED)).index_fill(
        0, labels, False
    )
    rows = counted.sum().clamp(min=1)
    features = (signs * a.reshape(counted.shape[0], depth).sign()).sum(0).abs() == rows
    return classes[:columns] & (signs.sum().abs() == rows), features


def _is_added(epilogue: Epilogue, value: Expr) -> bool:
    """Whether it is a bias, whose gradient's terms have the signs of the logits' own."""
    readers = [step for step in epilogue.steps if value in step.args]
    return all(
        _is_added(epilogue, step) if step.op in CASTS else step.op in ("bias", "add", "sub")
        for step in readers
    )


def _scaled(grad: torch.Tensor, scale: torch.Tensor, keeps_zeros: bool) -> torch.Tensor:
    # Upcast, or the scale would be rounded to 16 bits, and the same way for every element.
    product = (grad.to(scale.dtype) * scale).to(grad.dtype)
    return torch.where(grad == 0, grad, product) if keeps_zeros else product


def _cuts_gradients(epilogue: Epilogue, ignored: list[Expr]) -> bool:
    """Whether a step before the loss gives some logits a zero gradient whatever comes, as a mask does."""
    seeds = [(epilogue.values[index], leaf("seed")) for index in epilogue.positions(ROWMAX)]
    steps = walk(expand(filter(None, gradients(seeds, [ACC]))))
    return any(step.op == "where" and step.args[0] not in ignored for step in steps)


@untraced
def _loss(a: torch.Tensor, b: torch.Tensor, sides: Tensors, *rest: Any) -> list[torch.Tensor]:
    factors, counted, text = rest
    return list(LossAhead.apply(text, factors, counted, a, b, *sides))


@untraced
def _in_chunks(
    a: torch.Tensor, b: torch.Tensor, sides: Tensors, factors: Optionals, wanted: Sequence[bool], text: str
) -> list[torch.Tensor]:
    bound = _bind(a, b, sides, factors, text)
    check_labels(bound.epilogue, sides, b.shape[1], at_once=a.is_cpu)
    differential = Differential(text, a.dtype, factors, wanted, logarithmic=True)
    flat = a.reshape(a.shape[:-1].numel(), a.shape[-1])
    kinds, factors = [kind for kind, _ in differential.others], [*map(in_memory, factors)]
    with torch.autocast(a.device.type, enabled=False):
        results, grads = row_chunks.loss_with_gradients(
            bound, differential.reading, differential.operands, kinds, flat, b, sides, factors
        )
    return [*(x.view(*a.shape[:-1], 1) for x in results), *differential.gradients(grads, (a, b, *sides))]


def with_grads_in_aten(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    """Takes the op's arguments."""
    sides, factors, wanted, text = rest
    bound = _bind(a, b, sides, factors, text)
    check_labels(bound.epilogue, sides, b.shape[1], at_once=False)
    results = evaluate_product(bound, a, b, sides)
    differential = Differential(text, a.dtype, factors, wanted, logarithmic=True)
    return [*results, *differential.at_once(a, b, sides, results, factors)]


def _bind(a: torch.Tensor, b: torch.Tensor, sides: Tensors, factors: Optionals, text: str) -> Bound:
    epilogue = parse(text)
    if not epilogue.is_by_rows or len(factors) != len(epilogue.outputs):
        raise EpilogueError(
            "gradients in the forward take row reductions alone, a factor or None for each of them, "
            "and no side input of kind tile or groups"
        )
    return bind(epilogue, a, b, sides)


def _allocate(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    sides, factors, wanted, text = rest
    _bind(a, b, sides, factors, text)
    return [*allocate(FusedCall(a, [b], sides, text)), *empty_gradients((a, b, *sides), wanted)]


LIBRARY.impl(LOSS, _loss, "CompositeImplicitAutograd")
LIBRARY.impl(WITH_GRADS, _in_chunks, "CompositeExplicitAutograd")
torch.library.register_fake(WITH_GRADS, _allocate, lib=LIBRARY)
