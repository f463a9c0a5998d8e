"""What a head's fused op writes: a softmax, or row reductions from which ATen ops finish its losses."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import op_name, val
from fusepass.engine.pattern import Emit
from fusepass.engine.retrace import emit_traced
from fusepass.engine.rewrite import erasable
from fusepass.engine.search import reached
from fusepass.epilogue.evaluate import run_steps
from fusepass.epilogue.expr import Expr, call, fold, rebuilt, walk
from fusepass.epilogue.kinds import OUTPUT_KINDS, ROWMAX, ROWSUM, ROWSUMEXP
from fusepass.epilogue.primitives import CAST_TO
from fusepass.epilogue.program import Output, result
from fusepass.patterns.aten.sizes import Sizes
from fusepass.patterns.aten.softmaxes import Softmax
from fusepass.patterns.heads.dtypes import dtype_rule, names_dtype
from fusepass.patterns.heads.reading import Reader
from fusepass.patterns.heads.rows import emit_moved
from fusepass.patterns.heads.segments import with_segments_joined
from fusepass.patterns.heads.sides import Emitter
from fusepass.patterns.heads.values import REDUCTIONS, Value, is_reduced
from fusepass.patterns.region.replacement import Head


class _Head(Head):
    _reader: Reader

    def emit_side(self, side: Any, a: Node, weight: Node, sizes: Sizes, emit: Emit) -> Node:
        return side.emit(Emitter(a, weight, sizes, emit, functools.partial(self._traced, emit)))

    def _traced(self, emit: Emit, function: Callable[..., Tensor], *inputs: Node) -> Node:
        return emit_traced(
            function, inputs, emit, "inductor" if self._reader.region.context.compiled else "export"
        )


class SoftmaxHead(_Head):
    def __init__(self, reader: Reader, node: Node, softmax: Softmax, logits: Expr) -> None:
        dtype, self._reader = val(node).dtype, reader
        # A `dtype` argument holds after `.half()` too, even if it changed nothing for the example.
        casts = val(softmax.source).dtype != dtype or (names_dtype(node) and not softmax.interior)
        output = Output(OUTPUT_KINDS[softmax.kind], call(CAST_TO[dtype], logits) if casts else logits)
        nodes = _with_unread([*reader.nodes_under([softmax.source]), node, *softmax.interior])
        super().__init__(nodes, softmax.interior, [node], [output])


class LossHead(_Head):
    def __init__(self, reader: Reader, losses: Sequence[Node]) -> None:
        nodes, self._reader = _with_unread(reader.nodes_under(losses)), reader
        gone = erasable(nodes, losses)
        results = [node for node in losses if node not in erasable([node], gone - {node})]
        self._values = with_segments_joined(reader, {node: reader.value(node) for node in results})
        outputs, self._finishing = _as_outputs([value.expr for value in self._values.values()])
        moves = [*dict.fromkeys(move for value in self._values.values() for move in value.place.moves)]
        tiles = (node for node in nodes if (x := reader.known(node)) and x.is_tile and is_reduced(x.expr))
        finishes = filter(None, (value.finish for value in self._values.values()))
        super().__init__(
            nodes=nodes,
            costly=[*tiles, *reader.interiors.intersection(nodes)],
            results=results,
            outputs=outputs,
            inputs=[
                *(tensor for finish in finishes for tensor in finish.tensors),
                *(arg for move in moves for arg in move.args if isinstance(arg, Node)),
            ],
            shapes=[move.leading for move in moves],
        )

    def emit_results(self, outputs: Sequence[Node], sizes: Sizes, emit: Emit) -> list[Node]:
        traced = functools.partial(self._traced, emit)

        @functools.cache
        def for_all_rows(expr: Expr) -> Node:
            read = [at for at in range(len(outputs)) if result(at) in walk([expr])]
            return traced(functools.partial(_evaluated, expr, read), *(outputs[at] for at in read))

        found = []
        for node, value in self._values.items():
            column = emit_moved(for_all_rows(self._finishing[value.expr]), value.place.moves, sizes, emit)
            new = traced(
                functools.partial(_finished, value), column, *(value.finish.tensors if value.finish else ())
            )
            if val(node).is_floating_point():
                typed, tensors = dtype_rule(self._reader, node)
                new = traced(typed, new, *tensors)
            found.append(emit(torch.ops.aten.detach.default, new, val=val(new)) if value.detached else new)
        return found


def _as_outputs(roots: list[Expr]) -> tuple[list[Output], dict[Expr, Expr]]:
    """An output for each row reduction, and the roots as functions of those results."""
    depths = fold(roots, lambda expr, args: max(args, default=0) + (expr.op in REDUCTIONS))
    reductions = (expr for expr in depths if expr.op in REDUCTIONS)
    written: dict[Expr, None] = {}
    for expr in sorted(reductions, key=lambda expr: (depths[expr], expr.op == ROWSUM.name)):
        pair = (call(kind.name, *expr.args) for kind in (ROWMAX, ROWSUMEXP))
        written |= dict.fromkeys([expr] if expr.op == ROWSUM.name else pair)
    names = {expr: result(at) for at, expr in enumerate(written)}
    named = fold([*roots, *written], lambda expr, args: names.get(expr) or rebuilt(expr, args))
    return [Output(REDUCTIONS[expr.op], named[expr.args[0]]) for expr in written], named


def _evaluated(expr: Expr, read: list[int], *columns: Tensor) -> Tensor:
    (found,) = run_steps([expr], dict(zip(map(result, read), columns, strict=True)))
    return found


def _finished(value: Value, column: Tensor, *tensors: Tensor) -> Tensor:
    if value.finish:
        return value.finish.function(column.reshape(-1), *tensors)
    # A copy, because the program may overwrite it, and the backward reads the op's results.
    return column.clone(memory_format=torch.contiguous_format)


def _with_unread(nodes: Iterable[Node]) -> list[Node]:
    """A traced graph keeps the `detach` by which autograd saved a result, though nothing reads it."""
    return reached(nodes, lambda node: filter(_is_unread, node.users))


def _is_unread(node: Node) -> bool:
    is_alias = op_name(node) in ("aten.detach", "aten.alias") or node.target is operator.getitem
    return is_alias and all(map(_is_unread, node.users))
