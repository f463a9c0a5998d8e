"""One call, described without its tensors: all that choosing and compiling a kernel may depend on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusepass._compat._torch import FakeTensor
from fusepass.epilogue.bind import Bound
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
    columns: int  # of one product
    depth: int
    batch: int = 1
    k_major: bool = True  # as in `Problem`
    groups: int = 0  # of rows or of the depth, if it has them and their number is known

    def __str__(self) -> str:
        batch = f"batch={self.batch}, " if self.batch > 1 else ""
        return f"{batch}M={self.rows // self.batch}, N={self.columns}, K={self.depth}"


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
        return Matrix(dtype, rows, columns, columns if rows > 1 else 0, 1 if columns > 1 else 0)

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

    @property
    def rows(self) -> int:
        """Over the whole batch, as sides and outputs have them."""
        return self.batch * self.height

    @property
    def height(self) -> int:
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
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def depth(self) -> int:
        return self.operands[0].columns

    @property
    def size(self) -> Size:
        return Size(
            self.rows,
            self.columns,
            self.depth,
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
    def stored_operands(self) -> tuple[Matrix, ...]:
        a, *weights = self.operands
        return a, *(weight.transposed if self.k_major else weight for weight in weights)

    @property
    def overflows_int32(self) -> bool:
        widest = self.columns * (2 if self.bound.epilogue.joined else 1)
        output = Matrix.dense(self.bound.dtype, self.rows, widest)
        # A gathered row may lie anywhere.
        return GATHER in self.bound.epilogue.sides or any(
            matrix.overflows_int32 for matrix in (*self.inputs, output)
        )


def describe(bound: Bound, operands: Sequence[torch.Tensor], sides: Sequence[torch.Tensor]) -> Problem:
    """`operands` is a and the weights, which `bind` has checked, or one finished product."""
    first, count = operands[0], len(operands)
    shape = product_shape(bound.epilogue, first, operands[-1], sides)
    batch_dims = operands[1].dim() - 2 if count > 1 else 0
    flattened = [_flattened(first, 0 if ROW_ENDS in bound.epilogue.sides else batch_dims)]
    flattened += [_flattened(each, batch_dims) for each in operands[1:]] + [
        _flattened(each, 0) for each in sides
    ]
    matrices = tuple(matrix for matrix, _ in flattened)
    if GATHER in bound.epilogue.sides:  # `a` is then described with the rows of the product
        matrices = matrices[0]._replace(rows=shape[0]), *matrices[1:]
    copied = tuple(index for index, (_, needs_copy) in enumerate(flattened) if needs_copy)
    tf32 = bound.dtype == torch.float32 and settings.allows_tf32()
    return Problem(
        bound, first.device, shape, matrices[:count], matrices[count:], copied, tf32, is_pointwise=count == 1
    )


def _flattened(tensor: torch.Tensor, batch_dims: int) -> tuple[Matrix, bool]:
    """The matrix, and whether it is that of a contiguous copy because the tensor itself does not flatten."""
    parts = slice(batch_dims), slice(batch_dims, -1), slice(-1, None)
    batch, rows, columns = (math.prod(tensor.shape[part]) for part in parts)
    between, down, across = (_stride(tensor.shape[part], tensor.stride()[part]) for part in parts)
    if between is None or down is None or across is None:
        dense = Matrix.dense(tensor.dtype, rows, columns)
        return dense._replace(batch=batch, batch_stride=rows * columns if batch > 1 else 0), True
    # A fake tensor has no address. Its offset is aligned where the real one's is.
    address = tensor.storage_offset() * tensor.itemsize if type(tensor) is FakeTensor else tensor.data_ptr()
    aligned = int(address) % ALIGNMENT == 0
    return Matrix(tensor.dtype, rows, columns, down, across, aligned, batch, between), False


def _stride(sizes: Sequence[int], strides: Sequence[int]) -> int | None:
    """The one stride that steps through these dimensions, if there is one."""
    steps = [(n, step) for n, step in zip(sizes, strides, strict=True) if n > 1]
    if any(outer != n * step for (_, outer), (n, step) in itertools.pairwise(steps)):
        return None
    return steps[-1][1] if steps else 0
