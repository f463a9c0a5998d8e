"""One call, described without its tensors: all that choosing and compiling a kernel may depend on.

Where Inductor writes the call, its sizes may be symbolic. Whatever reads such a problem takes a shortcut only
where that is `known` to hold for all sizes, because a comparison would add a guard that no package checks.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true as known

from fusepass._compat._torch import FakeTensor, is_packaging
from fusepass.epilogue.bind import Bound, is_narrowed
from fusepass.epilogue.kinds import GATHER, ROW_ENDS
from fusepass.epilogue.products import product_shape
from fusepass.runtime import settings

Tensors = tuple[torch.Tensor, ...]
Optionals = Sequence[torch.Tensor | None]
Plan = Callable[..., Tensors]  # takes the operands, then the sides
Empty = Callable[..., torch.Tensor]  # takes a shape, strides and a dtype

ALIGNMENT = 16  # bytes: what vector loads and TMA need
_OVERHANG = 256  # the most that a tile reaches past a matrix's edge


class Size(NamedTuple):
    rows: int  # over the whole batch
    n: int  # of one product
    k: int
    batch: int = 1
    k_major: bool = True  # as in `Problem`
    groups: int = 0  # of rows or of the depth, if it has them and their number is known

    def __str__(self) -> str:
        batch = f"batch={self.batch}, " if self.batch > 1 else ""
        return f"{batch}M={self.rows // self.batch}, N={self.n}, K={self.k}"


class Layout(NamedTuple):
    """A tensor of a graph that is being compiled. It has enough of a tensor's methods to be described."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(x: torch.Tensor) -> Layout:
        return Layout(tuple(x.shape), x.stride(), x.storage_offset(), x.dtype, x.device)  # type: ignore[arg-type]

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def storage_offset(self) -> int:
        return self.offset


class Matrix(NamedTuple):
    """A tensor flattened to a matrix, or to a batch of them. A dimension of size 1 has stride 0."""

    dtype: torch.dtype
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    aligned: bool = True
    batch: int = 1
    batch_stride: int = 0

    @staticmethod
    def dense(dtype: torch.dtype, rows: int, columns: int) -> Matrix:
        return Matrix(
            dtype, rows, columns, 0 if known(rows <= 1) else columns, 0 if known(columns <= 1) else 1
        )

    @property
    def transposed(self) -> Matrix:
        return self._replace(
            rows=self.columns, columns=self.rows, row_stride=self.column_stride, column_stride=self.row_stride
        )

    @property
    def stacked(self) -> Matrix:
        """One matrix that holds the whole batch, and any rows that lie between. This is what TMA sees."""
        return self._replace(rows=(self.batch - 1) * self.batch_rows + self.rows, batch=1, batch_stride=0)

    @property
    def batch_rows(self) -> int:
        """How many rows after one matrix the next begins."""
        return self.batch_stride // max(self.row_stride, 1)

    @property
    def suits_tma(self) -> bool:
        whole_rows = all(n * self.dtype.itemsize % ALIGNMENT == 0 for n in (self.row_stride, self.columns))
        in_range = (
            self.stacked.rows + _OVERHANG < 2**31 and self.columns <= self.row_stride < 2**31 - _OVERHANG
        )
        stacks = self.batch_rows * self.row_stride == self.batch_stride
        return self.aligned and self.column_stride == 1 and whole_rows and in_range and stacks

    @property
    def overflows_int32(self) -> bool:
        reach = (self.batch - 1) * self.batch_stride + (self.rows + _OVERHANG) * max(self.row_stride, 1)
        return reach + (self.columns + _OVERHANG) * max(self.column_stride, 1) >= 2**31


