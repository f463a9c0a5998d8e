"""The ops that turn each row of logits into one number, each written over reductions of that row."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass.engine.nodes import arguments, describe, op_name, overload_name, shape, val
from fusepass.engine.pattern import Blocked
from fusepass.epilogue.dtypes import FLOATS
from fusepass.epilogue.expr import Expr, call, const, leaf
from fusepass.epilogue.kinds import ROW
from fusepass.epilogue.primitives import CAST_TO, where
from fusepass.epilogue.program import PADDING
from fusepass.patterns.aten.softmaxes import from_end, read_logsumexp
from fusepass.patterns.heads.picks import PICKS
from fusepass.patterns.heads.reading import OTHER_DIMENSION, Reader
from fusepass.patterns.heads.sides import PerClass, counted_labels
from fusepass.patterns.heads.steps import MEAN, NO_REDUCTION, divergence, read_head_step
from fusepass.patterns.heads.values import Finish, Value, among, normalised, picked, rowmax, rowsum, unwidened

MOST_RANKED = 2**23  # fp32 holds twice the number of each class exactly


def read_loss(reader: Reader, node: Node) -> Value | None:
    if found := read_logsumexp(node):
        x = reader.tile(found.source, found.dim)
        reader.absorb(found.interior)
        reader.interiors.update(found.interior)
        return _per_row(x, normalised("logsumexp", x.expr, reader.classes(x.place)))
    call = _call_of(node)
    if call is None:
        return None
    if call is not node:
        reader.absorb([call, *(item for item in call.users if not item.users)])
        reader.interiors.add(call)
    return _READERS[overload_name(call)](reader, node, *arguments(call))


def is_loss(node: Node) -> bool:
    return bool(read_logsumexp(node) or _call_of(node)) and read_head_step(node) is None


def _call_of(node: Node) -> Node | None:
    """The node itself, or the op with several results of which it is one."""
    is_item = node.target is operator.getitem
    call = node.all_input_nodes[0] if is_item else node
    fits = overload_name(call) in _READERS and is_item != isinstance(call.meta.get("val"), Tensor)
    # The second result of `nll_loss_forward` is the total weight, which only its backward reads.
    return call if fits and not (op_name(call) == "aten.nll_loss_forward" and node.args[1]) else None


def _per_row(x: Value, expr: Expr, finish: Finish | None = None) -> Value:
    return dataclasses.replace(x, expr=expr, is_tile=False, finish=finish)


def _sum_of(reader: Reader, x: Value, terms: Expr) -> Expr:
    return rowsum(among(reader.classes(x.place), unwidened(terms), 0))


def _reduced(reduction: int) -> Finish:
    return Finish(torch.mean if reduction == MEAN else torch.sum)


def _classification(
    reader: Reader,
    node: Node,
    source: Node,
    target: Node,
    weight: Node | None,
    reduction: int,
    ignored: Any,
    smoothing: Any = 0.0,
) -> Value:
    if not isinstance(ignored, int) or not isinstance(smoothing, int | float):
        raise Blocked("the loss's ignore_index or label_smoothing is not a constant; pass a number")
    dim = from_end(1, source)
    x = reader.tile(source, dim)
    _check_arguments(reader, source, dim, target, weight, smoothing)
    if reduction == NO_REDUCTION and len(shape(node)) != len(shape(source)) - 1:
        raise Blocked("PyTorch has recorded a wrong shape for this loss; fuse before run_decompositions({})")
    classes, log_p = reader.classes(x.place), x.expr
    if op_name(node) == "aten.cross_entropy_loss":
        log_p = normalised("log_softmax", log_p, classes)
    is_soft = val(target).is_floating_point()
    terms = among(classes, log_p, PADDING)
    if weight and (is_soft or smoothing):
        terms = terms * reader.region.sides.add(PerClass(weight, x.place.classes) if classes else weight, ROW)
    count = reader.count(x.place)
    share = const(smoothing / count.value) if count.op == "const" else smoothing / count
    if is_soft:
        if ignored >= 0:
            raise Blocked("the loss has an ignore_index, which targets that are probabilities do not allow")
        given = reader.computed(node, leaf(source) * leaf(target), source)
        targets = given.expr.args[1] * (1 - smoothing) + share if smoothing else given.expr.args[1]
        terms = call("detach", terms) if x.detached and not given.detached else terms
        finish = None if reduction == NO_REDUCTION else _reduced(reduction)
        return _per_row(given, -_sum_of(reader, x, terms * targets), finish)
    labels = reader.labels(target, x.place, ignored)
    likelihood = (
        picked(terms, labels) * (1 - smoothing) + _sum_of(reader, x, terms * share)
        if smoothing
        else picked(log_p, labels)
    )
    function = functools.partial(_nll, reduction=reduction, ignored=ignored, is_weighted=bool(smoothing))
    return _per_row(x, likelihood, Finish(function, [target, *filter(None, [weight])]))


def _check_arguments(
    reader: Reader, x: Node, dim: int, target: Node, weight: Node | None, smoothing: float
) -> None:
    """Tracing lets through some calls that eager rejects. They have to stay errors."""
    for tensor in filter(None, (target, weight)):
        reader.check_device(tensor)
    sizes, is_soft = val(x).shape, val(target).is_floating_point()
    fits = _may_match(val(target).shape or (1,), sizes if is_soft else _without(sizes, dim) or (1,))
    fits = fits and (
        weight is None or (_may_match(val(weight).shape, [sizes[dim]]) and val(weight).dtype in FLOATS)
    )
    if not fits or val(target).dtype not in (torch.int64, torch.uint8, *FLOATS) or not 0 <= smoothing <= 1:
        raise Blocked("the loss's targets, weights or smoothing do not fit its logits")


def _nll(
    likelihood: Tensor,
    labels: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: int,
    ignored: int,
    is_weighted: bool,
) -> Tensor:
    """`is_weighted` says whether the likelihood has its class's weight already."""
    labels = labels.reshape(-1)
    counts = counted_labels(labels, None) != ignored
    weights = None if weight is None else weight.float().gather(0, counted_labels(labels, ignored))
    losses = torch.where(counts, -likelihood if weights is None or is_weighted else -likelihood * weights, 0)
    if reduction == NO_REDUCTION:
        return losses
    if reduction != MEAN:
        return losses.sum()
    return losses.sum() / (counts if weights is None else torch.where(counts, weights, 0)).sum()


