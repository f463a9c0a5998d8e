"""The `@triton.jit` functions that users gave for their activations, in this process.

A program stores an activation's steps and its name, never the function. So a function stands in only for
steps that are the very formula it was defined with, and any others run as stored.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from fusepass.epilogue.bind import bind_types
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.expr import ACC, Expr, fold, rebuilt, substitute
from fusepass.epilogue.kinds import STORE
from fusepass.epilogue.primitives import CASTS
from fusepass.epilogue.program import Epilogue, Output


class UserForm(NamedTuple):
    step: Expr  # `activation[NAME]` or `slope[NAME]`, of ACC
    function: Any


_defined: dict[str, tuple[UserForm, ...]] = {}


def define(name: str, forms: Sequence[UserForm]) -> tuple[UserForm, ...]:
    """Replaces the activation's forms, and returns those that it had."""
    before = _defined.pop(name, ())
    if forms:
        _defined[name] = tuple(forms)
    return before


def defined() -> tuple[UserForm, ...]:
    return tuple(form for forms in _defined.values() for form in forms)


def paired() -> tuple[UserForm, ...]:
    """The forms of the activations that have one for both the value and the slope."""
    return tuple(form for forms in _defined.values() if len(forms) == 2 for form in forms)


def function_for(step: Expr, forms: Sequence[UserForm]) -> Any:
    """What computes this step of a bound epilogue, or None."""
    for form in forms:
        if (step.op, step.value) == (form.step.op, form.step.value):
            formula, x = step.args
            return form.function if _uncast(substitute(formula, {x: ACC})) in _bound(form.step) else None
    return None


@functools.lru_cache(maxsize=256)
def _bound(step: Expr) -> frozenset[Expr]:
    """The step's formula for each dtype of its input: binding rounds the numbers that it compares with."""
    epilogue = Epilogue((), (Output(STORE, step),))
    return frozenset(_uncast(bind_types(epilogue, dtype, ()).epilogue.values[0].args[0]) for dtype in FLOATS)


def _uncast(root: Expr) -> Expr:
    """Binding also rounds what a comparison reads, unless that is rounded already."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        return args[0] if expr.op in CASTS else rebuilt(expr, args)

    return fold([root], visit)[root]
