"""Rewrites `logits[mask]` as picking rows by their numbers.

The number of those rows depends on data. That size then comes from a call outside the head, which stays.
"""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._compat._torch import FakeTensor
from fusepass.engine.rewrite import origin
from fusepass.frontends.compile.heads.nodes import name, value
from fusepass.patterns.heads.rows import DISTINCT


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
