"""Applies a rewrite to a copy of an ExportedProgram or a GraphModule."""

import copy
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from fusepass._compat._torch import with_graph
from fusepass.engine.nodes import graph_modules
from fusepass.engine.rewrite import BOUNDARY, OVERWRITTEN
from fusepass.ops.gemm import is_fused

Program = TypeVar("Program", ExportedProgram, GraphModule)
T = TypeVar("T")


def module_of(program: object) -> GraphModule:
    """The program's graph module, or an error that says what to pass."""
    if isinstance(program, ExportedProgram):
        return program.graph_module
    if isinstance(program, str | os.PathLike):
        raise TypeError("expected a program, not a path; pass torch.export.load(path)")
    if not isinstance(program, GraphModule):
        raise TypeError(
            f"expected an ExportedProgram or an ATen-level GraphModule, not a {type(program).__name__}; "
            "pass torch.export.export(model, args), or use torch.compile(model, backend='fusepass')"
        )
    if not is_aten_level(program):
        raise TypeError(
            "this GraphModule is not an ATen graph with shape metadata, as those of symbolic_trace and "
            "Dynamo are not; pass torch.export.export(module, args) or make_fx(module)(*args)"
        )
    return program


def fused_nodes(program: object) -> list[Node]:
    graphs = (each.graph for _, each in graph_modules(module_of(program)))
    return [node for graph in graphs for node in graph.nodes if is_fused(node)]


def is_aten_level(module: GraphModule) -> bool:
    """Tracers that work above ATen leave no `val` on any node."""
    calls = [node for node in module.graph.nodes if node.op.startswith("call") and node.users]
    return not calls or any("val" in node.meta for node in calls)


def rewritten(program: ExportedProgram | GraphModule, rewrite: Callable[[GraphModule], T]) -> tuple[Any, T]:
    """A rewritten copy that shares the program's weights, and what `rewrite` returned."""
    module = copy_module(module_of(program))
    if isinstance(program, GraphModule):
        return module, rewrite(module)
    signature, calls = _quiet_copy((program.graph_signature, program.module_call_graph), {})
    preserved = list(_preserved_arguments(calls))
    names = {argument.name for argument in preserved}
    for node in module.graph.nodes:
        if node.name in names:
            node.meta[BOUNDARY] = node.name
    targets = {spec.target for spec in signature.output_specs if spec.kind.name.endswith("_MUTATION")}
    for node, spec in zip(module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True):
        if (spec.target or spec.arg.name) in targets:
            node.meta[OVERWRITTEN] = True

    result = rewrite(module)

    # The signatures refer to nodes by name.
    renamed = {node.meta.pop(BOUNDARY): node.name for node in module.graph.nodes if BOUNDARY in node.meta}
    for argument in preserved:
        argument.name = renamed.get(argument.name, argument.name)
    outputs: Any = module.graph.output_node().args[0]
    for spec, output in zip(signature.output_specs, outputs, strict=True):
        if isinstance(output, Node):
            spec.arg.name = output.name
    return with_graph(program, module, signature, calls), result


def _preserved_arguments(calls: list[Any]) -> Iterator[Any]:
    for call in calls:
        if call.signature:
            yield from (each for each in (*call.signature.inputs, *call.signature.outputs) if each.name)


def copy_module(module: GraphModule) -> GraphModule:
    attributes = (value for each in module.modules() for value in vars(each).values())
    shared = itertools.chain(module.parameters(), module.buffers(), attributes)
    memo = {id(x): x for x in shared if isinstance(x, torch.Tensor | torch.ScriptObject)}
    # `meta` may hold anything, such as a whole unflattened module with its fake tensors.
    copied = _quiet_copy(module, memo | {id(value): value for value in module.meta.values()})
    copied.meta = dict(module.meta)
    for (_, old), (_, new) in zip(graph_modules(module), graph_modules(copied), strict=True):
        # Copying renames a node that shadows a builtin, such as `input`.
        for old_node, new_node in zip(old.graph.nodes, new.graph.nodes, strict=True):
            new_node.name = old_node.name
    return copied


def _quiet_copy(value: T, memo: dict[int, Any]) -> T:
    with warnings.catch_warnings():
        # PyTorch's own tree specs trip its deprecation of LeafSpec when they are copied.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        return copy.deepcopy(value, memo)
