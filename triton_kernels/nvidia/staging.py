"""Decides which of an epilogue's tiles pass through the Hopper kernel's shared memory, to move by TMA.

What does not fit is read or written by pointer, so the kernel serves every epilogue.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from fusepass.epilogue.kinds import MATRIX, STORE
from fusepass.runtime.problem import Matrix, Problem
from fusepass.triton_kernels.common.arguments import places

# Tensor maps are separate arguments, because Triton 3.6 cannot launch a tuple of them.
LOAD_SLOTS, STORE_SLOTS = 2, 3
# Bytes for each element of a half tile. 4 leave room for five pipeline stages, and 6 for four.
ROOMY, LIMIT = 4, 6


@dataclass(frozen=True)
class Staging:
    """Each buffer holds half a tile. The kernel takes this as a constant."""

    loads: tuple[int, ...]  # side inputs
    stores: tuple[int, ...]  # outputs
    slots: tuple[int, ...]  # for each side input, its place in `loads`, or -1
    in_place: int  # this many stores, the first ones, overwrite their load and need no buffer of their own
    ahead: int  # the halves that load during the product. If only one, the second then takes its buffer.
    buffers: int  # of a store that is not in place
    roomy: bool


def staging_for(problem: Problem) -> Staging:
    outputs = tma_stores(problem)
    tiles = {
        index: matrix
        for index, (kind, matrix) in enumerate(zip(problem.bound.epilogue.sides, problem.sides, strict=True))
        if kind is MATRIX and matrix.suits_tma and matrix.dtype.itemsize <= 2
    }
    pairs = _pairs(tiles, outputs)
    loads, stores = [load for load, _ in pairs] or list(tiles)[:1], [store for _, store in pairs]
    # Two whole tiles, as in a gated backward, would leave the operands only three stages.
    ahead = 1 if len(pairs) == 2 else 2
    # A gated op's tile has half the columns.
    roomy, limit = ROOMY * problem.products, LIMIT * problem.products
    used = sum(ahead * tiles[index].dtype.itemsize for index in loads)
    for chosen, matrices, slots, buffers in (
        (stores, outputs, STORE_SLOTS, 1),
        (loads, tiles, LOAD_SLOTS, ahead),
    ):
        for index, matrix in matrices.items():
            size = buffers * matrix.dtype.itemsize
            if index not in chosen and len(chosen) < slots and used + size <= limit:
                chosen.append(index)
                used += size
    if not pairs:
        stores.reverse()  # a slope follows its activation's value, and sending it first spills less
    # With two stores or more, each drains while the next is written. A lone one alternates two buffers.
    buffers = 2 if len(stores) == 1 and not loads else 1
    slots_of_sides = tuple(
        loads.index(index) if index in loads else -1 for index in range(len(problem.sides))
    )
    return Staging(tuple(loads), tuple(stores), slots_of_sides, len(pairs), ahead, buffers, used <= roomy)


def tma_stores(problem: Problem) -> dict[int, Matrix]:
    """The outputs worth staging in shared memory. fp32 fills whole sectors straight from registers.

    Half of a result is a matrix of its own, so TMA clips it at N. It suits TMA only if N elements are a
    multiple of 16 bytes, and then the right half is aligned too.
    """
    outputs = zip(problem.bound.epilogue.outputs, problem.bound.output_dtypes, places(problem), strict=True)
    stores = {
        index: Matrix.dense(dtype, problem.rows, place.parts * problem.n)._replace(columns=problem.n)
        for index, (output, dtype, place) in enumerate(outputs)
        if output.kind is STORE
    }
    return {
        index: matrix for index, matrix in stores.items() if matrix.suits_tma and matrix.dtype.itemsize <= 2
    }


def _pairs(tiles: Mapping[int, Matrix], outputs: Mapping[int, Matrix]) -> list[tuple[int, int]]:
    """Side inputs, each with an output that can take over its buffer."""
    taken: dict[int, int] = {}
    for load, store in itertools.product(tiles, outputs):
        if tiles[load].dtype == outputs[store].dtype and load not in taken and store not in taken.values():
            taken[load] = store
    return list(taken.items())[:LOAD_SLOTS]
