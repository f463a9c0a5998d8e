"""Finds the activations and activation gradients of a graph, in any spelling."""

from __future__ import annotations

import heapq
from collections import defaultdict
from typing import NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.nodes import op_name, shape, val
from fusepass.epilogue.expr import Expr, call, const, leaf
from fusepass.epilogue.primitives import ACTIVATIONS, CAST_TO
from fusepass.patterns.pointwise import constants, is_widening, nodes_read, read_step
from fusepass.patterns.polynomial import GRAD, Polynomial, X, is_one
from fusepass.patterns.templates import templates
from fusepass.patterns.views import same_rows

# The longest spelling in use, T5's GELU gradient under autocast, has about 40 nodes.
_MAX_NODES = 96


class Found(NamedTuple):
    step: Expr  # over the activation's input and, for a gradient, the incoming one
    interior: frozenset[Node] = frozenset()  # the other nodes of the spelling


class _Form(NamedTuple):
    polynomial: Polynomial
    grad: Node | None


def activation_of(step: Expr) -> str | None:
    """The activation that this step is, or is the gradient of."""
    name = step.op.removesuffix("_grad")
    return name if name in ACTIVATIONS else None


class Activations:
    def __init__(self, graph: Graph) -> None:
        self.found: dict[Node, Found] = {}  # by the last node of the spelling
        self.roots: dict[Node, list[Node]] = defaultdict(list)  # for each interior node
        self._steps = {node: step for node in graph.nodes if (step := _step_or_alias(node))}
        self._readers: dict[Node, list[Node]] = defaultdict(list)
        for node, step in self._steps.items():
            for source in nodes_read(step):
                self._readers[source].append(node)
        for node in graph.nodes:
            if node in self._steps:
                self._recognise_op(node)
            # Every smooth activation is x times a function of x.
            if len(self._readers.get(node, ())) > 1 and node not in self.roots:
                self._search_from(node)

    def _add(self, root: Node, found: Found) -> None:
        if root not in self.found:
            self.found[root] = found
            for node in found.interior:
                self.roots[node].append(root)

    def _recognise_op(self, node: Node) -> None:
        step = self._steps[node]
        if activation_of(step):
            self._add(node, Found(step))
        elif step.op == "where" and step.args[1] is const(0) and step.args[0].op == "input":
            self._recognise_relu_mask(node, step.args[0].value, step.args[2])

    def _recognise_relu_mask(self, node: Node, mask: Node, value: Expr) -> None:
        test = self._steps.get(mask)
        if test and test.op == "le" and test.args[1] is const(0):
            gate = test.args[0]
            step = call("relu", gate) if gate is value else call("relu_grad", value, gate)
            self._add(node, Found(step, frozenset([mask, *constants(mask)])))
        elif "threshold_backward" in str(node.meta.get("original_aten")) and value.op == "input":
            # The forward graph saved the mask; only the node's origin tells this from any masked_fill.
            self._add(node, Found(call("relu_grad", value, call("not", leaf(mask)))))

    def _search_from(self, x: Node) -> None:
        """Multiplies out what follows from x, node by node, until it is an activation or can be none."""
        *casts, source = self._widenings(x)
        own_cast = CAST_TO.get(val(source).dtype)
        if own_cast is None:
            return
        forms, seen = {x: _Form(X, None)}, set(self._readers[x])
        pending = sorted(seen)
        while pending and len(forms) < _MAX_NODES:
            node = heapq.heappop(pending)
            form = None if node in self.found else self._form(node, forms, own_cast)
            if form is None:
                continue
            step = self._collapse(form, source, forms)
            if step is not None:
                self._add(node, Found(step, self._interior(node, {*forms, *casts} - {source})))
                continue
            forms[node] = form
            for reader in set(self._readers.get(node, ())) - seen:
                seen.add(reader)
                heapq.heappush(pending, reader)

    def _collapse(self, form: _Form, x: Node, forms: dict[Node, _Form]) -> Expr | None:
        if form.grad is None:
            name = templates().activation(form.polynomial)
            return call(name, leaf(x)) if name else None
        found = templates().gradient(form.polynomial)
        if found is None:
            return None
        name, factor = found
        grad = leaf(form.grad)
        if not is_one(factor):
            # Autograd moves an activation's last constant factor onto the incoming gradient. Take it back.
            scaling = self._steps.get(form.grad)
            if (
                scaling
                and scaling.op == "mul"
                and scaling.args[1].op == "const"
                and is_one(scaling.args[1].value * factor)
            ):
                grad, forms[form.grad] = scaling.args[0], form
            else:
                grad = grad * factor
        return call(f"{name}_grad", grad, call(f"{name}_slope", leaf(x)))

    def _form(self, node: Node, forms: dict[Node, _Form], own_cast: str) -> _Form | None:
        step = self._steps[node]
        sources = nodes_read(step)
        # One tensor that does not follow from x may take part: the incoming gradient.
        grads = {forms[each].grad if each in forms else each for each in sources} - {None}
        if len(grads) > 1 or activation_of(step):
            return None
        variables = {leaf(each): forms[each].polynomial if each in forms else GRAD for each in sources}
        polynomial = templates().atoms.normal_form(step, variables, own_cast)
        return None if polynomial is None else _Form(polynomial, next(iter(grads), None))

    def _widenings(self, node: Node) -> list[Node]:
        """The node, then each one before it that it only widens."""
        chain = [node]
        while chain[-1] in self._steps and is_widening(chain[-1], self._steps[chain[-1]]):
            chain += nodes_read(self._steps[chain[-1]])
        return chain

    def _interior(self, root: Node, visited: set[Node]) -> frozenset[Node]:
        interior: set[Node] = set()
        stack = [root]
        while stack:
            node = stack.pop()
            found = [
                each for each in nodes_read(self._steps[node]) if each in visited and each not in interior
            ]
            interior.update(found, constants(node))
            stack += found
        return frozenset(interior)


def _step_or_alias(node: Node) -> Expr | None:
    source = same_rows(node)
    if source is not None:
        return leaf(source) if shape(source) == shape(node) else None
    return read_step(node) if op_name(node) else None
