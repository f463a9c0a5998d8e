"""Attention that is written out: a batched product, some steps, a softmax, and another product.

It is read before Inductor's own passes rearrange the softmax. Where this declines, the products are left to
the other patterns, which give their reasons.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusepass.engine.nodes import arguments, is_dense, op_name, shape, val
from fusepass.engine.pattern import Context, Emit, Match, Pattern
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.expr import ACC, Expr, call, const, inputs, leaf, side, substitute
from fusepass.epilogue.kinds import MATRIX, STORE
from fusepass.epilogue.primitives import CASTS
from fusepass.epilogue.program import MAX_SIDES, Epilogue, Output
from fusepass.epilogue.text import to_text
from fusepass.patterns.aten.pointwise import constant_of, nodes_read, read_step
from fusepass.patterns.aten.sizes import Sizes
from fusepass.patterns.aten.softmaxes import read_softmax
from fusepass.patterns.aten.views import same_order
from fusepass.patterns.attention import common
from fusepass.patterns.region.replacement import emit_elsewhere
from fusepass.runtime.attention import Call, Form

aten = torch.ops.aten

_MOST_STEPS = 24


class Scores(NamedTuple):
    product: Node
    value: Expr  # over the accumulator, and the leaves of side inputs
    nodes: list[Node]


def match_written(node: Node, context: Context) -> Match | None:
    nodes = _views_and_casts(node.all_input_nodes[0])
    guarded = _guarded(nodes[-1])
    weights = guarded[0] if guarded else nodes[-1]
    softmax = read_softmax(weights)
    if not softmax or (softmax.kind, softmax.dim) != ("softmax", -1) or val(weights).dim() not in (3, 4):
        return None
    scores = _scores(softmax.source, shape(weights), _MOST_STEPS)
    sizes = shape(arguments(node)[0])
    if not scores or shape(scores.product) != sizes or shape(weights)[-2:] != sizes[1:]:
        return None
    sides = [each for each in inputs([scores.value]) if each is not ACC]
    factors = *arguments(scores.product), arguments(node)[1]
    if len(sides) > MAX_SIDES or not all(map(_is_readable, (x.value for x in sides))):
        return None
    if len({val(each).dtype for each in factors}) > 1 or (guarded and guarded[1] is not softmax.source):
        return None
    value = substitute(scores.value, {each: side(at) for at, each in enumerate(sides)})
    text = to_text(Epilogue((MATRIX,) * len(sides), (Output(STORE, value),)))
    form = Form(text, empty_is_zero=bool(guarded), order=(0, 1, 2, 3))
    inner = [*nodes, weights, *guarded[2:], *softmax.interior, *scores.nodes]
    return _match(
        node, form, factors, [x.value for x in sides], (1, *shape(weights)[:-2])[-2:], inner, context
    )


def _match(
    node: Node,
    form: Form,
    factors: Sequence[Node],
    sides: list[Node],
    heads: Sequence[Any],
    inner: list[Node],
    context: Context,
) -> Match | None:
    """`heads` is the batch and the number of heads, which the factors have as one dimension."""
    chains = [common.earliest(x, (*heads, *shape(x)[1:])) or [x] for x in factors]
    numbers = (x for each in inner for x in each.all_input_nodes if isinstance(val(x), torch.SymInt))
    sources, passed = [chain[0] for chain in chains], [each for chain in chains for each in chain[1:]]
    sizes = Sizes([*sources, *sides], numbers)
    if not sizes.can_view(heads):
        return None
    if (keys := _untransposed(sources[1])) and val(sources[2]).dim() == 4:
        passed.append(sources[1])
        sources[1], sources[2], more = common.without_repeats(keys, sources[2])
        passed += more

    def with_heads(x: Node, emit: Emit) -> Node:
        if val(x).dim() == 4:
            return x
        example = val(x).unflatten(0, (1, *val(inner[-1]).shape[:-2])[-2:])
        return emit(
            aten.view.default, x, [sizes.emit(size, emit) for size in (*heads, *shape(x)[1:])], val=example
        )

    def call_of(emit: Emit) -> Call:
        q, k, v = (with_heads(x, emit) for x in sources)
        if not (keys and val(sources[2]).dim() == 4):
            k = emit(aten.permute.default, k, [0, 1, 3, 2], val=val(k).mT)
        return Call(form, q, k, sides, v)

    def build(emit: Emit) -> Sequence[Node]:
        output, _ = common.emit_call(call_of(emit), emit)
        matrix = [_size(output, dim, emit) for dim in (2, 3)]
        return [emit(aten.view.default, output, [-1, *matrix], val=val(output).flatten(0, 1))]

    if common.decide(call_of(emit_elsewhere), context, has_rival=False).reason:
        return None
    costly = [node, *inner]
    inputs = [*sources, *sides, *sizes.nodes_for(heads)]
    return Match("attention", [*costly, *passed], costly, inputs, [node], build)


def _size(x: Node, dim: int, emit: Emit) -> Node | int:
    size = val(x).shape[dim]
    return size if isinstance(size, int) else emit(aten.sym_size.int, x, dim, val=size)


def _untransposed(x: Node) -> Node | None:
    is_transposed = op_name(x) == "aten.permute" and list(arguments(x)[1]) == [0, 1, 3, 2]
    return x.all_input_nodes[0] if is_transposed else None


def _is_readable(node: Node) -> bool:
    return is_dense(node) and val(node).dtype in (*FLOATS, torch.bool) and val(node).is_cpu


def _views_and_casts(node: Node) -> list[Node]:
    """The node, and those before it that have the same values. Only the product's dtype may round them."""
    chain = [node]
    while source := same_order(chain[-1]) or _cast_from(chain[-1], val(node).dtype):
        chain.append(source)
    return chain


