"""Calls with side products, groups and gathered rows, and what each must give, written out with loops.

The numbers lie on a grid, so every sum is exact and one wrong element shows.
"""

import itertools

import torch

from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for
from tests.triton_kernels.cases import F32, grid, inputs_of, problem_of

ADAPTED = "v4; s0: left; s1: right; s2: row; t0 = add(acc, s0); t1 = mul(t0, s2); store t1; colsum t0"
ADAPTED_GATE = (
    "v4; s0: left; s1: right; s2: left; s3: right; t0 = add(acc, s0); t1 = sub(acc2, s2); t2 = relu(t0); "
    "t3 = mul(t2, t1); store t3; store t0, t1"
)
GROUPED = "v4; s0: row_ends; s1: column; t0 = mul(acc, s1); t1 = add(t0, 1); store t1"
GATHERED_GATE = "v4; s0: gather; s1: row_ends; t0 = relu(acc); t1 = mul(t0, acc2); store t1"
BY_DEPTH = "v4; s0: depth_ends; store acc"
INTERLEAVED = "v4; interleaved; s0: tile; t0 = mul(acc, s0); store acc, t0; colsum acc, t0"


def _operands(dtype, rows, columns, depth, device, weights=(), k_major=True):
    a, b = (
        grid((rows, depth), dtype, 1, 1.0, device),
        grid((*weights, columns, depth), dtype, 1, 0.25, device),
    )
    return a, b.mT if k_major else b.mT.contiguous()


def _wide(a, b):
    return a.double() @ b.double()


def adapted(dtype, rows, columns, depth, rank, factors=None, k_major=True, device="cpu"):
    a, b = _operands(dtype, rows, columns, depth, device, k_major=k_major)
    left, right = _operands(factors or dtype, rows, columns, rank, device, k_major=k_major)
    scale, total = grid((columns,), dtype, 2, 1.0, device), _wide(a, b) + _wide(left, right)
    return (a, b, [left, right, scale], ADAPTED), [total * scale, total.sum(0)]


def adapted_gate(dtype, rows, columns, depth, rank, factors=None, device="cpu"):
    """The two adapters differ in rank."""
    a, both = _operands(dtype, rows, 2 * columns, depth, device)
    b, c = both.chunk(2, -1)
    first, second = (_operands(factors or dtype, rows, columns, n, device) for n in (rank, rank + 3))
    gate, up = _wide(a, b) + _wide(*first), _wide(a, c) - _wide(*second)
    return (a, b, [*first, *second], ADAPTED_GATE, c), [gate.relu() * up, torch.cat([gate, up], -1)]


def _spans(ends, size):
    """An end before the last one makes an empty group, and none reaches past the operands."""
    return itertools.pairwise(itertools.accumulate([0, *ends], lambda last, end: max(last, min(end, size))))


def _by_rows(a, b, ends):
    product = a.new_zeros(len(a), b.shape[-1], dtype=torch.float64)
    for weight, (start, end) in zip(b, _spans(ends, len(a)), strict=True):
        product[start:end] = _wide(a[start:end], weight)
    return product


def _ends(ends, device):
    return torch.tensor(ends, dtype=torch.int32, device=device)


def grouped(dtype, rows, columns, depth, ends, k_major=True, device="cpu"):
    a, b = _operands(dtype, rows, columns, depth, device, (len(ends),), k_major)
    scale = grid((rows, 1), dtype, 2, 1.0, device)
    return (a, b, [_ends(ends, device), scale], GROUPED), [_by_rows(a, b, ends) * scale + 1]


def gathered_gate(dtype, rows, columns, depth, ends, k_major=True, device="cpu"):
    """The gate's columns alternate with the others, and some tokens are counted from the end."""
    a, both = _operands(dtype, rows // 2 + 1, 2 * columns, depth, device, (len(ends),), k_major)
    index, b, c = torch.randint(-len(a), len(a), (rows,), device=device), both[..., ::2], both[..., 1::2]
    wanted = _by_rows(a[index], b, ends).relu() * _by_rows(a[index], c, ends)
    return (a, b, [index, _ends(ends, device)], GATHERED_GATE, c), [wanted]


def by_depth(dtype, rows, columns, depth, ends, device="cpu"):
    """As for the gradient of the experts' weights."""
    a, b = grid((depth, rows), dtype, 1, 1.0, device).T, grid((depth, columns), dtype, 1, 0.25, device)
    wanted = torch.stack([_wide(a[:, start:end], b[start:end]) for start, end in _spans(ends, depth)])
    return (a.expand(len(ends), -1, -1), b.expand(len(ends), -1, -1), [_ends(ends, device)], BY_DEPTH), [
        wanted
    ]


def interleaved(dtype, rows, columns, depth, device="cpu"):
    a, b = _operands(dtype, rows, columns, depth, device, k_major=False)
    slope = grid((rows, columns), dtype, 1, 1.0, device)
    wanted = torch.stack([_wide(a, b), _wide(a, b) * slope], -1).flatten(1)
    return (a, b, [slope], INTERLEAVED), [wanted, wanted.sum(0)]


def endings(size):
    """Ends of groups among `size` places."""
    return {
        "even": [size // 3, 2 * size // 3, size],
        "one group": [size],
        "empty groups": [0, 0, size // 2, size // 2, size, size],
        "lopsided": [1, 2, size - 1, size],
        "some in no group": [size // 4, size // 2],
        "all in no group": [0, 0],
        "more groups than places": [min(at // 2, size) for at in range(2 * min(size, 40) + 3)],
        "out of order and range": [-5, size // 2, 3, 2**31 - 1, size // 4],
    }


def assert_exact(algo, call, wanted):
    """On this algorithm. With None, on the one that is chosen."""
    if algo is None:
        results = launch.gemm(*call)
    else:
        a, b, sides, text, *c = call
        sides = [x % len(a) if x.dtype == torch.int64 else x for x in sides]  # as `gemm` hands them on
        results = plan_for(problem_of(a, b, sides, text, *c), algo)(*inputs_of(a, b, sides, text, *c))
    for got, want in zip(results, wanted, strict=True):
        # A column sum may add rounded values.
        is_sum = got.dim() == 1 and got.dtype != F32
        slack = torch.finfo(got.dtype).eps * float(want.abs().max()) * is_sum
        torch.testing.assert_close(got, want.to(got.dtype), rtol=0, atol=slack)
