"""Runs a user's model for a tool, and leaves no mark on it."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule

from fusepass import _inductor
from fusepass._torch import pytree
from fusepass.drawing.sketch import Sketch
from fusepass.engine.pattern import Pattern
from fusepass.passes import sketch_module
from fusepass.programs import copy_module
from fusepass.report import Report, report_of

T = TypeVar("T")


def check_call(model: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Once the model is compiled, this mistake would be buried in Dynamo's traceback."""
    if not callable(model):
        raise TypeError(f"expected a program, a module or a function, not a {type(model).__name__}")
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if inspect.isfunction(function) or inspect.ismethod(function):
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"the model cannot be called ({error}): pass its arguments after it") from None


def fresh_copy(inputs: T) -> T:
    """Copies of the tensors, which the model may write to. A tensor given twice stays one tensor."""
    copies: dict[int, torch.Tensor] = {}

    def copy(x: torch.Tensor) -> torch.Tensor:
        return copies.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))

    return pytree.tree_map_only(torch.Tensor, copy, inputs)


@contextlib.contextmanager
def undisturbed(model: object) -> Iterator[None]:
    """Puts the random state and the model's buffers back afterwards."""
    buffers = list(model.buffers()) if isinstance(model, torch.nn.Module) else []
    before = [buffer.detach().clone() for buffer in buffers]
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            for buffer, value in zip(buffers, before, strict=True):
                buffer.data.copy_(value)


def trace_report(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    patterns: tuple[Pattern, ...],
    backward: bool,
) -> Report:
    check_call(model, args, kwargs)
    sketches: list[Sketch] = []

    def finish(module: GraphModule, is_backward: bool) -> Callable[..., Any]:
        name = "backward" if is_backward else "forward"
        sketches.extend(sketch_module(copy_module(module), patterns, name, compiled=True))
        # The model runs only to reach its later graphs, and unfused it has no kernel to compile.
        return module.forward

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Any:
        return _inductor.trace_only(
            module, inputs, finish, {"fallback_random": _inductor.setting({}, "fallback_random")}
        )

    args, kwargs = fresh_copy((args, kwargs))
    with (
        undisturbed(model),
        torch.set_grad_enabled(backward),
        _inductor.compiled_once(model, backend) as compiled,
    ):
        compiled(*args, **kwargs)
    return report_of(sketches)
