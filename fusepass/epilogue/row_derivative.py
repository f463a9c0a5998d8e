"""Differentiates an epilogue with row reductions. Its backward is an epilogue on the same product again.

Storing slopes, as other epilogues do, would take a tile as large as the logits, which is what fusing avoids.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from fusepass.epilogue.derivative import Source, gradients
from fusepass.epilogue.expr import ACC, Expr, call, inputs, leaf, side, substitute
from fusepass.epilogue.kinds import COLSUM, ROWMAX, ROWSHIFTED, ROWSUM, ROWSUMEXP, STORE, TILE, SideKind
from fusepass.epilogue.primitives import CAST_TO, exp, where
from fusepass.epilogue.program import Epilogue, Output


class Recompute(NamedTuple):
    epilogue: Epilogue
    sources: tuple[Source, ...]  # its side inputs
    # For the product and each side input of the forward: the output that is its gradient, if it has one.
    results: tuple[int | None, ...]


@functools.lru_cache(maxsize=256)
def plan_recompute(
    forward: Epilogue,
    wanted: tuple[bool, ...],
    given: tuple[bool, ...],
    dtype: torch.dtype,
    logarithmic: bool = False,
    differentiable: bool = False,
) -> Recompute:
    """`wanted` is for the product and then each side input; `given` says which outputs have a gradient.

    With `logarithmic`, the gradient that comes with a `rowsumexp` is that of its logarithm, and in the
    place of the `rowmax`'s may come a mask of the rows that are read. With `differentiable`, the result's own
    derivative is right too.
    """
    grads = gradients(_seeds(forward, given, logarithmic, differentiable), [ACC, *forward.side_kinds])
    if dtype in CAST_TO:  # if only 16-bit results have a gradient, a side input's could overflow otherwise
        casts = [CAST_TO[dtype], *["to_f32"] * len(forward.sides)]
        grads = [grad and call(cast, grad) for cast, grad in zip(casts, grads, strict=True)]
    kinds = [STORE if x.fills_tile else ROWSUM if x.has_rows else COLSUM for x in (TILE, *forward.sides)]
    outputs: list[Output] = []
    results: list[int | None] = []
    for kind, grad, flag in zip(kinds, grads, wanted, strict=True):
        results.append(len(outputs) if flag and grad else None)
        outputs += [Output(kind, grad)] if flag and grad else []
    own = {name: Source("side", index) for index, name in enumerate(forward.side_kinds)}
    read = [each for each in inputs(output.value for output in outputs) if each is not ACC]
    sources = tuple(own.get(each, each.value) for each in read)
    names = {each: side(index) for index, each in enumerate(read)}
    epilogue = Epilogue(
        tuple(_kind(forward, source) for source in sources),
        tuple(Output(kind, substitute(value, names)) for kind, value in outputs),
    )
    return Recompute(epilogue, sources, tuple(results))


def _seeds(
    forward: Epilogue, given: tuple[bool, ...], logarithmic: bool, differentiable: bool
) -> Iterator[tuple[Expr, Expr]]:
    for index, (kind, value) in enumerate(forward.outputs):
        if not given[index] or kind is ROWMAX:
            continue
        grad = leaf(Source("grad", index))
        if kind is ROWSUMEXP and logarithmic:
            # As in eager, a NaN in a row spreads even if its label is ignored, but not if a slice drops it.
            grad = grad / leaf(Source("output", index))
            grad = where(leaf(Source("grad", index - 1)), grad, 0) if given[index - 1] else grad
        if kind is ROWSUMEXP:
            shifted = value - leaf(Source("output", index - 1))
            # Unlike `minimum` this drops a NaN. A row that has one and counts has it in its gradient already,
            # and a row that nothing read must get zeros. A limit of 0 would flatten the slope at the maximum.
            grad = grad * exp(where(call("lt", shifted, int(differentiable)), shifted, 0))
        if kind is ROWSHIFTED:
            value = value * (forward.outputs[index - 2].value - leaf(Source("output", index - 2)))
        yield value, grad


def _kind(forward: Epilogue, source: Source) -> SideKind:
    if source.kind == "side":
        return forward.sides[source.position]
    return forward.outputs[source.position].kind.gradient_kind
