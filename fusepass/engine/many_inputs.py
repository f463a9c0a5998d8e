"""Keeps a node with very many inputs from making the pass quadratic.

To replace one input, FX walks all of them. So while the pass runs, such a node reads them through stand-ins.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph, Node

from fusepass.engine.nodes import op_name

_WIDE, _GROUP = 256, 64


@contextlib.contextmanager
def in_groups(graph: Graph) -> Iterator[None]:
    """Each stand-in is the same op on some of the inputs, so a pattern sees the same kind of reader."""
    groups = {node: _split(node) for node in list(filter(_is_wide, graph.nodes))}
    try:
        yield
    finally:
        for node, stand_ins in groups.items():
            _rejoin(node, stand_ins)


def _is_wide(node: Node) -> bool:
    gathers = node.op == "output" or op_name(node) in ("aten.cat", "aten.stack")
    return gathers and isinstance(listed := _listed(node), list | tuple) and len(listed) > _WIDE


def _listed(node: Node) -> Any:
    return node.args[0] if node.args else None


def _split(node: Node) -> list[Node]:
    listed, stand_ins = _listed(node), []
    with node.graph.inserting_before(node):
        for start in range(0, len(listed), _GROUP):
            args = listed[start : start + _GROUP], *node.args[1:]
            stand_ins.append(node.graph.create_node(node.op, node.target, args, node.kwargs))
            stand_ins[-1].meta = dict(node.meta)
    node.update_arg(0, type(listed)(stand_ins))
    return stand_ins


def _rejoin(node: Node, stand_ins: list[Node]) -> None:
    if stand_ins[0].users:  # else a rewrite left the node unread, and erased them all
        node.update_arg(0, type(_listed(node))(each for group in stand_ins for each in _listed(group)))
        for group in stand_ins:
            node.graph.erase_node(group)
