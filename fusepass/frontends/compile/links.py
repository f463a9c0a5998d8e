"""What a forward graph saves, and the inputs of the backward graph that receive it."""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.rewrite import erase_unused
from fusepass.engine.search import reached


class Links:
    """Make it before anything is fused, because the partitioner links the two graphs only by node names."""

    def __init__(self, forward: Graph, backward: Graph, user_outputs: int) -> None:
        self._output, self._user_outputs = forward.output_node(), user_outputs
        by_name = {node.name: node for node in backward.find_nodes(op="placeholder")}
        # For each result of the forward, the input of the backward that receives it.
        self._links = [None] * user_outputs + [
            by_name.get(getattr(node, "name", "")) for node in self.results[user_outputs:]
        ]

    @property
    def results(self) -> list[Any]:
        """All of the forward's, with the saved ones last."""
        results: Any = self._output.args[0]
        return list(results)

    @property
    def returned(self) -> list[Any]:
        return self.results[: self._user_outputs]

    def pairs(self) -> list[tuple[Node, Node]]:
        """Each saved node, with its link."""
        return [(node, link) for node, link in zip(self.results, self._links, strict=True) if link]

    def saved(self, link: Node) -> Node | None:
        return self.results[self._links.index(link)] if link in self._links else None

    def swap(self, link: Node, node: Node) -> None:
        """Saves another node of the same sizes and strides for this link."""
        results = self.results
        results[self._links.index(link)] = node
        self._output.update_arg(0, tuple(results))

    def add(self, node: Node, beside: Node) -> Node:
        """Saves a node, unless it is saved already, and returns its link."""
        if link := next((link for saved, link in self.pairs() if saved is node), None):
            return link
        at, results = self._links.index(beside), self.results
        with beside.graph.inserting_before(beside):
            link = beside.graph.placeholder(node.name)
        link.target, link.meta = link.name, dict(node.meta)  # the backward may have that name already
        self._links.insert(at, link)
        self._output.update_arg(0, (*results[:at], node, *results[at:]))
        if descriptions := self._output.meta.get("desc"):
            self._output.meta["desc"] = [*descriptions[: at + 1], *descriptions[at:]]
        return link

    def drop(self, link: Node) -> None:
        """Nothing reads it any more."""
        at, results = self._links.index(link), self.results
        node = results.pop(at)
        del self._links[at]
        self._output.update_arg(0, tuple(results))
        if descriptions := self._output.meta.get("desc"):
            self._output.meta["desc"] = [*descriptions[:at], *descriptions[at + 1 :]]
        link.graph.erase_node(link)
        erase_unused([node])


def is_alias(node: Node) -> bool:
    """Whether it shares the memory of its first input."""
    if node.target is operator.getitem:
        return is_alias(node.all_input_nodes[0])
    return getattr(node.target, "is_view", False)


def aliases(node: Node) -> list[Node]:
    """The node and its views."""
    return reached([node], lambda x: (user for user in x.users if is_alias(user) and user.args[0] is x))


def is_overwritten(node: Node) -> bool:
    return any(user.target is torch.ops.aten.copy_.default and user.args[0] is node for user in node.users)


def readers(node: Node) -> set[Node]:
    """Those that read its values, directly or through views."""
    users = (user for alias in aliases(node) for user in alias.users)
    return {user for user in users if not is_alias(user) and not reads_metadata_only(user)}


def base_of(node: Node) -> Node:
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node
