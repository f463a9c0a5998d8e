"""A head that shares its weight with an embedding: the embedding's gradient is added into the head's.

Autograd would fill a second table with zeros, add a few rows to it, and then sum both tables.
"""

import torch
from torch.fx import Graph, Node

from fusepass.engine.nodes import arguments, is_contiguous, is_tensor, op_name, shape, val
from fusepass.engine.rewrite import erase_unused

_ADDS_UNDER_MASK = "aten._unsafe_masked_index_put_accumulate"


def add_rows_in_place(backward: Graph) -> None:
    for total in backward.find_nodes(op="call_function", target=torch.ops.aten.add.Tensor):
        if total.kwargs or len(total.all_input_nodes) != 2:
            continue
        head, rows = sorted(total.all_input_nodes, key=_adds_to_zeros)
        if _adds_to_zeros(rows) and all(_is_table(each, like=total) for each in (head, rows, total)):
            total.target, total.args = rows.target, (head, *rows.args[1:])
            erase_unused([rows])


def _adds_to_zeros(node: Node) -> bool:
    name = op_name(node)
    adds = arguments(node)[3] if name == "aten.index_put" else name == _ADDS_UNDER_MASK
    if not adds or len(node.users) > 1 or node.kwargs:
        return False
    table = node.all_input_nodes[0]
    return op_name(table) == "aten.full" and arguments(table)[1] == 0


def _is_table(node: Node, like: Node) -> bool:
    """In 16 bits, each small term would be rounded away against the head's gradient."""
    is_alike = is_tensor(node) and shape(node) == shape(like) and is_contiguous(node)
    return is_alike and val(node).dtype == torch.float32 and val(node).is_cpu
