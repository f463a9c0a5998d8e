"""Runs a product with row reductions a few columns at a time, so that its whole result never exists."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.kinds import LEFT, MATRIX, RIGHT, ROW
from fusepass.epilogue.products import as_rows
from fusepass.epilogue.program import Epilogue

# A kernel keeps the product in registers. A library writes it in fp32 too, so its chunks are narrower.
PARTS, PARTS_UNFUSED = 8, 32
# In elements. A GPU needs more of them than a CPU does to outlast the launches.
SMALLEST_ON_GPU, SMALLEST = 2**23, 2**16
LARGEST = 2**28
TILE_COLUMNS, ALIGNED_COLUMNS = 256, 64


def column_chunks(a: torch.Tensor, columns: int, parts: int) -> list[slice]:
    rows = max(a.shape[:-1].numel(), 1)
    width = max(
        min(columns // parts, LARGEST // rows), (SMALLEST_ON_GPU if a.is_cuda else SMALLEST) // rows, 1
    )
    edges = list(range(0, columns, width + -width % TILE_COLUMNS))
    return between(*edges, *[aligned(columns)] * (len(edges) > 1), columns)


def aligned(columns: int) -> int:
    """Rows of an odd length, as with 50,257 classes, would slow TMA and cuBLAS down for a whole chunk."""
    return columns - columns % ALIGNED_COLUMNS


def between(*edges: int) -> list[slice]:
    return [slice(*pair) for pair in itertools.pairwise(sorted(set(edges)))]


def in_columns(epilogue: Epilogue, sides: Sequence[torch.Tensor], chunk: slice) -> list[torch.Tensor]:
    return [kind.in_columns(x, chunk) for kind, x in zip(epilogue.sides, sides, strict=True)]


def in_rows(epilogue: Epilogue, sides: Sequence[torch.Tensor], chunk: Any, rows: int) -> list[torch.Tensor]:
    """`chunk` is a slice of the rows, or their numbers."""
    return [kind.in_rows(x, chunk, rows) for kind, x in zip(epilogue.sides, sides, strict=True)]


class Buffer:
    """Memory that one chunk after another is written to. On a CPU, new pages for each would cost time."""

    def __init__(self, like: torch.Tensor, dtype: torch.dtype) -> None:
        self._memory = like.new_empty(0, dtype=dtype)

    def matrix(self, rows: int, columns: int) -> torch.Tensor:
        if len(self._memory) < rows * columns:
            self._memory = self._memory.new_empty(rows * columns)
        return self._memory[: rows * columns].view(rows, columns)


@functools.lru_cache(maxsize=256)
def reading_tiles(bound: Bound) -> Bound:
    """For a pointwise kernel, which takes the side inputs as `multiplied_out` gives them."""
    kinds = tuple({LEFT: MATRIX, RIGHT: ROW}.get(kind, kind) for kind in bound.epilogue.sides)
    dtypes = (
        wide(x) if kind is LEFT else x
        for x, kind in zip(bound.side_dtypes, bound.epilogue.sides, strict=True)
    )
    return replace(bound, epilogue=replace(bound.epilogue, sides=kinds), side_dtypes=tuple(dtypes))


def multiplied_out(
    epilogue: Epilogue,
    sides: Sequence[torch.Tensor],
    buffers: dict[int, Buffer],
    multiply_into: Callable[..., None],
) -> list[torch.Tensor]:
    """With each side product in the place of its left factor, and one unread row in that of its right."""
    found = with_empty_tiles(epilogue, sides, buffers)
    for at in epilogue.sides_of(LEFT):
        multiply_into(found[at], as_rows(sides[at]), sides[at + 1], False)
    return found


def with_empty_tiles(
    epilogue: Epilogue, sides: Sequence[torch.Tensor], buffers: dict[int, Buffer]
) -> list[torch.Tensor]:
    """As `multiplied_out`, before anything is multiplied. The side inputs may be fake."""
    found = list(sides)
    for at in epilogue.sides_of(LEFT):
        left, right = as_rows(sides[at]), sides[at + 1]
        tile = buffers.setdefault(at, Buffer(left, wide(left.dtype))).matrix(len(left), right.shape[1])
        found[at : at + 2] = tile, right.new_empty(()).expand(right.shape[1])
    return found


def wide(dtype: torch.dtype) -> torch.dtype:
    """That of a partial sum."""
    return torch.float32 if dtype.itemsize == 2 else dtype
