"""Interval arithmetic over an epilogue's steps: the least and the most that a right kernel can give.

A bound is NaN where nothing is known, as next to a pole. For a bool, `low` is "surely" and `high` "possibly",
so a value within rounding of a kink or a jump may take either side.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from fusepass.epilogue.bind import round_to
from fusepass.epilogue.expr import ACC, Expr, leaf, walk
from fusepass.epilogue.primitives import ACTIVATIONS, CASTS, COMPARISONS, LOGIC, PRIMITIVES, expand

EPS = torch.finfo(torch.float32).eps
# The documented absolute errors of the fast 16-bit GELU and of its slope.
FAST_GELU_ERROR, FAST_GELU_SLOPE_ERROR = 3e-5, 1.2e-4
# What a user's own kernel for an activation may be off by, relative above 1.
USER_FORM_ERROR = 2e-3


class Slack(NamedTuple):
    relative: float = 0
    absolute: float = 0


_ARITHMETIC, _FUNCTION, _FAST = Slack(2 * EPS), Slack(8 * EPS), Slack(1e-5)
_EXACT_STEPS = {"neg", "abs", "minimum", "maximum", "where", *COMPARISONS, *LOGIC, *CASTS}
_SLACK = {
    **dict.fromkeys(("add", "sub", "mul"), _ARITHMETIC),
    # Vector libraries bound the absolute error of these.
    **dict.fromkeys(("erf", "tanh", "sin", "cos"), Slack(8 * EPS, 8 * EPS)),
    **dict.fromkeys(("activation", "slope"), Slack(USER_FORM_ERROR, USER_FORM_ERROR)),
}
_FAST_SLACK = {
    **dict.fromkeys(("exp", "div", *ACTIVATIONS), _FAST),
    **{f"{name}_slope": Slack(1e-5, 3e-7) for name in ACTIVATIONS},
    **dict.fromkeys(("gelu", "gelu_tanh"), Slack(FAST_GELU_ERROR, FAST_GELU_ERROR)),
    **dict.fromkeys(("gelu_slope", "gelu_tanh_slope"), Slack(0, FAST_GELU_SLOPE_ERROR)),
    "tanh": Slack(1e-5, 8 * EPS),
    "relu": Slack(),
}

# How far the fast GELUs move with their tanh t, by the size of x. The value is x (1 + t) / 2. The slope is
# (1 - t t) x p + (1 + t) / 2, where the polynomial p stays below 2.4.
_BY_TANH: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    **dict.fromkeys(("gelu", "gelu_tanh"), lambda size: size / 2),
    **dict.fromkeys(("gelu_slope", "gelu_tanh_slope"), lambda size: 2 * 2.4 * size + 1 / 2),
}


class Interval(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> Interval:
        """For a function that never falls."""
        return Interval(function(self.low), function(self.high))

    def widened(self, slack: Slack) -> Interval:
        if not any(slack):
            return self
        largest = torch.finfo(self.low.dtype).max  # an infinity stays one
        low, high = (x.abs().clamp(max=largest) * slack.relative + slack.absolute for x in self)
        return Interval(self.low - low, self.high + high)

    def or_rounded(self, dtype: torch.dtype) -> Interval:
        if dtype.itemsize >= self.low.dtype.itemsize:
            return self
        rounded = self.map(lambda x: x.to(dtype).to(x.dtype))
        return Interval(self.low.minimum(rounded.low), self.high.maximum(rounded.high))

    def magnitude(self) -> torch.Tensor:
        return self.low.abs().maximum(self.high.abs())


def point(x: torch.Tensor) -> Interval:
    return Interval(x, x)


def enclose(
    roots: Sequence[Expr], inputs: Mapping[Expr, Interval], dtype: torch.dtype, tanh_error: float = 0
) -> list[Interval]:
    """Bounds on the roots after a product of this dtype. One of 16 bits may take the fast forms.

    `tanh_error` is the relative error of the tanh inside the fast GELUs, if that is a GPU's instruction.
    """
    values, order = dict(inputs), walk(roots)
    last_reader = {arg: expr for expr in order for arg in expr.args if arg not in roots}
    like = inputs[ACC].low
    for expr in order:
        if expr.op == "const":
            values[expr] = point(like.new_full((), round_to(expr.value, like.dtype)))
        elif expr.args:
            values[expr] = _enclose_step(expr, [values[arg] for arg in expr.args], inputs[ACC], dtype)
            if tanh_error and dtype.itemsize <= 2 and expr.op in _BY_TANH:
                error = tanh_error * _BY_TANH[expr.op](values[expr.args[0]].magnitude())
                values[expr] = Interval(values[expr].low - error, values[expr].high + error)
        for arg in expr.args:
            if last_reader.get(arg) is expr:
                values.pop(arg, None)
    return [values[root] for root in roots]


def _enclose_step(expr: Expr, args: list[Interval], acc: Interval, dtype: torch.dtype) -> Interval:
    if PRIMITIVES[expr.op].formula is None:
        value = step(expr.op, *args)
    else:
        names = [leaf(index) for index in range(len(args))]
        formula = expand([Expr(expr.op, tuple(names), expr.value)])
        (value,) = enclose(formula, {ACC: acc, **dict(zip(names, args, strict=True))}, dtype)
        value = value.widened(_SLACK.get(expr.op, Slack()))
    if expr.op == "bias":  # `addmm` rounds here
        return value.or_rounded(dtype)
    return value.widened(_FAST_SLACK.get(expr.op, Slack())) if dtype.itemsize <= 2 else value


def step(op: str, *args: Interval) -> Interval:
    """One basic step in fp32, with the rounding that it may add."""
    value = _SPECIAL[op](*args) if op in _SPECIAL else _at_corners(op, *args)
    if op in COMPARISONS:
        unknown = functools.reduce(torch.logical_or, (x.isnan() for arg in args for x in arg))
        return Interval(value.low & ~unknown, value.high | unknown)
    return value if op in _EXACT_STEPS else value.widened(_SLACK.get(op, _FUNCTION))


def _at_corners(op: str, *args: Interval) -> Interval:
    """For a step that only rises or only falls with each argument, while the others stay."""
    aten = PRIMITIVES[op].aten
    assert aten is not None
    ends = (arg[:1] if arg.low is arg.high else arg for arg in args)
    return _hull(aten(*corner) for corner in itertools.product(*ends))


def _hull(values: Iterable[torch.Tensor]) -> Interval:
    values = list(values)
    return Interval(functools.reduce(torch.minimum, values), functools.reduce(torch.maximum, values))


def _has_zero(x: Interval) -> torch.Tensor:
    return (x.low <= 0) & (x.high >= 0)


def _abs(x: Interval) -> Interval:
    low, high = _at_corners("abs", x)
    return Interval(low.masked_fill(_has_zero(x), 0), high)


def _div(x: Interval, y: Interval) -> Interval:
    pole = _has_zero(y) & (y.low != y.high)
    return _at_corners("div", x, y).map(lambda end: end.where(~pole, torch.nan))


def _wave(op: str, x: Interval) -> Interval:
    """Between two points, a sine leaves the straight line by at most an eighth of their distance squared."""
    (low, high), bulge = _at_corners(op, x), (x.high - x.low).square() / 8
    return Interval(low - bulge, high + bulge)


def _eq(x: Interval, y: Interval) -> Interval:
    return Interval((x.low == y.high) & (x.high == y.low), (x.low <= y.high) & (y.low <= x.high))


def _where(condition: Interval, x: Interval, y: Interval) -> Interval:
    low, high = (_hull(torch.where(flag, a, b) for flag in condition) for a, b in zip(x, y, strict=True))
    return Interval(low.low, high.high)


_SPECIAL: dict[str, Callable[..., Interval]] = {
    "add": lambda x, y: Interval(x.low + y.low, x.high + y.high),
    "sub": lambda x, y: Interval(x.low - y.high, x.high - y.low),
    "abs": _abs,
    "div": _div,
    "sin": functools.partial(_wave, "sin"),
    "cos": functools.partial(_wave, "cos"),
    "eq": _eq,
    "ne": lambda x, y: _at_corners("not", _eq(x, y)),
    "where": _where,
}
