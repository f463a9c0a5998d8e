"""Runs an epilogue with ATen ops. This is the meaning that every kernel is held to."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from fusepass.epilogue.bind import Bound, round_to, side_shape
from fusepass.epilogue.expr import ACC, Expr, side, walk
from fusepass.epilogue.primitives import PRIMITIVES, expand


def evaluate_product(
    bound: Bound, a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, ...]:
    wide = torch.promote_types(a.dtype, torch.float32)
    return evaluate(bound, a.to(wide) @ b.to(wide), sides)


def evaluate(bound: Bound, acc: torch.Tensor, sides: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The outputs for a finished product `acc` of shape [..., N]."""
    rows, columns = math.prod(acc.shape[:-1]), acc.shape[-1]
    wide = torch.float64 if torch.float64 in (bound.dtype, *bound.output_dtypes) else torch.float32
    known = {ACC: acc.reshape(rows, columns).to(wide)}
    for index, (kind, tensor) in enumerate(zip(bound.epilogue.sides, sides, strict=True)):
        flat = tensor.reshape(side_shape(kind, rows, columns))
        known[side(index)] = flat if flat.dtype == torch.bool else flat.to(wide)
    roots = expand(bound.epilogue.values, keep=lambda op: PRIMITIVES[op].aten is not None)
    values = _run(roots, known)

    results = []
    for index, (output, dtype) in enumerate(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)):
        tile = values[roots[index]].expand(rows, columns)
        if output.kind == "colsum":
            results.append(tile.sum(0).to(dtype))
        else:
            # An output never shares memory with an input or with another output.
            shared = roots[index].op == "input" or roots[index] in roots[:index]
            results.append(tile.reshape(acc.shape).to(dtype, copy=shared).contiguous())
    return tuple(results)


def _run(roots: list[Expr], values: dict[Expr, torch.Tensor]) -> dict[Expr, torch.Tensor]:
    like, order = values[ACC], walk(roots)
    last_reader = {arg: expr for expr in order for arg in expr.args if arg not in roots}
    for expr in order:
        if expr.op == "const":
            values[expr] = like.new_full((), round_to(expr.value, like.dtype))
        elif expr.args:
            aten = PRIMITIVES[expr.op].aten
            assert aten is not None
            values[expr] = aten(*(values[arg] for arg in expr.args))
            if expr.op == "to_f32":
                values[expr] = values[expr].to(like.dtype)
        for arg in expr.args:
            if last_reader.get(arg) is expr:
                values.pop(arg, None)  # fp32 tiles are large
    return values
