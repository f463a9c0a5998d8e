"""The entry points: checking arguments, reusing plans, and where ATen does the work."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fusepass.epilogue.text import EpilogueError, parse
from fusepass.runtime import launch
from fusepass.runtime import plans as kept
from fusepass.runtime.plans import pointwise
from fusepass.triton_kernels.common import plans
from tests.helpers import python
from tests.triton_kernels.cases import B200, F16, F32, arguments, assert_right, text_of


@pytest.fixture
def planned(monkeypatch):
    monkeypatch.setenv("FUSEPASS_SELF_CHECK", "0")  # it makes plans of its own
    with mock.patch.object(plans, "product_plan", wraps=plans.product_plan) as spy:
        yield spy


def test_plan_is_reused_for_other_tensors(planned, device):
    for call in [arguments("gelu", F16, 4, 8, 8, device) for _ in range(3)]:
        assert_right(launch.gemm(*call), *call)
    assert planned.call_count == 1


def test_plan_is_not_reused_for_another_alignment_stride_or_dtype(planned, device):
    a, b, (bias,), text = arguments("gelu", F16, 16, 16, 16, device)
    shifted = a.new_empty(257)[1:].view(16, 16).copy_(a)
    for call in [
        (a, b, [bias], text),
        (shifted, b, [bias], text),
        (a.T, b, [bias], text),
        (a, b, [bias.float()], text),
    ]:
        assert_right(launch.gemm(*call), *call)
    assert planned.call_count == 4


def test_plan_follows_the_tf32_setting(planned, device, matmul_settings):
    for precision in ("ieee", "tf32", "ieee"):
        matmul_settings.fp32_precision = precision
        launch.gemm(*arguments("gelu", F32, 4, 8, 8, device))
    assert [call.args[0].tf32 for call in planned.call_args_list] == [False, True]


def test_oldest_plan_makes_room(planned, device, monkeypatch):
    monkeypatch.setattr(kept, "MAX_PLANS", 2)
    for rows in (1, 2, 3, 2, 1):
        launch.gemm(*arguments("no sides", F16, rows, 8, 8, device))
    assert [call.args[0].rows for call in planned.call_args_list] == [1, 2, 3, 1]


def test_two_threads_from_cold(device):
    calls = [arguments("times slope", F16, 70, 24, 40, device) for _ in range(4)]
    with ThreadPoolExecutor(2) as pool:
        for call, outputs in zip(calls, pool.map(lambda call: launch.gemm(*call), calls), strict=True):
            assert_right(outputs, *call)


def test_outputs_are_fresh_and_inputs_untouched(device):
    a, b, (tile,), _ = arguments("times slope", F16, 4, 8, 8, device)
    before, version = tile.clone(), tile._version
    outputs = launch.gemm(a, b, [tile], "v1; s0: tile; t0 = mul(acc, s0); store s0; store s0; store t0")
    assert len({each.data_ptr() for each in (tile, *outputs)}) == 4
    assert torch.equal(tile, before) and tile._version == version


def test_float64_keeps_its_precision(planned, device):
    a = torch.ones(2, 2, dtype=torch.float64, device=device)
    (got,) = launch.gemm(a, a, [a[0] * 2**-40], "v1; s0: row; t0 = bias(acc, s0); store t0")
    assert torch.equal(got, a * (2 + 2**-40))
    assert not planned.called


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, bias: (a, b[1:], [bias]), "cannot multiply"),
        (lambda a, b, bias: (a, b.float(), [bias]), "floating-point dtype"),
        (lambda a, b, bias: (a, b, [bias[:, 1:]]), "must flatten"),
        (lambda a, b, bias: (a, b, [bias.to("meta")]), "one device"),
        (lambda a, b, bias: (a, b, []), "side inputs"),
        (lambda a, b, bias: (a.to_sparse(), b, [bias]), "dense tensors"),
    ],
)
def test_bad_arguments_are_refused_after_good_ones(change, message, device):
    a, b, (bias,), text = arguments("gelu", F16, 4, 8, 8, device)
    launch.gemm(a, b, [bias], text)
    with pytest.raises(EpilogueError, match=message):
        launch.gemm(*change(a, b, bias), text)


@pytest.mark.parametrize(("shapes", "message"), [([(3, 8)], "must flatten"), ([], "side inputs")])
def test_pointwise_refuses_sides_that_do_not_fit(shapes, message, device):
    x, *sides = (torch.ones(shape, device=device) for shape in [(4, 8), *shapes])
    with pytest.raises(EpilogueError, match=message):
        pointwise(x, sides, parse(text_of("sum only", F32)))


def test_a_cpu_needs_neither_triton_nor_cuda():
    script = """
import sys, torch
sys.modules["triton"] = torch.cuda._lazy_init = None
from fusepass import targets
from fusepass.runtime import launch
from tests.triton_kernels.cases import F16, arguments, assert_right
call = arguments("gelu", F16, 4, 8, 8)
assert_right(launch.gemm(*call), *call)
print(targets.fingerprint())
"""
    assert "interpreter=False" in python("-c", script, TRITON_INTERPRET="0").stdout


WITHOUT_A_NAME = """
import pytest, torch
from triton.experimental.gluon.language.nvidia.hopper import tma
for name in ("async_load", "async_copy_global_to_shared"):
    vars(tma).pop(name, None)
import fusepass
from fusepass.triton_kernels import catalog
from tests.triton_kernels.cases import BF16, H100, arguments, assert_right, sketch
call = arguments("gelu", BF16, 8, 8, 8)
assert_right([torch.ops.fusepass.gemm_epilogue(*call)], *call)
with pytest.warns(UserWarning, match="hopper kernel does not work with this .*async_copy_global_to_shared"):
    able = catalog.algos(sketch("gelu", BF16, 8192, 3072, 768), H100)
assert {algo.name for algo in able} == {"portable"}
"""


def test_a_triton_without_one_of_gluons_names_loses_only_the_hopper_kernel():
    python("-c", WITHOUT_A_NAME, TRITON_INTERPRET="1")


def test_a_kernel_must_fit_blackwells_tensor_memory():
    kernels = (SimpleNamespace(metadata=SimpleNamespace(shared=0, tmem_size=n)) for n in (None, 512, 1024))
    assert [plans._fits(kernel, B200) for kernel in kernels] == [True, True, False]
