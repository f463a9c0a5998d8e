"""Bounds on products, sums and softmaxes that are accumulated in fp32, in any order."""

import math

import torch

from fusepass.checking.intervals import EPS, Interval, Slack, point, step
from fusepass.epilogue.kinds import LOG_SOFTMAX, ROWMAX, ROWSUM, ROWSUMEXP, OutputKind

# No kernel adds more terms than this one after another, and a tensor core takes several at a time.
_LONGEST_CHAIN = 4096
_FAST_EXP = Slack(1e-5)
# Standard deviations of independent roundings. No value among 10^12 is further out.
_DEVIATIONS = 8


class Weight:
    """A right operand, [K, N] or a batch of them, prepared once for many blocks of rows."""

    def __init__(self, b: torch.Tensor) -> None:
        self._exact, self._size, self._lost = b.double(), b.float().abs(), _lost_in_each_term(b)

    def product(self, a: torch.Tensor) -> Interval:
        exact = a.double() @ self._exact
        if a.dtype == torch.int8:  # such a sum is in integers
            return point(exact)
        error = _summing_error(a.shape[-1], a.float().abs() @ self._size, exact)
        if self._lost:
            error += self._lost * (
                _DEVIATIONS / 2 * (a.float().square() @ self._size.square()).sqrt() + exact.abs()
            )
        return Interval(exact - error, exact + error)


def _lost_in_each_term(b: torch.Tensor) -> float:
    """The relative error that PyTorch's settings allow a product beyond that of fp32."""
    if b.dtype == torch.float32:
        backend = torch.backends.cuda if b.is_cuda else torch.backends.mkldnn
        return {"tf32": 2.0**-9, "bf16": 2.0**-7}.get(backend.matmul.fp32_precision, 0)  # type: ignore[attr-defined]
    if not b.is_cuda or b.dtype.itemsize != 2:
        return 0
    # cuBLAS may then add up partial products in 16 bits.
    flags, name = torch.backends.cuda.matmul, "fp16" if b.dtype == torch.float16 else "bf16"
    if name == "fp16" and flags.allow_fp16_accumulation:
        return torch.finfo(b.dtype).eps * math.sqrt(b.shape[-2]) / 4
    return torch.finfo(b.dtype).eps / 2 * bool(getattr(flags, f"allow_{name}_reduced_precision_reduction"))


def _summing_error(count: int, size: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """`size` is the sum of the terms' magnitudes.

    Independent roundings grow with the root of the count. Those of equal terms grow with the count itself,
    and so do a tensor core's, which all go towards zero.
    """
    chain = min(count, _LONGEST_CHAIN)
    error = EPS / 2 * ((16 + 3 * math.sqrt(chain)) * size + chain / 4 * total.abs())
    return error.nan_to_num(posinf=0, nan=0)  # an infinite or unknown sum stays so by itself


def total(x: Interval, dim: int) -> Interval:
    low, high = (end.sum(dim, keepdim=True, dtype=torch.float64) for end in x)
    size = x.magnitude().sum(dim, keepdim=True, dtype=torch.float64)
    count = x.low.shape[dim]
    return Interval(low - _summing_error(count, size, low), high + _summing_error(count, size, high))


def along_rows(kind: OutputKind, logits: Interval) -> Interval:
    """A row reduction or a softmax."""
    if kind is ROWSUM:
        return total(logits, -1)
    maximum = logits.map(lambda x: x.amax(-1, keepdim=True))
    if kind is ROWMAX:
        return maximum
    shifted = _at_most(step("sub", logits, maximum), 0)
    if kind is ROWSUMEXP:
        # A row that may be all -inf may sum to NaN.
        return _sum_of_exp(shifted).map(lambda x: x.where(maximum.low != -torch.inf, torch.nan))
    # Any shift cancels, so an exact one keeps the uncertainty of the maximum out.
    shifted = step("sub", logits, point(maximum.high))
    log_sum = _sum_of_exp(shifted).map(lambda x: x.log().to(logits.low.dtype))
    # A kernel may add the maximum to the logarithm before it subtracts both.
    error = 8 * EPS * (log_sum.magnitude() + maximum.magnitude())
    logs = step("sub", shifted, Interval(log_sum.low - error, log_sum.high + error))
    return logs if kind == LOG_SOFTMAX else _at_most(step("exp", logs), 1).widened(_FAST_EXP)


def _sum_of_exp(x: Interval) -> Interval:
    return total(step("exp", x).widened(_FAST_EXP), -1)


def _at_most(x: Interval, limit: float) -> Interval:
    return x.map(lambda end: end.clamp(max=limit))
