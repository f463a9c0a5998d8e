"""Scales gradients that were taken in the forward by the one that comes in the backward.

That may be inf or NaN, as from dividing by a count of zero. In eager it then reaches only the rows that
count, and mostly ends as NaN.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusepass.epilogue.derivative import gradients
from fusepass.epilogue.expr import ACC, Expr, leaf, side, walk
from fusepass.epilogue.kinds import COLUMN, MATRIX, ROW, ROWMAX, ROWSUMEXP
from fusepass.epilogue.primitives import CASTS, expand
from fusepass.epilogue.program import Epilogue
from fusepass.runtime.problem import Optionals, Tensors


def scaled(
    epilogue: Epilogue,
    wanted: Sequence[bool],
    upstream: Tensor,
    counted: Tensor,
    classes: Tensor,
    features: Tensor,
    *grads: Tensor,
) -> Optionals:
    """For a, b and each side input. `classes` and `features` are from `where_inf_stays`."""
    finite, taken, cuts = upstream.isfinite(), iter(grads), _cuts_gradients(epilogue)
    for_rows, for_all = (
        torch.where(finite, upstream, torch.where(x, torch.nan, 0)) for x in (counted, counted.any())
    )

    def one(kind: Any, index: int) -> Tensor:
        grad = next(taken)
        if kind is None:  # the weight's, which Inductor overwrites only if it goes in memory's order
            return _times(grad.t(), upstream.where(classes[:, None] & features, for_all), cuts).t()
        if kind is ROW and _is_added(epilogue, side(index)):
            return _times(grad, upstream.where(classes, for_all), cuts)
        if not kind.has_rows:
            return _times(grad, for_all, cuts)
        return _times(grad, for_rows.reshape(grad.shape if kind is COLUMN else (*grad.shape[:-1], 1)), cuts)

    kinds = enumerate(zip((MATRIX, None, *epilogue.sides), wanted, strict=True), -2)
    return [one(kind, index) if flag else None for index, (kind, flag) in kinds]


def where_inf_stays(epilogue: Epilogue, factors: Any, counted: Tensor, inputs: Tensors) -> Tensors:
    """Masks of the classes and of the input's features. Elsewhere eager turns an infinite gradient into NaN.

    A plain cross-entropy takes inf from inf only at each label, and then sums over the rows.
    """
    (a, b, *sides), counted = inputs, counted.flatten()
    (depth, columns), trained = (
        b.shape,
        [at for at, x in enumerate(factors) if x is not None and x.is_floating_point()],
    )
    outputs = [epilogue.outputs[at] for at in trained]
    if len(outputs) != 2 or outputs[0].kind is not ROWSUMEXP or not epilogue.is_pick(outputs[1]):
        return counted.new_zeros(columns), counted.new_zeros(depth)
    signs, labels = (
        factors[trained[0]].reshape(-1, 1).sign(),
        sides[list(epilogue.side_kinds).index(outputs[1].value.args[0])],
    )
    labels = labels.flatten().clamp(0, columns).where(counted, columns)
    classes, rows = counted.new_ones(columns + 1).index_fill(0, labels, False), counted.sum().clamp(min=1)
    features = (signs * a.reshape(counted.shape[0], depth).sign()).sum(0).abs() == rows
    return classes[:columns] & (signs.sum().abs() == rows), features


def _is_added(epilogue: Epilogue, value: Expr) -> bool:
    """Whether it is a bias, whose gradient's terms have the signs of the logits' own."""
    readers = [step for step in epilogue.steps if value in step.args]
    return all(
        _is_added(epilogue, step) if step.op in CASTS else step.op in ("bias", "add", "sub")
        for step in readers
    )


def _times(grad: Tensor, scale: Tensor, keeps_zeros: bool) -> Tensor:
    # Upcast, or the scale would be rounded to 16 bits, and the same way for every element.
    product = (grad.to(scale.dtype) * scale).to(grad.dtype)
    return torch.where(grad == 0, grad, product) if keeps_zeros else product


@functools.lru_cache(maxsize=256)
def _cuts_gradients(epilogue: Epilogue) -> bool:
    """Whether a step before the loss gives some logits a zero gradient whatever comes, as a mask does."""
    seeds = [
        (x, leaf("seed")) for kind, x in epilogue.outputs if kind is ROWMAX and not epilogue.results_read([x])
    ]
    # A mask of the rows that the loss reads does not count, because `counted` has none of the others.
    masks = [step.args[0] for step in epilogue.steps if epilogue.is_padding(step)]
    ignored = [mask for mask in masks if epilogue.side_kinds[mask] is COLUMN]
    steps = walk(expand(filter(None, gradients(seeds, [ACC]))))
    return any(step.op == "where" and step.args[0] not in ignored for step in steps)
