"""Writes fused nodes out as ATen ops again."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx

from fusepass._torch import FakeTensorMode
from fusepass.engine.nodes import arguments, graph_modules, val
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
    a, b, sides, text = arguments(node)
    sources = [a, b, *sides]
    traced = _trace(parse(text), [val(each) for each in sources])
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


def _trace(epilogue: Epilogue, vals: list[torch.Tensor]) -> Graph:
    modes = {getattr(each, "fake_mode", None) for each in vals}
    # make_fx, run on real tensors, gives each value a fake mode of its own.
    mode = (modes.pop() if len(modes) == 1 else None) or FakeTensorMode()
    # In an autocast region the operands' dtypes may differ until the product runs.
    narrow = min(vals[0].dtype, vals[1].dtype, key=lambda dtype: dtype.itemsize)
    dtypes = [narrow, narrow, *(each.dtype for each in vals[2:])]
    with mode, torch.no_grad():
        examples = [
            torch.empty_strided(each.shape, each.stride(), dtype=dtype, device=each.device)
            for each, dtype in zip(vals, dtypes, strict=True)
        ]
        graph = make_fx(lambda *tensors: as_eager(epilogue, *tensors))(*examples).graph
    graph.eliminate_dead_code()
    return graph
