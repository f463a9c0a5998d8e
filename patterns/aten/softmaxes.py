"""Recognises softmax and log-softmax: as one op, as compilers decompose them, and as people write them."""

import math
import operator
from typing import Any, Literal, NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.nodes import arguments, is_dense, op_name, overload_name, shape, val
from fusepass.engine.search import reached
from fusepass.epilogue.expr import call, const, leaf
from fusepass.epilogue.primitives import CASTS
from fusepass.patterns.aten.pointwise import is_widening, read_step
from fusepass.patterns.aten.views import same_order

Kind = Literal["softmax", "log_softmax", "logsumexp"]

_WHOLE: dict[str, Kind] = {
    **dict.fromkeys(("aten.softmax", "aten._softmax", "aten.special_softmax"), "softmax"),
    **dict.fromkeys(("aten.log_softmax", "aten._log_softmax", "aten.special_log_softmax"), "log_softmax"),
}
_MAXIMA = ("aten.amax", "aten.max")
_MAX_NODES = 24
_LAST_OPS = {*_WHOLE, "aten.sub", "aten.div"}


class Softmax(NamedTuple):
    kind: Kind
    source: Node
    dim: int  # counted from the end: -1 is the last
    interior: tuple[Node, ...] = ()  # the other nodes of the spelling


def read_softmax(node: Node) -> Softmax | None:
    """The softmax whose result this node is."""
    name = op_name(node)
    if name not in _LAST_OPS or not is_dense(node):
        return None
    if name in _WHOLE:
        source, dim, *_ = arguments(node)
        return Softmax(_WHOLE[name], source, from_end(dim, source)) if isinstance(dim, int) else None
    return _log_softmax(node) if name == "aten.sub" else _softmax(node)


def find_all(graph: Graph) -> dict[Node, Softmax]:
    """Every softmax and logsumexp, by its result. Each is one op, or a few steps after a maximum."""
    found: dict[Node, Softmax] = {}
    for node in graph.nodes:
        name = op_name(node)
        if name in _WHOLE or name == "aten.logsumexp":
            ends = [node, *node.users]
        else:
            ends = reached([node], lambda each: each.users, _MAX_NODES) if name in _MAXIMA else []
        found |= {end: read for end in ends if (read := read_softmax(end) or read_logsumexp(end))}
    return found


def read_logsumexp(node: Node) -> Softmax | None:
    """The op, or its decomposition: `log(sum(exp(x - m))) + m`, where m is the maximum, or 0 for infinity."""
    if overload_name(node) == "aten.logsumexp.default":
        dim = reduced_dim(node)
        return Softmax("logsumexp", node.all_input_nodes[0], dim) if dim else None
    log, added = _operands(node, "aten.add.Tensor") or (None, None)
    (total,) = _operands(log, "aten.log.default") or (None,)
    exp = _first(total) if total and overload_name(total) == "aten.sum.dim_IntList" else None
    (shifted,) = _operands(exp, "aten.exp.default") or (None,)
    x, shift = _operands(shifted, "aten.sub.Tensor") or (None, None)
    if not (log and added and total and exp and shifted and x and shift) or shape(added) != shape(log):
        return None
    finite, dim = _finite_maximum(shift), reduced_dim(total)
    if not (dim and finite and _reduces(finite[0], "aten.amax.default", x) == dim):
        return None
    is_shift = shift in (added, same_order(added)) and val(total).dtype == val(x).dtype
    return Softmax("logsumexp", x, dim, (*finite, added, shifted, exp, total, log)) if is_shift else None


def _finite_maximum(node: Node) -> tuple[Node, ...] | None:
    """The nodes of `where(abs(m) == inf, 0, m)`, m first."""
    step = read_step(node)
    if step is None or step.op != "where" or step.args[1] is not const(0) or step.args[0].op != "input":
        return None
    mask, maximum = step.args[0].value, step.args[2].value
    size = _first(mask)
    is_test = size and read_step(mask) is call("eq", leaf(size), math.inf)
    return (
        (maximum, size, mask, node)
        if size and is_test and read_step(size) is call("abs", leaf(maximum))
        else None
    )


