"""One call, described without its tensors: all that choosing and compiling a kernel may depend on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusepass.epilogue.bind import Bound, side_shape
from fusepass.epilogue.text import EpilogueError
from fusepass.triton_kernels import _torch

ALIGNMENT = 16  # bytes: what vector loads and TMA need
_OVERHANG = 256  # the most that a tile reaches past a matrix's edge


class Matrix(NamedTuple):
    """A tensor with its leading dimensions flattened. A dimension of size 1 has stride 0."""

    dtype: torch.dtype
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    aligned: bool = True

    @staticmethod
    def dense(dtype: torch.dtype, rows: int, columns: int) -> Matrix:
        return Matrix(dtype, rows, columns, columns if rows > 1 else 0, 1 if columns > 1 else 0)

    @property
    def transposed(self) -> Matrix:
        return Matrix(self.dtype, self.columns, self.rows, self.column_stride, self.row_stride, self.aligned)

    @property
    def vectorises(self) -> bool:
        """Whether Triton can prove that the rows load in 16-byte pieces. It knows only multiples of 16."""
        return self.aligned and self.column_stride == 1 and self.row_stride % 16 == self.columns % 16 == 0

    @property
    def suits_tma(self) -> bool:
        whole_rows = all(n * self.dtype.itemsize % ALIGNMENT == 0 for n in (self.row_stride, self.columns))
        in_range = self.rows + _OVERHANG < 2**31 and self.columns <= self.row_stride < 2**31 - _OVERHANG
        return self.aligned and self.column_stride == 1 and whole_rows and in_range

    @property
    def overflows_int32(self) -> bool:
        reach = (self.rows + _OVERHANG) * max(self.row_stride, 1)
        return reach + (self.columns + _OVERHANG) * max(self.column_stride, 1) >= 2**31


@dataclass(frozen=True)
class Problem:
    """A kernel's tensors are numbered in this order: operands, sides, then one for each output."""

    bound: Bound
    device: torch.device
    shape: tuple[int, ...]  # of a stored output, [..., N]
    operands: tuple[Matrix, ...]  # a and b, or only the finished product
    sides: tuple[Matrix, ...]
    copied: tuple[int, ...] = ()  # the inputs that have to be made contiguous before they flatten
    tf32: bool = False

    @property
    def rows(self) -> int:
        return self.operands[0].rows

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def depth(self) -> int:
        return self.operands[0].columns

    @property
    def inputs(self) -> tuple[Matrix, ...]:
        return self.operands + self.sides

    @property
    def k_major(self) -> bool:
        """Whether b is the transpose of a stored [N, K] matrix, as a Linear's weight is going forward."""
        return self.operands[1].row_stride == 1

    @property
    def stored_operands(self) -> tuple[Matrix, Matrix]:
        a, b = self.operands
        return a, b.transposed if self.k_major else b

    @property
    def overflows_int32(self) -> bool:
        output = Matrix.dense(self.bound.dtype, self.rows, self.columns)
        return any(matrix.overflows_int32 for matrix in (*self.inputs, output))


def describe(bound: Bound, operands: Sequence[torch.Tensor], sides: Sequence[torch.Tensor]) -> Problem:
    shape = (*operands[0].shape[:-1], operands[-1].shape[-1])
    wanted = [(math.prod(operand.shape[:-1]), operand.shape[-1]) for operand in operands]
    wanted += [side_shape(kind, wanted[0][0], shape[-1]) for kind in bound.epilogue.sides]
    device, matrices, copied = operands[0].device, [], []
    for index, (tensor, size) in enumerate(zip((*operands, *sides), wanted, strict=True)):
        *leading, last = tensor.shape or (1,)
        # A kernel would read out of bounds where ATen raises.
        if (math.prod(leading), last) != size or tensor.device != device:
            raise EpilogueError(
                f"input {index} must flatten to {list(size)} on {device}; "
                f"it is {list(tensor.shape)} on {tensor.device}"
            )
        matrix = _flattened(tensor, *size)
        if matrix is None:
            copied.append(index)
        matrices.append(matrix or Matrix.dense(tensor.dtype, *size))
    tf32 = bound.dtype == torch.float32 and _torch.allows_tf32()
    count = len(operands)
    return Problem(bound, device, shape, (*matrices[:count],), (*matrices[count:],), tuple(copied), tf32)


def _flattened(tensor: torch.Tensor, rows: int, columns: int) -> Matrix | None:
    """None if no single stride steps through the leading dimensions."""
    leading = [(n, step) for n, step in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True) if n > 1]
    if any(outer != n * step for (_, outer), (n, step) in itertools.pairwise(leading)):
        return None
    row_stride = leading[-1][1] if leading else 0
    column_stride = tensor.stride(-1) if columns > 1 else 0
    return Matrix(tensor.dtype, rows, columns, row_stride, column_stride, tensor.data_ptr() % ALIGNMENT == 0)
