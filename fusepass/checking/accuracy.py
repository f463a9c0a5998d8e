"""The accuracy rule: a result may be as far from float64 as rounding takes eager's, and no further."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import torch

from fusepass.epilogue.dtypes import dtype_name
from fusepass.epilogue.products import as_rows

NOTHING_TO_COMPARE = "no finite value to compare"

# The worst row, column or value of one run is more a matter of chance than its norm is.
_TIMES_WORST, _TIMES_SCALE = 4, 3
# Fewer values than this cannot tell a bias from chance.
_ENOUGH_FOR_A_BIAS = 8
# A function of fp32 may be off by a few last bits, and the same way everywhere.
_FUNCTION_BIAS = 8 * torch.finfo(torch.float32).eps


class Incomparable(ValueError):
    """A model or inputs with which a check would show nothing."""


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


class Noise(NamedTuple):
    """How far a right result is from float64. All but `scale` are absolute 2-norms."""

    whole: float
    row: float  # the worst one, as are the next two
    column: float
    value: float
    scale: float  # by what fraction the result as a whole is too large or too small


def compare(
    name: str,
    fused: Run,
    unfused: Run,
    tolerance: Tolerance | None = None,
    *,
    noise: Sequence[Noise] = (),
    slack: float = 1,
    eps: float = 0,
) -> Errors:
    """`noise` is that of more runs that are known to be right. The largest, eager's included, counts.

    It is multiplied by `slack`, and `eps` takes the place of the dtype's own if it is larger.
    """
    dtype = unfused.result.dtype
    row = Errors(
        tensor=name,
        dtype=dtype_name(dtype),
        fused_error=math.nan,
        unfused_error=math.nan,
        allowed=None,
        max_difference=math.nan,
        problem=why_incomparable(fused.result, unfused.result.shape, dtype),
    )
    if row["problem"]:
        return row
    matrices = [_matrix(x) for x in (*fused, *unfused)]
    finite = _all_finite(matrices)
    rounds = dtype.is_floating_point or dtype.is_complex
    if rounds and tolerance is None and not finite.all():
        matrices = _with_largest_for_inf(matrices, torch.finfo(dtype).max)
        finite = _all_finite(matrices)
    differing = _differing(matrices[0], matrices[1], matrices[2], finite, dtype.to_real() if rounds else None)
    got, exact, eager, eager_exact = matrices if finite.all() else (x.where(finite, 0) for x in matrices)

    error, eager_error, size = got - exact, eager - eager_exact, float(eager_exact.norm()) or 1.0
    row["fused_error"], row["unfused_error"] = float(error.norm()) / size, float(eager_error.norm()) / size
    row["max_difference"] = float((got - eager).abs().max()) if got.numel() else 0.0
    if differing:
        row["problem"] = f"{differing} values differ"
    elif not got.numel():
        return row
    elif not finite.any():
        row["problem"] = NOTHING_TO_COMPARE
    elif tolerance is not None:
        # What unfused gives with the fused run's masks.
        outside = ~torch.isclose(got, exact + eager_error, atol=tolerance.atol, rtol=tolerance.rtol)
        row["problem"] = f"{int(outside.sum())} values outside atol and rtol" if outside.any() else None
    elif rounds:
        worst = Noise(
            *(slack * max(each) for each in zip(_noise(eager_error, eager_exact), *noise, strict=True))
        )
        eps, tiny = max(eps, torch.finfo(dtype).eps), torch.finfo(dtype).smallest_normal
        # Below `tiny` the numbers are evenly spaced, so an error there need not shrink with the value.
        sizes = exact.abs().clamp(min=tiny).where(finite, 0)
        # The error of a few values is one random number, and one such is often twice another.
        allowed = (2 + 2 / math.sqrt(_weighty(exact))) * worst.whole + eps * float(sizes.norm())
        row["allowed"] = allowed / size
        far = "too far from float64" if row["fused_error"] > allowed / size else None
        row["problem"] = far or _local_fault(error, sizes, worst, eps) or _bias(error, exact, worst, eps)
    return row


def noise_of(run: Run) -> Noise:
    matrices = [_matrix(x) for x in run]
    finite = _all_finite(matrices)
    result, exact = (x.where(finite, 0) for x in matrices)
    return _noise(result - exact, exact)


def why_incomparable(result: Any, shape: Sequence[int], dtype: torch.dtype) -> str | None:
    if not isinstance(result, torch.Tensor):
        return "missing from the fused results"
    if (result.dtype, tuple(result.shape)) != (dtype, tuple(shape)):
        return f"{dtype_name(result.dtype)} {list(result.shape)}, not {dtype_name(dtype)} {list(shape)}"
    return None


def _with_largest_for_inf(matrices: list[torch.Tensor], largest: float) -> list[torch.Tensor]:
    """Near the end of the range one run may overflow and the other not. Both are then judged as numbers."""
    got, exact, eager, _ = matrices
    at_edge = (got.isinf() != eager.isinf()) & (exact.abs() > largest / 2) & (exact.abs() < 2 * largest)
    return [x.clamp(-largest, largest).where(at_edge & ~(got + eager).isnan(), x) for x in matrices]


def _differing(
    got: torch.Tensor,
    exact: torch.Tensor,
    eager: torch.Tensor,
    finite: torch.Tensor,
    dtype: torch.dtype | None,
) -> int:
    """Infinities and NaNs must be eager's or float64's. So must all values, if no `dtype` rounds them."""
    if dtype is not None and finite.all():
        return 0
    right = _same(got, eager) | _same(got, exact)
    if dtype is not None:
        right |= finite | (got.isfinite() & exact.to(dtype).double().isfinite())  # only eager overflowed
        # Once both have overflowed, the order of their sums decides between inf, -inf and NaN.
        right |= exact.isfinite() & ~eager.isfinite() & ~got.isfinite()
    return int((~right).sum())


def _noise(error: torch.Tensor, exact: torch.Tensor) -> Noise:
    if not error.numel():
        return Noise(0, 0, 0, 0, 0)
    whole = float(error.norm())
    by_chance = whole / (float(exact.norm()) or math.inf) / math.sqrt(_weighty(exact))
    row, column, value = (float(each.max()) for each in _local_norms(error).values())
    return Noise(whole, row, column, value, max(abs(_scale(error, exact)), by_chance))


def _local_norms(x: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"row": x.norm(dim=1), "column": x.norm(dim=0), "value": x.abs().flatten()}


def _local_fault(error: torch.Tensor, values: torch.Tensor, noise: Noise, eps: float) -> str | None:
    sizes = _local_norms(values)
    for kind, errors in _local_norms(error).items():
        size = sizes[kind].maximum(sizes[kind].mean())  # a small sum has the errors of its terms
        wrong = errors > _TIMES_WORST * getattr(noise, kind) + 2 * eps * size
        if count := int(wrong.sum()):
            others = f" and {count - 1} more are" if count > 1 else " is"
            return f"{kind} {int(wrong.nonzero()[0])}{others} too far from float64"
    return None


def _bias(error: torch.Tensor, exact: torch.Tensor, noise: Noise, eps: float) -> str | None:
    """Rounding errors cancel in the best-fitting factor between the two, and a bias does not."""
    scale, allowed = _scale(error, exact), _TIMES_SCALE * noise.scale + eps / 2 + _FUNCTION_BIAS
    is_biased = abs(scale) > allowed and _weighty(exact) >= _ENOUGH_FOR_A_BIAS
    return f"{1 + scale:.6g} times float64's throughout" if is_biased else None


def _scale(error: torch.Tensor, exact: torch.Tensor) -> float:
    return float((error * exact).sum()) / (float(exact.square().sum()) or math.inf)


def _weighty(exact: torch.Tensor) -> float:
    """How many values make up the norm: all if they are equal, and one if it dwarfs the rest."""
    if not (largest := float(exact.abs().max())):
        return 1.0
    squares = (exact / largest).square()
    return float(squares.sum().square() / squares.square().sum())


def _matrix(x: torch.Tensor) -> torch.Tensor:
    """In float64, with the last dimension as the columns. A complex number takes two."""
    x = torch.atleast_1d(x.detach().to_dense())
    x = torch.stack((x.real, x.imag), -1).flatten(-2) if x.is_complex() else x
    return as_rows(x).double()


def _all_finite(matrices: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack([x.isfinite() for x in matrices]).all(0)


def _same(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (x == y) | (x.isnan() & y.isnan())