def _may_match(these: Sequence[Any], those: Sequence[Any]) -> bool:
    """Equal dynamic sizes may have different names. The fused op checks them when it runs."""
    pairs = zip(these, those, strict=False)
    return len(these) == len(those) and not any(statically_known_true(x != y) for x, y in pairs)


def _without(sizes: Sequence[Any], dim: int) -> tuple[Any, ...]:
    return *sizes[:dim], *sizes[dim:][1:]


def _pick(reader: Reader, node: Node, source: Node, *args: Any) -> Value:
    pick = PICKS[overload_name(node)](node, source, *args)
    x = reader.tile(source, pick.dim)
    reader.absorb(pick.interior)
    return _per_row(x, picked(x.expr, reader.labels(pick.labels, x.place, on_vector=pick.on_vector)))


def _sum_or_mean(reader: Reader, node: Node, source: Node, dims: Any = None, *_: Any) -> Value:
    x, is_mean = reader.tile(source), op_name(node) == "aten.mean"
    every = set(range(-len(shape(source)), 0))
    summed = {from_end(dim, source) for dim in dims} if dims and not isinstance(dims, torch.dtype) else every
    if val(node).dtype not in FLOATS or val(node).dtype.itemsize < val(source).dtype.itemsize:
        raise Blocked(f"{describe(node)} rounds each logit to its `dtype` first; cast the sum instead")
    if summed not in ({x.place.dim}, every):
        raise Blocked(
            f"{describe(node)} does not add up each row's classes by themselves; sum over them first"
        )
    finish = None if summed == {x.place.dim} else Finish(torch.mean if is_mean else torch.sum)
    return _per_row(x, _sum_of(reader, x, x.expr / reader.count(x.place) if is_mean else x.expr), finish)


def _kl_div(reader: Reader, node: Node, log_q: Node, target: Node, reduction: int, log_target: bool) -> Value:
    if shape(log_q) != shape(target):
        raise Blocked("the two arguments of aten.kl_div have different shapes; expand the smaller one")
    x = reader.computed(node, divergence(leaf(log_q), leaf(target), log_target), log_q)
    if not x.is_tile:
        raise Blocked(OTHER_DIMENSION)
    terms = x.expr / reader.count(x.place) if reduction == MEAN else x.expr
    return _per_row(x, _sum_of(reader, x, terms), _reduced(reduction))


def _maximum(reader: Reader, node: Node, source: Node, dim: Any, *_: Any) -> Value:
    """`argmax`, `amax`, or either result of `max`."""
    dims = [dim] if isinstance(dim, int) else dim or []
    if len(dims) != 1:
        raise Blocked(OTHER_DIMENSION)
    x, dtype = reader.tile(source, from_end(dims[0], source)), val(source).dtype
    # Ties are those of the logits as eager has rounded them.
    rounded = call(CAST_TO[dtype], x.expr) if dtype.itemsize == 2 else unwidened(x.expr)
    classes = reader.classes(x.place)
    top = rowmax(among(classes, rounded, -math.inf))
    if val(node).is_floating_point() and x.detached:
        return _per_row(x, top)
    if op_name(node) == "aten.amax":
        raise Blocked("aten.amax shares its gradient among ties; detach the logits for it, or use max")
    if not statically_known_true(val(reader.region.root).shape[-1] <= MOST_RANKED):
        raise Blocked(f"{describe(node)} may have over {MOST_RANKED} classes; give their number a maximum")
    ranks = reader.region.sides.add(PerClass("rank"), ROW)
    first = _first_at(top, rounded, ranks, classes)
    if val(node).is_floating_point():
        return _per_row(x, rowsum(where(call("eq", ranks, first), x.expr, 0)))
    start = x.place.classes.start if x.place.classes else 0
    return _per_row(x, -first - start if start else -first, Finish(Tensor.long))


def _first_at(top: Expr, x: Expr, ranks: Expr, classes: Expr | None) -> Expr:
    """Minus the first column in which x has its maximum.

    Another kernel found that, and may have rounded otherwise. So values close to it stand in second line.
    """
    gap = x - top  # comparing x itself would round it to its dtype
    is_top = call("or", call("ne", x, x), call("and", call("eq", top, top), call("not", call("lt", gap, 0))))
    close = where(call("ge", gap, call("abs", top) * -(2**-7) - 2**-16), ranks - MOST_RANKED, -math.inf)
    first = rowmax(among(classes, where(is_top, ranks, close), -math.inf))
    return where(call("le", first, -MOST_RANKED), first + MOST_RANKED, first)


_CLASSIFICATIONS = ("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss_forward")
_READERS: dict[str, Callable[..., Value]] = {
    **{f"aten.{name}.default": _classification for name in _CLASSIFICATIONS},
    **dict.fromkeys(PICKS, _pick),
    **dict.fromkeys(
        ("aten.sum.dim_IntList", "aten.mean.dim", "aten.sum.default", "aten.mean.default"), _sum_or_mean
    ),
    "aten.kl_div.default": _kl_div,
    **dict.fromkeys(("aten.argmax.default", "aten.amax.default", "aten.max.dim"), _maximum),
}
