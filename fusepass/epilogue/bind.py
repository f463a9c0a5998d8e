"""Fits an epilogue to the tensors of one call. The ATen evaluation and the kernels both run the result."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass.epilogue.dtypes import FLOATS, Type, infer, promote, type_of
from fusepass.epilogue.expr import ACC, ACCS, Expr, call, const, fold, inputs, rebuilt, side
from fusepass.epilogue.kinds import (
    COLSUM,
    DEPTH_ENDS,
    GATHER,
    INDICES,
    LEFT,
    OF_WEIGHTS,
    ROW_REDUCTIONS,
    STORE,
    differ,
)
from fusepass.epilogue.primitives import CAST_TO, CASTS, COMPARISONS, LOGIC
from fusepass.epilogue.products import product_dtype, product_shape
from fusepass.epilogue.program import Epilogue, Output, result
from fusepass.epilogue.text import EpilogueError


@dataclass(frozen=True)
class Bound:
    """An epilogue with its dtypes settled.

    Every value in it is fp32 or bool, with side inputs upcast as they are read. `to_f16` and `to_bf16`
    round and widen again. `to_f32` stands wherever a bool meets arithmetic, and nowhere else.
    """

    epilogue: Epilogue
    dtype: torch.dtype  # of the product's operands, or fp32 if both are int8
    side_dtypes: tuple[torch.dtype, ...]
    output_dtypes: tuple[torch.dtype, ...]

    def result_types(self, shape: Sequence[int]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that the op returns for a product of this shape."""
        firsts = ((parts[0], len(parts)) for parts in self.epilogue.results)
        return [(self.epilogue.outputs[at].kind.shape(shape, n), self.output_dtypes[at]) for at, n in firsts]

    def after_prologue(self) -> Bound:
        added = (torch.float32,) * len(self.epilogue.row_values)
        return replace(self, epilogue=self.epilogue.after_prologue(), side_dtypes=self.side_dtypes + added)

    def substituted(self, old: Expr, new: Expr) -> Bound:
        return self.writing(self.epilogue.outputs_with({old: new}), self.output_dtypes)

    def writing(self, outputs: Sequence[Output], dtypes: Sequence[torch.dtype]) -> Bound:
        epilogue = replace(self.epilogue, outputs=tuple(outputs))
        return replace(self, epilogue=epilogue, output_dtypes=tuple(dtypes))


def bind(
    epilogue: Epilogue,
    a: torch.Tensor,
    b: torch.Tensor,
    sides: Sequence[torch.Tensor],
    c: torch.Tensor | None = None,
) -> Bound:
    """Checks the arguments of a fused product, and settles its dtypes. `c` is a gated op's second weight."""
    if epilogue.is_gated != (c is not None):
        raise EpilogueError("an epilogue that reads acc2 needs gated_epilogue, and any other gemm_epilogue")
    weights = (b,) if c is None else (b, c)
    check_dense(a, *weights, *sides)
    _check_count(epilogue, sides)
    # In a compiled graph, fp32 weights stand for their casts to the 16 bits of `a`.
    narrows = not epilogue.autocast and all(is_narrowed(a.dtype, weight.dtype) for weight in weights)
    for weight in weights:
        _check_shapes(a, weight, _weight_shape(epilogue, a, b, sides))
        _check_int8(epilogue, a, weight, sides) if epilogue.int8 else _check_dtypes(a, weight, narrows)
    if epilogue.needs_whole_rows:
        _check_whole_rows(b)
    check_sides(epilogue, sides, product_shape(epilogue, a, b, sides), narrows)
    return bind_types(epilogue, product_dtype(epilogue, a), tuple(map(type_of, sides)))


def is_fast(bound: Bound) -> bool:
    """Whether a kernel may use the fast forms, whose errors only rounding to 16 bits hides."""
    outputs = zip(bound.epilogue.outputs, bound.output_dtypes, strict=True)
    # Row reductions are fp32 whatever they reduce, so they have no say. Nor has a held product.
    held = Output(STORE, ACC) if bound.epilogue.reduces_rows else None
    typed = [
        (each.kind, dtype) for each, dtype in outputs if each.kind not in ROW_REDUCTIONS and each != held
    ]
    stored = [dtype for kind, dtype in typed if kind is not COLSUM and dtype != torch.bool]
    return all(dtype.itemsize <= 2 for dtype in (bound.dtype, *(stored or [dtype for _, dtype in typed])))


