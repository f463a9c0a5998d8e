"""Holds the results of one fused call, value by value, to the bounds that rounding leaves them."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from fusepass.checking import sums
from fusepass.checking.accuracy import NOTHING_TO_COMPARE, why_incomparable
from fusepass.checking.intervals import Interval, Slack, enclose, point
from fusepass.epilogue.bind import Bound
from fusepass.epilogue.evaluate import join
from fusepass.epilogue.expr import ACCS, Expr, side
from fusepass.epilogue.kinds import COLSUM, DEPTH_ENDS, LEFT, ROW_ENDS, SEED, STORE
from fusepass.epilogue.philox import uniform
from fusepass.epilogue.products import as_rows, edges, loaded, product_shape
from fusepass.epilogue.program import Epilogue

_BLOCK = 2**18  # values at a time, so that checking a large call takes little more memory than its results
_FLUSHED = Slack(absolute=1e-35)  # kernels may take what is near fp32's smallest number for zero


class Expected:
    """What a right kernel may return for these arguments. It runs no kernel, and can judge many."""

    def __init__(
        self,
        bound: Bound,
        a: torch.Tensor,
        b: torch.Tensor,
        sides: Sequence[torch.Tensor],
        c: torch.Tensor | None = None,
        *,
        tanh_error: float = 0,
    ) -> None:
        self._types = bound.result_types(product_shape(bound.epilogue, a, b, sides))
        with torch.no_grad(), torch.autocast(a.device.type, enabled=False):
            a, weights, sides = loaded(bound.epilogue, a, [x for x in (b, c) if x is not None], sides)
            self._bounds = _bounds(bound.after_prologue(), a, weights, sides, tanh_error)

    def problem(self, results: Sequence[torch.Tensor]) -> str | None:
        """What is wrong with the call's results, or None."""
        if len(results) != len(self._bounds):
            return f"{len(results)} results, not {len(self._bounds)}"
        for index, (result, bounds, kind) in enumerate(zip(results, self._bounds, self._types, strict=True)):
            if problem := why_incomparable(result, *kind) or _outside(result.detach(), bounds):
                return f"result {index}: {problem}"
        is_bounded = any((low.isfinite() & high.isfinite()).any() for low, high in self._bounds)
        return None if is_bounded else NOTHING_TO_COMPARE


def _outside(result: torch.Tensor, bounds: Interval) -> str | None:
    (low, high), result = bounds, result.reshape(bounds.low.shape)
    # Whether an infinity turns into NaN depends on how a function is written.
    may_be_nan = result.isnan() & (low.isinf() | high.isinf())
    wrong = ~((low <= result) & (result <= high) | low.isnan() | high.isnan() | may_be_nan)
    if not (count := int(wrong.sum())):
        return None
    at = row, column = divmod(int(wrong.flatten().byte().argmax()), wrong.shape[1])
    got, least, most = (f"{float(x[at]):.7g}" for x in (result, low, high))
    wanted = least if least == most else f"from {least} to {most}"
    return f"{count} of {wrong.numel()} values are wrong; row {row}, column {column} is {got}, not {wanted}"


def _bounds(
    bound: Bound,
    a: torch.Tensor,
    weights: Sequence[torch.Tensor],
    sides: Sequence[torch.Tensor],
    tanh_error: float,
) -> list[Interval]:
    """For each result, as a matrix in its own dtype. Rounding keeps order, so these bounds are exact."""
    blocks = [list(_outputs(bound, inputs, tanh_error)) for inputs in _inputs(bound, a, weights, sides)]
    outputs = []
    for index, (output, dtype) in enumerate(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)):
        whole = Interval(*map(torch.cat, zip(*(block[index] for block in blocks), strict=True)))
        outputs.append(_stored(sums.total(whole, 0), dtype) if output.kind is COLSUM else whole)
    lows, highs = (join(bound.epilogue, ends) for ends in zip(*outputs, strict=True))
    return list(map(Interval, lows, highs))