@dataclass(frozen=True)
class Problem:
    """A kernel's tensors are numbered in this order: operands, sides, then one for each result."""

    bound: Bound
    device: torch.device
    shape: tuple[int, ...]  # of a stored output, [..., N]
    operands: tuple[Matrix, ...]  # a and the weights, or only the finished products
    sides: tuple[Matrix, ...]
    copied: tuple[int, ...] = ()  # the inputs that have to be made contiguous before they flatten
    tf32: bool = False
    holds_logits: bool = False  # whether it stores a chunk of logits, which its row reductions then read
    is_pointwise: bool = False  # whether its operands are finished products
    gathered_from: int | None = None  # how many rows `a` has, if that is not as many as are gathered
    # Whether its labels, row numbers and offsets are the user's, and unchecked. The kernel is the same.
    checks_indices: bool = field(default=False, compare=False)
    is_packaged: bool = False  # whether its kernel has to be one that Inductor can launch
    is_dynamic: bool = False  # whether its kernel serves other sizes too, however large
    # Whether its number of rows stands in for a dynamic one. The kernel is the same.
    has_typical_rows: bool = field(default=False, compare=False)

    @property
    def rows(self) -> int:
        """Over the whole batch, as sides and outputs have them."""
        return self.batch * self.m

    @property
    def m(self) -> int:
        """The rows of one matrix of the batch."""
        return self.operands[0].rows

    @property
    def batch(self) -> int:
        return self.operands[0].batch

    @property
    def groups(self) -> int:
        """How many weights its rows are shared among."""
        return self.operands[-1].batch

    @property
    def products(self) -> int:
        return 2 if self.bound.epilogue.is_gated else 1

    @property
    def n(self) -> int:
        return self.shape[-1]

    @property
    def k(self) -> int:
        return self.operands[0].columns

    @property
    def size(self) -> Size:
        return Size(
            self.rows,
            self.n,
            self.k,
            self.batch,
            self.k_major,
            self.groups * self.bound.epilogue.has_ends,
        )

    @property
    def inputs(self) -> tuple[Matrix, ...]:
        return self.operands + self.sides

    @property
    def k_major(self) -> bool:
        """Whether b is the transpose of a stored [N, K] matrix, as a Linear's weight is going forward."""
        return self.operands[1].row_stride == 1

    @property
    def is_narrowed(self) -> bool:
        """Whether its weights are in fp32, and are to be rounded to the 16 bits of `a`."""
        return not self.is_pointwise and is_narrowed(self.operands[0].dtype, self.operands[1].dtype)

    @property
    def stored_operands(self) -> tuple[Matrix, ...]:
        a, *weights = self.operands
        return a, *(weight.transposed if self.k_major else weight for weight in weights)

    @property
    def overflows_int32(self) -> bool:
        if self.is_dynamic or GATHER in self.bound.epilogue.sides:  # a gathered row may lie anywhere
            return True
        widest = self.n * (2 if self.bound.epilogue.joined else 1)
        output = Matrix.dense(self.bound.dtype, self.rows, widest)
        return any(matrix.overflows_int32 for matrix in (*self.inputs, output))


def describe(
    bound: Bound, operands: Sequence[Any], sides: Sequence[Any], is_pointwise: bool = False
) -> Problem:
    """`operands` is a and the weights, which `bind` has checked, or the finished products.

    All are tensors or `Layout`s.
    """
    first, count, epilogue = operands[0], len(operands), bound.epilogue
    shape = product_shape(epilogue, first, operands[-1], sides)
    batch_dims = 0 if is_pointwise else len(operands[1].shape) - 2
    flattened = [_flattened(first, 0 if ROW_ENDS in epilogue.sides else batch_dims)]
    flattened += [_flattened(each, batch_dims) for each in operands[1:]]
    flattened += [_flattened(each, 0) for each in sides]
    matrices, gathered_from = tuple(matrix for matrix, _ in flattened), None
    if GATHER in epilogue.sides:  # `a` is then described with the rows of the product
        matrices, gathered_from = (matrices[0]._replace(rows=shape[0]), *matrices[1:]), first.shape[0]
    return Problem(
        bound,
        first.device,
        shape,
        matrices[:count],
        matrices[count:],
        copied=tuple(index for index, (_, needs_copy) in enumerate(flattened) if needs_copy),
        tf32=bound.dtype == torch.float32 and settings.allows_tf32(),
        is_pointwise=is_pointwise,
        gathered_from=gathered_from,
        is_packaged=is_packaging(),
        is_dynamic=not all(isinstance(n, int) for x in (*operands, *sides) for n in (*x.shape, *x.stride())),
    )


def parts(size: int, part: int) -> int:
    """How many of this size it takes to cover the whole."""
    return (size + part - 1) // part


def _flattened(tensor: torch.Tensor | Layout, batch_dims: int) -> tuple[Matrix, bool]:
    """The matrix, and whether it is that of a contiguous copy because the tensor itself does not flatten."""
    dims = slice(batch_dims), slice(batch_dims, -1), slice(-1, None)
    batch, rows, columns = (math.prod(tensor.shape[part]) for part in dims)
    between, down, across = (_stride(tensor.shape[part], tensor.stride()[part]) for part in dims)
    if between is None or down is None or across is None:
        dense = Matrix.dense(tensor.dtype, rows, columns)
        return dense._replace(batch=batch, batch_stride=0 if known(batch <= 1) else rows * columns), True
    # A fake tensor has no address. Its offset is aligned where the real one's is.
    is_real = not isinstance(tensor, Layout | FakeTensor)
    address = tensor.data_ptr() if is_real else tensor.storage_offset() * tensor.dtype.itemsize  # type: ignore[union-attr]
    aligned = known(address % ALIGNMENT == 0)
    return Matrix(tensor.dtype, rows, columns, down, across, aligned, batch, between), False


def _stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through these dimensions, if there is one."""
    steps = [(n, step) for n, step in zip(sizes, strides, strict=True) if not known(n <= 1)]
    if not all(known(outer == n * step) for (_, outer), (n, step) in itertools.pairwise(steps)):
        return None
    return steps[-1][1] if steps else 0
