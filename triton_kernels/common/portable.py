"""The pointer kernel: any size, stride and alignment, on any card from sm_80 and in the interpreter."""

import torch
import triton
import triton.language as tl

from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.codegen import steps
from fusepass.triton_kernels.common import launcher, tiles
from fusepass.triton_kernels.common.arguments import Launch, Strided, epilogue_arguments, strided
from fusepass.triton_kernels.common.cards import Card
from fusepass.triton_kernels.common.routes import Route


@triton.jit(do_not_specialize=["M"])
def fusepass_portable(
    a: Strided,
    b: Strided,
    c: Strided,
    batch_strides: tl.tuple,
    sides: tl.tuple,
    outputs: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    EPILOGUE: tl.constexpr,
    WIRING: tl.constexpr,
    PRECISION: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`c` is None unless the op is gated. In a batch, each operand has a stride and M is one matrix's."""
    tile, matrix = tiles.offset(tl.program_id(0), WIRING), 0
    if len(batch_strides) > 0:
        per_matrix = ((M - 1) // BLOCK_M + 1) * ((N - 1) // BLOCK_N + 1)
        matrix, tile = tile // per_matrix, tile % per_matrix
    i, j = tiles.position(tile, M, N, BLOCK_M, BLOCK_N)
    top = i * BLOCK_M
    m = top + tl.arange(0, BLOCK_M)
    n = j * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tiles.offset(tl.arange(0, BLOCK_K), WIRING)
    # Rows and columns past the edge wrap round to real ones, so the loop needs no mask for them.
    a_tile = _addresses(a, m % M, k, matrix, batch_strides, 0)
    b_tile = _addresses(b, k, n % N, matrix, batch_strides, 1)
    a_step = tiles.offset(a.column_stride, WIRING) * BLOCK_K
    b_step = tiles.offset(b.row_stride, WIRING) * BLOCK_K
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if WIRING.products == 2:
        c_tile = _addresses(c, k, n % N, matrix, batch_strides, 2)
        c_step = tiles.offset(c.row_stride, WIRING) * BLOCK_K
        acc2 = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        x = _load(a_tile, k[None, :] < K - done, EVEN_K)
        acc = steps.dot(x, _load(b_tile, k[:, None] < K - done, EVEN_K), acc, PRECISION)
        a_tile += a_step
        b_tile += b_step
        if WIRING.products == 2:
            acc2 = steps.dot(x, _load(c_tile, k[:, None] < K - done, EVEN_K), acc2, PRECISION)
            c_tile += c_step
    accs = (acc, acc2) if WIRING.products == 2 else (acc,)
    if len(batch_strides) > 0:
        # Sides and outputs number their rows through the whole batch.
        i += matrix * ((M - 1) // BLOCK_M + 1)
        top, m, M = top + matrix * M, m + matrix * M, M + matrix * M
    tiles.finish(accs, sides, outputs, i, j, top, m, n, M, N, EPILOGUE, WIRING)


@triton.jit
def _addresses(
    operand: Strided,
    rows: tl.tensor,
    columns: tl.tensor,
    matrix: tl.tensor,
    batch_strides: tl.tuple,
    INDEX: tl.constexpr,
) -> tl.tensor:
    first = operand.pointer + matrix * batch_strides[INDEX] if len(batch_strides) > 0 else operand.pointer
    return first + (rows[:, None] * operand.row_stride + columns[None, :] * operand.column_stride)


@triton.jit
def _load(addresses: tl.tensor, inside: tl.tensor, EVEN_K: tl.constexpr) -> tl.tensor:
    return tl.load(addresses) if EVEN_K else tl.load(addresses, inside, 0.0)


def launch(problem: Problem, route: Route, card: Card) -> Launch:
    # Three TF32 products beat cuBLAS's fp32 in both speed and error; Triton's "ieee" takes twice as long.
    fp32_precision = "tf32" if problem.tf32 else "tf32x3"
    arguments = {
        "a": strided(0, problem.operands[0]),
        "b": strided(1, problem.operands[1]),
        "c": strided(2, problem.operands[2]) if problem.products == 2 else None,
        "batch_strides": tuple(each.batch_stride for each in problem.operands if problem.batch > 1),
        **epilogue_arguments(problem, route.piece),
        "M": problem.height,
        "K": launcher.loop_bound(problem.depth),
        "PRECISION": fp32_precision if problem.bound.dtype == torch.float32 else None,
        "EVEN_K": problem.depth % route.depth == 0,
        "BLOCK_M": route.rows,
        "BLOCK_N": route.columns // problem.products,
        "BLOCK_K": route.depth,
    }
    options = {"num_warps": route.warps, "num_stages": route.stages}
    return Launch(fusepass_portable, route.tiles(problem), arguments, options)