def _cast_from(node: Node, dtype: torch.dtype) -> Node | None:
    step = read_step(node)
    is_cast = step and step.op in CASTS and step.args[0].op == "input"
    return node.all_input_nodes[0] if is_cast and val(node).dtype in (dtype, torch.float32) else None


def _guarded(node: Node) -> list[Node]:
    """The softmax in `where(all(scores == -inf), 0, softmax)`, the scores, and then the test's own nodes."""
    if op_name(node) != "aten.where" or constant_of(arguments(node)[1]) is not const(0):
        return []
    test = [arguments(node)[0]]
    for name in "aten.logical_not", "aten.any", "aten.logical_not":  # as Inductor writes `all`
        if op_name(test[-1]) != name or (name == "aten.any" and test[-1].args[1:] != (-1, True)):
            return []
        test.append(test[-1].all_input_nodes[0])
    scores = next(iter(test[-1].all_input_nodes), node)
    return (
        [arguments(node)[2], scores, *test]
        if read_step(test[-1]) is call("eq", leaf(scores), -math.inf)
        else []
    )


def _scores(node: Node, sizes: Sequence[Any], budget: int) -> Scores | None:
    """Steps that read other tensors must have the softmax's shape, against which those broadcast."""
    if op_name(node) == "aten.bmm":
        return Scores(node, ACC, [node])
    if budget == 0:
        return None
    if source := same_order(node):
        found = _scores(source, sizes, budget - 1)
        return found and found._replace(nodes=[*found.nodes, node])
    if (step := read_step(node)) is None or val(node).dtype not in FLOATS:
        return None
    read = nodes_read(step)
    for source in (each for each in read if shape(each) == shape(node)):
        if (len(read) == 1 or shape(node) == tuple(sizes)) and (found := _scores(source, sizes, budget - 1)):
            return Scores(found.product, substitute(step, {leaf(source): found.value}), [*found.nodes, node])
    return None


def _roots(context: Context) -> list[Node]:
    found = context.graph.find_nodes(op="call_function", target=aten.bmm.default)
    return [node for node in found if is_dense(node) and val(node).is_cpu]


WRITTEN = Pattern("attention", match_written, roots=_roots)
