"""The functions that `fusepass` exports."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.fx import GraphModule

from fusepass.engine.pattern import Pattern
from fusepass.frontends.explaining import explain_module
from fusepass.frontends.export.programs import Program, rewritten
from fusepass.frontends.export.unfusing import unfuse_module
from fusepass.frontends.passes import checked_patterns, fuse_module
from fusepass.patterns import DEFAULT_PATTERNS
from fusepass.report import Report, report_of


def fuse(program: Program, patterns: Iterable[Pattern] = DEFAULT_PATTERNS) -> Program:
    """A fused copy of an ExportedProgram or an ATen-level GraphModule. It shares the weights."""
    checked = checked_patterns(patterns)
    return rewritten(program, lambda module: fuse_module(module, checked))[0]


def unfuse(program: Program) -> Program:
    """A copy with ATen ops in place of the fused ones, for a runtime without fusepass."""
    return rewritten(program, unfuse_module)[0]


def package(program: ExportedProgram, path: str | os.PathLike[str], **keywords: Any) -> str:
    """Writes an AOTInductor package that holds the kernels of all that the backend would take here.

    It loads without fusepass and without a compiler. The keywords go to `aoti_compile_and_package`, and its
    `inductor_configs` may also hold the backend's options. `backend_report` says what was taken.
    """
    check_package(program, Path(path))
    from fusepass.frontends.packaging import write_package

    write_package(program, Path(path), dict(keywords.pop("inductor_configs", None) or {}), **keywords)
    return os.fspath(path)


def check_package(program: ExportedProgram, path: Path) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"expected an ExportedProgram, not a {type(program).__name__}; "
            "pass torch.export.export(model, args) or torch.export.load(path)"
        )
    if program.example_inputs is None:
        raise ValueError("this program stores no example inputs, and AOTInductor needs them: export it again")
    if path.suffix != ".pt2":
        raise ValueError(f"the name of a package must end in .pt2, and {path.name!r} does not")


def explain(
    model: Any,
    /,
    *args: Any,
    backward: bool = False,
    patterns: Iterable[Pattern] = DEFAULT_PATTERNS,
    **kwargs: Any,
) -> Report:
    """What would fuse, and why the rest would not.

    Takes a program as `fuse` does, or a module or function with its arguments. That is traced as
    `torch.compile` traces it, and `backward=True` adds the products of its backward graph.
    A row's `fused` depends on the graph alone, and its `taken` says what the backend would do on this device,
    for which kernels may be timed. The report's `draw` method shows the graphs before and after.
    """
    checked = checked_patterns(patterns)
    if isinstance(model, ExportedProgram | GraphModule) and not (args or kwargs or backward):
        return report_of(rewritten(model, lambda module: explain_module(module, checked))[1])
    if isinstance(model, ExportedProgram):
        if not (args or kwargs):
            args, kwargs = example_inputs(model)
        model = model.module()
    # Importing the compiler takes seconds, and an exported program needs none of it.
    from fusepass.frontends.tracing import trace_report

    return trace_report(model, args, kwargs, checked, backward)


def inductor_pass(patterns: Iterable[Pattern] = DEFAULT_PATTERNS, *, always: bool = False) -> Any:
    """The fusion pass for an Inductor set-up of your own: give it as the option `post_grad_custom_pre_pass`.

    Unless `always` is set, it leaves a match to Inductor where the kernel would not win.
    """
    from fusepass.frontends.compile.fusion import Fusion
    from fusepass.frontends.compile.pipeline import PassAlone

    return PassAlone(Fusion(checked_patterns(patterns), always))


def backend_report() -> Report:
    """What the "fusepass" backend did to each graph that it compiled or took from the cache.

    Its graph breaks are those of every `torch.compile` in this process. `torch.compiler.reset()` empties it.
    """
    from fusepass.frontends.compile.recorded import recorded_report

    return recorded_report()


def example_inputs(program: ExportedProgram) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if program.example_inputs is None:
        raise ValueError("this program stores no example inputs: pass its arguments after it")
    return program.example_inputs
