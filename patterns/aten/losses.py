"""The ops that turn each row of logits into one number, each written over a few reductions of that row."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass.engine.nodes import arguments, op_name, overload_name, shape, val
from fusepass.engine.pattern import Blocked
from fusepass.patterns.aten.softmaxes import from_end, read_logsumexp, reduced_dim

_NONE, _MEAN = 0, 1  # ATen's codes for a loss's reduction


class Rows(NamedTuple):
    """Vectors with one value for each row. Those that a loss did not ask for are None."""

    logsumexp: Any
    labels: Any
    weights: Any  # of each row's label
    picked: Any  # the value at the label, times its weight
    summed: Any  # all values, each times its class's weight
    classes: int


class Derivatives(NamedTuple):
    """Of a loss that is one number, by each row's `picked` and `summed`, if they depend on neither."""

    picked: Any
    summed: Any


@dataclass(frozen=True)
class Loss:
    result: Node
    source: Node
    dim: int  # the source's dimension of classes, counted from the end
    finish: Callable[[Rows], Tensor]
    normalises: bool = False  # whether it takes the source's log-softmax itself
    labels: Node | None = None
    ignored: int | None = None
    weight: Node | None = None
    sums: bool = False  # whether it reads `summed`
    interior: tuple[Node, ...] = ()
    derivatives: Callable[[Any, Any, int], Derivatives] | None = None  # of labels, weights and classes


def _nll(rows: Rows, reduction: int, ignored: int, smoothing: float) -> Tensor:
    counts = rows.labels != ignored
    likelihood = (
        (1 - smoothing) * rows.picked + smoothing / rows.classes * rows.summed if smoothing else rows.picked
    )
    losses = torch.where(counts, -likelihood, 0)
    if reduction == _NONE:
        return losses
    if reduction != _MEAN:
        return losses.sum()
    return losses.sum() / _divisor(counts, rows.weights)


def _divisor(counts: Tensor, weights: Tensor | None) -> Tensor:
    return (counts if weights is None else torch.where(counts, weights, 0)).sum()


def _nll_derivatives(
    labels: Tensor, weights: Tensor | None, classes: int, reduction: int, ignored: int, smoothing: float
) -> Derivatives:
    counts = labels != ignored
    each = -counts.float()
    if reduction == _MEAN:
        each = torch.where(counts, each / _divisor(counts, weights), 0)
    return Derivatives(each * (1 - smoothing), each * (smoothing / classes))


def _classification(
    node: Node, x: Node, target: Node, weight: Node | None, reduction: int, ignored: Any, smoothing: Any = 0.0
) -> Loss:
    if val(target).is_floating_point():
        raise Blocked("the loss's targets are probabilities, which are as large as the logits")
    if not isinstance(ignored, int) or not isinstance(smoothing, int | float):
        raise Blocked("the loss's ignore_index or label_smoothing is not a constant")
    dim = from_end(1, x)
    # Tracing lets through some calls that eager rejects. They have to stay errors.
    sizes = val(x).shape
    fits = _may_match(val(target).shape or (1,), _without(sizes, dim) or (1,))
    fits = fits and (weight is None or _may_match(val(weight).shape, [sizes[dim]]))
    if not fits or val(target).dtype not in (torch.int64, torch.uint8) or not 0 <= smoothing <= 1:
        raise Blocked("the loss's targets, weights or smoothing do not fit its logits")
    result, interior = _first_result(node)
    if reduction == _NONE and len(shape(result)) != len(sizes) - 1:
        raise Blocked("PyTorch has recorded a wrong shape for this loss; fuse before run_decompositions({})")
    options: Any = {"reduction": reduction, "ignored": ignored, "smoothing": smoothing}
    derivatives = None if reduction == _NONE else partial(_nll_derivatives, **options)
    finish, normalises = partial(_nll, **options), op_name(node) == "aten.cross_entropy_loss"
    return Loss(
        result, x, dim, finish, normalises, target, ignored, weight, smoothing > 0, interior, derivatives
    )


def _may_match(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Equal dynamic sizes may have different names. The fused op checks them when it runs."""
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and not any(statically_known_true(x != y) for x, y in pairs)


def _first_result(node: Node) -> tuple[Node, tuple[Node, ...]]:
    """`nll_loss_forward` also returns the total weight, which only its backward reads."""
    items = [user for user in node.users if user.target is operator.getitem]
    first = next((item for item in items if item.args[1] == 0), node)
    return first, tuple(each for each in (node, *items) if each is not first)


def _gather(node: Node, x: Node, dim: int, index: Node, sparse_grad: bool) -> Loss | None:
    dim = from_end(dim, x)
    if sparse_grad or shape(index)[dim:][:1] != (1,):
        return None
    if _without(shape(index), dim) != _without(shape(x), dim):
        raise Blocked("the index of aten.gather may have fewer rows than the logits")
    return Loss(node, x, dim, lambda rows: rows.picked, labels=index)


def _reduction(node: Node, x: Node, *_: Any) -> Loss | None:
    dim, is_mean = reduced_dim(node), op_name(node) == "aten.mean"
    if dim is None:
        return None
    return Loss(node, x, dim, lambda rows: rows.summed / rows.classes if is_mean else rows.summed, sums=True)


def _without(sizes: tuple[Any, ...], dim: int) -> tuple[Any, ...]:
    return sizes[:dim] + sizes[dim:][1:]


_LOSSES = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss_forward")
_READERS: dict[str, Callable[..., Loss | None]] = {
    **{f"aten.{name}.default": _classification for name in _LOSSES},
    "aten.gather.default": _gather,
    **dict.fromkeys(("aten.sum.dim_IntList", "aten.mean.dim"), _reduction),
}


def read_loss(node: Node) -> Loss | None:
    if found := read_logsumexp(node):
        return Loss(node, found.source, found.dim, lambda rows: rows.logsumexp, True, interior=found.interior)
    reader = _READERS.get(overload_name(node))
    return reader(node, *arguments(node)) if reader else None
