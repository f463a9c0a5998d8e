"""A user's `@triton.jit` forms of an activation: when kernels call them, and what is refused."""

import pytest
import torch
import triton
import triton.language as tl

import fusepass
from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.derivative import plan_forward
from fusepass.epilogue.text import parse, to_text
from fusepass.patterns.user.names import DEFINED, PatternError
from fusepass.runtime import launch
from fusepass.targets.triton import choice, user_check
from fusepass.triton_kernels.codegen import user_forms
from fusepass.triton_kernels.codegen.forms import library_calls
from fusepass.triton_kernels.common import launcher, plans
from tests.triton_kernels import algos
from tests.triton_kernels.cases import BF16, F32, H100, arguments, problem_of, unfilled

STEPS = "t0 = sin(acc); t1 = gt(acc, 0.1); t2 = where(t1, acc, t0); t3 = activation[bent](t2, acc); store t3"
TRAINING = to_text(plan_forward(parse(f"v1; {STEPS}"), (True, False), F32).epilogue)
# Each form is off by this much, which the check allows, so that a result shows what computed it.
MARK = tl.constexpr(2.0**-10)


def bent(x):
    return torch.where(x > 0.1, x, x.sin())


@triton.jit
def value(x):
    return tl.where(x > 0.1, x, tl.sin(x)) + MARK


@triton.jit
def other_value(x):
    return tl.where(x > 0.1, x, tl.sin(x)) - MARK


@triton.jit
def slope(x):
    return tl.where(x > 0.1, 1.0, tl.cos(x)) + MARK


@triton.jit
def broken(x):
    return tl.no_such_function(x)


@pytest.fixture(autouse=True)
def undefined_afterwards():
    yield
    DEFINED.pop("bent", None)
    user_check.install("bent", [])


def marks(device, dtype=F32, text=TRAINING):
    """At zero, how many marks the value and the slope are off."""
    zero = torch.zeros(2, 2, dtype=dtype, device=device)
    y, dy = launch.gemm(zero, zero, [], text)
    return y[0, 0].item() / MARK.value, (dy[0, 0].item() - 1) / MARK.value


@pytest.mark.parametrize("dtype", [F32, torch.float16])
def test_kernels_follow_each_new_definition(dtype, device):
    assert marks(device, dtype) == (0, 0)
    fusepass.activation(bent, triton=value, triton_slope=slope)
    assert marks(device, dtype) == (1, 1)
    fusepass.activation(bent, triton=other_value)
    assert marks(device, dtype) == (-1, 0)
    fusepass.activation(bent)
    assert marks(device, dtype) == (0, 0)


def test_another_formula_of_that_name_runs_as_stored(device):
    fusepass.activation(bent, triton=value, triton_slope=slope)
    assert marks(device, text=TRAINING.replace("0.1", "0.2")) == (0, 0)


@pytest.mark.parametrize(
    ("forms", "message"),
    [
        ({"triton": bent}, "triton= takes a @triton.jit function"),
        ({"triton": slope}, "triton= gives"),
        ({"triton": other_value, "triton_slope": value}, "triton_slope= gives"),
        ({"triton": broken}, "does not run"),
    ],
)
def test_mistake_is_refused_and_changes_nothing(forms, message, device):
    fusepass.activation(bent, triton=value)
    with pytest.raises(PatternError, match=message):
        fusepass.activation(bent, **forms)
    assert marks(device) == (1, 0)


def test_only_a_pair_of_forms_changes_the_rule():
    bound, before = bind_types(parse(f"v1; {STEPS}"), BF16, ()), choice.fingerprint()
    fusepass.activation(bent, triton=value)
    assert (library_calls(bound), choice.fingerprint()) == (("sin",), before)
    fusepass.activation(bent, triton=value, triton_slope=slope)
    assert library_calls(bound) == () and choice.fingerprint() != before


def compile_with_each_value():
    a, b, sides, _ = arguments("no sides", BF16, 256, 256, 64, make=unfilled)
    problem, kernels = problem_of(a, b, sides, f"v1; {STEPS}"), []
    for function in (value, other_value):
        user_forms.define("bent", [user_forms.UserForm(parse(f"v1; {STEPS}").values[0], function)])
        kernels.append(
            launcher.compiled(plans.fitted(problem, algos.SMALL_TURNS, H100).launch(problem, H100))
        )
    return [kernel.hash for kernel in kernels], ["3A800000" in kernel.asm["ptx"] for kernel in kernels]


def test_form_compiles_in_gluon_and_its_source_is_in_the_cache_key(offline):
    (first, second), (marked, _) = offline(compile_with_each_value)
    assert first != second and marked


@triton.jit
def wrong_far_out(x):
    return tl.where(x > 20, 0, tl.where(x > 0.1, x, tl.sin(x)))


def test_before_a_gpu_is_in_use_the_check_waits_for_the_first_kernel(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("TRITON_INTERPRET", raising=False)
        patch.setattr(torch.cuda, "is_initialized", lambda: False)
        patch.setattr(user_check, "_check_values", lambda *_: pytest.fail("it opens a GPU"))
        fusepass.activation(bent, triton=wrong_far_out)
    a, b = torch.full((4, 4), 25.0, device=device), torch.eye(4, device=device)
    with pytest.warns(
        UserWarning, match="computes bent from its function, because triton= gives 0 at x = 20"
    ):
        assert launch.gemm(a, b, [], f"v1; {STEPS}")[0].equal(a)
