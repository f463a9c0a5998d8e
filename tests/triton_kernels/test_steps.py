"""Each step of the language through generated Triton code, on awkward values."""

import math

import pytest
import torch

from fusepass.epilogue import primitives
from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import Type, type_of
from fusepass.epilogue.evaluate import evaluate
from fusepass.epilogue.expr import ACC, call, side
from fusepass.epilogue.kinds import ROW, STORE
from fusepass.epilogue.primitives import LOGIC, PRIMITIVES
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import parse
from fusepass.runtime.plans import pointwise
from fusepass.triton_kernels.codegen import printer
from tests.triton_kernels.cases import BF16, F16, F32, FAST_SLOPE_ERROR, FAST_VALUE_ERROR, text_of, unrounded

VALUES = [0.0, -0.0, 1e-6, -1e-3, 0.3, -0.7, 1.0, -1.0, 2.5, -2.7, 12.0, -14.0, 200.0, -200.0]
SPECIAL = [math.inf, -math.inf, math.nan]


def stores(*values, sides=()):
    return Epilogue(tuple(sides), tuple(Output(STORE, value) for value in values))


def uses_of(op):
    """The step on the product and a side, and with a number in each place that takes one."""
    conditions = PRIMITIVES[op].arity if op in LOGIC else 1 if op == "where" else 0
    tests = [call("gt", ACC, 0), call("lt", side(0), 1)][:conditions]
    values = [ACC, side(0), ACC][: PRIMITIVES[op].arity - conditions]
    numbered = [[*values[:at], 2.5, *values[at + 1 :]] for at in range(len(values)) if len(values) > 1]
    uses = numbered[-1:] if PRIMITIVES[op].constants else [values, *numbered]
    return [call(op, *tests, *args) for args in uses]


def float64_outputs(epilogue, x, sides=()):
    bound = bind_types(epilogue, x.dtype, tuple(map(type_of, sides)))
    return evaluate(unrounded(bound, torch.float64), x, sides)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=["exact", "fast"])
@pytest.mark.parametrize("op", PRIMITIVES)
def test_step_agrees_with_float64(op, dtype, device):
    # ATen's own smooth activations give inf or NaN at infinity, depending on the code path.
    smooth = any(op.startswith(name) for name in primitives.ACTIVATIONS if name != "relu")
    values = torch.tensor(VALUES + ([math.nan] if smooth else SPECIAL), dtype=dtype, device=device)
    x, row = values[:, None].expand(-1, len(values)), values
    epilogue = stores(*uses_of(op), sides=[ROW])
    outputs = pointwise(x, [row], epilogue)
    for got, want in zip(outputs, float64_outputs(epilogue, x, [row]), strict=True):
        if got.dtype == torch.bool:
            assert torch.equal(got, want)
            continue
        atol = 1e-30 if not smooth else FAST_SLOPE_ERROR if dtype == BF16 else 4 * torch.finfo(F32).eps
        rtol = torch.finfo(got.dtype).eps * (4 if got.dtype == F32 else 1)
        torch.testing.assert_close(got, want.to(got.dtype), rtol=rtol, atol=atol, equal_nan=True)


@pytest.mark.parametrize("number", [-0.0, 0.0, 1e-40, 1e-60, 1e60, 0.1, *SPECIAL])
def test_number_keeps_its_fp32_bits(number, device):
    x = torch.ones(1, 1, device=device)
    (got,) = pointwise(x, [], stores(call("where", call("gt", ACC, 0), number, ACC)))
    want = torch.tensor(number, dtype=torch.float64).float()
    assert got.isnan() if math.isnan(number) else got.cpu().view(torch.int32) == want.view(torch.int32)


def test_step_on_numbers_alone(device):
    # The text form has none, but writing out a formula can leave one.
    x = torch.ones(2, 3, device=device)
    (got,) = pointwise(x, [], stores(ACC * call("tanh", 0.5) + call("sub", 3, 1)))
    torch.testing.assert_close(got, x * math.tanh(0.5) + 2)


def test_negating_zero_flips_its_sign(device):
    (got,) = pointwise(torch.zeros(1, 1, device=device), [], stores(1 / -ACC))
    assert got.item() == -math.inf


