"""What the portable kernel needs for more than a plain product: groups, side products and int8 weights."""

from dataclasses import dataclass

import triton
import triton.language as tl

from fusepass.epilogue.kinds import INDICES, LEFT
from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.codegen import steps

SIDE_GEMM_DEPTH = tl.constexpr(32)


@dataclass(frozen=True)
class Products:
    """The kernel takes this as a constant."""

    # The number of that side input, or -1.
    gather: int
    row_ends: int
    depth_ends: int
    groups: int
    padded_groups: int  # a power of two, with room for the rows after the last group
    depths: tuple[int, ...]  # for each side input, that of its side product, or 0
    fp32_precision: str
    scales: tuple[tuple[int, ...], ...]  # for each weight, as `Epilogue.scales_of`
    block: tuple[int, int]  # as in `Int8`


def products_of(problem: Problem, fp32_precision: str) -> Products:
    epilogue, kinds = problem.bound.epilogue, problem.bound.epilogue.sides
    gather, row_ends, depth_ends = (kinds.index(kind) if kind in kinds else -1 for kind in INDICES)
    groups = problem.groups if epilogue.has_ends else 0
    depths = tuple(x.columns if kind is LEFT else 0 for kind, x in zip(kinds, problem.sides, strict=True))
    padded = max(1 << groups.bit_length(), 2)
    scales = tuple(tuple(epilogue.scales_of(weight)) for weight in range(problem.products))
    block = epilogue.int8.block if epilogue.int8 else (0, 0)
    return Products(gather, row_ends, depth_ends, groups, padded, depths, fp32_precision, scales, block)


@triton.jit
def dequantised(
    w: tl.tensor,
    x: tl.tensor,
    sides: tl.tuple,
    place: tl.tuple,
    PRODUCTS: tl.constexpr,
    WEIGHT: tl.constexpr,
    EVEN_K: tl.constexpr,
) -> tl.tensor:
    """A weight's tile in the dtype of `x`. `place` has its first row and column, and then K and N."""
    if len(PRODUCTS.scales[WEIGHT]) > 0:
        w = w.to(tl.float32)
        if len(PRODUCTS.scales[WEIGHT]) > 1:
            w -= _spread(sides[PRODUCTS.scales[WEIGHT][1]], w, place, PRODUCTS)
        w *= _spread(sides[PRODUCTS.scales[WEIGHT][0]], w, place, PRODUCTS)
        if not EVEN_K:  # padding less its zero point may round to infinity, and 0 times that is NaN
            w = tl.where(tl.arange(0, w.shape[0])[:, None] < place[2] - place[0], w, 0.0)
    return w if w.dtype == x.dtype else steps.narrow(w, x.dtype)


@triton.jit
def _spread(side: tl.tuple, w: tl.tensor, place: tl.tuple, PRODUCTS: tl.constexpr) -> tl.tensor:
    """The scale or the zero point of each weight in the tile."""
    k, k_inside = _blocks(place[0], place[2], w.shape[0], tl.constexpr(PRODUCTS.block[0]))
    n, n_inside = _blocks(place[1], place[3], w.shape[1], tl.constexpr(PRODUCTS.block[1]))
    at = k[:, None] * side.row_stride + n[None, :] * side.column_stride
    x = steps.widen(tl.load(side.pointer + at, k_inside[:, None] & n_inside[None, :], 0.0))
    x = x[:, None, :, None].broadcast_to(
        k.shape[0], w.shape[0] // k.shape[0], n.shape[0], w.shape[1] // n.shape[0]
    )
    return x.reshape(w.shape)


@triton.jit
def _blocks(first: tl.tensor, size: tl.tensor, TILE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """Cuts a tile's side into equal runs, each within one block. Gives the blocks, and which exist."""
    RUN: tl.constexpr = (TILE | BLOCK) & -(TILE | BLOCK)  # their gcd, since TILE is a power of two
    starts = tl.arange(0, TILE // RUN) * RUN
    if BLOCK > 0:
        starts = (first + starts) // BLOCK
    return starts, starts * BLOCK < size


@triton.jit
def _larger(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y)


@triton.jit
def _edges(ends: tl.tuple, g: tl.tensor, size: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tensor:
    """Where the groups `g` end. Whatever the tensor holds, that is in order and at most `size`."""
    x = tl.load(ends.pointer + g * ends.column_stride, (g >= 0) & (g < PRODUCTS.groups), 0)
    x = tl.where(g < PRODUCTS.groups, tl.minimum(tl.maximum(x, 0), size), size)
    return tl.associative_scan(x, 0, _larger)


@triton.jit
def rows_of_tile(
    ends: tl.tuple, i: tl.tensor, M: tl.tensor, BLOCK_M: tl.constexpr, PRODUCTS: tl.constexpr
) -> tl.tuple:
    """The group and first row of the i-th row of tiles, and the group's end. Past the last, all are 0."""
    g = tl.arange(0, PRODUCTS.padded_groups)
    starts, stops = _edges(ends, g - 1, M, PRODUCTS), _edges(ends, g, M, PRODUCTS)
    counts = (stops - starts + BLOCK_M - 1) // BLOCK_M
    own = i - (tl.cumsum(counts, 0) - counts)
    is_mine = (own >= 0) & (own < counts)
    return _pick(g, is_mine), _pick(starts + own * BLOCK_M, is_mine), _pick(stops, is_mine)


@triton.jit
def depth_of_matrix(ends: tl.tuple, matrix: tl.tensor, K: tl.tensor, PRODUCTS: tl.constexpr) -> tl.tuple:
    """Where its part of the depth starts, and how long it is."""
    g = tl.arange(0, PRODUCTS.padded_groups)
    stops = _edges(ends, g, K, PRODUCTS)
    start = _pick(stops, g == matrix - 1)
    return start, _pick(stops, g == matrix) - start


@triton.jit
def _pick(x: tl.tensor, is_mine: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(is_mine, x, 0), 0)


@triton.jit
def multiplied_out(
    sides: tl.tuple, m: tl.tensor, n: tl.tensor, k: tl.tensor, PRODUCTS: tl.constexpr
) -> tl.tuple:
    """For each side input that is a left factor, its product's tile. `k` counts the first depths."""
    found: tl.tuple = ()
    for s in tl.static_range(len(sides)):
        if PRODUCTS.depths[s] > 0:
            found += (
                _side_gemm(sides[s], sides[s + 1], m, n, k, tl.constexpr(PRODUCTS.depths[s]), PRODUCTS),
            )
        else:
            found += (n,)  # never read
    return found


@triton.jit
def _side_gemm(
    left: tl.tuple,
    right: tl.tuple,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    K: tl.constexpr,
    PRODUCTS: tl.constexpr,
) -> tl.tensor:
    PRECISION: tl.constexpr = PRODUCTS.fp32_precision if left.pointer.dtype.element_ty == tl.float32 else None
    acc = tl.zeros((m.shape[0], n.shape[0]), tl.float32)
    for done in range(0, K, SIDE_GEMM_DEPTH):
        at, inside = done + k, k < K - done
        x = tl.load(
            left.pointer + (m[:, None] * left.row_stride + at[None, :] * left.column_stride),
            inside[None, :],
            0.0,
        )
        w = tl.load(
            right.pointer + (at[:, None] * right.row_stride + n[None, :] * right.column_stride),
            inside[:, None],
            0.0,
        )
        acc = steps.dot(x, w, acc, PRECISION)
    return acc
