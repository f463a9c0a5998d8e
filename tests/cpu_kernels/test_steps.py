"""Each step of the language in C++: on awkward values, and over the whole range of fp32."""

import math

import pytest
import torch

from fusepass.checking.intervals import FAST_GELU_ERROR, FAST_GELU_SLOPE_ERROR
from fusepass.cpu_kernels import codegen
from fusepass.epilogue import primitives
from fusepass.epilogue.expr import ACC, call
from fusepass.epilogue.kinds import ROW
from fusepass.epilogue.primitives import PRIMITIVES
from fusepass.runtime.plans import pointwise
from tests.triton_kernels import test_steps as in_triton
from tests.triton_kernels.cases import BF16, F16, F32
from tests.triton_kernels.test_steps import SPECIAL, VALUES, float64_outputs, stores, uses_of

EPS = torch.finfo(F32).eps
GROUPS = 8  # of steps, each compiled as one kernel


def is_smooth(op):
    return any(op.startswith(name) for name in primitives.ACTIVATIONS if name != "relu")


@pytest.mark.parametrize("group", range(GROUPS))
def test_steps_agree_with_float64(group, machine):
    uses = [(op, use) for op in list(PRIMITIVES)[group::GROUPS] for use in uses_of(op)]
    row = torch.tensor(VALUES + SPECIAL)
    x, epilogue = row[:, None].expand(-1, len(row)), stores(*(use for _, use in uses), sides=[ROW])
    results = pointwise(x, [row], epilogue), float64_outputs(epilogue, x, [row])
    for (op, use), got, want in zip(uses, *results, strict=True):
        # ATen's own smooth activations give inf or NaN at infinity, depending on the code path.
        judged = ~(x.isinf() | row.isinf()) if is_smooth(op) else ...
        rtol = 0 if got.dtype == torch.bool else torch.finfo(got.dtype).eps * (4 if got.dtype == F32 else 1)
        atol = 4 * EPS if is_smooth(op) else 0
        got, want = got[judged], want.to(got.dtype)[judged]
        torch.testing.assert_close(
            got, want, rtol=rtol, atol=atol, equal_nan=True, msg=lambda m, u=use: f"{u}: {m}"
        )


def many_numbers():
    """Every 4099th fp32 number, many more where functions bend, and those beside multiples of pi / 2."""
    spread = torch.arange(-(2**31), 2**31, 4099).int().view(F32)
    turns = (torch.arange(25_000, dtype=torch.float64) * math.pi / 2).float()
    return torch.cat([spread, torch.linspace(-110, 110, 400_001), turns, torch.tensor(SPECIAL)])[None]


def test_functions_are_within_three_units_in_the_last_place(machine):
    names = ["exp", "expm1", "log", "log1p", "sin", "cos", "sqrt", "erf", "tanh", "sigmoid"]
    x, epilogue = many_numbers(), stores(*(call(name, ACC) for name in names))
    for name, got, want in zip(names, pointwise(x, [], epilogue), float64_outputs(epilogue, x), strict=True):
        # The sigmoid's denominator overflows where its result would be subnormal, as in PyTorch.
        atol = torch.finfo(F32).smallest_normal * (1 if name == "sigmoid" else EPS)
        torch.testing.assert_close(
            got, want.float(), rtol=3 * EPS, atol=atol, equal_nan=True, msg=lambda m, n=name: f"{n}: {m}"
        )


def test_functions_keep_the_sign_of_zero():
    x, names = torch.tensor([[0.0, -0.0]]), ["expm1", "log1p", "sin", "sqrt", "erf", "tanh", "gelu"]
    for got in pointwise(x, [], stores(*(call(name, ACC) for name in names))):
        assert torch.equal(got.view(torch.int32), x.view(torch.int32))


def test_gelu_and_its_slope_are_as_accurate_as_pytorchs(machine):
    x, epilogue = many_numbers(), stores(call("gelu", ACC), call("gelu_slope", ACC))
    x = x.where(x.abs() < 1e18, 0)
    for got, want in zip(pointwise(x, [], epilogue), float64_outputs(epilogue, x), strict=True):
        assert ((got - want).abs() / want.abs().clamp(min=1)).max() <= 2 * EPS


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_rounding_is_to_nearest_even(dtype, machine):
    in_triton.test_rounding_is_to_nearest_even(dtype, "cpu")


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_every_16_bit_number_is_read_exactly(dtype, machine):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).view(-1, 128)
    (got,) = pointwise(x, [], stores(call("to_f32", ACC)))
    torch.testing.assert_close(got, x.float(), rtol=0, atol=0, equal_nan=True)


def test_numbers_keep_their_fp32_bits():
    numbers, x = [-0.0, 0.0, 1e-40, 1e-60, 1e60, 0.1, *SPECIAL], torch.ones(1, 1)
    got = pointwise(x, [], stores(*(call("where", call("gt", ACC, 0), each, ACC) for each in numbers)))
    want = torch.tensor(numbers, dtype=torch.float64).float()
    assert str(torch.cat(got).flatten().tolist()) == str(want.tolist())


def test_a_product_and_a_sum_round_separately():
    x = torch.randn(4, 100)
    (got,) = pointwise(x, [], stores(ACC * 1.1 - ACC))
    assert torch.equal(got, x * 1.1 - x)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_the_fast_gelu_keeps_its_bounds_for_every_16_bit_number(dtype, machine, monkeypatch):
    monkeypatch.setattr(codegen, "is_fast", lambda bound: True)  # so that the errors show before rounding
    monkeypatch.setattr(codegen, "_source", codegen._source.__wrapped__)
    monkeypatch.setenv("FUSEPASS_SELF_CHECK", "0")
    x = torch.arange(-(2**15), 2**15).short().view(dtype).float()[None]
    epilogue = stores(call("gelu", ACC), call("gelu_slope", ACC))
    (value, slope), (exact, exact_slope) = pointwise(x, [], epilogue), float64_outputs(epilogue, x)
    finite = x.abs() < 1e18
    assert ((value - exact).abs() / exact.abs().clamp(min=1))[finite].max() <= FAST_GELU_ERROR
    assert (slope - exact_slope).abs()[finite].max() <= FAST_GELU_SLOPE_ERROR
    assert value[x.isnan()].isnan().all() and slope[x.isnan()].isnan().all()
    assert torch.equal(value[x > 6], x[x > 6]) and not value[(x < -6) & x.isfinite()].any()
