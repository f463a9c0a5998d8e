"""A kernel launch with its tensors left open, and the arguments that all kernels share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusepass.triton_kernels.codegen import epilogue_function
from fusepass.triton_kernels.problem import Matrix, Problem
from fusepass.triton_kernels.routes import Route

STORE_SLOTS = 3  # tensor maps are separate arguments, because Triton 3.6 cannot launch a tuple of them


@dataclass(frozen=True)
class Pointer:
    """Stands for the address of a call's tensor. It looks enough like a tensor for Triton to compile."""

    tensor: int
    dtype: torch.dtype
    aligned: bool = True

    def data_ptr(self) -> int:
        return 0 if self.aligned else self.dtype.itemsize


@dataclass(frozen=True)
class TensorMap:
    """Stands for the TMA descriptor of a call's tensor."""

    tensor: int
    matrix: Matrix
    block: tuple[int, int]

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.matrix.dtype == torch.bool else self.matrix.dtype


class Strided(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


@dataclass(frozen=True)
class Wiring:
    """How an epilogue's sides and outputs reach memory. Kernels take it as a compile-time constant."""

    sides: tuple[str, ...]
    outputs: tuple[str, ...]
    slots: tuple[int, ...]  # for each output, the tensor map that stores it, or -1 if pointers do
    ragged: bool  # whether column sums have to leave out rows past the last
    int64: bool


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, Any]


def strided(tensor: int, matrix: Matrix) -> Strided:
    return Strided(Pointer(tensor, matrix.dtype, matrix.aligned), matrix.row_stride, matrix.column_stride)


def epilogue_arguments(problem: Problem, ragged: bool = True, staged: Sequence[int] = ()) -> dict[str, Any]:
    """`staged` lists the outputs that leave by TMA. A column sum's tensor holds its partial sums."""
    bound, first = problem.bound, len(problem.inputs)
    kinds = tuple(output.kind for output in bound.epilogue.outputs)
    outputs = [
        Pointer(first + index, dtype if kinds[index] == "store" else torch.float32)
        for index, dtype in enumerate(bound.output_dtypes)
    ]
    slots = tuple(staged.index(index) if index in staged else -1 for index in range(len(kinds)))
    wiring = Wiring(bound.epilogue.sides, kinds, slots, ragged and "colsum" in kinds, problem.overflows_int32)
    return {
        "sides": tuple(strided(*each) for each in enumerate(problem.sides, len(problem.operands))),
        "outputs": tuple(outputs),
        "M": problem.rows,
        "N": problem.columns,
        "EPILOGUE": epilogue_function(bound),
        "WIRING": wiring,
    }


def tma_stores(problem: Problem) -> dict[int, Matrix]:
    """The outputs worth staging in shared memory. fp32 fills whole sectors straight from registers."""
    outputs = zip(problem.bound.epilogue.outputs, problem.bound.output_dtypes, strict=True)
    stores = {
        index: Matrix.dense(dtype, problem.rows, problem.columns)
        for index, (output, dtype) in enumerate(outputs)
        if output.kind == "store"
    }
    return {
        index: matrix for index, matrix in stores.items() if matrix.suits_tma and matrix.dtype.itemsize <= 2
    }


def tma_arguments(
    problem: Problem, route: Route, piece: tuple[int, int], staged: Sequence[int]
) -> dict[str, Any]:
    """Tensor maps for both operands, and for the staged outputs, which leave a piece at a time."""
    (a, b), stores = problem.stored_operands, tma_stores(problem)
    maps = [TensorMap(len(problem.inputs) + index, stores[index], piece) for index in staged]
    return {
        "a": TensorMap(0, a, (route.rows, route.depth)),
        "b": TensorMap(
            1, b, (route.columns, route.depth) if problem.k_major else (route.depth, route.columns)
        ),
        "K_MAJOR": problem.k_major,
        **{f"store{slot}": maps[slot] if slot < len(maps) else None for slot in range(STORE_SLOTS)},
    }
