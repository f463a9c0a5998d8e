"""A kernel that fails is caught before it serves a call, and another algorithm takes its place."""

import math
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import fusepass
from fusepass._compat import _torch
from fusepass.cpu_kernels import choice
from fusepass.epilogue.expr import substitute, walk
from fusepass.runtime import launch, settings
from fusepass.runtime.dispatch.decisions import decide
from fusepass.runtime.problem import Size
from fusepass.runtime.target import alike, target_for
from fusepass.runtime.verdicts import fallback, samples, self_check
from fusepass.targets.cpu import Cpu
from fusepass.targets.triton.target import TANH_APPROX_ERROR, Triton
from fusepass.triton_kernels.codegen import forms
from tests.helpers import export
from tests.triton_kernels.cases import BF16, F32, arguments, assert_right, problem_of, sketch


def one_value(problem, inputs, results):
    results[0].view(-1)[-1] += 1


def past_the_end(problem, inputs, results):
    results[0].as_strided((1,), (1,), results[0].storage_offset() + results[0].numel()).zero_()


def before_the_start(problem, inputs, results):
    results[0].as_strided((1,), (1,), results[0].storage_offset() - 1).zero_()


def an_input(problem, inputs, results):
    inputs[0].zero_()


def no_launch(problem, inputs, results):
    raise RuntimeError("too many resources requested for launch\nmore advice")


CAUSES = {
    one_value: r"self-check, where result 0: 1 of \d+ values are wrong",
    past_the_end: "wrote outside its results",
    before_the_start: "wrote outside its results",
    an_input: "wrote to an input",
    no_launch: "too many resources requested for launch$",
}


def spoil(monkeypatch, fault, algos=None, method="product_plan", kind=Cpu):
    """Makes these kernels, or all, do `fault` after their work."""
    right = getattr(kind, method)

    def make(self, problem, *rest):
        plan = right(self, problem, *rest)

        def run(*inputs):
            results = plan(*inputs)
            fault(problem, inputs, results)
            return results

        return run if algos is None or rest[0] in algos else plan

    monkeypatch.setattr(kind, method, make)


@pytest.mark.parametrize("fault", CAUSES, ids=lambda fault: fault.__name__)
def test_the_next_kernel_runs_with_one_warning_and_a_row(fault, in_cpp, lenient, monkeypatch):
    spoil(monkeypatch, fault, [choice.FEW_ROWS])
    with pytest.warns(UserWarning, match=f"'few-rows' failed: .*{CAUSES[fault]}") as caught:
        for name in "gelu", "gelu+slope":
            call = arguments(name, F32, 2, 40, 32)
            assert_right(launch.gemm(*call), *call)
    assert len(caught) == 1 and decide(problem_of(*call)).algo == choice.TILES
    (row,) = fusepass.backend_report()
    assert row["failure"] in str(caught[0].message)


@pytest.mark.parametrize("fault", [one_value, no_launch], ids=lambda fault: fault.__name__)
def test_strict_makes_it_an_error_each_time(fault, in_cpp, monkeypatch):
    spoil(monkeypatch, fault)
    for _ in range(2):
        with pytest.raises(fallback.KernelError, match=CAUSES[fault]):
            launch.gemm(*arguments("gelu", F32, 40, 40, 32))


@pytest.mark.parametrize("each_target", ["in_cpp", "in_triton"], indirect=True)
def test_a_loss_trains_when_every_kernel_is_wrong(each_target, lenient, monkeypatch):
    for method in "product_plan", "pointwise_plan":
        spoil(monkeypatch, one_value, method=method, kind=type(target_for(torch.device(each_target))))

    def loss(x, w, head, labels):
        return F.cross_entropy(F.gelu(x @ w) @ head, labels)

    inputs = [torch.randn(size, device=each_target).requires_grad_() for size in [(9, 8), (8, 8), (8, 11)]]
    labels = torch.arange(9, device=each_target)
    with pytest.warns(UserWarning, match="did not pass its self-check") as caught:
        found = fusepass.fuse(export(loss, *inputs, labels)).module()(*inputs, labels)
        found = found, *torch.autograd.grad(found, inputs)
    wanted = loss(*inputs, labels)
    torch.testing.assert_close(found, (wanted, *torch.autograd.grad(wanted, inputs)))
    assert any("'pointwise' failed" in str(each.message) for each in caught)


