"""Puts a user's Triton forms in place, once they are found to compute what their formulas do."""

import inspect
import warnings
from collections.abc import Sequence

import torch

from fusepass._compat._torch import is_capturing, unobserved
from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.evaluate import evaluate
from fusepass.epilogue.kinds import STORE
from fusepass.epilogue.program import Epilogue, Output
from fusepass.runtime import launch, settings
from fusepass.runtime.problem import describe
from fusepass.runtime.target import target_for
from fusepass.triton_kernels.codegen import user_forms
from fusepass.triton_kernels.codegen.user_forms import UserForm
from fusepass.triton_kernels.common import gpus

# Relative above 1. A hardware approximation passes, and another function does not.
TOLERANCE = 2e-3

_ARGUMENTS = {"activation": "triton", "slope": "triton_slope"}

_unchecked: dict[str, Sequence[UserForm]] = {}


class FormError(ValueError):
    """A Triton form that is none, that does not compile, or that computes something else."""


def install(name: str, forms: Sequence[UserForm]) -> None:
    """Replaces the activation's forms. After a `FormError` it has those that it had before."""
    for form in forms:
        _check_type(form)
    before = _define(name, forms)
    if not settings.interpreting() and not torch.cuda.is_initialized():
        # Checking now would open GPU 0, even on a rank that is about to choose another.
        _unchecked[name] = forms
        return
    try:
        for form in forms:
            _check_values(form, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    except FormError:
        _define(name, before)
        raise


def catch_up(device: torch.device) -> None:
    """Checks the forms that were installed before a GPU was in use. A wrong one gives way to its formula."""
    while _unchecked and settings.exists(device) and not is_capturing(device):
        name, forms = _unchecked.popitem()
        try:
            with unobserved():
                for form in forms:
                    _check_values(form, device)
        except FormError as error:
            _define(name, ())
            warnings.warn(f"fusepass computes {name} from its function, because {error}", stacklevel=1)


def _define(name: str, forms: Sequence[UserForm]) -> Sequence[UserForm]:
    _unchecked.pop(name, None)
    before = user_forms.define(name, forms)
    if before or forms:
        launch.forget_plans()
    return before


def _check_type(form: UserForm) -> None:
    from fusepass._compat import _triton  # imports Triton

    function = _triton.python_function(form.function)
    parameters = list(inspect.signature(function).parameters.values()) if function else []
    if not parameters or any(each.default is each.empty for each in parameters[1:]):
        raise FormError(
            f"{_ARGUMENTS[form.step.op]}= takes a @triton.jit function of one tile, not {form.function!r}"
        )


def _check_values(form: UserForm, device: torch.device) -> None:
    if gpus.gpu_of(device) is None:
        return
    argument, epilogue = _ARGUMENTS[form.step.op], Epilogue((), (Output(STORE, form.step),))
    # From -27 to 27, closest around zero, and on no round number, where a slope may jump.
    x = torch.linspace(-4, 4, 1024, dtype=torch.float32, device=device).sinh().view(8, 128)
    try:
        problem = describe(bind_types(epilogue, x.dtype, ()), (x,), (), is_pointwise=True)
        (got,) = target_for(device).pointwise_plan(problem)(x)  # with no fallback
    except Exception as error:  # Triton has no one type for what a user's code can raise in it
        raise FormError(f"{argument}= does not run on a tile of fp32: {error}") from error
    (wanted,) = evaluate(bind_types(epilogue, torch.float64, ()), x.double(), [])
    agrees = (got - wanted).abs() <= TOLERANCE * wanted.abs().clamp(min=1)
    wrong = ~agrees & wanted.float().isfinite()
    if wrong.any():
        at = x[wrong].abs().argmin()
        x, got, wanted = (each[wrong][at] for each in (x, got, wanted))
        raise FormError(f"{argument}= gives {got:.6g} at x = {x:.6g}, where it should give {wanted:.6g}")
