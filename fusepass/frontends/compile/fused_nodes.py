"""Edits a fused node that is already in a graph."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from fusepass.epilogue.text import to_text
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import overload_for


def rewrite(node: Node, tensors: Sequence[Node] | None = None, **changes: Any) -> None:
    """Changes the node's epilogue, and with `tensors` its side inputs."""
    call = call_of(node)
    text = to_text(dataclasses.replace(call.epilogue, **changes))
    node.target = overload_for(text)
    node.args = call._replace(sides=call.sides if tensors is None else tensors, text=text).args


def drop_output(fused: Node, position: int) -> None:
    """Nothing reads it, and the node has no result in halves."""
    outputs, vals = list(call_of(fused).epilogue.outputs), list(fused.meta["val"])
    del outputs[position], vals[position]
    rewrite(fused, outputs=tuple(outputs))
    fused.meta["val"] = tuple(vals) if len(vals) > 1 else vals[0]
    for user in list(fused.users):
        at: Any = user.args[1]
        if len(vals) > 1:
            user.update_arg(1, at - (at > position))
        else:
            user.replace_all_uses_with(fused)
            fused.graph.erase_node(user)
