"""The dtype eager PyTorch would give each step. Steps run in fp32; this decides how results are stored."""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from fusepass.epilogue.expr import Expr, fold
from fusepass.epilogue.primitives import CASTS, COMPARISONS, LOGIC

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Type(NamedTuple):
    dtype: torch.dtype
    # PyTorch's promotion ranks: a tensor with dimensions (2) beats a 0-d one (1), which beats a number (0).
    rank: int = 2


NUMBER = Type(torch.float32, 0)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def type_of(tensor: torch.Tensor) -> Type:
    return Type(tensor.dtype, 2 if tensor.dim() else 1)


def promote(types: Iterable[Type]) -> Type:
    types = list(types)
    floats = [each for each in types if each.dtype.is_floating_point] or [NUMBER]
    top = max(each.rank for each in floats)
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in floats if each.rank == top))
    return Type(dtype, max(each.rank for each in types))


def step_type(op: str, args: list[Type]) -> Type:
    rank = max(arg.rank for arg in args)
    if op in COMPARISONS or op in LOGIC:
        return Type(torch.bool, rank)
    if op in CASTS:
        return Type(CASTS[op], rank)
    if op in ("bias", "relu_grad", "activation", "slope"):
        args = args[:1]
    if op == "type_as":
        args = args[1:]
    return Type(promote(args).dtype, rank)


def infer(roots: Iterable[Expr], known: Mapping[Expr, Type]) -> dict[Expr, Type]:
    """The type of everything under the roots, given those of the inputs."""

    def visit(expr: Expr, args: list[Type]) -> Type:
        if expr.op == "input":
            return known[expr]
        return step_type(expr.op, args) if args else NUMBER

    return fold(roots, visit)