def every_finite(dtype, device):
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    return every.where(every.isfinite(), 0).view(-1, 128)


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_rounding_is_to_nearest_even(dtype, device):
    exact = every_finite(dtype, device).float()[::8]
    above = (every_finite(dtype, device).view(torch.int16) + 1).view(dtype).float()[::8]
    ties = exact / 2 + above / 2
    x = torch.cat(
        [exact, ties, ties.nextafter(exact), ties.nextafter(above), torch.full_like(exact[:1], math.nan)]
    )
    (got,) = pointwise(x, [], stores(call(primitives.CAST_TO[dtype], ACC)))
    torch.testing.assert_close(got, x.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", ["gelu", "gelu_tanh"])
def test_fast_form_on_every_finite_value(name, dtype, device, monkeypatch):
    # Stored as fp32, the form's own error is not hidden by the rounding after it.
    monkeypatch.setattr(printer, "is_fast", lambda bound: True)
    x = every_finite(dtype, device)
    epilogue = stores(*(call("to_f32", call(op, ACC)) for op in (name, f"{name}_slope")))
    assert "fast_tanh" in printer.source(bind_types(epilogue, dtype, ()))
    value, slope = pointwise(x, [], epilogue)
    want, want_slope = float64_outputs(epilogue, x)
    assert ((value - want).abs() / want.abs().clamp(min=1)).max() <= FAST_VALUE_ERROR
    assert (slope - want_slope).abs().max() <= FAST_SLOPE_ERROR


def swish_slope(z):
    return z.sigmoid() + z * z.sigmoid() * (-z).sigmoid()


def mish_slope(x):
    softplus = torch.logaddexp(x, x.new_zeros(()))
    return softplus.tanh() + x * x.sigmoid() / softplus.cosh() ** 2


# Slopes with no cancellation in their tails, and the absolute error that each may have where it crosses zero.
SLOPES = {
    "sigmoid": (lambda x: x.sigmoid() * (-x).sigmoid(), 0),
    "tanh": (lambda x: x.cosh() ** -2, 0),
    "silu": (swish_slope, 3e-7),
    "quick_gelu": (lambda x: swish_slope(1.702 * x), 3e-7),
    "mish": (mish_slope, 3e-7),
    "hardswish": (lambda x: torch.where(x <= -3, 0, torch.where(x < 3, x / 3 + 0.5, 1)), 0),
    "squared_relu": (lambda x: 2 * x.relu(), 0),
    "leaky_relu": (lambda x: torch.where(x > 0, 1, 0.01), 0),
}


@pytest.mark.parametrize("name", SLOPES)
def test_fast_form_has_a_relative_error_on_every_finite_value(name, device, monkeypatch):
    monkeypatch.setattr(printer, "is_fast", lambda bound: True)
    x, (exact_slope, crossing) = (
        torch.cat([every_finite(each, device).float() for each in (F16, BF16)]),
        SLOPES[name],
    )
    args = (ACC, 0.01) if name == "leaky_relu" else (ACC,)
    # The factor makes this an epilogue that no other test has printed with the exact forms.
    epilogue = stores(*(call(op, *args) * 1 for op in (name, f"{name}_slope")))
    source = printer.source(bind_types(epilogue, F32, ()))
    assert source.count("exp2") == source.count("reciprocal") <= 1 and "steps.tanh" not in source
    value, slope = pointwise(x, [], epilogue)
    torch.testing.assert_close(value, float64_outputs(epilogue, x)[0].float(), rtol=1e-5, atol=1e-35)
    torch.testing.assert_close(slope, exact_slope(x.double()).float(), rtol=1e-5, atol=crossing or 1e-35)


def source_of(text, dtype, *side_dtypes):
    return printer.source(bind_types(parse(text), dtype, tuple(map(Type, side_dtypes))))


def test_value_and_slope_share_one_tanh():
    assert source_of(text_of("gelu+slope", F16), F16, F16).count("tanh") == 1


@pytest.mark.parametrize(
    ("dtype", "residual", "fast"), [(F16, F16, True), (F16, F32, False), (F32, F32, False)]
)
def test_fast_form_is_only_for_16_bit_results(dtype, residual, fast):
    source = source_of("v1; s0: tile; t0 = gelu(acc); t1 = add(t0, s0); store t1", dtype, residual)
    assert ("fast_tanh" in source, "erf" in source) == (fast, not fast)


def test_activation_with_only_a_formula_gets_a_kernel(monkeypatch, device):
    softsign = primitives.Primitive(1, None, None, lambda x: x / (1 + call("abs", x)))
    monkeypatch.setitem(PRIMITIVES, "test_softsign", softsign)
    x = torch.randn(5, 7, device=device)
    (got,) = pointwise(x, [], stores(call("test_softsign", ACC)))
    assert torch.equal(got, torch.nn.functional.softsign(x))