def test_a_launch_that_fails_only_at_the_real_size_falls_back(in_cpp, lenient, monkeypatch):
    spoil(monkeypatch, lambda problem, *rest: problem.rows == 40 and no_launch(problem, *rest))
    call = arguments("gelu", F32, 40, 40, 32)
    with pytest.warns(UserWarning, match="too many resources") as caught:
        for _ in range(2):
            assert_right(launch.gemm(*call), *call)
    assert len(caught) == 1 and decide(problem_of(*call)).algo.is_library


def test_the_backend_leaves_a_product_whose_kernels_fail_and_says_why(in_cpp, lenient, monkeypatch):
    spoil(monkeypatch, one_value)
    problem = sketch("gelu", BF16, 100, 100, 100)
    with pytest.warns(UserWarning, match="self-check"):
        decision = decide(problem, against_inductor=True)
    assert decision.reason == decision.failure and "'tiles' failed" in decision.reason


def test_a_warm_start_checks_nothing_and_remembers_a_wrong_kernel(in_cpp, lenient, monkeypatch, verdicts):
    spoil(monkeypatch, one_value, [choice.FEW_ROWS])
    counts = []
    for rows, damage in (2, None), (3, None), (2, b"\xff"), (2, b"[]"):
        for path in verdicts.glob("checks/*") if damage else ():
            path.write_bytes(damage)
        launch.forget_plans()
        with (
            mock.patch.object(self_check, "wrong_result", wraps=self_check.wrong_result) as check,
            pytest.warns(UserWarning, match="'few-rows' failed"),
        ):
            launch.gemm(*arguments("gelu", F32, rows, 40, 64))
        counts.append(check.call_count)
    assert counts == [2, 0, 2, 2]


def test_during_capture_only_a_kernel_that_was_checked_before_runs(in_cpp, lenient, monkeypatch):
    launch.gemm(*arguments("gelu", F32, 40, 40, 32))
    monkeypatch.setattr(_torch, "is_capturing", lambda device: True)
    monkeypatch.setattr(self_check, "wrong_result", lambda *args: pytest.fail("it waits for the GPU"))
    assert decide(problem_of(*arguments("gelu", F32, 50, 40, 32))).algo == choice.EITHER
    call = arguments("gelu+slope", F32, 40, 40, 32)
    with pytest.warns(UserWarning, match="run the model once before"):
        assert_right(launch.gemm(*call), *call)


def test_a_switch_turns_kernels_off_before_they_ever_run(in_cpp, monkeypatch):
    call = arguments("gelu", F32, 2, 40, 32)
    spoil(monkeypatch, no_launch, [choice.FEW_ROWS])
    spoil(monkeypatch, no_launch, method="pointwise_plan")
    for names, algo in ("few-rows", choice.TILES), ("few-rows, tiles,pointwise", choice.LIBRARY):
        monkeypatch.setenv("FUSEPASS_DISABLE", names)
        launch.forget_plans()
        assert_right(launch.gemm(*call), *call)
        assert decide(problem_of(*call)).algo == algo
    monkeypatch.setenv("FUSEPASS_DISABLE", "tile")
    with pytest.raises(ValueError, match=r"names no kernel in 'tile'; there are .*tiles"):
        decide(problem_of(*call))


