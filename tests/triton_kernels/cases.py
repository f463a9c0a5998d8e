"""Epilogues, inputs and the accuracy check that the kernel tests share."""

import dataclasses
import math
from typing import NamedTuple

import pytest
import torch

from fusepass.epilogue.bind import bind, is_fast
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.kinds import COLSUM, SCALAR
from fusepass.epilogue.text import parse
from fusepass.runtime.problem import describe
from fusepass.triton_kernels.common import gpus

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

A100 = gpus.Gpu("NVIDIA A100", gpus.NVIDIA, "sm_80", 108, 166912)
RTX4090 = gpus.Gpu("NVIDIA GeForce RTX 4090", gpus.NVIDIA, "sm_89", 128, 101376)
H100 = gpus.Gpu("NVIDIA H100", gpus.NVIDIA, "sm_90", 132, 232448)
B200 = gpus.Gpu("NVIDIA B200", gpus.NVIDIA, "sm_100", 148, 232448)
RTX5090 = gpus.Gpu("NVIDIA GeForce RTX 5090", gpus.NVIDIA, "sm_120", 170, 101376)
MI250 = gpus.Gpu("AMD Instinct MI250X", gpus.AMD, "gfx90a", 110, 65536)
MI300 = gpus.Gpu("AMD Instinct MI300X", gpus.AMD, "gfx942", 304, 65536)
MI350 = gpus.Gpu("AMD Instinct MI350X", gpus.AMD, "gfx950", 256, 163840)
GPUS = A100, RTX4090, H100, B200, RTX5090, MI250, MI300, MI350

# The bounds that docs/kernels.md gives. The first is relative where the value is above 1.
FAST_VALUE_ERROR, FAST_SLOPE_ERROR = 3e-5, 1.2e-4


class Case(NamedTuple):
    steps: str  # CAST stands for the cast to the product's dtype
    side_dtypes: tuple = ()  # None for the product's
    k_major: bool = True


_BIAS = "t0 = bias(acc, s0)"
CASES = {
    "gelu": Case(f"s0: row; {_BIAS}; t1 = gelu(t0); store t1", (None,)),
    "gelu+slope": Case(f"s0: row; {_BIAS}; t1 = gelu(t0); t2 = gelu_slope(t0); store t1; store t2", (None,)),
    "relu+mask": Case(f"s0: row; {_BIAS}; t1 = relu(t0); t2 = le(t1, 0); store t1; store t2", (None,)),
    "residual+slope": Case(
        f"s0: row; s1: tile; {_BIAS}; t1 = gelu_tanh(t0); t2 = add(t1, s1); t3 = gelu_tanh_slope(t0); "
        "store t2; store t3",
        (None, None),
    ),
    "fp32 residual": Case(
        f"s0: row; s1: tile; {_BIAS}; t1 = CAST(t0); t2 = add(t1, s1); store t2", (None, F32)
    ),
    "times slope": Case(
        "s0: tile; t0 = gelu_grad(acc, s0); t1 = CAST(t0); store t1; colsum t1", (None,), False
    ),
    "times slope of": Case(
        "s0: tile; t0 = gelu_slope(s0); t1 = gelu_grad(acc, t0); store t1; colsum t1", (None,), False
    ),
    "masked": Case("s0: tile; t0 = where(s0, 0, acc); store t0; colsum t0", (torch.bool,), False),
    "two tiles": Case(
        "s0: tile; s1: tile; t0 = add(acc, s0); t1 = mul(t0, s1); store t1; colsum t1", (None, None), False
    ),
    "dropout": Case(
        "s0: tile; s1: tile; t0 = mul(acc, s0); t1 = mul(t0, s1); store t1; colsum t1",
        (torch.bool, None),
        False,
    ),
    "sum only": Case("s0: tile; t0 = add(acc, s0); t1 = add(t0, 1); colsum t1", (None,)),
    "no sides": Case("t0 = relu(acc); store t0"),
    "gated": Case("t0 = silu(acc); t1 = mul(t0, acc2); store t1", (), False),
    "gated+slopes": Case(
        f"s0: row; s1: row; {_BIAS}; t1 = bias(acc2, s1); t2 = silu(t0); t3 = mul(t2, t1); "
        "t4 = silu_slope(t0); t5 = mul(t4, t1); store t3; store t2; store t5",
        (None, None),
    ),
    "gated dropout": Case(
        "s0: tile; s1: groups; t0 = bias(acc2, s1); t1 = mul(acc, t0); t2 = mul(t1, s0); "
        "store t2; store acc, t0",
        (torch.bool, None),
    ),
    "gated backward": Case(
        "s0: tile; s1: tile; t0 = mul(acc, s0); t1 = mul(acc, s1); store t0, t1; colsum t0, t1",
        (None, None),
        False,
    ),
    "two results": Case(
        "s0: tile; s1: tile; t0 = mul(acc, s1); t1 = mul(t0, s0); store acc; store t0; store t1; colsum s0",
        (None, None),
        False,
    ),
    "groups": Case(f"s0: groups; {_BIAS}; t1 = relu(t0); store t1; colsum t1", (None,), False),
    # Every kind of side, more stores than go by TMA, and outputs that do not depend on the product.
    "everything": Case(
        "s0: row; s1: column; s2: scalar; s3: column; t0 = mul(acc, s1); t1 = add(t0, s2); "
        "t2 = where(s3, t1, s0); store t2; store s0; store s3; store acc; colsum s2; colsum t2",
        (None, None, F32, torch.bool),
    ),
}


