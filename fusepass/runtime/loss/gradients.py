"""What all ways of training a loss share: the epilogue of its gradient, and adding that up in blocks."""

from collections.abc import Sequence
from typing import Any

import torch

from fusepass.epilogue.bind import Bound, bind, bind_types
from fusepass.epilogue.dtypes import type_of
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.kinds import LEFT, RIGHT, ROWMAX, SideKind
from fusepass.epilogue.products import as_rows
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.row_derivative import plan_recompute
from fusepass.runtime import chunks, launch
from fusepass.runtime.problem import Optionals, Tensors


class Differential:
    """The epilogue that differentiates a forward one. `wanted` is for a, b and each side input.

    With `logarithmic`, `grads` are factors as `gemm_epilogue.with_grads` takes them.
    """

    def __init__(
        self,
        epilogue: Epilogue,
        dtype: torch.dtype,
        grads: Optionals,
        wanted: Sequence[bool],
        logarithmic: bool = False,
        differentiable: bool = False,
    ) -> None:
        self._dtype, self.wanted = dtype, wanted
        # A maximum has no gradient, so all that counts in its place is a mask of the rows.
        flags, maxima = (wanted[0] or wanted[1], *wanted[2:]), epilogue.positions(ROWMAX)
        given = tuple(
            grad is not None and (index not in maxima or grad.dtype == torch.bool)
            for index, grad in enumerate(grads)
        )
        self._plan = plan_recompute(epilogue, flags, given, dtype, logarithmic, differentiable)
        self.forward = self._plan.forward.epilogue  # with the outputs that only the backward reads
        self.products = _products(epilogue)
        # For a, b and each side input: the output from which its gradient follows, if it has one.
        places = [self._plan.results[0], *self._plan.results]
        for left in self.products:
            places[left + 1] = places[left]
        self.places = [at if flag else None for at, flag in zip(places, wanted, strict=True)]

    def read(self, sides: Optionals, outputs: Any, grads: Optionals) -> list[torch.Tensor]:
        """The side inputs of the gradient's epilogue. `outputs` has the forward's results by position."""
        known: dict[str, Any] = {"side": sides, "output": outputs, "grad": grads}
        return [known[kind][position] for kind, position in self._plan.sources]

    def bound(self, read: Sequence[torch.Tensor]) -> Bound:
        return bind_types(self._plan.epilogue, self._dtype, tuple(map(type_of, read)))

    def shaped(self, terms: Optionals, inputs: Tensors) -> list[torch.Tensor]:
        """The wanted gradients. `terms` has the factors' own, and the others as their kinds sum them."""
        grads, kinds = [], (LEFT, RIGHT, *self.forward.sides)
        for x, own, kind, flag in zip(inputs, terms, kinds, self.wanted, strict=True):
            if flag and own is None:
                grads.append(_like(x, kind).zero_())
            elif flag and own is not None:
                grads.append(
                    (own if kind in (LEFT, RIGHT) else kind.gradient(own, x.shape)).view(x.shape).to(x.dtype)
                )
        return grads

    def at_once(
        self, a: torch.Tensor, b: torch.Tensor, sides: Tensors, outputs: Any, grads: Optionals
    ) -> list[torch.Tensor]:
        """Holds the whole gradient of the logits, and can be traced and differentiated."""
        flat, inputs = as_rows(a), (a, b, *sides)
        with torch.autocast(a.device.type, enabled=False):
            if self.forward.has_stages:  # a second derivative has to see how the slopes came about
                outputs = evaluate_product(bind(self.forward, flat, b, sides), flat, b, sides)
            bound = self.bound(read := self.read(sides, outputs, grads))
            found = evaluate_product(bound, flat, b, read) if bound.epilogue.outputs else ()
            terms = [None if at is None else found[at] for at in self.places]
            for at in self.products:
                (left, right), (for_left, for_right) = inputs[at : at + 2], terms[at : at + 2]
                terms[at] = None if for_left is None else for_left @ right.t().to(left.dtype)
                terms[at + 1] = None if for_right is None else (for_right.t() @ as_rows(left)).t()
        return self.shaped(terms, inputs)


