"""Recognises the activations and gradients that are one op, or one `where` over a mask."""

from collections.abc import Callable
from typing import NamedTuple

from torch.fx import Node

from fusepass.epilogue.expr import Expr, call, const
from fusepass.epilogue.primitives import activation_of
from fusepass.patterns.aten.pointwise import calls_function, constants

Steps = Callable[[Node], Expr | None]

# The activations whose gradients autograd computes from their results.
_BY_RESULT = ("sigmoid", "tanh")


class Found(NamedTuple):
    step: Expr  # over the activation's input and, for a gradient, the incoming one
    interior: frozenset[Node] = frozenset()  # the other nodes of the spelling


def may_be_short_form(node: Node) -> bool:
    """Cheaper than reading the step. True of every function call, whether or not it is an activation."""
    return calls_function(node) or ("original_aten" in node.meta and _gradient_of(node) in _BY_RESULT)


def short_form(node: Node, steps: Steps) -> Found | None:
    step = steps(node)
    if step is None:
        return None
    if activation_of(step):
        return Found(step)
    if step.op == "where" and step.args[0].op == step.args[2].op == "input":
        return (_relu if step.args[1] is const(0) else _leaky_relu)(node, steps, *step.args)
    if step.op == "mul" and _gradient_of(node) in _BY_RESULT and _is_slope(step.args[1], steps):
        return Found(call(f"{_gradient_of(node)}_grad", *step.args))
    return None


def _gradient_of(node: Node) -> str:
    """Given a saved mask or result, only a node's origin tells a gradient from other arithmetic."""
    return str(node.meta.get("original_aten")).removeprefix("aten.").removesuffix("_backward.default")


def _behind(value: Expr, steps: Steps) -> Expr:
    """The step that computes an input, or the input itself."""
    return (steps(value.value) or value) if value.op == "input" else value


def _with_constants(*values: Expr) -> frozenset[Node]:
    return frozenset(node for value in values for node in (value.value, *constants(value.value)))


def _relu(node: Node, steps: Steps, mask: Expr, zero: Expr, value: Expr) -> Found | None:
    test = _behind(mask, steps)
    if test.op == "le" and test.args[1] is zero:
        gate = test.args[0]
        return Found(
            call("relu", gate) if gate is value else call("relu_grad", value, gate), _with_constants(mask)
        )
    return Found(call("relu_grad", value, call("not", mask))) if _gradient_of(node) == "threshold" else None


def _leaky_relu(node: Node, steps: Steps, mask: Expr, value: Expr, scaled: Expr) -> Found | None:
    scaling = _behind(scaled, steps)
    if scaling.op != "mul" or scaling.args[0] is not value or scaling.args[1].op != "const":
        return None
    slope = scaling.args[1]
    if _behind(mask, steps) is call("gt", value, 0):
        return Found(call("leaky_relu", value, slope), _with_constants(mask, scaled))
    if _gradient_of(node) == "leaky_relu":
        return Found(call("leaky_relu_grad", value, call("where", mask, 1, slope)), _with_constants(scaled))
    return None


def _is_slope(value: Expr, steps: Steps) -> bool:
    """Whether this is 1 - y * y or y * (1 - y), so that its reader is the gradient's last step."""
    step = _behind(value, steps)
    return len(step.args) == 2 and {step.op, _behind(step.args[1], steps).op} == {"sub", "mul"}
