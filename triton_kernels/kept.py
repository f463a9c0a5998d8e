"""Runs a loss a few rows at a time, and keeps their logits just long enough to turn them into a gradient.

The logits are rounded to the product's dtype before anything reads them, as eager's are. So the row
reductions and the gradient see the same numbers.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Sequence

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import ACC, call
from fusepass.epilogue.primitives import CAST_TO
from fusepass.epilogue.program import Output
from fusepass.triton_kernels import choice, chunks, launch
from fusepass.triton_kernels.problem import Plan, Problem, Tensors, describe

# Each chunk rounds the weight's gradient once more. An fp32 copy to add to would be as large as the logits.
ROW_PARTS = 8
TILE_ROWS = 128


def heights(a: torch.Tensor) -> list[int]:
    """The rows of each chunk."""
    rows = a.shape[0]
    height = max(-(-rows // ROW_PARTS), choice.SHORTEST_CHUNK if a.is_cuda else 1)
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
    if a.is_cuda:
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
            if launch.observers and launch.card_for(problem := keeping(bound, *inputs)):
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
    outputs = Output("store", logits), *bound.epilogue.outputs
    bound = bound.writing(outputs, (bound.dtype, *bound.output_dtypes))
    return dataclasses.replace(describe(bound, (a, b), sides), kept=True)


def _keeping_plan(bound: Bound, *inputs: torch.Tensor) -> Plan:
    problem = keeping(bound, *inputs)
    if card := launch.card_for(problem):
        return launch.plan_for(problem, choice.route(problem, card), card)
    return functools.partial(launch.in_aten, problem.bound)


def _kept_plan(bound: Bound, logits: torch.Tensor, *sides: torch.Tensor) -> Plan:
    return launch.plan_pointwise(bound.substituted(bound.epilogue.linear(ACC), ACC), logits, *sides)
