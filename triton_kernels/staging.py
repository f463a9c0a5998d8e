"""Decides which of an epilogue's tiles pass through the Hopper kernel's shared memory, to move by TMA.

What does not fit is read or written by pointer, so the kernel serves every epilogue.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusepass.triton_kernels.arguments import STORE_SLOTS, tma_stores
from fusepass.triton_kernels.problem import Problem

LOAD_SLOTS = 2
# Bytes for each element of a half tile. 4 leave room for five pipeline stages, and 6 for four.
ROOMY, LIMIT = 4, 6


@dataclass(frozen=True)
class Staging:
    """A loaded side has a buffer for each half of the tile. The kernel takes this as a constant."""

    loads: tuple[int, ...]  # side inputs
    stores: tuple[int, ...]  # outputs
    slots: tuple[int, ...]  # for each side input, its place in `loads`, or -1
    in_place: bool  # whether the first store overwrites the first load, and needs no buffer of its own
    buffers: int  # of any other store
    roomy: bool


def staging_for(problem: Problem) -> Staging:
    outputs = tma_stores(problem)
    tiles = {
        index: matrix
        for index, (kind, matrix) in enumerate(zip(problem.bound.epilogue.sides, problem.sides, strict=True))
        if kind == "tile" and matrix.suits_tma and matrix.dtype.itemsize <= 2
    }
    pairs = [([s], [o]) for s in tiles for o in outputs if tiles[s].dtype == outputs[o].dtype]
    loads, stores = pairs[0] if pairs else (list(tiles)[:1], [])
    used = sum(2 * tiles[index].dtype.itemsize for index in loads)
    for chosen, matrices, slots, buffers in (
        (stores, outputs, STORE_SLOTS, 1),
        (loads, tiles, LOAD_SLOTS, 2),
    ):
        for index, matrix in matrices.items():
            if (
                index not in chosen
                and len(chosen) < slots
                and used + buffers * matrix.dtype.itemsize <= LIMIT
            ):
                chosen.append(index)
                used += buffers * matrix.dtype.itemsize
    if not pairs:
        stores.reverse()  # a slope follows its activation's value, and sending it first spills less
    # With two stores or more, each drains while the next is written. A lone one alternates two buffers.
    buffers = 2 if len(stores) == 1 and not loads else 1
    places = tuple(loads.index(index) if index in loads else -1 for index in range(len(problem.sides)))
    return Staging(tuple(loads), tuple(stores), places, bool(pairs), buffers, used <= ROOMY)
