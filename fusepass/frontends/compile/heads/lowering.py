"""Traces a head's calls to the ATen graph that export would give for them."""

from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.fx.node import map_arg

from fusepass._compat import _dtensor
from fusepass._compat._torch import FakeTensor, enable_python_dispatcher, outside_tracing, pytree, size_key
from fusepass.engine.effects import is_movable, reads_metadata_only
from fusepass.engine.nodes import describe, op_name, shape
from fusepass.frontends.compile.heads.calls import Head, LeftWhole, computes_in_one_dtype, is_product
from fusepass.frontends.compile.heads.indexing import counts_up, picks_by_index
from fusepass.frontends.compile.heads.nodes import is_without_grad, name, tensors, value
from fusepass.patterns.heads.losses import MOST_RANKED
from fusepass.patterns.heads.picks import COUNTS_UP
from fusepass.patterns.heads.rows import DISTINCT

_ARITHMETIC = {"mul", "truediv", "div", "add", "sub", "imul", "itruediv"}


def is_plain(head: Head) -> bool:
    """Other subclasses than DTensor, and torch.func's wrappers, are unwrapped only later."""
    return all(map(_is_plain, pytree.tree_leaves([*map(value, (*head.inputs, *head.calls))])))


def _is_plain(x: Any) -> bool:
    if isinstance(x, torch.Tensor):
        x = _dtensor.local(x)
        return type(x) is FakeTensor and x.layout == torch.strided and not (x.is_nested or x.is_meta)
    return isinstance(x, int | float | torch.SymInt | torch.SymFloat | torch.Size)


def becomes_tensor(node: Node, head: Head) -> bool:
    """A float that may change, such as a temperature, is traced as a tensor, which an epilogue can read."""
    users = (user for user in node.users if user in head.calls)
    return isinstance(value(node), torch.SymFloat) and all(name(user) in _ARITHMETIC for user in users)


def lower(head: Head) -> Graph:
    """Its placeholders are the head's inputs, and its results the head's outputs."""

    def run(*given: Any) -> list[Any]:
        known = dict(zip(head.inputs, given, strict=True))
        for node in head.calls:
            arguments = map_arg((node.args, node.kwargs), known.__getitem__)
            if node in detaching:
                arguments = pytree.tree_map_only(torch.Tensor, _detached, arguments)
            known[node] = _call(node, *arguments)
        return [known[node] for node in head.outputs]

    detaching = set(filter(is_without_grad, head.calls))
    detaching = set() if len(detaching) == len(head.calls) else detaching
    if len(products := list(filter(is_product, head.calls))) > 1:  # this tells the patterns which one trains
        detaching.update(node for node in products if not value(node).requires_grad)
    for node in head.calls:
        _add_guards(node, head)
    with (
        outside_tracing(),
        _dtensor.local(value(head.calls[0])).fake_mode,
        torch.no_grad(),
        enable_python_dispatcher(),
    ):
        try:
            graph = make_fx(run, pre_dispatch=True)(*(_example(node, head) for node in head.inputs)).graph
        except (RuntimeError, IndexError, ValueError) as error:  # what PyTorch raises for unfit tensors
            first_line = str(error).partition("\n")[0]
            raise LeftWhole(
                f"the calls up to the loss cannot be traced by themselves: {first_line}"
            ) from None
    for placeholder, node in zip(graph.find_nodes(op="placeholder"), head.inputs, strict=True):
        marks = {DISTINCT: DISTINCT in node.meta, COUNTS_UP: counts_up(node)}
        placeholder.meta |= {mark: True for mark, holds in marks.items() if holds}
    _size_from_inputs(graph)
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.op == "get_attr":
            raise LeftWhole("the head makes a tensor from Python numbers; make that before the product")
        if node.op == "call_function" and not (is_movable(node) or reads_metadata_only(node)):
            raise LeftWhole(
                f"{describe(node)} is random or has a side effect; apply it before the head or after its loss"
            )
    return graph


def _detached(x: torch.Tensor) -> torch.Tensor:
    return x.detach() if x.is_floating_point() else x


def _add_guards(node: Node, head: Head) -> None:
    """For what a pattern has to know of dynamic sizes, such as that an index has a row for each row."""
    if name(node) == "gather" and len(arguments := tensors(node)) == 2:
        for size, own in zip(*(x.shape[:-1] for x in arguments), strict=False):
            guard_or_false(size == own)
    if name(node) in ("argmax", "max"):
        for product in filter(is_product, head.calls):
            guard_or_false(value(product).shape[-1] <= MOST_RANKED)
    if picks_by_index(node):
        for size, own in zip(tensors(node)[0].shape[:-1], value(node).shape, strict=False):
            guard_or_false(size == own)


def _example(node: Node, head: Head) -> Any:
    """A new tensor, because a call that writes to it must not change what Dynamo knows."""
    x = value(node)
    if becomes_tensor(node, head):
        return torch.empty((), dtype=torch.float32, device=value(head.calls[0]).device)
    if isinstance(x, torch.Tensor):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    return x


def _call(node: Node, args: Any, kwargs: Any) -> Any:
    """Runs with autocast off. The dtype that Dynamo saw tells which casts autocast would have made."""

    def call(args: Any, kwargs: Any) -> Any:
        if isinstance(node.target, str):
            return getattr(args[0], node.target)(*args[1:], **kwargs)
        return node.target(*args, **kwargs)

    def cast(x: torch.Tensor) -> torch.Tensor:
        return x.to(seen.dtype) if x.is_floating_point() and x.dtype != seen.dtype else x

    seen = value(node)
    if picks_by_index(node):  # tracing would hide a range's numbers in a constant
        index = (torch.arange(x.start, x.stop, x.step) if isinstance(x, range) else x for x in args[1])
        args = args[0], tuple(index)
    if not isinstance(seen, torch.Tensor):
        return call(args, kwargs)
    if not computes_in_one_dtype(node) and (result := call(args, kwargs)).dtype == seen.dtype:
        return result
    return call(*pytree.tree_map_only(torch.Tensor, cast, (args, kwargs)))


def _size_from_inputs(graph: Graph) -> None:
    """Labels are often viewed with the logits' sizes, which must not make them wait for the logits."""
    given = [node for node in graph.find_nodes(op="placeholder") if torch.is_tensor(node.meta.get("val"))]
    dims = {size: (node, dim) for node in given for dim, size in enumerate(shape(node))}
    for node in graph.nodes:
        if op_name(node) == "aten.sym_size":
            node.args = dims.get(size_key(node.meta["val"]), node.args)
