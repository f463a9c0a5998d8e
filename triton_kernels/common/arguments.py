"""A kernel launch with its tensors left open, and the arguments that all kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusepass.epilogue.kinds import GROUPS, ROW_ENDS, SIDE_KINDS
from fusepass.epilogue.program import Epilogue
from fusepass.runtime.code import Pointer
from fusepass.runtime.problem import Matrix, Problem, known
from fusepass.triton_kernels.codegen.printer import epilogue_function


@dataclass(frozen=True)
class TensorMap:
    """Stands for the TMA descriptor of a call's tensor."""

    tensor: int
    matrix: Matrix
    block: tuple[int, int]
    start: int = 0  # the element at which the matrix begins

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.matrix.dtype == torch.bool else self.matrix.dtype


class Strided(NamedTuple):
    pointer: Any
    row_stride: Any
    column_stride: Any


class Grouped(NamedTuple):
    """A side input with one row for each `group_rows` rows of the product."""

    pointer: Any
    row_stride: Any
    column_stride: Any
    group_rows: Any


@dataclass(frozen=True)
class Wiring:
    """How an epilogue's sides and outputs reach memory. Kernels take it as a compile-time constant."""

    products: int
    sides: tuple[str, ...]  # their kinds, with "one group" for groups that no tile straddles
    fills_tile: tuple[bool, ...]  # for each side, whether reading it gives a whole tile of values
    outputs: tuple[str, ...]  # see `output_kinds`
    parts: tuple[int, ...]  # for each output, how many outputs lie side by side in its tensor
    places: tuple[int, ...]  # and which of those it is
    interleaved: bool  # whether two such take every other column instead
    slots: tuple[int, ...]  # for each output, the tensor map that stores it, or -1 if pointers do
    ragged: bool  # whether column sums have to leave out rows past the last
    ragged_columns: bool  # and row reductions columns
    int64: bool


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, Any]
    options: dict[str, Any]


def strided(tensor: int, matrix: Matrix) -> Strided:
    return Strided(Pointer(tensor, matrix.dtype, matrix.aligned), matrix.row_stride, matrix.column_stride)


class Place(NamedTuple):
    """An output is part number `part` of the `parts` that lie side by side in a call's tensor."""

    tensor: int
    part: int
    parts: int


def places(problem: Problem) -> list[Place]:
    results = enumerate(problem.bound.epilogue.results, len(problem.inputs))
    return [Place(tensor, part, len(parts)) for tensor, parts in results for part in range(len(parts))]


def output_kinds(epilogue: Epilogue) -> tuple[str, ...]:
    """With "pick" for a row sum that needs no partial sums, because it has one term."""
    return tuple("pick" if epilogue.is_pick(output) else output.kind.name for output in epilogue.outputs)


def epilogue_arguments(
    problem: Problem, subtile: tuple[int, int], ragged: bool = True, staged: Sequence[int] = ()
) -> dict[str, Any]:
    """`staged` lists the outputs that leave by TMA. A reduction's tensor holds its partial results."""
    bound, placed, kinds = problem.bound, places(problem), output_kinds(problem.bound.epilogue)
    outputs = [
        Pointer(place.tensor, dtype if kind == "store" else torch.float32)
        for place, kind, dtype in zip(placed, kinds, bound.output_dtypes, strict=True)
    ]
    sides = [_side(problem, index, subtile[0]) for index in range(len(problem.sides))]
    wiring = Wiring(
        problem.products,
        tuple(kind for kind, _ in sides),
        tuple(kind in SIDE_KINDS and SIDE_KINDS[kind].fills_tile for kind, _ in sides),
        kinds,
        tuple(place.parts for place in placed),
        tuple(place.part for place in placed),
        bound.epilogue.interleaved,
        tuple(staged.index(index) if index in staged else -1 for index in range(len(kinds))),
        ragged and "colsum" in kinds,
        bound.epilogue.reduces_rows and not known(problem.n % subtile[1] == 0),
        problem.overflows_int32,
    )
    return {
        "sides": tuple(argument for _, argument in sides),
        "outputs": tuple(outputs),
        "M": problem.rows,
        "N": problem.n,
        "EPILOGUE": epilogue_function(bound),
        "WIRING": wiring,
    }


def _side(problem: Problem, index: int, tile_rows: int) -> tuple[str, Strided | Grouped]:
    kind, matrix = problem.bound.epilogue.sides[index], problem.sides[index]
    argument = strided(len(problem.operands) + index, matrix)
    if kind is not GROUPS:
        return kind.name if kind.is_value else "unread", argument
    group_rows = problem.rows // matrix.rows
    # Tiles start afresh with each matrix of a batch.
    ends_with_tiles = known(group_rows % tile_rows == 0) and known(problem.m % tile_rows == 0)
    whole = ends_with_tiles or known(group_rows % problem.m == 0)
    return "one group" if whole and ROW_ENDS not in problem.bound.epilogue.sides else kind.name, Grouped(
        *argument, group_rows
    )
