"""`verify`: runs a model fused, unfused and in float64, and compares every output and gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import tabulate
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fusepass import _inductor
from fusepass.api import example_inputs, unfuse
from fusepass.engine.pattern import Pattern
from fusepass.passes import checked_patterns, fuse_module
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.programs import is_aten_level, module_of, rewritten
from fusepass.report import Report
from fusepass.testing.accuracy import Errors, Run, Tolerance, compare
from fusepass.testing.recorder import Recorder
from fusepass.testing.reference import Float64, Tape
from fusepass.testing.runs import Results, Runner
from fusepass.tracing import check_call


@dataclass(repr=False)
class Verification:
    """Prints as a table of errors. `forward` and `backward` list the fused graphs that were run."""

    errors: list[Errors]
    forward: list[GraphModule]
    backward: list[GraphModule]
    report: Report

    def __repr__(self) -> str:
        headers = ["tensor", "dtype", "fused error", "unfused error", "allowed", "max difference", ""]
        rows = [list((row | {"problem": row["problem"] or "ok"}).values()) for row in self.errors]
        return tabulate(rows, headers, floatfmt=".1e", missingval="-")


class Disagreement(AssertionError):
    result: Verification


def verify(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    backward: bool = False,
    atol: float | None = None,
    rtol: float | None = None,
    patterns: Iterable[Pattern] = DEFAULT_PATTERNS,
) -> Verification:
    """Checks that fusing changes no output, nor with `backward=True` any gradient, by more than rounding.

    Each tensor must meet `|fused - ref| <= 2 |unfused - ref| + eps |ref|`, in the 2-norm, with `ref` computed
    in float64. Given `atol` and `rtol`, each element must instead be that close to the unfused one.
    A program goes through `fuse`, and a module or function through `torch.compile`.
    Raises AssertionError with the table of errors.
    """
    __tracebackhide__ = True
    tolerance, checked = _tolerance(atol, rtol), checked_patterns(patterns)
    args, kwargs = _inputs(model, args, kwargs)
    is_program = isinstance(model, ExportedProgram) or (
        isinstance(model, GraphModule) and is_aten_level(model)
    )
    runner = Runner(_callable(unfuse(model)) if is_program else model, args, kwargs, backward)
    check_call(runner.model, args, kwargs)

    unfused_tape, fused_tape = Tape(), Tape()
    unfused = runner.run(runner.model, unfused_tape)
    if not unfused:
        raise ValueError("the model returns no tensor that verify can find, and changes none")
    if is_program:
        program, report = rewritten(model, lambda module: fuse_module(module, checked))
        fused = runner.run(_callable(program), fused_tape)
        graphs = Verification([], [module_of(program)], [], report)
    else:
        recorder = Recorder(checked)
        with _inductor.compiled_once(model, recorder) as compiled:
            fused = runner.run(compiled, fused_tape)
        if not recorder.forward:
            raise RuntimeError("torch.compile compiled no part of this model, so there is nothing to verify")
        graphs = Verification([], recorder.forward, recorder.backward, recorder.report)

    graphs.errors = _errors(runner, (fused, fused_tape), (unfused, unfused_tape), tolerance, graphs.report)
    if failed := [row["tensor"] for row in graphs.errors if row["problem"]]:
        error = Disagreement(f"fused and unfused results differ: {', '.join(failed)}\n\n{graphs}")
        error.result = graphs
        raise error
    return graphs


def _errors(
    runner: Runner,
    fused: tuple[Results, Tape],
    unfused: tuple[Results, Tape],
    tolerance: Tolerance | None,
    report: Report,
) -> list[Errors]:
    (results, tape), (expected, unfused_tape) = fused, unfused

    def reference(followed: Tape, fast_gelu: bool = False) -> Results:
        return runner.run(runner.model, Float64(unfused_tape, followed, fast_gelu), float64=True)

    unfused_reference = reference(unfused_tape)
    fused_reference = reference(tape) if unfused_tape.relus else unfused_reference

    def rows(shifted: Results) -> list[Errors]:
        return [
            compare(
                name,
                Run(results.get(name), fused_reference[name]),
                Run(value, unfused_reference[name]),
                tolerance,
                shifted.get(name),
            )
            for name, value in expected.items()
        ]

    errors = rows({})
    if any(row["unfused_error"] > 0.1 for row in errors):  # with such a yardstick anything would pass
        _check_repeatable(runner, expected)
    has_fast_form = any("gelu" in (row["fused"] or "") and row["dtype"] != "float32" for row in report)
    if has_fast_form and tolerance is None and any(row["problem"] for row in errors):
        return rows(reference(tape, fast_gelu=True))
    return errors


def _check_repeatable(runner: Runner, first: Results) -> None:
    for name, again in runner.run(runner.model).items():
        if name.startswith("output") and (again.double() - first[name]).norm() > 0.01 * again.double().norm():
            raise RuntimeError(
                f"two unfused runs differ in {name}, so nothing can be compared: "
                "the model keeps some state, or has its own random generator"
            )


def _callable(program: ExportedProgram | GraphModule) -> Callable[..., Any]:
    return program.module() if isinstance(program, ExportedProgram) else program


def _tolerance(atol: float | None, rtol: float | None) -> Tolerance | None:
    if atol is None and rtol is None:
        return None
    if not (isinstance(atol, int | float) and isinstance(rtol, int | float) and atol >= 0 and rtol >= 0):
        raise ValueError(
            f"pass both atol and rtol as numbers of at least 0, or neither; got {atol!r} and {rtol!r}"
        )
    return Tolerance(atol, rtol)


def _inputs(
    model: Any, args: Sequence[Any] | None, kwargs: dict[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args is None and kwargs is None and isinstance(model, ExportedProgram):
        return example_inputs(model)
    if not isinstance(args, tuple | list | None):
        raise TypeError(f"args is a {type(args).__name__}; pass a tuple, as in verify(model, (x,))")
    if not isinstance(kwargs, dict | None):
        raise TypeError(f"kwargs is a {type(kwargs).__name__}; pass a dict, and write backward=True by name")
    return tuple(args or ()), kwargs or {}
