"""Row reductions and softmax on every algorithm: interpreted or on the GPU, simulated, and compiled."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from fusepass import tuner
from fusepass.epilogue.bind import bind
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.expr import ACC
from fusepass.epilogue.kinds import ROWMAX, ROWSUMEXP, STORE
from fusepass.epilogue.text import parse
from fusepass.ops.loss.forward_gradients import WITH_GRADS
from fusepass.ops.loss.repeated_product import BACKWARD
from fusepass.runtime import chunks, launch
from fusepass.runtime import plans as runtime_plans
from fusepass.runtime.dispatch import decisions
from fusepass.runtime.dispatch.cases import case_of
from fusepass.runtime.dispatch.decisions import Decision
from fusepass.runtime.loss import row_chunks
from fusepass.runtime.loss.gradients import Totals
from fusepass.runtime.plans import plan_for
from fusepass.runtime.schedule import as_compiled
from fusepass.runtime.target import Target
from fusepass.triton_kernels.common import gpus, launcher
from fusepass.triton_kernels.common.results import results_of
from tests.triton_kernels import algos, stub_gpu
from tests.triton_kernels.cases import (
    A100,
    B200,
    BF16,
    F16,
    F32,
    H100,
    grid,
    problem_of,
    slow_but,
    unfilled,
    unrounded,
)
from tests.triton_kernels.simulator import simulate
from tests.triton_kernels.test_compiled import compile_product, summary

_PICK = "t1 = where(s1, t0, 0); rowmax t0; rowsumexp t0"
TEXTS = {
    "loss": f"v2; s0: row; s1: labels; t0 = bias(acc, s0); {_PICK}; rowsum t1",
    "bare": "v2; s0: row; s1: labels; t0 = where(s1, acc, 0); rowmax acc; rowsumexp acc; rowsum t0",
    "smoothed": f"v2; s0: row; s1: labels; t0 = tanh(acc); {_PICK}; rowsum s0; rowsum t1",
    "with logits": f"v2; s0: row; s1: labels; t0 = bias(acc, s0); {_PICK}; rowsum t1; store t0; colsum t0",
    "softmax": "v2; s0: row; t0 = bias(acc, s0); softmax t0",
    "log_softmax": "v2; s0: row; t0 = bias(acc, s0); t1 = relu(t0); log_softmax t0; store t1",
}


def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST", 1)
    monkeypatch.setattr(chunks, "SMALLEST_ON_GPU", 1)


def call_of(name, dtype, rows, columns, depth, device="cpu", make=grid):
    a, weight = make((rows, depth), dtype, 1, 1.0, device), make((columns, depth), dtype, 1, 0.25, device)
    sides = [make((columns,), dtype, 8, 0.25, device), torch.randint(columns, (rows, 1), device=device)]
    return a, weight.T, sides[: len(parse(TEXTS[name]).sides)], TEXTS[name]


def assert_right(results, a, b, sides, text):
    bound = bind(parse(text), a, b, sides)
    wanted = evaluate_product(unrounded(bound, torch.float64), a.double(), b.double(), sides)
    assert [(x.shape, x.dtype) for x in results] == bound.result_types((a.shape[0], b.shape[1]))
    # A sum over a whole vocabulary is off by more than a few eps in ATen too, so there ATen is the measure.
    plain = evaluate_product(bound, a, b, sides) if b.shape[1] > 50_000 else wanted
    for got, want, aten in zip(results, wanted, plain, strict=True):
        eps, atens_error = 4 * torch.finfo(got.dtype).eps, float((aten - want).abs().max())
        atol = eps * float(want.abs().max()) + 2 * atens_error * (got.dtype == F32)
        torch.testing.assert_close(got.double(), want, rtol=eps, atol=atol)


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("size", [(130, 512, 16), (70, 333, 24)], ids=["whole", "ragged"])
@pytest.mark.parametrize(
    "algo",
    [algos.LIBRARY, algos.DECODE, algos.LARGE, algos.MEDIUM_FP32, algos.TURNS],
    ids=str,
)
def test_algo(algo, size, name, device, monkeypatch):
    small_chunks(monkeypatch)
    if algo == algos.DECODE:  # its tiles are small, and the interpreter pays for each
        size = size[0] // 4, size[1] // 4, size[2]
    call = call_of(name, F32 if algo == algos.MEDIUM_FP32 else BF16, *size, device)
    problem, gpu = problem_of(*call), gpus.gpu_of(torch.device(device))
    if algo not in algos.candidates(problem, gpu):
        pytest.skip(f"{gpu.name} does not run {algo}")
    assert_right(plan_for(problem, algo)(*call[:2], *call[2]), *call)


@pytest.mark.parametrize("name", ["loss", "smoothed", "with logits", "softmax", "held"])
@pytest.mark.parametrize("size", [(256, 384, 64), (300, 401, 136), (2, 9, 8)], ids=str)
def test_hopper_kernel_in_the_simulator(size, name):
    a, b, sides, text = call_of("loss" if name == "held" else name, F16, *size)
    problem = problem_of(a, b, sides, text)
    problem = (
        row_chunks.holding(problem.bound, problem.bound.epilogue.linear(ACC), F16, a, b, *sides)
        if name == "held"
        else problem
    )
    problem = as_compiled(problem)
    results = results_of(problem, algos.TURNS.subtile)[0]
    tensors = [a, b, *sides, *(torch.full(shape, torch.nan, dtype=dtype) for shape, dtype in results.fresh)]
    for index in results.zeroed:
        tensors[index].zero_()
    simulate(algos.TURNS.launch(problem, H100._replace(processors=2)), tensors, seed=name)

    wanted = evaluate_product(problem.bound, a, b, sides)
    written = tensors[len(problem.inputs) :]
    for index, (output, want) in enumerate(zip(problem.bound.epilogue.outputs, wanted, strict=True)):
        got = written[index]
        if output.kind is ROWSUMEXP:
            got = got * (written[index - 1] - written[index - 1].amax(0)).exp()
        if output.kind is not STORE and not problem.bound.epilogue.is_pick(output):
            got = got.amax(0) if output.kind is ROWMAX else got.sum(0)
        torch.testing.assert_close(got.view(want.shape).to(want.dtype), want, rtol=1e-3, atol=1e-4)


def test_chunks_cover_the_columns_and_only_a_few_are_odd():
    a = torch.empty(8192, 768, device="meta")
    widths = [chunk.stop - chunk.start for chunk in chunks.column_chunks(a, 50_257, chunks.PARTS)]
    assert widths == [6400] * 7 + [5440, 17]
    assert chunks.column_chunks(a[:2], 333, chunks.PARTS) == [slice(0, 333)]


@pytest.mark.parametrize("algo", [algos.LIBRARY, algos.MEDIUM, algos.TURNS], ids=str)
def test_backward_takes_the_forwards_algo_in_chunks(algo, device, monkeypatch):
    small_chunks(monkeypatch)
    a, b, sides, text = call_of("loss", BF16, 40, 769, 16, device)
    if algo not in algos.candidates(problem_of(a, b, sides, text), gpus.gpu_of(a.device)):
        pytest.skip(f"this GPU does not run {algo}")
    monkeypatch.setattr(decisions, "decide", lambda problem: Decision(algo=algo))
    maximum, *_ = launch.gemm(a, b, sides, text)
    grads = [None, *torch.randn(2, 40, 1, device=device)]
    with mock.patch.object(runtime_plans, "on_algo", wraps=runtime_plans.on_algo) as run:
        found = BACKWARD(a, b, sides, [maximum], grads, [True, True, True, False], text)
    assert [each.args[1] for each in run.call_args_list] == [algo] * 4

    exact = [x.double().requires_grad_() for x in (a, b, sides[0])]
    wide = [exact[2], sides[1]]
    results = evaluate_product(bind(parse(text), *exact[:2], wide), *exact[:2], wide)
    for got, want in zip(found, torch.autograd.grad(results[1:], exact, grads[1:]), strict=True):
        assert (got - want).norm() <= torch.finfo(BF16).eps * want.norm()


@pytest.mark.parametrize("name", ["loss", "bare", "smoothed"])
@pytest.mark.parametrize("algo", [algos.LIBRARY, algos.MEDIUM, algos.TURNS], ids=str)
def test_forward_gradients_on_every_algo(algo, name, device, monkeypatch):
    a, b, sides, text = call_of(name, BF16, 300, 145, 16, device)
    if algo not in algos.candidates(problem_of(a, b, sides, text), gpus.gpu_of(a.device)):
        pytest.skip(f"this GPU does not run {algo}")
    monkeypatch.setattr(decisions, "decide", lambda problem: Decision(algo=algo))
    assert_forward_gradients(a, b, sides, text)


def assert_forward_gradients(a, b, sides, text):
    kinds = [output.kind for output in parse(text).outputs]
    factors = [None, *torch.randn(len(kinds) - 1, len(a), 1, device=a.device)]
    *results, grad_a, grad_b, grad_row = WITH_GRADS(a, b, sides, factors, [True, True, True, False], text)
    assert_right(results, a, b, sides, text)

    exact = [x.double().requires_grad_() for x in (a, b, sides[0])]
    wide = [exact[2], sides[1]]
    results = evaluate_product(bind(parse(text), *exact[:2], wide), *exact[:2], wide)
    terms = [y.log() if kind is ROWSUMEXP else y for kind, y in zip(kinds, results, strict=True)]
    loss = sum((term * factor).sum() for term, factor in zip(terms[1:], factors[1:], strict=True))
    wanted = torch.autograd.grad(loss, exact, materialize_grads=True)
    for got, want in zip((grad_a, grad_b, grad_row), wanted, strict=True):
        assert (got - want).norm() <= torch.finfo(BF16).eps * want.norm()


def test_all_chunks_of_logits_and_their_gradients_share_one_buffer(device, monkeypatch):
    monkeypatch.setattr(Target, "shortest_chunk", 1)
    with mock.patch.object(Totals, "add", autospec=True, side_effect=Totals.add) as add:
        assert_forward_gradients(*call_of("loss", BF16, 300, 64, 16, device))
    assert add.call_count == 3
    assert len({each.args[3][0].data_ptr() for each in add.call_args_list}) == 1


def sketch(name, dtype, *size):
    problem = problem_of(*call_of(name, dtype, *size, "meta", unfilled))
    return dataclasses.replace(problem, device=torch.device("cpu"))


@pytest.mark.parametrize("size", [(8192, 50_257, 768), (8192, 128_256, 2048)], ids=str)
def test_a_language_models_loss_runs_on_the_hopper_kernel_in_a_tenth_of_the_memory(size):
    problem = sketch("loss", BF16, *size)
    assert algos.chosen(problem, H100) == algos.TURNS
    fresh = results_of(problem, algos.TURNS.subtile)[0].fresh
    assert (
        sum(torch.Size(shape).numel() * dtype.itemsize for shape, dtype in fresh) < 2 * size[0] * size[1] / 10
    )


def test_a_short_softmax_is_left_to_cublas_and_pytorch():
    assert algos.chosen(sketch("softmax", BF16, 8192, 1000, 768), H100) == algos.LIBRARY
    assert algos.chosen(sketch("softmax", BF16, 8192, 32_000, 768), H100) == algos.TURNS


def test_an_fp32_softmax_of_a_16_bit_product_is_left_to_cublas():
    a, b, _, _ = call_of("softmax", BF16, 8192, 32_000, 768, "meta", unfilled)
    assert algos.chosen(problem_of(a, b, [], "v2; t0 = to_f32(acc); softmax t0"), H100) == algos.LIBRARY


def test_tuning_sees_the_chunks_of_a_loss_with_forward_gradients(device):
    a, b, sides, text = call_of("loss", BF16, 20, 64, 16, device)
    with tuner.recording() as calls:
        assert_forward_gradients(a, b, sides, text)
    assert [case_of(problem).endswith(" held loss") for problem in calls] == [True]


def training_step(name, size, in_forward):
    """Each distinct kernel that a forward and a backward launch on an H100, with a stub for cuBLAS."""
    a, b, sides, text = call_of(name, BF16, *size, make=unfilled)
    with (
        stub_gpu.pretending(gpu=H100),
        mock.patch.object(gpus, "gpu_of", lambda device: H100),
        mock.patch.object(launch, "wide_product", lambda a, b, total: a.new_empty(a.shape[0], b.shape[1])),
        mock.patch.object(torch.Tensor, "addmm_"),
        mock.patch.object(row_chunks, "ROW_PARTS", 2),
        mock.patch.object(launcher, "ready", wraps=launcher.ready) as ready,
    ):
        wanted = [True, True, name == "loss", False]
        if in_forward:
            factors = torch.empty(len(parse(text).outputs) - 1, len(a), 1)
            WITH_GRADS(a, b, sides, [None, *factors], wanted, text)
        else:
            maximum, *others = launch.gemm(a, b, sides, text)
            BACKWARD(a, b, sides, [maximum], [None, *others], wanted, text)
        steps = {launcher.compiled(each.args[0]).hash: each.args[0] for each in ready.call_args_list}
        return [(step.kernel.__name__, summary(step)) for step in steps.values()]


# Bytes for each thread: the most that any supported Triton spills today in any of the step's kernels.
SPILLS = {"bare": 0, "loss": 224, "smoothed": 1168}


@pytest.mark.parametrize("name", slow_but(["bare"], SPILLS))
@pytest.mark.parametrize("in_forward", slow_but([True], [False, True]), ids=["repeated", "in_forward"])
def test_a_training_step_compiles_for_an_h100(name, in_forward, offline):
    kernels = offline(training_step, name, (2048, 50_257, 64), in_forward)
    assert {"fusepass_hopper", "fusepass_rows"} <= {name for name, _ in kernels}
    for kernel_name, kernel in kernels:
        assert kernel.shared_bytes <= H100.shared_bytes
        assert "atom" not in kernel.ptx
        assert kernel.spilled_bytes <= SPILLS[name]
        assert kernel_name != "fusepass_hopper" or (kernel.registers, kernel.stages) == (168, 5)


@pytest.mark.parametrize(
    ("gpu", "algo"),
    slow_but([(B200, algos.DECODE)], [(A100, algos.LARGE), (B200, algos.DECODE)]),
    ids=str,
)
def test_other_kernels_compile(gpu, algo, offline):
    kernel = offline(compile_product, gpu, algo, sketch("smoothed", BF16, 8192, 50_257, 768))
    assert kernel.shared_bytes <= gpu.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("algo", [algos.TURNS, algos.LIBRARY], ids=str)
def test_at_full_size_and_repeats_itself(algo, name, dtype):
    call = call_of(name, dtype, 4099, 50_257, 72, "cuda")
    problem, gpu = problem_of(*call), gpus.gpu_of(call[0].device)
    if algo not in algos.candidates(problem, gpu):
        pytest.skip(f"{gpu.name} does not run {algo}")
    run = functools.partial(plan_for(problem, algo), *call[:2], *call[2])
    first = run()
    assert_right(first, *call)
    for _ in range(5):
        assert all(map(torch.equal, run(), first))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["loss", "smoothed"])
def test_forward_gradients_at_full_size(name):
    assert_forward_gradients(*call_of(name, BF16, 4099, 50_257, 24, "cuda"))