def is_narrowed(left: torch.dtype, right: torch.dtype) -> bool:
    return left in (torch.bfloat16, torch.float16) and right == torch.float32


def check_dense(first: torch.Tensor, *others: torch.Tensor) -> None:
    for tensor in (first, *others):
        if tensor.device != first.device:
            raise EpilogueError(f"all tensors must be on one device, not {first.device} and {tensor.device}")
        if tensor.layout != torch.strided:
            raise EpilogueError(f"a fused product takes dense tensors, not {tensor.layout}")


def _check_count(epilogue: Epilogue, sides: Sequence[torch.Tensor]) -> None:
    if len(sides) != len(epilogue.sides):
        raise EpilogueError(f"the epilogue reads {len(epilogue.sides)} side inputs, but got {len(sides)}")


def check_sides(
    epilogue: Epilogue, sides: Sequence[torch.Tensor], shape: Sequence[int], narrows: bool = False
) -> None:
    _check_count(epilogue, sides)
    for index, (kind, tensor) in enumerate(zip(epilogue.sides, sides, strict=True)):
        if problem := kind.why_not(tensor, math.prod(shape[:-1]), shape[-1]):
            raise EpilogueError(f"side input {index} {problem}")
    for index in epilogue.sides_of(LEFT):
        left, right = sides[index : index + 2]
        _check_shapes(left, right, (*left.shape[-1:], shape[-1]))
        _check_dtypes(left, right, narrows)


def _check_whole_rows(b: torch.Tensor) -> None:
    if b.dim() > 2 or statically_known_true(b.shape[-1] == 0):
        raise EpilogueError(f"row reductions and softmax take one weight with columns, not {list(b.shape)}")


def _weight_shape(
    epilogue: Epilogue, a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]
) -> tuple[int, ...]:
    """What it must be, given `a` and the number of columns."""
    batch = a.shape[:-2] if b.dim() > 2 else ()
    for index in epilogue.sides_of(*INDICES):
        kind, wanted = epilogue.sides[index], 3 if epilogue.sides[index] is DEPTH_ENDS else 2
        if a.dim() != wanted or (kind is DEPTH_ENDS and differ(a.shape[0], sides[index].numel())):
            raise EpilogueError(
                f"{kind} of shape {list(sides[index].shape)} does not fit an `a` of {list(a.shape)}"
            )
        batch = batch if kind is GATHER else sides[index].shape
    return *batch, *a.shape[-1:], *b.shape[-1:]


def _check_shapes(a: torch.Tensor, b: torch.Tensor, wanted: Sequence[int]) -> None:
    if a.dim() < 1 or b.dim() < 2 or b.dim() != len(wanted) or any(map(differ, b.shape, wanted)):
        raise EpilogueError(
            f"cannot multiply {list(a.shape)} by {list(b.shape)}: pass [..., K] and [K, N], or a batch of "
            "[M, K] and an equal batch of [K, N], with both weights of a gated op alike"
        )


def _check_int8(epilogue: Epilogue, a: torch.Tensor, b: torch.Tensor, sides: Sequence[torch.Tensor]) -> None:
    assert epilogue.int8 is not None
    is_int8 = epilogue.is_integer and not epilogue.prologue
    if (
        b.dtype != torch.int8
        or b.dim() != 2
        or not (a.dtype == torch.int8 if is_int8 else a.is_floating_point())
    ):
        raise EpilogueError(
            f"this epilogue multiplies {'int8' if is_int8 else 'floats'} by one int8 matrix, "
            f"not {a.dtype} by {b.dtype} {list(b.shape)}"
        )
    wanted = epilogue.int8.scale_shape(*b.shape)
    for at in epilogue.sides_of(*OF_WEIGHTS):
        if sides[at].dim() != 2 or any(map(differ, sides[at].shape, wanted)):
            raise EpilogueError(
                f"side input {at} must have the shape {list(wanted)}, not {list(sides[at].shape)}"
            )


def _check_dtypes(a: torch.Tensor, b: torch.Tensor, narrows: bool) -> None:
    is_alike = a.dtype == b.dtype or (narrows and is_narrowed(a.dtype, b.dtype))
    if not is_alike or a.dtype not in (*FLOATS, torch.float64):
        raise EpilogueError(f"the operands must have one floating-point dtype, not {a.dtype} and {b.dtype}")