class Totals:
    """Adds up the gradients from blocks of the logits, which must come in order and cover them all.

    Blocks may cancel each other, as when rows are sorted by class. So a sum of several is never rounded.
    """

    def __init__(self, differential: Differential, inputs: Tensors) -> None:
        self._differential, self._inputs = differential, inputs
        self._rows, self._columns = len(inputs[0]), inputs[1].shape[1]
        self.has_product = differential.places[:2] != [None, None]  # its gradient is then the first output
        self.terms: list[Any] = [None] * len(inputs)  # as `Differential.shaped` takes them
        self._unfinished: dict[int, torch.Tensor] = {}  # sums for one chunk of rows, which alone need fp32

    def add(self, rows: slice, columns: slice, outputs: Tensors) -> None:
        """`outputs` are those of the gradient's epilogue for the block."""
        kinds = (LEFT, RIGHT, *self._differential.forward.sides)
        for index, (at, kind) in enumerate(zip(self._differential.places, kinds, strict=True)):
            if at is None:
                continue
            if kind is LEFT:
                self._add_to_left(index, rows, columns, outputs[at])
            elif kind is RIGHT:
                total, left = (
                    self._total(index, kind, rows != slice(0, self._rows)),
                    as_rows(self._inputs[index - 1]),
                )
                launch.multiply_into(total[:, columns].t(), outputs[at].t(), left[rows], rows.start > 0)
            else:
                self._add_terms(index, kind, rows, columns, outputs[at])

    def _add_to_left(self, index: int, rows: slice, columns: slice, terms: torch.Tensor) -> None:
        right, is_summed = self._inputs[index + 1][:, columns].t(), columns != slice(0, self._columns)
        if not is_summed or rows == slice(0, self._rows):
            launch.multiply_into(self._total(index, LEFT, is_summed)[rows], terms, right, columns.start > 0)
            return
        self._unfinished[index] = launch.wide_product(terms, right, self._unfinished.get(index))
        if columns.stop == self._columns:
            self._total(index, LEFT, False)[rows] = self._unfinished.pop(index)

    def _total(self, index: int, kind: SideKind, is_summed: bool) -> torch.Tensor:
        if self.terms[index] is None:
            x = self._inputs[index]
            self.terms[index] = _like(as_rows(x), kind, chunks.wide(x.dtype) if is_summed else x.dtype)
        return self.terms[index]

    def _add_terms(
        self, index: int, kind: SideKind, rows: slice, columns: slice, terms: torch.Tensor
    ) -> None:
        is_row_sum = kind.has_rows and not kind.fills_tile
        if self.terms[index] is None:
            self.terms[index] = terms.new_zeros(
                self._rows if kind.has_rows else 1, 1 if is_row_sum else self._columns
            )
        block = self.terms[index][rows] if kind.has_rows else self.terms[index]
        (block if is_row_sum else block[:, columns]).add_(terms)


def _products(epilogue: Epilogue) -> list[int]:
    """Among a, b and the side inputs: the position of each left factor, which its right one follows."""
    return [0, *(2 + at for at in epilogue.sides_of(LEFT))]


def empty_gradients(epilogue: Epilogue, inputs: Tensors, wanted: Sequence[bool]) -> list[torch.Tensor]:
    kinds = (LEFT, RIGHT, *epilogue.sides)
    return [_like(x, kind) for x, kind, flag in zip(inputs, kinds, wanted, strict=True) if flag]


def _like(x: torch.Tensor, kind: SideKind, dtype: torch.dtype | None = None) -> torch.Tensor:
    """A weight's gradient is transposed like Linear's weight, so that autograd need not copy it."""
    return x.new_empty(x.shape[::-1], dtype=dtype).t() if kind is RIGHT else x.new_empty(x.shape, dtype=dtype)
