"""Compares one fused result with the unfused one and with float64."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypedDict

import torch

from fusepass.engine.nodes import short_dtype

# Where terms cancel, as in the gradient of attention's key bias, eager's result has no correct digit either.
# Two such leftovers of rounding differ by more than a factor of two by chance.
_ALL_NOISE, _NOISE_FACTOR = 1e3, 8


class Errors(TypedDict):
    """Errors are relative to the float64 result, in the 2-norm."""

    tensor: str
    dtype: str
    fused_error: float
    unfused_error: float
    allowed: float | None  # by the accuracy rule; None where atol and rtol decide
    max_difference: float  # between fused and unfused
    problem: str | None


class Tolerance(NamedTuple):
    atol: float
    rtol: float


class Run(NamedTuple):
    result: Any
    reference: Any  # in float64, with this run's ReLU masks


def compare(
    name: str, fused: Run, unfused: Run, tolerance: Tolerance | None, shifted: Any = None, eps: float = 0.0
) -> Errors:
    """`shifted` is the fused run's reference again, moved by the documented error of the fast forms.

    `eps` is that of the narrowest fused product.
    """
    dtype = unfused.result.dtype
    row = Errors(
        tensor=name,
        dtype=short_dtype(dtype),
        fused_error=math.nan,
        unfused_error=math.nan,
        allowed=None,
        max_difference=math.nan,
        problem=_why_incomparable(fused.result, unfused.result),
    )
    if row["problem"]:
        return row
    got, got_reference, eager, eager_reference = map(_flat, (*fused, *unfused))
    # Infinities and NaNs must be eager's or float64's. The norms are taken over the rest.
    special = ~(got.isfinite() & eager.isfinite() & got_reference.isfinite() & eager_reference.isfinite())
    strict = special if dtype.is_floating_point or dtype.is_complex else torch.ones_like(special)
    as_rounded = got_reference.to(dtype).isfinite() & got.isfinite() & special
    wrong = strict & ~(_same(got, eager) | _same(got, got_reference) | as_rounded)
    got, got_reference, eager, eager_reference = (
        x[~special] for x in (got, got_reference, eager, eager_reference)
    )

    scale = float(eager_reference.norm()) or 1.0
    row["fused_error"] = float((got - got_reference).norm()) / scale
    row["unfused_error"] = float((eager - eager_reference).norm()) / scale
    row["max_difference"] = float((got - eager).abs().max()) if got.numel() else 0.0
    if wrong.any():
        row["problem"] = f"{int(wrong.sum())} values differ"
    elif tolerance is not None:
        expected = eager + (got_reference - eager_reference)  # what unfused gives with the fused run's masks
        outside = ~torch.isclose(got, expected, atol=tolerance.atol, rtol=tolerance.rtol)
        row["problem"] = f"{int(outside.sum())} values outside atol and rtol" if outside.any() else None
    elif dtype.is_floating_point or dtype.is_complex:
        factor = _NOISE_FACTOR if row["unfused_error"] > _ALL_NOISE else 2
        # One number, such as a loss, has one error, and by chance eager's is often far below its usual size.
        eps = max(torch.finfo(dtype).eps, eps if got.numel() == 1 else 0.0)
        allowed = factor * row["unfused_error"] + eps * float(got_reference.norm()) / scale
        if shifted is not None:
            allowed += float((_flat(shifted)[~special] - got_reference).norm()) / scale
        row["allowed"] = allowed
        row["problem"] = None if row["fused_error"] <= allowed else "too far from float64"
    return row


def _why_incomparable(fused: Any, unfused: torch.Tensor) -> str | None:
    if not isinstance(fused, torch.Tensor):
        return "missing from the fused results"
    if (fused.dtype, fused.shape) != (unfused.dtype, unfused.shape):
        return ", not ".join(f"{short_dtype(x.dtype)} {list(x.shape)}" for x in (fused, unfused))
    return None


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.detach().to_dense().flatten().to(torch.complex128 if x.is_complex() else torch.float64)


def _same(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x == y) | (x.isnan() & y.isnan())
