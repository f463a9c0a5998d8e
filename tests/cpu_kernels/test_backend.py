"""What the backend takes on each kind of CPU, and what its report says."""

import pytest
import torch
import torch.nn.functional as F

import fusepass
from fusepass.cpu_kernels import choice
from fusepass.cpu_kernels.machine import AVX2, AVX512, NEON, Machine, Unit
from fusepass.testing import assert_node_counts, verify
from tests.helpers import FUSED, export, mlp, ops_run
from tests.triton_kernels.cases import BF16, F16, F32, sketch

ZEN = Machine(AVX2, 2**19, (), True)
XEON = Machine(AVX512, 2**20, (), False)
WITH_BF16 = XEON._replace(native_dtypes=(BF16,))
WITH_AMX = WITH_BF16._replace(bf16_unit=Unit.AMX)
ZEN_4 = ZEN._replace(native_dtypes=(BF16,), bf16_unit=Unit.DOT)


def gradients(function, *inputs):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    y = function(*inputs)
    upstream = torch.linspace(1, 2, y.numel()).bfloat16().to(y.dtype).view_as(y)
    return y, *torch.autograd.grad(y, [x for x in inputs if x.requires_grad], upstream)


def assert_as_accurate_as_eager(function, *inputs):
    wanted = gradients(function, *(x.double() if x.is_floating_point() else x for x in inputs))
    found = gradients(torch.compile(function, backend="fusepass"), *inputs)
    for got, eager, want in zip(found, gradients(function, *inputs), wanted, strict=True):
        assert (got - want).norm() <= 2 * (eager - want).norm() + torch.finfo(got.dtype).eps * want.norm()


def test_every_16_bit_product_is_taken_and_the_report_tells_the_two_gains_apart():
    inputs = [(torch.randn(shape) / 4).bfloat16() for shape in [(70, 64), (130, 64), (130,), (64, 130)]]
    assert_as_accurate_as_eager(
        lambda x, up, bias, down: F.linear(F.gelu(F.linear(x, up, bias)), down), *inputs
    )
    report = fusepass.backend_report()
    assert sorted(row["fused"] for row in report) == [
        *["matmul"] * 4,
        "matmul+bias+gelu",
        "matmul+gelu_grad+bias_grad",
    ]
    assert "2 of 6 matrix products fused; 4 of the others run on fusepass's own product" in str(report)
    assert "own product, not fused: no activation or arithmetic follows" in report.full()


def test_a_loss_of_a_few_hundred_rows_takes_its_gradients_in_the_forward():
    inputs = torch.randn(520, 160), torch.randn(2100, 160) / 12, torch.randint(2100, (520,)).sort().values
    assert_as_accurate_as_eager(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels), *inputs)
    assert [row["fused"] for row in fusepass.backend_report()] == ["matmul+cross_entropy+cross_entropy_grad"]


def test_a_tiny_product_is_taken_too():
    model, x = mlp(), torch.randn(4, 16)
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="fusepass")(x), model(x))
    assert [row["fused"] for row in fusepass.backend_report()] == ["matmul+bias+gelu", "matmul+bias"]


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_an_exported_program_trains_with_a_users_activation(dtype):
    @fusepass.activation
    def snake(x):
        return x + torch.sin(x) ** 2

    class Snake(torch.nn.Module):
        def forward(self, x):
            return x + torch.sin(x) ** 2

    model, x = mlp(Snake(), hidden=200, dtype=dtype), torch.randn(110, 200, dtype=dtype)
    result = verify(export(model, x), (x,), backward=True, patterns=[snake])
    assert_node_counts(result.forward, {FUSED: 1})
    assert result.report[0]["fused"] == "matmul+bias+snake"


@pytest.mark.parametrize(
    ("machine", "dtype", "size", "reason", "is_timed"),
    [
        (ZEN, F32, (1024, 3072, 768), None, True),
        (ZEN, F32, (1, 1536, 384), None, True),
        (XEON, F32, (8, 128, 128), None, False),
        (ZEN._replace(library_lacks_vectors=True), F32, (1, 1536, 384), None, False),
        (ZEN, F32, (65536, 2, 768), "too narrow", False),
        (XEON, F32, (1024, 768, 3072), "PyTorch's product may gain more", True),
        (XEON._replace(vectors=NEON), F32, (1024, 3072, 768), "PyTorch's product may gain more", True),
        (XEON, BF16, (1, 3072, 768), None, False),
        (XEON, BF16, (2, 3072, 768), None, False),
        (WITH_BF16, BF16, (1024, 3072, 768), "has 16-bit arithmetic", True),
        (WITH_AMX, BF16, (1024, 3072, 768), "PyTorch's product may gain more", True),
        (ZEN_4, BF16, (1024, 3072, 768), "PyTorch's product may gain more", True),
        (ZEN_4, BF16, (1024, 49152, 576), None, False),
        (ZEN_4, F32, (1024, 3072, 768), None, True),
        (WITH_AMX, BF16, (8, 512, 512), "PyTorch's product may gain more", True),
        (WITH_BF16, F16, (1024, 3072, 768), None, False),
    ],
)
def test_heuristic(machine, dtype, size, reason, is_timed):
    heuristic = choice.heuristic(sketch("gelu", dtype, *size), machine)
    assert heuristic.reason is None if reason is None else reason in heuristic.reason
    assert heuristic.is_sure != is_timed


def test_fp32_that_may_be_rounded_to_bf16_is_left_to_a_cpu_that_does_so():
    problem, machine = sketch("gelu", F32, 1024, 3072, 768), ZEN._replace(native_dtypes=(BF16,))
    assert choice.heuristic(problem, machine).reason is None
    before, torch.backends.mkldnn.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision, "bf16"
    try:
        assert (
            "16-bit" in choice.heuristic(problem, machine).reason
            and choice.heuristic(problem, ZEN).reason is None
        )
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before


def test_the_cpu_is_part_of_the_cache_key(as_machine):
    keys = set()
    for machine in ZEN, XEON, None:
        as_machine(machine)
        keys.add(fusepass.inductor_pass().uuid())
    assert len(keys - {None}) == 3


def test_the_report_says_why_a_bare_product_stays_pytorchs():
    torch.compile(torch.mm, backend="fusepass")(torch.randn(512, 512), torch.randn(512, 4))
    report = fusepass.backend_report()
    assert "Of those, PyTorch's product keeps 1, for their size or by a timing" in str(report)
    assert "left on PyTorch's product: at M=512, N=4, K=512 the result is too narrow" in report.full()


def test_it_fuses_under_inductors_freezing():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.GELU(), torch.nn.Linear(96, 8)),
        torch.randn(32, 64),
    )
    compiled = torch.compile(model, backend="fusepass", options={"freezing": True, "fusepass.always": True})
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        torch.testing.assert_close(compiled(x), model(x))
        with ops_run() as names:
            compiled(x)
    assert [row["fused"] for row in fusepass.backend_report()] == ["matmul+bias+gelu", "matmul+bias"]
    assert not {"mkl::_mkl_linear", "mkldnn::_linear_pointwise", "fusepass::gemm_epilogue"} & set(names)
