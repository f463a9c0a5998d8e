"""What every kernel does with a tile: find it, read its side inputs, and write its outputs by pointer.

Gluon kernels call these too, so nothing here creates a tensor that would need a layout. `m` and `n` are
the tile's row and column numbers, and may run past M and N. `top` is its first row. Counted in the
subtiles that a kernel finishes at a time, it lies at `i` and `j`.
"""

import triton
import triton.language as tl

from fusepass.triton_kernels.codegen import steps

BAND = tl.constexpr(8)


@triton.jit
def position(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """A tile's row and column among the tiles. Walking a band of rows at a time keeps the operands in L2."""
    per_band = BAND * ((N - 1) // BLOCK_N + 1)
    first = tile // per_band * BAND
    height = min((M - 1) // BLOCK_M + 1 - first, BAND)
    return first + tile % per_band % height, tile % per_band // height


@triton.jit
def offset(index: tl.tensor, WIRING: tl.constexpr) -> tl.tensor:
    """An index in a type that can be multiplied by a stride."""
    return tl.cast(index, tl.int64) if WIRING.int64 else index


@triton.jit
def read(
    side: tl.tuple,
    top: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    KIND: tl.constexpr,
) -> tl.tensor:
    """A side input's part of the tile, as stored, in a shape that broadcasts. Past the edge it is junk."""
    if KIND == "unread":
        x = n
    elif KIND == "scalar":
        x = tl.load(side.pointer)
    elif KIND == "row":
        x = tl.load(side.pointer + n * side.column_stride, n < N)[None, :]
    elif KIND == "one group":
        x = tl.load(
            side.pointer + (top // side.group_rows * side.row_stride + n * side.column_stride), n < N
        )[None, :]
    elif KIND == "column":
        x = tl.load(side.pointer + m * side.row_stride, m < M)[:, None]
    elif KIND == "labels":
        # In a chunk of the classes, a label that belongs to the next chunk may lie in the tile's overhang.
        labels = tl.load(side.pointer + m * side.row_stride, m < M)
        x = tl.cast(tl.where(labels < N, labels, -1), n.dtype)[:, None] == n[None, :]
    elif KIND == "seed":
        x = steps.uniform(tl.load(side.pointer), (m[:, None] * N + n[None, :]).to(tl.uint32))
    else:
        rows = m // side.group_rows if KIND == "groups" else m
        at = rows[:, None] * side.row_stride + n[None, :] * side.column_stride
        x = tl.load(side.pointer + at, (m[:, None] < M) & (n[None, :] < N))
    return x


@triton.jit
def write_all(
    outputs: tl.tuple,
    results: tl.tuple,
    i: tl.tensor,
    j: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    WIRING: tl.constexpr,
) -> None:
    """Writes the outputs that go by pointer. A reduction writes one row of its partial results."""
    for o in tl.static_range(len(outputs)):
        # The right half's alignment follows from what the compiler knows of N.
        first = outputs[o] + (1 if WIRING.interleaved else N) if WIRING.places[o] else outputs[o]
        at_column = 2 * n if WIRING.interleaved and WIRING.parts[o] == 2 else n
        if WIRING.outputs[o] == "colsum":
            x = tl.where(m[:, None] < M, results[o], 0.0) if WIRING.ragged else results[o]
            tl.store(first + i * WIRING.parts[o] * N + at_column, tl.sum(x, 0), n < N)
        elif WIRING.outputs[o] == "pick":
            picked = tl.sum(results[o], 1)
            tl.store(first + m, picked, (m < M) & (picked != 0))
        elif WIRING.outputs[o] == "rowsum":
            _write_partial(first, tl.sum(_inside(results[o], n, N, 0.0, WIRING), 1), j, m, n, M, N)
        elif WIRING.outputs[o] == "rowmax":  # with the rowsumexp that follows it
            x = _inside(results[o], n, N, -float("inf"), WIRING)
            maximum = tl.max(x, 1)
            shifted = x - finite(maximum)[:, None]
            _write_partial(first, maximum, j, m, n, M, N)
            _write_partial(outputs[o + 1], tl.sum(tl.exp(shifted), 1), j, m, n, M, N)
        elif WIRING.outputs[o] == "store" and WIRING.slots[o] < 0:
            x = steps.narrow(results[o], outputs[o].dtype.element_ty)
            at = m[:, None] * WIRING.parts[o] * N + at_column[None, :]
            tl.store(first + at, x, (m[:, None] < M) & (n[None, :] < N))


@triton.jit
def finite(maximum: tl.tensor) -> tl.tensor:
    """What a subtile is shifted by. It may be all -inf, where its row is not."""
    return tl.where(tl.abs(maximum) == float("inf"), 0.0, maximum)


@triton.jit
def _inside(x: tl.tensor, n: tl.tensor, N: tl.tensor, OTHER: tl.constexpr, WIRING: tl.constexpr) -> tl.tensor:
    return tl.where(n[None, :] < N, x, OTHER) if WIRING.ragged_columns else x


@triton.jit
def _write_partial(
    partials: tl.tensor, x: tl.tensor, j: tl.tensor, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor
) -> None:
    # The last subtile of a tile may lie wholly past the edge.
    tl.store(partials + j * M + m, x, m < tl.where(j * n.shape[0] < N, M, 0))


@triton.jit
def finish(
    accs: tl.tuple,
    sides: tl.tuple,
    side_gemm: tl.tuple,
    outputs: tl.tuple,
    i: tl.tensor,
    j: tl.tensor,
    top: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    WIRING: tl.constexpr,
) -> None:
    """Reads the sides, runs the epilogue and writes its outputs. `side_gemm` has the side products."""
    values: tl.tuple = ()
    for s in tl.static_range(len(sides)):
        if WIRING.sides[s] == "left":
            values += (side_gemm[s],)
        else:
            values += (steps.widen(read(sides[s], top, m, n, M, N, tl.constexpr(WIRING.sides[s]))),)
    write_all(outputs, EPILOGUE(accs, values), i, j, m, n, M, N, WIRING)
