"""Nodes that pass a matrix on unchanged."""

import operator
from typing import Any, NamedTuple

from torch.fx import Node

from fusepass.engine.effects import is_idle_dropout, is_private_write
from fusepass.engine.nodes import (
    arguments,
    is_dense,
    op_name,
    overload_name,
    shape,
    val,
    without_leading_ones,
)
from fusepass.engine.search import reached

MOST_VIEWS = 32

_RESHAPES = {
    f"aten.{name}"
    for name in (
        *("view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten"),
        *("squeeze", "unsqueeze", "alias", "clone", "contiguous"),
    )
}
_EXPANDS = {"aten.expand", "aten.expand_as"}
_DROPOUTS = {"aten.dropout", "aten.dropout_"}
_MAY_KEEP_ORDER = _RESHAPES | _EXPANDS | _DROPOUTS | {"aten.permute", "aten.to", "aten.type_as"}
_REORDERS = {"aten.t", "aten.transpose", "aten.permute", "aten.numpy_T", "aten.mT", "aten.detach"}
_PARTS = {"aten.slice", "aten.select", "aten.split", "aten.split_with_sizes", "aten.chunk", "aten.unbind"}


class ChannelsLast(NamedTuple):
    """Stands for a tensor that broadcasts against images, seen with the channels as its last dimension."""

    node: Node

    @property
    def meta(self) -> dict[str, Any]:
        x = val(self.node)
        return {"val": x[(None,) * (4 - x.dim())].permute(0, 2, 3, 1)}


def same_order(node: Node) -> Node | None:
    """The input whose elements this node holds in the same order, whatever its shape."""
    source = node.args[0] if op_name(node) in _MAY_KEEP_ORDER and node.args else None
    if not isinstance(source, Node):
        return None
    if not is_dense(source) or not is_dense(node) or not _keeps_order(node, source):
        return None
    return source if (val(source).dtype, val(source).device) == (val(node).dtype, val(node).device) else None


def views_before(node: Node) -> list[Node]:
    """The node, and then what it is a view or a copy of."""
    return reached([node], lambda each: filter(None, [same_order(each)]), MOST_VIEWS)


def same_rows(node: Node) -> Node | None:
    """The input whose rows this node holds in the same order, with only the leading dimensions regrouped."""
    source = same_order(node)
    return source if source and shape(node) and shape(source)[-1:] == shape(node)[-1:] != (0,) else None


def _keeps_order(node: Node, source: Node) -> bool:
    name = op_name(node)
    if name in _EXPANDS:
        return without_leading_ones(shape(source)) == without_leading_ones(shape(node))
    if name == "aten.permute":  # einsum moves dimensions of size 1 about
        sizes = shape(source)
        moved = [dim % len(sizes) for dim in arguments(node)[1] if sizes[dim] != 1]
        return moved == sorted(moved)
    if name in _DROPOUTS:
        return is_idle_dropout(node) and (name == "aten.dropout" or is_private_write(node))
    return True


def is_view(node: Node) -> bool:
    """Whether the node only rearranges or selects its first input's elements."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    name = op_name(node)
    return (
        name in _RESHAPES or name in _EXPANDS or name in _REORDERS or name in _PARTS or bool(same_order(node))
    )


def broadcast_source(node: Node) -> Node | None:
    """If this is one of the results of `broadcast_tensors`, the tensor that it expands."""
    args: Any = node.args
    is_result = node.target is operator.getitem and op_name(args[0]) == "aten.broadcast_tensors"
    return args[0].args[0][args[1]] if is_result else None


def same_matrices(node: Node) -> tuple[Node, bool] | None:
    """The input whose matrices this node regroups or repeats, and whether it transposes them."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node) or not is_dense(source) or min(val(source).dim(), val(node).dim()) < 2:
        return None
    if op_name(node) in _RESHAPES or op_name(node) in _EXPANDS:
        same = shape(source)[-2:] == shape(node)[-2:] and val(source).dtype == val(node).dtype
        return (source, False) if same else None
    return (source, True) if _swaps_last_two(node) else None


def is_transpose(node: Node) -> bool:
    """Of a single matrix."""
    is_matrix = op_name(node) in _REORDERS and is_dense(node) and val(node).dim() == 2
    return is_matrix and (op_name(node) in ("aten.t", "aten.numpy_T") or _swaps_last_two(node))


def _swaps_last_two(node: Node) -> bool:
    rank, name = val(node).dim(), overload_name(node)
    if name == "aten.transpose.int":
        return {dim % rank for dim in arguments(node)[1:]} == {rank - 2, rank - 1}
    if name == "aten.permute.default":
        return [dim % rank for dim in arguments(node)[1]] == [*range(rank - 2), rank - 1, rank - 2]
    return name == "aten.mT.default"
