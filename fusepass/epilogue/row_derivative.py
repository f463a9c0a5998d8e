"""Differentiates an epilogue with row reductions. Its backward is an epilogue on the same product again.

Storing slopes for each logit, as other epilogues do, would take a tile as large as the logits. Where one
reduction reads another, the forward also sums the slope between the two. So the backward has a single stage,
and can take the columns a few at a time.
"""

import dataclasses
import functools
import operator
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from fusepass.epilogue.derivative import Source, folded, gradients
from fusepass.epilogue.expr import ACC, Expr, call, const, inputs, leaf, side, substitute
from fusepass.epilogue.kinds import (
    COLSUM,
    LEFT,
    MATRIX,
    ROW_REDUCTIONS,
    ROWMAX,
    ROWSUM,
    ROWSUMEXP,
    STORE,
    SideKind,
)
from fusepass.epilogue.primitives import CAST_TO, exp, where
from fusepass.epilogue.program import Epilogue, Output, result


class WithSlopes(NamedTuple):
    epilogue: Epilogue  # the original outputs, then those that only the backward reads
    slopes: Mapping[tuple[int, int], Expr]  # of one output by an earlier one, in terms of results

    @property
    def saved(self) -> list[int]:
        """The outputs that the backward needs."""
        return self.epilogue.positions(*ROW_REDUCTIONS if self.epilogue.has_stages else [ROWMAX])


@functools.lru_cache(maxsize=256)
def with_slopes(forward: Epilogue, given: tuple[bool, ...] | None = None) -> WithSlopes:
    """`given` says which outputs will have a gradient, if that is known."""
    outputs, slopes, seed = list(forward.outputs), {}, leaf("seed")
    reached = {index for index in range(len(outputs)) if given is None or given[index]}
    for index, (kind, value) in reversed(list(enumerate(forward.outputs))):
        if index not in reached or kind is ROWMAX:
            continue
        read = [at for at in forward.results_read([value]) if forward.outputs[at].kind is not ROWMAX]
        own = exp(value - result(index - 1)) if kind is ROWSUMEXP else const(1)
        for at, terms in zip(read, gradients([(value, seed)], map(result, read)), strict=True):
            if terms is not None:
                terms = folded(substitute(terms, {seed: own}))
                summed = Output(ROWSUM, const(1) if terms.op == "const" else terms)
                outputs += [summed] * (summed not in outputs)
                slope = result(outputs.index(summed))
                slopes[index, at] = slope * terms if terms.op == "const" else slope
                reached.add(at)
    return WithSlopes(dataclasses.replace(forward, outputs=tuple(outputs)), slopes)


class Recompute(NamedTuple):
    forward: WithSlopes
    epilogue: Epilogue
    sources: tuple[Source, ...]  # its side inputs
    # For the product and each side input of the forward: the output that is its gradient, if it has one.
    results: tuple[int | None, ...]


@functools.lru_cache(maxsize=256)
def plan_recompute(
    epilogue: Epilogue,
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
    extended = with_slopes(epilogue, given if logarithmic else None)
    forward = extended.epilogue
    seeds = _seeds(extended, given, logarithmic, differentiable)
    grads = gradients(reversed(list(seeds)), [ACC, *forward.side_kinds])
    if dtype in CAST_TO:  # if only 16-bit results have a gradient, a side input's could overflow otherwise
        casts = [CAST_TO[dtype], *["to_f32"] * len(forward.sides)]
        grads = [grad and call(cast, grad) for cast, grad in zip(casts, grads, strict=True)]
    flags = list(wanted)
    for at in forward.sides_of(LEFT):  # both factors' gradients follow from their product's
        flags[1 + at] |= wanted[2 + at]
        grads[1 + at] = (grad := grads[1 + at]) and call("type_as", grad, side(at))
    kinds = [STORE if x.fills_tile else ROWSUM if x.has_rows else COLSUM for x in (MATRIX, *forward.sides)]
    outputs: list[Output] = []
    results: list[int | None] = []
    for kind, grad, flag in zip(kinds, grads, flags, strict=True):
        results.append(len(outputs) if flag and grad else None)
        outputs += [Output(kind, grad)] if flag and grad else []
    own = {name: Source("side", index) for index, name in enumerate(forward.side_kinds)}
    own |= {result(index): Source("output", index) for index in range(len(forward.outputs))}
    rights = {side(at): [side(at + 1)] for at in forward.sides_of(LEFT)}
    values = (each for each in inputs(output.value for output in outputs) if each is not ACC)
    read = [each for value in values for each in (value, *rights.get(value, ()))]
    sources = tuple(own.get(each, each.value) for each in read)
    names = {each: side(index) for index, each in enumerate(read)}
    backward = Epilogue(
        tuple(_kind(forward, source) for source in sources),
        tuple(Output(kind, substitute(value, names)) for kind, value in outputs),
    )
    return Recompute(extended, backward, sources, tuple(results))


def _seeds(
    extended: WithSlopes, given: tuple[bool, ...], logarithmic: bool, differentiable: bool
) -> Iterator[tuple[Expr, Expr]]:
    """The last output first."""
    outputs, totals = extended.epilogue.outputs, dict[int, Expr]()
    for index in reversed(range(len(given))):
        (kind, value), grad = outputs[index], leaf(Source("grad", index))
        if kind is ROWSUMEXP and logarithmic:
            # As in eager, a NaN in a row spreads even if its label is ignored, but not if a slice drops it.
            grad = grad / result(index)
            grad = where(leaf(Source("grad", index - 1)), grad, 0) if given[index - 1] else grad
        slopes = extended.slopes.items()
        terms = [totals[reader] * slope for (reader, at), slope in slopes if at == index and reader in totals]
        terms += [grad] * (given[index] and kind is not ROWMAX)
        if not terms:
            continue
        grad = totals[index] = functools.reduce(operator.add, terms)
        if kind is ROWSUMEXP:
            shifted = value - result(index - 1)
            # Unlike `minimum` this drops a NaN. A row that has one and counts has it in its gradient already,
            # and a row that nothing read must get zeros. A limit of 0 would flatten the slope at the maximum.
            grad = grad * exp(where(call("lt", shifted, int(differentiable)), shifted, 0))
        yield value, grad


def _kind(forward: Epilogue, source: Source) -> SideKind:
    if source.kind == "side":
        return forward.sides[source.position]
    return forward.outputs[source.position].kind.gradient_kind
