"""Indexing of the logits in Dynamo's graph: slices, masks, and `logits[arange(rows), labels]`."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._compat._torch import FakeTensor, is_alias_of, size_key, was_written
from fusepass.engine.rewrite import origin
from fusepass.frontends.compile.heads.nodes import name, value
from fusepass.patterns.heads.rows import DISTINCT


def may_slice_classes(node: Node) -> bool:
    """Such as `logits[:, :-1, :vocabulary]`."""
    index = node.args[1] if node.target is operator.getitem else None
    is_slice = name(node) == "narrow" or (isinstance(index, tuple) and isinstance((None, *index)[-1], slice))
    return is_slice and torch.is_tensor(value(node)) and value(node).is_floating_point()


def picks_by_index(node: Node) -> bool:
    """Whether it indexes each dimension with numbers."""
    index = node.args[1] if node.target is operator.getitem else None
    if not isinstance(index, tuple) or not isinstance(index[-1] if index else None, Node):
        return False
    return all(isinstance(each, range) or (isinstance(each, Node) and _is_integer(each)) for each in index)


def counts_up(node: Node) -> bool:
    """Whether it is a `torch.arange` from 0, in any shape and on any device."""
    while _is_integer(node) and value(node).is_contiguous() and not was_written(value(node)):
        if name(node) == "arange":
            is_plain = len(node.args) > 0 and {"end", "step"}.isdisjoint(node.kwargs)
            return is_plain and node.args[:-1] in ((), (0,))
        source = value(node.all_input_nodes[0]) if node.all_input_nodes else None
        if not torch.is_tensor(source) or size_key(source.numel()) != size_key(value(node).numel()):
            break
        if name(node) != "to" and not is_alias_of(source, value(node)):
            break
        node = node.all_input_nodes[0]
    return False


def _is_integer(node: Node) -> bool:
    return type(value(node)) is FakeTensor and value(node).dtype in (torch.int64, torch.int32)


def picks_rows(node: Node) -> bool:
    if node.target is not operator.getitem or not all(isinstance(arg, Node) for arg in node.args):
        return False
    x, mask = map(value, node.args)  # type: ignore[arg-type]
    return (
        type(x) is type(mask) is FakeTensor
        and mask.dtype == torch.bool
        and 0 < mask.dim() < x.dim()
        and mask.device == x.device
    )


def pick_by_numbers(node: Node) -> None:
    """Rewrites `logits[mask]`. How many rows it has then comes from a call outside the head, which stays."""
    graph, (logits, mask), picked = node.graph, node.args, value(node)
    # A student and its teacher then have the very same rows.
    earlier = next((user for user in mask.users if DISTINCT in user.meta and user < node), None)  # type: ignore[union-attr]

    def add(target: Any, *args: Any, result: Any = None, **kwargs: Any) -> Node:
        new = graph.call_function(target, args, kwargs)
        with picked.fake_mode:
            new.meta = origin(node) | {
                "example_value": target(*map_arg(args, value), **kwargs) if result is None else result
            }
        return new

    with graph.inserting_before(node):
        ones = add(torch.flatten, add(torch.ones_like, mask, dtype=torch.int64))
        numbers = add(torch.ops.aten.view_as.default, add(torch.sub, add(torch.cumsum, ones, 0), 1), mask)
    readers = [user for user in node.users if (name(user), user.args[1:]) != ("sym_size", (0,))]
    with graph.inserting_before(node.next):
        rows = add(torch.flatten, logits, 0, value(mask).dim() - 1)  # type: ignore[arg-type]
        new = add(torch.index_select, rows, 0, earlier or node, result=picked)
    for reader in readers:
        reader.replace_input_with(node, new)
    node.args = numbers, mask
    node.meta |= {"example_value": value(numbers).new_empty(picked.shape[0]), DISTINCT: True}