class Factories(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


def test_checking_and_timing_are_invisible(clock):
    problem = sketch("gelu", F32, 128, 256, 128)
    states = torch.get_rng_state().tolist(), random.getstate()
    with (
        FlopCounterMode(display=False) as flops,
        torch.autocast("cpu"),
        torch.device("meta"),
        torch.inference_mode(),
        Factories() as functions,
    ):
        decision = decide(problem)
    assert decision.choice and not decision.failure
    assert (flops.get_total_flops(), functions.seen) == (0, [])
    assert (torch.get_rng_state().tolist(), random.getstate()) == states


def test_a_sum_of_logarithms_is_checked_too(in_cpp, monkeypatch):
    spoil(monkeypatch, one_value)
    problem = problem_of(torch.ones(30, 9), torch.ones(9, 7), [], "v1; t0 = log(acc); colsum t0")
    assert "1 of 7 values are wrong" in self_check.fault(problem, choice.TILES)


@pytest.mark.parametrize("name", ["gated dropout", "times slope", "everything", "groups"])
@pytest.mark.parametrize("size", [(8192, 3072, 768), (1000, 50_257, 776), (128, 640, 64, (6,))], ids=str)
def test_a_sample_keeps_what_a_compiler_may_specialise_on(name, size):
    problem = sketch(name, BF16, *size)
    sample = samples.resized(problem, super(Cpu, Cpu.__new__(Cpu)).sample_size(problem, None))

    def traits(matrix):
        strides = matrix.row_stride, matrix.column_stride, matrix.batch_stride
        return matrix.suits_tma, [(min(n, 2), math.gcd(n, 16)) for n in strides]

    assert list(map(traits, sample.inputs)) == list(map(traits, problem.inputs))
    assert (sample.n, sample.k) == (alike(problem.n), alike(problem.k))
    tensors = samples.inputs(sample)
    assert [x.stride()[-2:] for x in tensors] == [(x.row_stride, x.column_stride) for x in sample.inputs]


@pytest.mark.parametrize(
    ("size", "timed"),
    [
        ((512, 768, 768), Size(512, 768, 768)),
        ((65_537, 384, 96), Size(16_385, 384, 96)),
        ((4096, 14_336, 4096), Size(512, 512, 4096)),
        ((1, 128_256, 4096), Size(1, 32_256, 4096)),
    ],
)
def test_a_large_product_is_cut_down_for_timing(size, timed):
    assert samples.for_timing(sketch("gelu", F32, *size), 2**30).size == timed


def test_a_reset_forgets_failures(in_cpp, lenient, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="too many resources"):
        spoil(patch, no_launch)
        torch.compile(lambda x: (x @ x).relu(), backend="fusepass")(torch.randn(256, 256).half())
    assert any(row["failure"] for row in fusepass.backend_report())
    torch.compiler.reset()
    assert not fusepass.backend_report() and not fallback.failures


@pytest.mark.parametrize("error", [-(2**-11), 1.1e-5, 2**-11])
def test_a_tanh_as_far_off_as_the_ptx_manual_allows_passes(error, monkeypatch):
    if not settings.interpreting():
        pytest.skip("only the interpreter's tanh can be changed")
    exact = forms.FAST

    def off(name):
        def form(x):
            root = exact[name](x)
            (tanh,) = (step for step in walk([root]) if step.op == "fast_tanh")
            return substitute(root, {tanh: tanh * (1 + error)})

        return form

    monkeypatch.setattr(forms, "FAST", exact | {name: off(name) for name in exact if name.startswith("gelu")})
    # The constant keeps each of these from the kernels that were printed for another.
    text = f"v1; t0 = mul(acc, {3 + error}); t1 = gelu(t0); t2 = gelu_tanh_slope(t0); store t1; store t2"
    problem = problem_of(torch.ones(64, 9).half(), torch.ones(9, 64).half(), [], text)
    (algo,) = fallback.kernels_for(problem)[:1]
    assert abs(error) < 1e-4 or "values are wrong" in self_check.fault(problem, algo)
    monkeypatch.setattr(Triton, "tanh_error", TANH_APPROX_ERROR)
    assert self_check.fault(problem, algo) is None
