"""The CPU's algorithms, and what is expected of them before they are timed.

Which of its kernels runs, and in which blocks, the C++ chooses at each call: see source/gemm.cpp.
"""

import math
from typing import NamedTuple

import torch

from fusepass.cpu_kernels.machine import Machine, Unit
from fusepass.epilogue.kinds import LEFT
from fusepass.runtime.dispatch.cases import is_bare
from fusepass.runtime.problem import Problem
from fusepass.runtime.target import Heuristic

KERNELS = "tiles", "few-rows"  # in the order of their bits in source/call.h
COMPOSITES = "attention", "siblings", "chain"


class Algo(NamedTuple):
    kernels: tuple[str, ...]  # those that a call may take

    def __str__(self) -> str:
        return " or ".join(self.kernels) or "PyTorch's product + pointwise"

    @property
    def is_library(self) -> bool:
        return not self.kernels

    @property
    def parts(self) -> tuple["Algo", ...]:
        return tuple(Algo((name,)) for name in self.kernels)


EITHER, LIBRARY = Algo(KERNELS), Algo(())
TILES, FEW_ROWS = EITHER.parts

_MOST_FEW_ROWS = 64  # where `few-rows` has to do without `tiles`
_TINY = 2**18  # multiplications, which take less time than PyTorch needs to start a product
_PAST_THE_CACHE = 2**21  # elements of a result, of which unfused code holds several
_LIKE_A_HEAD = 2**24  # elements of a product's largest matrix
_SHORT_SIDE = 512  # an untuned library is slowest where the rows or the columns are at most this many
_HAS_16_BITS = "this CPU has 16-bit arithmetic, which PyTorch's product uses and the fused kernel does not"


def kernels(problem: Problem) -> list[Algo]:
    """The later ones are for when a kernel has failed or is turned off."""
    if _has_other_factors(problem):
        return []
    # `few-rows` reads a weight where it lies, so its columns or its rows must be contiguous.
    if not all(1 in (weight.row_stride, weight.column_stride) for weight in problem.operands[1:]):
        return [TILES]
    return [EITHER, TILES, *[FEW_ROWS] * (problem.rows // problem.groups <= _MOST_FEW_ROWS)]


def multiplied_in(problem: Problem) -> torch.dtype:
    return torch.int8 if problem.bound.epilogue.is_integer else problem.bound.dtype


def element_of(problem: Problem) -> torch.dtype:
    """The dtype of floats that its driver is compiled for. That of int8 needs one only for side products."""
    return torch.bfloat16 if problem.bound.epilogue.is_integer else problem.bound.dtype


def _has_other_factors(problem: Problem) -> bool:
    factors = (problem.sides[at].dtype for at in problem.bound.epilogue.sides_of(LEFT))
    return any(dtype not in (element_of(problem), torch.float32) for dtype in factors)


def heuristic(problem: Problem, machine: Machine) -> Heuristic:
    dtype, size = problem.bound.dtype, problem.size
    if _has_other_factors(problem):
        return Heuristic(
            "an adapter is in 16 bits of another kind than its layer; use one dtype, or float32", is_sure=True
        )
    if size.rows * size.n * size.k <= _TINY:
        return Heuristic(is_sure=True)
    if problem.bound.epilogue.is_integer:
        # PyTorch's product writes int32 for others to scale, and without VNNI it is a plain loop.
        return Heuristic(is_sure=machine.int8_unit is not Unit.AMX_INT8)
    lacks_arithmetic = machine.unit_for(dtype) is Unit.VECTOR and machine.multiplies_in_16_bits(dtype)
    if problem.bound.epilogue.int8:  # unfused code writes the whole weight out as floats at each call
        return Heuristic(is_sure=not lacks_arithmetic)
    has_slow_library = machine.has_slow_library and dtype == torch.float32
    if machine.unit_for(dtype) is Unit.DOT and _gains_unseen(problem, machine):
        return Heuristic(is_sure=True)
    if machine.unit_for(dtype) is not Unit.VECTOR:
        dtype = torch.float32  # as there, the kernel has the same arithmetic as PyTorch's product
    elif lacks_arithmetic:
        return Heuristic(_HAS_16_BITS)
    if size.n < (8 if dtype == torch.float32 else 2):
        return Heuristic(f"at {size} the result is too narrow for the fused kernel's vectors", is_sure=True)
    if dtype != torch.float32:  # PyTorch's product then takes up to a hundred times as long
        return Heuristic(is_sure=True)
    is_summed = LEFT in problem.bound.epilogue.sides and size.rows * size.n >= _PAST_THE_CACHE
    # Timed at a smaller size, a sum saves no trip to memory.
    if has_slow_library and (is_summed or (machine.library_lacks_vectors and size.batch == 1)):
        return Heuristic(is_sure=True)
    # Timed at a typical number of rows it ties with MKL, which is far slower once a request has few.
    is_layer = size.batch == 1 and size.k_major and not size.groups and min(size.n, size.k) >= 64
    if has_slow_library and is_layer and problem.has_typical_rows:
        return Heuristic(is_sure=True)
    is_long = is_bare(problem.bound.epilogue) and min(problem.m, size.n) > _SHORT_SIDE
    if has_slow_library and (size.groups or (size.batch == 1 and not is_long)):
        return Heuristic()
    return Heuristic(
        f"at {size} PyTorch's product may gain more than fusing saves, and it could not be timed"
    )


def _gains_unseen(problem: Problem, machine: Machine) -> bool:
    """For bf16 on AVX-512, where a timing of the bare products shows a tie and misses what decides."""
    shortest, *longer = sorted((problem.m, problem.size.n, problem.size.k))
    # It would shrink a head's product until that fits the cache, and miss PyTorch's page faults.
    if shortest >= 128 and math.prod(longer) >= _LIKE_A_HEAD:
        return True
    # It sees neither the links between layers, nor the copies of their weights that autocast would make.
    is_layer = problem.m >= 128 or all(weight.row_stride == 1 for weight in problem.operands[1:])
    is_amd = machine.library_lacks_vectors  # on Intel's CPUs these instructions are slower, and not measured
    return is_amd and is_layer and problem.size.batch == 1 and min(problem.size.n, problem.size.k) >= 64


def attention_heuristic(problem: Problem, machine: Machine) -> Heuristic:
    dtype = problem.bound.dtype
    if machine.unit_for(dtype) is Unit.VECTOR and machine.multiplies_in_16_bits(dtype):
        return Heuristic(_HAS_16_BITS)
    is_widened = machine.unit_for(dtype) is Unit.VECTOR and dtype != torch.float32
    return Heuristic(is_sure=is_widened or machine.library_lacks_vectors)
