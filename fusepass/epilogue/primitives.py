"""The steps an epilogue may take. This table is the parser's allow-list.

Names and meanings are part of the stored format: add entries, but never change one.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.nn.functional as F

from fusepass._compat._torch import outside_tracing
from fusepass.epilogue.expr import Expr, call, fold, rebuilt

Derivative = Callable[..., Sequence[Expr | None]]


@dataclass(frozen=True)
class Primitive:
    arity: int
    # Runs the step on tensors, and on numbers for its `constants`. Without it the formula is evaluated.
    aten: Callable[..., torch.Tensor] | None
    # (gradient of the result, result, *arguments) -> each argument's gradient, None where it has none.
    # Without it the formula is differentiated.
    derivative: Derivative | None
    # The same step in simpler ones. Basic steps have none.
    formula: Callable[..., Expr] | None = None
    constants: int = 0  # how many of the last arguments must be numbers


CASTS = {"to_f16": torch.float16, "to_bf16": torch.bfloat16, "to_f32": torch.float32}
CAST_TO = {dtype: name for name, dtype in CASTS.items()}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
LOGIC = ("not", "and", "or")
CLAMPS = ("clamp_min", "clamp_max")

erf, exp, relu, sigmoid, tanh, where = (
    partial(call, name) for name in ("erf", "exp", "relu", "sigmoid", "tanh", "where")
)


def _flat(grad: Expr, result: Expr, *args: Expr) -> list[None]:
    return [None] * len(args)


def _extreme(loses: str) -> Derivative:
    """The derivative of minimum or maximum. As in PyTorch, a tie splits the gradient."""

    def share(g: Expr, a: Expr, b: Expr) -> Expr:
        return where(call(loses, a, b), 0, where(call("eq", a, b), g * 0.5, g))

    return lambda g, y, a, b: (share(g, a, b), share(g, b, a))


def _abs_derivative(g: Expr, y: Expr, x: Expr) -> list[Expr]:
    return [where(call("gt", x, 0), g, where(call("lt", x, 0), -g, g * 0))]


def _clamp(name: str, outside: str, inside: str, inside_or_on: str) -> Primitive:
    """A step of its own, because no `where` keeps a NaN and yet gives it no gradient."""

    def derivative(g: Expr, y: Expr, x: Expr, bound: Expr) -> list[Expr | None]:
        return [where(call(inside_or_on if _has_slope_at_bound(name) else inside, x, bound), g, 0), None]

    def formula(x: Expr, bound: Expr) -> Expr:
        return where(call(outside, x, bound), bound, x)

    return Primitive(2, getattr(torch, name), derivative, formula, constants=1)


@cache
def _has_slope_at_bound(clamp: str) -> bool:
    """Releases of PyTorch differ here, so the installed one is asked."""
    with outside_tracing(), torch.enable_grad():
        x = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        return bool(getattr(torch, clamp)(x, 0).grad_fn(torch.ones_like(x)))


def _rounding(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda x: x.to(dtype).to(x.dtype if x.is_floating_point() else dtype)


PRIMITIVES: dict[str, Primitive] = {
    "add": Primitive(2, torch.add, lambda g, y, a, b: (g, g)),
    "sub": Primitive(2, torch.sub, lambda g, y, a, b: (g, -g)),
    "mul": Primitive(2, torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": Primitive(2, torch.div, lambda g, y, a, b: (g / b, -g * (y / b))),
    "neg": Primitive(1, torch.neg, lambda g, y, x: [-g]),
    "abs": Primitive(1, torch.abs, _abs_derivative),
    "minimum": Primitive(2, torch.minimum, _extreme("gt")),
    "maximum": Primitive(2, torch.maximum, _extreme("lt")),
    "clamp_min": _clamp("clamp_min", "lt", "gt", "ge"),
    "clamp_max": _clamp("clamp_max", "gt", "lt", "le"),
    "exp": Primitive(1, torch.exp, lambda g, y, x: [g * y]),
    "log": Primitive(1, torch.log, lambda g, y, x: [g / x]),
    "log1p": Primitive(1, torch.log1p, lambda g, y, x: [g / (x + 1)]),
    "expm1": Primitive(1, torch.expm1, lambda g, y, x: [g * exp(x)]),
    "sin": Primitive(1, torch.sin, lambda g, y, x: [g * call("cos", x)]),
    "cos": Primitive(1, torch.cos, lambda g, y, x: [g * -call("sin", x)]),
    "sqrt": Primitive(1, torch.sqrt, lambda g, y, x: [g / (y * 2)]),
    "erf": Primitive(1, torch.erf, lambda g, y, x: [g * (exp(-(x * x)) * (2 / math.sqrt(math.pi)))]),
    "where": Primitive(3, torch.where, lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g))),
    "not": Primitive(1, torch.logical_not, _flat),
    "and": Primitive(2, torch.logical_and, _flat),
    "or": Primitive(2, torch.logical_or, _flat),
    **{name: Primitive(2, getattr(torch, name), _flat) for name in COMPARISONS},
    **{name: Primitive(1, _rounding(dtype), lambda g, y, x: [g]) for name, dtype in CASTS.items()},
    # The addend of addmm or linear. Unlike `add` it keeps the product's dtype, under autocast too.
    "bias": Primitive(2, torch.add, lambda g, y, a, b: (g, g), lambda a, b: a + b),
    # The result of an in-place op, which keeps the dtype of what it overwrites.
    "type_as": Primitive(2, None, None, lambda value, like: value),
    "detach": Primitive(1, torch.detach, _flat, lambda x: x),
}

# Each activation NAME has a second step, NAME_grad(g, s), for its gradient. Except in ReLU, s is a
# third step, NAME_slope(x), which a forward kernel can store so that the backward one only multiplies.
ACTIVATIONS = ["relu"]

# The gate of relu_grad may be ReLU's input or its result: they are above zero in the same places.
PRIMITIVES["relu"] = Primitive(
    1, torch.relu, lambda g, y, x: [call("relu_grad", g, y)], lambda x: call("maximum", x, 0)
)
PRIMITIVES["relu_grad"] = Primitive(2, None, None, lambda g, gate: where(call("le", gate, 0), 0, g))


def _unless_flat(g: Expr, s: Expr) -> Expr:
    """Autograd masks the gradient where a function is flat, so an infinite one gives 0 there, not NaN."""
    return where(call("eq", s, 0), 0, g * s)


def _unless_flat_in_aten(g: torch.Tensor, s: torch.Tensor) -> torch.Tensor:
    """The same values. A slope that only passes through 0 keeps its part in a second derivative."""
    return torch.where((s == 0) & ~g.isfinite(), 0, g) * s


_TIMES_SLOPE = Primitive(2, None, None, operator.mul)
_UNLESS_FLAT = Primitive(2, _unless_flat_in_aten, None, _unless_flat)


def _activation(
    name: str,
    aten: Callable[..., torch.Tensor] | None,
    formula: Callable[..., Expr] | None,
    slope: Callable[..., Expr],
    arity: int = 1,
    gradient: Primitive = _TIMES_SLOPE,
) -> None:
    """Arguments after the first are the activation's constants."""

    def derivative(g: Expr, y: Expr, x: Expr, *constants: Expr) -> list[Expr | None]:
        return [call(f"{name}_grad", g, call(f"{name}_slope", x, *constants)), *(None for _ in constants)]

    ACTIVATIONS.append(name)
    PRIMITIVES[name] = Primitive(arity, aten, derivative, formula, constants=arity - 1)
    PRIMITIVES[f"{name}_slope"] = Primitive(arity, None, None, slope, constants=arity - 1)
    PRIMITIVES[f"{name}_grad"] = gradient


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 * (1 + erf(x * math.sqrt(0.5)))


