"""`verify`: runs a model fused, unfused and in float64, and compares every output and gradient."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from tabulate import tabulate
from torch.export import ExportedProgram
from torch.fx import GraphModule

from fusepass._compat import _inductor
from fusepass.checking import NOTHING_TO_COMPARE, Errors, Tolerance
from fusepass.engine.pattern import Pattern
from fusepass.frontends.api import example_inputs, unfuse
from fusepass.frontends.export.programs import fused_nodes, is_aten_level, module_of, rewritten
from fusepass.frontends.passes import checked_patterns, fuse_module
from fusepass.frontends.tracing import check_call
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report import Report
from fusepass.testing.nodes import NodeCheck
from fusepass.testing.recorder import Recorder
from fusepass.testing.runs import Runner
from fusepass.testing.sampling import Verdict, judge

_ONLY_KERNELS = (
    "This checks only the kernels, because the program was fused already. "
    "To check the rewrite too, pass the unfused one as original= or --original."
)


@dataclass(repr=False)
class Verification:
    """Prints as a table of errors. `forward` and `backward` list the fused graphs that were run.

    `nodes` has a row for each call of a fused node, in the order in which they ran.
    """

    errors: list[Errors]
    forward: list[GraphModule]
    backward: list[GraphModule]
    report: Report
    nodes: list[NodeCheck] = field(default_factory=list)
    only_kernels: bool = False  # the reference was written out from the fused nodes themselves

    def __repr__(self) -> str:
        headers = ["tensor", "dtype", "fused error", "unfused error", "allowed", "max difference", ""]
        rows = [list((row | {"problem": row["problem"] or "ok"}).values()) for row in self.errors]
        nodes = [
            f"node {index}, {node['label']} of {node['shape']}: {node['problem']}"
            for index, node in enumerate(self.nodes)
            if node["problem"]
        ]
        table = tabulate(rows, headers, floatfmt=".1e", missingval="-")
        return "\n".join([table, *nodes, *[_ONLY_KERNELS] * self.only_kernels])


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
    original: Any = None,
) -> Verification:
    """Checks that fusing changes no output, nor with `backward=True` any gradient, by more than rounding.

    Each fused node is held to what rounding allows its own arguments. Each result of the model may be about
    twice as far from float64 as the unfused one: as a whole, in its rows and columns, and in scale.
    Given `atol` and `rtol`, each element of a result must instead be that close to the unfused one.

    A program goes through `fuse`, and a module or function through `torch.compile`. A program that is fused
    already is its own reference, which checks only its kernels, unless you pass the `original`.
    Raises AssertionError with the table of errors.
    """
    __tracebackhide__ = True
    tolerance, checked = _tolerance(atol, rtol), checked_patterns(patterns)
    args, kwargs = _inputs(model, args, kwargs)
    is_program = isinstance(model, ExportedProgram) or (
        isinstance(model, GraphModule) and is_aten_level(model)
    )
    runner = Runner(_unfused(model, original, is_program), args, kwargs, backward)
    check_call(runner.model, args, kwargs)

    with (_as_program if is_program else _compiled)(model, checked) as (fused_model, result):
        verdict = judge(runner, fused_model, tolerance, own_weights=original is not None)
        if not result.forward:
            raise RuntimeError("torch.compile compiled no part of this model, so there is nothing to verify")
    result.errors, result.nodes = verdict
    result.only_kernels = is_program and bool(fused_nodes(model if original is None else original))
    if verdict.failed:
        error = Disagreement(f"{_failure(verdict)}\n\n{result}")
        error.result = result
        raise error
    return result


def _failure(verdict: Verdict) -> str:
    names = ", ".join(verdict.failed)
    problems = {row["problem"] for row in (*verdict.errors, *verdict.nodes)}
    if problems <= {None, NOTHING_TO_COMPARE}:
        return f"nothing can be compared, because these inputs leave no finite value in: {names}"
    return f"fused and unfused results differ: {names}"


def _unfused(model: Any, original: Any, is_program: bool) -> Callable[..., Any]:
    if original is None:
        return _callable(unfuse(model)) if is_program else model
    if not is_program:
        raise TypeError("original= goes with a fused program; a module or a function is its own original")
    return _callable(unfuse(original))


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
