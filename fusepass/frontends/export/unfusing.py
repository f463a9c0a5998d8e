"""Writes fused nodes out as ATen ops again."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from fusepass.engine.nodes import arguments, describe, is_tensor, val
from fusepass.engine.retrace import trace_on
from fusepass.engine.rewrite import erase_unused, origin, replace
from fusepass.epilogue.eager import as_eager
from fusepass.epilogue.kinds import LEFT
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused
from fusepass.ops.loss.forward_gradients import WITH_GRADS, with_grads_in_aten
from fusepass.ops.loss.repeated_product import BACKWARD, backward_in_aten
from fusepass.ops.snapshots import SNAPSHOT

_GRADIENTS_IN_ATEN: dict[Any, Any] = {BACKWARD: backward_in_aten, WITH_GRADS: with_grads_in_aten}


def unfuse_module(module: GraphModule) -> None:
    _unfuse_all(module, {})


def _unfuse_all(module: GraphModule, autocast: Mapping[str, torch.dtype | None]) -> None:
    """`autocast` has, for each type of device, the dtype of the autocast region that the module lies in."""
    for node in list(module.graph.nodes):
        if is_fused(node):
            _unfuse(node, autocast)
        elif node.target in _GRADIENTS_IN_ATEN:
            _unfuse_gradients(node)
        elif node.target is SNAPSHOT:
            node.target = torch.ops.aten.clone.default
    module.recompile()
    named = {node.target: node for node in module.graph.find_nodes(op="get_attr")}
    for path, inner in _subgraphs(module):
        _unfuse_all(inner, {**autocast, **(_region(named[path]) if path in named else {})})


def _subgraphs(module: torch.nn.Module) -> Iterator[tuple[str, GraphModule]]:
    for name, child in module.named_children():
        yield from [(name, child)] if isinstance(child, GraphModule) else _subgraphs(child)


def _region(subgraph: Node) -> dict[str, torch.dtype | None]:
    regions: list[Any] = [user.args for user in subgraph.users if describe(user) == "wrap_with_autocast"]
    return {
        device: (dtype or torch.get_autocast_dtype(device)) if enabled else None
        for device, dtype, enabled, *_ in regions
    }


def _unfuse(node: Node, autocast: Mapping[str, torch.dtype | None]) -> None:
    call = call_of(node)
    epilogue, vals = call.epilogue, [val(each) for each in call.tensors]
    region = autocast.get(vals[0].device.type) if epilogue.autocast else None
    first = len(call.operands)
    # In an autocast region the operands of a product get their dtype only when it runs.
    for operands in slice(first), *(slice(first + at, first + at + 2) for at in epilogue.sides_of(LEFT)):
        floats = [each.dtype for each in vals[operands] if each.is_floating_point()]
        narrow = min(floats, key=lambda dtype: dtype.itemsize, default=None)
        dtype = narrow if epilogue.has_ends else region or narrow
        vals[operands] = [each.to(dtype) if each.is_floating_point() else each for each in vals[operands]]
    traced = trace_on(lambda *tensors: as_eager(epilogue, *tensors), vals)
    for alias in traced.find_nodes(op="call_function", target=torch.ops.aten.alias.default):
        alias.target = torch.ops.aten.detach.default  # which is what the tracer saw
    _allow_any_strides(traced)
    _inline(node, traced, list(call.tensors))


def _allow_any_strides(traced: Graph) -> None:
    """The tracer wrote `view` for the example's strides, and a later input may have others."""
    for source in traced.find_nodes(op="placeholder"):
        for user in source.users:
            if user.target is torch.ops.aten.view.default:
                user.target = torch.ops.aten.reshape.default


def _unfuse_gradients(node: Node) -> None:
    sources = node.all_input_nodes

    def run(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args: Any = map_arg(arguments(node), dict(zip(sources, tensors, strict=True)).__getitem__)
        return _GRADIENTS_IN_ATEN[node.target](*args)

    _inline(node, trace_on(run, [val(each) for each in sources]), sources)


def _inline(node: Node, traced: Graph, sources: list[Node]) -> None:
    copies = dict(zip(traced.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        results: Any = node.graph.graph_copy(traced, copies)
    for new in set(copies.values()) - set(sources):
        new.meta = origin(node) | {"val": new.meta.get("val")}  # an assertion has none
    readers: dict[Node, Any] = {node: 0} if is_tensor(node) else {user: user.args[1] for user in node.users}
    for old, index in readers.items():
        results[index].meta["val"] = val(old)
        replace(old, results[index])
    erase_unused([*results, *readers])
