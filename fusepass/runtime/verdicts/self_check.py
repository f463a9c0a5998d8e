"""Runs one kernel on made-up inputs, and holds every value that it writes to the epilogue's ATen meaning."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fusepass._compat import _torch
from fusepass.checking import NOTHING_TO_COMPARE, Expected
from fusepass.epilogue.evaluate import evaluate_product
from fusepass.epilogue.kinds import RIGHT
from fusepass.epilogue.products import loaded, multiply
from fusepass.runtime.problem import Plan, Problem, Tensors
from fusepass.runtime.schedule import as_compiled
from fusepass.runtime.target import Algo, target_of
from fusepass.runtime.verdicts import samples

_POISON = 0xFF  # NaN in every dtype, so a value that is never written shows too
_BAND_ROWS, _WIDEST_BAND = 256, 2**20  # a tile reaches no further past its matrix; in bytes


def fault(problem: Problem, algo: Algo | None) -> str | None:
    """What is wrong with the kernel on this very problem. With no algorithm it is the pointwise one."""
    try:
        return wrong_result(problem, algo)
    except Exception as error:  # a compiler and a driver have no one type for what they raise
        return described(error)


def described(error: BaseException) -> str:
    """In one line."""
    # Triton raises an error for each function on the way to the cause, and each only quotes the source.
    while str(error).startswith("at ") and (cause := error.__cause__):
        error = cause
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1] if lines[0].startswith("at ") else lines[0]


@_torch.untraced
def wrong_result(problem: Problem, algo: Algo | None) -> str | None:
    """As `fault`, but it raises what compiling and launching do.

    A sample may hide a product, as a ReLU does that is shut everywhere. So samples are drawn until a kernel
    that left any one product out would have failed on one of them.
    """
    problem, target = as_compiled(problem), target_of(problem)
    bands, unseen, is_judged = _Bands(problem.device), _factors(problem), False
    with _torch.unobserved():
        if algo is None:
            plan = target.pointwise_plan(problem, bands.empty)
        else:
            plan = target.product_plan(problem, algo, bands.empty)
        for draw in samples.DRAWS:
            inputs = samples.inputs(problem, draw)
            if not _multiplies(problem, inputs):
                return "its sample multiplies nothing"
            expected = Expected(problem.bound, *_arguments(problem, inputs), tanh_error=target.tanh_error)
            found = _wrong_result(plan, inputs, expected, bands)
            if found == NOTHING_TO_COMPARE:  # such as a sum of logarithms
                continue
            unseen, is_judged = [at for at in unseen if _is_hidden(problem, inputs, at, expected)], True
            if found or not unseen:
                return found
    # An epilogue may ignore a product for any inputs, as it does an adapter whose scale is 0.
    return None if is_judged else "no sample gives a finite result to compare"


def _wrong_result(plan: Plan, inputs: Tensors, expected: Expected, bands: "_Bands") -> str | None:
    before = [x.clone() for x in inputs]
    results = plan(*inputs)
    if not bands.are_whole():
        return "it wrote outside its results"
    if not all(map(torch.equal, inputs, before)):
        return "it wrote to an input"
    return expected.problem(results)


def _factors(problem: Problem) -> list[int]:
    """Among the inputs, the position of one factor of each product."""
    count = len(problem.operands)
    return [
        *range(count - problem.products, count),
        *(count + at for at in problem.bound.epilogue.sides_of(RIGHT)),
    ]


def _multiplies(problem: Problem, inputs: Tensors) -> bool:
    (a, b, sides, *_), epilogue = _arguments(problem, inputs), problem.bound.epilogue
    if not epilogue.has_ends:
        return True
    a, (b,), _ = loaded(epilogue, a, [b], sides)
    return bool(multiply(epilogue, a.float(), b.float(), sides).any())


def _is_hidden(problem: Problem, inputs: Tensors, factor: int, expected: Expected) -> bool:
    without = [torch.zeros_like(x) if at == factor else x for at, x in enumerate(inputs)]
    return not expected.problem(evaluate_product(problem.bound, *_arguments(problem, without)))


def _arguments(problem: Problem, inputs: Sequence[torch.Tensor]) -> tuple[Any, ...]:
    """a, b, the side inputs, and a gated op's second weight."""
    operands, sides = inputs[: len(problem.operands)], inputs[len(problem.operands) :]
    if problem.is_pointwise:  # as products with the identity
        a = torch.cat(list(operands), -1)
        weights = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device).chunk(len(operands), -1)
        operands = a, *weights[: problem.products]
    a, b, *c = operands
    return a, b, sides, *c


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
