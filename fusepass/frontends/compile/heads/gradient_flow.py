"""Where values and gradients go in a head's ATen graph."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch.fx import Node

from fusepass._compat._torch import pytree
from fusepass.engine.effects import reads_metadata_only
from fusepass.engine.nodes import op_name
from fusepass.engine.search import reached


def following(roots: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    """Through the users that pass, but not one that only takes a shape or a dtype."""

    def users(node: Node) -> Iterable[Node]:
        readers = (user for user in node.users if not op_name(user).endswith("_as") or user.args[0] is node)
        return filter(passes, readers)

    return set(reached(roots, users))


def preceding(roots: Iterable[Node], among: Collection[Node]) -> set[Node]:
    is_among = among.__contains__
    return set(reached(filter(is_among, roots), lambda node: filter(is_among, node.all_input_nodes)))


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
