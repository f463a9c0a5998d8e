"""The ways to run a fused product: a kernel with its tile, or cuBLAS followed by a pointwise kernel."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch

from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.common.cards import HOPPER, Card


class Route(NamedTuple):
    kernel: Literal["portable", "hopper", "wide", "cublas"]
    rows: int = 0
    columns: int = 0  # of the accumulator: a gated op's two products take half each
    depth: int = 0
    warps: int = 0
    stages: int = 0

    def __str__(self) -> str:
        if self.kernel == "cublas":
            return "cuBLAS + pointwise"
        return f"{self.kernel} {self.rows}x{self.columns}x{self.depth}, {self.stages} stages"

    @property
    def is_library(self) -> bool:
        return self.kernel == "cublas"

    @property
    def piece(self) -> tuple[int, int]:
        """The rows and columns of one product that the epilogue finishes at a time."""
        return self.rows, self.columns // {"hopper": 2, "wide": 4}.get(self.kernel, 1)

    def tiles(self, problem: Problem) -> int:
        return problem.batch * self.tiles_in(problem.height, problem.products * problem.columns)

    def tiles_in(self, rows: int, columns: int) -> int:
        return -(-rows // self.rows) * -(-columns // self.columns)

    def smaller(self) -> Route:
        """The same tile in less shared memory."""
        if self.stages > 3 or self.depth <= 32 or self.kernel != "portable":
            return self._replace(stages=self.stages - 1)
        return self._replace(depth=self.depth // 2)


CUBLAS = Route("cublas")

DECODE = Route("portable", 16, 32, 256, 4, 4)
MEDIUM = Route("portable", 64, 64, 64, 4, 4)
LARGE = Route("portable", 128, 128, 64, 4, 3)
TURNS = Route("hopper", 128, 128, 64, 4, 5)
SHORT_TURNS = TURNS._replace(stages=4)
WIDE = Route("wide", 128, 256, 64, 8, 4)

DECODE_FP32 = Route("portable", 16, 32, 64, 4, 3)
MEDIUM_FP32 = Route("portable", 64, 64, 32, 4, 3)
LARGE_FP32 = Route("portable", 128, 128, 64, 8, 3)

ALL = (CUBLAS, DECODE, MEDIUM, LARGE, TURNS, SHORT_TURNS, WIDE, DECODE_FP32, MEDIUM_FP32, LARGE_FP32)


def candidates(problem: Problem, card: Card) -> list[Route]:
    """Every route that gives the right result for this problem on this card."""
    if problem.bound.dtype == torch.float32:
        return [CUBLAS, DECODE_FP32, MEDIUM_FP32, LARGE_FP32]
    return [CUBLAS, DECODE, MEDIUM, LARGE, *(_by_tma(problem) if card.capability == HOPPER else [])]


def _by_tma(problem: Problem) -> list[Route]:
    if not all(matrix.suits_tma for matrix in problem.stored_operands):
        return []
    # TMA clips at the edge of the whole batch. Between two matrices, a tile has to end there by itself.
    crosses = problem.height % TURNS.rows or (not problem.k_major and problem.depth % TURNS.depth)
    if problem.batch > 1 and crosses:
        return []
    from fusepass.triton_kernels.common import launcher  # imports Triton

    turns = [TURNS, SHORT_TURNS] if launcher.has_gluon() else []
    return [*turns, *([WIDE] if problem.batch == problem.products == 1 else [])]
