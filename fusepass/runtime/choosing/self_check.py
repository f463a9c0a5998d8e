"""Runs one kernel on made-up inputs, and holds every value that it writes to the epilogue's ATen meaning."""

import math
from collections.abc import Sequence

import torch

from fusepass._compat import _torch
from fusepass.checking import NOTHING_TO_COMPARE, Expected
from fusepass.runtime import softmax
from fusepass.runtime.choosing import samples
from fusepass.runtime.problem import Problem
from fusepass.runtime.target import Route, target_of

_POISON = 0xFF  # NaN in every dtype, so a value that is never written shows too
_BAND_ROWS, _WIDEST_BAND = 256, 2**20  # a tile reaches no further past its matrix; in bytes


def fault(problem: Problem, route: Route | None, repeats: int = 1) -> str | None:
    """What is wrong with the kernel on this very problem, or None. With no route it is the pointwise one."""
    try:
        return wrong_result(problem, route, repeats)
    except Exception as error:  # a compiler and a driver have no one type for what they raise
        return described(error)


def described(error: BaseException) -> str:
    """In one line."""
    # Triton raises an error for each function on the way to the cause, and each only quotes the source.
    while str(error).startswith("at ") and (cause := error.__cause__):
        error = cause
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if lines[0].startswith("at ") else lines[0]


def as_compiled(problem: Problem) -> Problem:
    """A kernel only prepares a softmax, and a pointwise kernel finishes it."""
    return softmax.first_step(problem, False) if problem.bound.epilogue.has_softmax else problem


@_torch.untraced
def wrong_result(problem: Problem, route: Route | None, repeats: int = 1) -> str | None:
    """As `fault`, but it raises what compiling and launching do."""
    with _torch.unobserved():
        found = _wrong_result(as_compiled(problem), route, repeats, positive=False)
        if found == NOTHING_TO_COMPARE:  # such as a sum of logarithms
            found = _wrong_result(as_compiled(problem), route, repeats, positive=True)
    return None if found == NOTHING_TO_COMPARE else found


def _wrong_result(problem: Problem, route: Route | None, repeats: int, positive: bool) -> str | None:
    target, bands = target_of(problem), _Bands(problem.device)
    if route is None:
        plan = target.pointwise_plan(problem, bands.empty)
    else:
        plan = target.product_plan(problem, route, bands.empty)
    inputs = samples.inputs(problem, positive)
    expected, before = _expected(problem, inputs), [x.clone() for x in inputs]
    for _ in range(repeats):
        results = plan(*inputs)
        if not bands.are_whole():
            return "it wrote outside its results"
        if not all(map(torch.equal, inputs, before)):
            return "it wrote to an input"
        if found := expected.problem(results):
            return found
    return None


def _expected(problem: Problem, inputs: Sequence[torch.Tensor]) -> Expected:
    operands, sides = inputs[: len(problem.operands)], inputs[len(problem.operands) :]
    if problem.is_pointwise:  # as products with the identity
        a = torch.cat(list(operands), -1)
        weights = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).chunk(len(operands), -1)
        operands = a, *weights[: problem.products]
    a, b, *c = operands
    return Expected(problem.bound, a, b, sides, *c)


class _Bands:
    """Allocates a kernel's results, with poisoned memory on both sides of each."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._bands = device, list[torch.Tensor]()

    def empty(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        length = math.prod(shape) * dtype.itemsize
        band = min(_BAND_ROWS * shape[-1] * dtype.itemsize, _WIDEST_BAND)
        memory = torch.full((band + length + band,), _POISON, dtype=torch.uint8, device=self._device)
        before, own, after = memory.split([band, length, band])
        self._bands += before, after
        return own.view(dtype).as_strided(shape, strides).detach()

    def are_whole(self) -> bool:
        bands, self._bands = self._bands, []
        return all(int(band.min()) == _POISON for band in bands)
