"""What the ways to write attention share: finding its tensors, deciding, and emitting the op."""

import operator
from collections.abc import Sequence

from torch.fx import Node

from fusepass._compat._torch import size_hint
from fusepass.engine.nodes import is_dense, op_name, shape, val
from fusepass.engine.pattern import Context, Emit
from fusepass.engine.rewrite import LABEL
from fusepass.epilogue.dtypes import FLOATS
from fusepass.ops.attention import BACKWARD, FORWARD
from fusepass.patterns.aten.views import same_order
from fusepass.runtime.attention import Call
from fusepass.runtime.dispatch import attention
from fusepass.runtime.dispatch.decisions import Decision
from fusepass.runtime.problem import Layout


def earliest(node: Node, sizes: Sequence[object]) -> list[Node]:
    """The views and copies that lead to the node, from the first tensor of this shape, if there is one."""
    chain = [node]
    while source := same_order(chain[0]):
        chain.insert(0, source)
    return next((chain[at:] for at, each in enumerate(chain) if shape(each) == tuple(sizes)), [])


def without_repeats(k: Node, v: Node) -> tuple[Node, Node, list[Node]]:
    """Keys and values from before their heads were repeated for a group, and the nodes that did that."""
    keys, values = _repeating(k), _repeating(v)
    if keys and values and shape(keys[0])[1] == shape(values[0])[1]:
        return keys[0], values[0], keys[1:] + values[1:]
    return k, v, []


def _repeating(x: Node) -> list[Node]:
    chain, (batch, _, *matrix) = [x], shape(x)
    while source := same_order(chain[0]):
        chain.insert(0, source)
    if op_name(chain[0]) != "aten.expand" or len(shape(chain[0])) != 5:
        return []
    heads, source = shape(chain[0])[1], chain[0].all_input_nodes[0]
    if (
        shape(source) != (batch, heads, 1, *matrix)
        or shape(chain[0])[3:] != tuple(matrix)
        or shape(chain[0])[0] != batch
    ):
        return []
    before = earliest(source, (batch, heads, *matrix))
    return before and before + chain


def decide(call: Call, context: Context, has_rival: bool) -> Decision:
    """For nodes, or for what has their `meta`."""
    if not all(map(is_dense, call.tensors)) or val(call.q).dtype not in FLOATS:
        return Decision("fused attention takes plain dense tensors of float16, bfloat16 or float32")
    layouts = call.map(lambda node: Layout.of(val(node)))
    if any(size_hint(size) in (None, 0) for x in layouts.tensors for size in x.shape):
        return Decision("it is empty, or its size depends on data")
    return attention.decide(layouts, bool(call.saved), has_rival and context.only_faster)


def label_of(call: Call) -> str:
    return "attention" + "+dropout" * bool(call.form.dropout) + "_grad" * bool(call.saved)


def emit_call(call: Call, emit: Emit) -> list[Node]:
    """Returns a node for each result."""
    examples = call.map(val)
    with examples.q.fake_mode:
        vals = tuple(each.empty(examples.q.device) for each in examples.results())
    args = str(call.form), call.q, call.k, list(call.sides), call.v, call.seed
    node = emit(BACKWARD, *args, list(call.saved), val=vals) if call.saved else emit(FORWARD, *args, val=vals)
    node.meta[LABEL] = label_of(call)
    return [emit(operator.getitem, node, at, val=each) for at, each in enumerate(vals)]
