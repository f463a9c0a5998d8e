"""Refuses a contender whose outputs or gradients are wrong."""

from __future__ import annotations

import torch

from bench.workloads import Tensors

# Looser than `fusepass.testing`, since Inductor and cuBLASLt must pass too, with sums in their own order.
# It still refuses TF32 in place of fp32, whose error is near 3e-4.
TIMES_EAGER, FP32_SLACK = 4, 1e-5


class WrongResult(Exception):
    pass


class Check:
    """Errors are per tensor, in the 2-norm, relative to the results in float64."""

    def __init__(self, exact: Tensors, eager: Tensors) -> None:
        self.exact, self.kinds = exact, _kinds(eager)
        self.eager_errors = self._errors("eager", eager)

    def __call__(self, name: str, results: Tensors) -> float:
        """The largest error, if every one is acceptable."""
        if _kinds(results) != self.kinds:
            raise WrongResult(f"{name} returns {_kinds(results)}, and eager {self.kinds}")
        errors = self._errors(name, results)
        # A gradient that is zero in exact arithmetic, as that of attention's key bias is, holds only noise.
        telling = [index for index, error in enumerate(self.eager_errors) if error < 1]
        for index in telling:
            slack = max(torch.finfo(results[index].dtype).eps, FP32_SLACK)
            if errors[index] > (allowed := TIMES_EAGER * self.eager_errors[index] + slack):
                raise WrongResult(f"{name}: result {index} is off by {errors[index]:.1e}, over {allowed:.1e}")
        return max(errors[index] for index in telling)

    def _errors(self, name: str, results: Tensors) -> list[float]:
        if not all(result.isfinite().all() for result in results):
            raise WrongResult(f"{name} returns NaN or infinity")
        pairs = zip(results, self.exact, strict=True)
        return [float((result - exact).norm() / exact.norm()) for result, exact in pairs]


def _kinds(results: Tensors) -> list[tuple[torch.dtype, torch.Size]]:
    return [(result.dtype, result.shape) for result in results]
