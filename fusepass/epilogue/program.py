"""An epilogue: what to compute from a product's accumulator, and what to write."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fusepass.epilogue.expr import ACC2, Expr, const, side, walk

# For a product of M rows and N columns: a row has N values, a column M, a tile M * N, a scalar one.
# Groups are G rows of N values, each shared by M / G consecutive rows: one bias for each expert, say.
# Labels name one column for each row, and read as the mask of those places.
SideKind = Literal["row", "column", "tile", "scalar", "groups", "labels"]
# A store writes an M x N tile; a colsum writes the N sums over its rows.
OutputKind = Literal[
    "store", "colsum", "rowsum", "rowmax", "rowsumexp", "rowshifted", "softmax", "log_softmax"
]
# These give one number for each row. After `rowmax x` with its result m comes `rowsumexp x`, the sum of
# exp(x - m). Next may come `rowshifted w`, the sum of w * (x - m), and then comes `rowsum w`.
ROW_REDUCTIONS = ("rowsum", "rowmax", "rowsumexp", "rowshifted")
SOFTMAXES = ("softmax", "log_softmax")

MAX_STEPS = 128
MAX_SIDES = 8
MAX_OUTPUTS = 6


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
        return reduces and {"tile", "groups"}.isdisjoint(self.sides)

    @property
    def has_softmax(self) -> bool:
        return any(output.kind in SOFTMAXES for output in self.outputs)

    @property
    def needs_whole_rows(self) -> bool:
        return self.reduces_rows or self.has_softmax

    def positions(self, *kinds: str) -> list[int]:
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
        if kind != "rowsum" or value.op != "where":
            return False
        return self.side_kinds.get(value.args[0]) == "labels" and value.args[2] is const(0)

    @property
    def values(self) -> list[Expr]:
        return [output.value for output in self.outputs]

    @property
    def steps(self) -> list[Expr]:
        return [expr for expr in walk(self.values) if expr.args]

    @property
    def side_kinds(self) -> dict[Expr, SideKind]:
        return {side(index): kind for index, kind in enumerate(self.sides)}
