"""Where values and gradients go in a head's ATen graph."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch.fx import Node

from fusepass._compat._torch import pytree
from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.nodes import op_name


def following(roots: Iterable[Node], passes: Callable[[Node], bool] | None = None) -> set[Node]:
    """With `passes`, only through the users that it accepts, and not one that only takes a shape or dtype."""

    def users(node: Node) -> Iterable[Node]:
        if passes is None:
            return node.users
        return (
            user
            for user in node.users
            if passes(user) and (user.args[0] is node or not op_name(user).endswith("_as"))
        )

    return _closure(roots, users)


def preceding(roots: Iterable[Node], among: Collection[Node]) -> set[Node]:
    return _closure(
        (each for each in roots if each in among),
        lambda node: (each for each in node.all_input_nodes if each in among),
    )


def _closure(roots: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found = set(pending := list(roots))
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found


def reads_values(node: Node) -> bool:
    """And not only its inputs' sizes and dtypes."""
    name = op_name(node)
    return not (
        reads_metadata_only(node)
        or name.startswith("aten.new_")
        or name.endswith("_like")
        or node.op == "output"
    )


def passes_gradients(node: Node) -> bool:
    values = pytree.tree_leaves(node.meta.get("val"))
    is_float = any(torch.is_tensor(x) and x.is_floating_point() for x in values)
    return is_float and reads_values(node) and op_name(node) != "aten.detach"
