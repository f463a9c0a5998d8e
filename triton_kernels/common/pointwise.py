"""Runs an epilogue on products that are already in memory."""

import triton
import triton.language as tl

from fusepass.epilogue.kinds import COLSUM
from fusepass.runtime.problem import Problem, parts
from fusepass.triton_kernels.codegen import steps
from fusepass.triton_kernels.common import tiles
from fusepass.triton_kernels.common.arguments import Launch, epilogue_arguments, strided
from fusepass.triton_kernels.common.gpus import INTERPRETER, Gpu

BLOCK_N = 128


@triton.jit(do_not_specialize=["M"])
def fusepass_pointwise(
    products: tl.tuple,
    sides: tl.tuple,
    outputs: tl.tuple,
    M: tl.tensor,
    N: tl.tensor,
    EPILOGUE: tl.constexpr,
    WIRING: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    tile = tiles.offset(tl.program_id(0), WIRING)
    per_row = (N - 1) // BLOCK_N + 1
    i, j = tile // per_row, tile % per_row
    m = i * BLOCK_M + tl.arange(0, BLOCK_M)
    n = j * BLOCK_N + tl.arange(0, BLOCK_N)
    accs: tl.tuple = ()
    for p in tl.static_range(len(products)):
        accs += (steps.widen(tiles.read(products[p], i * BLOCK_M, m, n, M, N, "tile")),)
    tiles.finish(accs, sides, (), outputs, i, j, i * BLOCK_M, m, n, M, N, EPILOGUE, WIRING)


def launch(problem: Problem, gpu: Gpu) -> tuple[Launch, tuple[int, int]]:
    """The launch, and the size of its tiles."""
    # Tall tiles leave few partial sums to finish, and the interpreter pays by the program.
    tall = gpu is INTERPRETER or any(output.kind is COLSUM for output in problem.bound.epilogue.outputs)
    height, warps = (64, 8) if tall else (16, 4)
    arguments = {
        "products": tuple(strided(*each) for each in enumerate(problem.operands)),
        **epilogue_arguments(problem, (height, BLOCK_N)),
        "BLOCK_M": height,
        "BLOCK_N": BLOCK_N,
    }
    programs = parts(problem.rows, height) * parts(problem.n, BLOCK_N)
    return Launch(fusepass_pointwise, programs, arguments, {"num_warps": warps}), (height, BLOCK_N)
