"""The sharding rule. Each mesh dimension splits one axis of the product, and all placements follow."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.fx.experimental.symbolic_shapes import guard_or_false

from fusepass._compat._torch import size_hint
from fusepass.epilogue.kinds import SEED, OutputKind
from fusepass.epilogue.program import Epilogue
from fusepass.ops.dtensor.linearity import addends

# A number is a leading dimension of `a`, and the depth is what the product sums over. None splits nothing.
Axis = int | Literal["columns", "depth"] | None
Placements = tuple[Placement, ...]


class Argument(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    placements: Placements


@dataclass(frozen=True)
class Call:
    """A fused product without its data. Shapes are those of the whole tensors."""

    epilogue: Epilogue
    operands: tuple[Argument, ...]
    sides: tuple[Argument, ...]
    mesh_shape: tuple[int, ...]

    @property
    def leading(self) -> Sequence[int]:
        return self.operands[0].shape[:-1]

    @property
    def addends(self) -> frozenset[int] | None:
        found = addends(self.epilogue)
        has_no_parts = found and any(self.sides[index].dtype == torch.bool for index in found)
        return None if has_no_parts else found


@dataclass(frozen=True)
class Split:
    """The axis that each mesh dimension splits."""

    call: Call
    axes: tuple[Axis, ...]

    @functools.cached_property
    def operands(self) -> list[Placements]:
        return [
            tuple(self._operand(index, axis) for axis in self.axes)
            for index in range(len(self.call.operands))
        ]

    @functools.cached_property
    def sides(self) -> list[Placements | None]:
        """None for a side input that no placement lines up with the rows of `a`."""
        found = ([self._side(index, axis) for axis in self.axes] for index in range(len(self.call.sides)))
        return [None if None in each else tuple(filter(None, each)) for each in found]

    @functools.cached_property
    def reduced(self) -> Split:
        """The split that is left once the product has been added up over its depth."""
        return Split(self.call, tuple(None if axis == "depth" else axis for axis in self.axes))

    def output(self, kind: OutputKind) -> Placements:
        return tuple(self._output(kind, axis) for axis in self.axes)

    def gradient(self, placements: Placements) -> Placements:
        """Ranks that hold one tensor and do different work each find a part of its gradient."""
        return tuple(
            Partial() if placement.is_replicate() and axis is not None else summed(placement)
            for placement, axis in zip(placements, self.axes, strict=True)
        )

    def _operand(self, index: int, axis: Axis) -> Placement:
        last = len(self.call.operands[index].shape) - 1
        if axis is None:
            return Replicate()
        if axis == "depth":
            return Shard(last - 1 if index else last)
        if axis == "columns":
            return Shard(last) if index else Replicate()
        return Shard(axis) if index == 0 or axis < last - 1 else Replicate()  # a weight may have a batch

    def _side(self, index: int, axis: Axis) -> Placement | None:
        kind, shape = self.call.epilogue.sides[index], self.call.sides[index].shape
        if axis is None:
            return Replicate()
        if axis == "depth":
            return Partial() if index in (self.call.addends or ()) else Replicate()
        if axis == "columns":
            return Shard(len(shape) - 1) if kind.has_columns else Replicate()
        return self._lined_up(shape[:-1], axis) if kind.has_rows else Replicate()

    def _lined_up(self, leading: Sequence[int], axis: int) -> Placement | None:
        """The placement that gives each rank the side input's values for the very rows that it has of `a`."""
        outer, size = math.prod(self.call.leading[:axis]), self.call.leading[axis]
        ranks = math.prod(n for n, each in zip(self.call.mesh_shape, self.axes, strict=True) if each == axis)
        for dim, length in enumerate(leading):
            if guard_or_false(math.prod(leading[:dim]) == outer) and (
                guard_or_false(length == size) or (_divides(ranks, length) and _divides(ranks, size))
            ):
                return Shard(dim)
        within_one_group = _divides(math.prod(leading), outer)
        return Replicate() if within_one_group else None

    def _output(self, kind: OutputKind, axis: Axis) -> Placement:
        if axis is None:
            return Replicate()
        if axis == "columns":
            return Shard(len(self.call.leading) if kind.has_rows else 0)
        return Partial() if axis == "depth" or not kind.has_rows else Shard(axis)


def summed(placement: Placement) -> Placement:
    return Replicate() if placement.is_partial() else placement


def choose_split(call: Call) -> Split:
    """On each mesh dimension, the axis for which the fewest bytes of the arguments change ranks."""
    sizes = (size for argument in (*call.operands, *call.sides) for size in argument.shape)
    is_hashable = all(isinstance(size, int) for size in sizes)
    return (_choose_split if is_hashable else _choose_split.__wrapped__)(call)


@functools.lru_cache(maxsize=1024)
def _choose_split(call: Call) -> Split:
    axes: list[Axis] = [None, *range(len(call.leading))]
    if SEED in call.epilogue.sides:  # each rank would draw the numbers of the first shard
        axes = [None]
    elif not call.epilogue.needs_whole_rows:
        axes += ["columns", "depth"]
    elif call.epilogue.reduces_rows and guard_or_false(
        call.operands[1].shape[-1] >= math.prod(call.mesh_shape) ** 2
    ):
        axes += ["columns"]  # of which each rank then has some
    chosen: tuple[Axis, ...] = ()
    for mesh_dim in range(len(call.mesh_shape)):
        rest = (None,) * (len(call.mesh_shape) - mesh_dim - 1)
        costs = [_bytes_moved(Split(call, (*chosen, axis, *rest)), mesh_dim) for axis in axes]
        chosen += (axes[costs.index(min(costs))],)
    return Split(call, chosen)


def _bytes_moved(split: Split, mesh_dim: int) -> int:
    arguments, wanted = (*split.call.operands, *split.call.sides), (*split.operands, *split.sides)
    return sum(
        (size_hint(math.prod(argument.shape)) or 1) * argument.dtype.itemsize
        for argument, placements in zip(arguments, wanted, strict=True)
        if argument.placements[mesh_dim] not in (Replicate(), placements and placements[mesh_dim])
    )


def _divides(divisor: int, number: int) -> bool:
    return guard_or_false(divisor > 0) and guard_or_false(number % divisor == 0)
