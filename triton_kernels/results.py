"""The tensors that a kernel writes, and the small kernels that finish its reductions."""

from __future__ import annotations

import torch

from fusepass.triton_kernels import rows, sums
from fusepass.triton_kernels.arguments import Launch, Pointer, output_kinds
from fusepass.triton_kernels.problem import Problem


class Results:
    """For a kernel that finishes `piece` rows and columns at a time. Tensors are numbered as in `Problem`."""

    def __init__(self, problem: Problem, piece: tuple[int, int]) -> None:
        self._first = len(problem.inputs)
        self.fresh = problem.bound.result_types(problem.shape)
        self.returned = list(range(self._first, self._first + len(self.fresh)))
        self.zeroed: list[int] = []
        self.launches: list[Launch] = []
        down, across = problem.batch * -(-problem.height // piece[0]), -(-problem.columns // piece[1])
        kinds = output_kinds(problem.bound.epilogue)
        for index, parts in enumerate(problem.bound.epilogue.results):
            kind = kinds[parts[0]]
            if kind == "pick":  # only the piece that holds a row's label writes, unless its value is zero
                self.zeroed.append(self._first + index)
            elif kind in ("colsum", "rowsum"):
                size = (down, problem.columns * len(parts)) if kind == "colsum" else (across, problem.rows)
                self.launches.append(sums.launch(*self._in_parts(index, size), *size))
            elif kind == "rowmax":
                size = across, problem.rows
                partials, totals = zip(*(self._in_parts(at, size) for at in (index, index + 1)), strict=True)
                self.launches.append(rows.launch(list(partials), list(totals), *size))

    def _in_parts(self, index: int, size: tuple[int, int]) -> tuple[Pointer, Pointer]:
        """Gives the kernel fp32 partial results to write in this result's place. Returns both tensors."""
        whole, self.returned[index] = self.fresh[index], self._first + len(self.fresh)
        self.fresh.append(whole)
        self.fresh[index] = size, torch.float32
        return Pointer(self._first + index, torch.float32), Pointer(self.returned[index], whole[1])
