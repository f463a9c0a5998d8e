"""Joins the row reductions of two sets of columns. As an epilogue, that takes one launch and not a dozen."""

import functools
import math

from fusepass.epilogue.expr import ACC, Expr, call, side
from fusepass.epilogue.kinds import MATRIX, ROWMAX, ROWSUM, ROWSUMEXP, STORE, OutputKind
from fusepass.epilogue.primitives import exp, where
from fusepass.epilogue.program import Epilogue, Output


@functools.cache
def of_two(kinds: tuple[OutputKind, ...]) -> Epilogue:
    """Its accumulator and side inputs are the one set's reductions, of these kinds, and then the other's."""
    count = len(kinds)
    values = [ACC, *map(side, range(2 * count - 1))]
    joined: list[Expr] = []
    top = 0  # the position of the last rowmax
    for index, kind in enumerate(kinds):
        left, right = values[index::count]
        if kind is ROWMAX:
            top = index
        elif kind is not ROWSUM:
            left, right = (_share(kind, own, index, top, joined[top]) for own in (values, values[count:]))
        joined.append(call("maximum", left, right) if kind is ROWMAX else left + right)
    return Epilogue((MATRIX,) * (2 * count - 1), tuple(Output(STORE, value) for value in joined))


def _share(kind: OutputKind, own: list[Expr], index: int, top: int, maximum: Expr) -> Expr:
    """One set's sum, shifted by the joint maximum in place of its own."""
    gap = own[top] - maximum
    total = where(call("eq", own[top], -math.inf), 0, own[index])  # nothing but -inf has NaN for its sums
    return total * exp(gap) if kind is ROWSUMEXP else total + own[index + 1] * gap
