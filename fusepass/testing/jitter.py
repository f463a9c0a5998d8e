"""Rounds an eager run differently, to show how far rounding alone can move its results.

One run's error can be far below its usual size: a loss has only one, and a product of whole numbers none.
"""

import math
import random
from typing import Any

import torch

from fusepass._compat._torch import schema

aten = torch.ops.aten

_EPS = torch.finfo(torch.float32).eps
_FEW = 8
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
_ROUNDINGS = (aten.round.default, aten.round_.default, aten.floor.default, aten.floor_.default)
# Another library's version of these is off by a few last bits of fp32.
_FUNCTIONS = {
    getattr(aten, name)
    for names in (
        "exp expm1 log log1p sin cos erf sigmoid tanh gelu silu mish hardswish softplus",
        "gelu_backward silu_backward mish_backward hardswish_backward",
    )
    for name in names.split()
}


class Jitter:
    """Moves the results of the ops that a fused kernel does its own way, by as much as that could."""

    def __init__(self, seed: int) -> None:
        self._multiplier = random.Random(seed).getrandbits(62) | 1
        self._side = (-1) ** seed

    def before(self, func: Any, args: Any) -> Any:
        """Rounding may send a value near a tie to either integer. Two seeds in a row show both."""
        if func not in _ROUNDINGS or not (x := args[0]).is_floating_point() or not x.numel():
            return args
        size = x.abs().nan_to_num(0, 0, 0)
        moved = x + self._side * (64 * _EPS * size.max() + torch.finfo(x.dtype).eps * size)
        return (x.copy_(moved) if schema(func).is_mutable else moved,)

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        op = getattr(func, "overloadpacket", None)
        if type(result) is not torch.Tensor or not result.is_floating_point() or "out" in kwargs:
            return result
        if any(x.layout != torch.strided for x in args if isinstance(x, torch.Tensor)):
            return result
        if op in PRODUCTS:
            return self._product(func, args, kwargs, result)
        if op is aten.sum and result.numel():
            terms = func(args[0].double().square(), *args[1:]).sqrt()
            count = args[0].numel() // result.numel()
            # Terms may be rounded otherwise too. Among many sums, one run shows what that does.
            rounding = torch.finfo(result.dtype).eps / 2 if result.numel() < _FEW else 0
            return self._moved(result, result.double(), (_summing(count) + rounding) * (terms + result.abs()))
        if op is aten._softmax:  # of rounded logits, its rounded values may happen to sum to exactly 1
            rounding = 3 * _EPS + torch.finfo(result.dtype).eps / 2
            return self._moved(result, result.double(), rounding * result.abs())
        if op is aten._log_softmax:  # the logarithm of a sum near 1 is no more exact than that sum
            return self._moved(result, result.double(), 3 * _EPS * (1 + result.abs()))
        if op is aten._log_softmax_backward_data:  # its two terms may cancel
            return self._moved(result, result.double(), 2 * _EPS * (args[0].abs() + result.abs()))
        if op in (aten.sigmoid_backward, aten.tanh_backward):  # these read a rounded result, which may be 1
            grad, y = (x.double() for x in args[:2])
            lost = torch.finfo(result.dtype).eps / 2 * grad.abs() * (y.abs() == 1)
            return self._moved(result, result.double(), 3 * _EPS * result.abs() + lost)
        if op in _FUNCTIONS:
            return self._moved(result, result.double(), 3 * _EPS * result.abs())
        return result

    def _product(self, func: Any, args: Any, kwargs: dict[str, Any], result: torch.Tensor) -> torch.Tensor:
        wide = [x.double() for x in args if isinstance(x, torch.Tensor)]
        exact, (a, b) = func.overloadpacket(*wide, **kwargs), wide[-2:]
        terms, depth = (a.square() @ b.square()).sqrt(), a.shape[-1]
        spread = _summing(depth) * (terms + exact.abs()) + torch.finfo(result.dtype).eps / 2 * exact.abs()
        spread = spread.where(exact != 0, 0)  # or a wrong gradient at a kink would pass for rounding
        # A tensor core cuts its sum off towards zero after every few terms.
        return self._moved(result, exact * (1 - result.is_cuda * depth / 32 * _EPS), spread)

    def _moved(self, result: torch.Tensor, value: torch.Tensor, spread: torch.Tensor) -> torch.Tensor:
        """Equal values move alike, as they round alike: their errors add up, and do not cancel."""
        bits = (
            value.where(value != 0, spread).float().contiguous().view(torch.int32).long() * self._multiplier
        )
        uniform = ((bits ^ (bits >> 31)) * self._multiplier >> 40) / 2**23
        moved = (value + spread * uniform).to(result.dtype)
        return result.copy_(moved.where(moved.isfinite() & result.isfinite(), result))


def _summing(count: int) -> float:
    """The usual error of adding this many terms one after another in fp32, relative to their size."""
    return _EPS * (1 + math.sqrt(count) / 4)
