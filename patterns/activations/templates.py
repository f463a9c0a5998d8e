"""The normal forms by which activations and their gradients are recognised."""

import functools
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusepass._compat._torch import outside_tracing
from fusepass.engine.nodes import describe, shape
from fusepass.epilogue.derivative import gradients, named_gradient
from fusepass.epilogue.expr import Expr, call, inputs, leaf, substitute
from fusepass.patterns.activations.polynomial import (
    GRAD,
    Atoms,
    Polynomial,
    X,
    close,
    is_plain_product,
    ratio,
)
from fusepass.patterns.activations.spellings import (
    GRADIENT_SPELLINGS,
    KINKED,
    SPELLINGS,
    Activation,
    Spelling,
)
from fusepass.patterns.aten.pointwise import gradient, nodes_read, read_step
from fusepass.patterns.aten.views import same_rows

INPUT, INCOMING = leaf("x"), leaf("grad")


class Templates:
    def __init__(self, users: tuple[Activation, ...]) -> None:
        self.atoms = Atoms()
        self.users = {each.name: each.formula for each in users if each.formula}
        self._values: list[tuple[str, Polynomial]] = []
        self._gradients: list[tuple[str, Polynomial]] = []
        # The user's come first, so that theirs wins where it is one of ours under another name.
        for each in users:
            assert each.formula is not None
            self._learn(each.name, [each.formula, each.decomposed], [_derived(each.formula), each.gradient])
        for name, value, gradient_form in _built_in():
            self._learn(name, [value], [gradient_form])
            if name not in GRADIENT_SPELLINGS:  # the partitioner may move a slope into the forward graph
                self._learn(f"{name}_slope", [call(f"{name}_slope", INPUT)], [])
        self.any_algebraic = any(self.atoms.is_algebraic(form) for _, form in self._values + self._gradients)

    def _learn(self, name: str, values: list[Expr | None], gradient_forms: list[Expr | None]) -> None:
        for known, exprs in ((self._values, values), (self._gradients, gradient_forms)):
            for expr in filter(None, exprs):
                form = self.atoms.normal_form(expr, {INPUT: X, INCOMING: GRAD}, learn=True)
                # The gradient of x * x looks like any product of two tensors.
                if form and (known is self._values or not is_plain_product(form)):
                    known.append((name, form))

    def value_step(self, name: str, x: Expr) -> Expr:
        if name in self.users:
            return call("activation", substitute(self.users[name], {INPUT: x}), x, name=name)
        return call(name, x)

    def gradient_step(self, name: str, grad: Expr, x: Expr) -> Expr:
        return (
            named_gradient(name, self.users[name], grad, x) if name in self.users else gradient(name, grad, x)
        )

    def knows(self, name: str) -> bool:
        return any(name == each for each, _ in self._values)

    def activation(self, form: Polynomial) -> str | None:
        return next((name for name, value in self._values if close(form, value)), None)

    def gradient(self, form: Polynomial) -> tuple[str, float] | None:
        """The activation whose gradient this is, up to a constant factor, and that factor."""
        factors = ((name, ratio(form, gradient)) for name, gradient in self._gradients)
        return next(((name, factor) for name, factor in factors if factor), None)


@functools.lru_cache(maxsize=32)
def templates(users: tuple[Activation, ...]) -> Templates:
    return Templates(users)


@functools.cache
def _built_in() -> list[tuple[str, Expr, Expr | None]]:
    forms: list[tuple[str, Expr, Expr | None]] = []
    for name, spellings in SPELLINGS.items():
        written = GRADIENT_SPELLINGS.get(name)
        for value in (call(name, INPUT), *map(trace, spellings)) if spellings else ():
            if name in KINKED and value.op != name:  # its gradient is computed as it is written
                forms.append((name, value, None))
            else:
                forms.append((name, value, trace(written, (INPUT, INCOMING)) if written else _derived(value)))
    return forms


def _derived(value: Expr) -> Expr | None:
    return gradients([(value, INCOMING)], [INPUT])[0]


class NotPointwise(ValueError):
    """A function calls an op that no epilogue can compute."""


def trace(function: Spelling, variables: tuple[Expr, ...] = (INPUT,), decompositions: Any = None) -> Expr:
    """A function of tensors, in the epilogue language."""
    with outside_tracing(), torch.enable_grad():
        examples = [
            torch.zeros(3, 5, device="cpu", dtype=torch.float32, requires_grad=True) for _ in variables
        ]
        graph = make_fx(lambda *tensors: function(*tensors), decompositions)(*examples).graph
    graph.eliminate_dead_code()
    *nodes, output = graph.nodes
    values = dict(zip(map(leaf, nodes), variables, strict=False))
    for node in nodes[len(variables) :]:
        source = same_rows(node)
        step = leaf(source) if source and shape(source) == shape(node) else read_step(node)
        if step and all(each in values for each in inputs([step])):
            values[leaf(node)] = substitute(step, values)
    if not isinstance(output.args[0], Node):
        raise NotPointwise("it must return one tensor")
    if leaf(output.args[0]) not in values:
        culprit = next(node for node in nodes if leaf(node) not in values and not _is_incidental(node))
        what = "a tensor that it holds or makes" if culprit.op == "get_attr" else describe(culprit)
        raise NotPointwise(f"fused kernels cannot compute {what}")
    return values[leaf(output.args[0])]


def _is_incidental(node: Node) -> bool:
    """Whether its readers see through it: a constant, or the detached result in a backward op."""
    return all(
        user.op != "output" and (step := read_step(user)) and node not in nodes_read(step)
        for user in node.users
    )
