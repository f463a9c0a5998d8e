"""Lets autograd differentiate a backward that reads stored slopes, as `create_graph=True` asks.

A kernel wrote the slopes, so autograd takes them for constants. Their dependence on the op's inputs comes
from running the epilogue again in ATen. Their values stay the kernel's, so both passes use the same masks.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat import _torch
from fusepass.epilogue.bind import bind
from fusepass.epilogue.derivative import Source, plan_forward
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.expr import side
from fusepass.epilogue.primitives import COMPARISONS, LOGIC
from fusepass.epilogue.program import Epilogue
from fusepass.ops.gradients import savable
from fusepass.runtime.problem import Optionals


class _Aside(torch.autograd.Function):
    """Saves tensors apart from the op's own, all of which a backward unpacks at once.

    Only a second derivative reads these, so only it fetches them or minds that one was overwritten.
    """

    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor | None) -> torch.Tensor:
        ctx.save_for_backward(*map(savable, tensors))
        return torch.empty(0)


def set_aside(ctx: Any, given: Optionals, operands: Optionals) -> None:
    """`given` are a, b, c and the side inputs, and `operands` are those of the first three that are saved."""
    ctx.loose, read = _loose(ctx.epilogue, ctx.wanted, ctx.dtype)
    missing = [*(bool(ctx.loose) and x is None for x in operands), *read]
    tensors = [x if flag else None for x, flag in zip(given, missing, strict=True)]
    ctx.aside = None
    if any(x is not None for x in tensors):
        with torch.enable_grad():  # autograd saves nothing for a call that needs no gradient
            ctx.aside = _Aside.apply(torch.empty(0, requires_grad=True), *tensors)


def release(ctx: Any) -> None:
    if ctx.aside is not None:
        _torch.release_saved_tensors(ctx.aside.grad_fn)


def attached(
    ctx: Any, operands: Optionals, saved: Sequence[torch.Tensor], places: Sequence[int]
) -> list[torch.Tensor]:
    """The saved tensors as functions of the op's inputs. `places` has the result that holds each output."""
    if not ctx.loose:
        return list(saved)
    by_source = dict(zip(ctx.plan.saved, saved, strict=False))
    count = len(ctx.side_shapes)
    known = [*operands, *(by_source.get(Source("side", index)) for index in range(count))]
    if ctx.aside is not None:
        _, *aside = ctx.aside.grad_fn.saved_tensors
        known = [x if other is None else other for x, other in zip(known, aside, strict=True)]
    a, b, c, *sides = known
    assert a is not None and b is not None
    # Any value will do for a side input that no slope depends on, such as a residual.
    filled = [
        a.new_zeros((), dtype=kind.dtype).expand(shape) if x is None else x
        for x, shape, kind in zip(sides, ctx.side_shapes, ctx.side_types, strict=True)
    ]
    with torch.autocast(a.device.type, enabled=False):
        results = evaluate_product(bind(ctx.plan.epilogue, a, b, filled, c), a, b, filled, c)
    for source in ctx.loose:
        kind, at = source
        by_source[source] = _with_values(
            filled[at] if kind == "side" else results[places[at]], by_source[source]
        )
    return [*by_source.values(), *saved[len(by_source) :]]


def _with_values(x: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    x = x.clone()
    x.detach().copy_(values)
    return x


@functools.lru_cache(maxsize=256)
def _loose(
    epilogue: Epilogue, wanted: tuple[bool, ...], dtype: torch.dtype
) -> tuple[list[Source], list[bool]]:
    """What is saved without its history, and for each side input whether restoring that takes it as well."""
    plan = plan_forward(epilogue, wanted, dtype)
    values = {
        source: side(source.position) if source.kind == "side" else plan.epilogue.values[source.position]
        for source in plan.saved
        if source in plan.copied or (source.kind == "output" and source.position >= len(epilogue.outputs))
    }
    loose = {
        source: value
        for source, value in values.items()
        if (wanted[2 + source.position] if source.kind == "side" else value.op not in (*COMPARISONS, *LOGIC))
    }
    read, as_they_are = epilogue.sides_for(loose.values()) if loose else [], set(plan.saved) - set(loose)
    sides = range(len(epilogue.sides))
    return list(loose), [index in read and Source("side", index) not in as_they_are for index in sides]
