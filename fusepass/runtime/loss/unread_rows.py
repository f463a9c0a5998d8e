"""Leaves rows that get no gradient, such as a prompt's or padding, out of a loss's products.

Only a CPU does: a GPU would have to stop until the host knew how many rows are left.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fusepass.epilogue.kinds import GROUPS, MATRIX
from fusepass.epilogue.program import Epilogue
from fusepass.runtime import chunks
from fusepass.runtime.loss import row_chunks
from fusepass.runtime.loss.finite import has_finite_steps
from fusepass.runtime.problem import Optionals, Tensors

_LEAST_SHARE = 1 / 16  # of the rows. Leaving out fewer would not pay for copying the others.


class Rows(NamedTuple):
    """Some rows of a product whose `a` is a matrix."""

    epilogue: Epilogue
    numbers: torch.Tensor
    other_numbers: torch.Tensor

    @property
    def others(self) -> Rows:
        return Rows(self.epilogue, self.other_numbers, self.numbers)

    def inputs(self, inputs: Tensors) -> Tensors:
        a, b, *sides = inputs
        return a[self.numbers], b, *chunks.in_rows(self.epilogue, sides, self.numbers, len(a))

    def columns(self, columns: Optionals) -> list[Any]:
        return [None if x is None else x.reshape(-1, 1)[self.numbers] for x in columns]

    def spread(self, terms: Optionals) -> Optionals:
        """The gradients of a, b and the side inputs, with zeros for the other rows."""
        count, by_rows = (
            len(self.numbers) + len(self.other_numbers),
            (True, False, *(kind.has_rows for kind in self.epilogue.sides)),
        )
        return [
            x.new_zeros(count, x.shape[1]).index_copy_(0, self.numbers, x) if flag and x is not None else x
            for x, flag in zip(terms, by_rows, strict=True)
        ]


def rows_with_gradient(
    epilogue: Epilogue, inputs: Tensors, grads: Optionals, results: Iterable[torch.Tensor] = ()
) -> Rows | None:
    """None if all rows are to be computed.

    `results` are the forward's. If it has stages and has yet to run, the caller checks that they are finite.
    """
    a, given = inputs[0], [x for x in grads if x is not None and x.is_floating_point()]
    if not a.is_cpu or len(a) <= row_chunks.TILE_ROWS or not given or any(x.numel() != len(a) for x in given):
        return None
    if epilogue.sides_of(MATRIX, GROUPS):  # they are too large to copy
        return None
    is_unread = torch.cat([x.reshape(-1, 1) for x in given], 1).eq(0).all(1)
    # Whole tiles, so that there are few different sizes to plan for.
    count = max(len(a) - int(is_unread.sum()), 1)
    count += -count % row_chunks.TILE_ROWS
    if count > (1 - _LEAST_SHARE) * len(a) or not (
        are_finite(results) and has_finite_steps(epilogue, inputs)
    ):
        return None
    return Rows(epilogue, *is_unread.argsort(stable=True).split([count, len(a) - count]))


def are_finite(results: Iterable[torch.Tensor]) -> bool:
    return all(x.isfinite().all() for x in results)
