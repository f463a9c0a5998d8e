"""Runs a loss a few rows at a time, and keeps their logits just long enough to turn them into a gradient.

The logits are rounded to the product's dtype before anything reads them, as eager's are. So the row
reductions and the gradient see the same numbers.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import ACC, call
from fusepass.epilogue.kinds import COLSUM, COLUMN, ROWSUM, STORE, OutputKind, SideKind
from fusepass.epilogue.primitives import CAST_TO
from fusepass.epilogue.program import Epilogue, Output
from fusepass.runtime import chunks, launch
from fusepass.runtime.problem import Optionals, Plan, Problem, Tensors, describe
from fusepass.runtime.target import Target, target_for, target_of

# Takes the sides, the forward's results and the factors. Gives the gradient's epilogue and what that reads.
Gradient = Callable[[Any, Any, Any], tuple[Bound, list[torch.Tensor]]]

ROW_PARTS = 8
TILE_ROWS = 128
# With fewer rows, a device would wait for memory while it adds a chunk's share to the weight's gradient.
# This is a card's, and it holds wherever the graph alone decides. A target may name its own.
SHORTEST_CHUNK = 1024


def why_not_ahead(
    epilogue: Epilogue, dtype: torch.dtype, rows: int, depth: int, shortest_chunk: int | None = None
) -> str | None:
    """Why a mean or summed loss should not take its gradients in the forward."""
    if not epilogue.is_by_rows:
        return "a mask or bias that differs between rows comes before the loss"
    if dtype == torch.float16:
        return "in float16 they would underflow before a loss scale reached them"
    # The weight's gradient is then held until the backward, and has to be smaller than the logits.
    fewest = 2 * max(depth, shortest_chunk or SHORTEST_CHUNK)
    return f"that takes {fewest} rows, and there are {rows}" if rows < fewest else None


def why_not_repeat(
    target: Target, epilogue: Epilogue, dtype: torch.dtype, rows: int, depth: int
) -> str | None:
    """Why training should keep a loss's logits, where the fused backward would compute them again."""
    if target.deepest_repeated == torch.inf:
        return None
    if epilogue.positions(STORE):
        return "the logits are also read elsewhere, so repeating the product in the backward saves no memory"
    if depth <= target.deepest_repeated:
        return None
    cause = why_not_ahead(epilogue, dtype, rows, depth, target.shortest_chunk)
    return (
        f"the backward would repeat the product, which at K={depth} is slower than keeping the logits, "
        "and the forward cannot take the gradients: "
        + (cause or "that takes one mean or summed loss, outside a checkpoint")
    )


def loss_with_gradients(
    bound: Bound,
    gradient: Gradient,
    wanted: tuple[bool, bool],
    other_kinds: Sequence[OutputKind],
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    factors: Optionals,
) -> tuple[list[torch.Tensor], Optionals]:
    """The epilogue's results, and the gradients as `chunks.backward` has them.

    `wanted` is for a and b, and `other_kinds` are those of the gradient's outputs after the product's.
    """

    def differentiate(logits: KeptLogits, sides: Any, factors: Any, results: Any, *onto: Any) -> list[Any]:
        epilogue, read = gradient(sides, results, factors)
        return logits.differentiate(epilogue, wanted, read, onto)

    sizes, odd = heights(a), odd_columns(*b.shape)
    sides = tuple(map(_flat, bound.epilogue.sides, sides))
    factors = [_flat(COLUMN, x) for x in factors]
    last = KeptLogits(a, b, [odd] if odd else [])
    of_last = [_in_rows(sizes, each) for each in last.reduce(bound, sides)]
    inputs = a.split(sizes), _in_rows(sizes, sides, bound.epilogue.sides), _in_rows(sizes, factors)
    # Chunks may cancel each other, as when rows are sorted by class, so their sum is never rounded.
    grad_b = b.new_zeros(b.shape[::-1], dtype=chunks.wide(b.dtype)).t() if wanted[1] else None
    parts, found = [], []
    for rows, own_sides, own_factors, *own_last in zip(*inputs, *of_last, strict=True):
        logits = KeptLogits(rows, b, pieces(rows, odd.start if odd else b.shape[1]))
        parts.append(launch.joined(bound.epilogue, logits.reduce(bound, own_sides) + own_last))
        grad_a, _, *others = differentiate(logits, own_sides, own_factors, parts[-1], None, grad_b)
        if grad_a is not None and not odd:  # else rounding waits for the odd columns, which may cancel it
            grad_a = grad_a.to(a.dtype)
        found.append((grad_a, *others))
    results = [torch.cat(each) for each in zip(*parts, strict=True)]
    grad_a, *others = map(_joined, [STORE, *other_kinds], *found)
    if odd:
        grad_a, _, *more = differentiate(last, sides, factors, results, grad_a, grad_b)
        others = [torch.cat(pair, -1) for pair in zip(others, more, strict=True)]
    return results, [grad_a, grad_b, *others]


