"""The products that an epilogue finishes, in ATen: with gathered rows, in groups, and side products."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass._compat._torch import (
    GROUPED_MM_DTYPES,
    are_plain,
    assert_on_device,
    grouped_mm,
    int_mm,
    is_capturing,
    is_transformed,
)
from fusepass.epilogue.expr import Expr, side
from fusepass.epilogue.int8 import dequantised, quantised
from fusepass.epilogue.kinds import DEPTH_ENDS, GATHER, LEFT, MATRIX, ROW_ENDS
from fusepass.epilogue.program import Epilogue


class BadIndices(IndexError, ValueError):
    """Labels, row numbers or offsets that are out of range. No kernel is at fault."""


def as_rows(x: Tensor) -> Tensor:
    """With its leading dimensions flattened. `reshape(-1, n)` would fail on an empty tensor."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def product_shape(epilogue: Epilogue, a: Tensor, b: Tensor, sides: Sequence[Tensor]) -> tuple[int, ...]:
    index = epilogue.find(GATHER, sides)
    return *(a.shape[:-1] if index is None else index.shape), b.shape[-1]


def product_dtype(epilogue: Epilogue, a: Tensor) -> torch.dtype:
    return torch.float32 if epilogue.is_integer else a.dtype


def loaded(
    epilogue: Epilogue, a: Tensor, weights: Sequence[Tensor], sides: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """`a` and the weights as they are multiplied, and the side inputs of `epilogue.after_prologue()`."""
    index = epilogue.find(GATHER, sides)
    a = a if index is None else a[index]
    if epilogue.int8 is None:
        return a, [x.to(a.dtype) for x in weights], list(sides)
    if epilogue.is_integer:
        a, *row_values = quantised(epilogue.prologue, a) if epilogue.prologue else [a]
        return a, list(weights), [*sides, *row_values]
    scales = ([sides[at] for at in epilogue.scales_of(index)] for index in range(len(weights)))
    floats = [dequantised(epilogue.int8, x, a.dtype, *own) for x, own in zip(weights, scales, strict=True)]
    return a, floats, list(sides)


def multiply(epilogue: Epilogue, a: Tensor, b: Tensor, sides: Sequence[Tensor]) -> Tensor:
    """The operands have been `loaded`."""
    for kind, in_groups in (ROW_ENDS, by_rows), (DEPTH_ENDS, by_depth):
        if (ends := epilogue.find(kind, sides)) is not None:
            return in_groups(a, b, ends)
    return _in_integers(a, b).float() if a.dtype == torch.int8 else a @ b


def _in_integers(a: Tensor, b: Tensor) -> Tensor:
    """A GPU's `_int_mm` refuses some sizes, and float64 is exact too."""
    rows = as_rows(a)
    misfits = rows.shape[0] <= 16, *(size % 8 != 0 for size in b.shape)
    if not a.is_cpu and any(map(statically_known_true, misfits)):
        return a.double() @ b.double()
    return int_mm(rows.contiguous(), b).view(*a.shape[:-1], b.shape[-1])


def side_values(
    epilogue: Epilogue, sides: Sequence[Tensor], rows: int, columns: int, dtype: torch.dtype | None = None
) -> dict[Expr, Tensor]:
    """What the steps see. With a `dtype`, numbers are widened to that first."""
    wide = [x.to(dtype) if dtype and x.is_floating_point() else x for x in sides]
    return {
        side(at): (x @ sides[at + 1].to(sides[at].dtype).to(x.dtype)).reshape(rows, columns)
        if kind is LEFT
        else kind.as_matrix(x, rows, columns)
        for at, (kind, x) in enumerate(zip(epilogue.sides, wide, strict=True))
        if kind.is_value
    }


def with_tiles(epilogue: Epilogue) -> tuple[Epilogue, list[int]]:
    """What follows the products once each side product is written out, and the side inputs that it reads."""
    read = [at for at, kind in enumerate(epilogue.sides) if kind.is_value]
    rest = epilogue.reading(
        read, [MATRIX if epilogue.sides[at] is LEFT else epilogue.sides[at] for at in read]
    )
    return dataclasses.replace(rest, int8=None), read


def check_ends(ends: Tensor) -> None:
    """Eager's groups would overlap, and it would write some rows twice."""
    message = "the offsets of a grouped product must not be negative, and must not go backwards"
    if not (ends.is_cpu and are_plain([ends])):
        assert_on_device((torch.nn.functional.pad(ends, (1, 0))[:-1] <= ends).all(), message)
    elif (numbers := [0, *ends.tolist()]) != sorted(numbers):
        raise BadIndices(f"{message}, as {numbers[1:]} do")


def edges(ends: Tensor, size: int) -> Tensor:
    """Where each group starts, and where the last one ends. No `ends` lead outside the operands."""
    return torch.nn.functional.pad(ends.clamp(0, size), (1, 0)).cummax(0).values


def group_masks(ends: Tensor, size: int) -> Tensor:
    """For each group, whether each of `size` places is in it."""
    at, places = edges(ends, size)[:, None], torch.arange(size, device=ends.device)
    return (at[:-1] <= places) & (places < at[1:])


def by_rows(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    rows = a.shape[0]
    suits_op = _suits_op(a.dtype, b.shape[1:])
    if _may_read(ends) and (a.is_cpu or not suits_op):
        *groups, rest = a.tensor_split(edges(ends, rows)[1:].tolist())
        return _joined_products([*groups, rest[:, :0]], [*b, b.new_zeros(0, b.shape[-1])])
    if suits_op:  # which needs no sizes on the host, and leaves the other rows unwritten
        ends = edges(ends, rows)[1:]
        inside = torch.arange(rows, device=a.device)[:, None] < ends[-1]
        b = b if b.mT.is_contiguous() else b.contiguous()
        return grouped_mm(a.where(inside, 0).contiguous(), b, ends).where(inside, 0)
    total = a.new_zeros(rows, b.shape[-1])
    for mask, weight in zip(group_masks(ends, rows)[..., None].unbind(), b.unbind(), strict=True):
        total = (a.where(mask, 0) @ weight).where(mask, total)
    return total


def by_depth(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    is_shared = are_plain([ends]) and len(ends) > 0 and a.stride(0) == b.stride(0) == 0
    if is_shared and not a.is_cpu and _suits_op(a.dtype, (a.shape[1], b.shape[2])):
        # As autograd calls it for a weight's gradient, with no size on the host. It may skip an empty group.
        at = edges(ends, a.shape[-1])
        products = grouped_mm(a[0].mT.contiguous().mT, b[0].contiguous(), at[1:])
        return products.where((at[:-1] < at[1:])[:, None, None], 0)
    if _may_read(ends) and len(ends):
        spans = list(
            enumerate(itertools.starmap(slice, itertools.pairwise(edges(ends, a.shape[-1]).tolist())))
        )
        products = _joined_products([a[g, :, span] for g, span in spans], [b[g, span] for g, span in spans])
        return products.view(*a.shape[:-1], b.shape[-1])
    masks = group_masks(ends, a.shape[-1])
    return a.where(masks[:, None], 0) @ b.where(masks[..., None], 0)


def _suits_op(dtype: torch.dtype, sizes: Sequence[int]) -> bool:
    return dtype in GROUPED_MM_DTYPES and all(statically_known_true(n % 8 == 0) for n in sizes)


def _may_read(ends: Tensor) -> bool:
    """Whether the host may wait for their values."""
    return are_plain([ends]) and not is_capturing(ends.device)


def _joined_products(lefts: list[Tensor], rights: list[Tensor]) -> Tensor:
    """One below the other. Where autograd allows, each is written in its place, which saves a third."""
    first = lefts[0], rights[0]
    if not are_plain(first) or is_transformed(first) or any(x.requires_grad for x in first):
        return torch.cat(list(map(torch.mm, lefts, rights)))
    result = lefts[0].new_empty(sum(map(len, lefts)), rights[0].shape[1])
    for left, right, part in zip(lefts, rights, result.split(list(map(len, lefts))), strict=True):
        torch.mm(left, right, out=part)
    return result
