"""The allow-list of pointwise ATen ops, each written in the epilogue language over its input nodes."""

import functools
import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fusepass._compat._torch import OpOverload, schema
from fusepass.engine.effects import is_private_write
from fusepass.engine.nodes import CAST_OPS, arguments, is_dense, op_name, val
from fusepass.epilogue.bind import round_to
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.expr import Expr, Operand, call, const, inputs_of, leaf
from fusepass.epilogue.primitives import CAST_TO, COMPARISONS, exp, where

# Takes the op's arguments, with tensors as Exprs. Answers None for arguments it cannot express.
Rule = Callable[..., Expr | None]


def _scaled(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def _power(x: Expr, exponent: float) -> Expr | None:
    if exponent in (1, 2, 3, 4):
        return functools.reduce(operator.mul, [x] * int(exponent))
    if exponent in (-1, -2):
        return _power(1 / x, -exponent)  # the slope of 1 / (x * x) overflows long before the power's does
    if exponent == -0.5:
        return 1 / call("sqrt", x)
    return call("sqrt", x) if exponent == 0.5 else None


def _clamp(x: Expr, low: float | None, high: float | None) -> Expr | None:
    if not all(bound is None or _is_number(bound) for bound in (low, high)):
        return None
    x = x if low is None else call("clamp_min", x, low)
    return x if high is None else call("clamp_max", x, high)


def _is_number(bound: Any) -> bool:
    return isinstance(bound, int | float) and not math.isnan(bound)


def _in_fp32(test: str, x: Expr, bound: Operand) -> Expr:
    """Compares as an activation's own kernel does. `x > 0.7` would round 0.7 to the dtype of x."""
    is_exact = isinstance(bound, Expr) or all(round_to(bound, dtype) == bound for dtype in FLOATS)
    return call(test, x if is_exact else call("to_f32", x), bound)


def _hardtanh(x: Expr, low: float, high: float) -> Expr | None:
    """Unlike a clamp's, its gradient at a bound is 0 in every release of PyTorch."""
    if not (_is_number(low) and _is_number(high)):
        return None
    return where(_in_fp32("ge", x, high), high, where(_in_fp32("le", x, low), low, x))


def _hardsigmoid(x: Expr) -> Expr:
    # The mask is of x itself, which x / 6 + 0.5 would round across a bound. The clamp gives NaN no gradient.
    return where(call("ge", call("abs", x), 3), call("gt", x, 0), call("clamp_max", x, 3) / 6 + 0.5)


def _softplus(x: Expr, beta: float, threshold: float) -> Expr:
    z = _scaled(x, beta)
    is_linear = _in_fp32("gt", z, threshold)
    # The inner `where` keeps the unused branch finite, whose gradient would otherwise be 0 * inf.
    curved = call("log1p", exp(where(is_linear, 0, z)))
    return where(is_linear, x, curved if beta == 1 else curved / beta)


def _elu(x: Expr, alpha: float, scale: float = 1, input_scale: float = 1) -> Expr:
    # The inner `where` keeps the unused branch finite, whose gradient would otherwise be 0 * inf.
    negative = call("expm1", _scaled(where(call("gt", x, 0), 0, x), input_scale))
    return where(call("gt", x, 0), _scaled(x, scale), _scaled(negative, alpha * scale))


def _gelu(approximate: str) -> str:
    return {"none": "gelu", "tanh": "gelu_tanh"}[approximate]


def gradient(activation: str, grad: Expr, *args: Operand) -> Expr:
    return call(f"{activation}_grad", grad, call(f"{activation}_slope", *args))


def _threshold(x: Expr, threshold: float, value: float, compare: Callable[..., Expr] = call) -> Expr:
    return call("relu", x) if threshold == value == 0 else where(compare("le", x, threshold), value, x)


def _threshold_backward(grad: Expr, x: Expr, threshold: float, compare: Callable[..., Expr] = call) -> Expr:
    return call("relu_grad", grad, x) if threshold == 0 else where(compare("le", x, threshold), 0, grad)


_SAME_NAME = (
    *("neg", "abs", "exp", "log", "log1p", "expm1", "sin", "cos", "sqrt", "erf", "minimum", "maximum"),
    *("relu", "leaky_relu", "silu", "mish", "hardswish", "sigmoid", "tanh"),
)
_BINARY: dict[str, Rule] = {
    "add": lambda a, b, alpha: call("add", a, _scaled(b, alpha)),
    "sub": lambda a, b, alpha: call("sub", a, _scaled(b, alpha)),
    "rsub": lambda a, b, alpha: call("sub", b, _scaled(a, alpha)),
    **{name: partial(call, name) for name in ("mul", "div", *COMPARISONS)},
}
_RULES: dict[str, Rule] = {
    **{f"{name}.default": partial(call, name) for name in _SAME_NAME},
    **{f"{name}.{overload}": rule for name, rule in _BINARY.items() for overload in ("Tensor", "Scalar")},
    **{f"where.{overload}": where for overload in ("self", "ScalarSelf", "ScalarOther", "Scalar")},
    "masked_fill.Scalar": lambda x, mask, value: where(mask, value, x),
    "reciprocal.default": lambda x: 1 / x,
    "rsqrt.default": lambda x: 1 / call("sqrt", x),
    "square.default": lambda x: x * x,
    "pow.Tensor_Scalar": _power,
    "clamp.default": _clamp,
    "clamp_min.default": lambda x, low: _clamp(x, low, None),
    "clamp_max.default": lambda x, high: _clamp(x, None, high),
    "hardtanh.default": _hardtanh,
    "relu6.default": lambda x: _hardtanh(x, 0, 6),
    "threshold.default": _threshold,
    "gelu.default": lambda x, approximate: call(_gelu(approximate), x),
    "gelu_backward.default": lambda grad, x, approximate: gradient(_gelu(approximate), grad, x),
    "threshold_backward.default": _threshold_backward,
    "tanh_backward.default": lambda grad, y: call("tanh_grad", grad, 1 - y * y),
    "sigmoid_backward.default": lambda grad, y: call("sigmoid_grad", grad, y * (1 - y)),
    "leaky_relu_backward.default": lambda grad, x, slope, _: gradient("leaky_relu", grad, x, slope),
    **{f"{name}_backward.default": partial(gradient, name) for name in ("silu", "mish", "hardswish")},
    "softplus.default": _softplus,
    "elu.default": _elu,
    "selu.default": lambda x: _elu(x, 1.6732632423543772, 1.0507009873554805),
    "celu.default": lambda x, alpha: _elu(x, alpha, 1, 1 / alpha),
    "hardsigmoid.default": _hardsigmoid,
    "native_dropout_backward.default": lambda grad, mask, scale: grad * mask * scale,
}
# The kernels of other devices round the threshold to the tensor's dtype.
_CPU_RULES: dict[str, Rule] = {
    "threshold.default": partial(_threshold, compare=_in_fp32),
    "threshold_backward.default": partial(_threshold_backward, compare=_in_fp32),
}
_BOOL_RULES: dict[str, Rule] = {
    **dict.fromkeys(("logical_not.default", "bitwise_not.default"), partial(call, "not")),
    **dict.fromkeys(("logical_and.default", "bitwise_and.Tensor", "__and__.Tensor"), partial(call, "and")),
    **dict.fromkeys(("logical_or.default", "bitwise_or.Tensor", "__or__.Tensor"), partial(call, "or")),
}
_ALGEBRAIC = {"add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "square", "pow", "sqrt", "rsqrt"}
# For each op that fills a tensor with one number: that number, from the op's arguments.
_FILLS: dict[str, Callable[[list[Any]], Any]] = {
    "aten.scalar_tensor": lambda args: args[0],
    **dict.fromkeys(("aten.full", "aten.full_like"), lambda args: args[1]),
    **dict.fromkeys(("aten.zeros", "aten.zeros_like"), lambda args: 0),
    **dict.fromkeys(("aten.ones", "aten.ones_like"), lambda args: 1),
}


def read_step(node: Node) -> Expr | None:
    """What this one node computes, over `leaf(input node)`; None if an epilogue cannot compute it."""
    if not isinstance(node.target, OpOverload):
        return None
    name, is_cast = _rule_name(node.target), op_name(node) in CAST_OPS
    if not is_cast and (name is None or (schema(node.target).is_mutable and not is_private_write(node))):
        return None
    if not is_dense(node) or not all(map(is_dense, node.all_input_nodes)):
        return None
    if name is None:
        return _cast(node)
    if name in _BOOL_RULES and any(val(each).dtype != torch.bool for each in node.all_input_nodes):
        return None
    args = arguments(node)
    if name.endswith("_backward.default"):
        args[1] = _saved(args[1])
    if any(isinstance(arg, complex) for arg in args):
        return None
    operands = [_operand(arg) if isinstance(arg, Node) else arg for arg in args]
    if not any(isinstance(each, Expr) and each.op == "input" for each in operands):
        return None
    if name in _CPU_RULES and val(node).device.type == "cpu":
        return _CPU_RULES[name](*operands)
    return (_RULES.get(name) or _BOOL_RULES[name])(*operands)


@functools.cache
def _rule_name(op: OpOverload) -> str | None:
    """The key of the op's rule. An in-place op has its functional form's, for when nothing sees the write."""
    namespace, name, overload = str(op).split(".")
    key = f"{name[:-1] if schema(op).is_mutable else name}.{overload}"
    return key if namespace == "aten" and (key in _RULES or key in _BOOL_RULES) else None


def calls_function(node: Node) -> bool:
    """Whether this is an allow-listed op beyond arithmetic, square roots and casts."""
    name = _rule_name(node.target) if isinstance(node.target, OpOverload) else None
    return name is not None and name.partition(".")[0] not in _ALGEBRAIC


def _cast(node: Node) -> Expr | None:
    source, result = node.args[0], val(node)
    assert isinstance(source, Node)
    if result.dtype not in FLOATS or result.device != val(source).device:
        return None
    return call(CAST_TO[result.dtype], leaf(source))


def _saved(node: Node) -> Node:
    """Autograd detaches the results that it saves for a backward op."""
    while op_name(node) == "aten.detach":
        (node,) = node.all_input_nodes
    return node


def possible_readers(node: Node) -> list[Node]:
    """The nodes whose steps may read this one: its users, and those that see it through a detach."""
    found = list(node.users)
    for user in found:
        if op_name(user) == "aten.detach":
            found += user.users
    return found


def _operand(node: Node) -> Expr:
    return constant_of(node) or leaf(node)


def constant_of(node: Node) -> Expr | None:
    fill = _FILLS.get(op_name(node))
    if fill and val(node).dtype in FLOATS and isinstance(number := fill(arguments(node)), int | float):
        return const(round_to(float(number), val(node).dtype))
    return None


def constants(node: Node) -> list[Node]:
    """The inputs that `read_step` turned into numbers."""
    return [each for each in node.all_input_nodes if constant_of(each)]


def nodes_read(step: Expr) -> list[Node]:
    return [each.value for each in inputs_of(step)]


def is_widening(node: Node, step: Expr) -> bool:
    """Whether this is a cast that changes no value."""
    return step.op == "to_f32" and op_name(node) in CAST_OPS
