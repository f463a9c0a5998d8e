"""Epilogues, inputs and the accuracy check that the kernel tests share."""

import dataclasses
from typing import NamedTuple

import torch

from fusepass.epilogue.bind import bind, side_shape
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.text import parse
from fusepass.triton_kernels import cards
from fusepass.triton_kernels.forms import is_fast
from fusepass.triton_kernels.problem import describe

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32

H100 = cards.Card("NVIDIA H100", 90, 132, 232448)
A100 = cards.Card("NVIDIA A100", 80, 108, 166912)
RTX3090 = cards.Card("NVIDIA GeForce RTX 3090", 86, 82, 101376)
B200 = cards.Card("NVIDIA B200", 100, 148, 232448)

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
    # Every kind of side, more stores than go by TMA, and outputs that do not depend on the product.
    "everything": Case(
        "s0: row; s1: column; s2: scalar; s3: column; t0 = mul(acc, s1); t1 = add(t0, s2); "
        "t2 = where(s3, t1, s0); store t2; store s0; store s3; store acc; colsum s2; colsum t2",
        (None, None, F32, torch.bool),
    ),
}


def text_of(name, dtype):
    cast = {F16: "to_f16", BF16: "to_bf16", F32: "to_f32"}[dtype]
    return "v1; " + CASES[name].steps.replace("CAST", cast)


def grid(shape, dtype, limit, step, device="cpu"):
    """Random multiples of `step`. Their sums are exact, so every kernel rounds and masks as ATen does."""
    values = torch.randint(-limit, limit + 1, shape, device=device)
    return values > 0 if dtype == torch.bool else (values * step).to(dtype)


def arguments(name, dtype, rows, columns, depth, device="cpu", make=grid):
    """`a, b, sides, text` for `launch.gemm`."""
    case, text = CASES[name], text_of(name, dtype)
    a = make((rows, depth), dtype, 1, 1.0, device)
    b = make((columns, depth) if case.k_major else (depth, columns), dtype, 1, 0.25, device)
    sides = [
        make(() if kind == "scalar" else side_shape(kind, rows, columns), own or dtype, 8, 0.25, device)
        for kind, own in zip(parse(text).sides, case.side_dtypes, strict=True)
    ]
    return a, b.T if case.k_major else b, sides, text


def unfilled(shape, dtype, limit, step, device):
    return torch.empty(shape, dtype=dtype, device=device)


def problem_of(a, b, sides, text):
    return describe(bind(parse(text), a, b, sides), (a, b), sides)


def sketch(name, dtype, rows, columns, depth):
    """A problem of any size, with no memory behind it."""
    problem = problem_of(*arguments(name, dtype, rows, columns, depth, "meta", unfilled))
    return dataclasses.replace(problem, device=torch.device("cpu"))


def unrounded(bound, dtype):
    """The same epilogue, computed in `dtype` and stored in it."""
    dtypes = tuple(each if each == torch.bool else dtype for each in bound.output_dtypes)
    return dataclasses.replace(bound, output_dtypes=dtypes)


def largest(x):
    return float(x.nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def assert_right(outputs, a, b, sides, text):
    """The accuracy rule for each element, so that a single wrong one shows. The product must be exact."""
    bound = bind(parse(text), a, b, sides)
    wanted = evaluate_product(unrounded(bound, torch.float64), a.double(), b.double(), sides)
    atens = evaluate_product(unrounded(bound, F32), a, b, sides)
    fast = is_fast(bound) and "gelu" in text
    assert [output.dtype for output in outputs] == list(bound.output_dtypes)
    for (kind, _), got, want, aten in zip(bound.epilogue.outputs, outputs, wanted, atens, strict=True):
        assert got.is_contiguous()
        if got.dtype == torch.bool:
            assert torch.equal(got, want)
            continue
        eps = torch.finfo(got.dtype).eps
        # Terms that cancel leave an error in proportion to the terms, not to their sum.
        share = eps if kind == "colsum" else FAST_SLOPE_ERROR if fast else torch.finfo(F32).eps
        atol = 2 * largest(aten - want) + share * max(1.0, largest(want))
        torch.testing.assert_close(got.double(), want, rtol=eps, atol=atol, equal_nan=True)
