"""A problem at another size, and made-up tensors for it. No tensor of the user's is checked on or timed."""

import dataclasses
import math
from typing import NamedTuple

import torch

from fusepass.epilogue.kinds import (
    DEPTH_ENDS,
    GATHER,
    GROUPS,
    INDICES,
    LABELS,
    LEFT,
    OF_WEIGHTS,
    RIGHT,
    ROW,
    ROW_ENDS,
    SCALAR,
    SEED,
    WEIGHT_SCALE,
    SideKind,
)
from fusepass.runtime.problem import Matrix, Problem, Size, Tensors

_MOST_TIMED_BYTES = 2**29
# Below these, a smaller product would no longer behave as the large one does.
_FEWEST_GROUPS, _FEWEST_MATRICES, _SHORTEST_SIDE, _SHALLOWEST = 4, 16, 512, 1024
_DRAWN = 2**16 + 1  # drawing is slow, so a large tensor repeats this many values


class Draw(NamedTuple):
    seed: int = 0
    positive: bool = False  # whether all values are. Masks are then true.
    scale: float = 1  # of the products


# Each later one is for epilogues that the earlier ones leave constant or not finite.
DRAWS = (
    Draw(),
    Draw(1, positive=True),
    Draw(2),
    Draw(3),
    Draw(4, scale=2**7),
    Draw(5, True, 2**7),
    Draw(6, scale=2**-7),
)


def resized(problem: Problem, size: Size) -> Problem:
    """Each tensor keeps the order of its strides, their alignment, and those that are 0 or 1."""
    batch, columns, depth, int8 = size.batch, size.n, size.k, problem.bound.epilogue.int8
    height, groups = _in_groups(problem, size)
    weights = (size.groups or problem.groups) if ROW_ENDS in problem.bound.epilogue.sides else batch
    if problem.is_pointwise:
        shapes = [(1, batch * height, columns)] * len(problem.operands)
    else:
        shapes = [(batch, height, depth), *[(weights, depth, columns)] * problem.products]
    for kind, old in zip(problem.bound.epilogue.sides, problem.sides, strict=True):
        own = groups if kind is GROUPS and old.rows > 1 else old.rows
        own = old.columns if kind is LEFT else weights if kind in INDICES else own
        shape = (
            int8.scale_shape(depth, columns)
            if int8 and kind in OF_WEIGHTS
            else kind.shape(batch * height, columns, own)
        )
        shapes.append((1, shape[0], shape[1]))
    matrices, count = list(map(_laid_out, problem.inputs, shapes)), len(problem.operands)
    for at in problem.bound.epilogue.sides_of(GATHER):  # a GPU's kernel gets these contiguous
        matrices[count + at] = Matrix.dense(torch.int64, 1, batch * height)
    is_batch = batch > 1 or DEPTH_ENDS in problem.bound.epilogue.sides  # even of a single group
    shape = (batch, height, columns) if is_batch else (height, columns)
    return dataclasses.replace(
        problem,
        shape=shape,
        operands=tuple(matrices[:count]),
        sides=tuple(matrices[count:]),
        copied=(),
        gathered_from=None,
        checks_indices=False,
    )


