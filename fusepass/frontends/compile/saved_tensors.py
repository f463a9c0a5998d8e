"""Changes what a fused forward graph saves for its fused backward, once the partitioner has made its choice.

Each change swaps a tensor for one of the same size or drops it, so checkpointing and memory budgets hold.
"""

import operator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.nodes import is_tensor
from fusepass.epilogue.derivative import is_steep
from fusepass.epilogue.expr import ACC, Expr, call, const, inputs, side, substitute
from fusepass.epilogue.kinds import LEFT, MATRIX, STORE
from fusepass.epilogue.primitives import CAST_TO, is_slope
from fusepass.epilogue.program import Epilogue, Output
from fusepass.frontends.compile.fused_nodes import drop_output, rewrite
from fusepass.frontends.compile.links import Links, base_of
from fusepass.ops.calls import call_of
from fusepass.ops.gemm import is_fused
from fusepass.patterns.aten.views import same_rows


class _Written(NamedTuple):
    """One output of a fused node."""

    node: Node
    position: int

    @property
    def value(self) -> Expr:
        return _epilogue(self.node).values[self.position]


def trim_saved_tensors(backward: Graph, links: Links) -> None:
    """For graphs that have been fused."""
    for reader in [node for node in backward.nodes if is_fused(node)]:
        for index, node in enumerate(call_of(reader).sides):
            source = _written_only_for(node, links)
            if source and call_of(reader).tensors.count(node) == 1:
                _store_slope(source, reader, index, links) or _drop_mask(source, reader, index, links)
        _drop_unread_sides(reader)
    # An input that is saved for nothing would still make the backward raise once it is overwritten.
    for saved, link in links.pairs():
        if not link.users and is_tensor(saved) and base_of(saved).op == "placeholder":
            links.drop(link)


def _store_slope(source: _Written, reader: Node, index: int, links: Links) -> bool:
    """Saves an activation's slope in place of its input, which leaves the backward one multiply."""
    epilogue = _epilogue(reader)
    slopes = (step for step in epilogue.steps if is_slope(step))
    slope = next((step for step in slopes if side(index) in inputs([step])), None)
    if slope is None or side(index) in inputs(substitute(value, {slope: ACC}) for value in epilogue.values):
        return False
    # The partitioner may save the bare product and add the bias again: the forward kernel has that too.
    written = call_of(source.node)
    kinds = enumerate(written.epilogue.sides)
    theirs = {written.sides[at]: side(at) for at, kind in kinds if kind.is_value and kind is not LEFT}
    names = {
        side(at): theirs.get(links.saved(node) or node)
        for at, node in enumerate(call_of(reader).sides)
        if epilogue.sides[at] is not LEFT
    }
    known = {name: value for name, value in names.items() if value} | {side(index): source.value}
    cast = CAST_TO.get(source.node.meta["val"][source.position].dtype)
    if (
        cast is None
        or (cast == "to_f16" and is_steep(slope))
        or epilogue.sides[index] is not MATRIX
        or any(each not in known for each in inputs([slope]))
    ):
        return False
    outputs = list(_epilogue(source.node).outputs)
    outputs[source.position] = Output(STORE, call(cast, substitute(slope, known)))
    rewrite(source.node, outputs=tuple(outputs))
    _read_directly(reader, slope, index)
    return True


def _drop_unread_sides(node: Node) -> None:
    epilogue, tensors = _epilogue(node), call_of(node).sides
    kept = epilogue.sides_for(epilogue.values)
    left = epilogue.reading(kept)
    rewrite(node, [tensors[at] for at in kept], sides=left.sides, outputs=left.outputs)


def _drop_mask(source: _Written, reader: Node, index: int, links: Links) -> bool:
    """Gates ReLU's gradient by its result, if that is saved anyway, and saves no mask."""
    epilogue, mask = _epilogue(reader), source.value
    gate = _only_use(epilogue, side(index))
    if mask.op != "le" or mask.args[1] is not const(0) or gate is None or gate.op != "not":
        return False
    use = _only_use(epilogue, gate)
    results = [link for node, link in links.pairs() if _holds(node, source.node, mask.args[0])]
    sides = list(call_of(reader).sides)
    if use is None or use.op != "relu_grad" or not results or not links.saved(sides[index]):
        return False
    link, sides[index] = sides[index], results[0]
    rewrite(reader, sides)
    _read_directly(reader, gate, index)
    links.drop(link)
    drop_output(*source)
    return True


def _written_only_for(node: Node, links: Links) -> _Written | None:
    """The fused output behind a backward node, if nothing else on the way reads it."""
    while len(node.users) == 1:
        if (saved := links.saved(node)) and links.results.count(saved) == 1:
            node = saved
        elif (source := same_rows(node)) is not None:
            node = source
        else:
            return _written(node)
    return None


def _written(node: Node) -> _Written | None:
    args: Any = node.args
    # With no joined halves, a result's number is its output's.
    is_result = node.target is operator.getitem and is_fused(args[0]) and not _epilogue(args[0]).joined
    return _Written(*args) if is_result and _epilogue(args[0]).outputs[args[1]].kind is STORE else None


def _holds(node: Node, fused: Node, value: Expr) -> bool:
    while (source := same_rows(node)) is not None:
        node = source
    written = _written(node)
    if written is None or written.node is not fused:
        return False
    return _epilogue(fused).outputs[written.position] == Output(STORE, value)


def _only_use(epilogue: Epilogue, value: Expr) -> Expr | None:
    uses = [step for step in epilogue.steps if value in step.args]
    return uses[0] if len(uses) == 1 and value not in epilogue.values else None


def _read_directly(reader: Node, step: Expr, index: int) -> None:
    rewrite(reader, outputs=_epilogue(reader).outputs_with({step: side(index)}))


def _epilogue(node: Node) -> Epilogue:
    return call_of(node).epilogue
