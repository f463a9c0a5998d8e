"""Proves that a loss is finite in rows that are never computed.

A row whose gradient is zero still reaches eager's gradients if one of its values or slopes is not finite,
because zero times that is NaN. The largest elements of the operands bound every logit, and interval
arithmetic carries that bound through the epilogue's steps.
"""

import functools
import math

import torch

from fusepass.checking.intervals import Interval, enclose, point
from fusepass.epilogue.bind import bind
from fusepass.epilogue.derivative import gradients
from fusepass.epilogue.expr import ACC, Expr, const, downstream, inputs_of, leaf, walk
from fusepass.epilogue.kinds import LABELS, LEFT, ROW, ROWMAX, ROWSUMEXP
from fusepass.epilogue.program import Epilogue, result
from fusepass.runtime.problem import Tensors

_SEED = leaf("seed")
_WITH_POLES = ("div", "log", "log1p", "sqrt")  # each has its pole in its last argument


def has_finite_steps(epilogue: Epilogue, inputs: Tensors) -> bool:
    """Whether every step that reads no row reduction is finite, with its slopes, in any row.

    The later steps then have finite slopes wherever their results are finite.
    """
    a, b, *sides = inputs
    found = _to_bound(bind(epilogue, a, b, sides).epilogue)
    if found is None or not all(map(torch.numel, inputs)):
        return False
    known = {ACC: _of_product(a, b), _SEED: point(a.new_ones((), dtype=torch.float32))}
    for at, (name, kind) in enumerate(epilogue.side_kinds.items()):
        if kind is LEFT:
            known[name] = _of_product(sides[at], sides[at + 1])
        elif kind.is_value:
            known[name] = _extremes(a.new_tensor([0, 1]).bool() if kind is LABELS else sides[at])
    values, class_masks = found
    # A row's sum has a term for each column.
    largest = [x.magnitude() * b.shape[1] for x in enclose(values, known, a.dtype) if _is_number(x)]
    return all(map(math.isfinite, largest)) and all(known[mask].high for mask in class_masks)


@functools.lru_cache(maxsize=256)
def _to_bound(epilogue: Epilogue) -> tuple[list[Expr], list[Expr]] | None:
    """The values to bound, and the masks of classes that must not be empty. None if no bound would do."""
    values, masks = [], []
    for kind, value in epilogue.outputs:
        is_sliced = value.op == "where" and value.args[2] is const(-math.inf) and kind in (ROWMAX, ROWSUMEXP)
        if is_sliced and epilogue.side_kinds.get(value.args[0]) is ROW:
            mask, value, _ = value.args
            masks.append(mask)
        values.append(value)
    late = downstream(values, map(result, range(len(values))))
    tiles = downstream(values, epilogue.accumulators)
    if any(step.op in _WITH_POLES and step.args[-1] in late & tiles for step in late):
        return None
    early = [step for step in walk(values) if step not in late and inputs_of(step)]
    ends = {*values, *(arg for step in late for arg in step.args)}.intersection(early)
    slopes = gradients(((value, _SEED) for value in ends), [ACC, *epilogue.side_kinds])
    return [*early, *filter(None, slopes)], masks


def _of_product(left: torch.Tensor, right: torch.Tensor) -> Interval:
    """It is rounded to the operands' dtype, in which it may overflow."""
    largest = (
        _extremes(left).magnitude() * _extremes(right).or_rounded(left.dtype).magnitude() * right.shape[0]
    )
    return Interval(-largest, largest).or_rounded(left.dtype)


def _extremes(x: torch.Tensor) -> Interval:
    in_memory_order = x.t() if x.dim() == 2 and x.t().is_contiguous() else x
    ends = Interval(*in_memory_order.aminmax())
    return ends.map(torch.Tensor.float) if _is_number(ends) else ends


def _is_number(x: Interval) -> bool:
    return x.low.is_floating_point()