def _in_groups(problem: Problem, size: Size) -> tuple[int, int]:
    """The rows of one matrix, and how many groups of rows there are."""
    sides = zip(problem.bound.epilogue.sides, problem.sides, strict=True)
    groups, height = max((x.rows for kind, x in sides if kind is GROUPS), default=1), size.rows // size.batch
    if (size.rows, size.batch) == (problem.rows, problem.batch):
        return height, groups
    if problem.batch % groups == 0:
        return height, size.batch
    # Two groups in each matrix. As before, they do or do not end where a tile does.
    step = math.gcd(problem.rows // groups, 256)
    return 2 * step * (height // (2 * step) | 1), 2 * size.batch


def _laid_out(old: Matrix, shape: tuple[int, ...]) -> Matrix:
    before = old.batch_stride, old.row_stride, old.column_stride
    strides, reach = [0, 0, 0], 1
    for dim in sorted(range(3), key=before.__getitem__):
        if before[dim] and shape[dim] > 1:
            stride = max(reach, min(before[dim], 2))
            while math.gcd(stride, 16) != math.gcd(before[dim], 16):
                stride += 1
            strides[dim], reach = stride, stride * shape[dim]
    return Matrix(old.dtype, shape[1], shape[2], strides[1], strides[2], old.aligned, shape[0], strides[0])


def for_timing(problem: Problem, most_work: int) -> Problem:
    """The problem, halved until it takes little time and memory."""
    size, smaller = problem.size, resized(problem, problem.size)
    while _work(size) * problem.products > most_work or bytes_of(smaller) > _MOST_TIMED_BYTES:
        if size == (size := _halved(size)):
            break
        smaller = resized(problem, size)
    return smaller


def _work(size: Size) -> int:
    return size.rows * size.n * size.k // (size.batch if size.groups else 1)


def _halved(size: Size) -> Size:
    height = size.rows // size.batch
    if size.groups >= 2 * _FEWEST_GROUPS:  # each keeps its size
        groups = size.groups // 2
        if size.batch > 1:
            return size._replace(rows=groups * height, batch=groups, k=size.k // 2, groups=groups)
        return size._replace(rows=height // 2, groups=groups)
    if size.batch >= 2 * _FEWEST_MATRICES:
        return size._replace(rows=size.batch // 2 * height, batch=size.batch // 2)
    if height >= max(size.n, 2 * _SHORTEST_SIDE):
        return size._replace(rows=size.batch * _half(height))
    if size.n >= 2 * _SHORTEST_SIDE:
        return size._replace(n=_half(size.n))
    return size._replace(k=_half(size.k)) if size.k >= 2 * _SHALLOWEST else size


def _half(count: int) -> int:
    """It ends as far into a tile as the whole does."""
    return count - count // 512 * 256


def bytes_of(problem: Problem) -> int:
    """Of the inputs, and roughly of what the most wasteful algorithm writes."""
    read = sum(_reach(matrix) * matrix.dtype.itemsize for matrix in problem.inputs)
    return read + 4 * problem.rows * problem.n * (problem.products + 1)


def inputs(problem: Problem, draw: Draw = DRAWS[0]) -> Tensors:
    """Random tensors with the problem's strides, in the order that a plan takes them."""
    generator, device, positive = torch.Generator().manual_seed(draw.seed), problem.device, draw.positive
    kinds = [None] * len(problem.operands) + list(problem.bound.epilogue.sides)
    tensors = []
    for index, (kind, matrix) in enumerate(zip(kinds, problem.inputs, strict=True)):
        if kind in INDICES:
            tensors.append(_indices(problem, kind, matrix, generator))
            continue
        count = min(_reach(matrix), _DRAWN)
        if kind in (LABELS, SEED):
            limit = problem.n if kind is LABELS else 2**63 - 1
            values = torch.randint(limit, (count,), generator=generator, device="cpu")
        elif matrix.dtype == torch.int8:
            values = torch.randint(0 if positive else -128, 128, (count,), generator=generator, device="cpu")
        else:
            values = torch.randn(count, generator=generator, dtype=torch.float32, device="cpu")
            values = (values.abs() if positive else values) * _deviation(problem, index, kind, draw)
            if problem.tf32 and (kind in (None, LEFT, RIGHT)):
                values = values.half()  # TF32 then loses nothing
            values = values > 0 if matrix.dtype == torch.bool else values
        x = _spread(values.to(device, matrix.dtype), matrix)
        # A single group is still a batch of weights.
        is_batch = kind is None and (DEPTH_ENDS in kinds or (index > 0 and ROW_ENDS in kinds))
        tensors.append(x if is_batch else x.squeeze(0))
    return tuple(tensors)


def _deviation(problem: Problem, index: int, kind: SideKind | None, draw: Draw) -> float:
    """Each product comes out near 1. With int8 weights that is up to the scales, which are probably these."""
    if not index:
        return draw.scale
    depth = problem.inputs[index].rows if kind is RIGHT else problem.k
    terms, epilogue = depth if draw.positive else math.sqrt(depth), problem.bound.epilogue
    if epilogue.int8 and kind in ((WEIGHT_SCALE,) if WEIGHT_SCALE in epilogue.sides else (ROW, SCALAR)):
        return 1 / (64 * terms * (64 if problem.operands[0].dtype == torch.int8 else 1))
    return 1 / terms if kind is RIGHT or (kind is None and not problem.is_pointwise) else 1


def _indices(problem: Problem, kind: SideKind, matrix: Matrix, generator: torch.Generator) -> torch.Tensor:
    if kind is GATHER:
        return torch.randint(problem.rows, (problem.rows,), generator=generator, device="cpu").to(
            problem.device
        )
    # The groups are uneven, the first of several is empty, and the last of several places is in none.
    shares = torch.rand(matrix.columns, generator=generator, dtype=torch.float32, device="cpu") + 0.5
    shares[0] *= matrix.columns < 3
    sums, places = shares.cumsum(0), problem.rows if kind is ROW_ENDS else problem.k
    ends = sums / sums[-1] * max(places - 1, 1)
    laid_out = _spread(torch.zeros(1, dtype=torch.int32, device=problem.device), matrix)[0, 0]
    # With a stride of 0, all are one.
    laid_out[: None if matrix.column_stride else 1].copy_(ends if matrix.column_stride else ends[-1])
    return laid_out


def _spread(values: torch.Tensor, matrix: Matrix) -> torch.Tensor:
    memory = values.repeat(-(-_reach(matrix) // len(values)))
    shape = matrix.batch, matrix.rows, matrix.columns
    strides = matrix.batch_stride, matrix.row_stride, matrix.column_stride
    return memory.as_strided(shape, strides, int(not matrix.aligned))


def _reach(matrix: Matrix) -> int:
    """The elements from an aligned address to its end."""
    steps = (matrix.batch - 1) * matrix.batch_stride + (matrix.rows - 1) * matrix.row_stride
    return (not matrix.aligned) + steps + (matrix.columns - 1) * matrix.column_stride + 1
