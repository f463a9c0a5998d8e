"""Finishes a column sum from the partial sums of each row of tiles. A fixed order makes it deterministic."""

import triton
import triton.language as tl

from fusepass.runtime.code import Pointer
from fusepass.runtime.problem import parts
from fusepass.triton_kernels.codegen import steps
from fusepass.triton_kernels.common import launcher
from fusepass.triton_kernels.common.arguments import Launch

BLOCK_M, BLOCK_N = 64, 32


@triton.jit(do_not_specialize=["M"])
def fusepass_sums(
    partials: tl.tensor,
    sums: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    n = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(0, M, BLOCK_M):
        m = first + tl.arange(0, BLOCK_M).to(tl.int64)
        total += tl.load(partials + (m[:, None] * N + n[None, :]), (m[:, None] < M) & (n[None, :] < N), 0.0)
    tl.store(sums + n, steps.narrow(tl.sum(total, 0), sums.dtype.element_ty), n < N)


def launch(partials: Pointer, sums: Pointer, rows: int, columns: int) -> Launch:
    arguments = {
        "partials": partials,
        "sums": sums,
        "M": launcher.loop_bound(rows),
        "N": columns,
        "BLOCK_M": BLOCK_M,
        "BLOCK_N": BLOCK_N,
    }
    return Launch(fusepass_sums, parts(columns, BLOCK_N), arguments, {"num_warps": 4})
