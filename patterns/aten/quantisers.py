"""Reads how a program makes int8 of the rows of a tensor, from each row's own extremes."""

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusepass.engine.effects import is_private_write
from fusepass.engine.nodes import CAST_OPS, arguments, is_dense, op_name, overload_name, shape, val
from fusepass.engine.pattern import Context
from fusepass.engine.search import reached
from fusepass.epilogue.bind import round_to
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.expr import Expr, call, inputs_of, rebuilt
from fusepass.epilogue.int8 import ELEMENT, PROLOGUE_STEPS, ROW_MAX, ROW_MIN
from fusepass.epilogue.primitives import CAST_TO
from fusepass.patterns.aten.pointwise import constant_of, is_widening, read_step
from fusepass.patterns.aten.views import same_order, same_rows

_REACH = 48  # nodes, between the floats and their integers
_EXTREMES = {"aten.amin.default": ROW_MIN, "aten.amax.default": ROW_MAX}
_EXTREMES_WITH_PLACES = {"aten.min.dim": ROW_MIN, "aten.max.dim": ROW_MAX}
_CLAMPS = {"clamp_min": "maximum", "clamp_max": "minimum"}
_ROUND = "aten.round.default"
_OTHER_OPS = {_ROUND, *_EXTREMES, *_EXTREMES_WITH_PLACES}
_OTHER_OPS |= {"torchao.choose_qparams_affine.default", "torchao.quantize_affine.default"}


def are_quantised_alike(first: Node, second: Node, context: Context) -> bool:
    """Whether the same ops make both from the same tensors, as when each layer quantises a shared input."""
    pairs, seen = [(first, second)], set[tuple[Node, Node]]()
    while pairs and len(seen) < _REACH:
        x, y = pair = pairs.pop()
        if x is y or pair in seen:
            continue
        seen.add(pair)
        (own, own_inputs), (other, other_inputs) = _as_called(x), _as_called(y)
        if own != other or not _is_pure(x) or context.barrier_between(x, y):
            return False
        pairs += zip(own_inputs, other_inputs, strict=True)
    return not pairs


def _as_called(node: Node) -> tuple[tuple[Any, str], list[Node]]:
    """The op with all its arguments but the nodes, and those."""
    nodes: list[Node] = []
    return (node.target, repr(map_arg((node.args, node.kwargs), nodes.append))), nodes


def _is_pure(node: Node) -> bool:
    if node.target is operator.getitem or op_name(node) in CAST_OPS or overload_name(node) in _OTHER_OPS:
        return True
    return bool(same_order(node) or read_step(node) or constant_of(node)) and not is_private_write(node)


class Unreadable(Exception):
    """No prologue computes this value to the same bits."""


class Quantiser:
    """Reads nodes as the values of a prologue, in which each step is rounded as eager rounds it."""

    def __init__(self, integers: Node) -> None:
        before = reached([integers], lambda x: x.all_input_nodes if _is_pure(x) else [], _REACH)
        extreme = next(filter(None, map(_extreme, before)), None)
        if extreme is None:
            raise Unreadable
        floats = extreme[1]
        self.floats = _unchanged(floats.all_input_nodes[0] if op_name(floats) == "aten.abs" else floats)
        if val(self.floats).dtype not in FLOATS:
            raise Unreadable
        self.values = {self.floats: ELEMENT}

    def read(self, node: Node, reach: int = _REACH) -> Expr:
        """A value that reads `ELEMENT` has the rows of the floats. Any other has one number for each row."""
        if not reach or not is_dense(node) or is_private_write(node):
            raise Unreadable
        if node not in self.values:
            self.values[node] = self._read(node, reach - 1)
        return self.values[node]

    def _read(self, node: Node, reach: int) -> Expr:
        if source := same_order(node):
            value = self.read(source, reach)
            if ELEMENT not in inputs_of(value) or same_rows(node):
                return value
        elif extreme := _extreme(node):
            which, value = extreme[0], self.read(extreme[1], reach)
            if value is ELEMENT:
                return which
            if value is call("abs", ELEMENT) and which is ROW_MAX:
                return call("maximum", call("abs", ROW_MIN), call("abs", ROW_MAX))
        elif val(node).dtype == torch.int8 and op_name(node) in CAST_OPS:
            return call("to_i8", self._input(node.all_input_nodes[0], node, reach))
        elif val(node).dtype in FLOATS:
            value, dtype = self._unrounded(node, reach), val(node).dtype
            is_exact = dtype == torch.float32 or op_name(node) == "aten.abs"
            return value if is_exact else call(CAST_TO[dtype], value)
        raise Unreadable

    def _unrounded(self, node: Node, reach: int) -> Expr:
        if overload_name(node) == _ROUND or op_name(node) in CAST_OPS:
            value = self._input(node.all_input_nodes[0], node, reach)
            return call("round", value) if overload_name(node) == _ROUND else value

        def convert(step: Expr | None, may_nest: bool = True) -> Expr:
            if step and not step.args:
                return step if step.op == "const" else self._input(step.value, node, reach)
            if not (step and may_nest and _CLAMPS.get(step.op, step.op) in PROLOGUE_STEPS):
                raise Unreadable  # of two steps in one op, eager may or may not round the first
            _check_numbers(step, val(node).dtype)
            args = [convert(arg, step.op in _CLAMPS and arg.op in _CLAMPS) for arg in step.args]
            return call(_CLAMPS[step.op], *args) if step.op in _CLAMPS else rebuilt(step, args)

        return convert(read_step(node))

    def _input(self, node: Node, reader: Node, reach: int) -> Expr:
        """All that may be broadcast is a row's number along that row."""
        value = self.read(node, reach)
        is_along_row = shape(node) == (*shape(reader)[:-1], 1) and ELEMENT not in inputs_of(value)
        has_rows = any(
            ELEMENT in inputs_of(self.read(x, reach)) for x in reader.all_input_nodes if not constant_of(x)
        )
        if shape(node) != shape(reader) and not (is_along_row and has_rows):
            raise Unreadable
        if val(node).device != val(reader).device:
            raise Unreadable
        return value


def _check_numbers(step: Expr, dtype: torch.dtype) -> None:
    """PyTorch multiplies and divides by a number as it is in fp32. Other ops may round it to 16 bits."""
    numbers = step.args[: 1 if step.op in ("mul", "div") else 2 * (step.op in ("add", "sub"))]
    if dtype != torch.float32 and any(
        x.op == "const" and round_to(x.value, dtype) != x.value for x in numbers
    ):
        raise Unreadable


def _extreme(node: Node) -> tuple[Expr, Node] | None:
    """If the node is the least or the greatest of each row: which, and of what."""
    known = _EXTREMES
    if node.target is operator.getitem and node.args[1] == 0:
        node, known = node.all_input_nodes[0], _EXTREMES_WITH_PLACES
    if overload_name(node) not in known or not is_dense(node.args[0]):
        return None
    source, dims, _ = arguments(node)
    dims = list(dims) if isinstance(dims, list | tuple) else [dims]
    return (known[overload_name(node)], source) if dims in ([-1], [val(source).dim() - 1]) else None


def _unchanged(node: Node) -> Node:
    """The first tensor that holds the same rows."""
    while True:
        step = read_step(node)
        is_exact = step and is_widening(node, step) and val(node.all_input_nodes[0]).dtype in FLOATS
        if not (same_rows(node) or is_exact):
            return node
        node = node.all_input_nodes[0]
