"""The tensors that a kernel writes, and the small kernels that finish its reductions."""

import torch

from fusepass.runtime.code import Buffers, Pointer
from fusepass.runtime.problem import Problem, parts
from fusepass.triton_kernels.common import rows, sums
from fusepass.triton_kernels.common.arguments import Launch, output_kinds


def results_of(problem: Problem, subtile: tuple[int, int]) -> tuple[Buffers, list[Launch]]:
    """For a kernel that finishes `subtile` rows and columns at a time. The launches follow that kernel's."""
    (fresh, returned, _), first, zeroed, launches = Buffers.of_results(problem), len(problem.inputs), [], []
    down, across = problem.batch * parts(problem.m, subtile[0]), parts(problem.n, subtile[1])
    kinds, by_rows = output_kinds(problem.bound.epilogue), (across, problem.rows)

    def in_parts(index: int, size: tuple[int, int]) -> tuple[Pointer, Pointer]:
        """Gives the kernel fp32 partial results to write in this result's place. Returns both tensors."""
        whole, returned[index] = fresh[index], first + len(fresh)
        fresh.append(whole)
        fresh[index] = size, torch.float32
        return Pointer(first + index, torch.float32), Pointer(returned[index], whole[1])

    for index, halves in enumerate(problem.bound.epilogue.results):
        kind = kinds[halves[0]]
        if kind == "pick":  # only the subtile that holds a row's label writes, unless its value is zero
            zeroed.append(first + index)
        elif kind in ("colsum", "rowsum"):
            size = (down, problem.n * len(halves)) if kind == "colsum" else by_rows
            launches.append(sums.launch(*in_parts(index, size), *size))
        elif kind == "rowmax":
            (maxima, maximum), (terms, total) = (in_parts(index + at, by_rows) for at in (0, 1))
            launches.append(rows.launch(*by_rows, maxima=maxima, sums=terms, maximum=maximum, total=total))
    return Buffers(fresh, returned, zeroed), launches
