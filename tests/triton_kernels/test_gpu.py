"""What only a GPU can show. The other kernel tests run on the GPU too, where there is one."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fusepass import tuner
from fusepass.runtime import launch
from fusepass.runtime.dispatch import tuning
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.plans import plan_for
from fusepass.triton_kernels.common import gpus, plans
from tests.triton_kernels import algos
from tests.triton_kernels.cases import (
    BF16,
    CASES,
    F16,
    F32,
    arguments,
    assert_right,
    inputs_of,
    problem_of,
    text_of,
)

pytestmark = pytest.mark.gpu

RELU = "v1; s0: row; t0 = bias(acc, s0); t1 = relu(t0); store t1"
KERNELS = [*algos.PORTABLE, algos.TURNS]


def planned(algo, call, gpu=None):
    problem, gpu = problem_of(*call), gpu or gpus.gpu_of(call[0].device)
    if not algo.is_library and not algo.kernel.accepts(problem, gpu):
        pytest.skip(f"{gpu.name} does not run this on {algo}")
    plan = plan_for(problem, algo) if algo.is_library else plans.product_plan(problem, algo, gpu)
    return lambda: plan(*inputs_of(*call))


def dtype_for(algo):
    return F32 if algo in (algos.DECODE_FP32, algos.MEDIUM_FP32, algos.LARGE_FP32) else F16


def ones(*shape):
    return torch.ones(shape, dtype=F16, device="cuda")


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("algo", [algos.TURNS, algos.LARGEST], ids=str)
def test_large_tile_is_right_and_repeats_itself(algo, name, dtype):
    for size in [(2, 16, 8), (200, 144, 72), (4099, 1000, 520), (20000, 2064, 64), (8192, 3072, 768)]:
        call = arguments(name, dtype, *size, "cuda")
        run = planned(algo, call)
        first = run()
        assert_right(first, *call)
        for _ in range(20):  # a race need not show every time
            assert all(map(torch.equal, run(), first))


@pytest.mark.parametrize("name", ["gelu+slope", "times slope", "gated+slopes", "gated backward"])
@pytest.mark.parametrize("algo", KERNELS, ids=str)
def test_every_tile(algo, name):
    call = arguments(name, dtype_for(algo), 3000, 2064, 784, "cuda")
    assert_right(planned(algo, call)(), *call)


@pytest.mark.parametrize("algo", [*KERNELS, algos.LIBRARY], ids=str)
def test_accuracy_rule_and_same_bits_with_a_stored_slope(algo):
    dtype = dtype_for(algo)
    a, weight, bias = (
        torch.randn(shape, device="cuda").to(dtype) for shape in ((2048, 768), (3072, 768), (3072,))
    )
    weight /= 768**0.5
    got, again = (
        planned(algo, (a, weight.T, [bias], text_of(name, dtype)))()[0] for name in ("gelu", "gelu+slope")
    )
    want, eager = (
        F.gelu(F.linear(a.double(), weight.double(), bias.double())),
        F.gelu(F.linear(a, weight, bias)),
    )
    assert (got - want).norm() <= 2 * (eager - want).norm() + torch.finfo(dtype).eps * want.norm()
    assert torch.equal(got, again)


@pytest.mark.parametrize("algo", KERNELS, ids=str)
def test_relu_keeps_nan(algo):
    a = ones(3, 8).to(dtype_for(algo))
    a[:, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    (got,) = planned(algo, (a, a.new_ones(8, 8), [], text_of("no sides", a.dtype)))()
    torch.testing.assert_close(got, a[:, :1].relu().expand(3, 8), rtol=0, atol=0, equal_nan=True)


def test_tf32_is_used_once_allowed_and_rounds_to_nearest(matmul_settings):
    eye = torch.eye(64, device="cuda")
    call = eye * 2049.5, eye, [], text_of("no sides", F32)
    assert torch.equal(launch.gemm(*call)[0], eye * 2049.5)
    matmul_settings.fp32_precision = "tf32"
    assert torch.equal(launch.gemm(*call)[0], eye * 2050)


@pytest.mark.parametrize("rows", [64, 2**16])
def test_unaligned_input_after_an_aligned_one(rows):
    inputs = [
        ones(rows, 64),
        ones(rows, 65)[:, :64],
        ones(rows * 64 + 1)[1:].view(rows, 64),
        ones(64, rows + 63).T[:rows],
    ]
    for x in inputs:
        assert (launch.gemm(x, ones(64, 64).T, [ones(64)], RELU)[0] == 65).all()


@pytest.mark.parametrize("algo", [algos.TURNS, algos.LARGE, algos.LIBRARY], ids=str)
def test_more_than_two_billion_elements(algo):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB")
    x = ones(2**19 + 1, 16) * 0
    x[-1] = 1
    (y,) = planned(algo, (x, ones(4096, 16).T, [ones(4096)], RELU))()
    assert [each.item() for each in (*y[:-1].aminmax(), *y[-1].aminmax())] == [1, 1, 17, 17]


@pytest.mark.parametrize("name", ["gated", "gated+slopes", "gated dropout", "gated backward", "groups"])
@pytest.mark.parametrize("algo", [*KERNELS, algos.LIBRARY], ids=str)
def test_batch(algo, name):
    call = arguments(name, dtype_for(algo), 384, 1000, 192, "cuda", batch=(9,))
    assert_right(planned(algo, call)(), *call)


def test_batch_of_more_than_65535():
    call = arguments("groups", BF16, 2, 3, 4, "cuda", batch=(65537,))  # its column sums overflow fp16
    assert_right(planned(algos.DECODE, call)(), *call)


def test_more_than_65535_programs():
    (y,) = planned(algos.DECODE, (ones(65537, 16, 4), ones(4, 2), [ones(2)], RELU))()
    assert (y == 5).all()


@pytest.mark.parametrize(("algo", "dtype"), [(algos.LARGE, BF16), (algos.LARGE_FP32, F32)], ids=str)
def test_gpu_with_99_kib_of_shared_memory(algo, dtype):
    call = arguments("gelu", dtype, 512, 4096, 4096, "cuda")
    gpu = gpus.gpu_of(call[0].device)._replace(shared_bytes=101376)
    assert_right(planned(algo, call, gpu)(), *call)


@pytest.mark.parametrize("size", [(8192, 3072, 768), (40, 48, 56)], ids=str)
def test_capture_from_cold_takes_no_unchecked_kernel(size, monkeypatch):
    monkeypatch.setenv("FUSEPASS_STRICT", "0")
    a, b, sides, text = arguments("times slope", F16, *size, "cuda")
    text = text.replace("gelu_grad", "sub")  # a kernel that no other test has loaded
    torch.mm(a, b)  # where the algorithm is cuBLAS, its handle cannot be made during capture
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="run the model once before that"), torch.cuda.graph(graph):
        outputs = launch.gemm(a, b, sides, text)
    launch.forget_plans()
    a.neg_()
    graph.replay()
    assert_right(outputs, a, b, sides, text)


def test_side_stream():
    x, weight, bias, busy = ones(8192, 768), ones(768, 3072), ones(3072), ones(8192, 8192)
    launch.gemm(x, weight, [bias], RELU)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(10):
            busy @ busy
        (y,) = launch.gemm(x.fill_(2), weight, [bias], RELU)
    torch.cuda.synchronize()
    assert (y == 2 * 768 + 1).all()


@pytest.mark.parametrize("cold", [True, False])
def test_thread_with_no_cuda_context(cold):
    call, other = (arguments("times slope", F16, 8192, 3072, 768, "cuda") for _ in range(2))
    if not cold:
        launch.gemm(*other)
    with ThreadPoolExecutor(1) as pool:
        assert_right(pool.submit(launch.gemm, *call).result(), *call)


def test_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:0", "cuda:1", "cuda:1", "cuda:0"):
        call = arguments("times slope", F16, 8192, 3072, 768, device)
        assert_right(launch.gemm(*call), *call)
        assert torch.cuda.current_device() == 0


def test_two_processes_give_the_same_bits():
    script = f"""
import hashlib, torch
from fusepass.runtime import launch
torch.use_deterministic_algorithms(True)
torch.manual_seed(0)
a, b, slope = (torch.randn(shape).half().cuda() for shape in ((8192, 768), (768, 3072), (8192, 3072)))
for output in launch.gemm(a, b, [slope], {text_of("times slope", F16)!r}):
    print(hashlib.sha256(output.cpu().numpy().tobytes()).hexdigest())
"""
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
        for _ in range(2)
    )
    assert first == second != b""


def test_tuning_times_every_algo_and_its_choice_is_used():
    call = arguments("times slope", F16, 2048, 1024, 192, "cuda")
    with tuner.recording() as calls:
        launch.gemm(*call)
    rows = tuning.measure(calls)
    launch.forget_plans()
    assert all(row["microseconds"] > 0 for row in rows)
    chosen = decide(calls[0]).algo
    assert [row["route"] for row in rows if row["chosen"]] == [str(chosen)]
    assert_right(launch.gemm(*call), *call)
