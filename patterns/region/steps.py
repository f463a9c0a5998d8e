"""The graph as regions see it: each recognised activation is one step, however many nodes spell it."""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch.fx import Node

from fusepass.engine.nodes import CAST_OPS, is_contiguous, is_dense, op_name
from fusepass.engine.pattern import Context
from fusepass.engine.search import SEARCH_LIMIT, reached
from fusepass.epilogue.expr import Expr, inputs, leaf, substitute
from fusepass.epilogue.primitives import activation_of, is_gradient
from fusepass.epilogue.text import promotable
from fusepass.patterns.activations.recognise import Activations
from fusepass.patterns.activations.spellings import Activation
from fusepass.patterns.aten.pointwise import constants, nodes_read, read_step
from fusepass.patterns.aten.product_forms import gives_gradients
from fusepass.patterns.aten.products import is_product
from fusepass.patterns.aten.views import is_view

_GLU = torch.ops.aten.glu.default
_FP32_UNDER_AUTOCAST = {
    f"aten.{name}"
    for name in ("exp", "expm1", "log", "log1p", "pow", "square", "reciprocal", "rsqrt", "softplus")
}


@dataclass(frozen=True)
class RegionStep:
    expr: Expr
    absorbed: frozenset[Node]  # the other nodes whose work it does
    activation: str | None = None

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return [*nodes_read(self.expr), *self.absorbed]


class Steps:
    def __init__(self, context: Context) -> None:
        self._context = context
        activations = [pattern for pattern in context.patterns if isinstance(pattern, Activation)]
        self.enabled = frozenset(pattern.name for pattern in activations)
        self._cache: dict[Node, RegionStep | None] = {}
        self._activations = Activations(context.graph, activations, has_backward=context.compiled)

    def step(self, node: Node) -> RegionStep | None:
        step = self._cache.get(node)
        if node not in self._cache or (step and not self._context.replaced.keys().isdisjoint(step.nodes)):
            step = self._cache[node] = self._read(node)
        return step

    @functools.cached_property
    def before_activations(self) -> set[Node]:
        """The nodes that lead to an activation with no product between. Other products need no search."""
        found = [*self._activations.found, *self._context.graph.find_nodes(op="call_function", target=_GLU)]
        return set(reached(found, lambda node: () if is_product(node) else node.all_input_nodes))

    def is_activation(self, node: Node) -> bool:
        """Whether the node's step is an activation or its gradient. Most are ruled out without reading it."""
        step = self.step(node) if node in self._activations.found else None
        return bool(step and step.activation)

    def _read(self, node: Node) -> RegionStep | None:
        found = self._activations.found.get(node)
        # If a part of the spelling has been fused away, its input may be gone too.
        if found is None or any(each in self._context.replaced for each in found.interior):
            expr = read_step(node)
            return (
                None if expr is None else RegionStep(self._marked(expr, [node]), frozenset(constants(node)))
            )
        # Activations are found once, before any rewrite. Their inputs may have been replaced since.
        current = {each: leaf(self._context.current(each.value)) for each in inputs([found.step])}
        absorbed = found.interior.union(constants(node))
        expr = self._marked(substitute(found.step, current), [node, *found.interior])
        return RegionStep(expr, absorbed, activation_of(found.step))

    def _marked(self, expr: Expr, nodes: list[Node]) -> Expr:
        """An exported program may yet be called under autocast. Casts among the nodes fix their dtype."""
        names = set(map(op_name, nodes))
        is_settled = self._context.compiled or is_gradient(expr) or names & CAST_OPS
        return promotable(expr) if names & _FP32_UNDER_AUTOCAST and not is_settled else expr

    def readers(self, node: Node) -> list[Node]:
        """The node's users, with each one inside an activation standing for the whole."""
        roots, escaping = self._activations.roots, self._activations.escaping
        if roots.keys().isdisjoint(node.users):
            return list(node.users)
        # A root that has no users was erased by an earlier rewrite.
        wholes = [root for user in node.users for root in roots.get(user, ()) if root.users]
        return [
            each for each in dict.fromkeys([*node.users, *wholes]) if each not in roots or each in escaping
        ]


def steps_of(context: Context) -> Steps:
    return Steps(context)


def reaches_memory(node: Node) -> bool:
    """Whether this value is written out whatever a compiler does: no pointwise kernel can absorb it."""
    stack = list(itertools.islice(node.users, SEARCH_LIMIT))
    for _ in range(SEARCH_LIMIT):
        if not stack:
            break
        user = stack.pop()
        name = op_name(user)
        multiplies = is_product(user) or gives_gradients(user) or "attention" in name
        if user.op == "output" or multiplies or name.startswith("fusepass."):
            return True
        if is_view(user) and not _copies(user):
            stack += itertools.islice(user.users, SEARCH_LIMIT)
    return False


def _copies(view: Node) -> bool:
    """A copy into another layout is a pointwise kernel, which takes the steps before it for nothing."""
    names = ("aten.clone", "aten.contiguous", "aten.reshape", "aten.flatten")
    return op_name(view) in names and is_dense(view) and not is_contiguous(view.all_input_nodes[0])
