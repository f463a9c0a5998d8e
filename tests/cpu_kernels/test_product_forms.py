"""Side products, groups, gathered rows and interleaved results, in both ways to multiply."""

import pytest
import torch

from fusepass.cpu_kernels import choice
from fusepass.runtime import launch
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.target import target_for
from tests import product_forms as forms
from tests.product_forms import assert_exact, endings
from tests.triton_kernels.cases import BF16, F16, F32
from tests.triton_kernels.test_kernels import LAYOUTS

each_algo = pytest.mark.parametrize("algo", [choice.TILES, choice.FEW_ROWS, choice.LIBRARY], ids=str)


@each_algo
@pytest.mark.parametrize(("dtype", "factors"), [(F32, F32), (BF16, F32), (F16, F16)], ids=str)
def test_an_adapter_of_every_rank_and_size(dtype, factors, algo, machine):
    sizes = [(19, 35, 9, rank) for rank in (1, 2, 15, 16, 17, 64)] + [
        (rows, 35, 9, 4) for rows in range(1, 20)
    ]
    sizes += [(7, columns, 9, 4) for columns in range(1, 6 * machine.vectors.lanes + 2)]
    for size in sizes:
        for k_major in True, False:
            assert_exact(algo, *forms.adapted(dtype, *size, factors, k_major))


@pytest.mark.parametrize("size", [(200, 900, 800, 16), (100, 70, 30, 1100), (1537, 17, 40, 385)], ids=str)
def test_adapters_over_several_blocks(size, machine):
    assert_exact(choice.TILES, *forms.adapted(F32, *size))
    assert_exact(choice.TILES, *forms.adapted_gate(BF16, *size, F32))
    assert_exact(choice.FEW_ROWS, *forms.adapted_gate(BF16, 5, *size[1:], F32))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_of_an_adapter(layout):
    for rows in 2, 50:
        (a, b, sides, text), _ = forms.adapted(F32, rows, 45, 67, 5)
        sides = [*map(LAYOUTS[layout], sides[:2]), sides[2]]
        total = a @ b + sides[0] @ sides[1]
        assert_exact(None, (a, b, sides, text), [total * sides[2], total.sum(0)])


def test_an_adapter_in_the_other_16_bit_dtype_is_multiplied_by_pytorch():
    call, wanted = forms.adapted(BF16, 50, 45, 67, 5, F16)
    assert_exact(None, call, wanted)
    assert decide(forms.problem_of(*call)).algo == choice.LIBRARY


@each_algo
@pytest.mark.parametrize("name", endings(1))
def test_groups(name, algo, machine):
    for size in (23, 35, 19), (410, 70, 400):
        for k_major in True, False:
            assert_exact(algo, *forms.grouped(F32, *size, endings(size[0])[name], k_major))
            if k_major or algo != choice.FEW_ROWS:  # which needs a stride of 1
                assert_exact(algo, *forms.gathered_gate(BF16, *size, endings(size[0])[name], k_major))


@each_algo
@pytest.mark.parametrize("name", endings(1))
def test_groups_along_the_depth(name, algo, machine):
    for size in (7, 35, 19), (100, 70, 1300):
        assert_exact(algo, *forms.by_depth(F16, *size, endings(size[2])[name]))


def test_a_nan_in_one_group_stays_there():
    (a, b, sides, text), (wanted,) = forms.grouped(F32, 60, 35, 19, [20, 20, 41])
    a[41:], b[1], b[2] = torch.nan, torch.nan, torch.nan  # rows in no group, an empty group, and the last
    wanted[20:41] = torch.nan
    torch.testing.assert_close(launch.gemm(a, b, sides, text)[0], wanted.float(), equal_nan=True)


@each_algo
def test_interleaved_results(algo, machine):
    for columns in *range(1, 6 * machine.vectors.lanes + 2), 900:
        assert_exact(algo, *forms.interleaved(BF16, 19, columns, 9))


def test_same_bits_on_any_number_of_threads():
    (a, b, sides, text), _ = forms.grouped(F32, 700, 300, 500, [3, 3, 500, 700])
    call = a.normal_(), b.normal_(), sides, text
    (first,) = launch.gemm(*call)
    for threads in 1, 2, 7:
        torch.set_num_threads(threads)
        assert torch.equal(launch.gemm(*call)[0], first)


def test_few_rows_leaves_a_weight_that_it_cannot_read_where_it_lies():
    (a, b, sides, text), _ = forms.grouped(F32, 1, 64, 16, [0, 1])
    b = b[..., ::2, :1].repeat(1, 2, 2)[..., :1].expand(-1, -1, 64)
    problem = forms.problem_of(a, b, sides, text)
    assert target_for(a.device).kernels(problem) == [choice.TILES]
    assert_exact(None, (a, b, sides, text), [a @ b[1] * sides[1] + 1])
    assert_exact(choice.EITHER, (a, b, sides, text), [a @ b[1] * sides[1] + 1])


def test_all_threads_flush_subnormals_if_the_caller_does():
    a, b = torch.full((4096, 8), 1e-30), torch.full((8, 256), 1e-10)
    assert launch.gemm(a, b, [], "v1; t0 = mul(acc, 2); store t0")[0].view(torch.int32).all()
    torch.set_flush_denormal(True)
    try:
        results = [launch.gemm(a, b, [], "v1; t0 = mul(acc, 2); store t0")[0] for _ in range(10)]
    finally:
        torch.set_flush_denormal(False)
    assert not torch.stack(results).view(torch.int32).any()


def test_an_epilogue_that_would_compile_for_minutes_runs_in_aten_with_a_reason():
    steps = "; ".join(f"t{i} = mish_slope({f't{i - 1}' if i else 'acc'})" for i in range(128))
    call = torch.randn(8, 8), torch.randn(8, 8), [], f"v1; {steps}; store t127"
    assert launch.gemm(*call)[0].isfinite().all()
    assert "over 48 functions" in decide(forms.problem_of(*call), against_inductor=True).reason
