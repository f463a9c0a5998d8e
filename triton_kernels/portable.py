"""The pointer kernel: any size, stride and alignment, on any card from sm_80 and in the interpreter."""

import torch
import triton
import triton.language as tl

from fusepass.triton_kernels import _triton, steps, tiles
from fusepass.triton_kernels.arguments import Launch, Strided, epilogue_arguments, strided
from fusepass.triton_kernels.cards import Card
from fusepass.triton_kernels.problem import Problem
from fusepass.triton_kernels.routes import Route


@triton.jit(do_not_specialize=["M"])
def fusepass_portable(
    a: Strided,
    b: Strided,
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
    i, j = tiles.position(tiles.offset(tl.program_id(0), WIRING), M, N, BLOCK_M, BLOCK_N)
    m = i * BLOCK_M + tl.arange(0, BLOCK_M)
    n = j * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tiles.offset(tl.arange(0, BLOCK_K), WIRING)
    # Rows and columns past the edge wrap round to real ones, so the loop needs no mask for them.
    a_tile = a.pointer + ((m % M)[:, None] * a.row_stride + k[None, :] * a.column_stride)
    b_tile = b.pointer + (k[:, None] * b.row_stride + (n % N)[None, :] * b.column_stride)
    a_step = tiles.offset(a.column_stride, WIRING) * BLOCK_K
    b_step = tiles.offset(b.row_stride, WIRING) * BLOCK_K
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        if EVEN_K:
            x, w = tl.load(a_tile), tl.load(b_tile)
        else:
            x, w = tl.load(a_tile, k[None, :] < K - done, 0.0), tl.load(b_tile, k[:, None] < K - done, 0.0)
        acc = steps.dot(x, w, acc, PRECISION)
        a_tile += a_step
        b_tile += b_step
    tiles.finish(acc, sides, outputs, i, m, n, M, N, EPILOGUE, WIRING)


def launch(problem: Problem, route: Route, card: Card) -> Launch:
    # Three TF32 products beat cuBLAS's fp32 in both speed and error; Triton's "ieee" takes twice as long.
    fp32_precision = "tf32" if problem.tf32 else "tf32x3"
    arguments = {
        "a": strided(0, problem.operands[0]),
        "b": strided(1, problem.operands[1]),
        **epilogue_arguments(problem),
        "K": _triton.loop_bound(problem.depth),
        "PRECISION": fp32_precision if problem.bound.dtype == torch.float32 else None,
        "EVEN_K": problem.depth % route.depth == 0,
        "BLOCK_M": route.rows,
        "BLOCK_N": route.columns,
        "BLOCK_K": route.depth,
    }
    options = {"num_warps": route.warps, "num_stages": route.stages}
    return Launch(fusepass_portable, route.tiles(problem.rows, problem.columns), arguments, options)
