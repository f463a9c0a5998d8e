"""A fused product as a model would write it: each step in its own dtype, the bias inside the product."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusepass.epilogue.bind import round_to
from fusepass.epilogue.evaluate import flat_side, join
from fusepass.epilogue.expr import ACC, ACCS, Expr, walk
from fusepass.epilogue.primitives import CASTS, PRIMITIVES
from fusepass.epilogue.program import Epilogue

_GELU_FORMS = {"gelu_slope": "none", "gelu_tanh_slope": "tanh"}


def as_eager(epilogue: Epilogue, a: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """`tensors` are the weights, then the side inputs."""
    weights = dict(zip(ACCS, tensors[: 1 + epilogue.is_gated], strict=False))
    rows, columns = math.prod(a.shape[:-1]), weights[ACC].shape[-1]
    batched = weights[ACC].dim() > 2
    left = a if batched else _reshaped(a, (rows, a.shape[-1]))
    values = {acc: _reshaped(left @ weight, (rows, columns)) for acc, weight in weights.items()}
    for (name, kind), tensor in zip(epilogue.side_kinds.items(), tensors[len(weights) :], strict=True):
        broadcasts = tensor.dim() < 2 and kind in ("row", "scalar")
        values[name] = tensor if broadcasts else flat_side(kind, tensor, rows, columns)
    for expr in walk(epilogue.values):
        if expr.op == "bias" and expr.args[0] in weights and not batched:
            values[expr] = torch.addmm(values[expr.args[1]].to(a.dtype), left, weights[expr.args[0]])
        elif expr.op != "input":
            values[expr] = _compute(expr, values)

    outputs = []
    for output in epilogue.outputs:
        tile = values[output.value]
        if output.kind == "colsum":
            outputs.append(tile.sum(0))
        else:
            tile = tile.clone() if epilogue.outputs.count(output) > 1 else tile
            outputs.append(_reshaped(tile.contiguous(), (*a.shape[:-1], columns)))
    return join(epilogue, outputs)


def _compute(expr: Expr, values: dict[Expr, torch.Tensor]) -> torch.Tensor:
    if expr.op == "const":
        return torch.scalar_tensor(round_to(expr.value, torch.float32), device=values[ACC].device)
    args = [values[arg] for arg in expr.args]
    if expr.op in CASTS:
        return args[0].to(CASTS[expr.op])
    if expr.op == "bias":
        return args[0] + args[1].to(args[0].dtype)
    if expr.op.endswith("_grad") and (slope := expr.args[1]).op in _GELU_FORMS:
        return torch.ops.aten.gelu_backward(args[0], values[slope.args[0]], approximate=_GELU_FORMS[slope.op])
    if aten := PRIMITIVES[expr.op].aten:
        return aten(*args)
    formula = PRIMITIVES[expr.op].formula
    assert formula is not None
    root = formula(*expr.args)
    for step in walk([root]):
        if step not in values:
            values[step] = _compute(step, values)
    return values[root]


def _reshaped(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return (
        tensor if statically_known_true(sym_eq(tuple(tensor.shape), tuple(shape))) else tensor.reshape(shape)
    )