def slow_but(kept, cases):
    """Parameters of a test that compiles: all but the kept ones are marked slow."""
    rows = [(case, case if type(case) is tuple else (case,)) for case in cases]
    return [pytest.param(*row, marks=[] if case in kept else [pytest.mark.slow]) for case, row in rows]


def text_of(name, dtype):
    cast = {F16: "to_f16", BF16: "to_bf16", F32: "to_f32"}[dtype]
    return "v1; " + CASES[name].steps.replace("CAST", cast)


def grid(shape, dtype, limit, step, device="cpu"):
    """Random multiples of `step`. Their sums are exact, so every kernel rounds and masks as ATen does."""
    values = torch.randint(-limit, limit + 1, shape, device=device)
    return values > 0 if dtype == torch.bool else (values * step).to(dtype)


def arguments(name, dtype, rows, columns, depth, device="cpu", make=grid, batch=(), groups=None):
    """`a, b, sides, text` for `launch.gemm`, and `c` if it is gated: b and c are halves of one weight."""
    case, text = CASES[name], text_of(name, dtype)
    width, total = columns * (2 if parse(text).is_gated else 1), rows * math.prod(batch)
    groups = groups or (math.prod(batch) if batch else math.gcd(rows, 10))
    a = make((*batch, rows, depth), dtype, 1, 1.0, device)
    b = make((*batch, width, depth) if case.k_major else (*batch, depth, width), dtype, 1, 0.25, device)
    sides = [
        make(
            () if kind is SCALAR else kind.shape(total, columns, groups),
            own or dtype,
            8,
            0.25,
            device,
        )
        for kind, own in zip(parse(text).sides, case.side_dtypes, strict=True)
    ]
    b = b.mT if case.k_major else b
    return (
        (a, b[..., :columns], sides, text, b[..., columns:]) if parse(text).is_gated else (a, b, sides, text)
    )


def inputs_of(a, b, sides, text, *c):
    """The tensors in the order that a plan takes them."""
    return [a, b, *c, *sides]


def unfilled(shape, dtype, limit, step, device):
    return torch.empty(shape, dtype=dtype, device=device)


def problem_of(a, b, sides, text, *c):
    return describe(bind(parse(text), a, b, sides, *c), (a, b, *c), sides)


def sketch(name, dtype, rows, columns, depth, batch=()):
    """A problem of any size, with no memory behind it."""
    problem = problem_of(*arguments(name, dtype, rows, columns, depth, "meta", unfilled, batch))
    return dataclasses.replace(problem, device=torch.device("cpu"))


def unrounded(bound, dtype):
    """The same epilogue, computed in `dtype` and stored in it."""
    dtypes = tuple(each if each == torch.bool else dtype for each in bound.output_dtypes)
    return dataclasses.replace(bound, output_dtypes=dtypes)


def largest(x):
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def assert_right(outputs, a, b, sides, text, *c, fast_forms=True):
    """The accuracy rule for each element, so that a single wrong one shows. The product must be exact."""
    bound = bind(parse(text), a, b, sides, *c)
    wanted = evaluate_product(unrounded(bound, torch.float64), a.double(), b.double(), sides, *c)
    atens = evaluate_product(unrounded(bound, F32), a, b, sides, *c)
    fast = fast_forms and is_fast(bound) and "gelu" in text
    types = bound.result_types((*a.shape[:-1], b.shape[-1]))
    assert [(output.shape, output.dtype) for output in outputs] == types
    for parts, got, want, aten in zip(bound.epilogue.results, outputs, wanted, atens, strict=True):
        kind = bound.epilogue.outputs[parts[0]].kind
        assert got.is_contiguous()
        if got.dtype == torch.bool:
            assert torch.equal(got, want)
            continue
        eps = torch.finfo(got.dtype).eps
        # Terms that cancel leave an error in proportion to the terms, not to their sum.
        share = eps if kind is COLSUM else FAST_SLOPE_ERROR if fast else torch.finfo(F32).eps
        atol = 2 * largest(aten - want) + share * max(1.0, largest(want))
        torch.testing.assert_close(got.double(), want, rtol=eps, atol=atol, equal_nan=True)
