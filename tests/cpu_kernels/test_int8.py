"""Products of int8 on each kind of instructions, which are emulated if this CPU lacks them."""

import itertools

import pytest
import torch

from fusepass.cpu_kernels import choice, codegen
from fusepass.cpu_kernels.machine import AVX2, AVX512, NEON, Unit, this_machine
from fusepass.runtime.links import Link
from fusepass.runtime.plans import plan_for
from tests.cpu_kernels import test_linked_products
from tests.cpu_kernels.conftest import IS_SANITIZED, OWN, runnable
from tests.cpu_kernels.test_bf16_tiles import EMULATION
from tests.cpu_kernels.test_products import other_way_round
from tests.triton_kernels.cases import BF16, F16, F32, inputs_of, problem_of
from tests.triton_kernels.test_int8 import exact, integers

ALGOS = choice.TILES, choice.FEW_ROWS
UNITS = [
    *((vectors, Unit.SHORTS) for vectors in (AVX2, AVX512, NEON)),
    *((vectors, Unit.VNNI) for vectors in (AVX2, AVX512)),
    (NEON, Unit.ARM_DOT),
    (AVX512, Unit.AMX_INT8),
]
OWN_UNIT = OWN, this_machine().int8_unit


@pytest.fixture(
    params=[pytest.param(each, marks=[pytest.mark.slow] * (each != OWN_UNIT)) for each in UNITS],
    ids=lambda pair: f"{pair[0].name} {pair[1].name}",
)
def unit(request, in_cpp, as_machine, monkeypatch):
    vectors, unit = request.param
    has_short_vnni = (vectors, unit) == (AVX2, Unit.VNNI) and torch.cpu.get_capabilities().get("avx_vnni")
    if not (request.param == OWN_UNIT or has_short_vnni) or (unit is Unit.AMX_INT8 and IS_SANITIZED):
        source = codegen.gemm_source
        monkeypatch.setattr(codegen, "gemm_source", lambda *given: EMULATION + source(*given))
    as_machine(in_cpp._replace(vectors=runnable(vectors), l2_bytes=2**18, int8_unit=unit))


def run(algo, *call):
    return plan_for(problem_of(*call), algo)(*inputs_of(*call))[0]


def test_sums_are_exact_at_every_size_and_in_every_layout(unit):
    sizes = [size for n in range(1, 70) for size in [(n, 35, 33), (5, n, 68), (17, 35, n)]]
    sizes += [(400, 17, 128), (95, 385, 1535), (33, 64, 1536), (20, 70, 1540), (3, 40, 6500)]
    layouts = itertools.cycle(itertools.product([torch.clone, other_way_round], repeat=2))
    for m, n, k in sizes:
        for of_a, of_b in next(layouts), next(layouts), next(layouts):
            a, b = of_a(integers(m, k)), of_b(integers(k, n))
            for algo in ALGOS:
                assert torch.equal(run(algo, a, b, [], "v5; int8; store acc"), exact(a, b)), (m, n, k, algo)


def test_extremes_neither_saturate_nor_round(unit):
    """Pairs of these overflow 16 bits, and on the way to a small sum fp32 would drop the last bits."""
    a, b = torch.full((20, 8192), -128, dtype=torch.int8), torch.full((40, 8192), -128, dtype=torch.int8)
    a[1], a[2], b[1] = 127, 0, 127
    a[3, :4097], a[3, 4097:] = 127, -127
    for algo in ALGOS:
        assert torch.equal(run(algo, a, b.T, [], "v5; int8; store acc"), exact(a, b.T))


ASYMMETRIC = (
    "v5; no_autocast; int8; p0 = sub(a_max, a_min); p1 = div(p0, 255.0); p2 = maximum(p1, 1e-07); "
    "p3 = div(a_min, p2); p4 = round(p3); p5 = sub(-128.0, p4); p6 = div(a, p2); p7 = round(p6); "
    "p8 = add(p7, p5); p9 = maximum(p8, -128.0); p10 = minimum(p9, 127.0); quantise p10, p2, p5; "
    "t0 = sub(acc, q1); t1 = mul(t0, q0); store t1"
)


def asymmetric(x, b):
    low, high = x.float().aminmax(dim=-1, keepdim=True)
    scale = ((high - low) / 255).clamp(min=1e-7)
    zero = -128 - (low / scale).round()
    return (exact(((x / scale).round() + zero).clamp(-128, 127).to(torch.int8), b) - zero) * scale


def awkward_rows(m, k, dtype):
    x = torch.randn(m + 5, k)
    x[0], x[1, -1], x[2] = 0, 3000, (torch.arange(k) % 511) / 2  # the last is full of ties
    x[3, k // 2], x[4] = torch.nan, x[4].abs() + 1
    return x.to(dtype)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.slow)])
def test_rows_get_the_integers_that_eager_gives_them(dtype, unit):
    for m, n, k in (0, 9, 1), (0, 40, 15), (11, 70, 33), (12, 33, 511), (200, 20, 64), (30, 40, 6200):
        x, b = awkward_rows(m, k, dtype), integers(n, k).T
        for algo in ALGOS:
            torch.testing.assert_close(
                run(algo, x, b, [], ASYMMETRIC), asymmetric(x, b), atol=0, rtol=0, equal_nan=True
            )


def test_linked_products_quantise_each_tensor_once_and_alike(unit):
    def call(m, n, k):
        return torch.randn(m, k), integers(n, k).T, [], ASYMMETRIC

    for m, n, k in (1, 40, 70), (17, 65, 63), (700, 97, 33), (40, 6200, 20):
        test_linked_products.check(Link.SIBLINGS, [call(m, each, k) for each in (n, 2 * n + 1, 3)])
        test_linked_products.check(Link.FORCED_CHAIN, [call(m, n, k), call(m, 30, n)])


def scaled_weight(n, k, block, dtype, of_b):
    """With a value of its own in each place, and sums that are exact."""
    shape = [-(-size // each) if each else 1 for size, each in zip((k, n), block, strict=True)]
    b, zero = of_b(integers(k, n)), of_b(integers(*shape))
    scale = of_b((torch.randint(8, 16, shape) / 64).to(dtype))
    rows, columns = (torch.arange(size) // (each or size) for size, each in zip((k, n), block, strict=True))
    floats = (b.float() - zero[rows][:, columns]) * scale[rows][:, columns].float()
    return b, [scale, zero], floats


@pytest.mark.parametrize("block", [(32, 1), (1, 32), (0, 1), (1, 0), (0, 0), (5, 3), None], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16, pytest.param(F16, marks=pytest.mark.slow)])
def test_weights_are_widened_as_they_are_read(dtype, block, in_cpp, as_machine):
    as_machine(this_machine()._replace(l2_bytes=2**18))
    sizes = (1, 1, 1), (3, 70, 96), (17, 33, 47), (50, 200, 800), (2, 20, 4200)
    for (m, n, k), of_b in itertools.product(sizes, [torch.clone, other_way_round]):
        a = torch.randint(-2, 3, (m, k)).to(dtype)
        b, sides, floats = scaled_weight(n, k, block or (0, 0), dtype if m % 2 else F32, of_b)
        text = "v5; int8_weights {} {}; s0: weight_scale; s1: weight_zero; store acc".format(*block or (0, 0))
        if block is None:
            sides, floats, text = [], b, "v5; int8_weights; store acc"
        for algo in ALGOS:
            expected = (a.double() @ floats.to(dtype).double()).to(dtype)
            assert torch.equal(run(algo, a, b, sides, text), expected), (m, n, k, algo)
