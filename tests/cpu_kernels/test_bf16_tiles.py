"""`tiles` with each kind of bf16 instructions, which are emulated if this CPU lacks them."""

import itertools
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.cpu_kernels import choice, codegen
from fusepass.cpu_kernels.machine import AVX512, Unit, this_machine
from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for
from tests import product_forms as forms
from tests.cpu_kernels import test_attention_kernels, test_linked_products, test_narrowed_weights
from tests.cpu_kernels.conftest import IS_SANITIZED, runnable
from tests.cpu_kernels.test_backend import assert_as_accurate_as_eager
from tests.cpu_kernels.test_products import check, other_way_round
from tests.triton_kernels import test_heads as heads
from tests.triton_kernels.cases import BF16, F32, arguments, grid, problem_of
from tests.triton_kernels.test_kernels import LAYOUTS

EMULATION = Path(__file__).with_name("emulated.h").read_text()
# A CPU with AMX has the dot product too.
PRESENT = {Unit.VECTOR: [], Unit.DOT: [Unit.DOT], Unit.AMX: [Unit.DOT, Unit.AMX]}[this_machine().bf16_unit]
UNITS = [
    pytest.param(each, marks=[pytest.mark.slow] * (each not in PRESENT)) for each in (Unit.DOT, Unit.AMX)
]


@pytest.fixture(autouse=True, params=UNITS, ids=lambda unit: unit.name)
def unit(request, in_cpp, as_machine, monkeypatch):
    """With a small L2, so that small products span several blocks. A sanitizer cannot see into AMX."""
    if request.param not in PRESENT or (request.param is Unit.AMX and IS_SANITIZED):
        source = codegen.gemm_source
        monkeypatch.setattr(codegen, "gemm_source", lambda *given: EMULATION + source(*given))
    machine = in_cpp._replace(vectors=runnable(AVX512), l2_bytes=2**18, native_dtypes=(BF16,))
    as_machine(machine._replace(bf16_unit=request.param))


def product(a, b):
    return plan_for(problem_of(a, b, [], "v1; store acc"), choice.TILES)(a, b)[0]


def test_bf16_alone_is_multiplied_without_widening():
    """The instructions count a subnormal number as zero."""
    subnormal, large = torch.full((40, 64), 2.0**-130), torch.full((64, 40), 2.0**100)
    assert torch.equal(product(subnormal, large), torch.full((40, 40), 2.0**-24))
    assert torch.equal(product(subnormal.bfloat16(), large.bfloat16()), torch.zeros(40, 40))


@pytest.mark.parametrize(("flips_a", "flips_b"), list(itertools.product([False, True], repeat=2)))
def test_every_size_up_to_two_tiles_and_around_the_blocks(flips_a, flips_b):
    sizes = [size for n in range(1, 66) for size in [(n, 35, 33), (33, n, 33), (17, 35, n)]]
    sizes += [(1537, 17, 40), (95, 385, 767), (96, 384, 768), (97, 900, 769), (200, 70, 1600)]
    for size in sizes:
        a, b, _, _ = arguments("no sides", BF16, *size)
        a, b = other_way_round(a) if flips_a else a, other_way_round(b) if flips_b else b
        assert torch.equal(product(a, b), (a.double() @ b.double()).to(BF16)), size


@pytest.mark.parametrize("name", ["everything", "gated+slopes"])
def test_epilogue(name):
    check(choice.TILES, *arguments(name, BF16, 200, 450, 800))
    check(choice.TILES, *arguments(name, BF16, 50, 40, 70, batch=(2, 3)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(layout):
    a, b = map(LAYOUTS[layout], arguments("no sides", BF16, 50, 45, 67)[:2])
    assert torch.equal(product(a, b), (a.double() @ b.double()).to(BF16))


@pytest.mark.parametrize("flipped", [False, True])
def test_fp32_weights(flipped):
    for size in (17, 35, 33), (49, 130, 1601):
        test_narrowed_weights.check_kernel(choice.TILES, BF16, *size, flipped)


def test_adapters():
    forms.assert_exact(choice.TILES, *forms.adapted_gate(BF16, 500, 400, 800, 17, F32))


@pytest.mark.parametrize("name", forms.endings(1))
def test_groups(name):
    for k_major in True, False:
        forms.assert_exact(
            choice.TILES, *forms.gathered_gate(BF16, 210, 70, 90, forms.endings(210)[name], k_major)
        )
    forms.assert_exact(choice.TILES, *forms.by_depth(BF16, 100, 70, 1701, forms.endings(1701)[name]))


def test_row_reductions():
    a, b, sides, text = call = heads.call_of("loss", BF16, 130, 1001, 800)
    heads.assert_right(plan_for(problem_of(*call), choice.TILES)(a, b, *sides), a, b, sides, text)


def test_nothing_beside_the_operands_is_read_and_infinities_stay_in_their_own_row_and_column():
    a, b = (torch.full(size, torch.nan, dtype=BF16) for size in [(64, 64), (64, 64)])
    a, b = a[:50, :45].copy_(grid((50, 45), BF16, 9, 1.0)), b[:45, :37].copy_(grid((45, 37), BF16, 9, 1.0))
    a[-1, -1], b[0, -1] = torch.inf, torch.nan
    want = (a.float()[:, :, None] * b.float()).sum(1).to(BF16)
    torch.testing.assert_close(product(a, b), want, rtol=0, atol=0, equal_nan=True)


def test_a_product_into_fp32_is_never_rounded_to_16_bits():
    a, b, out = grid((70, 900), BF16, 9, 1.0), grid((900, 50), BF16, 9, 1.0), grid((70, 50), F32, 9, 0.25)
    want = a.float() @ b.float() + out
    launch.multiply_into(out, a, b, True)
    assert torch.equal(out, want)


def test_same_bits_on_any_number_of_threads_and_between_pytorchs_own_products():
    a, b = torch.randn(300, 900, dtype=BF16), torch.randn(900, 200, dtype=BF16)
    first, eager = product(a, b), a @ b
    assert torch.equal(product(a, b), first) and torch.equal(a @ b, eager)
    for threads in 1, 2, 7:
        torch.set_num_threads(threads)
        assert torch.equal(product(a, b), first)


def test_a_loss_of_sorted_labels_trains_as_accurately_as_in_eager():
    x, weight = torch.randn(520, 160, dtype=BF16) + 1, torch.randn(2100, 160, dtype=BF16) / 12
    assert_as_accurate_as_eager(
        lambda x, w, labels: F.cross_entropy(F.linear(x, w).float(), labels),
        *(x, weight, torch.randint(2100, (520,)).sort().values),
    )
    assert "cross_entropy" in fusepass.backend_report()[0]["fused"]


def test_attention():
    test_attention_kernels.check_sizes(BF16)
    test_attention_kernels.check_masks(BF16)


def test_siblings_and_chains():
    test_linked_products.check_sizes(BF16)
