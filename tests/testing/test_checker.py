"""Faults that one norm for each tensor would pass. Each is planted, in every dtype, and must be found."""

import pytest
import torch
import torch.nn.functional as F

from fusepass.benchmark import cases
from fusepass.benchmark.check import Check, WrongResult
from fusepass.benchmark.trial import Trial
from fusepass.checking import Run, compare
from fusepass.runtime import launch, plans
from fusepass.testing import assert_node_counts, verify
from tests.helpers import FUSED, export

ROWS, COLUMNS = 8192, 8


@pytest.fixture(params=[torch.float32, torch.float16, torch.bfloat16], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def without_the_interpreter(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def plant(monkeypatch):
    """Makes every fused node return `fault(kernel, *inputs)`."""
    plan_gemm = launch._plan_gemm

    def plant(fault):
        def faulty(*args):
            kernel = plan_gemm(*args)
            return lambda *inputs: fault(kernel, *inputs)

        plans.forget()
        monkeypatch.setattr(launch, "_plan_gemm", faulty)

    return plant


def layer(x, w, b):
    return F.gelu(F.linear(x, w, b))


def loss(x, w, b, labels):
    return F.cross_entropy(F.linear(x, w, b).float(), labels)


def arguments(dtype, rows=ROWS, columns=COLUMNS, scale=0.25):
    tensors = torch.randn(rows, 16), scale * torch.randn(columns, 16), scale * torch.randn(columns)
    return [x.to(dtype).requires_grad_() for x in tensors]


def with_block(y, rows, columns, value):
    y = y.clone()
    y[rows, columns] = value
    return y


# The blocks are a smaller part of the result than 64 x 64 is of 8192 x 3072.
WRONG_RESULTS = {
    "times 1.01": lambda y: y * 1.01,
    "last row at zero": lambda y: with_block(y, -1, slice(None), 0),
    "block at zero": lambda y: with_block(y, slice(64, 67), slice(2, 5), 0),
    "block of NaN": lambda y: with_block(y, slice(64, 67), slice(2, 5), torch.nan),
}
WRONG_LOSSES = {
    "neighbour's label": lambda b, labels: (b, labels.roll(1, 0)),
    "bias dropped": lambda b, labels: (b * 0, labels),
}


@pytest.mark.parametrize("fault", WRONG_RESULTS.values(), ids=WRONG_RESULTS)
def test_verify_finds_a_wrong_result_of_a_kernel_or_a_rewrite(fault, dtype, plant):
    args = arguments(dtype)
    program = export(layer, *args)
    with pytest.raises(AssertionError, match="differ: output\n"):
        verify(export(lambda *args: fault(layer(*args)), *args), original=program)
    plant(lambda kernel, *inputs: (fault(kernel(*inputs)[0]),))
    with pytest.raises(AssertionError, match="differ: output, node 0\n"):
        verify(program)


@pytest.mark.parametrize("fault", WRONG_RESULTS.values(), ids=WRONG_RESULTS)
def test_the_benchmark_finds_a_wrong_result(fault, dtype):
    args = [x.detach() for x in arguments(dtype)]
    exact = layer(*(x.double() for x in args))
    check = Check((exact,), (layer(*args),))
    assert check("rounded once", (exact.to(dtype),)) < torch.finfo(dtype).eps
    with pytest.raises(WrongResult, match="result 0"):
        check("planted", (fault(exact.to(dtype)),))


def test_the_benchmark_runs_eager_again_only_when_in_doubt_and_still_finds_a_bias():
    trial = Trial(cases.CASES["mlp-gelu-bf16-1024x768x3072-train"]._replace(tiny=True), "cpu")
    exact, eager = trial.exact(), trial.step(trial.module)(trial.inputs)
    lucky = tuple(x.to(torch.bfloat16) for x in exact)
    unlucky = (lucky[0], lucky[1] * 1.02, *lucky[2:])
    with pytest.raises(WrongResult, match="result 1"):
        Check(exact, lucky)("unlucky", unlucky)
    assert Check(exact, lucky, [eager, unlucky])("unlucky", unlucky) < 0.03
    assert Check(exact, eager, map(pytest.fail, ["ran again"]))("eager", eager) < 0.01
    with pytest.raises(WrongResult, match="result 1"):
        Check(exact, eager, trial.jittered())("biased", (eager[0], eager[1] * 1.05, *eager[2:]))


def test_an_overflow_may_differ_from_eagers_in_kind_but_not_in_place():
    exact = torch.tensor([1e5, 2, 3], dtype=torch.float64)

    def problem(*values):
        fused, eager = (torch.tensor(each, dtype=torch.float16) for each in (values, (torch.nan, 2, 3)))
        return compare("y", Run(fused, exact), Run(eager, exact))["problem"]

    assert problem(torch.inf, 2, 3) is None
    assert problem(torch.inf, torch.inf, 3) == problem(7, 2, 3) == "1 values differ"


@pytest.mark.parametrize(
    ("exact", "eager", "fused", "is_right"),
    [
        (65500, 65504, torch.inf, True),
        (65530, torch.inf, 65504, True),
        (65500, 65504, -torch.inf, False),
        (65500, 65504, torch.nan, False),
        (60000, 60000, torch.inf, False),
        (65530, torch.inf, 60000, False),
        (0, 0, 2**-24, True),
        (0, 0, 2**-22, False),
    ],
)
def test_the_ends_of_the_range_are_judged_as_numbers(exact, eager, fused, is_right):
    fused, eager = (Run(torch.tensor(x).half(), torch.tensor(exact).double()) for x in (fused, eager))
    assert (compare("y", fused, eager)["problem"] is None) == is_right


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize("like", [torch.float32, torch.bfloat16], ids=["same tensor", "copy"])
@pytest.mark.parametrize(
    "cast", [torch.Tensor.type_as, lambda h, other: h.to(other.dtype), lambda h, _: h.float()]
)
def test_a_write_after_a_cast_reaches_the_same_tensors_in_float64(cast, like, exported):
    def model(x, w, b, other):
        h = layer(x, w, b)
        result = cast(h, other)
        h.mul_(2)
        return result

    args = *arguments(torch.float32, rows=8), torch.zeros(1, dtype=like)
    errors = verify(export(model, *args) if exported else model, args, backward=True).errors
    assert max(row["unfused_error"] for row in errors) < 0.01


def test_the_benchmark_fails_with_only_noise_to_compare():
    noise = (torch.randn(8),)
    with pytest.raises(WrongResult, match="nothing can be compared"):
        Check((torch.full((8,), 1e-17).double(),), noise)("noise", noise)


@pytest.mark.parametrize("index", range(3), ids=["input", "weight", "bias"])
def test_verify_finds_a_gradient_times_1_01(index, dtype):
    def scaled(*args):
        args = list(args)
        args[index] = args[index] + 0.01 * (args[index] - args[index].detach())
        return layer(*args)

    args = arguments(dtype, rows=256, columns=32)
    with pytest.raises(AssertionError, match=rf"differ: grad of args\[{index}\]\n"):
        verify(export(scaled, *args), original=export(layer, *args), backward=True)


@pytest.mark.parametrize("fault", WRONG_LOSSES.values(), ids=WRONG_LOSSES)
def test_verify_finds_a_loss_that_is_off_by_less_than_a_thousandth(fault, dtype, plant):
    x, w, b, labels = args = *arguments(dtype, scale=0.02), torch.randint(COLUMNS, (ROWS,))
    assert abs(loss(x, w, *fault(b, labels)) / loss(*args) - 1) < 1e-3
    program = export(loss, *args)
    assert_node_counts(verify(program).forward, {FUSED: 1})
    with pytest.raises(AssertionError, match="differ: output\n"):
        verify(export(lambda x, w, *rest: loss(x, w, *fault(*rest)), *args), original=program)
    plant(lambda kernel, a, b, *sides: kernel(a, b, *fault(*sides)))
    with pytest.raises(AssertionError, match="differ: output, node 0\n"):
        verify(program)


def test_verify_finds_a_wrong_node_whose_fault_the_output_hides(dtype, plant):
    program = export(lambda *args: layer(*args)[:-1].sum(), *arguments(dtype, rows=64))
    plant(lambda kernel, *inputs: (WRONG_RESULTS["last row at zero"](kernel(*inputs)[0]),))
    with pytest.raises(AssertionError, match=r"(?s)differ: node 0\n.*matmul\+bias\+gelu.*row 63"):
        verify(program)


def test_verify_fails_where_a_result_has_no_finite_value(dtype):
    x, w, b = arguments(dtype, rows=8)
    program = export(lambda *args: F.layer_norm(layer(*args), [COLUMNS]), x, w, b)
    x = with_block(x.detach(), 0, 0, torch.inf)
    assert verify(program, (x, w, b)).errors[0]["fused_error"] > 0  # the other rows
    with pytest.raises(
        AssertionError, match=r"nothing can be compared.*grad of args\[1\], grad of args\[2\]"
    ):
        verify(program, (x, w, b), backward=True)


@pytest.mark.parametrize(
    ("other", "problem"),
    [
        (lambda x, w, b: torch.tanh(F.linear(x, w, b)), "too far from float64"),
        (lambda x, w, b: layer(x, w, b)[1:], r"\[7, 8\], not \w+ \[8, 8\]"),
        (lambda x, w, b: [layer(x, w, b)], "missing from the fused results"),
        (lambda x, w, b: (layer(x.clone(), w, b), x.zero_())[0], "only in the fused results"),
    ],
    ids=["activation", "shape", "structure", "changed input"],
)
def test_verify_finds_a_program_that_is_not_the_originals(other, problem, dtype):
    x, w, b = arguments(dtype, rows=8)
    original = export(layer, x.detach(), w, b)
    with pytest.raises(AssertionError, match=problem):
        verify(export(other, x.detach().clone(), w, b), original=original, backward=True)


def test_verify_accepts_one_sum_whose_terms_eager_happens_to_round_exactly():
    """As the gradient of a single bias under autocast: 16-bit terms, and an fp32 result."""

    def total(x, parts):
        return sum((x * part).bfloat16() for part in parts).sum().float()

    x = torch.tensor([1.5234375])
    eager, other = (export(lambda x, parts=parts: total(x, parts), x) for parts in ([1], [0.3, 0.7]))
    assert total(x, [1]) == x != total(x, [0.3, 0.7])
    assert verify(other, original=eager).errors[0]["fused_error"] < 2**-7
