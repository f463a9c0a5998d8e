"""Nodes that pass a matrix on unchanged."""

from __future__ import annotations

import operator

from torch.fx import Node

from fusepass.engine.nodes import (
    arguments,
    is_dense,
    op_name,
    overload_name,
    shape,
    val,
    without_leading_ones,
)

_RESHAPES = {
    f"aten.{name}"
    for name in (
        *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten"),
        *("squeeze", "unsqueeze", "alias", "clone", "contiguous"),
    )
}
_EXPANDS = {"aten.expand", "aten.expand_as"}
_REORDERS = {"aten.t", "aten.transpose", "aten.permute", "aten.numpy_T", "aten.mT", "aten.detach"}
_PARTS = {"aten.slice", "aten.select", "aten.split", "aten.split_with_sizes", "aten.chunk", "aten.unbind"}


def same_rows(node: Node) -> Node | None:
    """The input whose rows this node holds in the same order, with only the leading dimensions regrouped."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or not _keeps_order(node) or not is_dense(source) or not is_dense(node):
        return None
    if (val(source).dtype, val(source).device) != (val(node).dtype, val(node).device):
        return None
    before, after = shape(source), shape(node)
    if not before or not after or before[-1] != after[-1] or before[-1] == 0:
        return None
    if op_name(node) in _EXPANDS and without_leading_ones(before) != without_leading_ones(after):
        return None
    return source


def _keeps_order(node: Node) -> bool:
    name = op_name(node)
    if name == "aten.dropout":
        _, probability, training = arguments(node)
        return not training or probability == 0
    return name in _RESHAPES or name in _EXPANDS or name in ("aten.to", "aten.type_as")


def is_view(node: Node) -> bool:
    """Whether the node only rearranges or selects its first input's elements."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    name = op_name(node)
    return (
        name in _RESHAPES or name in _EXPANDS or name in _REORDERS or name in _PARTS or bool(same_rows(node))
    )


def same_matrices(node: Node) -> tuple[Node, bool] | None:
    """The input whose matrices this node regroups or repeats, and whether it transposes them."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or not is_dense(source) or min(val(source).dim(), val(node).dim()) < 2:
        return None
    if op_name(node) in _RESHAPES or op_name(node) in _EXPANDS:
        same = shape(source)[-2:] == shape(node)[-2:] and val(source).dtype == val(node).dtype
        return (source, False) if same else None
    return (source, True) if _swaps_last_two(node) else None


def _swaps_last_two(node: Node) -> bool:
    rank, name = val(node).dim(), overload_name(node)
    if name == "aten.transpose.int":
        return {dim % rank for dim in arguments(node)[1:]} == {rank - 2, rank - 1}
    if name == "aten.permute.default":
        return [dim % rank for dim in arguments(node)[1]] == [*range(rank - 2), rank - 1, rank - 2]
    return name == "aten.mT.default"