def step_types(epilogue: Epilogue, dtype: torch.dtype, side_types: tuple[Type, ...]) -> dict[Expr, Type]:
    """The type of each of the epilogue's values, for a product of this dtype."""
    known = dict.fromkeys(ACCS, Type(dtype)) | {side(index): each for index, each in enumerate(side_types)}
    known |= {name: Type(kind.seen_as) for name, kind in epilogue.side_kinds.items() if kind.seen_as}
    known |= dict.fromkeys(epilogue.row_values, Type(torch.float32))
    reduced = Type(torch.promote_types(dtype, torch.float32))
    known |= dict.fromkeys(map(result, range(len(epilogue.outputs))), reduced)
    return infer(epilogue.values, known)


@functools.lru_cache(maxsize=1024)
def bind_types(epilogue: Epilogue, dtype: torch.dtype, side_types: tuple[Type, ...]) -> Bound:
    types = step_types(epilogue, dtype, side_types)
    read = {name: types[name] for name in inputs(epilogue.values) if name not in epilogue.accumulators}
    settled = fold(epilogue.values, lambda expr, args: _settle(expr, args, types, read))
    outputs, dtypes = [], []
    for kind, value in epilogue.outputs:
        written, result_dtype = settled[value], types[value].dtype
        if kind is not STORE and result_dtype == torch.bool:
            raise EpilogueError(f"{kind} needs floating-point values, not bool")
        if kind in ROW_REDUCTIONS:
            result_dtype = functools.reduce(torch.promote_types, (result_dtype, dtype, torch.float32))
        if kind is STORE and written.op == CAST_TO.get(result_dtype) and written.op != "to_f32":
            written = written.args[0]  # storing rounds it anyway
        outputs.append(Output(kind, written))
        dtypes.append(result_dtype)
    side_dtypes = tuple(each.dtype for each in side_types)
    if any(dtypes[index] != dtypes[index - 1] for index in epilogue.joined):
        raise EpilogueError("the two halves of a result must have one dtype")
    return Bound(replace(epilogue, outputs=tuple(outputs), autocast=True), dtype, side_dtypes, tuple(dtypes))


def _settle(expr: Expr, args: list[Expr], types: dict[Expr, Type], read: dict[Expr, Type]) -> Expr:
    """`read` has the values that come from memory, and so are rounded already."""
    conditions = len(args) if expr.op in LOGIC else 1 if expr.op == "where" else 0
    is_bool = [types[arg].dtype == torch.bool for arg in expr.args]
    if not all(is_bool[:conditions]):
        raise EpilogueError(f"{expr.op} needs a bool condition")
    args[conditions:] = [
        call("to_f32", arg) if flag else arg
        for arg, flag in zip(args[conditions:], is_bool[conditions:], strict=True)
    ]
    if expr.op in CASTS:
        return _rounded(args[0], CASTS[expr.op], read)
    if expr.op in COMPARISONS:
        # A comparison jumps, so it must see the values that eager compares, not more precise ones.
        dtype = promote(types[arg] for arg in expr.args).dtype
        held = (_held_in(arg, dtype, types) for arg in expr.args)
        args = [_rounded(arg, each, read) for arg, each in zip(args, held, strict=True)]
    if expr.op == "relu_grad" and types[expr.args[1]].dtype == torch.float16:
        args[1] = _rounded(args[1], torch.float16, read)  # a result that underflows has shut the gate
    return rebuilt(expr, args)


def _held_in(value: Expr, common: torch.dtype, types: dict[Expr, Type]) -> torch.dtype:
    """The dtype to which eager has rounded a value by the time that it compares it in `common`."""
    own = types[value.args[0] if value.op == "to_f32" else value].dtype
    return own if own.itemsize == 2 < common.itemsize else common


def _rounded(value: Expr, dtype: torch.dtype, read: dict[Expr, Type]) -> Expr:
    if dtype.itemsize > 2 or value.op == CAST_TO[dtype]:
        return value
    if value.op == "const":
        return const(round_to(value.value, dtype))
    if value in read and read[value].dtype == dtype:
        return value
    return call(CAST_TO[dtype], value)


def round_to(number: float, dtype: torch.dtype) -> float:
    """The nearest value of a dtype. Plain arithmetic, because a tensor made while tracing has no value."""
    info = torch.finfo(dtype)
    if number == 0 or not math.isfinite(number) or dtype == torch.float64:
        return number
    spacing = math.ldexp(info.eps, math.frexp(max(abs(number), info.smallest_normal))[1] - 1)
    nearest = abs(round(number / spacing) * spacing)
    return math.copysign(math.inf if nearest > info.max else nearest, number)
