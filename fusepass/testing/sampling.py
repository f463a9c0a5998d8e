"""Runs a model fused, unfused and in float64, and judges each result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fusepass.report import Report
from fusepass.testing.accuracy import Errors, Run, Tolerance, compare
from fusepass.testing.reference import Float64, Tape
from fusepass.testing.runs import Results, Runner

# Where a few elements make up a gradient's norm, as in BERT's LayerNorm weights, each run's error is about
# one random number, and one is often twice another. A near miss is judged again over more upstream gradients.
_NEAR_MISS, _MAX_SAMPLES = 5, 8


class Sample:
    def __init__(self, runner: Runner, fused_model: Callable[..., Any]) -> None:
        self._runner, self._unfused_tape, self._fused_tape = runner, Tape(), Tape()
        unfused = runner.run(runner.model, self._unfused_tape)
        if not unfused:
            raise ValueError("the model returns no tensor that verify can find, and changes none")
        fused = runner.run(fused_model, self._fused_tape)
        reference = self._reference(self._unfused_tape)
        fused_reference = self._reference(self._fused_tape) if self._unfused_tape.relus else reference
        self.runs = {
            name: (Run(fused.get(name), fused_reference[name]), Run(value, reference[name]))
            for name, value in unfused.items()
        }

    def _reference(self, followed: Tape, fast_gelu: bool = False) -> Results:
        mode = Float64(self._unfused_tape, followed, fast_gelu)
        return self._runner.run(self._runner.model, mode, float64=True)

    def errors(self, tolerance: Tolerance | None, report: Report) -> dict[str, Errors]:
        fused = [(row["fused"], getattr(torch, row["dtype"] or "float32")) for row in report if row["fused"]]
        has_fast_gelu = any("gelu" in label and dtype != torch.float32 for label, dtype in fused)
        eps = max((torch.finfo(dtype).eps for _, dtype in fused if dtype.is_floating_point), default=0.0)
        errors = {name: compare(name, *runs, tolerance, eps=eps) for name, runs in self.runs.items()}
        if any(row["unfused_error"] > 0.1 for row in errors.values()):  # by such a yardstick anything passes
            self._check_repeatable()
        if has_fast_gelu and tolerance is None and any(row["problem"] for row in errors.values()):
            shifted = self._reference(self._fused_tape, fast_gelu=True)
            return {name: compare(name, *runs, None, shifted[name], eps) for name, runs in self.runs.items()}
        return errors

    def _check_repeatable(self) -> None:
        for name, again in self._runner.run(self._runner.model).items():
            first, again = self.runs[name][1].result, again.double()
            if name.startswith("output") and (again - first).norm() > 0.01 * again.norm():
                raise RuntimeError(
                    f"two unfused runs differ in {name}, so nothing can be compared: "
                    "the model keeps some state, or has its own random generator"
                )


def settle_near_misses(
    errors: dict[str, Errors], first: Sample, runner: Runner, fused_model: Callable[..., Any]
) -> dict[str, Errors]:
    """The same rule, over each doubtful gradient's values for several upstream gradients together."""
    pooled = {name: [first.runs[name]] for name, row in errors.items() if row["problem"]}
    for _ in range(_MAX_SAMPLES - 1):
        if not pooled or not all(_is_near_miss(errors[name]) for name in pooled):
            break
        runner.draw_upstream()
        runs = Sample(runner, fused_model).runs
        for name, samples in pooled.items():
            samples.append(runs[name])
            fused, unfused = map(_stacked, zip(*samples, strict=True))
            errors = errors | {name: compare(name, fused, unfused, None)}
        pooled = {name: samples for name, samples in pooled.items() if errors[name]["problem"]}
    return errors


def _is_near_miss(row: Errors) -> bool:
    return row["tensor"].startswith("grad") and row["fused_error"] < _NEAR_MISS * (row["allowed"] or 0)


def _stacked(runs: tuple[Run, ...]) -> Run:
    return Run(*map(torch.stack, zip(*runs, strict=True)))
