"""Finds the activations and activation gradients of a graph, in any spelling."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.nodes import op_name, shape, val
from fusepass.engine.search import reached
from fusepass.epilogue.expr import Expr, call, leaf, substitute
from fusepass.epilogue.primitives import CAST_TO, CASTS, activation_of, full_name
from fusepass.patterns.activations.polynomial import GRAD, Polynomial, X, is_one
from fusepass.patterns.activations.short_forms import Found, may_be_short_form, short_form
from fusepass.patterns.activations.spellings import KINKED, Activation
from fusepass.patterns.activations.templates import templates
from fusepass.patterns.aten.pointwise import constants, is_widening, nodes_read, possible_readers, read_step
from fusepass.patterns.aten.views import same_rows

# Ample for a hand-written GELU and its gradient, with all their casts.
_MAX_NODES = 96


class _Form(NamedTuple):
    polynomial: Polynomial
    grad: Node | None


class Activations:
    def __init__(self, graph: Graph, patterns: Iterable[Activation], has_backward: bool = False) -> None:
        """A compiler's graph `has_backward`: its gradients are written out, not derived from our steps."""
        self._has_backward = has_backward
        self._templates = templates(tuple(each for each in patterns if each.formula))
        self.found: dict[Node, Found] = {}  # by the last node of the spelling
        self.roots: dict[Node, list[Node]] = defaultdict(list)  # for each interior node
        # Filled on demand, but only during this call: later the graph may have been rewritten.
        self._steps: dict[Node, Expr | None] = {}
        for node in self._candidates(graph):
            if node not in self.roots and (found := short_form(node, self._step)):
                self._add(node, found)
            if self._may_be_input(node) and node not in self.roots:
                self._search_from(node)
        self.escaping = self._find_escaping()

    def labels(self) -> list[str]:
        """One for each activation or gradient that is more than a part of another."""
        whole = (node for node in self.found if node not in self.roots or node in self.escaping)
        return [full_name(step) for node in whole if activation_of(step := self.found[node].step)]

    def _candidates(self, graph: Graph) -> Iterable[Node]:
        """The nodes at which a spelling may start, in graph order."""
        if self._templates.any_algebraic:
            return graph.nodes
        # Every spelling holds a call such as erf or a comparison, so it starts at one or leads to one.
        return sorted(reached(filter(may_be_short_form, graph.nodes), self._sources))

    def _step(self, node: Node) -> Expr | None:
        if node not in self._steps:
            self._steps[node] = _step_or_alias(node)
        return self._steps[node]

    def _sources(self, node: Node) -> list[Node]:
        step = self._step(node)
        return nodes_read(step) if step else []

    def _readers(self, node: Node) -> dict[Node, Expr]:
        """The steps that read this node."""
        steps = ((each, self._step(each)) for each in possible_readers(node))
        return {each: step for each, step in steps if step and node in nodes_read(step)}

    def _may_be_input(self, node: Node) -> bool:
        """A built-in spelling reads its input twice, or squares a ReLU. A user's may do anything."""
        readers = self._readers(node)
        if self._templates.users:
            return bool(readers)
        return len(readers) > 1 or any(step.op == "relu" for step in readers.values())

    def _find_escaping(self) -> set[Node]:
        """The interior nodes that lead to something besides their activations, such as a saved mask."""
        escaping: set[Node] = set()
        for node in sorted(self.roots, reverse=True):
            roots = self.roots[node]
            if any(user in escaping or (user not in self.roots and user not in roots) for user in node.users):
                escaping.add(node)
        return escaping

    def _add(self, root: Node, found: Found) -> None:
        if root not in self.found:
            self.found[root] = found
            for node in found.interior:
                self.roots[node].append(root)

    def _search_from(self, x: Node) -> None:
        """Multiplies out what follows from x, node by node, until it is an activation or can be none."""
        *casts, source = self._widenings(x)
        own_cast = CAST_TO.get(val(source).dtype)
        if own_cast is None:
            return
        forms, seen = {x: _Form(X, None)}, self._readers(x)
        pending = sorted(seen)
        while pending and len(forms) < _MAX_NODES:
            node = heapq.heappop(pending)
            form = None if node in self.found else self._form(seen[node], forms, own_cast)
            if form is None:
                continue
            # The search goes on past a match: SiLU is also a part of Mish's gradient.
            passes_on = seen[node].op in ("input", *CASTS) or self._scales_found(node)
            if not passes_on and (step := self._collapse(form, source)):
                interior = self._interior(node, {*forms, *casts} - {source})
                if step.op in KINKED and not self._has_backward:
                    step = call("activation", self._as_written(node, interior), *step.args, name=step.op)
                self._add(node, Found(step, interior))
            forms[node] = form
            readers = self._readers(node)
            for reader in readers.keys() - seen.keys():
                heapq.heappush(pending, reader)
            seen |= readers

    def _scales_found(self, node: Node) -> bool:
        """Whether it is a number times a gradient that others read too. Both can then share their steps."""
        first, *others = self._sources(node)
        return op_name(node) == "aten.mul" and not others and first in self.found and len(first.users) > 1

    def _collapse(self, form: _Form, x: Node) -> Expr | None:
        if form.grad is None:
            name = self._templates.activation(form.polynomial)
            return self._templates.value_step(name, leaf(x)) if name else None
        found = self._templates.gradient(form.polynomial)
        if found is None:
            return None
        name, factor = found
        grad = leaf(form.grad) if is_one(factor) else leaf(form.grad) * factor
        return self._templates.gradient_step(name, grad, leaf(x))

    def _as_written(self, root: Node, interior: frozenset[Node]) -> Expr:
        values: dict[Expr, Expr] = {}
        for node in sorted({root, *interior}):
            if step := self._step(node):
                values[leaf(node)] = substitute(step, values)
        return values[leaf(root)]

    def _form(self, step: Expr, forms: dict[Node, _Form], own_cast: str) -> _Form | None:
        sources = nodes_read(step)
        for each in sources:
            self._note_scaled_gradient(each, forms)
        # One tensor that does not follow from x may take part: the incoming gradient.
        grads = {forms[each].grad if each in forms else each for each in sources} - {None}
        if len(grads) > 1:
            return None
        variables = {leaf(each): forms[each].polynomial if each in forms else GRAD for each in sources}
        polynomial = self._templates.atoms.normal_form(step, variables, own_cast)
        return None if polynomial is None else _Form(polynomial, next(iter(grads), None))

    def _note_scaled_gradient(self, node: Node, forms: dict[Node, _Form]) -> None:
        """Autograd may multiply the incoming gradient by the activation's constants before it meets x."""
        step = self._step(node)
        if (
            node not in forms
            and step
            and step.op == "mul"
            and [arg.op for arg in step.args] == ["input", "const"]
        ):
            source, factor = (arg.value for arg in step.args)
            if source not in forms:
                forms[node] = _Form(dict.fromkeys(GRAD, factor), source)

    def _widenings(self, node: Node) -> list[Node]:
        """The node, then each one before it that it only widens."""
        chain = [node]
        while (step := self._step(chain[-1])) and is_widening(chain[-1], step):
            chain += nodes_read(step)
        return chain

    def _interior(self, root: Node, visited: set[Node]) -> frozenset[Node]:
        steps = reached([root], lambda node: filter(visited.__contains__, self._sources(node)))
        return frozenset(steps[1:]).union(*map(constants, steps))


def _step_or_alias(node: Node) -> Expr | None:
    source = same_rows(node)
    if source is not None:
        return leaf(source) if shape(source) == shape(node) else None
    return read_step(node) if op_name(node) else None
