"""How a head's fused op ends: in a softmax, or in row reductions from which ATen ops finish its losses."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import op_name, shape, val
from fusepass.engine.pattern import Emit
from fusepass.engine.retrace import emit_traced
from fusepass.epilogue.expr import Expr, call, const, leaf
from fusepass.epilogue.primitives import CAST_TO, where
from fusepass.epilogue.program import Output, OutputKind
from fusepass.patterns.logits import Logits
from fusepass.patterns.losses import Loss, Rows
from fusepass.patterns.region import Region
from fusepass.patterns.replacement import Ending, Labels
from fusepass.patterns.row_order import RowOrder
from fusepass.patterns.sides import Blocked
from fusepass.patterns.sizes import Sizes
from fusepass.patterns.softmaxes import Softmax


def softmax_ending(node: Node, softmax: Softmax, logits: Logits) -> Ending:
    dtype, nodes = val(node).dtype, (node, *softmax.interior)
    # A `dtype` argument holds after `.half()` too, even if it changed nothing for the example.
    casts = val(softmax.source).dtype != dtype or (_names_dtype(node) and not softmax.interior)
    output = Output(
        cast(OutputKind, softmax.kind), call(CAST_TO[dtype], logits.value) if casts else logits.value
    )
    return Ending(_with_unread((*logits.nodes, *nodes)), softmax.interior, [node], [output])


def _names_dtype(node: Node) -> bool:
    return any(isinstance(each, torch.dtype) for each in (*node.args, *node.kwargs.values()))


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
        x = unwidened(readers[0][1].value)
        self._reductions = [self._reductions_for(x, *each) for each in readers]
        # Each dict has its outputs in the order that the format wants, and at most one has a shifted sum.
        in_order = sorted(self._reductions, key=lambda each: "share" not in each)
        outputs = [output for each in in_order for output in each.values()]
        if len({output for output in outputs if output.kind == "rowshifted"}) > 1:
            raise Blocked("two losses smooth their labels with different class weights")
        tensors = (each for loss, logits in readers for each in (loss.labels, loss.weight, logits.weight))
        paths = ((loss.result, *loss.interior, *logits.nodes) for loss, logits in readers)
        super().__init__(
            nodes=_with_unread(itertools.chain(*paths)),
            costly=[node for loss, logits in readers for node in (*loss.interior, *logits.softmax)],
            results=[loss.result for loss, _ in readers],
            outputs=list(dict.fromkeys(outputs)),
            inputs=[*filter(None, tensors), *(n for move in self._moves for n in move.all_input_nodes[1:])],
            shapes=[shape(each)[:-1] for move in self._moves for each in (move, move.all_input_nodes[0])],
        )

    def _reductions_for(self, x: Expr, loss: Loss, logits: Logits) -> dict[str, Output]:
        """By the names of `_rows`'s parameters."""
        found = {"maximum": Output("rowmax", x), "total": Output("rowsumexp", x)}
        if loss.sums and (loss.normalises or logits.softmax):
            weight = loss.weight or logits.weight
            factor = self._region.sides.add(weight, "row") if weight else const(1)
            found |= {"summed": Output("rowshifted", factor), "share": Output("rowsum", factor)}
        elif loss.sums:
            found["summed"] = Output("rowsum", x)
        if loss.labels:
            found["picked"] = Output("rowsum", where(leaf(Labels(loss.labels, loss.ignored)), x, 0))
        return found

    def emit_labels(self, labels: Labels, a: Node, sizes: Sizes, emit: Emit) -> Node:
        column = self._traced(lambda x: _in_range(x, labels.ignored).reshape(-1, 1), [labels.node], emit)
        return self._for_all_rows(column, a, sizes, emit)

    def _for_all_rows(self, column: Node, a: Node, sizes: Sizes, emit: Emit) -> Node:
        """From a value for each of the loss's rows, one for each of the product's. The rest get zero."""
        if not self._moves:
            return column
        blank = self._traced(lambda a: a.new_zeros((*a.shape[:-1], 1), dtype=val(column).dtype), [a], emit)
        return RowOrder(self._moves, sizes, emit).back(column, blank)

    @property
    def knows_derivatives(self) -> bool:
        """Whether `emit_factors` can be called. Two losses may be weighted in any way later on."""
        return len(self._readers) == 1 and self._readers[0][0].derivatives is not None

    def emit_factors(self, a: Node, sizes: Sizes, emit: Emit) -> list[Node | None]:
        """For each output, the loss's derivative by it; for the sum of exponentials, by its logarithm.

        The maximum has none. If the loss drops rows, it gets the mask of the others.
        """
        ((loss, _),), (reductions,) = self._readers, self._reductions
        inputs = [self._matrix, *filter(None, (loss.labels, loss.weight))]

        def factor(name: str, matrix: Tensor, *given: Tensor) -> Tensor:
            return _factors(loss, self._classes(matrix), *given)[name].reshape(-1, 1)

        columns = {
            output: self._for_all_rows(
                self._traced(functools.partial(factor, name), inputs, emit), a, sizes, emit
            )
            for name, output in reductions.items()
            if name not in ("maximum", "share")
        }
        if self._moves:
            read = self._by_label(lambda labels: torch.ones_like(labels, dtype=torch.bool), a, sizes, emit)
            columns[reductions["maximum"]] = read
        return [columns.get(output) for output in self.outputs]

    def emit_counted(self, a: Node, sizes: Sizes, emit: Emit) -> Node:
        """The mask of the product's rows whose label is not ignored."""
        ignored = self._readers[0][0].ignored
        assert ignored is not None
        return self._by_label(lambda labels: _as_int64(labels) != ignored, a, sizes, emit)

    def _by_label(self, function: Callable[[Tensor], Tensor], a: Node, sizes: Sizes, emit: Emit) -> Node:
        labels = self._readers[0][0].labels
        assert labels is not None
        column = self._traced(lambda x: function(x).reshape(-1, 1), [labels], emit)
        return self._for_all_rows(column, a, sizes, emit)

    def emit_results(self, columns: Sequence[Node], sizes: Sizes, emit: Emit) -> list[Node]:
        # Rows are dropped before any arithmetic, or a NaN in one of them would reach the gradients.
        moved = dict(zip(self.outputs, map(RowOrder(self._moves, sizes, emit).forward, columns), strict=True))
        results = []
        for (loss, logits), reductions in zip(self._readers, self._reductions, strict=True):
            tensors = {
                **{name: moved[output] for name, output in reductions.items()},
                "labels": loss.labels,
                "weight": loss.weight or logits.weight,
                "matrix": self._matrix,
            }
            given = {name: node for name, node in tensors.items() if node}
            finish = functools.partial(self._finish, loss, logits, list(given))
            results.append(self._traced(finish, list(given.values()), emit))
        return results

    def _finish(self, loss: Loss, logits: Logits, names: list[str], *tensors: Tensor) -> Tensor:
        given = dict(zip(names, tensors, strict=True))
        matrix = given.pop("matrix")
        classes = self._classes(matrix)
        vectors = {name: tensor.reshape(-1) for name, tensor in given.items()}
        result = loss.finish(_rows(loss, loss.normalises or bool(logits.softmax), classes, **vectors))
        if self._region.context.compiled or not self._follows_weight(loss, matrix):
            return result.to(val(loss.result).dtype)
        # Autocast makes `prod` fp32 on every device, as it does a loss. An empty one launches nothing.
        return result.type_as(matrix.new_empty((0, 1)).prod(1))

    @property
    def _matrix(self) -> Node:
        return self._region.products[self._region.root].weight

    def _classes(self, matrix: Tensor) -> int:
        return matrix.shape[-2 if self._region.products[self._region.root].transposed else -1]

    def _follows_weight(self, loss: Loss, matrix: Tensor) -> bool:
        """Where no cast fixes its dtype, a loss follows `.half()`, and is fp32 under autocast."""
        is_cast = any(map(_names_dtype, (*self._region.members, *self.nodes)))
        return val(loss.result).dtype == matrix.dtype and not is_cast

    def _traced(self, function: Any, inputs: list[Node], emit: Emit) -> Node:
        return emit_traced(function, inputs, emit, "inductor" if self._region.context.compiled else "export")


