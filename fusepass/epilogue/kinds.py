"""The kinds of tensor that an epilogue reads and writes, beside a product of M rows and N columns.

A kind says along which of the product's two dimensions its tensor varies. Its shape, its part in a chunk,
its sharding and its gradient follow from that. A new kind is an entry here, and its load or store in each
target. The names are part of the stored format.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusepass.epilogue.philox import uniform


@dataclass(frozen=True, eq=False, repr=False)
class Kind:
    name: str
    has_rows: bool
    has_columns: bool

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return "MATRIX" if self is MATRIX else self.name.upper()  # each kind is one object


class SideKind(Kind):
    seen_as: torch.dtype | None = None  # the dtype of what the steps see, if that is not the tensor's
    is_value = True  # whether steps may read it. The others only say how to multiply.

    @property
    def fills_tile(self) -> bool:
        """Whether the steps see a value for each row and column."""
        return self.has_rows and self.has_columns

    def shape(self, rows: int, columns: int, own: int = 1) -> tuple[int, int]:
        """With the leading dimensions flattened. `own` is a size that only the tensor knows, if any."""
        return rows if self.has_rows else 1, columns if self.has_columns else 1

    def own_size(self, x: Tensor) -> int:
        return math.prod(x.shape[:-1])

    def why_not(self, x: Tensor, rows: int, columns: int) -> str | None:
        """What keeps this tensor from being of the kind. A kernel would read out of its bounds."""
        *leading, last = x.shape or (1,)
        height = math.prod(leading)
        wanted = self.shape(rows, columns, self.own_size(x))
        if differ(height, wanted[0]) or differ(last, wanted[1]):
            return f"is a {self}, and must flatten to {list(wanted)}, not {list(x.shape)}"
        return self._why_not_dtype(x.dtype)

    def _why_not_dtype(self, dtype: torch.dtype) -> str | None:
        fits = dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool)
        return None if fits else f"must be floating-point or bool, not {dtype}"

    def as_matrix(self, x: Tensor, rows: int, columns: int) -> Tensor:
        """What the steps see. It broadcasts against the flattened product."""
        return x.reshape(self.shape(rows, columns))

    def in_columns(self, x: Tensor, chunk: slice) -> Tensor:
        """The side input for a product of only these columns."""
        return x[..., chunk] if self.has_columns and x.dim() else x

    def in_rows(self, x: Tensor, chunk: slice, rows: int) -> Tensor:
        """The side input for a product of only these of its rows."""
        return x.reshape(rows, x.shape[-1] if x.dim() else 1)[chunk] if self.has_rows else x

    def gradient(self, terms: Tensor, shape: Sequence[int]) -> Tensor:
        """From the terms for each row and column, which may have been summed already where that is due."""
        return (terms if self.has_columns else terms.sum(-1)).reshape(shape)


class _Groups(SideKind):
    """G rows, each shared by M / G consecutive rows of the product: one bias for each matrix of a batch."""

    def shape(self, rows: int, columns: int, own: int = 1) -> tuple[int, int]:
        return own, columns

    def why_not(self, x: Tensor, rows: int, columns: int) -> str | None:
        groups = math.prod(x.shape[:-1])
        if differ(rows, rows // torch.sym_max(groups, 1) * groups):
            return f"has {groups} groups, which do not divide {rows} rows"
        return super().why_not(x, rows, columns)

    def as_matrix(self, x: Tensor, rows: int, columns: int) -> Tensor:
        groups = math.prod(x.shape[:-1])
        repeated = x.reshape(groups, 1, columns).expand(-1, rows // torch.sym_max(groups, 1), -1)
        return repeated.reshape(rows, columns)

    def in_rows(self, x: Tensor, chunk: slice, rows: int) -> Tensor:
        groups = torch.atleast_2d(x).flatten(0, -2)
        return groups[torch.arange(rows, device=x.device)[chunk] * len(groups) // max(rows, 1)]

    def gradient(self, terms: Tensor, shape: Sequence[int]) -> Tensor:
        groups = math.prod(shape[:-1])
        height = math.prod(terms.shape[:-1]) // torch.sym_max(groups, 1)
        return terms.reshape(groups, height, shape[-1]).sum(1).reshape(shape)


class _Labels(SideKind):
    """The number of one column for each row. The steps see the mask of those places."""

    fills_tile, seen_as = True, torch.bool

    def _why_not_dtype(self, dtype: torch.dtype) -> str | None:
        return None if dtype == torch.int64 else f"holds labels, and must be int64, not {dtype}"

    def as_matrix(self, x: Tensor, rows: int, columns: int) -> Tensor:
        return x.reshape(rows, 1) == torch.arange(columns, device=x.device)

    def in_columns(self, x: Tensor, chunk: slice) -> Tensor:
        return x - chunk.start if chunk.start else x


class _Seed(SideKind):
    """One integer. The steps see the numbers in [0, 1) that Inductor draws from it for the whole product.

    Each depends on its place in the product, so the product cannot be cut into chunks or shards.
    """

    fills_tile, seen_as = True, torch.float32

    def _why_not_dtype(self, dtype: torch.dtype) -> str | None:
        return None if dtype == torch.int64 else f"is a seed, and must be int64, not {dtype}"

    def as_matrix(self, x: Tensor, rows: int, columns: int) -> Tensor:
        return uniform(x, rows, columns)


class _Left(SideKind):
    """M x R. The steps see its product with the `right` that follows it, as in a LoRA adapter."""

    fills_tile = True

    def shape(self, rows: int, columns: int, own: int = 1) -> tuple[int, int]:
        return rows, own

    def own_size(self, x: Tensor) -> int:
        return x.shape[-1] if x.dim() else 1


class _Right(SideKind):
    """R x N."""

    is_value = False

    def shape(self, rows: int, columns: int, own: int = 1) -> tuple[int, int]:
        return own, columns


@dataclass(frozen=True, eq=False, repr=False)
class _Indices(SideKind):
    """A vector of places in the operands."""

    dtype: torch.dtype
    is_value = False

    def shape(self, rows: int, columns: int, own: int = 1) -> tuple[int, int]:
        return 1, rows if self.has_rows else own

    def own_size(self, x: Tensor) -> int:
        return x.shape[0]

    def why_not(self, x: Tensor, rows: int, columns: int) -> str | None:
        fits = x.dim() == 1 and x.dtype == self.dtype
        return None if fits else f"holds {self}, and must be a vector of {self.dtype}"

    def in_rows(self, x: Tensor, chunk: slice, rows: int) -> Tensor:
        return x[chunk] if self.has_rows else x


class _OfWeight(SideKind):
    """One number for each block of an int8 weight. `bind` checks its shape against the weight's."""

    is_value = False

    def why_not(self, x: Tensor, rows: int, columns: int) -> str | None:
        if self is WEIGHT_ZERO:
            return None if x.dtype == torch.int8 else f"holds zero points, and must be int8, not {x.dtype}"
        return None if x.is_floating_point() else f"holds scales, and must be floating-point, not {x.dtype}"


