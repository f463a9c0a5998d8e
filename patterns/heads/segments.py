"""Joins what a loop computes from each segment of the logits, so that the fused op does it only once."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable

from torch.fx import Node

from fusepass.epilogue.expr import Expr, fold, inputs, leaf, rebuilt, substitute
from fusepass.patterns.heads.reading import Reader
from fusepass.patterns.heads.rows import are_apart, make_up_whole
from fusepass.patterns.heads.sides import PerRow
from fusepass.patterns.heads.values import Value


def with_segments_joined(reader: Reader, values: dict[Node, Value]) -> dict[Node, Value]:
    """Nodes that differ only in their rows, and in the labels for those, get one expression."""
    loops: dict[Hashable, list[list[Node]]] = defaultdict(list)
    for node, value in values.items():
        names = {
            each: leaf((at, each.value.prepare, each.value.type, not each.value.nodes))
            for at, each in enumerate(_own(value))
        }
        alike = loops[substitute(value.expr, names)]
        fits = (
            loop
            for loop in alike
            if all(are_apart(values[each].place.moves, value.place.moves) for each in loop)
        )
        if loop := next(fits, None):
            loop.append(node)
        else:
            alike.append([node])
    found: dict[Node, Value] = {}
    for loop in (loop for alike in loops.values() for loop in alike):
        expr = _joined(reader, [values[node] for node in loop])
        found |= {node: dataclasses.replace(values[node], expr=expr) for node in loop}
    return {node: found[node] for node in values}


def _own(value: Value) -> list[Expr]:
    """The side inputs that are for just the value's rows."""
    per_row = (each for each in inputs([value.expr]) if isinstance(each.value, PerRow))
    return [each for each in per_row if each.value.parts[0][0] == value.place.moves]


def _joined(reader: Reader, segments: list[Value]) -> Expr:
    first, sides, names = segments[0], reader.region.sides, {}
    if not first.place.moves:
        return first.expr
    is_whole = make_up_whole([segment.place.moves for segment in segments])
    for alike in zip(*map(_own, segments), strict=True):
        parts = tuple(part for each in alike for part in each.value.parts)
        names[alike[0]] = sides.add(dataclasses.replace(alike[0].value, parts=parts), sides.kinds[alike[0]])

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        if is_whole and expr.op == "where" and expr.args[0] in names and not expr.args[0].value.nodes:
            return reader.in_rows(args[1], first.place.moves[:-1])
        return names.get(expr) or rebuilt(expr, args)

    return fold([first.expr], visit)[first.expr]
