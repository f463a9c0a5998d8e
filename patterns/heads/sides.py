"""The side inputs of a loss that no node holds as the fused op needs them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fusepass.engine.nodes import val
from fusepass.engine.pattern import Emit
from fusepass.epilogue.dtypes import Type, type_of
from fusepass.epilogue.program import PADDING
from fusepass.patterns.aten.sizes import Sizes
from fusepass.patterns.heads.rows import Moves, emit_moved
from fusepass.patterns.region.sides import Derived


class Emitter(NamedTuple):
    """Adds nodes around one fused product."""

    a: Node
    weight: Node  # [K, N]
    sizes: Sizes
    emit: Emit
    traced: Callable[..., Node]  # takes a function of tensors, then their nodes


@dataclass(frozen=True)
class PerRow(Derived):
    """A value for each row of the product, from those that `parts` have for the rows after their moves.

    Parts without a node make the mask of their rows.
    """

    parts: tuple[tuple[Moves, Any], ...]
    prepare: Callable[..., Tensor] | None = None  # takes the tensor and the product's weight

    @property
    def nodes(self) -> list[Node]:
        return [node for _, node in self.parts if node]

    @property
    def type(self) -> Type:
        is_value = self.nodes and not self.prepare  # labels count as the mask of their places
        return Type(val(self.nodes[0]).dtype if is_value else torch.bool)

    def emit(self, at: Emitter) -> Node:
        given = [at.traced(self.prepare, node, at.weight) if self.prepare else node for node in self.nodes]
        if not self.parts[0][0]:
            return at.traced(lambda x: x.reshape(-1, 1), *given)
        numbers = at.traced(_row_numbers, at.a)
        rows = [emit_moved(numbers, moves, at.sizes, at.emit) for moves, _ in self.parts]
        return at.traced(
            lambda numbers, *rest: _spread(numbers, rest[: len(rows)], rest[len(rows) :]),
            numbers,
            *rows,
            *given,
        )


def _row_numbers(a: Tensor) -> Tensor:
    return _numbers(a, math.prod(a.shape[:-1])).view(*a.shape[:-1], 1)


def _numbers(like: Tensor, count: int) -> Tensor:
    """Unlike `arange`, this is a DTensor beside one."""
    return like.new_ones(count, dtype=torch.int64).cumsum(0) - 1


def _spread(numbers: Tensor, rows: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
    def joined(parts: Any) -> Tensor:
        flat = [part.reshape(-1) for part in parts]
        return torch.cat(flat) if len(flat) > 1 else flat[0]

    places = joined(rows)
    given = (
        joined(map(Tensor.reshape_as, values, rows)) if values else torch.ones_like(places, dtype=torch.bool)
    )
    blank = given.new_full((numbers.numel(),), PADDING if given.is_floating_point() else 0)
    return blank.scatter(0, places, given).unsqueeze(1)


@dataclass(frozen=True)
class LabelsInRange:
    """Makes labels those of the product's own columns. One that is out of range stays so."""

    ignored: int | None
    classes: range | None
    on_vector: Callable[[Tensor, Tensor], Tensor] | None = None

    def __call__(self, labels: Tensor, weight: Tensor) -> Tensor:
        if self.on_vector:  # picking among the columns' numbers, the op wraps or fails just as in eager
            numbers = _numbers(labels, weight.shape[1])
            numbers = numbers[self.classes.start : self.classes.stop] if self.classes else numbers
            return self.on_vector(numbers, labels.reshape(-1))
        labels = counted_labels(labels, self.ignored)
        if self.classes is None:
            return labels
        is_inside = (labels >= 0) & (labels < len(self.classes))
        return torch.where(
            is_inside, labels + self.classes.start, torch.where(labels < 0, labels, weight.shape[1])
        )


def counted_labels(labels: Tensor, ignored: int | None) -> Tensor:
    """With 0 for those that are ignored."""
    labels = labels if labels.dtype == torch.int64 else labels.long()
    return labels if ignored is None else torch.where(labels == ignored, 0, labels)


@dataclass(frozen=True)
class PerClass(Derived):
    """A value for each column: minus its number, whether it is among the classes, or what a node has for it.

    "count" is one number, that of the columns.
    """

    value: Literal["rank", "mask", "count"] | Node
    classes: range | None = None

    @property
    def nodes(self) -> list[Node]:
        return [self.value] if isinstance(self.value, Node) else []

    @property
    def type(self) -> Type:
        if isinstance(self.value, Node):
            return type_of(val(self.value))
        return Type(torch.bool if self.value == "mask" else torch.float32)

    def emit(self, at: Emitter) -> Node:
        return at.traced(self._computed, at.weight, *self.nodes)

    def _computed(self, weight: Tensor, *given: Tensor) -> Tensor:
        columns = weight.shape[1]
        if self.value == "count":
            return weight.new_full((1,), columns, dtype=torch.float32)
        if self.value == "rank":
            return -_numbers(weight, columns).float()
        assert self.classes is not None
        x = given[0] if given else weight.new_ones(len(self.classes), dtype=torch.bool)
        padding = self.classes.start, columns - self.classes.stop
        return F.pad(x, padding, value=PADDING if x.is_floating_point() else 0)
