"""Both ways to multiply against float64, on numbers whose sums are exact, so that one wrong element shows."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusepass.cpu_kernels import choice, compiler
from fusepass.epilogue.expr import ACC, side
from fusepass.epilogue.kinds import MATRIX, STORE
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import parse
from fusepass.runtime import launch
from fusepass.runtime.plans import plan_for, pointwise
from fusepass.targets import cpu
from tests.triton_kernels import cases
from tests.triton_kernels.cases import BF16, CASES, F16, F32, arguments, grid, inputs_of, problem_of, text_of
from tests.triton_kernels.test_kernels import BATCH_LAYOUTS, LAYOUTS, padded


def assert_right(*call):
    """Only AVX-512 has the fast forms."""
    cases.assert_right(*call, fast_forms=cpu.this_machine().vectors.lanes == 16)


def check(algo, *call):
    assert_right(plan_for(problem_of(*call), algo)(*inputs_of(*call)), *call)


def other_way_round(x):
    return x.contiguous() if x.stride(-1) != 1 else x.mT.contiguous().mT


@pytest.mark.parametrize(("name", "dtype"), list(zip(CASES, itertools.cycle([F16, BF16, F32]), strict=False)))
def test_epilogue(name, dtype, machine):
    for algo, size in (choice.TILES, (100, 450, 530)), (choice.FEW_ROWS, (7, 210, 67)):
        check(algo, *arguments(name, dtype, *size))


@pytest.mark.parametrize("algo", [choice.TILES, choice.FEW_ROWS], ids=str)
@pytest.mark.parametrize(("flips_a", "flips_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_every_size_up_to_two_tiles(dtype, flips_a, flips_b, algo, machine):
    limit = 2 * 3 * machine.vectors.lanes + 1
    sizes = [(rows, 35, 19) for rows in range(1, 34)] + [(17, columns, 19) for columns in range(1, limit + 1)]
    for size in sizes + [(17, 35, depth) for depth in range(1, 66)]:
        a, b, _, _ = arguments("no sides", dtype, *size)
        a, b = other_way_round(a) if flips_a else a, other_way_round(b) if flips_b else b
        (got,) = plan_for(problem_of(a, b, [], "v1; store acc"), algo)(a, b)
        assert torch.equal(got, (a.double() @ b.double()).to(dtype)), size


@pytest.mark.parametrize("flips_a", [False, True])
@pytest.mark.parametrize(
    "size",
    [(1537, 17, 40), (769, 900, 385), (97, 385, 383), (96, 384, 384), (49, 2000, 769), (3000, 400, 8)],
    ids=str,
)
def test_sizes_around_the_blocks(size, flips_a, machine):
    a, b, sides, text, c = arguments("gated+slopes", BF16, *size)
    check(choice.TILES, other_way_round(a) if flips_a else a, b, sides, text, c)
    a, *rest = arguments("two tiles", F32, *size)
    check(choice.TILES, other_way_round(a) if flips_a else a, *rest)


@pytest.mark.parametrize("name", ["gelu", "gated backward"])
@pytest.mark.parametrize("size", [(1, 5000, 70), (3, 50, 4097), (8, 1100, 4096), (32, 100, 8200)], ids=str)
def test_few_rows_over_several_blocks(size, name, machine):
    check(choice.FEW_ROWS, *arguments(name, F16, *size))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["everything", "gated dropout"])
def test_strides(name, layout, machine):
    for rows in 2, 50:
        a, b, sides, text, *c = arguments(name, F16, rows, 45, 67)
        a, b, *sides = map(LAYOUTS[layout], (a, b, *sides))
        assert_right(launch.gemm(a, b, sides, text, *c), a, b, sides, text, *c)


@pytest.mark.parametrize("rows", [2, 50])
@pytest.mark.parametrize("name", ["everything", "groups", "gated backward"])
def test_batch(name, rows, machine):
    call = arguments(name, F16, rows, 21, 40, batch=(2, 3))
    assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize("operand", [0, 1, 4], ids=["a", "b", "c"])
@pytest.mark.parametrize("layout", BATCH_LAYOUTS)
def test_batch_strides(layout, operand):
    for rows in 2, 50:
        call = list(arguments("gated dropout", F16, rows, 6, 7, batch=(2, 2)))
        call[operand] = BATCH_LAYOUTS[layout](call[operand])
        assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize(
    "size", [(0, 4, 3), (2, 0, 3), (2, 4, 0), (33, 1, 67), (2, 4, 1), (1, 1, 1)], ids=str
)
def test_sizes_of_zero_and_one(size):
    call = arguments("everything", F16, *size)
    assert_right(launch.gemm(*call), *call)


def test_a_million_rows():
    call = arguments("times slope", BF16, 10**6, 3, 2)
    assert_right(launch.gemm(*call), *call)


@pytest.mark.parametrize("algo", [choice.TILES, choice.FEW_ROWS], ids=str)
def test_offsets_past_int32(algo):
    def far_apart(x):  # pages that are never touched take no memory
        return x.new_empty(3, 2**30 + 16)[:, : x.shape[1]].copy_(x)

    a, b, (mask,), text = arguments("masked", F16, 3, 3, 3)
    check(algo, far_apart(a), b, [far_apart(mask)], text)
    check(algo, a, far_apart(b), [mask], text)
    check(algo, far_apart(a.T).T, far_apart(b.T).T, [mask], text)


@pytest.mark.parametrize("rows", [2, 50])
def test_infinities_stay_in_their_own_row_and_column(rows, machine):
    a, b, _, _ = arguments("no sides", F32, rows, 37, 45)
    a[-1, -1], b[0, -1] = torch.inf, torch.nan
    (got,) = launch.gemm(a, b, [], "v1; store acc")
    torch.testing.assert_close(got, (a[:, :, None] * b).sum(1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["times slope of", "everything", "gated backward", "groups"])
def test_pointwise_reads_any_strides(name, machine):
    a, b, sides, text = arguments(name, F16, 150, 430, 8)
    assert_right(pointwise(padded(a @ b), sides, parse(text)), a, b, sides, text)


def test_pointwise_takes_more_sides_and_outputs_than_a_text_may():
    x, *sides = (torch.randn(2, 3, 5) for _ in range(11))
    epilogue = Epilogue((MATRIX,) * 10, tuple(Output(STORE, ACC * side(index)) for index in range(10)))
    for got, factor in zip(pointwise(x, sides, epilogue), sides, strict=True):
        assert torch.equal(got, x * factor)


@pytest.mark.parametrize("name", ["gelu+slope", "gated+slopes", "times slope"])
def test_a_cpu_with_16_bit_arithmetic_runs_pytorchs_product(name, in_cpp, as_machine):
    as_machine(in_cpp._replace(native_dtypes=(BF16,)))
    call = arguments(name, BF16, 70, 130, 40)  # a smaller one takes the kernel on any CPU
    launch.gemm(*call)  # the self-check has products of its own
    with torch.profiler.profile() as profile:
        results = launch.gemm(*call)
    assert {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}
    assert_right(results, *call)


@pytest.mark.parametrize("rows", [3, 300])
def test_same_bits_on_any_number_of_threads_and_with_a_stored_slope(rows):
    a, b, bias = torch.randn(rows, 700), torch.randn(500, 700).T / 26, torch.randn(500)
    (first,) = launch.gemm(a, b, [bias], text_of("gelu", F32))
    for threads, name in itertools.product([1, 2, 7], ["gelu", "gelu+slope"]):
        torch.set_num_threads(threads)
        assert torch.equal(launch.gemm(a, b, [bias], text_of(name, F32))[0], first)


def test_callers_on_several_threads_get_the_same_bits():
    call = torch.randn(300, 700), torch.randn(700, 500), [torch.randn(300, 500)], text_of("times slope", F32)
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: launch.gemm(*call), range(12))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other, strict=True))


@pytest.mark.parametrize("flips_b", [False, True])
@pytest.mark.parametrize("rows", [1, 64])
def test_a_long_biased_sum_is_as_accurate_as_pytorchs(rows, flips_b):
    a, b = torch.rand(rows, 50_000) + 1, torch.rand(50_000, 48) + 1
    b = other_way_round(b) if flips_b else b
    (got,), want = launch.gemm(a, b, [], "v1; store acc"), a.double() @ b.double()
    assert (got - want).norm() <= 2 * (a @ b - want).norm() + torch.finfo(F32).eps * want.norm()


@pytest.mark.parametrize("add", [False, True])
def test_a_product_into_fp32_is_never_rounded_to_16_bits(add):
    a, b, out = grid((70, 900), BF16, 9, 1.0), grid((900, 50), BF16, 9, 1.0), grid((70, 50), F32, 9, 0.25)
    want = a.float() @ b.float() + out * add
    launch.multiply_into(out, a, b, add)
    assert torch.equal(out, want)


def test_a_new_row_count_compiles_nothing():
    launch.gemm(*arguments("gated+slopes", BF16, 5, 40, 24))
    compiled = compiler.load.cache_info().misses
    for rows in 1, 2, 33, 1000:
        launch.gemm(*arguments("gated+slopes", BF16, rows, 40, 24))
    assert compiler.load.cache_info().misses == compiled


@pytest.mark.parametrize("threads", [2, 6, 64])
@pytest.mark.parametrize("size", [(1, 5000, 13), (47, 100, 513), (3100, 900, 9), (49, 1, 2000)], ids=str)
def test_blocks_cover_a_product_once_on_any_number_of_threads(size, threads):
    torch.set_num_threads(threads)
    check(choice.EITHER, *arguments("times slope", F32, *size))


def test_no_result_is_a_view_so_callers_may_overwrite_them(in_cpp):
    a, b, sides, text = arguments("times slope", F32, 50, 20, 8)
    plan = plan_for(problem_of(a, b, sides, text), choice.TILES)
    assert not any(x._is_view() for x in plan(a, b, *sides))
