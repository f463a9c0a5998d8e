"""Runs an epilogue with ATen ops. This is the meaning that every kernel is held to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from fusepass.epilogue.bind import Bound, round_to, side_shape
from fusepass.epilogue.dtypes import promote, type_of
from fusepass.epilogue.expr import ACC, ACC2, Expr, side, walk
from fusepass.epilogue.primitives import PRIMITIVES, expand
from fusepass.epilogue.program import ROW_REDUCTIONS, SOFTMAXES, Epilogue, OutputKind, SideKind


def evaluate_product(
    bound: Bound,
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    c: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    a = a.to(torch.promote_types(a.dtype, torch.float32))
    return evaluate(bound, a @ b.to(a.dtype), sides, None if c is None else a @ c.to(a.dtype))


def check_labels(epilogue: Epilogue, sides: Sequence[torch.Tensor], classes: int, at_once: bool) -> None:
    """Without `at_once` the host reads no value, and a card asserts as it does in PyTorch's own losses."""
    for labels in (x for kind, x in zip(epilogue.sides, sides, strict=True) if kind == "labels"):
        if not at_once:
            torch.empty(classes, dtype=torch.bool, device=labels.device).gather(0, labels.flatten())
        elif (wrong := labels[(labels < 0) | (labels >= classes)]).numel():
            raise IndexError(f"Target {int(wrong[0])} is out of bounds: there are {classes} classes")


def flat_side(kind: SideKind, tensor: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """A side input as a matrix that broadcasts against the flattened product."""
    if kind == "labels":
        return tensor.reshape(rows, 1) == torch.arange(columns, device=tensor.device)
    if kind != "groups":
        return tensor.reshape(side_shape(kind, rows, columns))
    groups = math.prod(tensor.shape[:-1])
    return (
        tensor.reshape(groups, 1, columns)
        .expand(-1, rows // torch.sym_max(groups, 1), -1)
        .reshape(rows, columns)
    )


def along_rows(
    kind: OutputKind, tile: torch.Tensor, logits: torch.Tensor | None = None, trains: bool = False
) -> torch.Tensor:
    """A row reduction or a softmax of a matrix. `logits` is what the last `rowmax` reduced."""
    if kind in SOFTMAXES:
        return getattr(torch, kind)(tile, -1)
    if kind == "rowsum":
        return tile.sum(-1, keepdim=True)
    # The maximum is a shift that cancels wherever it is used, so no gradient flows through it.
    if kind == "rowshifted":
        assert logits is not None
        return (tile * (logits - along_rows("rowmax", logits))).sum(-1, keepdim=True)
    maximum = tile.detach().amax(-1, keepdim=True)
    if kind == "rowmax":
        return maximum
    if not trains:
        return (tile - maximum).exp().sum(-1, keepdim=True)
    # These rows sum to NaN anyway. Kept from `exp`, one that no loss reads gets zeros as its gradient.
    shifted, is_finite = tile - maximum, maximum.isfinite()
    return shifted.where(is_finite, 0).exp().where(is_finite, shifted).sum(-1, keepdim=True)


def join(epilogue: Epilogue, outputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The op's results, from one tensor for each output."""
    return tuple(
        outputs[parts[0]] if len(parts) == 1 else torch.cat([outputs[index] for index in parts], -1)
        for parts in epilogue.results
    )


def evaluate(
    bound: Bound, acc: torch.Tensor, sides: Sequence[torch.Tensor], acc2: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """The results for finished products of shape [..., N]."""
    rows, columns = math.prod(acc.shape[:-1]), acc.shape[-1]
    wide = torch.float64 if torch.float64 in (bound.dtype, *bound.output_dtypes) else torch.float32
    products = {ACC: acc} if acc2 is None else {ACC: acc, ACC2: acc2}
    known = {name: product.reshape(rows, columns).to(wide) for name, product in products.items()}
    for index, (kind, tensor) in enumerate(zip(bound.epilogue.sides, sides, strict=True)):
        flat = flat_side(kind, tensor, rows, columns)
        known[side(index)] = flat if flat.dtype == torch.bool else flat.to(wide)
    roots = expand(bound.epilogue.values, keep=lambda op: PRIMITIVES[op].aten is not None)
    values = _run(roots, known)

    results, logits = [], None
    for index, (output, dtype) in enumerate(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)):
        tile = values[roots[index]].expand(rows, columns)
        if output.kind == "colsum":
            results.append(tile.sum(0).to(dtype))
        elif output.kind != "store":
            logits = tile if output.kind == "rowmax" else logits
            width = 1 if output.kind in ROW_REDUCTIONS else columns
            reduced = along_rows(output.kind, tile, logits, trains=torch.is_grad_enabled())
            results.append(reduced.reshape(*acc.shape[:-1], width).to(dtype))
        else:
            # An output never shares memory with an input or with another output.
            shared = roots[index].op == "input" or roots[index] in roots[:index]
            results.append(tile.reshape(acc.shape).to(dtype, copy=shared).contiguous())
    return join(bound.epilogue, results)


def run_step(step: Expr, values: Mapping[Expr, torch.Tensor]) -> torch.Tensor:
    """Constants go in as numbers, because a clamp to a tensor has another gradient at its bound."""
    primitive = PRIMITIVES[step.op]
    assert primitive.aten is not None
    count = primitive.arity - primitive.constants
    tensors = [values[arg] for arg in step.args[:count]]
    numbers = (round_to(arg.value, promote(map(type_of, tensors)).dtype) for arg in step.args[count:])
    return primitive.aten(*tensors, *numbers)


def _run(roots: list[Expr], values: dict[Expr, torch.Tensor]) -> dict[Expr, torch.Tensor]:
    like, order = values[ACC], walk(roots)
    last_reader = {arg: expr for expr in order for arg in expr.args if arg not in roots}
    for expr in order:
        if expr.op == "const":
            values[expr] = like.new_full((), round_to(expr.value, like.dtype))
        elif expr.args:
            values[expr] = run_step(expr, values)
            if expr.op == "to_f32":
                values[expr] = values[expr].to(like.dtype)
        for arg in expr.args:
            if last_reader.get(arg) is expr:
                values.pop(arg, None)  # fp32 tiles are large
    return values