def _flat(kind: SideKind, x: Any) -> Any:
    return x.reshape(-1, 1) if x is not None and kind.has_rows else x


def _in_rows(heights: list[int], tensors: Optionals, kinds: Sequence[SideKind] = ()) -> list[Any]:
    """For each chunk, its rows of each tensor. One split costs the host far less than a slice for each."""
    split = [
        [x] * len(heights) if x is None or not kind.has_rows else x.split(heights)
        for x, kind in zip(tensors, kinds or [COLUMN] * len(tensors), strict=True)
    ]
    return [tuple(each[index] for each in split) for index in range(len(heights))]


def _joined(kind: OutputKind, *parts: Any) -> Any:
    if parts[0] is None:
        return None
    if kind is COLSUM:
        return functools.reduce(torch.add, parts)
    # Row sums have a column for each chunk of columns, and a short last chunk of rows may have had fewer.
    return torch.cat([part.sum(-1, keepdim=True) for part in parts] if kind is ROWSUM else parts)


def heights(a: torch.Tensor) -> list[int]:
    """The rows of each chunk."""
    rows = a.shape[0]
    height = max(-(-rows // ROW_PARTS), target_for(a.device).shortest_chunk)
    height += -height % TILE_ROWS
    return [min(height, rows - top) for top in range(0, rows, height)] or [0]


def odd_columns(depth: int, columns: int) -> slice | None:
    """Those past the last aligned one, if all rows take them at once, which spares each chunk ten launches.

    The input's gradient then waits in fp32. A deep product has no room for that, and outlasts the launches.
    """
    has_room = 2 * depth <= columns // ROW_PARTS  # it takes at most half a chunk of logits more
    start = chunks.aligned(columns)
    return slice(start, columns) if has_room and 0 < start < columns else None


def pieces(a: torch.Tensor, columns: int) -> list[slice]:
    if target_for(a.device).has_kernels:
        return chunks.between(0, chunks.aligned(columns), columns)
    return chunks.column_chunks(a, columns, chunks.PARTS)  # ATen holds each step of an epilogue in fp32


class KeptLogits:
    """Those of some rows and columns: call `reduce`, and then `differentiate`."""

    def __init__(self, a: torch.Tensor, b: torch.Tensor, columns: list[slice]) -> None:
        self._operands, self._columns = (a, b), columns
        self._logits = collections.deque[torch.Tensor]()

    def reduce(self, bound: Bound, sides: Sequence[torch.Tensor]) -> list[Tensors]:
        """The row reductions of each piece of the columns."""

        def run(*inputs: torch.Tensor) -> Tensors:
            if launch.observers and target_of(problem := keeping(bound, *inputs)).has_kernels:
                launch.announce(problem)
            logits, *reductions = launch.planned(_keeping_plan, bound, *inputs)(*inputs)
            self._logits.append(logits)
            return tuple(reductions)

        return chunks.forward(run, bound.epilogue, self._columns, *self._operands, *sides)

    def differentiate(
        self,
        bound: Bound,
        wanted: tuple[bool, bool],
        sides: Sequence[torch.Tensor],
        onto: Sequence[torch.Tensor | None],
    ) -> list[torch.Tensor | None]:
        """As `chunks.backward`. The logits' gradient overwrites them."""

        def run(a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Tensors:
            logits = self._logits.popleft()
            return launch.planned(_kept_plan, bound, logits, *sides)(logits, *sides, *[logits] * any(wanted))

        return chunks.backward(run, bound.epilogue, self._columns, wanted, *self._operands, *sides, onto=onto)


def keeping(bound: Bound, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Problem:
    """The product that stores its logits as a first result."""
    logits = bound.epilogue.linear(ACC)
    if bound.dtype.itemsize == 2:
        bound = bound.substituted(logits, call(CAST_TO[bound.dtype], logits))
    outputs = Output(STORE, logits), *bound.epilogue.outputs
    bound = bound.writing(outputs, (bound.dtype, *bound.output_dtypes))
    return dataclasses.replace(describe(bound, (a, b), sides), kept=True)


def _keeping_plan(bound: Bound, *inputs: torch.Tensor) -> Plan:
    return launch.chosen_plan(keeping(bound, *inputs))


def _kept_plan(bound: Bound, logits: torch.Tensor, *sides: torch.Tensor) -> Plan:
    return launch.plan_pointwise(bound.substituted(bound.epilogue.linear(ACC), ACC), logits, *sides)
