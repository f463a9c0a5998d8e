"""The ops that pick one class from each row: `gather`, `take_along_dim` and `x[arange(rows), labels]`."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import CAST_OPS, arguments, describe, op_name, overload_name, shape, val
from fusepass.engine.pattern import Blocked
from fusepass.patterns.aten.softmaxes import from_end
from fusepass.patterns.aten.views import broadcast_source, same_order

# On a placeholder: that it holds 0, 1, 2 and so on.
COUNTS_UP = "fusepass_counts_up"


class Pick(NamedTuple):
    source: Node
    dim: int  # counted from the end
    labels: Node
    interior: tuple[Node, ...] = ()  # the other nodes of the spelling
    # If the op takes a label out of range, as -1 for the last class: the same op on a vector.
    on_vector: Callable[[Tensor, Tensor], Tensor] | None = None


def _gather(node: Node, source: Node, dim: int, index: Node, sparse_grad: bool = False) -> Pick:
    dim, wanted = from_end(dim, source), list(shape(source) or [1])
    wanted[dim] = 1
    if sparse_grad or list(shape(index)) != wanted:
        raise Blocked(f"{describe(node)} does not take exactly one class from each row; take one at a time")
    return Pick(source, dim, *_before_broadcast(index))


def _before_broadcast(index: Node) -> tuple[Node, tuple[Node, ...]]:
    """`Categorical` broadcasts its labels against the logits, and then takes the first column of that."""
    whole = index.all_input_nodes[0] if op_name(index) == "aten.slice" else None
    labels = whole and broadcast_source(whole)
    return (labels, (index, whole)) if whole and labels and shape(labels) == shape(index) else (index, ())


def _take_along_dim(node: Node, source: Node, index: Node, dim: int | None) -> Pick:
    if dim is None:
        raise Blocked("aten.take_along_dim flattens the logits; give it their last dimension as `dim`")
    return _gather(node, source, dim, index)._replace(on_vector=_taken)


def _taken(x: Tensor, index: Tensor) -> Tensor:
    return x.take_along_dim(index, 0)


def _index(node: Node, source: Node, indices: list[Any]) -> Pick:
    (*rows, labels), leading, sizes = indices, shape(source)[:-1], shape(node)
    if len(rows) != len(leading) or not all(each and _is_number(each) for each in indices):
        raise Blocked("aten.index picks rows or classes by their data; pick from each row's loss instead")
    chains = [_counting(each, dim, sizes) for dim, each in enumerate(rows)]
    if sizes not in (leading, (*leading, 1)) or shape(labels) != sizes or not all(chains):
        raise Blocked("aten.index is not known to take one class from each row in order; use gather")
    if val(labels).device != val(source).device:
        raise Blocked("the labels are not on the product's device; move them there")
    interior = tuple(each for chain in chains for each in chain if each.op != "placeholder")
    return Pick(source, -1, labels, interior, operator.getitem)


def _is_number(index: Node) -> bool:
    return val(index).dtype in (torch.int64, torch.int32)


def _counting(index: Node, dim: int, sizes: tuple[Any, ...]) -> list[Node]:
    """The nodes that make an index which counts up along this one of the sizes. Empty for any other index."""
    wanted = [size if at == dim else 1 for at, size in enumerate(sizes)]
    if [1] * (len(sizes) - len(shape(index))) + list(shape(index)) != wanted:
        return []
    chain = [index]
    while _is_number(node := chain[-1]):
        if COUNTS_UP in node.meta or (op_name(node) == "aten.arange" and _starts_at_zero(node)):
            return chain
        is_copy = op_name(node) in (*CAST_OPS, "aten.slice") and shape(node) == shape(node.all_input_nodes[0])
        if not (is_copy or same_order(node)):
            break
        chain.append(node.all_input_nodes[0])
    return []


def _starts_at_zero(arange: Node) -> bool:
    """And takes steps of one."""
    args, overload = arguments(arange), overload_name(arange).rpartition(".")[2]
    return overload == "default" or (args[0] == 0 and (overload == "start" or args[2] == 1))


PICKS: dict[str, Callable[..., Pick]] = {
    "aten.gather.default": _gather,
    "aten.take_along_dim.default": _take_along_dim,
    "aten.index.Tensor": _index,
}
