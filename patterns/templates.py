"""The normal forms by which activations and their gradients are recognised."""

from __future__ import annotations

import functools

import torch
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusepass._torch import outside_tracing
from fusepass.epilogue.derivative import gradients
from fusepass.epilogue.expr import Expr, call, leaf, substitute
from fusepass.patterns.activations import GRADIENT_SPELLINGS, SPELLINGS, Spelling
from fusepass.patterns.pointwise import read_step
from fusepass.patterns.polynomial import GRAD, Atoms, Polynomial, X, close, ratio

_X, _GRAD = leaf("x"), leaf("grad")


class Templates:
    def __init__(self) -> None:
        self.atoms = Atoms()
        self._values: list[tuple[str, Polynomial]] = []
        self._gradients: list[tuple[str, Polynomial]] = []
        for name, spellings in SPELLINGS.items():
            for value in (call(name, _X), *map(trace, spellings)) if spellings else ():
                written = GRADIENT_SPELLINGS.get(name)
                gradient = trace(written, (_X, _GRAD)) if written else gradients([(value, _GRAD)], [_X])[0]
                assert gradient is not None
                self._values.append((name, self._learn(value)))
                self._gradients.append((name, self._learn(gradient)))

    def _learn(self, expr: Expr) -> Polynomial:
        form = self.atoms.normal_form(expr, {_X: X, _GRAD: GRAD}, learn=True)
        assert form is not None
        return form

    def activation(self, form: Polynomial) -> str | None:
        return next((name for name, value in self._values if close(form, value)), None)

    def gradient(self, form: Polynomial) -> tuple[str, float] | None:
        """The activation whose gradient this is, up to a constant factor, and that factor."""
        factors = ((name, ratio(form, gradient)) for name, gradient in self._gradients)
        return next(((name, factor) for name, factor in factors if factor), None)


@functools.cache
def templates() -> Templates:
    return Templates()


def trace(spelling: Spelling, variables: tuple[Expr, ...] = (_X,)) -> Expr:
    """A function of tensors, in the epilogue language."""
    with outside_tracing():
        examples = [torch.zeros(2, device="cpu", dtype=torch.float32) for _ in variables]
        graph = make_fx(spelling)(*examples).graph
    *nodes, output = graph.nodes
    values = dict(zip(map(leaf, nodes), variables, strict=False))
    for node in nodes:
        if step := read_step(node):
            values[leaf(node)] = substitute(step, values)
    result: Node = output.args[0]
    return values[leaf(result)]
