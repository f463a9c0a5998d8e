"""The CPU's routes, and what is expected of them before they are timed."""

import enum

import torch

from fusepass.cpu_kernels.machine import Machine, Unit
from fusepass.epilogue.kinds import LEFT
from fusepass.runtime.choosing.cases import is_bare
from fusepass.runtime.problem import Problem, Size
from fusepass.runtime.target import Prior


class Route(enum.Enum):
    """The kernels' are numbered as in source/product.cpp."""

    TILES = 0
    FEW_ROWS = 1
    LIBRARY = 2

    def __str__(self) -> str:
        return ("tiles", "few-rows", "PyTorch's product + pointwise")[self.value]

    @property
    def is_library(self) -> bool:
        return self is Route.LIBRARY

    def accepts(self, problem: Problem) -> bool:
        """`few-rows` reads a weight where it lies, so its columns or its rows must be contiguous."""
        is_contiguous = (1 in (weight.row_stride, weight.column_stride) for weight in problem.operands[1:])
        return not _has_other_factors(problem) and (self is not Route.FEW_ROWS or all(is_contiguous))


# Up to this many rows, reading the weight where it lies should beat packing it: by columns, and by rows.
_FEW_BY_COLUMNS, _FEW_BY_ROWS = 32, 8
_FEW_IN_BF16 = 8
# A fused call costs about 20 microseconds in Python, which PyTorch spends on this many multiplications.
_LEAST_WORK, _LEAST_WORK_IN_16_BITS = 2**22, 2**18
_PAST_THE_CACHE = 2**21  # elements of a result, of which unfused code holds several
_SHORT_SIDE = 512  # an untuned library is slowest where the rows or the columns are at most this many


def kernels(problem: Problem, machine: Machine) -> list[Route]:
    if all(weight.row_stride == 1 for weight in problem.operands[1:]):
        # Each dot product ends in a sum of lanes, which a shallow one cannot make up for.
        few = min(_FEW_BY_COLUMNS, max(problem.depth // 12, 2))
    else:
        few = _FEW_BY_ROWS
    if machine.unit_for(problem.bound.dtype) is not Unit.VECTOR:
        few = min(few, _FEW_IN_BF16)
    height = problem.rows // problem.groups
    routes = [Route.TILES, *[Route.FEW_ROWS] * (height <= 2 * few)]
    return [route for route in routes[:: -1 if height <= few else 1] if route.accepts(problem)]


def _has_other_factors(problem: Problem) -> bool:
    factors = (problem.sides[at].dtype for at in problem.bound.epilogue.sides_of(LEFT))
    return any(dtype not in (problem.bound.dtype, torch.float32) for dtype in factors)


def prior(problem: Problem, machine: Machine) -> Prior:
    dtype, size = problem.bound.dtype, problem.size
    if _has_other_factors(problem):
        return Prior(
            "an adapter is in 16 bits of another kind than its layer; use one dtype, or float32", is_sure=True
        )
    has_slow_library = machine.has_slow_library and dtype == torch.float32
    if machine.unit_for(dtype) is not Unit.VECTOR:
        dtype = torch.float32  # as there, the kernel has the same arithmetic as PyTorch's product
    elif machine.multiplies_in_16_bits(dtype):
        reason = "this CPU has 16-bit arithmetic, which PyTorch's product uses and the fused kernel does not"
        return Prior(reason, is_sure=_is_small(torch.float32, size))
    if _is_small(dtype, size):
        reason = f"at {size} calling the fused kernel takes longer than it saves"
        return Prior(reason, is_sure=True, is_small=True)
    if size.columns < (8 if dtype == torch.float32 else 2):
        return Prior(f"at {size} the result is too narrow for the fused kernel's vectors", is_sure=True)
    if dtype != torch.float32:  # PyTorch's product then takes up to a hundred times as long
        return Prior(is_sure=True)
    is_summed = LEFT in problem.bound.epilogue.sides and size.rows * size.columns >= _PAST_THE_CACHE
    if is_summed and has_slow_library:  # timed at a smaller size, it would save no trip to memory
        return Prior(is_sure=True)
    is_long = is_bare(problem.bound.epilogue) and min(problem.height, size.columns) > _SHORT_SIDE
    if has_slow_library and (size.groups or (size.batch == 1 and not is_long)):
        return Prior()
    return Prior(f"at {size} PyTorch's product may gain more than fusing saves, and it could not be timed")


def _is_small(dtype: torch.dtype, size: Size) -> bool:
    weight = size.columns * size.depth
    if dtype == torch.float32:
        return max(size.rows, 4) * weight < _LEAST_WORK  # fewer rows wait for the weight just as long
    if size.rows == size.batch and size.k_major:  # the one case in 16 bits where PyTorch keeps up with memory
        return size.batch * weight < _LEAST_WORK
    return size.rows * weight < _LEAST_WORK_IN_16_BITS
