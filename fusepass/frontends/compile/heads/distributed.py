"""Heads whose logits are a DTensor, as under `loss_parallel`.

The fused op takes the DTensors as they are. The small ops around it run on whole plain tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass._compat import _dtensor
from fusepass._compat._torch import pytree
from fusepass.engine.nodes import op_name
from fusepass.frontends.compile.heads.calls import Head, LeftWhole
from fusepass.frontends.compile.heads.gradient_flow import reads_values
from fusepass.frontends.compile.heads.nodes import value
from fusepass.ops.gemm import is_fused

Add = Callable[
    [Any, Any, Any, Node], Node
]  # takes a target, its arguments, and the traced node that it is for


def is_distributed(head: Head) -> bool:
    return _dtensor.is_among(pytree.tree_leaves([*map(value, head.inputs)]))


def check_results(head: Head) -> None:
    for x in pytree.tree_leaves([*map(value, head.outputs)]):
        if not (_dtensor.is_among([x]) and all(each.is_replicate() for each in x.placements)):
            raise LeftWhole(
                "the head has a sharded result, such as its logits, and a fused head on DTensors gives "
                "only replicated ones; compile a step that returns only its loss"
            )


class OnDTensors:
    """Adds the calls for a traced head to Dynamo's graph."""

    def __init__(self, add: Add, inputs: list[Node]) -> None:
        self._add, self._sharded = add, [node for node in inputs if _dtensor.is_among([value(node)])]
        self._gathered: set[Node] = set()  # the fused ops, whose results are gathered as they are taken

    def add(self, target: Any, args: Any, kwargs: Any, traced: Node) -> Node:
        if is_fused(traced):
            node = self._add(target, map_arg(args, lambda x: self.whole(x, traced)), kwargs, traced)
            self._gathered.add(node)
            return node
        if args[:1] and isinstance(args[0], Node) and args[0] in self._gathered:
            return self._add(_plain, (self._add(target, args, kwargs, traced),), {}, traced)
        if op_name(traced) in ("aten.permute", "aten.to", "aten.detach") and args[0] in self._sharded:
            self._sharded.append(self._add(target, args, kwargs, traced))
            return self._sharded[-1]
        convert = _plain if reads_values(traced) else _stand_in
        args, kwargs = map_arg(
            (args, kwargs), lambda x: self._add(convert, (x,), {}, traced) if x in self._sharded else x
        )
        return self._add(target, args, kwargs, traced)

    def whole(self, node: Node, traced: Node) -> Node:
        """As a DTensor."""
        return node if node in self._sharded else self._add(_replicated, (node, self._sharded[0]), {}, traced)


def _plain(x: Any) -> torch.Tensor:
    return x.full_tensor()


def _stand_in(x: Any) -> torch.Tensor:
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape)


def _replicated(x: torch.Tensor, like: Any) -> torch.Tensor:
    return type(like).from_local(x, like.device_mesh)
