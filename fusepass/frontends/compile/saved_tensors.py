"""Changes what a fused forward graph saves for its fused backward, once the partitioner has made its choice.

Each change swaps a tensor for one of the same size or drops it, so checkpointing and memory budgets hold.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.fx import Graph, Node

from fusepass.engine.rewrite import erase_unused
from fusepass.epilogue.derivative import is_steep
from fusepass.epilogue.expr import ACC, Expr, call, const, inputs, side, substitute
from fusepass.epilogue.kinds import LEFT, STORE, TILE
from fusepass.epilogue.primitives import CAST_TO, is_slope
from fusepass.epilogue.program import Epilogue, Output
from fusepass.frontends.compile.fused_nodes import drop_output, rewrite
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


@contextlib.contextmanager
def trim_saved_tensors(forward: Graph, backward: Graph, user_outputs: int) -> Iterator[None]:
    """Fuse both graphs inside this block. It opens first because the two are linked by node names."""
    by_name = {node.name: node for node in backward.find_nodes(op="placeholder")}
    links = [by_name.get(getattr(node, "name", "")) for node in _outputs(forward)[user_outputs:]]
    yield
    saved = {link: node for link, node in zip(links, _outputs(forward)[user_outputs:], strict=True) if link}
    for reader in [node for node in backward.nodes if is_fused(node)]:
        for index, node in enumerate(call_of(reader).sides):
            source = _written_only_for(node, saved)
            if source and call_of(reader).tensors.count(node) == 1:
                _store_slope(source, reader, index, saved) or _drop_mask(source, reader, index, saved)
        _drop_unread_sides(reader)


def _store_slope(source: _Written, reader: Node, index: int, saved: dict[Node, Node]) -> bool:
    """Saves an activation's slope in place of its input, which leaves the backward one multiply."""
    epilogue = _epilogue(reader)
    slopes = (step for step in epilogue.steps if is_slope(step))
    slope = next((step for step in slopes if side(index) in inputs([step])), None)
    if slope is None or side(index) in inputs(substitute(value, {slope: ACC}) for value in epilogue.values):
        return False
    # The partitioner may save the bare product and add the bias again: the forward kernel has that too.
    written = call_of(source.node)
    theirs = {
        node: side(at) for at, node in enumerate(written.sides) if written.epilogue.sides[at] is not LEFT
    }
    names = {
        side(at): theirs.get(saved.get(node, node))
        for at, node in enumerate(call_of(reader).sides)
        if epilogue.sides[at] is not LEFT
    }
    known = {name: value for name, value in names.items() if value} | {side(index): source.value}
    cast = CAST_TO.get(source.node.meta["val"][source.position].dtype)
    if (
        cast is None
        or (cast == "to_f16" and is_steep(slope))
        or epilogue.sides[index] is not TILE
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


def _drop_mask(source: _Written, reader: Node, index: int, saved: dict[Node, Node]) -> bool:
    """Gates ReLU's gradient by its result, if that is saved anyway, and saves no mask."""
    epilogue, mask = _epilogue(reader), source.value
    gate = _only_use(epilogue, side(index))
    if mask.op != "le" or mask.args[1] is not const(0) or gate is None or gate.op != "not":
        return False
    use = _only_use(epilogue, gate)
    results = [link for link, node in saved.items() if _holds(node, source.node, mask.args[0])]
    sides = list(call_of(reader).sides)
    if use is None or use.op != "relu_grad" or not results or sides[index] not in saved:
        return False
    link, sides[index] = sides[index], results[0]
    rewrite(reader, sides)
    _read_directly(reader, gate, index)
    reader.graph.erase_node(link)
    _unsave(saved.pop(link))
    drop_output(*source)
    return True


def _written_only_for(node: Node, saved: dict[Node, Node]) -> _Written | None:
    """The fused output behind a backward node, if nothing else on the way reads it."""
    while len(node.users) == 1:
        if node in saved and _outputs(saved[node].graph).count(saved[node]) == 1:
            node = saved[node]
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
    outputs = _epilogue(reader).outputs
    rewrite(reader, outputs=tuple(Output(kind, substitute(v, {step: side(index)})) for kind, v in outputs))


def _unsave(node: Node) -> None:
    output = node.graph.output_node()
    position = _outputs(node.graph).index(node)
    output.update_arg(0, tuple(each for each in _outputs(node.graph) if each is not node))
    if descriptions := output.meta.get("desc"):
        output.meta["desc"] = [each for at, each in enumerate(descriptions) if at != position]
    erase_unused([node])


def _outputs(graph: Graph) -> list[Any]:
    outputs: Any = graph.output_node().args[0]
    return list(outputs)


def _epilogue(node: Node) -> Epilogue:
    return call_of(node).epilogue
