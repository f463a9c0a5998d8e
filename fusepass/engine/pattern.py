"""What a pattern is, what it may look at, and what it answers. A pattern never edits the graph."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from torch.fx import Graph, Node

from fusepass.engine.effects import is_barrier, is_movable, reads_metadata_only
from fusepass.engine.search import SEARCH_LIMIT, users_up_to
from fusepass.runtime.dispatch.decisions import Decision

T = TypeVar("T")

FROM_THE_PRODUCT = "is itself computed from the product, as in a norm, so the result has to be written anyway"


class Emit(Protocol):
    def __call__(self, target: Callable[..., Any], *args: Any, val: Any, kwargs: Any = None) -> Node:
        """Adds a node with this `meta["val"]` to the graph."""


@dataclass(frozen=True)
class Match:
    label: str
    nodes: Collection[Node]  # all that the replacement computes; those left without users are erased
    costly: Collection[Node]  # those of them that must be left without users
    inputs: Sequence[Node]
    outputs: Sequence[Node]
    build: Callable[[Emit], Sequence[Node]]  # emits the replacement and returns one node for each output
    decide: Callable[[], Decision] = Decision  # whether it pays on its device, which may be timed for that
    why_not_more: str | None = None  # what the pattern had to leave out
    is_bare: bool = False  # it fuses nothing, so the report keeps the reason for that


@dataclass(frozen=True)
class Refusal:
    reason: str
    is_miss: bool = True  # False where no fusion could gain anything


class Blocked(Exception):
    """Raised inside a pattern to give up. The message is the reason that the report gives."""


class Turn(enum.IntEnum):
    """Larger fusions choose first, so a residual add between two products joins the one that fuses anyway."""

    USERS = 0
    GATED = 1
    LOSSES = 2
    SOFTMAXES = 3
    SUMS = 4
    ACTIVATIONS = 5
    ARITHMETIC = 6
    BARE_PRODUCTS = 7


Matcher = Callable[[Node, "Context"], Match | Refusal | None]


def every_node(context: Context) -> list[Node]:
    return list(context.graph.nodes)


@dataclass(frozen=True)
class Pattern:
    """One thing that fusepass can fuse. A set of patterns is any list or tuple of them."""

    name: str
    # Offered each of the roots, in graph order; answers None for those that are not its business.
    match: Matcher = field(repr=False)
    turn: Turn = field(default=Turn.USERS, repr=False, kw_only=True)
    roots: Callable[[Context], Iterable[Node]] = field(default=every_node, repr=False, kw_only=True)

    def fingerprint(self) -> str | None:
        """Changes whenever the pattern's effect could. With None, nothing compiled with it is cached."""
        # The cache key already covers fusepass's own source.
        return self.name if self.match.__module__.startswith("fusepass.") else None


class Context:
    """What patterns know about the graph that is being rewritten."""

    def __init__(self, graph: Graph, patterns: Sequence[Pattern], compiled: bool, only_faster: bool) -> None:
        self.graph, self.patterns, self.only_faster = graph, patterns, only_faster
        # In a compiler's graph, dtypes and strides are guaranteed. Elsewhere they are the example's.
        self.compiled = compiled
        self.replaced: dict[Node, Node] = {}
        self._analyses: dict[Callable[[Context], Any], Any] = {}
        # The last barrier at or before each node.
        self.barrier: dict[Node, Node | None] = {}
        last = None
        for node in graph.nodes:
            last = node if is_barrier(node) else last
            self.barrier[node] = last

    def analysis(self, analyse: Callable[[Context], T]) -> T:
        """The result of `analyse`, computed once for this graph."""
        if analyse not in self._analyses:
            self._analyses[analyse] = analyse(self)
        return self._analyses[analyse]

    def current(self, node: Node) -> Node:
        """The node that stands for this one after the rewrites so far."""
        while node in self.replaced:
            node = self.replaced[node]
        return node

    def barrier_between(self, first: Node, second: Node) -> Node | None:
        first, second = sorted((first, second))
        return None if self.barrier[first] is self.barrier[second] else self.barrier[second]

    def why_not_wait(self, node: Node, needed: Node) -> str | None:
        """Why `node`, with what follows from it, cannot be put off until `needed` has been computed."""
        if needed < node:
            return None
        waiting = users_up_to([node], needed)
        if needed in waiting:
            return FROM_THE_PRODUCT
        if len(waiting) > SEARCH_LIMIT:
            return "is computed long after the product; compute it before the product"
        if not all(is_movable(each) or reads_metadata_only(each) for each in waiting):
            return "is computed after a random or in-place op on the result; compute it before the product"
        return None
