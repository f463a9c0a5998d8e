"""A packed product holds two in its 2 N columns. These are the ops that take it apart and put it together."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass.engine.nodes import arguments, is_dense, op_name, shape, val
from fusepass.engine.pattern import Emit

_SPLITS = {"aten.chunk", "aten.split", "aten.split_with_sizes", "aten.tensor_split"}


class Half(NamedTuple):
    """The left or right half of a node's columns. It stands in for a node until the rewrite makes one."""

    node: Node
    right: bool

    @property
    def meta(self) -> dict[str, Any]:
        return {"val": val(self.node).chunk(2, -1)[self.right]}


def emit_halves(node: Node, emit: Emit) -> list[Node]:
    """Views, not copies. One split has a cheaper gradient than two slices."""
    sizes = [val(node).shape[-1] // 2] * 2
    vals = list(val(node).split_with_sizes(sizes, -1))
    split = emit(torch.ops.aten.split_with_sizes.default, node, sizes, -1, val=vals)
    return [emit(operator.getitem, split, index, val=each) for index, each in enumerate(vals)]


def splits_in_two(node: Node) -> bool:
    if op_name(node) not in _SPLITS or not is_dense(node.args[0]):
        return False
    parts = node.meta["val"]
    whole = shape(node.all_input_nodes[0])
    return len(parts) == 2 and all(_is_half_of(whole, part) for part in parts)


def half_taken(node: Node) -> int | None:
    """Which half of its input's columns this node is, if it is one."""
    args: Any = node.args
    if node.target is operator.getitem:
        return args[1] % 2 if splits_in_two(args[0]) else None
    if op_name(node) not in ("aten.slice", "aten.narrow") or not is_dense(node):
        return None
    source, _, start, *rest = arguments(node)
    if (
        not _is_half_of(shape(source), val(node))
        or not isinstance(start, int | None)
        or rest[1:] not in ([], [1])
    ):
        return None
    columns = shape(node)[-1]
    return {0: 0, columns: 1, -columns: 1}.get(start or 0)


def joined_halves(node: Node) -> list[Node] | None:
    """The two tensors that this node puts side by side."""
    if op_name(node) != "aten.cat" or not is_dense(node):
        return None
    parts = list(arguments(node)[0])
    alike = all(_is_half_of(shape(node), val(part)) and val(part).dtype == val(node).dtype for part in parts)
    return parts if len(parts) == 2 and alike else None


def _is_half_of(whole: tuple[Any, ...], part: torch.Tensor) -> bool:
    columns = part.shape[-1]
    return isinstance(columns, int) and columns > 0 and 2 * columns == whole[-1]
