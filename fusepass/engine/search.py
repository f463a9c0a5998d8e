"""Searches through a graph."""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from torch.fx import Node

T = TypeVar("T", bound=Hashable)

# How many nodes one search may visit. With this bound the pass is linear in the size of the graph.
SEARCH_LIMIT = 256


def reached(first: Iterable[T], neighbours: Callable[[T], Iterable[T]], limit: float = math.inf) -> list[T]:
    """The nodes found by going from neighbour to neighbour, nearest first, until there are about `limit`."""
    found = list(seen := dict.fromkeys(first))
    for node in found:
        if len(found) >= limit:
            break
        for each in neighbours(node):
            if each not in seen:
                seen[each] = None
                found.append(each)
    return found


def users_up_to(nodes: Iterable[Node], last: Node) -> set[Node]:
    """What depends on the nodes, no further down the graph than `last`. Gives up past the search limit."""

    def users(node: Node) -> list[Node]:
        return [user for user in node.users if user <= last]

    return set(reached((user for node in nodes for user in users(node)), users, SEARCH_LIMIT + 1))
