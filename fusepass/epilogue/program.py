"""An epilogue: what to compute from a product's accumulator, and what to write."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from fusepass.epilogue.expr import ACC2, Expr, const, inputs, leaf, side, walk
from fusepass.epilogue.kinds import (
    GROUPS,
    LABELS,
    ROW_REDUCTIONS,
    ROWSUM,
    SOFTMAXES,
    TILE,
    OutputKind,
    SideKind,
)

MAX_STEPS = 128
MAX_SIDES = 8
MAX_OUTPUTS = 6
# An epilogue with row reductions may be larger: it writes no tile for them, and runs a stage at a time.
MAX_STEPS_OF_LOSS, MAX_OUTPUTS_OF_LOSS = 512, 32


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

    @property
    def is_by_rows(self) -> bool:
        """Whether it only reduces rows, and reads nothing that has both rows and columns."""
        reduces = all(output.kind in ROW_REDUCTIONS for output in self.outputs)
        return reduces and {TILE, GROUPS}.isdisjoint(self.sides)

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

    def linear(self, acc: Expr) -> Expr:
        """What `linear` would have written: the product, with its bias if nothing reads it without."""
        readers = [expr for expr in walk(self.values) if acc in expr.args]
        is_biased = len(readers) == 1 and readers[0].op == "bias" and readers[0].args[0] is acc
        return readers[0] if is_biased and acc not in self.values else acc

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
