"""Finds a traced function in a graph.

torch.fx's SubgraphMatcher compares node for node, so it would need one trace for each rank, dtype and operand
order. This matches twice instead: loosely, to find the inputs, then exactly, against a trace on those inputs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fusepass._compat._torch import OpOverload, size_key
from fusepass.engine.nodes import CAST_OPS, arguments, is_tensor, op_name, shape
from fusepass.engine.search import reached
from fusepass.patterns.aten.views import same_order

# From the traced function's nodes to the graph's.
Binding = dict[Node, Node]

# Looking through type_as would leave its second tensor unbound, which may be an input of the pattern.
_PLAIN_CASTS = CAST_OPS - {"aten.type_as"}
_VIEWS = {"aten.view", "aten.reshape", "aten._unsafe_view", "aten.alias"}


def bindings(traced: Graph, node: Node, *, exact: bool) -> Iterator[Binding]:
    """The ways in which `node` is the traced function's result."""
    result: Any = traced.output_node().args[0]
    return _Matcher(exact).node(result, node, {})


def between(root: Node, inputs: Sequence[Node]) -> set[Node]:
    """The nodes that compute `root` from the inputs of a match."""

    def sources(node: Node) -> list[Node]:
        return [each for each in node.all_input_nodes if each not in inputs and is_tensor_op(each)]

    return set(reached([root], sources))


def is_tensor_op(node: Node) -> bool:
    return node.op == "call_function" and not isinstance(node.meta.get("val"), int | torch.SymInt)


def is_incidental(node: Node) -> bool:
    """Ranks bring views, and 16-bit dtypes bring casts."""
    return op_name(node) in _PLAIN_CASTS or same_order(node) is not None


class _Matcher:
    def __init__(self, exact: bool) -> None:
        self._exact = exact

    def _chain(self, node: Node) -> list[Node]:
        """The node, then those before it that it merely passes on."""
        chain = [node]
        while _is_idle(chain[-1]) if self._exact else is_incidental(chain[-1]):
            chain.append(chain[-1].all_input_nodes[0])
        return chain

    def node(self, wanted: Node, found: Node, bound: Binding) -> Iterator[Binding]:
        wanted, chain = self._chain(wanted)[-1], self._chain(found)
        if wanted in bound:
            yield from [bound] if bound[wanted] in chain else []
        elif wanted.op == "placeholder":
            yield from (bound | {wanted: each} for each in reversed(chain) if is_tensor(each))
        elif _is_view(wanted) and _is_view(chain[-1]) and shape(wanted) == shape(chain[-1]):
            yield from self._values(wanted.args[:1], chain[-1].args[:1], bound | {wanted: chain[-1]})
        elif wanted.target == chain[-1].target and chain[-1].op == "call_function":
            for order in _operand_orders(chain[-1]):
                yield from self._values(_arguments(wanted), order, bound | {wanted: chain[-1]})

    def _values(self, wanted: Sequence[Any], found: Sequence[Any], bound: Binding) -> Iterator[Binding]:
        if len(wanted) != len(found):
            return
        if not wanted:
            yield bound
            return
        for more in self._value(wanted[0], found[0], bound):
            yield from self._values(wanted[1:], found[1:], more)

    def _value(self, wanted: Any, found: Any, bound: Binding) -> Iterator[Binding]:
        if _holds_tensor(wanted) != _holds_tensor(found):
            return
        if isinstance(wanted, Node) and _holds_tensor(wanted):
            yield from self.node(wanted, found, bound) if isinstance(found, Node) else ()
        elif _holds_tensor(wanted):
            yield from self._values(wanted, found, bound) if not isinstance(found, Node) else ()
        elif not self._exact or _literal(wanted) == _literal(found):
            yield bound


def _is_view(node: Node) -> bool:
    return op_name(node) in _VIEWS and same_order(node) is not None


def _is_idle(node: Node) -> bool:
    return _is_view(node) and shape(node) == shape(node.all_input_nodes[0])


def _arguments(node: Node) -> list[Any]:
    return arguments(node) if isinstance(node.target, OpOverload) else list(node.args)


def _operand_orders(node: Node) -> list[list[Any]]:
    args = _arguments(node)
    commutes = op_name(node) in ("aten.add", "aten.mul") and args[2:] in ([], [1]) and is_tensor(args[1])
    return [args, [args[1], args[0], *args[2:]]] if commutes and args[0] is not args[1] else [args]


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Node) and (
        (value.op != "call_function" and is_tensor(value)) or is_tensor_op(value)
    )


def _literal(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_literal(each) for each in value]
    return size_key(value.meta["val"]) if isinstance(value, Node) else value
