"""The rule: which route it picks, and why it declines. No test here shows that a route is the fastest."""

import dataclasses

import pytest
import torch

from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.text import parse
from fusepass.runtime.problem import Size
from fusepass.runtime.target import target_for
from fusepass.targets.triton import choice
from fusepass.triton_kernels.common import cards, routes
from tests.triton_kernels.cases import A100, B200, BF16, F16, F32, H100, sketch


def reason(monkeypatch, card, problem):
    monkeypatch.setattr(cards, "card_of", lambda device: card)
    return target_for(torch.device("cuda")).why_slower(problem.bound, problem.size, False)


# A prototype of the kernel was timed on an H100 with this dtype and size.
PROTOTYPE_TIMED = [
    (H100, "gelu", F16, (8192, 3072, 768), routes.TURNS),
    (H100, "times slope", F16, (8192, 3072, 768), routes.TURNS),
    (H100, "gelu", F16, (8192, 768, 768), routes.TURNS),
    (H100, "gelu", F16, (8192, 768, 3072), routes.TURNS),
    (H100, "gelu", F16, (8192, 16384, 4096), routes.WIDE),
    (H100, "times slope", F16, (8192, 16384, 4096), routes.SHORT_TURNS),
    (H100, "gelu", F16, (512, 3072, 768), routes.MEDIUM),
    (H100, "gelu", F16, (16, 4096, 4096), routes.DECODE),
    (H100, "gelu", F32, (8192, 3072, 768), routes.LARGE_FP32),
    (H100, "gelu", F32, (4096, 4096, 4096), routes.LARGE_FP32),
]
# Nothing was timed here. These only record how the rule carries on from those.
NOT_TIMED = [
    (H100, "gelu", BF16, (8191, 3080, 776), routes.TURNS),
    (H100, "relu+mask", BF16, (16384, 4096, 1024), routes.TURNS),
    (H100, "masked", BF16, (16384, 4096, 1024), routes.SHORT_TURNS),
    (H100, "gelu", F16, (1, 4096, 4096), routes.DECODE),
    (H100, "gelu", F16, (33, 37, 67), routes.MEDIUM),
    (H100, "gelu", F32, (512, 3072, 768), routes.MEDIUM_FP32),
    (H100, "gated", BF16, (8192, 2816, 1024), routes.TURNS),
    (H100, "gated+slopes", BF16, (8192, 2816, 1024), routes.TURNS),
    (H100, "gated backward", BF16, (8192, 2816, 1024), routes.TURNS),
    (H100, "gated", BF16, (1, 14336, 4096), routes.DECODE),
    (H100, "groups", BF16, (1024, 3072, 768, (8,)), routes.TURNS),
    (H100, "groups", BF16, (60, 512, 256, (8,)), routes.MEDIUM),
    (A100, "gelu", BF16, (8192, 3072, 768), routes.LARGE),
]


@pytest.mark.parametrize(("card", "name", "dtype", "size", "route"), PROTOTYPE_TIMED + NOT_TIMED)
def test_fuses(card, name, dtype, size, route, monkeypatch):
    problem = sketch(name, dtype, *size)
    assert choice.route(problem, card) == route
    assert reason(monkeypatch, card, problem) is None


@pytest.mark.parametrize(
    ("card", "dtype", "size", "why"),
    [
        (H100, F16, (8192, 32768, 8192), "cuBLAS gains more"),
        (H100, F16, (128 * 6, 128 * 23, 768), "cuBLAS gains more"),  # six tiles into a second wave
        (H100, F16, (16, 768, 3072), "idle"),
        (H100, F16, (128, 4096, 4096), "idle"),
        (H100, F32, (16, 4096, 4096), "idle"),
        (H100, F16, (8192, 3071, 768), "multiples of 8"),
        (H100, F32, (8192, 3080, 768), "multiples of 16"),
        (H100, F16, (1000, 3072, 768, (8,)), "multiple of 128"),
        (H100, F16, (1, 16, 16, (65537,)), "outside its matrix"),
        (A100, F16, (8192, 4096, 4096), "no measurements"),
        (A100, F32, (8192, 3072, 768), "no measurements"),
        (B200, BF16, (8192, 3072, 768), "no measurements"),
    ],
)
def test_leaves_to_cublas(card, dtype, size, why, monkeypatch):
    problem = sketch("gelu", dtype, *size)
    assert choice.route(problem, card) == routes.CUBLAS
    assert why in reason(monkeypatch, card, problem)


@pytest.mark.parametrize("name", ["gated", "gated+slopes"])
def test_deep_gated_product_goes_to_cublas(name, monkeypatch):
    problem = sketch(name, BF16, 8192, 14336, 4096)
    assert choice.route(problem, H100) == routes.CUBLAS
    assert "cuBLAS gains more" in reason(monkeypatch, H100, problem)


def test_tf32_goes_to_cublas_and_changes_the_fingerprint(matmul_settings, monkeypatch):
    before = choice.fingerprint()
    matmul_settings.fp32_precision = "tf32"
    problem = sketch("gelu", F32, 8192, 3072, 768)
    assert choice.route(problem, H100) == routes.CUBLAS
    assert "TF32" in reason(monkeypatch, H100, problem)
    assert choice.fingerprint() != before


def test_exact_erf_stays_out_of_a_16_bit_product(monkeypatch):
    bound = bind_types(parse("v1; s0: row; t0 = erf(acc); store t0"), F16, (Type(F16),))
    problem = dataclasses.replace(sketch("gelu", F16, 8192, 3072, 768), bound=bound)
    assert choice.route(problem, H100) == routes.CUBLAS
    assert "exact erf" in reason(monkeypatch, H100, problem)


@pytest.mark.parametrize(
    "change", [{"aligned": False}, {"row_stride": 769}, {"row_stride": 1, "column_stride": 8192}]
)
@pytest.mark.parametrize("rows", [512, 8192])
def test_awkward_operand_goes_to_cublas(rows, change):
    problem = sketch("gelu", F16, rows, 3072, 768)
    a, b = problem.operands
    assert (
        choice.route(dataclasses.replace(problem, operands=(a._replace(**change), b)), H100) == routes.CUBLAS
    )


@pytest.mark.parametrize("dtype", [F16, F32])
def test_route_does_not_depend_on_a_stored_slope(dtype):
    for size in [
        (rows, 4 * depth, depth) for rows in (1, 17, 512, 2000, 8192) for depth in (64, 768, 4096, 8192)
    ]:
        plain, with_slope = (sketch(name, dtype, *size) for name in ("gelu", "gelu+slope"))
        assert choice.route(plain, H100) == choice.route(with_slope, H100)
        assert choice.case_of(plain).key == choice.case_of(with_slope).key


def test_cpu_is_slower_except_in_the_interpreter(monkeypatch):
    arguments = sketch("gelu", F16, 8, 8, 8).bound, Size(8, 8, 8), False
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert target_for(torch.device("cpu")).why_slower(*arguments) is None
    assert "no kernels for mps" in target_for(torch.device("mps")).why_slower(*arguments)


def test_a_bare_residual_is_worth_less_than_an_activation(monkeypatch):
    monkeypatch.setattr(cards, "card_of", lambda device: H100)

    def why(steps):
        bound = bind_types(parse(f"v1; s0: tile; t0 = add(acc, s0); {steps}"), F16, (Type(F16),))
        return choice.why_slower(bound, Size(8192, 768, 3072), H100)

    assert why("t1 = gelu(t0); store t1") is None
    assert "cuBLAS gains more" in why("store t0")
