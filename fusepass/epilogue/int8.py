"""Products of int8 operands: how each operand is loaded, and what that means in ATen.

The arithmetic is always the program's own. Nothing here quantises what it did not.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusepass.epilogue.expr import Expr, fold, leaf
from fusepass.epilogue.primitives import PRIMITIVES

# What a prologue reads: an element of `a`, and the extremes of its row.
ELEMENT, ROW_MIN, ROW_MAX = PROLOGUE_INPUTS = leaf("a"), leaf("a_min"), leaf("a_max")
MAX_PROLOGUE_STEPS, MAX_ROW_VALUES = 96, 4
_AS_IN_EPILOGUES = "add", "sub", "mul", "div", "minimum", "maximum", "neg", "abs", "to_f16", "to_bf16"


# Each takes and gives fp32, and has just one right result, so that a kernel finds the same integers as eager.
PROLOGUE_STEPS: dict[str, tuple[int, Any]] = {
    **{name: (PRIMITIVES[name].arity, PRIMITIVES[name].aten) for name in _AS_IN_EPILOGUES},
    "round": (1, torch.round),
    "to_i8": (1, lambda x: x.to(torch.int8).float()),
}


def row_value(index: int) -> Expr:
    """One of the numbers that a prologue finds for each row, such as its scale."""
    return leaf(f"q{index}")


@dataclass(frozen=True)
class Int8:
    """Says that an epilogue's weights are int8."""

    # Whether `a` is int8 too. The sum is then exact in int32, and the steps see it in fp32.
    # If not, each weight stands for `(weight - zero) * scale`, rounded from fp32 to the dtype of `a`.
    is_integer: bool = False
    block: tuple[int, int] = (0, 0)  # how many places along K and along N share a scale; 0 for all of them
    # If `a` is given in floats: the value that is cast to int8, and then each `row_value`.
    prologue: tuple[Expr, ...] = ()

    @property
    def row_values(self) -> list[Expr]:
        return [row_value(index) for index in range(len(self.prologue) - 1)]

    def scale_shape(self, depth: int, columns: int) -> tuple[int, ...]:
        sizes = zip((depth, columns), self.block, strict=True)
        return tuple((size + block - 1) // block if block else 1 for size, block in sizes)


def quantised(prologue: Sequence[Expr], a: Tensor) -> list[Tensor]:
    """`a` in int8, and then each row value."""
    a = a.float()
    given = {ELEMENT: a, ROW_MIN: a.amin(-1, keepdim=True), ROW_MAX: a.amax(-1, keepdim=True)}

    def visit(expr: Expr, args: list[Tensor]) -> Tensor:
        if expr.op == "const":
            return a.new_full((), expr.value)
        return PROLOGUE_STEPS[expr.op][1](*args) if args else given[expr]

    values = fold(prologue, visit)
    return [values[prologue[0]].to(torch.int8), *(values[each] for each in prologue[1:])]


def dequantised(
    form: Int8, weight: Tensor, dtype: torch.dtype, scale: Tensor | None = None, zero: Tensor | None = None
) -> Tensor:
    if scale is None:
        return weight.to(dtype)

    def spread(x: Tensor) -> Tensor:
        for dim, block in enumerate(form.block):
            x = x.repeat_interleave(block, dim).narrow(dim, 0, weight.shape[dim]) if block > 1 else x
        return x.to(wide)

    wide = torch.promote_types(scale.dtype, torch.float32)
    return ((weight.to(wide) if zero is None else weight.to(wide) - spread(zero)) * spread(scale)).to(dtype)
