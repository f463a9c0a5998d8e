"""Attention as one call: `softmax(scores(q @ k.mT, sides)) @ v`, where an epilogue gives the scores.

All tensors have a batch and heads as their first two dimensions, or broadcast to those. Consecutive heads of
queries may share one of keys and values. A kernel's tensors are q, k, the side inputs, v, a seed for dropout,
the output and each row's logsumexp. The backward's go on with the output's gradient, and those of q, k and v.
"""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusepass.epilogue.bind import Bound, bind_types
from fusepass.epilogue.dtypes import Type
from fusepass.epilogue.evaluate import evaluate
from fusepass.epilogue.expr import Expr, const
from fusepass.epilogue.philox import uniform
from fusepass.epilogue.primitives import CASTS
from fusepass.epilogue.text import parse
from fusepass.runtime.problem import Layout, Problem, Tensors, describe, known

HEADS_INSIDE = (0, 2, 1, 3)  # as the projections before and after attention have them


class Form(NamedTuple):
    """All that a call takes beside its tensors."""

    scores: str  # the text of an epilogue whose side inputs are all tiles
    is_causal: bool = False
    empty_is_zero: bool = True  # whether a row that sees no key gives zeros. A plain softmax gives NaN.
    dropout: float = 0.0
    order: Sequence[int] = HEADS_INSIDE  # of the output's dimensions in memory
    scale: float | None = None  # for a backward: the slope of the scores, which must be constant

    def __str__(self) -> str:
        return json.dumps(self)

    @staticmethod
    def parse(text: str) -> "Form":
        form = Form(*json.loads(text))
        return form._replace(order=tuple(form.order))


class Result(NamedTuple):
    shape: tuple[Any, ...]
    order: Sequence[int]
    dtype: torch.dtype

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_permuted(self.shape, list(self.order), dtype=self.dtype, device=device)


class Call(NamedTuple):
    """Holds tensors, `Layout`s, or whatever else stands for them."""

    form: Form
    q: Any
    k: Any
    sides: Sequence[Any]
    v: Any
    seed: Any = None
    saved: Sequence[Any] = ()  # for a backward: the output, the logsumexp and the output's gradient

    @property
    def tensors(self) -> tuple[Any, ...]:
        """Without dropout, q stands in for the seed."""
        return self.q, self.k, *self.sides, self.v, self.q if self.seed is None else self.seed, *self.saved

    def map(self, function: Any) -> "Call":
        q, k, v = map(function, (self.q, self.k, self.v))
        seed = None if self.seed is None else function(self.seed)
        return Call(self.form, q, k, [*map(function, self.sides)], v, seed, [*map(function, self.saved)])

    def results(self) -> list[Result]:
        """A backward gives each head of queries its own gradients of the keys and values."""
        (*heads, queries, depth), (*_, keys, width), dtype = self.q.shape, self.v.shape, self.q.dtype
        if self.saved:
            sizes = (queries, depth), (keys, depth), (keys, width)
            return [Result((*heads, *size), HEADS_INSIDE, dtype) for size in sizes]
        output = Result((*heads, queries, width), self.form.order, dtype)
        return [output, Result((*heads, queries), HEADS_INSIDE[:3], torch.float32)]

    def bound(self) -> Bound:
        """The scores are not rounded to the dtype of the operands."""
        bound = bind_types(parse(self.form.scores), self.q.dtype, tuple(Type(x.dtype) for x in self.sides))
        return bound.writing(bound.epilogue.outputs, [torch.float32])

    def problem(self) -> Problem:
        """For `Layout`s: that of one head's scores."""
        q, k = (x._replace(shape=x.shape[2:], strides=x.strides[2:]) for x in (self.q, self.k))
        sides = [x._replace(shape=(q.shape[0], k.shape[0]), strides=strides_of(x)[2:]) for x in self.sides]
        return describe(self.bound(), (q, k._replace(shape=k.shape[::-1], strides=k.strides[::-1])), sides)


def strides_of(x: Layout) -> tuple[Any, ...]:
    """Broadcast to four dimensions."""
    own = (0 if known(size == 1) else stride for size, stride in zip(x.shape, x.strides, strict=True))
    return *[0] * (4 - len(x.shape)), *own


def mask_of(bound: Bound) -> tuple[int, bool] | None:
    """The side input that can make a score -inf for any product, and for a bool the value that does."""
    last = _without_casts(bound.epilogue.values[0])
    args = list(map(_without_casts, last.args))
    for at, (name, dtype) in enumerate(zip(bound.epilogue.side_kinds, bound.side_dtypes, strict=True)):
        if last.op == "add" and name in args and dtype != torch.bool:
            return at, False
        if last.op == "where" and args[0] is name and const(-math.inf) in args[1:]:
            return at, args[1] is const(-math.inf)
    return None


def _without_casts(value: Expr) -> Expr:
    while value.op in CASTS:
        value = value.args[0]
    return value


def in_aten(call: Call) -> Tensors:
    """The meaning that the kernels are held to."""
    wide, group = torch.promote_types(call.q.dtype, torch.float32), call.q.shape[1] // call.k.shape[1]
    q, k, v = call.q.to(wide), *(x.to(wide).repeat_interleave(group, 1) for x in (call.k, call.v))
    scores = _scores(call, q @ k.mT)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    total = scores.logsumexp(-1, keepdim=True).masked_fill(is_empty, 0)
    weights, factors = (scores - total).exp(), _dropout_factors(call, scores)
    output = weights * factors @ v
    if call.saved:
        grad = call.saved[2].to(wide)
        slopes = weights * (grad @ v.mT * factors - (output * grad).sum(-1, keepdim=True)) * call.form.scale
        return slopes @ k, slopes.mT @ q, (weights * factors).mT @ grad
    return output if call.form.empty_is_zero else output.masked_fill(is_empty, math.nan), total.squeeze(-1)


def _scores(call: Call, products: Tensor) -> Tensor:
    bound = call.bound()
    sides = [x.expand(products.shape) for x in call.sides]
    (scores,) = evaluate(bound.writing(bound.epilogue.outputs, [products.dtype]), products, sides)
    if not call.form.is_causal:
        return scores
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)


def _dropout_factors(call: Call, scores: Tensor) -> Tensor | float:
    if not call.form.dropout:
        return 1.0
    kept = uniform(call.seed, 1, scores.numel()).view(scores.shape) > call.form.dropout
    return kept.to(scores.dtype) / (1 - call.form.dropout)
