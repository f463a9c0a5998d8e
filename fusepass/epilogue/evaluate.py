"""Runs an epilogue with ATen ops. This is the meaning that every kernel is held to."""

import math
from collections.abc import Mapping, Sequence

import torch

from fusepass._compat._torch import are_plain, assert_on_device
from fusepass.epilogue.bind import Bound, round_to
from fusepass.epilogue.dtypes import promote, type_of
from fusepass.epilogue.expr import ACC, ACC2, Expr, walk
from fusepass.epilogue.kinds import DEPTH_ENDS, LABELS, ROW_ENDS, STORE
from fusepass.epilogue.primitives import PRIMITIVES, expand
from fusepass.epilogue.products import BadIndices, check_ends, loaded, multiply, side_values
from fusepass.epilogue.program import Epilogue
from fusepass.epilogue.stages import in_stages


def evaluate_product(
    bound: Bound,
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    c: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    a, weights, sides = loaded(bound.epilogue, a, [x for x in (b, c) if x is not None], sides)
    # float64 holds every sum of int8 exactly, and unlike `_int_mm` on a GPU it takes any sizes.
    wide = torch.float64 if bound.epilogue.is_integer else torch.promote_types(a.dtype, torch.float32)
    a = a.to(wide)
    acc, *acc2 = (multiply(bound.epilogue, a, x.to(wide), sides) for x in weights)
    return evaluate(bound.after_prologue(), acc, sides, *acc2)


def check_indices(epilogue: Epilogue, sides: Sequence[torch.Tensor], classes: int) -> None:
    """For labels and offsets. Only a CPU reads them at once; a GPU asserts, as in PyTorch's own losses."""
    for at in epilogue.sides_of(ROW_ENDS, DEPTH_ENDS):
        check_ends(sides[at])
    for labels in (sides[at] for at in epilogue.sides_of(LABELS)):
        if not are_plain([labels]):  # a compiler would drop a gather that nothing reads
            assert_on_device(((labels >= 0) & (labels < classes)).all(), "a target is out of bounds")
        elif not labels.is_cpu:
            torch.empty(classes, dtype=torch.bool, device=labels.device).gather(0, labels.flatten())
        elif (wrong := labels[(labels < 0) | (labels >= classes)]).numel():
            raise BadIndices(f"Target {int(wrong[0])} is out of bounds: there are {classes} classes")


def join(epilogue: Epilogue, outputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """The op's results, from one tensor for each output."""
    return tuple(joined([outputs[at] for at in parts], epilogue.interleaved) for parts in epilogue.results)


def joined(parts: Sequence[torch.Tensor], interleaved: bool) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    return torch.stack(list(parts), -1).flatten(-2) if interleaved else torch.cat(list(parts), -1)


def half_of(x: torch.Tensor, half: int, interleaved: bool) -> torch.Tensor:
    return x[..., half::2] if interleaved else x.chunk(2, -1)[half]


def evaluate(
    bound: Bound, acc: torch.Tensor, sides: Sequence[torch.Tensor], acc2: torch.Tensor | None = None
) -> tuple[torch.Tensor, ...]:
    """The results for finished products of shape [..., N]."""
    if bound.epilogue.has_stages:
        return in_stages(
            bound.epilogue, lambda stage, read: evaluate(stage.bound(bound), acc, [*sides, *read])
        )
    rows, columns = math.prod(acc.shape[:-1]), acc.shape[-1]
    wide = torch.float64 if torch.float64 in (bound.dtype, *bound.output_dtypes) else torch.float32
    products = {ACC: acc} if acc2 is None else {ACC: acc, ACC2: acc2}
    known = {name: product.reshape(rows, columns).to(wide) for name, product in products.items()}
    known |= side_values(bound.epilogue, sides, rows, columns, wide)
    roots = expand(bound.epilogue.values, keep=lambda op: PRIMITIVES[op].aten is not None)
    values = _run(roots, known)

    results = []
    for index, ((kind, _), dtype) in enumerate(zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)):
        tile = values[roots[index]].expand(rows, columns)
        # An output never shares memory with an input or with another output.
        shared = kind is STORE and (roots[index].op == "input" or roots[index] in roots[:index])
        result = kind.compute(tile).reshape(kind.shape(acc.shape))
        results.append(result.to(dtype, copy=shared).contiguous())
    return join(bound.epilogue, results)


def run_step(step: Expr, values: Mapping[Expr, torch.Tensor]) -> torch.Tensor:
    """Constants go in as numbers, because a clamp to a tensor has another gradient at its bound."""
    primitive = PRIMITIVES[step.op]
    assert primitive.aten is not None
    count = primitive.arity - primitive.constants
    tensors = [values[arg] for arg in step.args[:count]]
    numbers = (round_to(arg.value, promote(map(type_of, tensors)).dtype) for arg in step.args[count:])
    return primitive.aten(*tensors, *numbers)


def run_steps(roots: Sequence[Expr], values: dict[Expr, torch.Tensor]) -> list[torch.Tensor]:
    """In the dtype of the first of the values."""
    roots = expand(roots, keep=lambda op: PRIMITIVES[op].aten is not None)
    found = _run(roots, dict(values))
    return [found[root] for root in roots]


def _run(roots: list[Expr], values: dict[Expr, torch.Tensor]) -> dict[Expr, torch.Tensor]:
    like, order = next(iter(values.values())), walk(roots)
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