def _gelu_slope(x: Expr) -> Expr:
    return _normal_cdf(x) + x * (exp(x * x * -0.5) * (1 / math.sqrt(2 * math.pi)))


_BETA, _KAPPA = math.sqrt(2 / math.pi), 0.044715


def _cubic_tanh(x: Expr) -> Expr:
    return tanh(_BETA * (x + _KAPPA * (x * x * x)))


def _gelu_tanh_slope(x: Expr) -> Expr:
    t = _cubic_tanh(x)
    return 0.5 * (1 + t) + 0.5 * x * (1 - t * t) * (_BETA * (1 + 3 * _KAPPA * (x * x)))


def _swish_slope(z: Expr) -> Expr:
    """The slope of x * sigmoid(c * x), where z = c * x."""
    return sigmoid(z) * (1 + z * (1 - sigmoid(z)))


def _softplus(x: Expr) -> Expr:
    return where(call("gt", x, 20), x, call("log1p", exp(x)))


def _mish_slope(x: Expr) -> Expr:
    t = tanh(_softplus(x))
    return t + x * sigmoid(x) * (1 - t * t)


def _hardswish(x: Expr) -> Expr:
    low = where(call("lt", x + 3, 0), 0, x + 3)
    return x * where(call("gt", low, 6), 6, low) / 6


