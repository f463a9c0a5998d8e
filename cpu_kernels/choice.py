"""Picks a product's route, and says whether it beats Inductor. docs/performance.md has the measurements."""

import enum

import torch

from fusepass.cpu_kernels.machine import NEON, Machine
from fusepass.epilogue.bind import Bound
from fusepass.runtime.problem import Problem, Size


class Route(enum.IntEnum):
    """The kernels' are numbered as in source/product.cpp."""

    TILES = 0
    FEW_ROWS = 1
    LIBRARY = 2

    @property
    def is_library(self) -> bool:
        return self is Route.LIBRARY


# Up to this many rows, reading the weight where it lies beats packing it: by columns, and by rows.
_FEW_BY_COLUMNS, _FEW_BY_ROWS = 32, 8

# A fused call costs about 20 microseconds in Python, which PyTorch spends on this many multiplications.
_LEAST_WORK, _LEAST_WORK_IN_16_BITS = 2**22, 2**18
# Narrower results fill too little of a vector.
_FEWEST_COLUMNS, _FEWEST_COLUMNS_IN_16_BITS = 8, 2
# Smaller matrices of an fp32 batch take longer to pack than to multiply.
_SMALLEST_MATRIX = 2**16
# Beside a tuned library the kernel only ties, so the pass that fusing saves must be a fair share.
_FEWEST_ROWS_BESIDE_TUNED, _DEEPEST_BESIDE_TUNED = 128, 1024
# Beside a slow one it gains on a bare fp32 product with a short side, unless storing takes most of the time.
_SHORT_SIDE, _SHALLOWEST_BARE = 512, 32
# Fewer logits stay in the caches.
_FEW_LOGITS = 2**20

SHORTEST_CHUNK = 256
DEEPEST_REPEATED = 128


def route(problem: Problem, machine: Machine) -> Route:
    return (
        Route.LIBRARY if _why_library(problem.bound.dtype, problem.size, machine) else kernel_route(problem)
    )


def kernel_route(problem: Problem) -> Route:
    weights = problem.operands[1:]
    if all(weight.row_stride == 1 for weight in weights):
        # Each dot product ends in a sum of lanes, which a shallow one cannot make up for.
        few = min(_FEW_BY_COLUMNS, max(problem.depth // 12, 2))
        return Route.FEW_ROWS if problem.height <= few else Route.TILES
    by_rows = all(weight.column_stride == 1 for weight in weights)
    return Route.FEW_ROWS if by_rows and problem.height <= _FEW_BY_ROWS else Route.TILES


def _why_library(dtype: torch.dtype, size: Size, machine: Machine) -> str | None:
    if machine.multiplies_in_16_bits(dtype):
        return "this CPU has 16-bit arithmetic, which PyTorch's product uses and the fused kernel does not"
    if _is_small(dtype, size):  # one call costs less than two
        return None
    if size.columns < (_FEWEST_COLUMNS if dtype == torch.float32 else _FEWEST_COLUMNS_IN_16_BITS):
        return f"at {size} the result is too narrow for the fused kernel's vectors"
    if dtype != torch.float32:
        return None
    if size.rows // size.batch * size.columns * size.depth < _SMALLEST_MATRIX:
        return f"at {size} each matrix is too small for the fused kernel"
    suits = size.rows >= _FEWEST_ROWS_BESIDE_TUNED and size.depth <= _DEEPEST_BESIDE_TUNED
    if not (suits or machine.has_slow_library):
        return f"at {size} PyTorch's product may gain more than fusing saves after it"
    return None


def _is_small(dtype: torch.dtype, size: Size) -> bool:
    weight = size.columns * size.depth
    if dtype == torch.float32:
        return max(size.rows, 4) * weight < _LEAST_WORK  # fewer rows wait for the weight just as long
    if size.rows == size.batch and size.k_major:  # the one case in 16 bits where PyTorch keeps up with memory
        return size.batch * weight < _LEAST_WORK
    return size.rows * weight < _LEAST_WORK_IN_16_BITS


def _why_not_taken(dtype: torch.dtype, size: Size, machine: Machine) -> str | None:
    if size.is_empty:
        return "the product is empty"
    if _is_small(dtype, size):
        return f"at {size} calling the fused kernel takes longer than it saves"
    if machine.vectors == NEON:
        return "the fused kernel's speed has not been measured on Arm"
    return _why_library(dtype, size, machine)


def why_slower(bound: Bound, size: Size, machine: Machine) -> str | None:
    if torch.float64 in (bound.dtype, *bound.side_dtypes):
        return "the kernels do not compute in float64"
    if bound.epilogue.needs_whole_rows and size.rows * size.columns < _FEW_LOGITS:
        return f"at {size} the logits stay in the cache, so fusing the head would only add calls"
    return _why_not_taken(bound.dtype, size, machine)


def speeds_up(dtype: torch.dtype, size: Size, machine: Machine) -> bool:
    if _why_not_taken(dtype, size, machine):
        return False
    suits = min(size.rows // size.batch, size.columns) <= _SHORT_SIDE and size.depth >= _SHALLOWEST_BARE
    return dtype.itemsize == 2 or (dtype == torch.float32 and suits and machine.has_slow_library)
