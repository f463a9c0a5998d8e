"""From the gradient of a product to those of its operands."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusepass._compat._torch import are_plain
from fusepass.epilogue.expr import ACC, call
from fusepass.epilogue.int8 import Int8
from fusepass.epilogue.kinds import STORE
from fusepass.epilogue.products import as_rows
from fusepass.epilogue.program import Epilogue, Output
from fusepass.epilogue.text import to_text
from fusepass.ops.gemm import run_fused
from fusepass.ops.gradients import is_differentiated
from fusepass.runtime import launch
from fusepass.runtime.problem import Optionals

_BY_ROWS = "v4; s0: row_ends; store acc"
_UNROUNDED_BY_ROWS = "v4; s0: row_ends; t0 = to_f32(acc); store t0"
_ADDED_BY_ROWS = "v4; s0: row_ends; s1: tile; t0 = add(acc, s1); store t0"
BY_DEPTH = "v4; s0: depth_ends; store acc"


def kernels_may_read(*tensors: Tensor) -> bool:
    return are_plain(tensors) and not is_differentiated(tensors)


def input_gradient(grads: Optionals, weights: Optionals, ends: Tensor | None = None) -> Tensor | None:
    terms = [(g, w.mT) for g, w in zip(grads, weights, strict=True) if g is not None and w is not None]
    if not terms:
        return None
    (g, w), (g2, w2) = terms[0], terms[-1]
    if len(terms) == 1:
        return _product(g, w) if ends is None else run_fused((g, w), [ends], _BY_ROWS)[0]
    # The two may cancel, and eager rounds only their sum if the weights are the halves of one.
    if ends is not None:
        (first,) = run_fused((g, w), [ends], _UNROUNDED_BY_ROWS if g.dtype.itemsize == 2 else _BY_ROWS)
        return run_fused((g2, w2), [ends, first], _ADDED_BY_ROWS)[0].to(g.dtype)
    if w.dim() == 2 and kernels_may_read(g, w, g2, w2):
        total = launch.wide_product(as_rows(g2), w2, launch.wide_product(as_rows(g), w))
        return total.to(g.dtype).view(*g.shape[:-1], w.shape[1])
    return _product(torch.cat([g, g2], -1), torch.cat([w, w2], -2))


def through_int8_weights(
    epilogue: Epilogue, grads: Optionals, weights: Optionals, sides: Sequence[Tensor]
) -> Tensor | None:
    """The input's gradient. These products also widen each weight as they read it."""
    assert epilogue.int8 is not None
    terms = [
        (at, g, w)
        for at, (g, w) in enumerate(zip(grads, weights, strict=True))
        if not (g is None or w is None)
    ]
    form, value = Int8(block=epilogue.int8.block[::-1]), call("to_f32", ACC) if len(terms) > 1 else ACC
    found: list[Tensor] = []
    for index, grad, weight in terms:
        own = epilogue.scales_of(index)
        bare = Epilogue(tuple(epilogue.sides[at] for at in own), (Output(STORE, value),), False, int8=form)
        found += run_fused((grad, weight.mT), [sides[at].mT for at in own], to_text(bare))
    return functools.reduce(torch.add, found).to(terms[0][1].dtype) if terms else None


def weight_gradient(grad: Tensor, a: Tensor, batched: bool = False, ends: Tensor | None = None) -> Tensor:
    """Unless batched, it is transposed like Linear's weight, so that autograd need not copy it."""
    if ends is not None:
        operands = [x.expand(ends.shape[0], *x.shape) for x in (grad.t(), a)]
        return run_fused(operands, [ends], BY_DEPTH)[0].mT
    return _product(a.mT, grad) if batched else _product(as_rows(grad).t(), as_rows(a)).t()


def _product(a: Tensor, b: Tensor) -> Tensor:
    return launch.multiply(a, b) if kernels_may_read(a, b) else a @ b
