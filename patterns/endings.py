"""How a head's fused op ends: in a softmax, or in row reductions from which ATen ops finish its losses."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import op_name, shape, val
from fusepass.engine.pattern import Emit
from fusepass.engine.retrace import emit_traced
from fusepass.epilogue.expr import Expr, call, leaf
from fusepass.epilogue.primitives import CAST_TO, where
from fusepass.epilogue.program import Output, OutputKind
from fusepass.patterns.logits import Logits
from fusepass.patterns.losses import Loss, Rows
from fusepass.patterns.region import Region
from fusepass.patterns.replacement import Ending, Labels
from fusepass.patterns.row_order import RowOrder
from fusepass.patterns.sizes import Sizes
from fusepass.patterns.softmaxes import Softmax


def softmax_ending(node: Node, softmax: Softmax, logits: Logits) -> Ending:
    dtype, nodes = val(node).dtype, (node, *softmax.interior)
    value = logits.value if val(softmax.source).dtype == dtype else call(CAST_TO[dtype], logits.value)
    return Ending(
        _with_unread((*logits.nodes, *nodes)),
        softmax.interior,
        [node],
        [Output(cast(OutputKind, softmax.kind), value)],
    )


def _with_unread(nodes: Iterable[Node]) -> list[Node]:
    """A traced graph keeps the `detach` by which autograd saved a result, though nothing reads it."""
    found = list(nodes)
    for node in found:
        found += [user for user in node.users if _is_unread(user) and user not in found]
    return found


def _is_unread(node: Node) -> bool:
    is_alias = op_name(node) in ("aten.detach", "aten.alias") or node.target is operator.getitem
    return is_alias and all(map(_is_unread, node.users))


def unwidened(value: Expr) -> Expr:
    """Row reductions are fp32 in any case."""
    while value.op == "to_f32":
        (value,) = value.args
    return value


class LossEnding(Ending):
    """The losses share their logits' value and rows."""

    def __init__(self, region: Region, readers: Sequence[tuple[Loss, Logits]]) -> None:
        self._region, self._readers, self._moves = region, readers, readers[0][1].moves
        x, absorbed = unwidened(readers[0][1].value), set[Node]()
        self._picks: dict[Loss, Output] = {}
        self._sums: dict[Loss, Output] = {}
        for loss, logits in readers:
            if loss.labels:
                self._picks[loss] = Output("rowsum", where(leaf(Labels(loss.labels, loss.ignored)), x, 0))
            if loss.sums:
                weight = loss.weight or logits.weight
                factor = weight and region.sides.read(weight, logits.member, "the loss", absorbed)
                self._sums[loss] = Output("rowsum", x * factor if factor else x)
        outputs = [Output("rowmax", x), Output("rowsumexp", x), *self._picks.values(), *self._sums.values()]
        tensors = (each for loss, logits in readers for each in (loss.labels, loss.weight, logits.weight))
        paths = ((loss.result, *loss.interior, *logits.nodes) for loss, logits in readers)
        super().__init__(
            nodes=_with_unread([*absorbed, *itertools.chain(*paths)]),
            costly=[node for loss, logits in readers for node in (*loss.interior, *logits.softmax)],
            results=[loss.result for loss, _ in readers],
            outputs=list(dict.fromkeys(outputs)),
            inputs=[*filter(None, tensors), *(n for move in self._moves for n in move.all_input_nodes[1:])],
            shapes=[shape(each)[:-1] for move in self._moves for each in (move, move.all_input_nodes[0])],
        )

    def emit_labels(self, labels: Labels, a: Node, sizes: Sizes, emit: Emit) -> Node:
        column = self._traced(lambda x: _in_range(x, labels.ignored).reshape(-1, 1), [labels.node], emit)
        if not self._moves:
            return column
        blank = self._traced(lambda a: a.new_zeros((*a.shape[:-1], 1), dtype=torch.int64), [a], emit)
        return RowOrder(self._moves, sizes, emit).back(column, blank)

    def emit_results(self, columns: Sequence[Node], sizes: Sizes, emit: Emit) -> list[Node]:
        # Rows are dropped before any arithmetic, or a NaN in one of them would reach the gradients.
        moved = dict(zip(self.outputs, map(RowOrder(self._moves, sizes, emit).forward, columns), strict=True))
        results = []
        for loss, logits in self._readers:
            tensors = {
                "maximum": moved[self.outputs[0]],
                "total": moved[self.outputs[1]],
                "picked": moved[self._picks[loss]] if loss.labels else None,
                "summed": moved[self._sums[loss]] if loss.sums else None,
                "labels": loss.labels,
                "weight": loss.weight or logits.weight,
                "matrix": self._region.products[self._region.root].weight,
            }
            given = {name: node for name, node in tensors.items() if node}
            finish = functools.partial(self._finish, loss, logits, list(given))
            results.append(self._traced(finish, list(given.values()), emit))
        return results

    def _finish(self, loss: Loss, logits: Logits, names: list[str], *tensors: Tensor) -> Tensor:
        given = dict(zip(names, tensors, strict=True))
        matrix = given.pop("matrix")
        classes = matrix.shape[-2 if self._region.products[self._region.root].transposed else -1]
        vectors = {name: tensor.reshape(-1) for name, tensor in given.items()}
        result = loss.finish(_rows(loss, loss.normalises or bool(logits.softmax), classes, **vectors))
        return (
            result.type_as(matrix)
            if self._follows_weight(loss, matrix)
            else result.to(val(loss.result).dtype)
        )

    def _follows_weight(self, loss: Loss, matrix: Tensor) -> bool:
        """Where no cast fixes its dtype, a loss follows `.half()`, and stays fp32 under autocast."""
        nodes = (*self._region.members, *self.nodes)
        is_cast = any(op_name(node) in ("aten.to", "aten._to_copy") for node in nodes)
        return val(loss.result).dtype == matrix.dtype and not is_cast

    def _traced(self, function: Any, inputs: list[Node], emit: Emit) -> Node:
        return emit_traced(function, inputs, emit, "inductor" if self._region.context.compiled else "export")


def _in_range(labels: Tensor, ignored: int | None) -> Tensor:
    labels = labels if labels.dtype == torch.int64 else labels.long()
    return labels if ignored is None else torch.where(labels == ignored, 0, labels)


def _rows(
    loss: Loss,
    normalised: bool,
    classes: int,
    maximum: Tensor,
    total: Tensor,
    picked: Any = None,
    summed: Any = None,
    labels: Any = None,
    weight: Any = None,
) -> Rows:
    log_total, weights = total.log(), None
    weight = None if weight is None else weight.float()
    if picked is not None:
        # The maximum first: beside a large one, the logarithm would be rounded away.
        picked = picked - maximum - log_total if normalised else picked
        weights = None if weight is None else weight.gather(0, _in_range(labels, loss.ignored))
        picked = picked if weights is None else picked * weights
    if summed is not None and normalised:
        share = classes if weight is None else weight.sum()
        summed = summed - share * maximum - share * log_total
    logsumexp = torch.where(maximum.isinf(), maximum, maximum + log_total)
    return Rows(
        logsumexp, None if labels is None else _in_range(labels, None), weights, picked, summed, classes
    )
