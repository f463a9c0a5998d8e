"""A packed product holds two in its 2 N columns. These are the ops that take it apart and put it together."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass.engine.nodes import arguments, is_dense, op_name, shape, val
from fusepass.engine.pattern import Emit

aten = torch.ops.aten

_SPLITS = {"aten.chunk", "aten.split", "aten.split_with_sizes", "aten.tensor_split"}


class Half(NamedTuple):
    """The first or second half of a node's columns. It stands in for a node until the rewrite makes one."""

    node: Node
    right: bool

    @property
    def meta(self) -> dict[str, Any]:
        return {"val": val(self.node).chunk(2, -1)[self.right]}


def emit_halves(node: Node, interleaved: bool, emit: Emit) -> list[Node]:
    """Views, not copies. One split has a cheaper gradient than two slices."""
    x = val(node)
    if interleaved:
        return [emit(aten.slice.Tensor, node, -1, at, x.shape[-1], 2, val=x[..., at::2]) for at in (0, 1)]
    sizes = [x.shape[-1] // 2] * 2
    vals = list(x.split_with_sizes(sizes, -1))
    split = emit(aten.split_with_sizes.default, node, sizes, -1, val=vals)
    return [emit(operator.getitem, split, index, val=each) for index, each in enumerate(vals)]


class Part(NamedTuple):
    half: int
    interleaved: bool = False  # as `x[..., 1::2]` is


def splits_in_two(node: Node) -> bool:
    if op_name(node) not in _SPLITS or not is_dense(node.args[0]):
        return False
    parts = node.meta["val"]
    whole = shape(node.all_input_nodes[0])
    return len(parts) == 2 and all(_is_half_of(whole, part) for part in parts)


def half_taken(node: Node) -> Part | None:
    """Which half of its input's columns this node is, if it is one."""
    args: Any = node.args
    if node.target is operator.getitem:
        return Part(args[1] % 2) if splits_in_two(args[0]) else None
    if op_name(node) not in ("aten.slice", "aten.narrow") or not is_dense(node):
        return None
    source, _, start, _, *step = arguments(node)
    return _part(start, (*step, 1)[0], shape(node)[-1]) if _is_half_of(shape(source), val(node)) else None


def _part(start: Any, step: Any, columns: int) -> Part | None:
    if not isinstance(start, int | None):
        return None
    parts = {(0, 1): Part(0), (columns, 1): Part(1), (-columns, 1): Part(1)}
    return (parts | {(0, 2): Part(0, True), (1, 2): Part(1, True)}).get((start or 0, step))


def is_glu(node: Node) -> bool:
    return (
        op_name(node) == "aten.glu"
        and is_dense(node)
        and _is_half_of(shape(node.all_input_nodes[0]), val(node))
    )


class Joined(NamedTuple):
    halves: list[Node]
    interleaved: bool = False
    interior: tuple[Node, ...] = ()


def joined_halves(node: Node) -> Joined | None:
    """The two tensors that this node puts together: by `cat`, or as autograd does after two slices."""
    if op_name(node) not in ("aten.cat", "aten.add") or not is_dense(node):
        return None
    if op_name(node) == "aten.cat":
        found = Joined(list(arguments(node)[0]))
    else:
        placed = {part: each for each in node.all_input_nodes if (part := half_placed(each))}
        parts = sorted(placed)
        if (
            node.kwargs
            or node.args[2:]
            or [part.half for part in parts] != [0, 1]
            or parts[0][1] != parts[1][1]
        ):
            return None
        halves: Any = [placed[part].args[1] for part in parts]
        found = Joined(halves, parts[0].interleaved, tuple(placed.values()))
    alike = all(_is_half_of(shape(node), val(x)) and val(x).dtype == val(node).dtype for x in found.halves)
    return found if len(found.halves) == 2 and alike else None


def half_placed(node: Node) -> Part | None:
    """Into which half of a tensor of zeros this node writes, if it does and one node reads the result."""
    if op_name(node) != "aten.slice_scatter" or len(node.users) != 1 or not is_dense(node):
        return None
    zeros, half, _, start, _, step = arguments(node)
    is_zeros = op_name(zeros) == "aten.full" and arguments(zeros)[1] == 0
    return _part(start, step, shape(half)[-1]) if is_zeros and _is_half_of(shape(node), val(half)) else None


def _is_half_of(whole: tuple[Any, ...], part: torch.Tensor) -> bool:
    columns = part.shape[-1] if part.dim() else 0
    return isinstance(columns, int) and columns > 0 and 2 * columns == whole[-1]
