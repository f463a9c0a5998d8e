"""What a node after a head holds, as an expression in which a row reduction is one more step."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.fx import Node

from fusepass.epilogue.expr import Expr, call, rebuilt, walk
from fusepass.epilogue.kinds import ROWMAX, ROWSUM, ROWSUMEXP, OutputKind
from fusepass.epilogue.primitives import CASTS, where
from fusepass.patterns.heads.rows import Moves
from fusepass.patterns.heads.sides import PerRow

rowsum, rowmax, rowsumexp = (functools.partial(call, kind.name) for kind in (ROWSUM, ROWMAX, ROWSUMEXP))
REDUCTIONS = {kind.name: kind for kind in (ROWSUM, ROWMAX, ROWSUMEXP)}

# Picking one class commutes with any step. These read no mask, so their arguments can be picked as numbers.
_ARITHMETIC = {"add", "sub", "neg", "exp", "div", "detach", *CASTS}


class Place(NamedTuple):
    """Where a node's values lie in the product."""

    dim: int = -1  # the node's dimension of classes, counted from the end
    moves: Moves = ()
    classes: range | None = None  # the product's columns that it has, unless it has all


class Finish(NamedTuple):
    """What is left to do with one number for each row, such as taking the mean of those that count."""

    function: Callable[..., Tensor]  # takes the numbers as a vector, then the tensors
    tensors: Sequence[Node] = ()


@dataclass(frozen=True)
class Value:
    expr: Expr
    place: Place
    is_tile: bool = True  # else it has one number for each row
    detached: bool = False  # whether no gradient comes back through it
    finish: Finish | None = None  # if there is one, the node holds what that makes of the expression


def is_reduced(expr: Expr) -> bool:
    """Whether it reads a row reduction."""
    return any(each.op in REDUCTIONS for each in walk([expr]))


def reads(expr: Expr, reduction: OutputKind) -> bool:
    return any(each.op == reduction.name for each in walk([expr]))


def without_row_mask(x: Expr) -> Expr:
    is_masked = x.op == "where" and isinstance(x.args[0].value, PerRow) and not x.args[0].value.nodes
    return x.args[1] if is_masked else x


def unwidened(x: Expr) -> Expr:
    """Row reductions are fp32 in any case."""
    while x.op == "to_f32":
        (x,) = x.args
    return x


def among(classes: Expr | None, x: Expr, other: float) -> Expr:
    """`classes` is the mask of those that count, if not all do."""
    return x if classes is None else where(classes, x, other)


def normalised(kind: str, x: Expr, classes: Expr | None) -> Expr:
    """A softmax, a log_softmax or a logsumexp."""
    x = unwidened(x)
    maximum, total = (reduce(among(classes, x, -math.inf)) for reduce in (rowmax, rowsumexp))
    if kind == "softmax":
        return call("exp", among(classes, x - maximum, 0)) / total
    log_total = call("log", total)
    if kind == "log_softmax":  # the maximum first: beside a large one, the logarithm would be rounded away
        return x - maximum - log_total
    return maximum + where(call("ne", log_total, log_total), 0, log_total)  # NaN beside an infinite maximum


def picked(x: Expr, labels: Expr) -> Expr:
    """The value in each row's column. That of a log-softmax then needs no second pass over the logits."""
    x = without_row_mask(x) if is_reduced(x) else x  # a NaN has reached its row's gradient by now
    if _is_per_row(x):
        return x
    if x.op in _ARITHMETIC and is_reduced(x):
        return rebuilt(x, (picked(arg, labels) for arg in x.args))
    return rowsum(where(labels, unwidened(x), 0))


def _is_per_row(x: Expr) -> bool:
    return x.op in REDUCTIONS or (x.op != "input" and all(map(_is_per_row, x.args)))
