"""Refuses a contender whose outputs or gradients are wrong."""

from collections.abc import Iterable

from torch import Tensor

from fusepass.benchmark.workloads import Tensors
from fusepass.checking import Errors, Noise, Run, compare, noise_of

# Looser than `verify`, because Inductor and cuBLASLt must pass too, with sums in their own order.
# It still refuses TF32 in place of fp32, whose error is near 3e-4.
SLACK, LEAST_EPS = 2, 1e-5


class WrongResult(Exception):
    pass


class Check:
    """Holds each result to the accuracy rule.

    `other_runs` are right too, and round differently. They are made only for a result that is in doubt: in a
    deep model, one run's error in a gradient can be far below its usual size.
    """

    def __init__(self, exact: Tensors, eager: Tensors, other_runs: Iterable[Tensors] = ()) -> None:
        self.exact, self.eager, self._other_runs = exact, eager, iter(other_runs)
        self._noise: list[list[Noise]] = [[] for _ in exact]

    def __call__(self, name: str, results: Tensors, slack: float = SLACK) -> float:
        """The largest error relative to float64, if every one is acceptable."""
        if len(results) != len(self.eager):
            raise WrongResult(f"{name} returns {len(results)} results, and eager {len(self.eager)}")
        errors = []
        for index, result in enumerate(results):
            if not result.isfinite().all():
                raise WrongResult(f"{name}: result {index} holds NaN or infinity")
            row = self._compared(result, index, slack)
            # A gradient that is zero in exact arithmetic, like that of attention's key bias, is only noise.
            if row["unfused_error"] >= 1:
                continue
            while row["problem"] and self._add_run():
                row = self._compared(result, index, slack)
            if row["problem"]:
                raise WrongResult(
                    f"{name}: result {index} is off by {row['fused_error']:.1e}: {row['problem']}"
                )
            errors.append(row["fused_error"])
        if not errors:
            raise WrongResult(f"{name}: eager's results are only noise, so nothing can be compared")
        return max(errors)

    def agrees(self, name: str, results: Tensors, peer: Tensors) -> None:
        """For two steps with the same dropout masks. Each may be off by what a step without dropout may."""
        halves = ((ours.double() - theirs.double()) / 2 for ours, theirs in zip(results, peer, strict=True))
        self(
            name,
            tuple(
                (x + half).to(like.dtype) for x, half, like in zip(self.exact, halves, results, strict=True)
            ),
        )

    def _compared(self, result: Tensor, index: int, slack: float) -> Errors:
        runs = Run(result, self.exact[index]), Run(self.eager[index], self.exact[index])
        return compare("", *runs, noise=self._noise[index], slack=slack, eps=LEAST_EPS)

    def _add_run(self) -> bool:
        results = next(self._other_runs, ())
        for noise, result, exact in zip(self._noise, results, self.exact, strict=False):
            noise.append(noise_of(Run(result, exact)))
        return bool(results)
