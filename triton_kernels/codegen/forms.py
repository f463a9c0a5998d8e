"""Lowers an epilogue to the steps that kernels print, with the fast forms where results are 16-bit.

Besides the language's basic steps, a lowered epilogue may hold `fma`, the `fast_` steps of printer.py,
and `user`, whose value is the function that it calls.

Kernels are compiled without contraction, so a multiply and an add fuse only where `fma` says so, and a value
has the same bits whatever else is computed beside it.
"""

import functools
import math
from collections.abc import Callable, Sequence

from fusepass.epilogue.bind import Bound, is_fast
from fusepass.epilogue.expr import Expr, Operand, call, fold, rebuilt, walk
from fusepass.epilogue.primitives import expand, where
from fusepass.triton_kernels.codegen import user_forms
from fusepass.triton_kernels.codegen.user_forms import UserForm

Forms = dict[str, Callable[..., Expr]]

# These take tens of instructions for each element, against one or two for any other step.
LIBRARY_CALLS = frozenset({"cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh"})
_USERS_STEPS = ("activation", "slope")

# The tanh of either GELU is exactly 1 in fp32 from x = 6 on. Capping x * x there keeps the fitted
# polynomial from turning round, and the slope from becoming 0 * inf.
_SATURATED = 36.0
_BETA, _LOG2_E = math.sqrt(2 / math.pi), math.log2(math.e)


def _fma(x: Operand, y: Operand, z: Operand) -> Expr:
    return call("fma", x, y, z)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Operand:
    """c0 + c1 u + c2 u^2 ..., where u is x * x, capped."""
    u = call("fast_min", x * x, _SATURATED)
    result: Operand = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        result = _fma(u, result, coefficient)
    return result


def _tanh_gated(name: str, *coefficients: float) -> Forms:
    """x (1 + tanh(x p(x^2))) / 2 and its slope. Equal expressions are one object, so they share the tanh."""
    derived = [(power + 0.5) * coefficient for power, coefficient in enumerate(coefficients)]

    def gate(x: Expr) -> Expr:
        return call("fast_tanh", x * _polynomial(x, coefficients))

    def value(x: Expr) -> Expr:
        return _fma(0.5 * x, gate(x), 0.5 * x)

    def slope(x: Expr) -> Expr:
        t = gate(x)
        return _fma(_fma(-t, t, 1) * x, _polynomial(x, derived), _fma(0.5, t, 0.5))

    return {name: value, f"{name}_slope": slope}


def _exp(x: Expr, scale: float = 1) -> Expr:
    return call("fast_exp2", x * (scale * _LOG2_E))


def _sigmoid(x: Expr, scale: float = 1) -> Expr:
    return call("fast_reciprocal", 1 + _exp(x, -scale))


def _sigmoid_slope(x: Expr, scale: float = 1) -> Expr:
    # 1 - s would cancel, and e s is the same number. The cap keeps it from becoming inf * 0.
    return call("fast_min", _exp(x, -scale), 2.0**126) * _sigmoid(x, scale) * _sigmoid(x, scale)


def _swish(name: str, scale: float) -> Forms:
    """x sigmoid(scale x) and its slope."""

    def value(x: Expr) -> Expr:
        return x * _sigmoid(x, scale)

    def slope(x: Expr) -> Expr:
        s = _sigmoid(x, scale)
        return _fma(value(x), _fma(s, -scale, scale), s)

    return {name: value, f"{name}_slope": slope}


def _tanh(x: Expr) -> Expr:
    """`tanh.approx` is off by as much as fp16's rounding, and 1 - t t would keep none of its bits."""
    series = x * _fma(x * x, -1 / 3, 1)  # near zero, where 2 s - 1 cancels
    return where(call("lt", call("abs", x), 1 / 16), series, _fma(_sigmoid(x, 2), 2, -1))


def _mish_parts(x: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """tanh(softplus(x)) is n / (n + 2), where n = e (e + 2) and e = exp(x). From x = 20 on it is 1."""
    capped = call("minimum", x, 20)
    e = _exp(capped)
    n = e * (e + 2)
    reciprocal = call("fast_reciprocal", n + 2)
    return n * reciprocal, capped, e, reciprocal


def _mish_slope(x: Expr) -> Expr:
    gate, capped, e, reciprocal = _mish_parts(x)
    return _fma(e * reciprocal * capped, _fma(e, 4, 4) * reciprocal, gate)


def _hardswish(x: Expr) -> Expr:
    return x * (call("minimum", call("maximum", x + 3, 0), 6) * (1 / 6))


def _hardswish_slope(x: Expr) -> Expr:
    return where(call("le", x, -3), 0, where(call("lt", x, 3), (x + 1.5) * (1 / 3), 1))


EXACT: Forms = {"sigmoid": lambda x: 1 / (1 + call("exp", -x))}
FAST: Forms = {
    **_tanh_gated("gelu", 0.7975075124, 0.0370060439, -0.00035159895),  # a fit to atanh(erf(x / sqrt 2))
    **_tanh_gated("gelu_tanh", _BETA, _BETA * 0.044715),
    # Off by a few of fp32's last bits, which a 16-bit result does not keep.
    "div": functools.partial(call, "fast_div"),
    "exp": _exp,
    "sigmoid": _sigmoid,
    "sigmoid_slope": _sigmoid_slope,
    **_swish("silu", 1),
    **_swish("quick_gelu", 1.702),
    "tanh": _tanh,
    "tanh_slope": lambda x: 4 * _sigmoid_slope(x, 2),
    "mish": lambda x: x * _mish_parts(x)[0],
    "mish_slope": _mish_slope,
    "hardswish": _hardswish,
    "hardswish_slope": _hardswish_slope,
}


def lower(values: Sequence[Expr], fast: bool, users: Sequence[UserForm]) -> list[Expr]:
    forms = FAST if fast else EXACT

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if expr.op in _USERS_STEPS:
            return args[0] if expr.value is None else Expr("user", (args[1],), expr.value)
        return forms[expr.op](*args) if expr.op in forms else rebuilt(expr, args)

    roots = expand(_with_functions(values, users), keep=lambda op: op in forms or op in _USERS_STEPS)
    lowered = fold(roots, visit)
    return [lowered[root] for root in roots]


def _with_functions(values: Sequence[Expr], users: Sequence[UserForm]) -> list[Expr]:
    """Gives each user's step its function, or None, in place of its name, before the formula is rewritten."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        value = user_forms.function_for(expr, users) if expr.op in _USERS_STEPS else expr.value
        return Expr(expr.op, tuple(args), value)

    found = fold(values, visit)
    return [found[value] for value in values]


def library_calls(bound: Bound) -> tuple[str, ...]:
    # A form for the value alone does not count, or storing the slope as well could change the algorithm.
    return _library_calls(bound, user_forms.paired())


@functools.lru_cache(maxsize=1024)
def _library_calls(bound: Bound, users: tuple[UserForm, ...]) -> tuple[str, ...]:
    steps = {expr.op for expr in walk(lower(bound.epilogue.values, is_fast(bound), users))}
    return tuple(sorted(steps & LIBRARY_CALLS))
