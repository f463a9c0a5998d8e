"""Refuses a contender whose outputs or gradients are wrong."""

from __future__ import annotations

from bench.workloads import Tensors
from fusepass.checking import Run, compare

# Looser than `verify`, which runs eager again when in doubt. Inductor and cuBLASLt must pass too, with sums
# in their own order. It still refuses TF32 in place of fp32, whose error is near 3e-4.
SLACK, LEAST_EPS = 2, 1e-5


class WrongResult(Exception):
    pass


class Check:
    """Holds each result to the accuracy rule."""

    def __init__(self, exact: Tensors, eager: Tensors) -> None:
        self.exact, self.eager = exact, eager

    def __call__(self, name: str, results: Tensors) -> float:
        """The largest error relative to float64, if every one is acceptable."""
        if len(results) != len(self.eager):
            raise WrongResult(f"{name} returns {len(results)} results, and eager {len(self.eager)}")
        errors = []
        for index, (result, eager, exact) in enumerate(zip(results, self.eager, self.exact, strict=True)):
            if not result.isfinite().all():
                raise WrongResult(f"{name}: result {index} holds NaN or infinity")
            row = compare(name, Run(result, exact), Run(eager, exact), slack=SLACK, eps=LEAST_EPS)
            # A gradient that is zero in exact arithmetic, like that of attention's key bias, is only noise.
            if row["unfused_error"] >= 1:
                continue
            if row["problem"]:
                raise WrongResult(
                    f"{name}: result {index} is off by {row['fused_error']:.1e}: {row['problem']}"
                )
            errors.append(row["fused_error"])
        if not errors:
            raise WrongResult(f"{name}: eager's results are only noise, so nothing can be compared")
        return max(errors)
