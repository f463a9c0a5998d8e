"""The self-check can fail: a wrong kernel is planted for each form of product and each shape of sample."""

import itertools

import pytest
import torch

from fusepass.cpu_kernels import choice
from fusepass.epilogue.kinds import DEPTH_ENDS, GATHER, RIGHT, ROW_ENDS
from fusepass.runtime.verdicts import fallback, samples, self_check
from fusepass.targets.cpu import Cpu
from tests import product_forms as forms
from tests.triton_kernels.cases import BF16, F32, arguments, problem_of

pytestmark = pytest.mark.usefixtures("in_cpp")


def with_text(text, *sides):
    def make(dtype, m, n, k):
        a, b, *_ = arguments("no sides", dtype, m, n, k)
        return a, b, [side(m) for side in sides], text

    return make


FORMS = {
    "plain": lambda *size: arguments("no sides", *size),
    "gated": lambda *size: arguments("gated", *size),
    "batched": lambda *size: arguments("groups", *size, batch=(3,)),
    "column sum": lambda *size: arguments("sum only", *size),
    "one mask for all": with_text(
        "v1; s0: scalar; t0 = where(s0, acc, 1); store t0", lambda m: torch.tensor(True)
    ),
    "row reductions": with_text("v2; rowmax acc; rowsumexp acc"),
    "softmax": with_text("v2; softmax acc"),
    "interleaved": lambda *size: forms.interleaved(*size)[0],
    "adapter": lambda *size: forms.adapted(*size, 4)[0],
    "gated adapters": lambda *size: forms.adapted_gate(*size, 1)[0],
    "eight experts": lambda dtype, m, n, k: forms.grouped(dtype, m, n, k, [m] * 8)[0],
    "one expert": lambda dtype, m, n, k: forms.grouped(dtype, m, n, k, [m])[0],
    "gathered experts": lambda dtype, m, n, k: forms.gathered_gate(dtype, m, n, k, [m] * 4)[0],
    "experts' gradient": lambda dtype, m, n, k: forms.by_depth(dtype, m, n, k, [k] * 4)[0],
    "one expert's gradient": lambda dtype, m, n, k: forms.by_depth(dtype, m, n, k, [k])[0],
}
# A sample keeps each size of 1, and has its own for any other.
SIZES = list(itertools.product([1, 4], [1, 40], [1, 24]))


def faults(problem):
    """Each changes one input as a wrong kernel would read it."""
    kinds = [None] * len(problem.operands) + list(problem.bound.epilogue.sides)
    for at, kind in enumerate(kinds):
        if kind in (None, RIGHT):
            yield f"input {at} left out", at, torch.zeros_like
            yield f"input {at} doubled", at, lambda x: 2 * x
        elif kind in (ROW_ENDS, DEPTH_ENDS):
            yield "every group empty", at, torch.zeros_like
        elif kind is GATHER and problem.rows > 1:
            yield "rows not gathered", at, lambda x: torch.arange(len(x))


def plant(monkeypatch, at, change):
    right = Cpu.product_plan

    def product_plan(*args):
        plan = right(*args)

        def run(*inputs):
            x = inputs[at]
            wrong = torch.empty(x.untyped_storage().nbytes() // x.itemsize, dtype=x.dtype)
            wrong.copy_(x.as_strided(wrong.shape, (1,), 0))
            wrong = wrong.as_strided(x.shape, x.stride(), x.storage_offset())
            own = tuple(slice(1 if stride == 0 else None) for stride in x.stride())
            wrong[own] = change(x)[own]
            return plan(*inputs[:at], wrong, *inputs[at + 1 :])

        return run

    monkeypatch.setattr(Cpu, "product_plan", product_plan)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_each_wrong_kernel_is_caught_and_no_right_one(form, dtype, monkeypatch):
    for size, algo in itertools.product(SIZES, [choice.TILES, choice.FEW_ROWS]):
        problem = problem_of(*FORMS[form](dtype, *size))
        if algo not in choice.kernels(problem):
            continue
        sample = fallback.sample_of(problem, algo)
        assert self_check.wrong_result(sample, algo) is None, (size, algo)
        for name, at, change in faults(sample):
            with monkeypatch.context() as patch:
                plant(patch, at, change)
                assert "values are wrong" in (self_check.wrong_result(sample, algo) or ""), (
                    size,
                    algo,
                    name,
                )


def test_a_sample_whose_groups_are_all_empty_fails(monkeypatch):
    monkeypatch.setattr(
        samples, "_indices", lambda problem, kind, matrix, _: torch.zeros(8, dtype=torch.int32)
    )
    problem = problem_of(*FORMS["eight experts"](F32, 4, 40, 24))
    assert self_check.wrong_result(problem, choice.TILES) == "its sample multiplies nothing"


def test_an_epilogue_that_is_never_finite_fails():
    problem = problem_of(
        *with_text("v1; t0 = abs(acc); t1 = sub(-1, t0); t2 = log(t1); store t2")(F32, 4, 40, 24)
    )
    assert self_check.wrong_result(problem, choice.TILES) == "no sample gives a finite result to compare"
