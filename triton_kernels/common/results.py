"""The tensors that a kernel writes, and the small kernels that finish its reductions."""

import functools

import torch

from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.common import rows, sums
from fusepass.triton_kernels.common.arguments import Launch, Pointer, output_kinds


class Results:
    """For a kernel that finishes `piece` rows and columns at a time. Tensors are numbered as in `Problem`."""

    def __init__(self, problem: Problem, piece: tuple[int, int]) -> None:
        self._first = len(problem.inputs)
        self.fresh = problem.bound.result_types(problem.shape)
        self.returned = list(range(self._first, self._first + len(self.fresh)))
        self.zeroed: list[int] = []
        self.launches: list[Launch] = []
        down, across = problem.batch * -(-problem.height // piece[0]), -(-problem.columns // piece[1])
        kinds, by_rows = output_kinds(problem.bound.epilogue), (across, problem.rows)
        for index, parts in enumerate(problem.bound.epilogue.results):
            kind = kinds[parts[0]]
            if kind == "pick":  # only the piece that holds a row's label writes, unless its value is zero
                self.zeroed.append(self._first + index)
            elif kind in ("colsum", "rowsum"):
                size = (down, problem.columns * len(parts)) if kind == "colsum" else by_rows
                self.launches.append(sums.launch(*self._in_parts(index, size), *size))
            elif kind == "rowmax":
                (maxima, maximum), (parts_of_sum, total) = (
                    self._in_parts(index + at, by_rows) for at in (0, 1)
                )
                join = functools.partial(
                    rows.launch, pieces=across, rows=problem.rows, maxima=maxima, maximum=maximum
                )
                self.launches.append(join(rows.fusepass_rows, sums=parts_of_sum, total=total))
            elif kind == "rowshifted":
                parts_of_sum, total = self._in_parts(index, by_rows)
                weights = Pointer(self._first + index + 1, torch.float32)
                self.launches.append(
                    join(rows.fusepass_shifted, sums=parts_of_sum, weights=weights, total=total)
                )

    def _in_parts(self, index: int, size: tuple[int, int]) -> tuple[Pointer, Pointer]:
        """Gives the kernel fp32 partial results to write in this result's place. Returns both tensors."""
        whole, self.returned[index] = self.fresh[index], self._first + len(self.fresh)
        self.fresh.append(whole)
        self.fresh[index] = size, torch.float32
        return Pointer(self._first + index, torch.float32), Pointer(self.returned[index], whole[1])