def _as_int64(labels: Tensor) -> Tensor:
    return labels if labels.dtype == torch.int64 else labels.long()


def _in_range(labels: Tensor, ignored: int | None) -> Tensor:
    labels = _as_int64(labels)
    return labels if ignored is None else torch.where(labels == ignored, 0, labels)


def _label_weights(loss: Loss, labels: Tensor, weight: Tensor | None) -> Tensor | None:
    return None if weight is None else weight.float().gather(0, _in_range(labels, loss.ignored))


def _factors(loss: Loss, classes: int, labels: Tensor, weight: Tensor | None = None) -> dict[str, Tensor]:
    """Goes back through `_rows`."""
    assert loss.derivatives is not None
    labels = _as_int64(labels.reshape(-1))
    weights = _label_weights(loss, labels, weight)
    picked, summed = loss.derivatives(labels, weights, classes)
    picked = picked if weights is None else picked * weights
    share = classes if weight is None else weight.float().sum()
    return {"picked": picked, "summed": summed, "total": -picked - summed * share if loss.sums else -picked}


def _rows(
    loss: Loss,
    normalised: bool,
    classes: int,
    maximum: Tensor,
    total: Tensor,
    summed: Any = None,
    share: Any = None,
    picked: Any = None,
    labels: Any = None,
    weight: Any = None,
) -> Rows:
    log_total, weights = total.log(), None
    if picked is not None:
        # The maximum first: beside a large one, the logarithm would be rounded away.
        picked = picked - maximum - log_total if normalised else picked
        labels = _as_int64(labels)
        weights = _label_weights(loss, labels, weight)
        picked = picked if weights is None else picked * weights
    if share is not None:
        summed = summed - share * log_total
    logsumexp = torch.where(maximum.isinf(), maximum, maximum + log_total)
    return Rows(logsumexp, labels, weights, picked, summed, classes)