SCALAR = SideKind("scalar", has_rows=False, has_columns=False)
ROW = SideKind("row", has_rows=False, has_columns=True)
COLUMN = SideKind("column", has_rows=True, has_columns=False)
MATRIX = SideKind("tile", has_rows=True, has_columns=True)  # stored text calls it a tile
GROUPS = _Groups("groups", has_rows=True, has_columns=True)
LABELS = _Labels("labels", has_rows=True, has_columns=False)
SEED = _Seed("seed", has_rows=False, has_columns=False)
LEFT = _Left("left", has_rows=True, has_columns=False)
RIGHT = _Right("right", has_rows=False, has_columns=True)
# The product's row i is that of `a[gather[i]]`.
GATHER = _Indices("gather", True, False, torch.int64)
# Where each group ends. A group of rows has its own weight, and a matrix of a batch its own part of K.
ROW_ENDS = _Indices("row_ends", False, False, torch.int32)
DEPTH_ENDS = _Indices("depth_ends", False, False, torch.int32)
INDICES = GATHER, ROW_ENDS, DEPTH_ENDS
# The first of each belongs to the first weight, and in a gated op the second to the second.
WEIGHT_SCALE = _OfWeight("weight_scale", has_rows=False, has_columns=False)
WEIGHT_ZERO = _OfWeight("weight_zero", has_rows=False, has_columns=False)
OF_WEIGHTS = WEIGHT_SCALE, WEIGHT_ZERO
SIDE_KINDS = {
    kind.name: kind
    for kind in (SCALAR, ROW, COLUMN, MATRIX, GROUPS, LABELS, SEED, LEFT, RIGHT, *INDICES, *OF_WEIGHTS)
}


@dataclass(frozen=True, eq=False, repr=False)
class OutputKind(Kind):
    compute: Callable[[Tensor], Tensor]  # its meaning in ATen, for the value as a matrix

    def shape(self, product: Sequence[int], halves: int = 1) -> tuple[int, ...]:
        return *(product[:-1] if self.has_rows else ()), product[-1] * halves if self.has_columns else 1

    @property
    def gradient_kind(self) -> SideKind:
        """How the result's gradient lines up with the product."""
        return MATRIX if self.has_rows and self.has_columns else COLUMN if self.has_rows else ROW


def _maximum(x: Tensor) -> Tensor:
    return x.detach().amax(-1, keepdim=True)  # a shift that cancels wherever it is used has no gradient


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _sum_of_exp(x: Tensor) -> Tensor:
    # A row whose maximum is not finite sums to NaN anyway. Kept from `exp`, it gets zeros as its gradient
    # if no loss reads it.
    maximum = _maximum(x)
    shifted, is_finite = x - maximum, maximum.isfinite()
    return _row_sum(shifted.where(is_finite, 0).exp().where(is_finite, shifted))


STORE = OutputKind("store", True, True, lambda x: x)
COLSUM = OutputKind("colsum", False, True, lambda x: x.sum(0))
ROWSUM = OutputKind("rowsum", True, False, _row_sum)
# After `rowmax x` comes `rowsumexp x`.
ROWMAX = OutputKind("rowmax", True, False, _maximum)
ROWSUMEXP = OutputKind("rowsumexp", True, False, _sum_of_exp)
SOFTMAX = OutputKind("softmax", True, True, lambda x: x.softmax(-1))
LOG_SOFTMAX = OutputKind("log_softmax", True, True, lambda x: x.log_softmax(-1))

ROW_REDUCTIONS, SOFTMAXES = (ROWSUM, ROWMAX, ROWSUMEXP), (SOFTMAX, LOG_SOFTMAX)
OUTPUT_KINDS = {kind.name: kind for kind in (STORE, COLSUM, *ROW_REDUCTIONS, *SOFTMAXES)}


def differ(x: int | torch.SymInt, y: int | torch.SymInt) -> bool:
    """A plain comparison would put a guard on sizes that are still symbolic."""
    return statically_known_true(x != y)
