"""The integers that a kernel takes before its tensors. They may be symbolic."""

from fusepass.cpu_kernels.choice import KERNELS, Algo
from fusepass.cpu_kernels.machine import Machine
from fusepass.runtime.problem import Problem


def numbers(problem: Problem, algo: Algo, machine: Machine) -> list[int]:
    """The `Sizes` of source/call.h, and then an `Argument` for each input."""
    kernels = sum(1 << KERNELS.index(name) for name in algo.kernels)
    found = [kernels, machine.l2_bytes, int(problem.checks_indices)]
    found += problem.batch, problem.m, problem.n, problem.k, problem.groups
    a, *others = problem.inputs
    for x in a if problem.gathered_from is None else a._replace(rows=problem.gathered_from), *others:
        found += x.rows, x.columns, x.row_stride, x.column_stride, x.batch_stride
    return found
