"""Runs a loss a few rows at a time. Their logits stay in one buffer while each stage of it reads them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import ACC, Expr, call
from fusepass.epilogue.kinds import LEFT, ROW_REDUCTIONS, STORE
from fusepass.epilogue.primitives import CAST_TO
from fusepass.epilogue.program import Output
from fusepass.epilogue.stages import Stage, in_stages, stages
from fusepass.runtime import chunks, launch, plans
from fusepass.runtime.dispatch.decisions import algo_of
from fusepass.runtime.loss.gradients import Differential, Totals
from fusepass.runtime.problem import Optionals, Plan, Problem, Tensors, describe
from fusepass.runtime.target import target_for

ROW_PARTS = 8  # the buffer takes this share of the logits' own bytes
TILE_ROWS = 128


def row_chunks(rows: int, parts: int, shortest: int = 1) -> list[slice]:
    height = max(-(-rows // parts), shortest)
    height += -height % TILE_ROWS
    return chunks.between(*range(0, rows, height), rows) or [slice(0, 0)]


def parts_for(bound: Bound, parts: int, *dtypes: torch.dtype) -> int:
    """How many chunks hold as small a share of unfused code's products as one of `parts` is.

    Each holds a tile of each of the dtypes, and one for each side product.
    """
    side_gemm = [bound.side_dtypes[at] for at in bound.epilogue.sides_of(LEFT)]
    held = sum(dtype.itemsize for dtype in (*dtypes, *map(chunks.wide, side_gemm)))
    return parts * held // (bound.dtype.itemsize * (1 + len(side_gemm)))


def forward(bound: Bound, a: torch.Tensor, b: torch.Tensor, sides: Tensors) -> Tensors:
    """The logits are not rounded to 16 bits, because a backward that repeats the product will not."""
    logits = HeldLogits(bound, a, b, sides, chunks.wide(a.dtype))
    for rows in forward_chunks(bound, a):
        logits.reduce(rows)
    return logits.results()


def forward_chunks(bound: Bound, a: torch.Tensor) -> list[slice]:
    return row_chunks(len(a), parts_for(bound, ROW_PARTS, chunks.wide(a.dtype)))


def with_gradients(
    bound: Bound, differential: Differential, blocks: list[slice], inputs: Tensors, factors: Optionals
) -> tuple[Tensors, Optionals]:
    """The results, and the terms of the gradients.

    The logits are rounded as eager's are, before anything reads them, and then turn into their gradient.
    """
    (a, b, *sides), totals = inputs, Totals(differential, inputs)
    logits = HeldLogits(bound, a, b, sides, a.dtype)
    for rows in blocks:
        own_sides, results = logits.reduce(rows)
        own_factors = [None if x is None else x[rows] for x in factors]
        gradient = chunks.reading_tiles(differential.bound(differential.read(sides, results, own_factors)))
        logits.differentiate(gradient, differential.read(own_sides, results, own_factors), rows, totals)
    return logits.results(), totals.terms


class HeldLogits:
    """Those of the rows that were last given to `reduce`. `a` is a matrix."""

    def __init__(
        self,
        bound: Bound,
        a: torch.Tensor,
        b: torch.Tensor,
        sides: Sequence[torch.Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._epilogue, self._a, self._b, self._sides, self.dtype = bound.epilogue, a, b, sides, dtype
        self._bound, self._side_gemm = chunks.reading_tiles(bound), dict[int, chunks.Buffer]()
        # A bias may cancel the product, so it is added before any rounding.
        self._value = bound.epilogue.linear(ACC) if dtype == a.dtype else ACC
        self._columns = _segments(a, b.shape[1])
        self._buffers = [chunks.Buffer(a, dtype) for _ in self._columns]
        self._held: list[torch.Tensor] = []
        self._reduced: list[Sequence[Any]] = []
        types = bound.result_types((len(a), b.shape[1]))
        self._stored = {
            at: a.new_empty(types[at][0], dtype=types[at][1]) for at in bound.epilogue.positions(STORE)
        }

    def reduce(self, rows: slice) -> tuple[list[torch.Tensor], Sequence[Any]]:
        """The side inputs for these rows, and their results, with None for those that are stored."""
        sides = chunks.multiplied_out(
            self._epilogue, self._sides_in(rows), self._side_gemm, launch.multiply_into
        )
        self._held.clear()

        def run(stage: Stage, read: list[Any]) -> list[Any]:
            bound = _only(stage.bound(self._bound), *ROW_REDUCTIONS)
            own = [chunks.in_columns(stage.epilogue, (*sides, *read), each) for each in self._columns]
            if stage.reads:
                parts = [self._on_held(bound, held, each) for held, each in zip(self._held, own, strict=True)]
            else:
                parts = [self._multiply(bound, rows, at, each) for at, each in enumerate(own)]
                self._store(stage, rows, own)
            found = iter(plans.joined(bound.epilogue, parts))
            return [None if kind is STORE else next(found) for kind, _ in stage.epilogue.outputs]

        self._reduced.append(in_stages(self._bound.epilogue, run))
        return sides, self._reduced[-1]

    def differentiate(
        self, gradient: Bound, read: Sequence[torch.Tensor], rows: slice, totals: Totals
    ) -> None:
        """The logits' gradient overwrites them."""
        if not gradient.epilogue.outputs:
            return
        value = ACC if self._value is ACC else gradient.epilogue.linear(ACC)
        for held, columns in zip(self._held, self._columns, strict=True):
            sides = chunks.in_columns(gradient.epilogue, read, columns)
            plan = plans.planned(_held_plan, (gradient, value), held, *sides)
            totals.add(rows, columns, plan(held, *sides, *[held] * totals.has_product))

    def results(self) -> Tensors:
        outputs = enumerate(zip(*self._reduced, strict=True))
        return tuple(self._stored[at] if at in self._stored else torch.cat(parts) for at, parts in outputs)

    def products(self, rows: slice) -> list[Problem]:
        """Those that `reduce` runs for these rows."""
        first = stages(self._bound.epilogue)[0]
        sides = chunks.with_empty_tiles(self._epilogue, self._sides_in(rows), self._side_gemm)
        work = _only(first.bound(self._bound), *ROW_REDUCTIONS), self._value, self.dtype
        return [
            holding(*work, self._a[rows], self._b[:, each], *chunks.in_columns(first.epilogue, sides, each))
            for each in self._columns
        ]

    def _sides_in(self, rows: slice) -> list[torch.Tensor]:
        return chunks.in_rows(self._epilogue, self._sides, rows, len(self._a))

    def _multiply(self, bound: Bound, rows: slice, segment: int, sides: Sequence[torch.Tensor]) -> Tensors:
        inputs, work = (
            (self._a[rows], self._b[:, self._columns[segment]], *sides),
            (bound, self._value, self.dtype),
        )
        if launch.observers:
            launch.announce(holding(*work, *inputs))
        buffer = self._buffers[segment].matrix(len(inputs[0]), inputs[1].shape[1])
        held, *reductions = plans.planned(_holding_plan, work, *inputs)(*inputs, buffer)
        self._held.append(held)
        return tuple(reductions)

    def _on_held(self, bound: Bound, held: torch.Tensor, sides: Sequence[torch.Tensor]) -> Tensors:
        return plans.planned(_held_plan, (bound, self._value), held, *sides)(held, *sides)

    def _store(self, stage: Stage, rows: slice, sides: list[list[torch.Tensor]]) -> None:
        bound = _only(stage.bound(self._bound), STORE)
        for held, columns, own in zip(self._held, self._columns, sides, strict=True):
            are_held = all(value is self._value for value in bound.epilogue.values)
            parts = [held] * len(self._stored) if are_held else self._on_held(bound, held, own)
            for whole, part in zip(self._stored.values(), parts, strict=True):
                whole[rows, columns] = part


