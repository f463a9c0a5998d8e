"""`fusepass.activation`: an activation from a plain torch function."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusepass._compat._torch import outside_tracing
from fusepass.engine.pattern import Pattern
from fusepass.epilogue.derivative import gradients, named_gradient
from fusepass.epilogue.expr import ACC, Expr, call, substitute, walk
from fusepass.patterns.activations.spellings import Activation
from fusepass.patterns.activations.templates import INCOMING, INPUT, NotPointwise, Templates, trace
from fusepass.patterns.region.single import match_activation
from fusepass.patterns.user.names import DEFINED, PatternError, check_name
from fusepass.targets.triton import user_check
from fusepass.triton_kernels.codegen.user_forms import UserForm

# With its slope and the rest of an epilogue, it must stay within the format's limit.
_MAX_STEPS = 24


def activation(
    function: Callable[[Tensor], Tensor],
    *,
    name: str | None = None,
    triton: Any = None,
    triton_slope: Any = None,
) -> Pattern:
    """A pattern that fuses this pointwise function, and its gradient, wherever a model computes it.

    Saved programs hold the function's steps, so they load without it. `triton` and `triton_slope` are
    optional `@triton.jit` functions of one fp32 tile, which kernels then call for the value and for the
    derivative. Each is checked against the function: now if a GPU is in use, or before the first kernel.
    """
    if not callable(function):
        raise PatternError(f"an activation is a function of one tensor, not {function!r}")
    name = check_name(name or getattr(function, "__name__", type(function).__name__.lower()))

    def on_a_copy(x: Tensor) -> Tensor:
        return function(x.clone())  # it may work in place

    formula = _formula(on_a_copy, name)
    pattern = Activation(name, match_activation, formula, *_as_compilers_write_it(on_a_copy))
    if not Templates((pattern,)).knows(name):
        raise PatternError(f"{name} rounds to 16 bits inside, or is too large a polynomial to recognise")
    _install_forms(name, formula, triton, triton_slope)
    DEFINED[name] = pattern
    return pattern


def _install_forms(name: str, formula: Expr, value: Any, slope: Any) -> None:
    value_step = call("activation", substitute(formula, {INPUT: ACC}), ACC, name=name)
    _, slope_step = named_gradient(name, formula, INCOMING, ACC).args
    forms = [UserForm(value_step, value), UserForm(slope_step, slope)]
    try:
        with outside_tracing():
            user_check.install(name, [form for form in forms if form.function is not None])
    except user_check.FormError as error:
        raise PatternError(f"{name}: {error}") from error


def _formula(function: Callable[[Tensor], Tensor], name: str) -> Expr:
    try:
        formula = trace(function)
    except (NotPointwise, RuntimeError, TypeError) as error:
        raise PatternError(f"{name} is not a pointwise function of one tensor: {error}") from error
    if formula is INPUT or gradients([(formula, INCOMING)], [INPUT]) == [None]:
        raise PatternError(f"{name} returns its input, or has no gradient")
    if sum(bool(step.args) for step in walk([formula])) > _MAX_STEPS:
        raise PatternError(f"{name} takes more than {_MAX_STEPS} steps")
    return formula


def _as_compilers_write_it(function: Callable[[Tensor], Tensor]) -> tuple[Expr | None, Expr | None]:
    """The function and its gradient, decomposed."""
    from fusepass._compat._inductor import select_decomp_table

    def gradient(x: Tensor, incoming: Tensor) -> Tensor:
        return torch.autograd.grad(function(x), x, incoming)[0]

    def traced(each: Callable[..., Tensor], variables: tuple[Expr, ...]) -> Expr | None:
        try:
            return trace(each, variables, select_decomp_table())
        except NotPointwise:
            return None  # then no graph that is written this way can fuse, and its report names the op

    return traced(torch.func.functionalize(function), (INPUT,)), traced(gradient, (INPUT, INCOMING))
