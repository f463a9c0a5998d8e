"""How a head's fused op ends: in a softmax, or in row reductions from which ATen ops finish its losses."""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import op_name, shape, val
from fusepass.engine.pattern import Blocked, Emit
from fusepass.engine.retrace import emit_traced
from fusepass.epilogue.dtypes import Type, infer
from fusepass.epilogue.expr import ACCS, Expr, call, const, inputs_of, leaf, walk
from fusepass.epilogue.kinds import OUTPUT_KINDS, ROW, ROWMAX, ROWSHIFTED, ROWSUM, ROWSUMEXP
from fusepass.epilogue.primitives import CAST_TO, where
from fusepass.epilogue.program import Output
from fusepass.patterns.aten.halves import Half
from fusepass.patterns.aten.losses import Loss, Rows
from fusepass.patterns.aten.sizes import Sizes
from fusepass.patterns.aten.softmaxes import Softmax
from fusepass.patterns.heads.logits import Logits
from fusepass.patterns.heads.row_order import RowOrder
from fusepass.patterns.region.growth import Region
from fusepass.patterns.region.replacement import Ending, Labels
from fusepass.patterns.region.sides import RowsRead


def softmax_ending(node: Node, softmax: Softmax, logits: Logits) -> Ending:
    dtype, nodes = val(node).dtype, (node, *softmax.interior)
    # A `dtype` argument holds after `.half()` too, even if it changed nothing for the example.
    casts = val(softmax.source).dtype != dtype or (_names_dtype(node) and not softmax.interior)
    output = Output(OUTPUT_KINDS[softmax.kind], call(CAST_TO[dtype], logits.value) if casts else logits.value)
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
        self._masks: dict[RowsRead, Node] = {}
        x = unwidened(readers[0][1].value)
        self._reductions = [self._reductions_for(x, *each) for each in readers]
        # Each dict has its outputs in the order that the format wants, and at most one has a shifted sum.
        in_order = sorted(self._reductions, key=lambda each: "share" not in each)
        outputs = [output for each in in_order for output in each.values()]
        if len({output for output in outputs if output.kind is ROWSHIFTED}) > 1:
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
        found = {"maximum": Output(ROWMAX, x), "total": Output(ROWSUMEXP, x)}
        if loss.sums and (loss.normalises or logits.softmax):
            weight = loss.weight or logits.weight
            factor = self._region.sides.add(weight, ROW) if weight else const(1)
            found |= {"summed": Output(ROWSHIFTED, factor), "share": Output(ROWSUM, factor)}
        elif loss.sums:
            found["summed"] = Output(ROWSUM, x)
        if loss.labels:
            found["picked"] = Output(ROWSUM, where(leaf(Labels(loss.labels, loss.ignored)), x, 0))
        return found

    def emit_column(self, column: Labels | RowsRead, a: Node, sizes: Sizes, emit: Emit) -> Node:
        if isinstance(column, Labels):
            labels = self._traced(lambda x: _in_range(x, column.ignored).reshape(-1, 1), [column.node], emit)
            return self._for_all_rows(labels, a, sizes, emit)
        if column not in self._masks:
            order = RowOrder(column.moves, sizes, emit)
            every, none = (self._filled(a, value, torch.bool, emit) for value in (True, False))
            self._masks[column] = order.back(order.forward(every), none)
        return self._masks[column]

    def _filled(self, a: Node, value: int, dtype: torch.dtype, emit: Emit) -> Node:
        return self._traced(lambda a: a.new_full((*a.shape[:-1], 1), value, dtype=dtype), [a], emit)

    def _for_all_rows(self, column: Node, a: Node, sizes: Sizes, emit: Emit) -> Node:
        """From a value for each of the loss's rows, one for each of the product's. The rest get zero."""
        if not self._moves:
            return column
        return RowOrder(self._moves, sizes, emit).back(column, self._filled(a, 0, val(column).dtype, emit))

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
            columns[reductions["maximum"]] = self.emit_column(RowsRead(self._moves), a, sizes, emit)
        return [columns.get(output) for output in self.outputs]

    def emit_counted(self, a: Node, sizes: Sizes, emit: Emit) -> Node:
        """The mask of the product's rows whose label is not ignored."""
        labels, ignored = self._readers[0][0].labels, self._readers[0][0].ignored
        assert labels is not None and ignored is not None
        column = self._traced(lambda x: (_as_int64(x) != ignored).reshape(-1, 1), [labels], emit)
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
            result = self._traced(finish, list(given.values()), emit)
            results.append(self._typed(result, loss, logits, emit))
        return results

    def _finish(self, loss: Loss, logits: Logits, names: list[str], *tensors: Tensor) -> Tensor:
        given = dict(zip(names, tensors, strict=True))
        classes = self._classes(given.pop("matrix"))
        vectors = {name: tensor.reshape(-1) for name, tensor in given.items()}
        return loss.finish(_rows(loss, loss.normalises or bool(logits.softmax), classes, **vectors))

    def _typed(self, result: Node, loss: Loss, logits: Logits, emit: Emit) -> Node:
        """Where no cast fixes its dtype, an exported loss follows `.half()` and autocast."""
        dtype, is_cast = val(loss.result).dtype, any(map(_names_dtype, (*self._region.members, *self.nodes)))
        if self._region.context.compiled or is_cast or dtype != val(self._matrix).dtype:
            return self._traced(lambda x: x.to(dtype), [result], emit)
        sides = [*self._widening_sides(logits.value), *filter(None, [logits.weight])]
        return self._traced(
            lambda x, *tensors: x.type_as(_like_loss(loss, logits, *tensors)),
            [result, self._matrix, *sides],
            emit,
        )

    def _widening_sides(self, x: Expr) -> list[Node]:
        """The side inputs that make the logits of a 16-bit product fp32 if they are fp32 themselves."""
        types = {each: self._region.sides.type_of(each) for each in inputs_of(x)}
        floats = [each for each, found in types.items() if found.dtype.is_floating_point]
        narrow = types | {each: Type(torch.bfloat16, types[each].rank) for each in floats}
        return [
            each.value.node if isinstance(each.value, Half) else each.value
            for each in floats
            if each not in ACCS
            and infer([x], narrow | {each: Type(torch.float32, types[each].rank)})[x].dtype == torch.float32
        ]

    @property
    def _matrix(self) -> Node:
        return self._region.products[self._region.root].weight

    def _classes(self, matrix: Tensor) -> int:
        return matrix.shape[-2 if self._region.products[self._region.root].transposed else -1]

    def _traced(self, function: Any, inputs: list[Node], emit: Emit) -> Node:
        return emit_traced(function, inputs, emit, "inductor" if self._region.context.compiled else "export")


def _like_loss(loss: Loss, logits: Logits, matrix: Tensor, *sides: Tensor) -> Tensor:
    """Goes through ops that autocast treats as it does the unfused ones. On no values they launch nothing."""
    like = matrix.new_empty((0, 1))
    if loss.ignored is not None:
        return like.prod(1)  # fp32 on every device
    like = sum((side.new_empty(0) for side in sides), torch.linalg.vecdot(like, like))
    promotable = any(step.op == "type_as" and len(set(step.args)) == 1 for step in walk([logits.value]))
    if loss.normalises or logits.softmax or promotable or op_name(loss.result) == "aten.sum":
        return like.cumsum(0)  # fp32 on CUDA alone
    return like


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
