"""int8 products and int8 weights in the portable kernel, against sums in int64 and float64."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from fusepass.runtime.plans import plan_for
from fusepass.runtime.problem import Size
from fusepass.runtime.verdicts import samples, self_check
from fusepass.targets.triton import choice
from fusepass.triton_kernels import catalog
from tests.helpers import ALWAYS
from tests.triton_kernels import algos
from tests.triton_kernels.cases import (
    A100,
    BF16,
    F16,
    F32,
    GPUS,
    H100,
    MI300,
    inputs_of,
    problem_of,
    slow_but,
)
from tests.triton_kernels.test_compiled import compile_product
from tests.triton_kernels.test_gpus import assert_uses_matrix_cores, product

I8 = torch.int8
each_layout = pytest.mark.parametrize("k_major", [True, False], ids=["linear", "transposed"])


def integers(*shape, device="cpu"):
    return torch.randint(-128, 128, shape, dtype=I8, device=device)


def weight(depth, columns, k_major, device):
    b = integers(columns, depth, device=device).T if k_major else integers(depth, columns, device=device)
    b[:, 0] = -128
    return b


def run(algo, *call):
    return [x.cpu() for x in plan_for(problem_of(*call), algo)(*inputs_of(*call))]


def exact(a, b):
    return (a.cpu().long() @ b.cpu().long()).float()


def scaled_rows(rows, columns, depth, k_major=True, device="cpu"):
    a, scale = integers(rows, depth, device=device), torch.rand(rows, 1, device=device)
    a[0], a[1:2] = -128, 0
    return (
        a,
        weight(depth, columns, k_major, device),
        [scale],
        "v5; int8; s0: column; t0 = mul(acc, s0); store t0",
    )


@each_layout
@pytest.mark.parametrize(
    ("algo", "size"),
    [(algos.DECODE, (1, 1, 1)), (algos.DECODE, (19, 37, 300)), (algos.MEDIUM, (65, 64, 128))],
    ids=str,
)
def test_an_int8_product_is_exact(algo, size, k_major, device):
    a, b, (scale,), _ = call = scaled_rows(*size, k_major, device)
    assert torch.equal(run(algo, *call)[0], exact(a, b) * scale.cpu())


def test_a_gates_sums_are_rounded_only_once_past_24_bits(device):
    a, b, c = (integers(*shape, device=device) | 97 for shape in [(5, 4100), (4100, 9), (4100, 9)])
    a, b, c = a & 127, b & 127, -(c & 127)
    (found,) = run(algos.DECODE, a, b, [], "v5; int8; store acc, acc2", c)
    assert found.abs().min() > 2**25
    assert torch.equal(found, torch.cat([exact(a, b), exact(a, c)], 1))


def test_an_int8_product_with_an_adapter_and_a_column_sum(device):
    a, b, left, right = (
        integers(*shape, device=device) // 16 for shape in [(19, 40), (40, 37), (19, 3), (3, 37)]
    )
    text = "v5; int8; s0: left; s1: right; t0 = add(acc, s0); store t0; colsum t0"
    found, sums = run(algos.DECODE, a, b, [left.float(), right.float()], text)
    wanted = exact(a, b) + exact(left, right)
    assert torch.equal(found, wanted) and torch.equal(sums, wanted.sum(0))


def quantised(a, columns, block, k_major=True, zeros=True, scale_dtype=F32, count=1):
    """A call that stores the product with each of `count` weights. With no block they have no scales."""
    depth, device = a.shape[1], a.device
    b, *c = (weight(depth, columns, k_major, device) for _ in range(count))
    header, sides, kinds = "int8_weights", [], []
    if block:
        header += " {} {}".format(*block)
        shape = [-(-size // (each or size)) for size, each in zip(b.shape, block, strict=True)]
        sides = [torch.randn(shape, dtype=scale_dtype, device=device) for _ in range(count)]
        sides += [integers(*shape, device=device) for _ in range(count * zeros)]
        sides = [x.T.contiguous().T for x in sides] if k_major else sides
        kinds = [f"s{at}: weight_{'zero' if x.dtype == I8 else 'scale'}" for at, x in enumerate(sides)]
    return a, b, sides, "; ".join(["v5", header, *kinds, "store acc", *["store acc2"] * len(c)]), *c


def as_floats(b, block, dtype, scale=None, zero=None):
    if scale is None:
        return b.cpu().to(dtype)
    k, n = (torch.arange(size) // (each or size) for size, each in zip(b.shape, block, strict=True))
    steps = b.cpu().long() - (0 if zero is None else zero.cpu()[k][:, n].long())
    return (steps * scale.cpu()[k][:, n].double()).float().to(dtype)


@pytest.mark.parametrize(
    ("dtype", "block", "options"),
    [
        (BF16, None, {}),
        (F16, None, {"k_major": False, "count": 2}),
        (F32, None, {}),
        (BF16, (32, 1), {"scale_dtype": BF16}),
        (BF16, (1, 32), {"k_major": False}),
        (F16, (0, 1), {"zeros": False, "scale_dtype": F16}),
        (F16, (1, 0), {"k_major": False}),
        (F32, (0, 0), {}),
        (F32, (128, 128), {"zeros": False, "count": 2}),
        (BF16, (24, 5), {"count": 2}),
    ],
    ids=str,
)
def test_each_weight_is_rounded_as_eager_rounds_it(dtype, block, options, device):
    """A product with the identity shows the weights themselves."""
    algo = algos.MEDIUM_FP32 if dtype == F32 else algos.MEDIUM
    _, b, sides, _, *c = call = quantised(torch.eye(133, dtype=dtype, device=device), 70, block, **options)
    # Three TF32 products do not carry all of an fp32 value's bits.
    rtol = 2**-20 if dtype == F32 and device != "cpu" else 0
    for at, (found, each) in enumerate(zip(run(algo, *call), [b, *c], strict=True)):
        wanted = as_floats(each, block, dtype, *sides[at :: 1 + len(c)])
        torch.testing.assert_close(found, wanted, rtol=rtol, atol=0)


@each_layout
@pytest.mark.parametrize("depth", [1, 300, 512])
def test_a_product_with_int8_weights(depth, k_major, device):
    a = torch.randn(19, depth, dtype=F16, device=device)
    a[1] = 0
    _, b, sides, _ = call = quantised(a, 37, (32, 1), k_major)
    (found,), wanted = (
        run(algos.DECODE, *call),
        a.cpu().double() @ as_floats(b, (32, 1), F16, *sides).double(),
    )
    torch.testing.assert_close(found.double(), wanted, rtol=2**-10, atol=0.02)
    assert not found[1].any()


@pytest.mark.parametrize("block", [(0, 1), (32, 1)], ids=str)
def test_padding_does_not_overflow_where_no_weight_does(block, device):
    _, b, (scale, zero), _ = call = quantised(torch.ones(3, 5, dtype=F16, device=device), 7, block)
    b[:], zero[:], scale[:] = -127, -128, 1024
    assert torch.equal(run(algos.DECODE, *call)[0], torch.full((3, 7), 5 * 1024, dtype=F16))


def sketch(form, rows=4096, columns=1024, depth=1024):
    def floats(dtype):
        return torch.empty(rows, depth, dtype=dtype, device="meta")

    call = {
        "int8": lambda: scaled_rows(rows, columns, depth, device="meta"),
        "int8, transposed": lambda: scaled_rows(rows, columns, depth, False, "meta"),
        "weights": lambda: quantised(floats(BF16), columns, None),
        "groups": lambda: quantised(floats(BF16), columns, (32, 1), count=2),
        "groups, backward": lambda: quantised(floats(F32), columns, (1, 32), False),
    }[form]()
    return dataclasses.replace(problem_of(*call), device=torch.device("cpu"))


INTEGER_FORMS, WEIGHT_FORMS = ["int8", "int8, transposed"], ["weights", "groups", "groups, backward"]


@pytest.mark.parametrize("form", ["int8", "groups"])
def test_the_self_check_passes_with_64_bit_offsets(form, device):
    problem = dataclasses.replace(sketch(form), device=torch.device(device), is_dynamic=True)
    assert self_check.wrong_result(samples.resized(problem, Size(5, 40, 72)), algos.DECODE) is None


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("form", ["int8", "groups", "groups, backward"])
def test_only_timing_chooses_the_kernel(form, tf32):
    for size in (4096, 1024, 1024), (1, 576, 1536), (8192, 8192, 16384):
        plausible, doubt = choice.heuristic(dataclasses.replace(sketch(form, *size), tf32=tf32), H100)
        assert {algo.name for algo in plausible} == {"portable"} and "only timing" in doubt


_WARP = r"mma\.sync\.aligned\.m16n8k32\.row\.col(\.satfinite)?\.s32\.s8\.s8\.s32"
INSTRUCTIONS = {
    **dict.fromkeys(["sm_80", "sm_89", "sm_120"], _WARP),
    "sm_90": r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k32\.s32\.s8\.s8",
    "sm_100": rf"tcgen05\.mma\.cta_group::1\.kind::i8|{_WARP}",
    **dict.fromkeys(["gfx90a", "gfx942", "gfx950"], r"v_mfma_i32_\d+x\d+x\d+_?i8"),
}


def names(each):
    return getattr(each, "arch", each)


@pytest.mark.parametrize(
    ("form", "gpu"),
    slow_but(
        [("int8", gpu) for gpu in (A100, H100, MI300)], [(x, gpu) for x in INTEGER_FORMS for gpu in GPUS]
    ),
    ids=names,
)
def test_an_int8_product_takes_the_int8_instructions(form, gpu, offline):
    problem = sketch(form)
    assert re.search(INSTRUCTIONS[gpu.arch], offline(product, gpu, catalog.algos(problem, gpu)[0], problem))


def test_the_largest_int8_tile_fits_in_registers(offline):
    problem = sketch("int8")
    assert offline(compile_product, A100, catalog.algos(problem, A100)[0], problem).spilled_bytes == 0


@pytest.mark.parametrize(
    ("form", "gpu"),
    slow_but(
        [("groups", A100), ("weights", MI300)],
        [(x, gpu) for x in WEIGHT_FORMS for gpu in (A100, H100, MI300)],
    ),
    ids=names,
)
def test_int8_weights_take_the_instructions_for_floats(form, gpu, offline):
    problem = sketch(form)
    assert_uses_matrix_cores(gpu, catalog.algos(problem, gpu)[-2], problem, offline)


def both_forms(a, b, scale, zero):
    op = torch.ops.fusepass.gemm_epilogue
    y = op(a, b, [], "v5; int8; t0 = to_f16(acc); store t0")
    return op(y, b, [scale, zero], "v5; int8_weights 32 1; s0: weight_scale; s1: weight_zero; store acc")


@mock.patch.object(choice, "TINY", 2**40)  # untimed, only a tiny product takes the kernel
def under_inductor():
    _, b, sides, _ = quantised(torch.empty(1, 256, device="meta"), 256, (32, 1))
    inputs = [torch.empty_like(x, device="cuda") for x in (integers(2048, 256), b, *sides)]
    torch._dynamo.mark_dynamic(inputs[0], 0)
    compiled = torch.compile(both_forms, backend="fusepass", options=ALWAYS)
    (code,) = run_and_get_code(compiled, *inputs)[1]
    return re.findall(r"(\w+)_\d+\.run\(", code)


@pytest.mark.slow
def test_inductor_launches_both_forms(on_stub):
    assert on_stub(under_inductor) == ["fusepass_portable"] * 2
