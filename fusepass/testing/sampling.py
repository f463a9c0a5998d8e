"""Runs a model fused, unfused and in float64, and judges each result and each fused node."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fusepass.checking import Errors, Incomparable, Noise, Run, Tolerance, compare, noise_of
from fusepass.testing.casts import Casts
from fusepass.testing.jitter import Jitter
from fusepass.testing.nodes import NodeCheck
from fusepass.testing.reference import Float64, Tape
from fusepass.testing.runs import Results, Runner

# Only a result that is in doubt costs more runs. One that is `_FAR` times off after a few is not.
_MOST_RUNS, _FEW_RUNS, _FAR = 16, 3, 30


class Verdict(NamedTuple):
    errors: list[Errors]
    nodes: list[NodeCheck]

    @property
    def failed(self) -> list[str]:
        """The names of the wrong results, and then of the wrong nodes."""
        tensors = [row["tensor"] for row in self.errors if row["problem"]]
        return tensors + [f"node {index}" for index, node in enumerate(self.nodes) if node["problem"]]


def judge(
    runner: Runner,
    fused_model: Callable[..., Any],
    tolerance: Tolerance | None = None,
    *,
    own_weights: bool = False,
) -> Verdict:
    """Holds any callable to the accuracy rule, with the runner's model as the unfused one.

        assert not judge(Runner(function, args, {}, backward=True), compiled).failed

    The two share their weights and buffers, unless `own_weights` is set.
    """
    sample = _Sample(
        runner, lambda tape: (runner.twin(fused_model) if own_weights else runner).run(fused_model, tape)
    )
    errors = _errors(sample, tolerance)
    for name, value in sample.extra.items():
        row = compare(name, Run(None, value), Run(value, value))
        errors[name] = row | {"problem": "only in the fused results"}
    return Verdict(list(errors.values()), [] if tolerance else sample.fused_tape.nodes)


def judge_stored(runner: Runner, results: Results) -> dict[str, Errors]:
    """Holds results from another machine to the rule. Eager may round worse there, so twice as loosely."""
    return _errors(_Sample(runner, lambda tape: results), slack=2)


def _errors(sample: _Sample, tolerance: Tolerance | None = None, slack: float = 1) -> dict[str, Errors]:
    errors = {name: compare(name, *runs, tolerance, slack=slack) for name, runs in sample.runs.items()}
    if any(row["unfused_error"] > 0.1 for row in errors.values()):  # by such a yardstick anything passes
        sample.check_repeatable()
    doubted: dict[str, list[Noise]] = {name: [] for name, row in errors.items() if _is_in_doubt(row)}
    other_runs = sample.other_runs()
    for count in range(1, _MOST_RUNS + 1):
        if not doubted:
            break
        runs = next(other_runs)
        for name, noise in list(doubted.items()):
            # A size that depends on the values may differ between runs.
            noise += [noise_of(runs[name])] if runs[name].result.shape == runs[name].reference.shape else []
            row = errors[name] = compare(name, *sample.runs[name], noise=noise, slack=slack)
            if not row["problem"] or (
                count >= _FEW_RUNS and row["fused_error"] > _FAR * (row["allowed"] or 0)
            ):
                del doubted[name]
    return errors


def _is_in_doubt(row: Errors) -> bool:
    return row["problem"] is not None and row["allowed"] is not None


class _Sample:
    def __init__(self, runner: Runner, run_fused: Callable[[Tape], Results]) -> None:
        self._runner, self._unfused_tape, self.fused_tape = runner, Tape(), Tape()
        unfused = runner.run(runner.model, self._unfused_tape)
        if not unfused:
            raise Incomparable("the model returns no tensor that verify can find, and changes none")
        if not any(x.numel() for x in unfused.values()):
            raise Incomparable(
                "every result of the model is empty for these inputs, so nothing can be compared"
            )
        fused = run_fused(self.fused_tape)
        self.extra = {name: value for name, value in fused.items() if name not in unfused}
        self._wide_model = for_float64(runner, self._unfused_tape)
        self._exact = self._fused_exact = self._reference(runner, self._unfused_tape)
        if runner.backward and self._unfused_tape.relus:
            self._fused_exact = self._reference(runner, self.fused_tape)
        self.runs = {
            name: (Run(fused.get(name), self._fused_exact[name]), Run(value, self._exact[name]))
            for name, value in unfused.items()
        }

    def other_runs(self) -> Iterator[dict[str, Run]]:
        """Runs that are right, each with another error than eager's."""
        if self.fused_tape.has_fast_gelu:
            yield _paired(self._reference(self._runner, self.fused_tape, fast_gelu=True), self._fused_exact)
        for seed in range(_MOST_RUNS):
            # A backward is linear, so a factor changes each of its roundings and nothing else.
            tape, runner = Tape(Jitter(seed)), self._runner.scaled(1 - seed / 128)
            results = runner.run(runner.model, tape)
            yield _paired(results, self._reference(runner, tape) if runner.backward else self._exact)

    def check_repeatable(self) -> None:
        for name, again in self._runner.run(self._runner.model).items():
            first, again = self.runs[name][1].result, again.double()
            if name.startswith("output") and (again - first).norm() > 0.01 * again.norm():
                raise RuntimeError(
                    f"two unfused runs differ in {name}, so nothing can be compared: "
                    "the model keeps some state, or has its own random generator"
                )

    def _reference(self, runner: Runner, followed: Tape, fast_gelu: bool = False) -> Results:
        return runner.run(self._wide_model, Float64(self._unfused_tape, followed, fast_gelu), float64=True)


def for_float64(runner: Runner, unfused: Tape) -> Callable[..., Any]:
    """The runner's model, with the same tensors sharing memory in float64 as in its own dtypes."""
    if not unfused.writes:
        return runner.model
    casts = Casts(tape := Tape())
    runner.run(casts.watching(runner.model), tape)
    return casts.repeating(runner.model)


def _paired(results: Results, references: Results) -> dict[str, Run]:
    return {name: Run(results[name], reference) for name, reference in references.items() if name in results}