def _segments(a: torch.Tensor, columns: int) -> list[slice]:
    target = target_for(a.device)
    if not target.has_kernels:  # ATen holds each step of an epilogue in fp32
        return chunks.column_chunks(a, columns, chunks.PARTS)
    return chunks.between(0, columns if target.kind == "cpu" else chunks.aligned(columns), columns)


@functools.lru_cache(maxsize=256)
def _only(bound: Bound, *kinds: Any) -> Bound:
    places = bound.epilogue.positions(*kinds)
    return bound.writing(
        [bound.epilogue.outputs[at] for at in places], [bound.output_dtypes[at] for at in places]
    )


def holding(
    bound: Bound, logits: Expr, dtype: torch.dtype, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor
) -> Problem:
    """The product that stores its logits as a first result, and reduces them as they are stored."""
    if dtype.itemsize == 2:
        bound = bound.substituted(logits, call(CAST_TO[dtype], logits))
    bound = bound.writing((Output(STORE, logits), *bound.epilogue.outputs), (dtype, *bound.output_dtypes))
    return dataclasses.replace(describe(bound, (a, b), sides), holds_logits=True)


def _holding_plan(work: tuple[Bound, Expr, torch.dtype], *inputs: torch.Tensor) -> Plan:
    """It takes a buffer after the side inputs."""
    (bound, logits, _), problem = work, holding(*work, *inputs)
    algo = algo_of(problem)
    if algo.is_library and logits is ACC:
        return functools.partial(_through_library, bound)
    plan = plans.working_plan(problem, algo)
    return (lambda *tensors: plan(*tensors[:-1])) if algo.is_library else plan


def _through_library(bound: Bound, a: torch.Tensor, b: torch.Tensor, *rest: torch.Tensor) -> Tensors:
    *sides, held = rest
    launch.multiply_into(held, a, b, False)
    return held, *plans.planned(_held_plan, (bound, ACC), held, *sides)(held, *sides)


def _held_plan(work: tuple[Bound, Expr], held: torch.Tensor, *sides: torch.Tensor) -> Plan:
    bound, logits = work
    return plans.plan_pointwise(bound.substituted(logits, ACC), held, *sides)
