"""Lowers an epilogue to the steps that kernels print, with the fast forms where results are 16-bit.

Besides the language's basic steps, a lowered epilogue may hold `fma` and the `fast_` steps of codegen.py.
Kernels are compiled without contraction, so a multiply and an add fuse only where `fma` says so, and a value
has the same bits whatever else is computed beside it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch

from fusepass.epilogue.bind import Bound
from fusepass.epilogue.expr import Expr, Operand, call, fold, rebuilt, walk
from fusepass.epilogue.primitives import expand

Forms = dict[str, Callable[..., Expr]]

# These take tens of instructions for each element, against one or two for any other step.
LIBRARY_CALLS = frozenset({"cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh"})

# The tanh of either GELU is exactly 1 in fp32 from x = 6 on. Capping x * x there keeps the fitted
# polynomial from turning round, and the slope from becoming 0 * inf.
_SATURATED = 36.0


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


_BETA, _LOG2_E = math.sqrt(2 / math.pi), math.log2(math.e)

EXACT: Forms = {"sigmoid": lambda x: 1 / (1 + call("exp", -x))}
FAST: Forms = {
    **_tanh_gated("gelu", 0.7975075124, 0.0370060439, -0.00035159895),  # a fit to atanh(erf(x / sqrt 2))
    **_tanh_gated("gelu_tanh", _BETA, _BETA * 0.044715),
    # Off by a few of fp32's last bits, which a 16-bit result does not keep.
    "div": functools.partial(call, "fast_div"),
    "exp": lambda x: call("fast_exp2", x * _LOG2_E),
    "sigmoid": lambda x: call("fast_reciprocal", 1 + call("fast_exp2", x * -_LOG2_E)),
}


def is_fast(bound: Bound) -> bool:
    outputs = zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)
    stored = [dtype for output, dtype in outputs if output.kind == "store" and dtype != torch.bool]
    return all(dtype.itemsize <= 2 for dtype in (bound.dtype, *(stored or bound.output_dtypes)))


def lower(values: Sequence[Expr], fast: bool) -> list[Expr]:
    forms = FAST if fast else EXACT
    roots = expand(values, keep=forms.__contains__)
    lowered = fold(
        roots, lambda expr, args: forms[expr.op](*args) if expr.op in forms else rebuilt(expr, args)
    )
    return [lowered[root] for root in roots]


@functools.lru_cache(maxsize=1024)
def library_calls(bound: Bound) -> tuple[str, ...]:
    steps = {expr.op for expr in walk(lower(bound.epilogue.values, is_fast(bound)))}
    return tuple(sorted(steps & LIBRARY_CALLS))
