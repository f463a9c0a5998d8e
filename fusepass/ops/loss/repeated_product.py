"""Training through row reductions, whose backward computes the product again in chunks:

    gemm_epilogue_backward(a, b, side, maxima, grads, wanted, epilogue)

It is an op of its own so that a compiler keeps its chunks in turn. The first three arguments and the last are
the forward's. `maxima` are the results that `with_slopes` says to save, `grads` has one entry for each of the
forward's results, and `wanted` one for a, b and each side input. It returns the wanted gradients.

A traced step may be saved with this op in it, so its schema is part of the stored format.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat._torch import in_memory, untraced
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.row_derivative import plan_recompute, with_slopes
from fusepass.epilogue.text import parse, to_text
from fusepass.ops.gemm import LIBRARY, run_fused
from fusepass.ops.gradients import is_differentiated, savable
from fusepass.ops.snapshots import as_of_now
from fusepass.runtime.loss import ways
from fusepass.runtime.loss.gradients import Differential, empty_gradients
from fusepass.runtime.problem import Optionals, Tensors

LIBRARY.define(
    "gemm_epilogue_backward(Tensor a, Tensor b, Tensor[] side, Tensor[] maxima, Tensor?[] grads, "
    "bool[] wanted, str epilogue) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
BACKWARD = torch.ops.fusepass.gemm_epilogue_backward.default


def recomputed(text: str, a: torch.Tensor, b: torch.Tensor, sides: Tensors) -> Tensors:
    # Autograd sees the copies being made, or a second derivative would end at them.
    return RecomputedProduct.apply(text, *as_of_now(parse(text), (a, b, *sides)))


class RecomputedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, text: str, a: torch.Tensor, b: torch.Tensor, *sides: torch.Tensor) -> Tensors:
        epilogue, extended = parse(text), with_slopes(parse(text))
        results = run_fused((a, b), sides, to_text(extended.epilogue) if extended.slopes else text)
        maxima, results = [results[index] for index in extended.saved], results[: len(epilogue.outputs)]
        ctx.save_for_backward(*map(savable, (a, b, *sides)), *maxima)
        ctx.text = text
        ctx.set_materialize_grads(False)
        wanted = (any(ctx.needs_input_grad[1:3]), *ctx.needs_input_grad[3:])
        flows = _has_gradient(epilogue, wanted, a.dtype)
        ctx.mark_non_differentiable(
            *(y for y, flag in zip(results, flows, strict=True) if y.dtype == torch.bool or not flag)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        (a, b, *rest), wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        sides, maxima = rest[: len(wanted) - 2], rest[len(wanted) - 2 :]
        run = backward_in_aten if is_differentiated(grads) else BACKWARD
        found = iter(run(a, b, sides, maxima, list(grads), list(wanted), ctx.text))
        return None, *(next(found) if flag else None for flag in wanted)


@functools.lru_cache(maxsize=256)
def _has_gradient(epilogue: Epilogue, wanted: tuple[bool, ...], dtype: torch.dtype) -> list[bool]:
    """For each output, whether it depends on an input that wants a gradient."""
    places = range(len(epilogue.outputs))
    alone = (tuple(index == place for index in places) for place in places)
    return [bool(plan_recompute(epilogue, wanted, given, dtype).epilogue.outputs) for given in alone]


@untraced
def _in_chunks(
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Tensors,
    maxima: Tensors,
    grads: Optionals,
    wanted: Sequence[bool],
    text: str,
) -> list[torch.Tensor]:
    differential = Differential(parse(text), a.dtype, grads, wanted)
    return ways.backward(differential, (a, b, *sides), _by_position(maxima, text), [*map(in_memory, grads)])


def backward_in_aten(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    """Takes the op's arguments."""
    sides, maxima, grads, wanted, text = rest
    differential = Differential(parse(text), a.dtype, grads, wanted, differentiable=True)
    return differential.at_once(a, b, sides, _by_position(maxima, text), grads)


def _by_position(maxima: Tensors, text: str) -> dict[int, torch.Tensor]:
    return dict(zip(with_slopes(parse(text)).saved, maxima, strict=True))


def _allocate(a: torch.Tensor, b: torch.Tensor, *rest: Any) -> list[torch.Tensor]:
    sides, _, _, wanted, text = rest
    return empty_gradients(parse(text), (a, b, *sides), wanted)


LIBRARY.impl(BACKWARD, _in_chunks, "CompositeExplicitAutograd")
LIBRARY.impl(BACKWARD, backward_in_aten, "Batched")  # for `is_grads_batched`, which is older than torch.func
torch.library.register_fake(BACKWARD, _allocate, lib=LIBRARY)
