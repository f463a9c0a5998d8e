"""Joins each row's maximum, and its sum of exponentials, from those of its subtiles, in a fixed order."""

import triton
import triton.language as tl

from fusepass.runtime.code import Pointer
from fusepass.runtime.problem import parts
from fusepass.triton_kernels.common import launcher
from fusepass.triton_kernels.common.arguments import Launch

BLOCK_M, BLOCK_P = 32, 64


@triton.jit(do_not_specialize=["M"])
def fusepass_rows(
    maxima: tl.tensor,
    sums: tl.tensor,
    maximum: tl.tensor,
    total: tl.tensor,
    M: tl.tensor,
    SUBTILES: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    m = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    tops = tl.full((BLOCK_P, BLOCK_M), -float("inf"), tl.float32)
    for first in range(0, SUBTILES, BLOCK_P):
        tops = tl.maximum(tops, _load(maxima, first, m, M, SUBTILES, -float("inf"), BLOCK_P))
    top = tl.max(tops, 0)
    scaled = tl.zeros((BLOCK_P, BLOCK_M), tl.float32)
    unscaled = tl.zeros((BLOCK_P, BLOCK_M), tl.float32)
    for first in range(0, SUBTILES, BLOCK_P):
        part = _load(sums, first, m, M, SUBTILES, 0.0, BLOCK_P)
        scaled += part * tl.exp(_load(maxima, first, m, M, SUBTILES, -float("inf"), BLOCK_P) - top[None, :])
        unscaled += part
    # A GPU's maximum drops NaN, and PyTorch's keeps it. A subtile's sum is NaN only if one of its values is.
    check = tl.sum(unscaled, 0)
    tl.store(maximum + m, tl.where(check == check, top, check), m < M)
    tl.store(total + m, tl.sum(scaled, 0), m < M)


@triton.jit
def _load(
    partials: tl.tensor,
    first: tl.tensor,
    m: tl.tensor,
    M: tl.tensor,
    SUBTILES: tl.tensor,
    OTHER: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    p = first + tl.arange(0, BLOCK_P).to(tl.int64)
    return tl.load(
        partials + (p[:, None] * M + m[None, :]), (p[:, None] < SUBTILES) & (m[None, :] < M), OTHER
    )


def launch(subtiles: int, rows: int, **pointers: Pointer) -> Launch:
    arguments = {"M": rows, "SUBTILES": launcher.loop_bound(subtiles), "BLOCK_M": BLOCK_M, "BLOCK_P": BLOCK_P}
    return Launch(fusepass_rows, parts(rows, BLOCK_M), {**pointers, **arguments}, {"num_warps": 4})
