"""`verify`: runs a model fused, unfused and in float64, and compares every output and gradient."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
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
from fusepass.testing.accuracy import Errors, Tolerance
from fusepass.testing.recorder import Recorder
from fusepass.testing.runs import Runner
from fusepass.testing.sampling import Sample, settle_near_misses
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

    with (_as_program if is_program else _compiled)(model, checked) as (fused_model, result):
        sample = Sample(runner, fused_model)
        if not result.forward:
            raise RuntimeError("torch.compile compiled no part of this model, so there is nothing to verify")
        errors = settle_near_misses(sample.errors(tolerance, result.report), sample, runner, fused_model)
    result.errors = list(errors.values())
    if failed := [name for name, row in errors.items() if row["problem"]]:
        error = Disagreement(f"fused and unfused results differ: {', '.join(failed)}\n\n{result}")
        error.result = result
        raise error
    return result


@contextlib.contextmanager
def _as_program(
    program: Any, patterns: tuple[Pattern, ...]
) -> Iterator[tuple[Callable[..., Any], Verification]]:
    fused, report = rewritten(program, lambda module: fuse_module(module, patterns))
    yield _callable(fused), Verification([], [module_of(fused)], [], report)


@contextlib.contextmanager
def _compiled(model: Any, patterns: tuple[Pattern, ...]) -> Iterator[tuple[Callable[..., Any], Verification]]:
    """The result's lists fill up when the model is called."""
    recorder = Recorder(patterns)
    with _inductor.compiled_once(model, recorder) as compiled:
        yield compiled, Verification([], recorder.forward, recorder.backward, recorder.report)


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
