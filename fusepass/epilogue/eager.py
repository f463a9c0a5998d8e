"""A fused product as a model would write it: each step in its own dtype, the bias inside the product."""

import functools
import math
from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fusepass.epilogue.bind import round_to
from fusepass.epilogue.dtypes import step_type, type_of
from fusepass.epilogue.evaluate import join, run_step
from fusepass.epilogue.expr import ACC, ACCS, Expr, leaf, substitute, walk
from fusepass.epilogue.kinds import DEPTH_ENDS, ROW, ROW_ENDS, SCALAR, STORE
from fusepass.epilogue.primitives import CASTS, PRIMITIVES, activation_of, expand, is_gradient, is_slope
from fusepass.epilogue.products import check_ends, loaded, multiply, side_values
from fusepass.epilogue.program import Epilogue, result

_GELU_FORMS = {"gelu_slope": "none", "gelu_tanh_slope": "tanh"}


def as_eager(epilogue: Epilogue, a: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """`tensors` are the weights, then the side inputs."""
    count = 1 + epilogue.is_gated
    a, factors, given = loaded(epilogue, a, tensors[:count], tensors[count:])
    epilogue, weights = epilogue.after_prologue(), dict(zip(ACCS, factors, strict=False))
    sides = dict(zip(epilogue.side_kinds, given, strict=True))
    for at in epilogue.sides_of(ROW_ENDS, DEPTH_ENDS):
        check_ends(given[at])
    rows, columns = math.prod(a.shape[:-1]), weights[ACC].shape[-1]
    batched = weights[ACC].dim() > 2
    left = a if batched else _reshaped(a, (rows, a.shape[-1]))
    values = {
        acc: _reshaped(multiply(epilogue, left, b, given), (rows, columns)) for acc, b in weights.items()
    }
    values |= side_values(epilogue, given, rows, columns)
    # These broadcast as they are, and one without dimensions has less say in a step's dtype.
    values |= {
        name: x for name, x in sides.items() if x.dim() < 2 and epilogue.side_kinds[name] in (ROW, SCALAR)
    }

    def computed(value: Expr) -> torch.Tensor:
        for expr in (each for each in walk([value]) if each not in values):
            if expr.op == "bias" and expr.args[0] in weights and not (batched or epilogue.is_integer):
                values[expr] = torch.addmm(values[expr.args[1]].to(a.dtype), left, weights[expr.args[0]])
            else:
                values[expr] = _compute(expr, values)
        return values[value]

    @functools.cache
    def wide(value: Expr) -> torch.Tensor:
        """A copy, because autograd keeps what is reduced, and the program may overwrite stored logits."""
        return values[value].to(torch.float32, copy=True).expand(rows, columns)

    outputs = []
    for index, output in enumerate(epilogue.outputs):
        kind, tile = output.kind, computed(output.value)
        if epilogue.is_pick(output):  # gather also checks the labels' range
            labels, value, _ = output.value.args
            tile = wide(value).gather(1, _reshaped(sides[labels], (rows, 1)))
        else:
            tile = kind.compute(tile if kind.has_columns else wide(output.value))
        values[result(index)] = tile
        tile = tile.clone() if kind is STORE and epilogue.outputs.count(output) > 1 else tile
        outputs.append(_reshaped(tile.contiguous(), kind.shape((*a.shape[:-1], columns))))
    return join(epilogue, outputs)


def _compute(expr: Expr, values: dict[Expr, torch.Tensor]) -> torch.Tensor:
    if expr.op == "const":
        return torch.scalar_tensor(round_to(expr.value, torch.float32), device=values[ACC].device)
    args = [values[arg] for arg in expr.args]
    if expr.op in CASTS:
        # A recognised activation took in the cast before it, and must not be rounded before this one.
        return (_unrounded(expr.args[0], values) if activation_of(expr.args[0]) else args[0]).to(
            CASTS[expr.op]
        )
    if expr.op == "bias":
        return args[0] + args[1].to(args[0].dtype)
    if expr.op == "type_as":
        return args[0].to(args[1].dtype)
    if is_gradient(expr) and (slope := expr.args[1]).op in _GELU_FORMS:
        return torch.ops.aten.gelu_backward(args[0], values[slope.args[0]], approximate=_GELU_FORMS[slope.op])
    if PRIMITIVES[expr.op].aten:
        return run_step(expr, values)
    dtype = step_type(expr.op, [type_of(arg) for arg in args]).dtype
    return _unrounded(expr, values).to(dtype)


def _unrounded(expr: Expr, values: dict[Expr, torch.Tensor]) -> torch.Tensor:
    """An activation, a slope or a gradient, in fp32 throughout."""
    given = expr.args[1:] if expr.op in ("activation", "slope") else expr.args
    names = {arg: leaf(index) for index, arg in enumerate(given) if arg.op != "const"}
    wide = {ACC: values[ACC]}
    for arg, name in names.items():
        wide[name] = _unrounded(arg, values) if is_slope(arg) else values[arg].float()
    (root,) = expand([substitute(expr, names)], keep=lambda op: PRIMITIVES[op].aten is not None)
    for step in walk([root]):
        if step.op != "input":
            wide[step] = _compute(step, wide)
        elif step not in wide:
            wide[step] = values[step]
    return wide[root]


def _reshaped(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return (
        tensor if statically_known_true(sym_eq(tuple(tensor.shape), tuple(shape))) else tensor.reshape(shape)
    )
