"""An epilogue: what to compute from a product's accumulator, and what to write."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fusepass.epilogue.expr import ACC2, ACCS, Expr, const, inputs, leaf, side, substitute, walk
from fusepass.epilogue.int8 import Int8
from fusepass.epilogue.kinds import (
    COLUMN,
    DEPTH_ENDS,
    INDICES,
    LABELS,
    LEFT,
    OF_WEIGHTS,
    ROW,
    ROW_ENDS,
    ROW_REDUCTIONS,
    ROWSUM,
    SOFTMAXES,
    OutputKind,
    SideKind,
)

T = TypeVar("T")

MAX_STEPS = 128
MAX_SIDES = 16
MAX_OUTPUTS = 6
# An epilogue with row reductions may be larger: it writes no tile for them, and runs a stage at a time.
MAX_STEPS_OF_LOSS, MAX_OUTPUTS_OF_LOSS = 512, 32
# What the steps see in a row or class that a loss does not read. No usual step has a pole there.
PADDING = 1.0


def result(index: int) -> Expr:
    """The value that the row reduction at this position of the outputs has for the row."""
    return leaf(f"r{index}")


class Output(NamedTuple):
    kind: OutputKind
    value: Expr


@dataclass(frozen=True)
class Epilogue:
    """Holds no dtypes: like an ATen op, it takes them from its arguments (see `bind`)."""

    sides: tuple[SideKind, ...]
    outputs: tuple[Output, ...]
    # Off in graphs whose dtypes a compiler has already settled.
    autocast: bool = True
    # The outputs that are the right half of a result of 2 N columns. The output before each is its left half.
    joined: tuple[int, ...] = ()
    interleaved: bool = False  # whether the halves take every other column, and do not lie side by side
    int8: Int8 | None = None

    @property
    def is_integer(self) -> bool:
        """Whether it multiplies int8 by int8."""
        return self.int8 is not None and self.int8.is_integer

    @property
    def prologue(self) -> tuple[Expr, ...]:
        return self.int8.prologue if self.int8 else ()

    @property
    def row_values(self) -> list[Expr]:
        return self.int8.row_values if self.int8 else []

    def outputs_with(self, replacements: Mapping[Expr, Expr]) -> tuple[Output, ...]:
        return tuple(Output(kind, substitute(value, replacements)) for kind, value in self.outputs)

    def after_prologue(self) -> "Epilogue":
        """For an `a` that has been quantised. It takes the row values after its own side inputs."""
        if not self.prologue:
            return self
        names = {value: side(index) for index, value in enumerate(self.row_values, len(self.sides))}
        outputs = self.outputs_with(names)
        sides = self.sides + (COLUMN,) * len(names)
        return dataclasses.replace(self, sides=sides, outputs=outputs, int8=Int8(is_integer=True))

    def scales_of(self, weight: int) -> list[int]:
        """The side inputs that hold this weight's scales and zero points, as far as it has them."""
        return [at for kind in OF_WEIGHTS for at in self.sides_of(kind)[weight : weight + 1]]

    @property
    def results(self) -> list[range]:
        """For each tensor that the op returns, the outputs that make it up."""
        firsts = (index for index in range(len(self.outputs)) if index not in self.joined)
        return [range(index, index + 1 + (index + 1 in self.joined)) for index in firsts]

    @property
    def is_gated(self) -> bool:
        return ACC2 in walk(self.values)

    @property
    def reduces_rows(self) -> bool:
        return any(output.kind in ROW_REDUCTIONS for output in self.outputs)

    @functools.cached_property
    def has_stages(self) -> bool:
        """Whether a row reduction reads an earlier one. Kernels run such an epilogue only in `stages`."""
        return bool(self.results_read(self.values))

    def results_read(self, values: list[Expr]) -> list[int]:
        read = inputs(values)
        return [index for index in range(len(self.outputs)) if result(index) in read]

    @property
    def has_softmax(self) -> bool:
        return any(output.kind in SOFTMAXES for output in self.outputs)

    @property
    def needs_whole_rows(self) -> bool:
        return self.reduces_rows or self.has_softmax

    def positions(self, *kinds: OutputKind) -> list[int]:
        """Of the outputs of these kinds."""
        return [index for index, output in enumerate(self.outputs) if output.kind in kinds]

    def sides_of(self, *kinds: SideKind) -> list[int]:
        return [index for index, kind in enumerate(self.sides) if kind in kinds]

    def find(self, kind: SideKind, sides: Sequence[T]) -> T | None:
        """The side input of a kind that occurs at most once."""
        return sides[self.sides.index(kind)] if kind in self.sides else None

    def sides_for(self, values: Iterable[Expr]) -> list[int]:
        """The side inputs that it takes to compute these values."""
        read = inputs(values)
        found = [index for index in range(len(self.sides)) if side(index) in read]
        rights = [index + 1 for index in found if self.sides[index] is LEFT]
        return sorted([*found, *rights, *self.sides_of(*INDICES, *OF_WEIGHTS)])

    def reading(self, kept: Sequence[int], kinds: Sequence[SideKind] | None = None) -> "Epilogue":
        """With only these of its side inputs, which may change their kinds."""
        names = {side(old): side(new) for new, old in enumerate(kept)}
        outputs = self.outputs_with(names)
        return dataclasses.replace(
            self, sides=tuple(kinds or (self.sides[at] for at in kept)), outputs=outputs
        )

    @property
    def accumulators(self) -> list[Expr]:
        """The values that a kernel multiplies out."""
        return [*ACCS, *map(side, self.sides_of(LEFT))]

    @property
    def has_ends(self) -> bool:
        return ROW_ENDS in self.sides or DEPTH_ENDS in self.sides

    @property
    def is_plain(self) -> bool:
        """Whether `a @ b`, or that and `a @ c`, is all that it multiplies."""
        return not self.sides_of(LEFT, *INDICES)

    def linear(self, acc: Expr) -> Expr:
        """What `linear` would have written: the product, with its bias if nothing reads it without."""
        readers = [expr for expr in walk(self.values) if acc in expr.args]
        is_biased = len(readers) == 1 and readers[0].op == "bias" and readers[0].args[0] is acc
        return readers[0] if is_biased and acc not in self.values else acc

    def is_padding(self, step: Expr) -> bool:
        """Whether this step only fills in rows or classes that a loss does not read."""
        is_masked = step.op == "where" and self.side_kinds.get(step.args[0]) in (COLUMN, ROW)
        return is_masked and step.args[2] is const(PADDING) and self.reduces_rows

    def is_pick(self, output: Output) -> bool:
        """Whether this is `rowsum where(labels, x, 0)`, to which one column of each row contributes."""
        kind, value = output
        if kind is not ROWSUM or value.op != "where":
            return False
        return self.side_kinds.get(value.args[0]) is LABELS and value.args[2] is const(0)

    @property
    def values(self) -> list[Expr]:
        return [output.value for output in self.outputs]

    @property
    def steps(self) -> list[Expr]:
        return [expr for expr in walk(self.values) if expr.args]

    @property
    def side_kinds(self) -> dict[Expr, SideKind]:
        return {side(index): kind for index, kind in enumerate(self.sides)}