def _hardswish_slope(x: Expr) -> Expr:
    return where(call("le", x, -3), 0, where(call("lt", x, 3), x / 3 + 0.5, 1))


_activation("gelu", F.gelu, lambda x: x * _normal_cdf(x), _gelu_slope)
_activation(
    "gelu_tanh",
    partial(F.gelu, approximate="tanh"),
    lambda x: 0.5 * x * (1 + _cubic_tanh(x)),
    _gelu_tanh_slope,
)
_activation("quick_gelu", None, lambda x: x * sigmoid(1.702 * x), lambda x: _swish_slope(1.702 * x))
_activation("silu", F.silu, lambda x: x * sigmoid(x), _swish_slope)
_activation("mish", F.mish, lambda x: x * tanh(_softplus(x)), _mish_slope)
_activation("hardswish", F.hardswish, _hardswish, _hardswish_slope, gradient=_UNLESS_FLAT)
_activation("squared_relu", None, lambda x: relu(x) * relu(x), lambda x: 2 * relu(x), gradient=_UNLESS_FLAT)
_activation(
    "leaky_relu",
    None,
    lambda x, c: where(call("gt", x, 0), x, x * c),
    lambda x, c: where(call("gt", x, 0), 1, c),
    2,
)
_activation("sigmoid", torch.sigmoid, None, lambda x: sigmoid(x) * (1 - sigmoid(x)))
_activation("tanh", torch.tanh, None, lambda x: 1 - tanh(x) * tanh(x))


# A user's activation is written out in the steps above, so a stored program runs without the user's file.
# These only name it: activation[NAME](result, input), slope[NAME](slope, input), grad[NAME](gradient, slope).
# `derivative` differentiates the first itself, because that takes differentiating its result.
NAMED = ("activation", "slope", "grad")
PRIMITIVES["activation"] = PRIMITIVES["slope"] = Primitive(2, None, None, lambda value, x: value)
PRIMITIVES["grad"] = _UNLESS_FLAT


def full_name(step: Expr) -> str:
    """The step's op, with a user's activation named as a built-in one is: `snake`, `snake_grad`."""
    if step.op not in NAMED:
        return step.op
    return step.value if step.op == "activation" else f"{step.value}_{step.op}"


def activation_of(step: Expr) -> str | None:
    """The activation that this step is, or is the gradient of."""
    if step.op in ("activation", "grad"):
        return step.value
    name = step.op.removesuffix("_grad")
    return name if name in ACTIVATIONS else None


def is_gradient(step: Expr) -> bool:
    return step.op.endswith("grad")


def is_slope(step: Expr) -> bool:
    return step.op.endswith("slope")


def expand(roots: Iterable[Expr], keep: Callable[[str], bool] = lambda op: False) -> list[Expr]:
    """The roots with each step that has a formula written out, except the steps that `keep` accepts."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        formula = PRIMITIVES[expr.op].formula if expr.args else None
        if formula is None or keep(expr.op):
            return rebuilt(expr, args)
        return expand([formula(*args)], keep)[0]

    roots = list(roots)
    expanded = fold(roots, visit)
    return [expanded[root] for root in roots]
