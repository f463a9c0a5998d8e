"""Cuts a product into blocks that fit the caches and keep every thread busy.

How the depth is cut fixes the order of every sum, so that depends on neither the threads nor the epilogue.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fusepass.cpu_kernels.machine import Machine, Unit
from fusepass.epilogue.kinds import LEFT
from fusepass.runtime.problem import Problem

# The C++ is compiled with these three.
DEEPEST_BLOCK = 384  # a tile's rows then take under half of a small L1
SUMMED_ROWS = 48  # of one partial column sum; no block of rows may cut one
WIDEST_REDUCED = 768  # the columns of a block whose rows are reduced

_FEW_ROWS = 32  # of a group at a time
_L2_SHARE = 0.57  # what a packed block of the weight may take
_WIDEST = 384  # keeps a strip of sums near L1
_TALLEST = 1536
_TALLEST_WITH_FURTHER = 384  # whose sums wait for a whole piece
_KEPT_BYTES = 3 * 2**20  # of one thread's copied rows and unfinished sums, which wait in L3
# With fewer multiplications for each, threads cost more to wake than they save.
_THREAD_WORK = 2**17
_THREAD_ELEMENTS = 2**14


class Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    piece_columns: int  # those whose weight is packed, and that are finished, at a time
    threads: int


class Tiling(NamedTuple):
    """What suits the unit that does the arithmetic."""

    multiples: tuple[int, int, int]  # of a block's rows, columns and depth
    deepest: int
    itemsize: int  # of the copies
    # Packing a weight costs as much as this many more rows, and copying rows as this many more columns.
    packing_rows: int
    copying_columns: int
    transposing_columns: int


# A strip has 32 rows. The faster the arithmetic, the more copying costs beside it.
_IN_BF16 = {
    Unit.AMX: Tiling((2 * SUMMED_ROWS, 32, 32), 768, 2, 100, 50, 100),
    Unit.DOT: Tiling((2 * SUMMED_ROWS, 32, 32), 768, 2, 16, 8, 24),
}


def tiling_for(machine: Machine, dtype: torch.dtype) -> Tiling:
    if (unit := machine.unit_for(dtype)) is not Unit.VECTOR:
        return _IN_BF16[unit]
    return Tiling((SUMMED_ROWS, machine.vectors.tile_columns, 16), DEEPEST_BLOCK, 4, 12, 6, 20)


def parts(size: int, part: int) -> int:
    return -(-size // part)


def _even(size: int, count: int, multiple: int) -> int:
    """The size of each of `count` parts."""
    return parts(parts(size, count), multiple) * multiple


def _at_most(size: int, largest: int, multiple: int) -> int:
    return _even(size, parts(size, max(largest // multiple, 1) * multiple), multiple)


def _busy_threads(problem: Problem, threads: int) -> int:
    # Few rows wait for the weight, as if there were more of them.
    work = problem.batch * max(problem.height, 4) * problem.products * problem.columns * (problem.depth + 16)
    return max(min(threads, work // _THREAD_WORK), 1)


def for_tiles(problem: Problem, machine: Machine, threads: int) -> Blocks:
    tiling = tiling_for(machine, problem.bound.dtype)
    (strips, tile, steps), threads = tiling.multiples, _busy_threads(problem, threads)
    depth = _at_most(problem.depth, tiling.deepest, steps)
    copy_bytes = tiling.itemsize * depth  # of one row, or of one column
    widest = min(int(_L2_SHARE * machine.l2_bytes) // copy_bytes, _WIDEST) // problem.products
    widest = max(widest // tile, 1) * tile
    batch, height = problem.groups, parts(problem.rows, problem.groups)
    copying = tiling.copying_columns if problem.operands[0].column_stride == 1 else tiling.transposing_columns

    def cut(rows: int, columns: int) -> Blocks:
        piece = _at_most(columns, widest, tile)
        return Blocks(rows, parts(columns, piece) * piece, depth, piece, threads)

    def fits(blocks: Blocks) -> bool:
        waiting = 4 * problem.products * blocks.columns * (depth < problem.depth)
        return blocks.columns == blocks.piece_columns or blocks.rows * (copy_bytes + waiting) <= _KEPT_BYTES

    def time(blocks: Blocks) -> int:
        count = batch * parts(height, blocks.rows) * parts(problem.columns, blocks.columns)
        rows, columns = min(blocks.rows, height), min(blocks.columns, problem.columns)
        return parts(count, threads) * (rows + tiling.packing_rows) * (problem.products * columns + copying)

    tallest = (_TALLEST_WITH_FURTHER,) if LEFT in problem.bound.epilogue.sides else (_TALLEST, _TALLEST // 2)
    # A group may have any number of rows, and its weight is packed once if they fit one block.
    heights = [_TALLEST // 2] if batch > problem.batch else _sizes(height, tallest, strips, threads)
    widths = _sizes(problem.columns, (widest, 2 * widest, 4 * widest), tile, threads)
    return min(filter(fits, itertools.starmap(cut, itertools.product(heights, widths))), key=time)


def _sizes(size: int, limits: Sequence[int], multiple: int, threads: int) -> list[int]:
    """Of the fewest parts within each limit, and of a few more parts, which may suit the threads better."""
    extras = sorted({0, 1, threads // 4, threads // 2, threads - 1})
    return list(
        dict.fromkeys(_even(size, parts(size, limit) + more, multiple) for limit in limits for more in extras)
    )


def for_few_rows(problem: Problem, threads: int) -> Blocks:
    threads = _busy_threads(problem, threads)
    # A contiguous column of the weight streams best whole. Contiguous rows add to sums that must stay in L1.
    depth = _at_most(problem.depth, 4096, 32)
    height = min(problem.height, _FEW_ROWS) if problem.groups > problem.batch else problem.height
    widest = 4096 // height
    widest = min(widest, WIDEST_REDUCED) if problem.bound.epilogue.reduces_rows else widest
    across = parts(parts(problem.columns, widest) * problem.batch, threads) * threads // problem.batch
    columns = _even(problem.columns, across, 48)
    return Blocks(height, columns, depth, columns, threads)


def for_pointwise(problem: Problem, threads: int) -> Blocks:
    threads = max(min(threads, problem.rows * problem.columns // _THREAD_ELEMENTS), 1)
    columns = _at_most(problem.columns, WIDEST_REDUCED if problem.bound.epilogue.reduces_rows else 4096, 16)
    return Blocks(SUMMED_ROWS * parts(256, columns), columns, 0, columns, threads)
