"""`fusepass.tune`: measures the kernels for a model's products on its device."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.export import ExportedProgram

from fusepass.frontends.api import example_inputs, fuse
from fusepass.runtime import launch
from fusepass.runtime.dispatch import tuning
from fusepass.runtime.problem import Problem


def tune(model: Any, /, *args: Any, backward: bool = False, **kwargs: Any) -> list[dict[str, Any]]:
    """Times every kernel and tile for the products that would fuse, and stores the winners for later runs.

    Takes an ExportedProgram, or a module or function with its arguments; `backward=True` covers training.
    Returns one row for each case and candidate. Models that are compiled afterwards follow the choices.
    """
    # Importing the compiler takes seconds, and most programs never tune.
    from fusepass._compat import _inductor
    from fusepass.frontends.tracing import check_call
    from fusepass.testing import Recorder
    from fusepass.testing.runs import Runner

    with recording() as calls:
        if isinstance(model, ExportedProgram):
            module = fuse(model).module()
            Runner(module, *((args, kwargs) if args or kwargs else example_inputs(model)), backward).run(
                module
            )
        else:
            check_call(model, args, kwargs)
            with _inductor.compiled_once(model, Recorder()) as compiled:
                Runner(model, args, kwargs, backward).run(compiled)
    if not calls:
        raise tuning.TuningError(
            "no fused product ran on a device that has kernels; explain shows what fuses"
        )
    try:
        return tuning.measure(calls)
    finally:
        launch.forget_plans()


@contextlib.contextmanager
def recording() -> Iterator[list[Problem]]:
    """Collects the distinct fused products that run inside, in any thread. It keeps no tensor."""
    calls: list[Problem] = []
    seen: dict[Problem, object] = {}

    def observe(problem: Problem) -> None:
        mark = object()
        if seen.setdefault(problem, mark) is mark:
            calls.append(problem)

    launch.observers.append(observe)
    try:
        yield calls
    finally:
        launch.observers.remove(observe)
