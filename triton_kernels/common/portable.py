"""The pointer kernel: any size, stride and alignment, on any GPU and in the interpreter."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from fusepass.epilogue.kinds import DEPTH_ENDS, LEFT
from fusepass.runtime.problem import Problem, known
from fusepass.triton_kernels.codegen import steps
from fusepass.triton_kernels.common import launcher, products, tiles
from fusepass.triton_kernels.common.algos import Kernel, Tile
from fusepass.triton_kernels.common.arguments import Launch, Strided, epilogue_arguments, strided
from fusepass.triton_kernels.common.gpus import AMD, MI200, Gpu

# For an `a` of 16 bits, and of fp32. The last of each is for a few rows, as in decoding.
TILES = Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 4, 3), Tile(64, 64, 64, 4, 4), Tile(16, 32, 256, 4, 4)
FP32_TILES = Tile(128, 128, 64, 8, 3), Tile(64, 64, 32, 4, 3), Tile(16, 32, 64, 4, 3)
# With more sums for each thread than these, an A100 spills hundreds of bytes of registers.
INT8_TILES = Tile(128, 128, 64, 8, 3), *TILES[2:]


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
    PRODUCTS: tl.constexpr,
    PRECISION: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`c` is None unless the op is gated. In a batch, each operand has a stride and M is one matrix's."""
    tile, matrix = tiles.offset(tl.program_id(0), WIRING), 0
    if PRODUCTS.row_ends >= 0:
        i, j = tile // ((N - 1) // BLOCK_N + 1), tile % ((N - 1) // BLOCK_N + 1)
        group, top, end = products.rows_of_tile(sides[PRODUCTS.row_ends], i, M, BLOCK_M, PRODUCTS)
        if end == 0:  # there are enough programs for any sizes of the groups
            return
        matrix, M = tiles.offset(group % PRODUCTS.groups, WIRING), end
    else:
        if len(batch_strides) > 0:
            per_matrix = ((M - 1) // BLOCK_M + 1) * ((N - 1) // BLOCK_N + 1)
            matrix, tile = tile // per_matrix, tile % per_matrix
        i, j = tiles.position(tile, M, N, BLOCK_M, BLOCK_N)
        top = i * BLOCK_M
    m = top + tl.arange(0, BLOCK_M)
    n = j * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tiles.offset(tl.arange(0, BLOCK_K), WIRING)
    if PRODUCTS.depth_ends >= 0:
        start, depth = products.depth_of_matrix(sides[PRODUCTS.depth_ends], matrix, K, PRODUCTS)
    # Rows and columns past the edge wrap round to real ones, so the loop needs no mask for them.
    rows = tl.load(sides[PRODUCTS.gather].pointer + m % M) if PRODUCTS.gather >= 0 else m % M
    at = start + k if PRODUCTS.depth_ends >= 0 else k
    a_tile = _addresses(a, rows, at, matrix, batch_strides, 0)
    b_tile = _addresses(b, at, n % N, matrix, batch_strides, 1)
    a_step = tiles.offset(a.column_stride, WIRING) * BLOCK_K
    b_step = tiles.offset(b.row_stride, WIRING) * BLOCK_K
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.int32 if a.pointer.dtype.element_ty == tl.int8 else tl.float32)
    if WIRING.products == 2:
        c_tile = _addresses(c, at, n % N, matrix, batch_strides, 2)
        c_step = tiles.offset(c.row_stride, WIRING) * BLOCK_K
        acc2 = tl.zeros((BLOCK_M, BLOCK_N), acc.dtype)
    for done in range(0, depth if PRODUCTS.depth_ends >= 0 else K, BLOCK_K):
        left = (depth if PRODUCTS.depth_ends >= 0 else K) - done
        x = _load(a_tile, k[None, :] < left, EVEN_K)
        place = tiles.offset(done, WIRING), j * BLOCK_N, K, N
        w = _load(b_tile, k[:, None] < left, EVEN_K)
        acc = steps.dot(x, products.dequantised(w, x, sides, place, PRODUCTS, 0, EVEN_K), acc, PRECISION)
        a_tile += a_step
        b_tile += b_step
        if WIRING.products == 2:
            w = _load(c_tile, k[:, None] < left, EVEN_K)
            acc2 = steps.dot(
                x, products.dequantised(w, x, sides, place, PRODUCTS, 1, EVEN_K), acc2, PRECISION
            )
            c_tile += c_step
    accs: tl.tuple = (
        (acc.to(tl.float32), acc2.to(tl.float32)) if WIRING.products == 2 else (acc.to(tl.float32),)
    )
    if PRODUCTS.row_ends >= 0:  # the rows after the last group have no weight
        accs = [tl.where(group < PRODUCTS.groups, each, 0.0) for each in accs]
    elif len(batch_strides) > 0:
        # Sides and outputs number their rows through the whole batch.
        i += matrix * ((M - 1) // BLOCK_M + 1)
        top, m, M = top + matrix * M, m + matrix * M, M + matrix * M
    side_gemm_k = tiles.offset(tl.arange(0, products.SIDE_GEMM_DEPTH), WIRING)
    side_gemm = products.multiplied_out(sides, tl.minimum(m, M - 1), n % N, side_gemm_k, PRODUCTS)
    tiles.finish(accs, sides, side_gemm, outputs, i, j, top, m, n, M, N, EPILOGUE, WIRING)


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


def accepts(problem: Problem, gpu: Gpu) -> bool:
    lefts = (problem.sides[at].dtype for at in problem.bound.epilogue.sides_of(LEFT))
    # An MI200's matrix cores flush subnormals to zero, which in fp16 would lose every small gradient.
    return not (gpu.arch == MI200 and torch.float16 in (problem.bound.dtype, *lefts))


def tiles_for(problem: Problem, gpu: Gpu) -> Sequence[Tile]:
    dtype = problem.operands[0].dtype
    sizes: Sequence[Tile] = {torch.int8: INT8_TILES, torch.float32: FP32_TILES}.get(dtype, TILES)
    if LEFT in problem.bound.epilogue.sides:  # each side product takes as many registers again
        sizes = tuple(tile for tile in sizes if tile.m <= 64)
    # AMD's GPUs load the next stage into registers, and have shared memory for no more than one.
    return [tile._replace(stages=2) for tile in sizes] if gpu.vendor == AMD else sizes


def launch(problem: Problem, tile: Tile, gpu: Gpu) -> Launch:
    epilogue = problem.bound.epilogue
    arguments = {
        "a": strided(0, problem.operands[0]),
        "b": strided(1, problem.operands[1]),
        "c": strided(2, problem.operands[2]) if problem.products == 2 else None,
        "batch_strides": tuple(
            each.batch_stride
            for each in problem.operands
            if not known(problem.groups == 1) or epilogue.has_ends
        ),
        **epilogue_arguments(problem, (tile.m, tile.n)),
        "M": problem.m,
        "K": launcher.loop_bound(problem.k),
        "PRODUCTS": products.products_of(problem, _fp32_precision(problem, gpu)),
        "PRECISION": _fp32_precision(problem, gpu) if problem.operands[0].dtype == torch.float32 else None,
        "EVEN_K": known(problem.k % tile.k == 0) and DEPTH_ENDS not in epilogue.sides,
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n // problem.products,
        "BLOCK_K": tile.k,
    }
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Launch(fusepass_portable, tile.count_in(problem), arguments, options)


def _fp32_precision(problem: Problem, gpu: Gpu) -> str:
    if gpu.vendor == AMD:  # its matrix cores multiply whole fp32 values
        return "ieee"
    # Three TF32 products beat cuBLAS's fp32 in both speed and error; Triton's "ieee" takes twice as long.
    return "tf32" if problem.tf32 else "tf32x3"


# Triton knows of a size only whether it is a multiple of 16, and loads 16 bytes at a time only then.
KERNEL = Kernel("portable", accepts, tiles_for, launch, multiple=16, deepest=1024)
