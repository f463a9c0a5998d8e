"""The kernel for the largest forward products on Hopper: 128 x 256 tiles by TMA, one program per processor.

It moves a quarter fewer operand bytes than the Hopper kernel, but does not hide its epilogue. That pays
once the product is deep.
"""

import triton
import triton.language as tl

from fusepass.runtime.problem import Problem
from fusepass.triton_kernels.codegen import steps
from fusepass.triton_kernels.common import tiles
from fusepass.triton_kernels.common.arguments import Launch, epilogue_arguments, tma_arguments, tma_stores
from fusepass.triton_kernels.common.cards import Card
from fusepass.triton_kernels.common.routes import WIDE, Route

PIECE = tl.constexpr(WIDE.piece[1])
STAGED = 2  # the outputs whose pieces fit in shared memory beside four stages


@triton.jit(do_not_specialize=["M"])
def fusepass_wide(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    store0: tl.tensor_descriptor,
    store1: tl.tensor_descriptor,
    store2: tl.tensor_descriptor,
    sides: tl.tuple,
    outputs: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    EPILOGUE: tl.constexpr,
    WIRING: tl.constexpr,
    K_MAJOR: tl.constexpr,
) -> None:
    BLOCK_M: tl.constexpr = a.block_shape[0]
    BLOCK_K: tl.constexpr = a.block_shape[1]
    BLOCK_N: tl.constexpr = b.block_shape[0 if K_MAJOR else 1]
    count = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    done = tl.program_id(0) - tl.num_programs(0)  # a second counter keeps the epilogue out of the pipeline
    for tile in tl.range(tl.program_id(0), count, tl.num_programs(0), flatten=True):
        i, j = tiles.position(tile, M, N, BLOCK_M, BLOCK_N)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(tl.cdiv(K, BLOCK_K)):
            w = b.load([j * BLOCK_N, k * BLOCK_K]).T if K_MAJOR else b.load([k * BLOCK_K, j * BLOCK_N])
            acc = steps.dot(a.load([i * BLOCK_M, k * BLOCK_K]), w, acc, None)
        done += tl.num_programs(0)
        i, j = tiles.position(done, M, N, BLOCK_M, BLOCK_N)
        _finish(acc, (store0, store1, store2), sides, outputs, i, j * BLOCK_N, M, N, EPILOGUE, WIRING)


@triton.jit
def _finish(
    acc: tl.tensor,
    stores: tl.tuple,
    sides: tl.tuple,
    outputs: tl.tuple,
    i: tl.tensor,
    column: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    WIRING: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = acc.shape[0]
    WIDTH: tl.constexpr = acc.shape[1]
    if WIDTH > PIECE:
        left, right = acc.reshape(HEIGHT, 2, WIDTH // 2).permute(0, 2, 1).split()
        _finish(left, stores, sides, outputs, i, column, M, N, EPILOGUE, WIRING)
        _finish(right, stores, sides, outputs, i, column + WIDTH // 2, M, N, EPILOGUE, WIRING)
    else:
        m = tiles.offset(i * HEIGHT + tl.arange(0, HEIGHT), WIRING)
        n = tiles.offset(column + tl.arange(0, WIDTH), WIRING)
        row, j = tiles.offset(i, WIRING), tiles.offset(column // WIDTH, WIRING)
        results = tiles.finish((acc,), sides, outputs, row, j, row * HEIGHT, m, n, M, N, EPILOGUE, WIRING)
        for o in tl.static_range(len(outputs)):
            if WIRING.slots[o] >= 0:
                store = stores[WIRING.slots[o]]
                store.store([i * HEIGHT, column], steps.narrow(results[o], store.dtype))


def launch(problem: Problem, route: Route, card: Card) -> Launch:
    staged = list(tma_stores(problem))[:STAGED]
    arguments = {
        **tma_arguments(problem, route, route.piece, staged),
        **epilogue_arguments(problem, route.piece, staged=staged),
        "K": problem.depth,
    }
    programs = min(route.tiles(problem), card.processors)
    return Launch(fusepass_wide, programs, arguments, {"num_warps": route.warps, "num_stages": route.stages})
