"""Writes fused nodes out as ATen ops again."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fusepass.engine.nodes import arguments, graph_modules, val
from fusepass.engine.retrace import trace_on
from fusepass.engine.rewrite import erase_unused, origin, replace
from fusepass.epilogue.eager import as_eager
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.text import parse
from fusepass.ops.gemm import is_fused


def unfuse_module(module: GraphModule) -> None:
    for _, each in graph_modules(module):
        for node in [node for node in each.graph.nodes if is_fused(node)]:
            _unfuse(node)
        each.recompile()


def _unfuse(node: Node) -> None:
    *operands, sides, text = arguments(node)
    sources = [*operands, *sides]
    traced = _trace(parse(text), [val(each) for each in operands], [val(each) for each in sides])
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        results: Any = node.graph.graph_copy(traced, copies)
    for new in set(copies.values()) - set(sources):
        new.meta = origin(node) | {"val": new.meta["val"]}
    readers: dict[Node, Any] = {node: 0} if len(results) == 1 else {user: user.args[1] for user in node.users}
    for old, index in readers.items():
        results[index].meta["val"] = val(old)
        replace(old, results[index])
    erase_unused([*results, *readers])


def _trace(epilogue: Epilogue, operands: list[torch.Tensor], sides: list[torch.Tensor]) -> Graph:
    # In an autocast region the operands' dtypes may differ until the product runs.
    narrow = min((each.dtype for each in operands), key=lambda dtype: dtype.itemsize)
    vals = [*(each.to(narrow) for each in operands), *sides]
    return trace_on(lambda *tensors: as_eager(epilogue, *tensors), vals)