def with_casts(node: Node, softmax: Softmax) -> tuple[Node, Softmax]:
    """Takes in the casts of a 16-bit softmax that is written out in fp32. Returns its last node too."""
    widening, last = read_step(softmax.source), next(iter(node.users), node)
    narrowing = read_step(last)
    if len(node.users) != 1 or not (widening and is_widening(softmax.source, widening)):
        return node, softmax
    source, shared = widening.args[0].value, softmax.source.users.keys() - {node, *softmax.interior}
    if shared or not (narrowing and CASTS.get(narrowing.op) == val(source).dtype):
        return node, softmax
    return last, softmax._replace(source=source, interior=(*softmax.interior, node, softmax.source))


def from_end(dim: int, node: Node) -> int:
    rank = max(len(shape(node)), 1)
    return dim % rank - rank


def reduced_dim(node: Node) -> int | None:
    """The one dimension that a reduction's arguments name, counted from the end."""
    source, dims, *_ = arguments(node)
    dims = [dims] if isinstance(dims, int) else dims or []
    return from_end(dims[0], source) if len(dims) == 1 and isinstance(dims[0], int) else None


def _log_softmax(node: Node) -> Softmax | None:
    """`x - logsumexp(x)`, or `shifted - log(sum(exp(shifted)))`."""
    left, right = _operands(node, "aten.sub.Tensor") or (None, None)
    whole = read_logsumexp(right) if right else None
    if right and whole and whole.source is left and len(shape(right)) == len(shape(left)):
        return whole._replace(kind="log_softmax", interior=(*whole.interior, right))
    (total,) = _operands(right, "aten.log.default") or (None,)
    exp = _first(total)
    found = _exponentials(exp, total)
    if found and left and right and _first(exp) is left:
        return found._replace(kind="log_softmax", interior=(*found.interior, right))
    return None


def _softmax(node: Node) -> Softmax | None:
    """`exp(shifted) / sum(exp(shifted))`."""
    operands = _operands(node, "aten.div.Tensor")
    return _exponentials(*operands) if operands else None


def _exponentials(exp: Node | None, total: Node | None) -> Softmax | None:
    """`exp(x - max(x))` and its sum. Without the maximum, eager overflows where a softmax would not."""
    dim = _reduces(total, "aten.sum.dim_IntList", exp)
    (shifted,) = _operands(exp, "aten.exp.default") or (None,)
    x, shift = _operands(shifted, "aten.sub.Tensor") or (None, None)
    if not (dim and exp and total and shifted and x and shift):
        return None
    maximum = [shift]
    while op_name(maximum[-1]) == "aten.detach" or _is_first_item(maximum[-1]):
        maximum += maximum[-1].all_input_nodes
    if dim not in (_reduces(maximum[-1], name, x) for name in ("aten.amax.default", "aten.max.dim")):
        return None
    return Softmax("softmax", x, dim, (*maximum, shifted, exp, total))


def _is_first_item(node: Node) -> bool:
    return node.target is operator.getitem and node.args[1:] == (0,)


def _first(node: Node | None) -> Node | None:
    return node.all_input_nodes[0] if node and node.all_input_nodes else None


def _operands(node: Node | None, name: str) -> tuple[Any, ...] | None:
    """The arguments of this op, if they are all nodes and no `alpha` scales one."""
    if node is None or overload_name(node) != name or node.kwargs.get("alpha", 1) != 1:
        return None
    return node.args if all(isinstance(arg, Node) for arg in node.args) else None


def _reduces(node: Node | None, name: str, source: Node | None) -> int | None:
    """The dimension along which this op reduces the source, if it keeps that dimension and the dtype."""
    if node is None or overload_name(node) != name or node.args[0] is not source:
        return None
    _, _, keeps, *dtype = arguments(node)
    return reduced_dim(node) if keeps and not any(dtype) else None