def _outputs(bound: Bound, inputs: dict[Expr, Interval], tanh_error: float) -> Iterator[Interval]:
    """For one block of rows. A column sum is that of the block, and not yet rounded."""
    shape = inputs[ACCS[0]].low.shape
    values = enclose(bound.epilogue.values, inputs, bound.dtype, tanh_error)
    for (kind, _), value, dtype in zip(bound.epilogue.outputs, values, bound.output_dtypes, strict=True):
        tile = value.map(lambda x: x.expand(shape))
        if kind is COLSUM:
            yield sums.total(tile, 0)
        elif kind is STORE:
            yield _stored(tile, dtype)
        else:
            # Logits may go through memory, in 16 bits, between the product and the work along their rows.
            tile = tile.or_rounded(bound.dtype).or_rounded(dtype)
            yield _stored(sums.along_rows(kind, tile), dtype)


def _stored(value: Interval, dtype: torch.dtype) -> Interval:
    return value if dtype == torch.bool else value.widened(_FLUSHED).map(lambda x: x.to(dtype))


def _inputs(
    bound: Bound, a: torch.Tensor, weights: Sequence[torch.Tensor], sides: Sequence[torch.Tensor]
) -> Iterator[dict[Expr, Interval]]:
    """The products and the side inputs, for each block of rows."""
    wide = torch.float64 if torch.float64 in (bound.dtype, *bound.side_dtypes) else torch.float32
    epilogue, rows, columns = bound.epilogue, math.prod(a.shape[:-1]), weights[0].shape[-1]
    rights = {side(at): sums.Weight(sides[at + 1].to(sides[at].dtype)) for at in epilogue.sides_of(LEFT)}

    def as_value(product: Interval, dtype: torch.dtype) -> Interval:
        return product.map(lambda x: x.to(wide).flatten(0, -2)).or_rounded(dtype)  # as PyTorch's product is

    for block, products in _grouped_products(epilogue, a, weights, sides):
        inputs = {acc: as_value(each, bound.dtype) for acc, each in zip(ACCS, products, strict=False)}
        for (name, kind), x in zip(epilogue.side_kinds.items(), sides, strict=True):
            part = kind.in_rows(x, slice(block.start, block.stop), rows)
            if kind is LEFT:
                inputs[name] = as_value(rights[name].product(part), x.dtype)
            elif kind is SEED:
                inputs[name] = point(uniform(x, len(block), columns, block.start).to(wide))
            elif kind.is_value:
                part = kind.as_matrix(part, len(block), columns)
                inputs[name] = point(part if part.dtype == torch.bool else part.to(wide))
        yield inputs


def _grouped_products(
    epilogue: Epilogue, a: torch.Tensor, weights: Sequence[torch.Tensor], sides: Sequence[torch.Tensor]
) -> Iterator[tuple[range, list[Interval]]]:
    by_rows, ends = ROW_ENDS in epilogue.sides, epilogue.sides_of(ROW_ENDS, DEPTH_ENDS)
    if not ends or not weights[0].numel():
        yield from _products(a, [b.new_zeros(b.shape[1:]) for b in weights] if by_rows else weights)
        return
    at = edges(sides[ends[0]], a.shape[0 if by_rows else -1]).tolist()
    for group, (start, end) in enumerate(itertools.pairwise([*at, *[len(a)] * by_rows])):
        if not by_rows:
            part, own, top = (
                a[group, :, start:end],
                [b[group, start:end] for b in weights],
                group * a.shape[1],
            )
        elif group < len(at) - 1:
            part, own, top = a[start:end], [b[group] for b in weights], start
        else:  # the rows after the last group have nothing to sum
            part, own, top = a[start:, :0], [b[0, :0] for b in weights], start
        for block, products in _products(part, own):
            yield range(top + block.start, top + block.stop), products


def _products(a: torch.Tensor, weights: Sequence[torch.Tensor]) -> Iterator[tuple[range, list[Interval]]]:
    """Blocks of rows, or of whole matrices if there is a batch of them. An empty product has one block."""
    columns = weights[0].shape[-1]
    is_batch = weights[0].dim() > 2
    height = a.shape[-2] if is_batch else 1
    a = a.flatten(0, -3) if is_batch else as_rows(a)
    shared = [] if is_batch else [sums.Weight(b) for b in weights]
    # A wide product still takes enough rows at a time to be worth reading its weight.
    count = max(_BLOCK // max(height * columns, 1), 1 if is_batch else 32)
    for start in range(0, max(len(a), 1), count):
        part = slice(start, start + count)
        own = shared or [sums.Weight(b.flatten(0, -3)[part]) for b in weights]
        rows = range(start * height, min(start + count, len(a)) * height)
        yield rows, [weight.product(a[part]) for weight in own]
